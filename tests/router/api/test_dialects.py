"""What must hold alike in Chat, Responses and Messages, since one core serves them."""

import anthropic
import openai
import pytest

from router.text.tokenizer import Tokenizer
from tests.router.api.dialects import DIALECTS, SCHEMA, Chat, connect, hermes
from tests.router.simulated import HELLO, finish, wait_until
from tests.router.text.writers import WRITERS

pytestmark = pytest.mark.parametrize("kind", DIALECTS)
TOOLS = {"tide": SCHEMA, "time": {"type": "object", "properties": {}}}
CALLS = [("tide", {"port": '東京 "🛳️"\n\ndata: [DONE]'}), ("time", {})]
TURN = "<think>Look it up.</think>One moment." + "\n".join(hermes(*call) for call in CALLS)


def body(kind, **fields):
    return {kind.history_field: HELLO, kind.limit_field: 100} | fields


@pytest.mark.parametrize("tokens_per_step", [1, 7])
def test_streamed_and_whole_replies_agree(mirrored, kind, tokens_per_step):
    cluster, router = mirrored()
    cluster.tokens_per_step = tokens_per_step
    client = connect(kind, router, TOOLS)
    for written, options, expected in [
        (TURN, {}, ("Look it up.", "One moment.", CALLS, "tool_calls")),
        (hermes(*CALLS[1]), {}, ("", "", CALLS[1:], "tool_calls")),
        ("Plain é.", {}, ("", "Plain é.", [], "stop")),
        ("", {}, ("", "", [], "stop")),
        (TURN, {kind.limit_field: 5}, ("Look", "", [], "length")),
        ("a END b", {"extra_body": {"stop": " END"}}, ("", "a", [], "stop")),
    ]:
        cluster.say(written)
        whole = client.ask(HELLO, **options)
        assert (whole.reasoning, whole.text, whole.calls, whole.ending) == expected
        assert client.ask(HELLO, stream=True, **options) == whole
        assert whole.prompt_tokens == len(cluster.generates[-1].prompt)
        assert len(set(whole.call_ids)) == len(whole.calls)


@pytest.mark.parametrize(
    "form", ["deepseek_v3", "deepseek_v31", "deepseek_v32", "glm47", "kimi_k2"]
)
def test_each_familys_reasoning_and_calls_are_read(mirrored, kind, form):
    cluster, router = mirrored(tool_call_parser=form)
    cluster.say("<think>Look it up.</think>One moment." + WRITERS[form](CALLS))
    client = connect(kind, router, TOOLS)
    whole = client.ask(HELLO, **{kind.limit_field: 1000})
    assert (whole.reasoning, whole.text) == ("Look it up.", "One moment.")
    assert (whole.calls, whole.ending) == (CALLS, "tool_calls")
    assert client.ask(HELLO, stream=True, **{kind.limit_field: 1000}) == whole


def test_kimis_calls_are_replayed_with_the_ids_that_it_wrote(simulate, folder, tmp_path, kind):
    (template := tmp_path / "template.jinja").write_text(
        "{% for m in messages %}{% for call in m.tool_calls or [] %}"
        "<|tool_call_begin|>{{ call.id }}{% endfor %} {{ m.tool_call_id }}{% endfor %}"
    )
    cluster, router = simulate(chat_template=str(template))
    cluster.say(WRITERS["kimi_k2"](CALLS))
    client = connect(kind, router, TOOLS)
    first = client.ask(HELLO, stream=True)
    assert (first.text, first.calls, first.ending) == ("", CALLS, "tool_calls")
    results = client.results(zip(first.call_ids, ["06:10", "noon"], strict=True))
    client.ask([*HELLO, *first.replay, *results])
    prompt = Tokenizer(folder).decode(list(cluster.generates[-1].prompt))
    ids = prompt.replace("<|tool_call_begin|>", " ").split()
    assert ids == ["functions.tide:0", "functions.time:1"] * 2


