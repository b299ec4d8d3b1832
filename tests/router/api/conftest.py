import json

import pytest

# The prompt is the template's variables as JSON, so a test can read what a dialect has made.
MIRROR = (
    "{# <tool_call> </think> #}"
    "{{ {'tools': tools, 'thinking': enable_thinking | default(none),"
    " 'effort': reasoning_effort | default(none), 'messages': messages} | tojson }}"
)


@pytest.fixture
def mirrored(simulate, tmp_path):
    """Starts a cluster of a model that reasons and calls tools as Qwen3 does."""
    template = tmp_path / "mirror.jinja"
    template.write_text(MIRROR)

    def start(**settings):
        cluster, router = simulate(chat_template=str(template), **settings)
        cluster.last_prompt = lambda: cluster.tokenizer.decode(cluster.generates[-1].prompt)
        cluster.last_variables = lambda: json.loads(cluster.last_prompt())
        return cluster, router

    return start
