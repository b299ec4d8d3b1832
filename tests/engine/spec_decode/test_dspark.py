"""DSpark's logits and confidences, wherever its window came from, and what its loader refuses."""

import csv
import itertools
import json
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from protocol.errors import ConfigError
from protocol.requests import SamplingParams
from protocol.status import STORES_ONLY
from tests.engine.deepseek_v4.official import FORMATS, SMALL, save_index, save_official
from tests.engine.deepseek_v4.published import FP4, HEAD, add_dspark, official_tensors
from tests.engine.deepseek_v4.test_checkpoints import load, save_headers
from tests.engine.driver import Driver, small_runner
from tests.engine.spec_decode.dspark import TINY, ModelWithDSpark
from tests.engine.spec_decode.injection import inject_drafts, watch_drafts
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.shared_data import published
from tests.worker.rig import Rig
from tests.worker.test_fetch import held_by

DRAFTS = 4


def note_logits(runner):
    """Fills with the logits from which drafts are drawn."""
    noted, sample = [], runner._proposer._sample
    runner._proposer._sample = lambda logits, *at: noted.append(logits) or sample(logits, *at)
    return noted


def watch(engine):
    """Lists (tokens, drafts, logits, confidences) after each step. Needs one request at a time."""
    seen, logits = [], note_logits(engine.runner)

    def note(sequence, drafts, confidences):
        own = torch.cat(logits[-len(drafts) :])
        seen.append((sequence.tokens.tolist(), drafts, own, torch.tensor(confidences)))

    watch_drafts(engine, note)
    return seen


def assert_drafts_match(model, seen):
    assert seen
    for tokens, drafts, *actual in seen:
        torch.testing.assert_close(actual, list(model.draft(tokens, drafts)), atol=1e-4, rtol=0)
        assert drafts == actual[0].argmax(dim=1).tolist()
    seen.clear()