def test_a_replayed_turn_gives_the_same_prompt_as_in_chat_and_is_cached(mirrored, kind):
    cluster, router = mirrored()
    cluster.say(TURN)
    prompts = []
    for client in connect(kind, router, TOOLS), connect(Chat, router, TOOLS):
        first = client.ask(HELLO, stream=True)
        results = client.results(zip(first.call_ids, ["06:10", "noon"], strict=True))
        second = client.ask([*HELLO, *first.replay, *results])
        assert second.cached_tokens > first.prompt_tokens - 20
        prompts.append(cluster.last_prompt())
        for number, call_id in enumerate(first.call_ids):
            prompts[-1] = prompts[-1].replace(call_id, f"call-{number}")
    assert prompts[0] == prompts[1]
    _, answer, *results = cluster.last_variables()["messages"]
    assert (answer["reasoning_content"], answer["content"]) == ("Look it up.", "One moment.")
    assert [tuple(call["function"].values()) for call in answer["tool_calls"]] == CALLS
    assert [(m["role"], m["content"]) for m in results] == [("tool", "06:10"), ("tool", "noon")]


def test_a_stream_moves_to_another_worker_in_the_middle_of_a_call(mirrored, kind):
    cluster, router = mirrored(decode=2)
    cluster.say(TURN)
    client = connect(kind, router, TOOLS)
    expected = client.ask(HELLO)
    cluster.wait_until_idle()
    cluster.hold_after = 60

    def kill_once(event):
        if cluster.hold_after:
            wait_until(lambda: router.metric("inter_token_latency_seconds_count"))
            cluster.kill(next(w for w in cluster.role("decode") if w.active))
            cluster.hold_after = None

    assert client.ask(HELLO, stream=True, on_event=kill_once) == expected
    assert router.metric("migrations_total") == 1


def test_a_stream_that_cannot_go_on_raises_in_the_client(mirrored, kind):
    cluster, router = mirrored(decode=2, max_retries=0)
    cluster.hold_after = 3

    def kill_once(event):
        if cluster.hold_after:
            cluster.kill(next(w for w in cluster.role("decode") if w.active))
            cluster.hold_after = None

    with pytest.raises((openai.APIError, anthropic.APIError), match="went away"):
        connect(kind, router).ask(HELLO, stream=True, on_event=kill_once)
    wait_until(lambda: router.metric("requests_total", route=kind.path, status="503"))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request(cluster, router, kind, stream):
    cluster.hold_after = 2
    connection = router.start(kind.path, body(kind, stream=stream))
    wait_until(lambda: cluster.generates)
    connection.close()
    wait_until(lambda: cluster.role("decode")[0].cancels)
    wait_until(lambda: router.metric("requests_total", route=kind.path, status="499"))


def test_a_full_queue_answers_429(simulate, kind):
    cluster, router = simulate(status={"max_num_seqs": 1}, max_queued_requests=1)
    cluster.hold_after = 1
    accepted = [router.start(kind.path, body(kind))]
    wait_until(lambda: router.metric("num_requests_running"))
    accepted.append(router.start(kind.path, body(kind)))
    wait_until(lambda: router.metric("num_requests_waiting"))
    refused = router.request(kind.path, body(kind, stream=True))
    assert (refused.status, refused.json["error"]["type"]) == (429, "rate_limit_error")
    assert refused.headers["Retry-After"] == "1"
    cluster.hold_after = None
    assert [finish(connection).status for connection in accepted] == [200, 200]


def test_metrics_equal_the_sum_over_replies(router, kind):
    turns = [connect(kind, router).ask(HELLO, stream=stream) for stream in (False, True)]
    wait_until(lambda: router.metric("requests_total", route=kind.path, status="200") == 2)
    assert router.metric("prompt_tokens_total") == sum(turn.prompt_tokens for turn in turns)
    assert router.metric("cached_tokens_total") == turns[1].cached_tokens > 0
    assert router.metric("generation_tokens_total") == sum(turn.output_tokens for turn in turns)


def test_sampling_fields_reach_the_worker(cluster, router, kind):
    asked = {"temperature": 0.5, "top_p": 0.9, "top_k": 4, "seed": 7}
    assert router.request(kind.path, body(kind, cache_salt="s", **asked)).status == 200
    (request,) = cluster.generates
    assert {name: getattr(request.sampling, name) for name in asked} == asked
    assert request.cache_salt == "s"
