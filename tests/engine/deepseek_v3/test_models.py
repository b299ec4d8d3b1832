"""The models with latent attention give transformers' answers, however they are served."""

import itertools
import json
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks.shapes import MODELS
from engine.kernels.mla import reference
from engine.models.loader import default_block_size
from engine.models.registry import read_config
from hardware.platform import GRAPH_KERNELS
from protocol.errors import ConfigError
from tests.engine.deepseek_v3.tiny import FAMILIES, ModelWithMTP, quantize_to_fp8, save_tiny
from tests.engine.deepseek_v4.test_checkpoints import our_logits
from tests.engine.distributed.test_graphs import drafts_of_three_requests
from tests.engine.distributed.test_tokens import GREEDY, assert_answers
from tests.engine.driver import Driver, small_runner
from tests.engine.models.test_loading import edit_weights
from tests.engine.spec_decode.injection import inject_drafts
from tests.engine.spec_decode.test_head import DRAFTS, assert_drafts_match, watch_head
from tests.support.oracle import assert_greedy, oracle_logits, random_prompt
from tests.support.ranks import Group
from tests.support.serving import serve, wait_for
from tests.worker.ranks import ranks
from tests.worker.rig import Rig
from tests.worker.test_fetch import held_by


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("mla"), request.param)


def test_logits_equal_transformers_past_the_indexers_top_k(folder):
    prompt = random_prompt(150)
    expected = oracle_logits(folder, prompt)
    torch.testing.assert_close(our_logits(folder, prompt), expected, atol=1e-4, rtol=0)


def test_long_chunks_are_expanded_beside_short_ones_and_decodes(tmp_path):
    folder, prompts = save_tiny(tmp_path, "v3"), [random_prompt(n) for n in (200, 9, 500, 30)]
    with (
        mock.patch.object(
            reference, "expanded_attention", wraps=reference.expanded_attention
        ) as spy,
        Group(folder, max_num_batched_tokens=420) as group,
    ):
        assert_answers(folder, group, [prompts])
    steps = [call.args[4:6] for call in spy.call_args_list]
    assert any(batch.decodes and spans[0].start for batch, spans in steps)
    assert any(len(batch.spans) > batch.decodes + len(spans) for batch, spans in steps)


def assert_handed_off_cached_and_fetched(folder):
    with Rig(folder, max_num_batched_tokens=100, kv_cache_tokens=1024) as rig:
        prompt = random_prompt(280)
        turn = prompt + rig.ask(prompt, 3, request={"prefill": None}).tokens + random_prompt(9)
        for request, cached in ((held_by(rig.decode, 272), 272), ({}, 288)):
            answer = rig.ask(turn, 5, request=request)
            assert_greedy(folder, turn, answer.tokens)
            assert answer.prefilled.cached_tokens == cached
            turn = turn + answer.tokens + random_prompt(20)
        assert rig.prefill.status.fetched_tokens == 272 and rig.decode.status.handoffs == 2


def test_a_conversation_is_handed_off_cached_and_fetched(folder):
    assert_handed_off_cached_and_fetched(folder)


@pytest.mark.parametrize(("family", "tp", "dp"), [("v3", 3, 1), ("kimi", 2, 1), ("glm", 2, 2)])
def test_several_ranks_equal_transformers(tmp_path, family, tp, dp):
    folder = save_tiny(tmp_path, family)
    with Group(folder, tp, dp, max_num_batched_tokens=32) as group:
        assert_answers(folder, group, [[random_prompt(40), random_prompt(3)], []][:dp])


def assert_an_fp8_cache_crosses_sizes(folder):
    prompts = [random_prompt(n) for n in (17, 90)]
    with Group(folder, kv_cache_dtype="fp8") as alone:
        (expected,) = alone.generate([prompts], GREEDY)
    with ranks(folder, (2, 1), (1, 2), kv_cache_dtype="fp8") as (rig, _, decode):
        answers = [rig.submit(prompt, GREEDY.max_tokens) for prompt in prompts]
        rig.finish(*answers)
        wait_for(lambda: decode.status().kv_bytes_received > 0, "KV to cross the pair")
    assert [answer.tokens for answer in answers] == expected


@pytest.mark.parametrize("family", ["kimi", "glm"])
def test_an_fp8_cache_crosses_between_workers_of_different_sizes(tmp_path, family):
    assert_an_fp8_cache_crosses_sizes(save_tiny(tmp_path, family))


@pytest.mark.parametrize("family", ["v3", "glm"])
def test_an_fp8_checkpoint_equals_transformers_on_its_dequantized_weights(tmp_path, family):
    # The latent row's projection ends in part of a block, as the published ones do.
    # transformers' own dequantization would take its two blocks to be of equal size.
    wide = {"hidden_size": 256, "q_lora_rank": 128, "kv_lora_rank": 128, "num_hidden_layers": 2}
    wide |= {"indexer_types": ["full", "shared"]} if family == "glm" else {}
    folder, plain = (save_tiny(tmp_path / name, family, **wide) for name in ("fp8", "plain"))
    quantize_to_fp8(folder)
    quantize_to_fp8(plain, packed=False)
    expected = oracle_logits(plain, prompt := random_prompt(60))
    torch.testing.assert_close(our_logits(folder, prompt), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "gain"), [("v3", 1), ("v3", 1e-5), ("v3", 1e5), ("glm", 1)])