def test_drafts_equal_those_of_deepseeks_own_code():
    folder = published("dspark-tiny")
    expected = load_file(folder / "expected.safetensors")
    tokens, runner = expected["tokens"].tolist(), small_runner(folder, speculative_tokens=5)
    driver, logits, done = Driver(runner), note_logits(runner), 0
    for index, position in enumerate(expected["positions"].tolist()):

        def force_anchor(target_logits, anchor=tokens[position + 1]):
            target_logits[:, anchor] = 1e9

        plan = driver.plan({0: tokens[done : position + 1]})
        result, done = runner.launch(plan, force_anchor).result(), position + 1
        assert result.drafts == [expected["draft_ids"][index].tolist()]
        actual = torch.cat(logits[-5:]), torch.tensor(result.confidences[0]).logit()
        wanted = expected["draft_logits"][index], expected["confidence_logits"][index]
        torch.testing.assert_close(actual, wanted, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def rig(with_dspark):
    settings = {"max_num_batched_tokens": 100, "kv_cache_tokens": 4096}
    with Rig(with_dspark.folder, speculative_tokens=DRAFTS, **settings) as rig:
        inject_drafts(rig.decode, with_dspark.folder, itertools.cycle([0, 4, 1, 2, 3]))
        rig.seen = watch(rig.decode.engine)
        yield rig


@pytest.mark.parametrize("length", [1, 12, 122])
def test_drafts_match_the_oracle_after_every_accepted_length(rig, with_dspark, length):
    prompt, before = random_prompt(length), rig.decode.status.accepted_drafts
    assert_greedy(with_dspark.folder, prompt, rig.ask(prompt, 17).tokens)
    assert rig.decode.status.accepted_drafts - before >= 8
    assert_drafts_match(with_dspark, rig.seen)


def test_its_window_comes_with_a_hit_whatever_token_follows(rig, with_dspark):
    shared, hits = random_prompt(256, seed=1), []
    for ending, request in (([7, 8], {}), ([9, 8], {}), ([10], {"prefill": None})):
        hits.append(rig.ask(shared + ending, 3, request=request).prefilled.cached_tokens)
        assert_drafts_match(with_dspark, rig.seen)
    assert hits == [0, 256, 256]


def test_its_window_comes_with_a_fetched_prefix(rig, with_dspark):
    history = random_prompt(250, seed=2)
    turn = history + rig.ask(history, 9).tokens + random_prompt(2)
    rig.seen.clear()
    before = rig.prefill.status.fetched_tokens
    rig.ask(turn, 3, request=held_by(rig.decode, 256))
    assert rig.prefill.status.fetched_tokens - before == 256
    assert_drafts_match(with_dspark, rig.seen)


def test_a_prefill_worker_loads_only_what_stores_rows(rig):
    prefill, decode = (node.engine.runner._model for node in (rig.prefill, rig.decode))
    assert [node.status.kernels["drafts"] for node in rig.nodes] == [STORES_ONLY, "dspark"]
    needed = ("main_proj", "main_norm", "wkv", "kv_norm")
    values = sum(
        torch.Size(shape).numel()
        for name, (_, shape) in official_tensors(TINY).items()
        if name.startswith("mtp.") and name.split(".")[-2] in needed
    )
    extra = prefill.weight_bytes - load(rig.prefill.worker._config.engine.folder).weight_bytes
    assert 4 * values <= extra < 8 * values < decode.weight_bytes - prefill.weight_bytes


@pytest.mark.parametrize("form", ["fp8", "fp4"])
def test_quantized_weights_draft_like_the_oracle(tmp_path, form):
    config = add_dspark(SMALL | FORMATS[form] | {"num_hidden_layers": 2}, targets=2, rank=16)
    model = ModelWithDSpark(tmp_path, config)
    with Rig(model.folder, speculative_tokens=5) as rig:
        seen = watch(rig.decode.engine)
        rig.ask(random_prompt(20), 2)
    assert_drafts_match(model, seen)


def test_drafts_are_drawn_with_the_noise_of_their_own_positions(with_dspark):
    """At this temperature the noise alone picks each token, so every draft must be right."""
    runner = small_runner(with_dspark.folder, speculative_tokens=5)
    hot, prompt = SamplingParams(max_tokens=6, temperature=1e6), random_prompt(9)
    first = runner.launch(Driver(runner).plan({0: prompt}, sampling=hot)).result()
    [answer] = Driver(runner).generate([prompt], 6, sampling=hot)
    assert first.tokens + first.drafts[0] == answer
    assert len(set(answer)) > 3


def test_the_real_checkpoints_names_and_shapes_are_accepted(tmp_path):
    config = json.loads(published("deepseek-v4/flash-0731.config.json").read_text())
    config |= {"n_routed_experts": 160}  # The listed checkpoint was pruned.
    tensors = {}
    with published("deepseek-v4/flash-0731-reap160.tensors.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            form = row["dtype"], tuple(map(int, row["shape"].split("x")))
            names = (row["name"].replace(".E.", f".{n}.") for n in range(int(row["count"])))
            tensors |= dict.fromkeys(names, form)
    assert Counter(name[:5] for name in tensors).keys() >= {"mtp.0", "mtp.1", "mtp.2"}
    save_headers(tmp_path, config, tensors)
    with pytest.raises(ConfigError, match="too little memory"):  # Every header was checked first.
        load(tmp_path, dtype="bfloat16", memory_bytes=1 << 30, speculative_tokens=5)


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (TINY, {"speculative_tokens": 6}, "6 is too many .* DSpark drafter makes at most 5"),
        (TINY, {"speculative_method": "mtp"}, "its drafter is dspark. Use dspark or ngram"),
        (SMALL | HEAD, {"speculative_method": "dspark"}, "its drafter is mtp. Use mtp or ngram"),
        (SMALL, {"speculative_method": "dspark"}, "it has no drafter. Use ngram"),
        (TINY | {"dspark_target_layer_ids": [2, 3]}, {}, "dspark_target_layer_ids .* does not fit"),
        (TINY | {"dspark_noise_token_id": 9999}, {}, "dspark_noise_token_id .* does not fit"),
    ],
)
def test_a_refusal_says_what_the_checkpoint_has(tmp_path, config, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(save_official(tmp_path, config), **{"speculative_tokens": 2} | settings)


def test_a_model_that_never_has_a_drafter_is_refused_too(tiny_model):
    with pytest.raises(ConfigError, match="it has no drafter"):
        load(tiny_model(), speculative_tokens=2, speculative_method="mtp")


def test_ngram_leaves_the_checkpoints_drafter_unread(with_dspark):
    runner = small_runner(with_dspark.folder, speculative_tokens=8, speculative_method="ngram")
    assert runner.kernels["drafts"] == "ngram"
    assert runner.fingerprint == small_runner(with_dspark.folder).fingerprint


def test_dummy_weights_have_the_drafter_that_the_config_names(tmp_path):
    folder = save_index(tmp_path, add_dspark(SMALL | FP4, rank=16), {})
    with Rig(folder, load_format="dummy", speculative_tokens=5, kv_cache_dtype="fp8") as rig:
        assert len(rig.ask(random_prompt(20), 8).tokens) == 8
        assert len(rig.decode.engine.runner._model.drafter.block.stages) == 3
        assert rig.decode.status.drafted_steps
