"""What clients and gateways add to a request is accepted, unless it would change the answer."""

import pytest

from tests.router.api.dialects import DIALECTS, SCHEMA, Chat, Messages, Responses, connect
from tests.router.simulated import HELLO

every_dialect = pytest.mark.parametrize("kind", DIALECTS)
CACHED = {"cache_control": {"type": "ephemeral"}}
TIDE = {"name": "tide", "parameters": SCHEMA}
HARMLESS = [
    {"user": "u", "metadata": {"user_id": "u"}, "session_id": "s", "request_id": "r"},
    {"store": True, "prompt_cache_key": "k", "cache_prompt": True, **CACHED},
    {"service_tier": "auto", "priority": 3, "prediction": {"type": "content", "content": "a"}},
    {"stream_interval": 4, "usage": {"include": True}, "never_heard_of": None},
    {"bad_words": [], "functions": [], "function_call": "none", "vllm_xargs": {}, "echo": False},
]
HARMLESS_IN = {
    Chat: [
        {"stream": False, "stream_options": {"include_usage": True, "never_heard_of": None}},
        {"response_format": {"type": "text", "schema": None}, "verbosity": "low", "tools": []},
    ],
    Responses: [
        {"reasoning": {"summary": "auto", "mode": "standard"}, "context_management": []},
        {"stream_options": {"include_obfuscation": False}, "max_tool_calls": 3},
    ],
    Messages: [{"output_config": {"task_budget": None}, "server_timeout_minutes": 15}],
}


def sent(cluster, router, kind, **fields):
    """The prompt and the sampling parameters that a request comes to."""
    response = router.request(kind.path, {kind.history_field: HELLO, "seed": 1} | fields)
    assert response.status == 200, response.text
    return cluster.generates[-1].prompt, cluster.generates[-1].sampling


@every_dialect
def test_fields_that_cannot_change_the_answer_are_accepted(cluster, router, kind):
    plain = sent(cluster, router, kind)
    for fields in HARMLESS + HARMLESS_IN[kind]:
        assert sent(cluster, router, kind, **fields) == plain


def test_vllms_options_may_be_spelt_out_in_full(cluster, router):
    unset = dict.fromkeys(["json", "choice", "whitespace_pattern", "structural_tag"])
    options = unset | {"regex": "a+", "disable_additional_properties": False}
    expected = sent(cluster, router, Chat, guided_regex="a+")
    assert sent(cluster, router, Chat, structured_outputs=options) == expected


@every_dialect
def test_a_field_that_would_change_the_answer_is_refused_by_name(cluster, router, kind):
    for name, value in [
        ("moderation", {"model": "m"}),
        ("web_search_options", {}),
        ("bad_words", ["ferry"]),
        ("functions", [TIDE]),
        ("thinking_token_budget", 0),
        ("modalities", ["text", "audio"]),
    ]:
        response = router.request(kind.path, {kind.history_field: HELLO, name: value})
        assert response.status == 400
        assert response.json["error"]["message"] == f"{name}: is not supported"
    assert not cluster.generates


def test_chat_names_the_images_and_hosted_tools_that_it_refuses(router):
    image = {"image_url": {"url": "data:image/png;base64,AA=="}, "type": "image_url"}
    for fields, start in [
        (
            {"messages": [*HELLO, {"role": "tool", "content": ["Here:", image]}]},
            "messages[1].content[1].type: 'image_url' is not supported",
        ),
        (
            {"tools": [{"web_search": {}, "type": "web_search"}]},
            "tools[0].type: 'web_search' is not supported",
        ),
    ]:
        response = router.request(Chat.path, {"messages": HELLO} | fields)
        assert response.status == 400 and response.json["error"]["message"].startswith(start)


@every_dialect
def test_a_billing_header_does_not_reach_the_prompt(cluster, router, kind):
    header = "x-anthropic-billing-header: cc_version=2.1.37.0d9; cc_entrypoint=cli; cch={};"
    blocks = [{"type": "text", "text": text} for text in (header.format("fa690"), "Be brief.")]
    joined = [header.format("0aaa9") + between + "Be brief." for between in ("\n", "\r\n", " ", "")]
    for system in "Be brief.", blocks, *joined, "x-anthropic-billing-header: 0aaa9\nBe brief.":
        connect(kind, router).ask([{"role": "system", "content": system}, *HELLO])
    if kind is not Messages:
        connect(kind, router).ask([{"role": "developer", "content": blocks}, *HELLO])
    assert len({tuple(request.prompt) for request in cluster.generates}) == 1
    connect(kind, router).ask([{"role": "user", "content": header}])
    assert header in cluster.tokenizer.decode(cluster.generates[-1].prompt)


