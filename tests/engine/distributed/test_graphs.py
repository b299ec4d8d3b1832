"""The decode step of several ranks has fixed shapes and reads nothing on the host."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from engine.core.sequence import Sequence
from engine.models.loader import load_model
from engine.runner.model_runner import ModelRunner
from hardware.distributed.bootstrap import join_ranks
from hardware.platform import GRAPH_KERNELS, resolve
from protocol.requests import SamplingParams
from tests.engine.deepseek_v4.official import save_official
from tests.engine.deepseek_v4.published import FLASH, HEAD, add_dspark
from tests.engine.deepseek_v4.tiny import FLASH_LIKE
from tests.engine.distributed.recorded_graphs import Graph, HostRead, capture, recorded_graphs
from tests.engine.distributed.test_tokens import note_drafts
from tests.support.late_runner import load_late_runner
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.ranks import Group

ONE_LAYER = {"num_hidden_layers": 1, "compress_ratios": [4], "num_hash_layers": 0}
# Triton's interpreter takes its time for each tile of a product's outputs.
NARROW = {"hidden_size": 32, "num_attention_heads": 2, "index_n_heads": 2, "hc_sinkhorn_iters": 2}
TINY = FLASH | FLASH_LIKE | ONE_LAYER | NARROW
ONE_STAGE = {"compress_ratios": [4, 0], "dspark_block_size": 3}
DRAFTERS = {"mtp": TINY | HEAD, "dspark": add_dspark(TINY, targets=1, rank=16) | ONE_STAGE}
SETTINGS = {"speculative_tokens": 2, "max_num_seqs": 1, "max_model_len": 64}
PROMPTS = [random_prompt(3), random_prompt(2)]


def load_with_graphs(config, host, secret):
    setup = resolve(config)
    platform = replace(setup.platform, cores=1)  # for fewer and wider tiles
    ranks = join_ranks(config.parallel, platform, host, secret)
    setup = replace(setup, platform=platform, graphs=True, ranks=ranks)
    return ModelRunner(load_model(setup, lambda stage: None), setup)


late_with_graphs = partial(load_late_runner, load=load_with_graphs)


def uneven_answers(group):
    """The second scheduler ends first, and idles. Gives the answers, and the drafts on the way."""
    noted = [note_drafts(engine) for engine in group.engines]
    answers = group.run(
        lambda engine: engine.generate(PROMPTS[:1], SamplingParams(max_tokens=5)),
        # With min_tokens, it samples outside its graphs, and only after the step before is read.
        lambda engine: engine.generate(PROMPTS[1:], SamplingParams(max_tokens=2, min_tokens=1)),
    )
    return answers, noted


def replayed_answers(folder, tp):
    kernels, buckets = dict.fromkeys(GRAPH_KERNELS, "triton"), []
    with (
        recorded_graphs(),
        Group(folder, tp, 2, load=late_with_graphs, kernels=kernels, **SETTINGS) as group,
    ):
        graphs = group.engines[1].runner._graphs
        run_verify = graphs.run_verify
        graphs.run_verify = lambda bucket, plan: (
            buckets.append((plan.decodes, len(bucket.tokens))) or run_verify(bucket, plan)
        )
        return uneven_answers(group), buckets


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_replayed_steps_of_busy_and_idle_ranks_equal_eager_ones(interpreted, tmp_path, drafter, tp):
    folder = save_official(tmp_path, DRAFTERS[drafter])
    (answers, drafts), buckets = interpreted(replayed_answers, folder, tp)
    with Group(folder, dp=2, **SETTINGS) as eager:
        assert (answers, drafts) == uneven_answers(eager)
    for prompt, [answer] in zip(PROMPTS, answers, strict=True):
        assert_greedy(folder, prompt, answer)
    assert drafts[0]
    assert (1, 3) in buckets and {(0, 2), (0, 3)} & set(buckets)  # the other's, also when idle


def drafts_of_three_requests(folder, in_graphs):
    """They end at different steps, so the drafter's graphs are padded and change size."""
    settings = SETTINGS | {"max_num_seqs": 4}
    if in_graphs:
        settings |= {"load": load_with_graphs, "kernels": dict.fromkeys(GRAPH_KERNELS, "triton")}

    def job(engine):
        for length, max_tokens in ((3, 3), (1, 5), (2, 7)):
            sampling = SamplingParams(max_tokens=max_tokens)
            engine.scheduler.add(Sequence(random_prompt(length), length, sampling))
        engine.generate([], None)

    with recorded_graphs(), Group(folder, 1, 2, **settings) as group:
        noted = note_drafts(group.engines[0])
        group.run(job, lambda engine: None)
    return noted


@pytest.mark.slow
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_padded_drafter_graphs_equal_eager_steps(interpreted, tmp_path, drafter):
    folder = save_official(tmp_path, DRAFTERS[drafter])
    replayed, eager = (interpreted(drafts_of_three_requests, folder, on) for on in (True, False))
    assert replayed == eager and len(eager) > 6


@pytest.mark.parametrize(
    "read", [torch.Tensor.tolist, torch.unique, lambda x: x[x > 0], lambda x: int(x.sum())]
)
def test_a_recorded_graph_refuses_to_read_on_the_host(read):
    with pytest.raises(HostRead), capture(Graph()):
        read(torch.ones(3))
