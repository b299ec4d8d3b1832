"""Validates a request against the model, and turns it into tokens and sampling parameters."""

import secrets
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from protocol.prefix import PrefixHashes, short_hash
from protocol.requests import SamplingParams
from protocol.status import ModelInfo
from router.api import schema
from router.api.schema import ChatBody, CompletionBody, PromptBody, Tool, convert, needs_grammar
from router.config import RouterConfig
from router.errors import ApiError, invalid
from router.text.chat import ChatFormat, completion_format
from router.text.conversation import Constraint, Conversation, Message, PastCall
from router.text.output import OutputFormat
from router.text.token_cache import TokenCache
from router.text.tokenizer import Tokenizer, TokenPieces

COMPLETION_MAX_TOKENS = 16
MAX_HELD_LOGPROBS = 1 << 22
MAX_TOKENIZE_LENGTH = 1 << 22
_SAMPLING_DEFAULTS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}


@dataclass
class Prompt:
    """One tokenized prompt, ready to be placed."""

    # The garbage collector visits a tuple of integers once, and a list in every full collection.
    token_ids: tuple[int, ...]
    sampling: SamplingParams
    hashes: list[int]  # These block hashes guide placement.
    echo: str = ""  # This text goes before the answer.
    grammar_field: str | None = None  # An error in its grammar names this field of the body.


@dataclass
class ParsedRequest:
    """A validated request, with all that its workers and its response need."""

    body: PromptBody
    prompts: list[Prompt]
    output: OutputFormat
    pieces: TokenPieces  # These spell the answer's text, which may leave special tokens out.
    all_pieces: TokenPieces  # These spell the tokens in logprobs, special ones included.


class RequestPreprocessor:
    """Turns request bodies into ParsedRequests. It is safe to call from several threads."""

    def __init__(self, config: RouterConfig) -> None:
        self.tokenizer = Tokenizer(config.folder)
        self._token_cache = TokenCache(self.tokenizer)
        self._chat = ChatFormat(config, self.tokenizer)

    def build(self, body: PromptBody, model: ModelInfo) -> ParsedRequest:
        _check_options(body, model)
        if isinstance(body, ChatBody):
            conversation = _conversation(body)
            text = self._chat.render(conversation)
            output = self._chat.output_format(conversation, text)
            prompts = [self._prompt(text, body, output, model)]
        else:
            output = completion_format(_constraint(body))
            prompts = [self._prompt(given, body, output, model) for given in _given_prompts(body)]
        _check_logprobs_fit(body, prompts)
        pieces = self.tokenizer.pieces
        if body.skip_special_tokens:
            pieces = self.tokenizer.without_special_tokens(output.markers)
        return ParsedRequest(body, prompts, output, pieces, self.tokenizer.pieces)

    def tokenize(self, body: schema.TokenizeBody) -> list[int]:
        if (body.prompt is None) == (body.messages is None):
            raise invalid("prompt", "give either this or messages")
        is_chat = body.prompt is None
        text = self._chat.render(_conversation(body)) if body.prompt is None else body.prompt
        if len(text) > MAX_TOKENIZE_LENGTH:
            problem = f"is over the limit of {MAX_TOKENIZE_LENGTH} characters"
            raise invalid("messages" if is_chat else "prompt", problem)
        special = not is_chat if body.add_special_tokens is None else body.add_special_tokens
        # A client that salts its prompts may send no salt here, and its text must not be shared.
        keep = body.cache_salt is not None
        packed = self._token_cache.encode(text, special, body.cache_salt or "", keep)
        return self.tokenizer.as_list(packed)

    def _prompt(
        self, given: str | list[int], body: PromptBody, output: OutputFormat, model: ModelInfo
    ) -> Prompt:
        name = "messages" if isinstance(body, ChatBody) else "prompt"
        if not given:
            raise invalid(name, "is empty")
        token_ids: Sequence[int]  # An array is quicker to hash than a list.
        if isinstance(given, list):
            token_ids = listed = given
            check_vocabulary(token_ids, model.vocab_size, name)
        else:
            token_ids = self._encode(given, body, model, name)
            listed = self.tokenizer.as_list(token_ids)
        max_tokens = _max_tokens(body, len(token_ids), model, name)
        sampling = _sampling(body, model, max_tokens, output.grammar)
        hashes = PrefixHashes(model.prefix_block, body.cache_salt, model.prefix_rule.lookahead)
        hashes.extend(token_ids, len(token_ids) - 1)
        prompt = Prompt(tuple(listed), sampling, [short_hash(digest) for digest in hashes.digests])
        prompt.grammar_field = output.grammar_field
        if isinstance(body, CompletionBody) and body.echo:
            prompt.echo = given if isinstance(given, str) else self.tokenizer.decode(given)
        return prompt

    def _encode(self, text: str, body: PromptBody, model: ModelInfo, name: str) -> "array[int]":
        if self._token_cache.surely_longer(text, model.max_model_len, body.cache_salt):
            raise _too_long(name, model, f"the prompt has more, in {len(text)} characters")
        tokens = self._token_cache.encode(text, body.add_special_tokens, body.cache_salt)
        if not tokens:
            raise invalid(name, "has no tokens")
        check_vocabulary([int(np.max(tokens))], model.vocab_size, name)
        return tokens


def check_vocabulary(token_ids: Iterable[int], vocab_size: int, name: str) -> None:
    if (highest := max(token_ids, default=0)) >= vocab_size:
        raise invalid(name, f"token id {highest} is outside the vocabulary of {vocab_size}")