def test_an_fp8_cache_moves_the_logits_a_little(tmp_path, family, gain):
    """Half of the latent channels get this gain, beyond FP8's range, and kv_b_proj undoes it."""

    def shift_gain(tensors):
        for name, tensor in tensors.items():
            if "kv_a_layernorm" in name or "kv_b_proj" in name:
                tensor[..., ::2] *= gain if "layernorm" in name else 1 / gain

    # A tiny model's logits jump when rounding changes the indexer's choice, so it takes every row.
    sizes = {"index_topk": 64} if family == "glm" else {}
    folder, prompt = save_tiny(tmp_path, family, **sizes), random_prompt(60)
    edit_weights(Path(folder), shift_gain)
    exact, rounded = our_logits(folder, prompt), our_logits(folder, prompt, kv_cache_dtype="fp8")
    assert 1e-3 < ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.1


@pytest.mark.parametrize("family", ["v3", "glm"])
def test_the_mtp_module_drafts_like_its_oracle_across_the_pair(tmp_path, family):
    model = ModelWithMTP(tmp_path, family)
    with Rig(model.folder, speculative_tokens=DRAFTS, max_num_batched_tokens=20) as rig:
        inject_drafts(rig.decode, model.folder, itertools.cycle([0, 3, 1, 2]))
        seen, shared, hits = watch_head(rig.decode), random_prompt(32), []
        for ending in ([7, 8], [7, 9], [10, 8]):
            answer = rig.ask(shared + ending, 8)
            assert_greedy(model.folder, shared + ending, answer.tokens)
            assert_drafts_match(model, seen)
            hits.append(answer.prefilled.cached_tokens)
    assert hits == [0, 32, 16]  # A row of the module depends on the token after it.


def test_an_fp8_cache_moves_the_mtp_modules_logits_a_little(tmp_path):
    model = ModelWithMTP(tmp_path, "v3")
    with Rig(model.folder, speculative_tokens=DRAFTS, kv_cache_dtype="fp8") as rig:
        seen = watch_head(rig.decode)
        rig.ask(random_prompt(40), 12)
    rounded = torch.cat([logits for *_, logits in seen])
    exact = torch.cat([model.draft_logits(tokens, drafts) for tokens, drafts, _ in seen])
    assert 1e-3 < ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.1


@pytest.mark.parametrize(
    ("model", "positions", "block_size"),
    [("v3", 4096, 64), ("glm", 4096, 16), ("8B", 1 << 18, 16), ("8B", 1 << 20, 64)],
)
def test_v3_and_very_long_contexts_have_larger_pages(tmp_path, model, positions, block_size):
    config = MODELS[model] | {"max_position_embeddings": positions}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert default_block_size(tmp_path) == block_size


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "block_size"), [((), 64), (("--block-size", 16), 16)])
def test_a_pair_serves_with_the_default_or_the_given_pages(tmp_path, flags, block_size):
    folder = save_tiny(tmp_path, "glm", max_position_embeddings=1 << 20)
    flags += "--device", "cpu", "--dtype", "float32", "--min-remote-tokens", 0
    with serve(folder, *flags, "--kv-cache-tokens", 2048) as server, server.client() as client:
        assert_greedy(folder, random_prompt(150), server.complete(random_prompt(150)))
        workers = client.get("/cluster", cast_to=object)["workers"]
    assert [worker["model"]["prefix_block"] for worker in workers] == [block_size] * 2


def logits_on_triton(folder, prompt, block_size=16):
    kernels = dict.fromkeys((*GRAPH_KERNELS, "norm"), "triton")
    driver = Driver(small_runner(folder, kernels=kernels, block_size=block_size))
    return torch.cat([driver.prompt_logits(0, part) for part in (prompt[:-2], prompt[-2:])])


@pytest.mark.parametrize(
    ("block_size", "length"), [(16, 8), pytest.param(64, 70, marks=pytest.mark.slow)]
)
def test_a_model_on_triton_kernels_equals_transformers(interpreted, tmp_path, block_size, length):
    layers = {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "index_topk": 4}
    folder, prompt = save_tiny(tmp_path, "glm", **layers), random_prompt(length)
    logits = interpreted(logits_on_triton, folder, prompt, block_size)
    torch.testing.assert_close(logits, oracle_logits(folder, prompt), atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("block_size", [16, 64])
def test_answers_in_cuda_graphs_equal_transformers(folder, block_size):
    with Rig(folder, device="cuda", dtype="float32", max_num_seqs=4, block_size=block_size) as rig:
        assert rig.decode.status.kernels["graphs"] == "on"
        assert_greedy(folder, random_prompt(70), rig.ask(random_prompt(70), 20).tokens)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"n_group": 5}, "n_group must"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok exceeds"),
        ({"attention_bias": True}, "attention_bias must be false"),
        ({"indexer_types": ["shared", "full", "full", "full"]}, "the first full"),
    ],
)
def test_a_config_that_would_be_another_model_is_refused(tmp_path, change, message):
    path = tmp_path / "config.json"
    save_tiny(tmp_path, "glm")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ConfigError, match=message):
        read_config(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["v3", "glm"])
def test_recorded_graphs_with_padding_and_drafts_equal_eager_steps(interpreted, tmp_path, family):
    one_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    one_layer |= {"indexer_types": ["full"]} if family == "glm" else {}
    folder = ModelWithMTP(tmp_path, family, **one_layer).folder
    replayed, eager = (interpreted(drafts_of_three_requests, folder, on) for on in (True, False))
    assert replayed == eager and len(eager) > 6
