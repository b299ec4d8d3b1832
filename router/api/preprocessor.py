"""Validates a request against the model, and turns it into tokens and sampling parameters."""

import random
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from protocol.prefix import PrefixHashes, short_hashes
from protocol.requests import SamplingParams
from protocol.status import ModelInfo
from router.api.request import InferenceRequest
from router.config import RouterConfig
from router.errors import CONTEXT_EXCEEDED, invalid, prompt_too_long
from router.text.chat import ChatFormat, completion_format
from router.text.conversation import Conversation
from router.text.output import OutputFormat
from router.text.token_cache import TokenCache
from router.text.tokenizer import Tokenizer, TokenPieces

MAX_HELD_LOGPROBS = 1 << 22
# Text that need not fit the context, since it is only counted or will be truncated, has this limit.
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

    token_ids: "array[int]"
    sampling: SamplingParams
    hashes: list[int]  # These block hashes guide placement.
    echo: str = ""  # This text goes before the answer.
    grammar_field: str | None = None  # An error in its grammar names this field of the body.


@dataclass
class ParsedRequest:
    """A validated request, with all that its workers and its response need."""

    request: InferenceRequest
    prompts: list[Prompt]
    output: OutputFormat
    pieces: TokenPieces  # These spell the answer's text, which may leave special tokens out.
    all_pieces: TokenPieces  # These spell the tokens in logprobs, special ones included.


class RequestPreprocessor:
    """Turns InferenceRequests into ParsedRequests. It is safe to call from several threads."""

    def __init__(self, config: RouterConfig) -> None:
        self.tokenizer = Tokenizer(config.tokenizer or config.folder)
        self._token_cache = TokenCache(self.tokenizer)
        self._chat = ChatFormat(config, self.tokenizer)

    def build(self, request: InferenceRequest, model: ModelInfo) -> ParsedRequest:
        _check_options(request, model)
        if request.conversation:
            text = self._chat.render(request.conversation)
            output = self._chat.output_format(request.conversation, text, request.tenant_salt)
            prompts = [self._prompt(text, request, output, model)]
        else:
            output = completion_format(request.constraint, request.tenant_salt)
            _check_given_ids(request, model)
            prompts = [self._prompt(given, request, output, model) for given in request.prompts]
        _check_logprobs_fit(request, prompts)
        pieces = self.tokenizer.pieces
        if request.options.skip_special_tokens:
            pieces = self.tokenizer.without_special_tokens(output.markers)
        return ParsedRequest(request, prompts, output, pieces, self.tokenizer.pieces)

    def tokenize(
        self,
        given: str | Conversation,
        add_special_tokens: bool,
        salt: str | None,
        tenant_salt: str = "",
    ) -> "array[int]":
        """Encode a text or a conversation that need not fit the context."""
        text = given if isinstance(given, str) else self._chat.render(given)
        _check_length(text, "prompt" if isinstance(given, str) else "messages")
        # A client that salts its prompts may send no salt here, and its text must not be shared.
        keep = salt is not None
        return self._token_cache.encode(text, add_special_tokens, tenant_salt + (salt or ""), keep)

    def count_tokens(self, request: InferenceRequest) -> int:
        assert request.conversation
        salt = request.options.cache_salt or None
        special = request.add_special_tokens
        return len(self.tokenize(request.conversation, special, salt, request.tenant_salt))

    def _prompt(
        self,
        given: "str | array[int]",
        request: InferenceRequest,
        output: OutputFormat,
        model: ModelInfo,
    ) -> Prompt:
        if not given:
            raise invalid(request.prompt_field, "is empty")
        whole = self._encode(given, request, model) if isinstance(given, str) else given
        token_ids = whole[_kept_tokens(request, model)]
        max_tokens = _max_tokens(request, len(token_ids), model)
        sampling = _sampling(request, model, max_tokens, output.grammar)
        salt = request.cache_salt
        hashes = PrefixHashes(model.prefix_block, salt, model.prefix_rule.lookahead)
        hashes.extend(token_ids, len(token_ids) - 1)
        prompt = Prompt(token_ids, sampling, short_hashes(hashes.digests))
        prompt.grammar_field = output.grammar_field
        if request.echo and isinstance(given, str) and len(token_ids) == len(whole):
            prompt.echo = given
        elif request.echo:
            prompt.echo = self.tokenizer.decode(token_ids.tolist())
        return prompt

    def _encode(self, text: str, request: InferenceRequest, model: ModelInfo) -> "array[int]":
        name, salt = request.prompt_field, request.cache_salt
        if request.options.truncate_prompt_tokens:
            _check_length(text, name)
        elif self._token_cache.surely_longer(text, model.max_model_len, salt):
            raise prompt_too_long(name, model.max_model_len, f"over {model.max_model_len}")
        tokens = self._token_cache.encode(text, request.add_special_tokens, salt)
        if not tokens:
            raise invalid(name, "has no tokens")
        check_vocabulary([int(np.max(tokens))], model.vocab_size, name)
        return tokens


