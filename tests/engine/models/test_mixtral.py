"""What the tests of every variant in tests/support/tiny_models.py leave out for Mixtral."""

import json

from tests.engine.models.test_loading import assert_equals_transformers
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import ROOT, wait_for
from tests.support.tiny_models import save_tiny_model
from tests.worker.ranks import ranks


def assert_pair_equals_transformers(folder, prefill_size, decode_size):
    prompts = [random_prompt(length) for length in (17, 90)]
    with ranks(folder, prefill_size, decode_size) as (rig, _, decode):
        answers = [rig.submit(prompt) for prompt in prompts]
        rig.finish(*answers)
        wait_for(lambda: decode.status().kv_bytes_received > 0, "KV to cross the pair")
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(folder, prompt, answer.tokens)


def test_a_pair_with_two_ranks_each_equals_transformers(tiny_model):
    assert_pair_equals_transformers(tiny_model("mixtral"), (2, 1), (2, 1))


def test_a_sliding_window_equals_transformers(tmp_path):
    assert_equals_transformers(save_tiny_model(tmp_path, "mixtral", sliding_window=9))


def test_a_silent_config_means_what_it_means_to_transformers(tmp_path):
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    save_tiny_model(tmp_path, "mixtral", num_local_experts=8, **heads)
    path = tmp_path / "config.json"
    silent = ("rope", "rms_norm", "num_key_value", "num_local", "num_experts", "sliding", "max_pos")
    config = json.loads(path.read_text())
    path.write_text(json.dumps({key: config[key] for key in config if not key.startswith(silent)}))
    assert_equals_transformers(tmp_path)


def test_the_guide_shows_the_source_as_it_is():
    source = (ROOT / "engine/models/mixtral.py").read_text()
    assert source[source.index("class Mixtral") :] in (ROOT / "docs/extending.md").read_text()
