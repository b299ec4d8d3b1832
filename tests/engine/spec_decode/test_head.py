"""Wrong drafts are only rejected, so right output says nothing of a head. Its logits do."""

import itertools

import pytest
import torch
from safetensors.torch import load_file

from engine.runner.startup import load_runner
from protocol.config import EngineConfig
from protocol.errors import ConfigError
from tests.engine.deepseek_v4.official import FORMATS, SMALL, dequantized, save_official
from tests.engine.deepseek_v4.published import HEAD
from tests.engine.deepseek_v4.tiny import save_tiny_v4
from tests.engine.spec_decode.head import SETTINGS, add_tensors
from tests.engine.spec_decode.injection import had_room, inject_drafts, watch_drafts
from tests.support.oracle import assert_greedy, random_prompt
from tests.worker.rig import Rig

DRAFTS = 3


def watch_head(node):
    """Lists (tokens, drafts, their logits) after each step. Needs one request at a time."""
    seen, logits = [], []
    drafting = node.engine.runner._proposer
    sample = drafting._sample

    def note_logits(values, *where):
        logits.append(values.clone())
        return sample(values, *where)

    def note_drafts(sequence, drafts, _):
        if had_room(sequence, drafts):
            seen.append((sequence.tokens.tolist(), drafts, torch.cat(logits[-DRAFTS:])))

    drafting._sample = note_logits
    watch_drafts(node.engine, note_drafts)
    return seen


def assert_drafts_match(with_head, seen):
    assert seen
    for tokens, drafts, logits in seen:
        torch.testing.assert_close(
            logits, with_head.draft_logits(tokens, drafts), atol=1e-4, rtol=0
        )
        assert drafts == logits.argmax(dim=1).tolist()
    seen.clear()


@pytest.fixture(scope="module")
def rig(with_head):
    with Rig(with_head.folder, speculative_tokens=DRAFTS, max_num_batched_tokens=100) as rig:
        inject_drafts(rig.decode, with_head.folder, itertools.cycle([0, 3, 1, 2]))
        rig.seen = watch_head(rig.decode)
        yield rig


@pytest.mark.parametrize("length", [1, 2, 30, 122])
def test_draft_logits_match_the_oracle_after_every_accepted_length(rig, with_head, length):
    prompt = random_prompt(length)
    before = rig.decode.status.accepted_drafts
    assert_greedy(with_head.folder, prompt, rig.ask(prompt, 15).tokens)
    assert rig.decode.status.accepted_drafts - before >= 6
    assert_drafts_match(with_head, rig.seen)


@pytest.mark.parametrize("split", [True, False])
def test_a_hit_on_the_heads_rows_needs_the_following_token_too(rig, with_head, split):
    shared = random_prompt(256, seed=split)
    hits = []
    for ending in ([7, 8], [7, 9], [10, 8]):
        answer = rig.ask(shared + ending, 5, request={} if split else {"prefill": None})
        assert_greedy(with_head.folder, shared + ending, answer.tokens)
        assert_drafts_match(with_head, rig.seen)
        hits.append(answer.prefilled.cached_tokens)
    assert hits == [0, 256, 0]


@pytest.mark.parametrize("form", ["fp8", "fp4"])
def test_a_quantized_head_drafts_like_its_dequantized_weights(tmp_path, form):
    config = SMALL | FORMATS[form] | HEAD | {"num_hidden_layers": 2}

    def draft_logits(changes):
        with Rig(save_official(tmp_path, config, changes), speculative_tokens=DRAFTS) as rig:
            seen = watch_head(rig.decode)
            rig.ask(random_prompt(20), 2 + DRAFTS)
        return torch.cat([logits for _, _, logits in seen])

    packed, plain = draft_logits({}), {}
    stored = {n: t for shard in tmp_path.glob("*.safetensors") for n, t in load_file(shard).items()}
    for name, scale in stored.items():
        if name.startswith("mtp.") and name.endswith(".scale"):
            weight = name.replace(".scale", ".weight")
            plain |= {name: None, weight: dequantized(stored[weight], scale)}
    assert "mtp.0.e_proj.weight" in plain
    torch.testing.assert_close(packed, draft_logits(plain), atol=1e-4, rtol=0)


def test_workers_with_and_without_the_head_refuse_to_pair(with_head):
    with Rig(with_head.folder, prefill=0, speculative_tokens=1) as rig:
        rig.add("prefill", speculative_tokens=None)
        rig.announce()
        rig.run_until(lambda: rig.decode.status.pairs[0].refused)
        assert "drafting_window" in rig.decode.status.pairs[0].detail


def test_another_drafter_is_refused_by_name_only_when_speculation_is_asked_for(tmp_path):
    folder = save_tiny_v4(tmp_path, SETTINGS)
    assert (
        load_runner(EngineConfig(folder=folder, speculative_tokens=2)).kernels["drafts"] == "ngram"
    )
    add_tensors(folder, {f"mtp.{stage}.fc.weight": torch.ones(2) for stage in range(3)})
    assert load_runner(EngineConfig(folder=folder)).speculative_tokens == 0
    with pytest.raises(ConfigError, match=r"neither DSpark's .* nor MTP's .* ngram"):
        load_runner(EngineConfig(folder=folder, speculative_tokens=2))
