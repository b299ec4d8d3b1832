"""The handoff between workers of several ranks, each rank a process of its own."""

import os
import re
import signal

import psutil
import pytest
from msgspec.structs import replace

from protocol.requests import HeldPrefix
from tests.support.groups import pair_up, running_groups
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.sabotage import (
    copy_nothing_from_the_leader,
    fail_to_copy_from_the_leader,
    flip_a_bit,
    hold_writes,
    lose_writes,
    mend_links,
    revoke_writers,
    shorten_patience,
    stats,
    turn_checksums_off,
    writers,
)
from tests.support.serving import alive, wait_for
from tests.support.tiny_models import SHAPE, save_tiny_model
from tests.worker.ranks import look_at, ranks
from tests.worker.rig import HANDOFF, Rig
from worker.worker import Worker

PAGE = 16
PROMPT = random_prompt(5 * PAGE + 4)
# Keys and values of one token and head, in float32.
HEAD_BYTES = SHAPE["num_hidden_layers"] * 2 * 16 * 4


def wait_for_bytes(prefill, decode, expected):
    """A status may be a little old."""
    wait_for(lambda: decode.status().kv_bytes_received >= expected, "the bytes")
    wait_for(lambda: prefill.status().kv_bytes_sent >= expected, "the bytes")
    assert prefill.status().kv_bytes_sent == decode.status().kv_bytes_received == expected


@pytest.mark.parametrize(
    ("prefill_tp", "decode_tp", "backend"),
    [(1, 2, "tcp"), (2, 1, "shm"), (2, 2, "tcp"), (2, 4, "shm"), (4, 1, "shm")],
)
def test_heads_are_resliced_and_tokens_equal_the_oracle(tiny_model, prefill_tp, decode_tp, backend):
    folder, prompts = tiny_model(), [random_prompt(length) for length in (2, 17, 40, 90)]
    with ranks(folder, (prefill_tp, 1), (decode_tp, 1), backend=backend) as (rig, prefill, decode):
        answers = [rig.submit(prompt) for prompt in prompts]
        rig.finish(*answers)
        longer = rig.ask(prompts[-1] + [7] * 10, request={"choices": (0, 1)})
        # The model has 2 KV heads, and each decode rank gets its own once.
        rows = sum(len(prompt) - 1 for prompt in prompts) + 99 - 5 * PAGE
        wait_for_bytes(prefill, decode, rows * HEAD_BYTES * max(2, decode_tp))
        assert prefill.status().bytes_by_transport.keys() == {backend}
        assert prefill.status().write_s_by_transport[backend] > 0
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(folder, prompt, answer.tokens)
    assert_greedy(folder, prompts[-1] + [7] * 10, longer.choices[1])


