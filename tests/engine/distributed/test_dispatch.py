"""The routed dispatch gives the broadcast's results for fewer bytes. Ranks are threads, on gloo."""

import contextlib
from unittest import mock

import pytest
import torch

from engine.kernels import Kernels
from engine.kernels.reference import round_to_fp8
from engine.layers import moe
from engine.layers.dispatch import NO_EXPERT, BroadcastDispatcher, RoutedDispatcher, RoutedTokens
from hardware.distributed.bootstrap import join_ranks
from hardware.platform import Platform
from tests.engine.deepseek_v4.official import (
    FORMATS,
    SMALL,
    official_tensors,
    random_tensor,
    save_official,
)
from tests.engine.deepseek_v4.published import FLASH
from tests.engine.distributed.test_tokens import prompt_logprobs
from tests.support.oracle import random_prompt
from tests.support.ranks import HOST, SECRET, Group, places, together

EXPERTS, TOP_K = FLASH["n_routed_experts"], FLASH["num_experts_per_tok"]


class CountedGroup:
    """A real group, which counts the bytes that this rank sends to the others."""

    def __init__(self, group):
        self._group, self.rank, self.size, self.bytes = group, group.rank, group.size, 0

    def all_to_all(self, x, sent, received):
        self.bytes += x.nbytes - x.split(list(sent))[self.rank].nbytes
        return self._group.all_to_all(x, sent, received)


@contextlib.contextmanager
def joined(dp):
    ranks = together(lambda place: join_ranks(place, Platform("cpu"), HOST, SECRET), places(1, dp))
    with contextlib.ExitStack() as stack:
        for each in ranks:
            stack.callback(each.close)
        yield [each.data for each in ranks]


def random_tokens(count, width, among=EXPERTS):
    chosen = torch.rand(count, among).topk(TOP_K).indices.int()
    return RoutedTokens(torch.randn(count, width).bfloat16(), chosen, torch.rand(count, TOP_K))


