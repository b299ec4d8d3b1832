"""DeepSeek-V4's prompts, against DeepSeek's own library and test vectors."""

import json
import random

import deepseek_recipe
import pytest

from router.text.conversation import Constraint
from router.text.template import ChatTemplate
from tests.router.simulated import SimulatedCluster
from tests.router.text.conversations import conversation_of
from tests.router.text.writers import DSML

WORDS = ["tide", " ", "\n", "渡し船", '"', "\\", "{x}", "<b>", "🛳️", "\t"]
VALUES = [0, -7, 1.5, 1e-7, 2.0, True, None, [], {}, [1, {"é": "a\nb"}]]
SCHEMA = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "number"}}}
EFFORTS = ["none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra"]


def random_messages(draws):
    def text():
        return "".join(draws.choices(WORDS, k=draws.randrange(4)))

    def content():
        parts = [{"type": "text", "text": text()} for _ in range(draws.randint(1, 3))]
        return draws.choice([text(), text(), parts])

    def call(number):
        given = {
            key: draws.choice([text(), *VALUES]) for key in draws.sample("xyz", draws.randrange(4))
        }
        arguments = json.dumps(given)[: draws.choice([None, None, None, -1, 0])]
        # The ids ascend, since the library sorts calls by them and kvferry keeps their order.
        function = {"name": draws.choice("fg"), "arguments": arguments}
        return {"id": f"call_{len(messages):02}{number}", "type": "function", "function": function}

    messages = []
    for role in draws.choices(
        ["system", "user", "assistant", "latest_reminder"], [2, 4, 4, 1], k=draws.randint(1, 8)
    ):
        messages.append(
            {"role": role, "content": text() if role == "latest_reminder" else content()}
        )
        if role == "assistant":
            messages[-1] |= draws.choice([{}, {"reasoning_content": text()}])
            if calls := [call(number) for number in range(draws.randrange(3))]:
                messages[-1]["tool_calls"] = calls
            for answered in draws.sample(calls, len(calls)):
                messages.append(
                    {"role": "tool", "tool_call_id": answered["id"], "content": content()}
                )
    return messages


def random_request(draws):
    """Returns a body for DeepSeek's API, and the same as fields of a Conversation."""
    body, fields = {"messages": random_messages(draws)}, {}
    if draws.random() < 0.5:
        body["reasoning_effort"] = fields["reasoning_effort"] = draws.choice(EFFORTS)
    if draws.random() < 0.5:
        fields["thinking"] = draws.random() < 0.6
        body["thinking"] = {"type": "enabled" if fields["thinking"] else "disabled"}
    if draws.random() < 0.6:
        functions = {"name": "f"}, {"parameters": SCHEMA, "description": "Gö.", "name": "g"}
        body["tools"] = fields["tools"] = [{"type": "function", "function": f} for f in functions]
        choice = draws.choice(["auto", "auto", "none", "required", "g"])
        body["tool_choice"] = fields["tool_choice"] = choice
        if choice == "g":
            body["tool_choice"] = {"type": "function", "function": {"name": "g"}}
            fields |= {"tool_choice": "required", "named_tool": "g"}
    match draws.randrange(6):
        case 0:
            body["messages"].insert(0, {"role": "system", "content": "Use json."})
            body["response_format"] = {"type": "json_object"}
            fields["constraint"] = Constraint("json_object")
        case 1:
            described = {"name": "answer", "schema": SCHEMA}
            body["response_format"] = {"type": "json_schema", "json_schema": described}
            fields["constraint"] = Constraint("json", SCHEMA)
    if body["messages"][-1]["role"] == "assistant" and fields.get("tool_choice") != "required":
        body["messages"][-1]["prefix"] = fields["continue_final_message"] = draws.random() < 0.7
    return body, fields


def test_prompts_equal_those_of_deepseek_recipe(deepseek_v4):
    template, encoding = ChatTemplate(deepseek_v4), deepseek_recipe.DeepseekV4Encoding()
    options = deepseek_recipe.ConversionOptions(default_thinking_mode=False)
    compared = 0
    for seed in range(3000):
        body, fields = random_request(random.Random(seed))
        try:
            request = deepseek_recipe.ChatCompletionRequest(body | {"model": "DeepSeek-V4-Pro"})
            expected = encoding.render_conversation(request.convert(options).conversation).prompt
        except deepseek_recipe.ConversionError:  # It refuses to force a call while thinking, say.
            continue
        prompt = template.render(conversation_of(body["messages"], **fields))
        if fields.get("tool_choice") == "required":  # Here the grammar has the model write this.
            prompt += f"\n\n<{DSML}tool_calls>\n"
        assert prompt == expected, seed
        compared += 1
    assert compared > 2000


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_deepseeks_vectors_match_when_sent_through_the_api(v4_cluster, v4_files, number):
    cluster, router = v4_cluster
    vectors = v4_files / "encoding-vectors"
    given = json.loads((vectors / f"test_input_{number}.json").read_bytes())
    body = given if isinstance(given, dict) else {"messages": given}
    body |= {"add_generation_prompt": False, "chat_template_kwargs": {"thinking": number != 4}}
    router.chat(body.pop("messages"), max_tokens=1, extra_body=body)
    expected = (vectors / f"test_output_{number}.txt").read_text("utf-8")
    assert cluster.tokenizer.decode(cluster.generates[-1].prompt) == expected


@pytest.fixture(scope="module")
def v4_cluster(deepseek_v4):
    cluster = SimulatedCluster(deepseek_v4, True, 4096)
    try:
        cluster.add_worker("decode")
        router = cluster.add_router()
        cluster.wait_until_connected()
        yield cluster, router
    finally:
        cluster.close()