@pytest.mark.parametrize(("size", "same_rail"), [((1, 2), False), ((2, 2), True)])
def test_data_parallel_ranks_under_uneven_load(tmp_path, size, same_rail):
    folder = save_tiny_model(tmp_path, "qwen3-moe", num_experts=8)
    handoff = replace(HANDOFF, same_rail=same_rail)
    # The prefill rank, the decode rank, and the lengths of the prompt and of the answer.
    work = [(0, 0, 100, 20), (0, 0, 33, 12), (0, 0, 5, 3), (1, 1, 9, 2)]
    work += [] if same_rail else [(0, 1, 21, 2), (1, 0, 50, 4)]
    with ranks(folder, size, size, handoff=handoff) as (rig, prefill, decode):
        sources, targets = rig.nodes[:2], rig.nodes[2:]
        peers = [[pair.peer for pair in target.status.pairs] for target in targets]
        both = ["prefill-0.0", "prefill-0.1"]
        assert peers == ([both[:1], both[1:]] if same_rail else [both, both])
        answers = [
            rig.submit(random_prompt(n), count, targets[d], {"prefill": sources[p].id})
            for p, d, n, count in work
        ]
        rig.finish(*answers)
        wait_for_bytes(prefill, decode, sum(n - 1 for _, _, n, _ in work) * HEAD_BYTES * 2)
        received = [rank.kv_bytes_received for rank in decode.status().ranks]
    assert received[1] == sum(n - 1 for _, d, n, _ in work if d == 1) * HEAD_BYTES * 2
    for (_, _, length, _), answer in zip(work, answers, strict=True):
        assert_greedy(folder, random_prompt(length), answer.tokens)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kv_that_every_rank_holds_crosses_the_network_once(tiny_v4, device):
    folder, prompt = tiny_v4(), random_prompt(300)
    settings = {"backend": "tcp", "device": device, "max_num_batched_tokens": 200}
    with ranks(folder, (2, 1), (2, 1), **settings) as (rig, prefill, decode):
        assert_greedy(folder, prompt[:4], rig.ask(prompt[:4], 3).tokens)
        # Three tokens leave window rows and raw rows, in float32, and no compressed entry yet.
        wait_for_bytes(prefill, decode, 4 * 3 * (2 * (4 * (32 + 16) + 2 * 32) + 5 * 32))
        assert [len(each) for each in decode.call(writers)] == [1, 0]

        rig.ask(prompt, 1, request={"prefill": None})
        held = {"held_prefix": HeldPrefix(rig.decode.id, 256)}
        answer = rig.ask(prompt, 3, request=held)
        assert answer.prefilled.cached_tokens == 256
        assert_greedy(folder, prompt, answer.tokens)
        assert [len(each) for each in prefill.call(writers)] == [1, 0]

        decode.ranks[1].call(copy_nothing_from_the_leader)
        assert "checksums" in rig.ask(PROMPT).failed.message

        decode.ranks[0].call(turn_checksums_off)
        decode.ranks[1].call(fail_to_copy_from_the_leader)
        assert rig.ask(PROMPT).failed.message.endswith("rank 1: the copy failed")


@pytest.fixture(scope="module")
def two_to_two(tiny_model):
    handoff = replace(HANDOFF, proof_interval_s=0.2)
    with ranks(tiny_model(), (2, 1), (2, 1), handoff=handoff) as parts:
        yield parts


@pytest.fixture
def shared(two_to_two, tiny_model, request):
    """Afterwards the pair must serve again, and hold nothing."""
    rig, prefill, decode = two_to_two
    yield two_to_two
    prefill.call(mend_links)
    pair_up([prefill, decode])
    answer = rig.ask(PROMPT, request={"cache_salt": request.node.name})
    assert_greedy(tiny_model(), PROMPT, answer.tokens)
    rig.settle()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_corrupt_part_on_one_rank_fails_the_handoff(shared, rank):
    rig, prefill, _ = shared
    prefill.ranks[rank].call(flip_a_bit)
    answer = rig.ask(PROMPT)
    assert answer.failed.message.endswith(f"checksums on rank {rank}") and not answer.choices


def test_pages_stay_in_quarantine_until_the_last_rank_has_drained(shared):
    rig, prefill, decode = shared
    computed = prefill.status().prompt_tokens_computed + len(PROMPT) - 1
    prefill.ranks[1].call(hold_writes)
    answer = rig.submit(PROMPT, request={"cache_salt": "cached nowhere"})
    rig.run_until(lambda: prefill.status().prompt_tokens_computed == computed)
    rig.cancel(answer)
    rig.run_until(lambda: not decode.status().running)
    rig.run_for(0.5)
    assert decode.status().pages.held == prefill.status().pages.held == 6
    assert not answer.choices


def test_a_pair_is_down_if_one_pair_of_ranks_is(shared):
    _, prefill, decode = shared
    prefill.ranks[1].call(lose_writes)
    wait_for(lambda: "shm to rank 1 arrived damaged" in decode.status().pairs[0].detail, "a probe")
    assert not decode.status().pairs[0].healthy


