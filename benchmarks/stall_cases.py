"""The requests of benchmarks/stalls.py: each field at its limit, in each dialect that has it."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks.router_dialects import DIALECTS, SCHEMA, Dialect
from protocol.requests import MAX_CHOICES
from router.api import schema
from router.api.dialects.completions import MAX_PROMPTS
from router.api.dialects.responses.reply import MAX_REPEATED_BYTES
from router.api.preprocessor import MAX_TOKENIZE_LENGTH
from router.text.large_json import MAX_KEYS

CONTEXT = 1 << 20
BODY = (16 << 20) - 4096
PROSE = "The ferry leaves at a quarter to eight. "  # It has 9 tokens.
Body = dict[str, Any]


class Case(NamedTuple):
    """`body` builds the request only when it is needed, since all together are large."""

    name: str
    path: str
    body: Callable[[], Body]
    status: int = 200
    at_once: int = 1


def prose(characters: int) -> str:
    return PROSE * (characters // len(PROSE))


def cases() -> Iterator[Case]:
    yield from completion_cases()
    for dialect in DIALECTS:
        yield from conversation_cases(dialect)
    tokenize = {"prompt": prose(MAX_TOKENIZE_LENGTH), "return_token_strs": True}
    yield Case("tokenize: the longest text, with names", "/tokenize", lambda: tokenize)
    yield Case("detokenize: 2M tokens", "/detokenize", lambda: {"tokens": [1000] * 2_000_000})


def completion_cases() -> Iterator[Case]:
    def case(name: str, tokens: int, prompts: int = 1, **fields: Any) -> Case:
        body = {"max_tokens": 2} | fields
        prompt = [[1000] * tokens] * prompts
        return Case(f"completions: {name}", "/v1/completions", lambda: {"prompt": prompt} | body)

    most = {"n": MAX_CHOICES}
    stops = ["a" * (schema.MAX_STOP_LENGTH - 2) + f"{i:02}" for i in range(schema.MAX_STOPS)]
    yield case("1M token ids", 1_040_000)
    yield case("2 prompts of 1M token ids", 1_000_000, 2)
    yield case("1,024 prompts of 2,000 token ids", 2000, MAX_PROMPTS)
    texts = [f"{i} {prose(4000)}" for i in range(MAX_PROMPTS)]
    yield case("1,024 prompts of text", 0, prompt=texts)
    yield case("1,024 choices, streamed", 10, 8, **most, stream=True, logprobs=20)
    yield case("32 overlapping stops, n=128", 10, **most, stop=stops, max_tokens=300, stream=True)
    yield case("2^18 allowed tokens", 10, allowed_token_ids=[*range(1 << 18)])
    yield case("1,024 biases, 1,024 prompts", 1, 1024, logit_bias=dict.fromkeys(range(1024), 1))
    yield case("2^18 allowed tokens, 64 prompts", 1, 64, allowed_token_ids=[*range(1 << 18)])
    yield case("an answer of 190k tokens, 20 logprobs", 10, max_tokens=190_000, logprobs=20)
    for stream in False, True:
        how = {"stream": stream}
        way = "streamed" if stream else "whole"
        yield case(f"echo of 1M tokens, n=128, {way}", 1_000_000, **most, **how, echo=True)
        scored = how | {"echo": True, "logprobs": 20}
        yield case(f"echo of 116k tokens, 20 logprobs, {way}", 116_000, **scored)
    yield case("echo of 8k tokens, n=64, 5 logprobs", 8000, n=64, echo=True, logprobs=5)
    yield case("prompt_logprobs of 699k tokens", 699_000, prompt_logprobs=0)
    yield case("ids of 1M tokens, n=16", 1_000_000, n=16, return_token_ids=True, stream=True)


def conversation_cases(dialect: Dialect) -> Iterator[Case]:
    def case(name: str, fields: Callable[[], Body], status: int = 200, at_once: int = 1) -> Case:
        name = f"{dialect.path.split('/')[2]}: {name}"
        return Case(name, dialect.path, lambda: dialect.body("Hi", 2) | fields(), status, at_once)

    def said(*texts: str) -> Body:
        roles = ("user", "assistant")
        turns = [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]
        return {dialect.messages_field: turns}

    def tools(schema_of_each: Body, count: int = schema.MAX_TOOLS) -> Body:
        def named(number: int) -> Body:
            function = dialect.tool.get("function", dialect.tool)
            place = "input_schema" if "input_schema" in function else "parameters"
            function = function | {"name": f"tool_{number}", place: schema_of_each}
            return dialect.tool | {"function": function} if "function" in dialect.tool else function

        return {"tools": list(map(named, range(count)))}

    def called() -> Body:
        arguments = json.dumps(dict.fromkeys(range(1_000_000), 0), separators=(",", ":"))
        call = {"id": "1", "function": {"name": "save", "arguments": arguments}}
        return {"messages": [{"role": "assistant", "tool_calls": [call]}]}

    is_chat = "chat" in dialect.path
    wide = {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(240)}}
    choices = {"n": MAX_CHOICES} if is_chat else {}
    yield case("a message of 1M tokens", lambda: said(prose(4_000_000)))
    yield case("eight turns of 100k tokens at once", lambda: said(prose(440_000)), at_once=8)
    yield case("16 MiB of text, refused", lambda: said(prose(BODY)) | {"stream": False}, 400)
    yield case("1 MB without a space", lambda: said("a" * 1_000_000))
    yield case("1 MB of special tokens", lambda: said("<|im_end|>" * 100_000))
    yield case("8,191 messages", lambda: said(*[prose(400)] * (schema.MAX_MESSAGES - 1)))
    yield case("1,024 tools", lambda: tools(SCHEMA) | choices)
    yield case(
        "1,024 tools of 240 properties, refused", lambda: tools(wide) | {"stream": False}, 400
    )
    enum = {"enum": [1000.5] * 2_000_000}
    yield case("a tool of 2M values, refused", lambda: tools(enum, 1) | {"stream": False}, 400)
    repeats = "responses" in dialect.path  # Its reply repeats the metadata, up to a limit.
    values = {"metadata": {"a": [1000.5] * 2_000_000}}
    yield case("2M values of metadata", lambda: values, 400 if repeats else 200)
    longest = {"metadata": {"a": prose(MAX_REPEATED_BYTES - 4096)}}
    yield case("4 MiB of metadata", lambda: longest)
    numbers = {"metadata": {"a": [10**4298] * (900 if repeats else 3800)}}
    yield case("integers of 4,299 digits", lambda: numbers)
    yield case("2^17 keys of metadata", lambda: {"metadata": dict.fromkeys(range(MAX_KEYS), 0)})
    yield case("1M keys, refused", lambda: {"metadata": dict.fromkeys(range(1_000_000), 0)}, 413)
    yield case("a lone surrogate in 16 MiB", lambda: said("\ud83d") | {"user": prose(BODY)})
    whole = {dialect.limit_field: 1_000_000, "stream": False}
    yield case("a whole answer of 1M tokens", lambda: whole)
    if is_chat:
        scored = {"max_tokens": 190_000, "logprobs": True, "top_logprobs": 20}
        yield case("an answer of 190k tokens, 20 logprobs", lambda: whole | scored)
        yield case(
            "prompt_logprobs of 90k tokens", lambda: said(prose(400_000)) | {"prompt_logprobs": 20}
        )
        yield case("a call with 1M keys in its history, refused", called, 400)
        json_schema = {"type": "json_schema", "json_schema": {"name": "wide", "schema": wide}}
        yield case(
            "a schema of 240 properties", lambda: {"response_format": json_schema, "tools": []}
        )
