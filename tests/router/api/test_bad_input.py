"""Whatever is wrong with a request, the client hears which field, and no worker hears anything."""

import json
import socket

import pytest

from protocol.errors import ConfigError
from router.api.preprocessor import RequestPreprocessor
from router.config import RouterConfig
from tests.router.simulated import HELLO, SimulatedCluster

COMPLETION, CHAT = "/v1/completions", "/v1/chat/completions"
TOOL = {"type": "function", "function": {"name": "f"}}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def chain_of_references(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$defs": links | {str(length): {}}, "$ref": "#/$defs/0"}


EITHER = [
    ({"n": 0}, "n"),
    ({"n": 10**30}, "n"),
    ({"n": True}, "n"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": -0.1}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"top_p": 1.5}, "top_p"),
    ({"top_k": -2}, "top_k"),
    ({"min_p": float("inf")}, "min_p"),
    ({"seed": 1 << 63}, "seed"),
    ({"presence_penalty": 3}, "presence_penalty"),
    ({"frequency_penalty": -3}, "frequency_penalty"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"logit_bias": {"100000": 1}}, "logit_bias"),
    ({"logit_bias": {"x": 1}}, "logit_bias"),
    ({"logit_bias": {"5": 101}}, "logit_bias"),
    ({"stop_token_ids": [100000]}, "stop_token_ids"),
    ({"stop_token_ids": [-1]}, "stop_token_ids[0]"),
    ({"stop": ""}, "stop"),
    ({"stop": ["a"] * 33}, "stop"),
    ({"stop": ["\ud800"]}, "stop"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"max_tokens": 1.5}, "max_tokens"),
    ({"max_tokens": 1e300}, "max_tokens"),
    ({"temperature": 1e300}, "temperature"),
    ({"max_tokens": 4096}, "max_tokens"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    ({"allowed_token_ids": []}, "allowed_token_ids"),
    ({"allowed_token_ids": [100000]}, "allowed_token_ids"),
    ({"allowed_token_ids": [5], "guided_regex": "a"}, "allowed_token_ids"),
    ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
    ({"prompt_logprobs": 21}, "prompt_logprobs"),
    ({"structured_outputs": {}}, "structured_outputs"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.choice"),
    ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
    ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
    ({"guided_json": "{"}, "guided_json"),
    ({"guided_choice": []}, "guided_choice"),
    ({"guided_grammar": "start: missing"}, "guided_grammar"),
    ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
    ({"stream": True, "stream_options": {"typo": 1}}, "stream_options.typo"),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"kv_transfer_params": {"remote_host": "elsewhere"}}, "kv_transfer_params"),
    ({"response_format": {"type": "regex"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
    ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    (with_schema({"type": "rhombus"}), "response_format"),
    (with_schema({"type": "array", "contains": {"type": "null"}}), "response_format"),
    (with_schema({"$ref": "#/$defs/missing"}), "response_format"),
    (with_schema({"enum": ["x" * 300_000]}), "response_format"),
    (with_schema(nested(70)), "response_format"),
]
COMPLETIONS_ONLY = [
    ({"prompt": None}, "prompt"),
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [[]]}, "prompt"),
    ({"prompt": ["a", ""]}, "prompt"),
    ({"prompt": ["a", 1]}, "prompt"),
    ({"prompt": [1.5]}, "prompt[0]"),
    ({"prompt": [-1]}, "prompt[0]"),
    ({"prompt": [100000]}, "prompt"),
    ({"prompt": [[1], [2, 100000]]}, "prompt"),
    ({"prompt": [1, "a"]}, "prompt"),
    ({"prompt": [1, [1]]}, "prompt"),
    ({"prompt": "a\udc00"}, "prompt"),
    ({"prompt": "a" * 4096}, "prompt"),
    ({"prompt": "a" * 1_000_000}, "prompt"),
    ({"prompt": ["a"] * 9, "n": 128}, "prompt"),
    ({"logprobs": 21}, "logprobs"),
    ({"logprobs": 20, "n": 128, "max_tokens": 4000}, "logprobs"),
    ({"best_of": 3}, "best_of"),
    ({"suffix": "a"}, "suffix"),
]
CHAT_ONLY = [
    (with_schema(chain_of_references(7000)), "response_format"),  # overflows the compiler's stack
    (with_schema({"properties": {str(i): {} for i in range(15000)}}), "response_format"),  # slow
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
    ({"messages": [{"content": "a"}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "messages[0].content"),
    (
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        "messages[0].content[0].type",
    ),
    ({"max_completion_tokens": 5000}, "max_completion_tokens"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ({"tools": [TOOL] * 1025}, "tools"),
    ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools[0].function.name"),
    ({"tools": [TOOL]}, "tools"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
]
CASES = [
    *((COMPLETION, {"prompt": "a"} | fields, name) for fields, name in EITHER + COMPLETIONS_ONLY),
    *((CHAT, {"messages": HELLO} | fields, name) for fields, name in EITHER + CHAT_ONLY),
    ("/tokenize", {}, "prompt"),
    ("/detokenize", {"tokens": [100000]}, "tokens"),
]


@pytest.fixture(scope="module")
def router(folder):
    cluster = SimulatedCluster(folder, unified=True)
    cluster.add_worker("decode")
    yield cluster.add_router(max_body_bytes=2 << 20)
    requests = cluster.generates
    cluster.close()
    assert not requests


@pytest.mark.parametrize(("path", "body", "field"), CASES, ids=[case[2] for case in CASES])
def test_a_bad_field_is_named(router, path, body, field):
    response = router.request(path, body)
    error = response.json["error"]
    assert (response.status, error["type"], error["param"]) == (400, "invalid_request_error", field)
    assert error["message"].startswith(field)


@pytest.mark.parametrize(
    "raw",
    [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b"[" * 100_000, b'{"\\ud800": NaN}'],
    ids=range(7),
)
def test_a_body_that_is_no_json_object(router, raw):
    response = router.request(COMPLETION, raw)
    assert (response.status, response.json["error"]["type"]) == (400, "invalid_request_error")


def test_an_overlong_prompt_has_openai_s_code(router):
    error = router.request(COMPLETION, {"prompt": "a" * 4090, "max_tokens": 7}).json["error"]
    assert error["code"] == "context_length_exceeded"
    assert "4096" in error["message"]


def test_unknown_names(router):
    response = router.request(CHAT, {"model": "other", "messages": HELLO})
    assert (response.status, response.json["error"]["code"]) == (404, "model_not_found")
    for path, status in ("/v1/models/a/b", 404), ("/v1/embeddings", 404), (CHAT, 405):
        response = router.request(path)
        assert (response.status, response.json["error"]["type"]) == (
            status,
            "invalid_request_error",
        )


def test_a_large_body_is_refused_before_it_is_sent(router):
    with socket.create_connection(("127.0.0.1", router.port), timeout=60) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 9999999\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_body_of_too_many_items(router):
    assert router.request(COMPLETION, {"prompt": [[]] * 300_000}).status == 413


def test_a_large_body_of_unstated_length(router):
    response = router.request("/tokenize", iter([b" " * (1 << 20)] * 3))
    assert (response.status, response.json["error"]["type"]) == (413, "invalid_request_error")


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"tokenizer.json": None}, "has no tokenizer.json"),
        ({"tokenizer.json": "{"}, "cannot be read"),
        ({"tokenizer_config.json": "["}, "tokenizer_config.json: it is not JSON"),
        ({"chat_template.jinja": "{% if %}"}, "chat template cannot be loaded"),
    ],
)
def test_broken_model_files_are_a_config_error(folder, tmp_path, files, complaint):
    with open(f"{folder}/tokenizer.json") as good:
        files = {"tokenizer.json": json.dumps(json.load(good))} | files
    for name, text in files.items():
        if text:
            (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=complaint):
        RequestPreprocessor(RouterConfig(folder=str(tmp_path), served_model_name="model"))