def test_a_pair_is_made_anew_when_one_rank_revokes_its_writers(shared):
    _, _, decode = shared
    [revoked] = decode.ranks[1].call(revoke_writers)
    wait_for(lambda: set(decode.ranks[1].call(writers)) - {revoked}, "a new pairing")


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_every_rank_of_a_frozen_writer_is_fenced(tiny_model, backend):
    with ranks(tiny_model(), (2, 1), (2, 1), backend=backend) as (rig, prefill, decode):
        processes = [psutil.Process(pid) for pid in prefill.status().pids]
        request = {"prefill": rig.nodes.pop(0).id}
        for process in processes:
            process.suspend()
        answer = rig.submit(PROMPT, request=request)
        rig.run_until(lambda: decode.status().grants)
        decode.call(Worker.set_peers, [])
        rig.run_until(lambda: answer.failed and not decode.status().pages.held)
        if backend == "shm":
            assert not alive(processes)
        else:
            assert [rank["tcp_connections"] for rank in decode.call(stats)] == [0, 0]
        assert_greedy(tiny_model(), PROMPT, rig.ask(PROMPT).tokens)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_an_idle_worker_fails_when_one_rank_is_lost(tiny_model, how):
    with running_groups(tiny_model(), (1, 1), (2, 1), handoff=HANDOFF) as (_, decode):
        leader, follower = decode.ranks
        os.kill(follower.process.pid, how)
        leader.call(shorten_patience)
        wait_for(lambda: leader.status().state == "failed", "the failure")
        assert "rank 1 gave no answer" in leader.status().detail


@pytest.mark.parametrize("size", [(2, 1), (1, 2)])
def test_a_busy_worker_fails_when_one_rank_dies(tiny_model, size):
    with running_groups(tiny_model("qwen3-moe"), (1, 1), size) as groups, Rig("", 0, 0) as rig:
        look_at(rig, groups)
        answer = rig.submit(PROMPT, 900)
        rig.run_until(lambda: answer.choices)
        rig.nodes.clear()
        first, second = groups[1].ranks
        second.process.kill()
        wait_for(lambda: first.status().state == "failed", "the failure")
        assert re.search("failed over gloo|rank 1", first.status().detail)
        assert not first.status().fatal


def test_windows_preemption_and_prefix_hits_between_unlike_sizes(tiny_model):
    folder, prompts = tiny_model("qwen2-mixed"), [random_prompt(60, seed) for seed in range(3)]
    with ranks(folder, (4, 1), (2, 1), kv_cache_tokens=15 * PAGE) as (rig, _, decode):
        answers = [rig.submit(prompt, 40) for prompt in prompts]
        rig.finish(*answers)
        wait_for(lambda: decode.status().tokens_generated == 120, "the counters")
        assert decode.status().preemptions > 0
        # Each finds pages of the one before: some whole, some received without their first rows.
        for length in (67, 61, 83, 70):
            prompts.append(PROMPT[:length])
            answers.append(rig.ask(prompts[-1], 3))
        assert [answer.prefilled.cached_tokens for answer in answers[3:]] == [0, 48, 64, 64]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(folder, prompt, answer.tokens)


def test_workers_of_unlike_sizes_swap_roles(tiny_model):
    folder = tiny_model("qwen3-moe")
    with ranks(folder, (2, 1), (1, 2)) as (rig, first, second):
        rig.ask(PROMPT)
        first.call(Worker.switch_role, "decode", "decode-1")
        second.call(Worker.switch_role, "prefill", "prefill-1")
        pair_up([first, second])
        look_at(rig, [first, second])
        assert_greedy(folder, PROMPT * 2, rig.ask(PROMPT * 2).tokens)
        wait_for(lambda: first.status().kv_bytes_received, "the bytes")
        assert first.status().kv_bytes_received == (167 - 5 * PAGE) * HEAD_BYTES * 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "prefill", "decode"),
    [("qwen3", (2, 1), (1, 1)), ("qwen3", (1, 1), (2, 1)), ("qwen3-moe", (1, 2), (1, 2))],
)
def test_ranks_that_share_one_card(tiny_model, variant, prefill, decode):
    folder, prompts = tiny_model(variant), [random_prompt(length) for length in (2, 17, 150)]
    settings = {"device": "cuda", "backend": "ipc", "max_num_seqs": 8}
    with ranks(folder, prefill, decode, **settings) as (rig, _, target):
        answers = [rig.submit(prompt, 12) for prompt in prompts]
        rig.finish(*answers)
        wait_for(lambda: target.status().handoffs == len(prompts), "the counters")
        assert target.status().transport == "ipc"
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(folder, prompt, answer.tokens)
