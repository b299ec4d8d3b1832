"""One real cluster, started by a command line that was written for vLLM."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.serving import serve
from tests.support.tiny_models import save_byte_tokenizer

FLAGS = """
    --prefill 0 --device cpu --kv-cache-tokens 2K --tensor-parallel-size 1 --trust-remote-code
    --max-model-len 0.5k --gpu-memory-utilization 0.9 --enable-auto-tool-choice --dtype float
    --tool-call-parser hermes --reasoning-parser qwen3 --speculative-config {"method":"ngram"}
"""
BOM = "\ufeff"


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    """The model has no tokenizer, and asks for its own code. The tokenizer was saved on Windows."""
    model = Path(shutil.copytree(tiny_model(), tmp_path_factory.mktemp("vllm") / "model"))
    for path in [*model.glob("tokenizer*"), *model.glob("*.jinja")]:
        path.unlink()
    config = json.loads((model / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    (model / "config.json").write_text(BOM + json.dumps(config))
    (model / "remote.py").write_text("raise SystemExit('remote code ran')")
    save_byte_tokenizer(tokenizer := model.with_name("tokenizer"))
    (tokenizer / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    for path in tokenizer.iterdir():
        path.write_text(BOM + path.read_text())
    with serve(model, "--tokenizer", tokenizer, *FLAGS.split()) as server:
        yield server


def test_it_serves_with_the_other_tokenizer_and_its_template(server):
    with server.client() as client:
        assert client.models.list().data[0].max_model_len == 500
        messages = [{"role": "user", "content": "abc"}]
        chat = client.chat.completions.create(model=server.model, messages=messages, max_tokens=1)
        grammar = {"structured_outputs": {"choice": ["ferry"]}}
        forced = client.completions.create(model=server.model, prompt="a", extra_body=grammar)
    assert (chat.usage.prompt_tokens, forced.choices[0].text) == (len("abc!"), "ferry")
    assert "--trust-remote-code is not needed" in server.log