def exchange(groups, tokens, routed, in_fp8):
    """Gives each rank's results, and the bytes sent. Expert e multiplies a token by e + 1."""
    counts, each = [len(own.x) for own in tokens], EXPERTS // len(groups)
    starts = torch.arange(0, EXPERTS, each)
    held = torch.stack([starts, starts + each], dim=1)

    def rank_main(peers):
        if routed:
            dispatcher = RoutedDispatcher(peers, counts, held, in_fp8)
        else:
            dispatcher = BroadcastDispatcher(peers, counts)
        x, chosen, weights = dispatcher.dispatch(tokens[peers.rank])
        assert len(x) == sum(counts) and x.is_contiguous()
        factors = ((chosen // each == peers.rank) * (chosen + 1) * weights).sum(dim=1)
        rows, results = factors.nonzero()[:, 0], torch.zeros_like(x)
        inputs = round_to_fp8(x[rows]) if in_fp8 else x[rows]
        results[rows] = (inputs * factors[rows, None]).to(x.dtype)
        return dispatcher.combine(results)

    counted = list(map(CountedGroup, groups))
    return together(rank_main, counted), sum(group.bytes for group in counted)


@pytest.mark.parametrize(("dp", "least"), [(8, 2.2), (16, 4)])
def test_v4s_top_6_in_fp8_sends_fewer_bytes(dp, least):
    torch.manual_seed(0)
    tokens = [random_tokens(1024 // dp, FLASH["hidden_size"]) for _ in range(dp)]
    with joined(dp) as groups:
        expected, before = exchange(groups, tokens, routed=False, in_fp8=True)
        results, after = exchange(groups, tokens, routed=True, in_fp8=True)
    print(f"{dp} ranks: {before / after:.2f} times fewer bytes")
    assert before / after >= least
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("in_fp8", [False, True])
@pytest.mark.parametrize("among", [EXPERTS, TOP_K], ids=["any rank", "one rank"])
def test_results_are_equal_with_idle_ranks_padding_and_an_odd_width(among, in_fp8):
    torch.manual_seed(0)
    tokens = [random_tokens(count, 200, among) for count in (0, 37, 1, 5)]
    tokens[3].topk_ids[-1] = NO_EXPERT
    with joined(4) as groups:
        expected, _ = exchange(groups, tokens, routed=False, in_fp8=in_fp8)
        results, _ = exchange(groups, tokens, routed=True, in_fp8=in_fp8)
    assert all(map(torch.equal, results, expected))
    for (x, chosen, weights), result in zip(tokens, results, strict=True):
        factors = ((chosen + 1) * weights).sum(dim=1, keepdim=True)
        exact = (round_to_fp8(x) if in_fp8 else x) * factors
        torch.testing.assert_close(result.float(), exact, rtol=0.01, atol=0)


def test_a_model_sends_fp8_only_where_its_experts_round_and_gives_the_same(tmp_path, monkeypatch):
    folder = save_official(tmp_path, SMALL | FORMATS["fp8"] | {"num_hidden_layers": 2})
    in_fp8 = []

    def noted(*arguments):
        in_fp8.append(arguments[-1])
        return RoutedDispatcher(*arguments)

    def logprobs(dispatch):
        kernels = {"native_gemm": "on", "fp8_activations": "on", "dispatch": dispatch}
        with Group(folder, 2, 2, kernels=kernels, max_num_batched_tokens=128) as group:
            return prompt_logprobs(group, random_prompt(133))

    monkeypatch.setattr(moe, "RoutedDispatcher", noted)
    expected = logprobs("broadcast")
    assert not in_fp8
    assert torch.equal(logprobs("routed"), expected)
    assert (in_fp8[0], in_fp8[-1]) == (True, False)


@pytest.mark.parametrize("suited", [True, False])
def test_one_ranks_scales_decide_the_form_for_all(tmp_path, monkeypatch, caplog, suited):
    """On Hopper, FP4 takes FP8 inputs only if each row's scales lie close together."""
    config, name = (
        SMALL | FORMATS["fp4"] | {"num_hidden_layers": 1},
        "layers.0.ffn.experts.0.w1.scale",
    )
    scales = random_tensor(name, *official_tensors(config)[name])
    scales.view(torch.uint8)[0, 0] -= 0 if suited else 20
    folder, in_fp8, build = save_official(tmp_path, config, {name: scales}), [], Kernels.__init__

    def as_on_hopper(kernels, setup):
        build(kernels, setup)
        kernels._hopper = True

    def noted(*arguments):
        in_fp8.append(arguments[-1])
        return RoutedDispatcher(*arguments)

    monkeypatch.setattr(Kernels, "__init__", as_on_hopper)
    monkeypatch.setattr(moe, "RoutedDispatcher", noted)
    caplog.set_level("INFO")
    kernels = {"fp8_activations": "on", "dispatch": "routed"}
    with Group(folder, 1, 2, kernels=kernels, max_num_batched_tokens=128) as group:
        assert prompt_logprobs(group, random_prompt(100)).isfinite().all()
    assert in_fp8 == [suited, suited]
    assert caplog.text.count("keep 16-bit inputs") == (not suited)


def test_the_warm_up_gives_every_ranks_experts_a_lone_token(tiny_model):
    """So few rows take another tile, which would otherwise compile in the middle of serving."""

    def fewest_rows(runner):
        kernels = runner._model.kernels
        with mock.patch.object(kernels, "fused_experts", wraps=kernels.fused_experts) as experts:
            runner._warm_up(lambda stage: None)
        return min(len(call.args[0]) for call in experts.call_args_list)

    with Group(tiny_model("gpt-oss"), dp=2, max_num_batched_tokens=4, max_num_seqs=2) as group:
        assert together(fewest_rows, group.runners) == [1, 1]