def _check_options(body: PromptBody, model: ModelInfo) -> None:
    check_vocabulary(body.stop_token_ids, model.vocab_size, "stop_token_ids")
    check_vocabulary(body.logit_bias, model.vocab_size, "logit_bias")
    if body.stream_options and not body.stream:
        raise invalid("stream_options", "needs stream to be true")
    if isinstance(body, CompletionBody) and body.best_of not in (None, 1, body.n):
        raise invalid("best_of", "is supported only when it equals n")
    if isinstance(body, ChatBody) and body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    for name in ("ignore_eos", "min_tokens"):
        if getattr(body, name) and needs_grammar(body):
            raise invalid(name, "cannot go with structured output, which decides its own end")


def _check_logprobs_fit(body: PromptBody, prompts: list[Prompt]) -> None:
    held = 0
    for prompt in prompts:
        sampling = prompt.sampling
        if sampling.prompt_logprobs is not None:
            held += len(prompt.token_ids) * (sampling.prompt_logprobs + 1)
        if sampling.logprobs is not None and not body.stream:
            held += sampling.max_tokens * (sampling.logprobs + 1)
    if held * body.n > MAX_HELD_LOGPROBS:
        problem = f"the reply could hold over {MAX_HELD_LOGPROBS}; lower this, n or max_tokens"
        raise invalid("logprobs", problem)


def _constraint(body: PromptBody) -> Constraint | None:
    wanted = body.response_format
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return Constraint("json_object")
    if wanted.json_schema is None or wanted.json_schema.schema is None:
        raise invalid("response_format.json_schema.schema", "is required")
    return Constraint("json", wanted.json_schema.schema)


def _message(given: schema.ChatMessage) -> Message:
    content = given.content
    text = [part.text for part in content] if isinstance(content, list) else content
    calls = [PastCall(c.function.name, c.function.arguments, c.id) for c in given.tool_calls or ()]
    return Message(given.role, text, given.name, given.reasoning_content, calls, given.tool_call_id)


def _conversation(body: ChatBody | schema.TokenizeBody) -> Conversation:
    for i, tool in enumerate(body.tools):
        convert(tool, Tool, f"tools[{i}]")
    conversation = Conversation(
        [_message(message) for message in body.messages or ()],
        body.tools,
        chat_template_kwargs=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )
    if isinstance(body, ChatBody):
        conversation.parallel_tool_calls = body.parallel_tool_calls
        conversation.constraint = _constraint(body)
        conversation.reasoning_effort = body.reasoning_effort
        if isinstance(body.tool_choice, Tool):
            conversation.tool_choice = "required"
            conversation.named_tool = body.tool_choice.function.name
        else:
            conversation.tool_choice = body.tool_choice
    return conversation


def _given_prompts(body: CompletionBody) -> list[Any]:
    kinds = set() if isinstance(body.prompt, str) else set(map(type, body.prompt))
    if len(kinds) > 1:
        raise invalid("prompt", "mixes strings, token ids and lists")
    if kinds <= {int}:
        return [body.prompt]
    if len(body.prompt) * body.n > schema.MAX_PROMPTS:
        raise invalid("prompt", f"the number of prompts times n is over {schema.MAX_PROMPTS}")
    return list(body.prompt)


def _too_long(name: str, model: ModelInfo, facts: str) -> ApiError:
    problem = f"this model's maximum context length is {model.max_model_len} tokens, but {facts}"
    return invalid(name, problem, "context_length_exceeded")


def _max_tokens(body: PromptBody, length: int, model: ModelInfo, name: str) -> int:
    room = model.max_model_len - length
    asked, asked_as = body.max_tokens, "max_tokens"
    if isinstance(body, ChatBody) and body.max_completion_tokens is not None:
        asked, asked_as = body.max_completion_tokens, "max_completion_tokens"
    if asked == 0 and not (isinstance(body, CompletionBody) and body.echo):
        raise invalid(asked_as, "must be at least 1, unless a completion sets echo")
    if room < (0 if asked == 0 else 1):
        raise _too_long(name, model, f"the prompt has {length}, which leaves none for an answer")
    if asked is None:
        usual = room if isinstance(body, ChatBody) else COMPLETION_MAX_TOKENS
        if isinstance(body, ChatBody) and body.logprobs and not body.stream:
            usual = min(usual, MAX_HELD_LOGPROBS // (body.n * (body.top_logprobs + 1)))
        asked = min(room, max(usual, body.min_tokens))
    if asked > room:
        raise _too_long(asked_as, model, f"the prompt has {length} and {asked} more were asked for")
    if body.min_tokens > asked:
        raise invalid("min_tokens", f"is over the {asked} tokens that the answer may have")
    return asked


def _sampling(
    body: PromptBody, model: ModelInfo, max_tokens: int, lark: str | None
) -> SamplingParams:
    params: dict[str, Any] = {}
    for name, usual in _SAMPLING_DEFAULTS.items():
        given = getattr(body, name)
        params[name] = model.sampling_defaults.get(name, usual) if given is None else given
    params["top_k"] = max(0, int(params["top_k"]))
    if params["top_p"] == 0:  # The smallest nucleus is the likeliest token alone.
        params.update(top_p=1.0, top_k=1)
    eos = () if body.ignore_eos else model.eos_token_ids
    if isinstance(body, ChatBody):
        params["logprobs"] = body.top_logprobs if body.logprobs else None
    else:
        params.update(logprobs=body.logprobs, prompt_logprobs=body.logprobs if body.echo else None)
    return SamplingParams(
        max_tokens=max_tokens,
        min_tokens=body.min_tokens,
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        stop_token_ids=tuple(sorted({*body.stop_token_ids, *eos})),
        logit_bias=body.logit_bias,
        grammar=lark,
        **params,
    )
