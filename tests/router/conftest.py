import json
import logging

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.router.simulated import SimulatedCluster

CHATML = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|python_tag|>", "\uff5cDSML\uff5c"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tokenizer with a token a byte, and the added tokens of the models that call tools."""
    path = tmp_path_factory.mktemp("tokenizer")
    symbols = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    tokenizer.save(str(path / "tokenizer.json"))
    (path / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML}))
    return str(path)


@pytest.fixture
def simulate(folder, caplog):
    """Starts workers and a router. Afterwards nothing may be left running, charged or broken."""
    clusters = []

    def start(prefill=1, decode=1, status=None, max_model_len=4096, **settings):
        cluster = SimulatedCluster(folder, not prefill, max_model_len)
        clusters.append(cluster)
        for role in ["prefill"] * prefill + ["decode"] * decode:
            cluster.add_worker(role, **status or {})
        router = cluster.add_router(**settings)
        cluster.wait_until_connected()
        return cluster, router

    yield start
    for cluster in clusters:
        try:
            cluster.wait_until_idle()
        finally:
            cluster.close()
    records = caplog.get_records("call")
    assert not [r for r in records if r.exc_info and r.levelno >= logging.ERROR]


@pytest.fixture
def cluster(simulate):
    return simulate()[0]


@pytest.fixture
def router(cluster):
    return cluster.routers[0]
