"""The official clients finish a streamed tool loop against `kvferry serve`.

Nothing is forced or scripted: the model has learnt the conversation, and chooses its own calls.
"""

import asyncio
import os
import signal
import urllib.request

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.router.api.dialects import DIALECTS, SCHEMA, Messages
from tests.support.serving import PATIENCE_S, serve
from tests.support.taught_model import save_taught_model

KEY = "unused"
QUESTION = "Which port has high water first?"
TIDES = {"Oslo": "06:10", "Bergen": "07:45", "Tromsø": "05:20"}
# Each turn has its reasoning, its text and the ports that it asks about.
TURNS = [
    ("I know none by heart.", "Let me look.", ["Oslo"]),
    ("Two more.", "", ["Bergen", "Tromsø"]),
    ("Five is earliest.", "Tromsø, at 05:20.", []),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    messages = [{"role": "user", "content": QUESTION}]
    for reasoning, text, ports in TURNS:
        calls = [{"function": {"name": "tide", "arguments": {"port": port}}} for port in ports]
        answer = {"reasoning_content": reasoning, "content": text, "tool_calls": calls}
        messages.append({"role": "assistant", **answer})
        messages += [{"role": "tool", "content": TIDES[port]} for port in ports]
    folder = tmp_path_factory.mktemp("taught")
    lengths = save_taught_model(folder, messages, [{"function": {"name": "tide"}}])
    with serve(folder, "--dtype", "float32") as server:
        server.prompt_lengths = lengths
        yield server


def migrations(server):
    with urllib.request.urlopen(f"{server.url}/metrics", timeout=PATIENCE_S) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == "kvferry_router_migrations_total")


def assert_usage(server, prompt_tokens, cached_tokens):
    """Each prompt is the one that transformers renders, and finds the one before it cached."""
    assert prompt_tokens == server.prompt_lengths
    assert cached_tokens[0] == 0
    for earlier, cached in zip(prompt_tokens, cached_tokens[1:], strict=False):
        assert cached >= earlier - 16


def run_loop(server, kind, salt, **options):
    if kind is Messages:
        official = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0)
    else:
        official = server.client()
    history, turns = [{"role": "user", "content": QUESTION}], []
    with official:
        client = kind(official, {"tide": SCHEMA}, server.model)
        while not turns or turns[-1].ending == "tool_calls":
            turn = client.ask(history, stream=True, extra_body={"cache_salt": salt}, **options)
            outputs = [TIDES[arguments["port"]] for _, arguments in turn.calls]
            history += [*turn.replay, *client.results(zip(turn.call_ids, outputs, strict=True))]
            turns.append(turn)
    said = [(t.reasoning, t.text, [arguments["port"] for _, arguments in t.calls]) for t in turns]
    assert said == TURNS
    assert_usage(server, [t.prompt_tokens for t in turns], [t.cached_tokens for t in turns])


@pytest.mark.parametrize("kind", DIALECTS)
def test_a_client_finishes_its_loop(server, kind):
    run_loop(server, kind, salt=kind.path)


def test_the_agents_sdk_finishes_its_loop(server):
    import agents

    agents.set_tracing_disabled(True)  # Traces would be sent to OpenAI.
    asked = []

    @agents.function_tool
    def tide(port: str) -> str:
        """Gives the time of high water."""
        asked.append(port)
        return TIDES[port]

    async def run():
        options = {"base_url": f"{server.url}/v1", "api_key": KEY, "max_retries": 0}
        async with openai.AsyncOpenAI(**options) as client:
            model = agents.OpenAIResponsesModel(server.model, client)
            result = agents.Runner.run_streamed(
                agents.Agent(name="pilot", model=model, tools=[tide]), QUESTION
            )
            events = [event async for event in result.stream_events()]
        return result, [event.data for event in events if event.type == "raw_response_event"]

    result, events = asyncio.run(run())
    assert (result.final_output, sorted(asked)) == (TURNS[-1][1], sorted(TIDES))
    thought = "".join(e.delta for e in events if e.type == "response.reasoning_text.delta")
    assert thought == "".join(turn[0] for turn in TURNS)
    usages = [response.usage for response in result.raw_responses]
    cached = [usage.input_tokens_details.cached_tokens for usage in usages]
    assert_usage(server, [usage.input_tokens for usage in usages], cached)


def test_a_loop_survives_the_death_of_its_decode_worker(server):
    victims = []

    def kill(event):
        while victims:
            os.kill(victims.pop(), signal.SIGKILL)

    # The signal is sent at the first event. On a busy host, the answer may be over by then.
    for attempt in range(3):
        (decode,) = server.workers("decode")
        victims.append(decode["pid"])
        run_loop(server, Messages, salt=f"attempt {attempt}", on_event=kill)
        if migrations(server):
            break
    assert migrations(server) == 1