def check_vocabulary(token_ids: Iterable[int], vocab_size: int, name: str) -> None:
    if (highest := max(token_ids, default=0)) >= vocab_size:
        raise invalid(name, f"token id {highest} is outside the vocabulary of {vocab_size}")


def _check_given_ids(request: InferenceRequest, model: ModelInfo) -> None:
    # NumPy drops and retakes the GIL, so a call for each prompt would keep the event loop from it.
    packed = b"".join(given for given in request.prompts if not isinstance(given, str))
    highest = int(np.frombuffer(packed, np.uint32).max(initial=0))
    check_vocabulary([highest], model.vocab_size, request.prompt_field)


def _check_length(text: str, name: str) -> None:
    if len(text) > MAX_TOKENIZE_LENGTH:
        raise invalid(name, f"is over the limit of {MAX_TOKENIZE_LENGTH} characters")


def _check_options(request: InferenceRequest, model: ModelInfo) -> None:
    options = request.options
    for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
        check_vocabulary(getattr(options, name) or (), model.vocab_size, name)
    if options.truncate_prompt_tokens == 0:
        raise invalid("truncate_prompt_tokens", "must be at least 1, or -1 for what fits")
    if not request.needs_grammar:
        return
    for name in ("ignore_eos", "min_tokens"):
        if getattr(options, name):
            raise invalid(name, "cannot go with structured output, which decides its own end")
    if options.allowed_token_ids:
        problem = "cannot go with structured output, which may need other tokens"
        raise invalid("allowed_token_ids", problem)


def _check_logprobs_fit(request: InferenceRequest, prompts: list[Prompt]) -> None:
    held = 0
    for prompt in prompts:
        if request.prompt_logprobs is not None:
            held += len(prompt.token_ids) * (request.prompt_logprobs + 1)
        if request.logprobs is not None and not request.options.stream:
            held += prompt.sampling.max_tokens * (request.logprobs + 1)
    if held * request.n > MAX_HELD_LOGPROBS:
        problem = f"the reply could hold over {MAX_HELD_LOGPROBS}; lower this, n or max_tokens"
        raise invalid("prompt_logprobs" if request.logprobs is None else "logprobs", problem)


def _kept_tokens(request: InferenceRequest, model: ModelInfo) -> slice:
    """Return the part of a prompt that truncate_prompt_tokens keeps."""
    count = request.options.truncate_prompt_tokens
    if count == -1:
        answer = request.default_max_tokens if request.max_tokens is None else request.max_tokens
        count = max(1, model.max_model_len - (1 if answer is None else answer))
    if request.options.truncation_side == "right":
        return slice(count)
    return slice(-count if count else 0, None)


def _max_tokens(request: InferenceRequest, length: int, model: ModelInfo) -> int:
    room, asked, options = model.max_model_len - length, request.max_tokens, request.options
    if room < (0 if asked == 0 else 1):
        raise prompt_too_long(request.prompt_field, model.max_model_len, length)
    if asked is None:
        usual = request.default_max_tokens or room
        if request.logprobs is not None and not options.stream:
            spare = MAX_HELD_LOGPROBS // request.n
            if request.prompt_logprobs is not None:
                spare -= length * (request.prompt_logprobs + 1)
            usual = min(usual, max(1, spare // (request.logprobs + 1)))
        asked = min(room, max(usual, options.min_tokens))
    if asked > room and not request.clamp_max_tokens:
        problem = (
            f"this model's maximum context length is {model.max_model_len} tokens, "
            f"but the prompt has {length} and {asked} more were asked for"
        )
        raise invalid(request.max_tokens_field, problem, CONTEXT_EXCEEDED)
    asked = min(asked, room)
    if options.min_tokens > asked:
        raise invalid("min_tokens", f"is over the {asked} tokens that the answer may have")
    return asked


def _sampling(
    request: InferenceRequest, model: ModelInfo, max_tokens: int, grammar: str | None
) -> SamplingParams:
    options = request.options
    params: dict[str, Any] = {}
    for name, usual in _SAMPLING_DEFAULTS.items():
        given = getattr(options, name)
        params[name] = model.sampling_defaults.get(name, usual) if given is None else given
    params["top_k"] = max(0, int(params["top_k"]))
    if params["top_p"] == 0:  # The smallest nucleus is the likeliest token alone.
        params.update(top_p=1.0, top_k=1)
    eos = () if options.ignore_eos else model.eos_token_ids
    return SamplingParams(
        max_tokens=max_tokens,
        min_tokens=options.min_tokens,
        # `secrets` drops and retakes the GIL, which over a batch keeps the event loop from it.
        seed=random.getrandbits(63) if options.seed is None else options.seed,
        stop_token_ids=tuple(sorted({*options.stop_token_ids, *eos})),
        logit_bias=options.logit_bias,
        allowed_token_ids=options.allowed_token_ids or (),
        logprobs=request.logprobs,
        prompt_logprobs=request.prompt_logprobs,
        grammar=grammar,
        **params,
    )