@every_dialect
def test_marks_for_other_servers_caches_do_not_reach_the_prompt(mirrored, kind):
    cluster, router = mirrored()
    tool = kind(None).tool("tide", SCHEMA)
    plain = sent(cluster, router, kind, tools=[tool])
    for mark in CACHED, {"defer_loading": False}, {"prompt_cache_breakpoint": {}}:
        history = [{"role": "user", "content": [{"type": "text", "text": "Hello", **mark}]}]
        fields = {kind.history_field: history, "tools": [tool | mark]}
        assert sent(cluster, router, kind, **fields) == plain


def test_chat_replays_an_answer_however_its_client_spells_it(mirrored):
    cluster, router = mirrored()
    for thought, text in [
        ({"type": "thinking", "thinking": "Hm.", "signature": "s"}, "No."),
        ({"type": "thinking", "thinking": ["Hm."]}, {"type": "refusal", "refusal": "No."}),
        ({"type": "reasoning", "text": "Hm."}, {"type": "output_text", "text": "No."}),
    ]:
        answer = {"role": "assistant", "content": [{"type": "redacted_thinking"}, thought, text]}
        router.chat([*HELLO, answer, *HELLO])
        seen = cluster.last_variables()["messages"][1]
        assert (seen["reasoning_content"], seen["content"]) == ("Hm.", "No.")


@every_dialect
def test_a_tool_may_return_nothing(mirrored, kind):
    cluster, router = mirrored()
    client = connect(kind, router)
    client.ask([*HELLO, *client.results([("call_1", None)])])
    seen = cluster.last_variables()["messages"][-1]
    assert (seen["role"], seen["content"]) == ("tool", "")


@every_dialect
def test_half_an_emoji_does_not_end_a_conversation(mirrored, kind):
    cluster, router = mirrored()
    tools = [kind(None).tool("tide", {"description": "\udef3"})]
    history = [*HELLO, *kind(None).results([("call_1", "🛳 \\ud83d \ud83d")])]
    sent(cluster, router, kind, tools=tools, **{kind.history_field: history})
    assert cluster.last_variables()["messages"][-1]["content"] == "🛳 \\ud83d \ufffd"
    # Two salts must never become one.
    refused = router.request(kind.path, {kind.history_field: history, "cache_salt": "\ud83d"})
    assert refused.json["error"]["message"].startswith("cache_salt: holds NaN")


def test_chat_takes_openrouters_reasoning(mirrored):
    cluster, router = mirrored()
    cluster.say("<think>Hm.</think>Six.")
    for options, expected in [
        ({"effort": "low", "summary": "auto"}, (True, "low", "Hm.")),
        ({"enabled": False}, (False, None, "Hm.")),
        ({"exclude": True, "max_tokens": None}, (None, None, None)),
    ]:
        message = router.chat(extra_body={"reasoning": options}).choices[0].message.to_dict()
        seen = cluster.last_variables()
        assert (seen["thinking"], seen["effort"], message.get("reasoning_content")) == expected
    refused = router.request(Chat.path, {"messages": HELLO, "reasoning": {"max_tokens": 9}})
    assert refused.json["error"]["message"] == "reasoning.max_tokens: is not supported"


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_chat_takes_allowed_tools(mirrored, mode):
    cluster, router = mirrored()
    tide, time = (Chat(None).tool(name, SCHEMA) for name in ("tide", "time"))
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "time"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    expected = sent(cluster, router, Chat, tools=[time], tool_choice=mode)
    assert sent(cluster, router, Chat, tools=[tide, time], tool_choice=choice) == expected
    refused = router.request(
        Chat.path, {"messages": HELLO, "tool_choice": {"type": choice["type"]}}
    )
    assert refused.json["error"]["message"] == "tool_choice.allowed_tools: is required"
