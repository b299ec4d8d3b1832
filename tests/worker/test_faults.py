"""A handoff that goes wrong gives an error, never a token from pages that nobody verified."""

import math
import threading
import time

import numpy as np
import pytest
import zmq
from msgspec.structs import replace

from hardware.pending import Pending
from protocol.kv_transfer.handoff import Abort, Commit, Drained, Grant, Query, TargetRows
from protocol.kv_transfer.pairing import (
    Close,
    Closed,
    Hello,
    Linked,
    Open,
    Probe,
    ProbeAck,
    Welcome,
)
from protocol.requests import Cancel, Outputs
from protocol.wire import Codec
from tests.support.late_runner import finishing_when
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.sabotage import revoke_writers
from tests.support.tiny_models import VOCAB_SIZE, save_tiny_model
from tests.support.workers import SECRET
from tests.worker.rig import HANDOFF, Rig
from transport.link import failed_write

PAGE = 16
PROMPT = random_prompt(8 * PAGE + 1)


@pytest.fixture
def folder(tiny_model):
    return tiny_model()


def drop(kind, times=1):
    """A tamper that loses the first messages of one kind, and lists them in `.lost`."""

    def tamper(message):
        if isinstance(message, kind) and len(tamper.lost) < times:
            tamper.lost.append(message)
            return []
        return [message]

    tamper.lost = []
    return tamper


class HeldWrites:
    """Writes that are issued and cannot be recalled, but land only when the test says."""

    def __init__(self, link):
        self.held = []
        self._link, self._write = link, link.write
        link.write = self._hold

    def _hold(self, spans, after=None):
        sent = []
        self.held.append(lambda: sent.append(self._write(spans, after)))
        return Pending(lambda: bool(sent) and sent[0].done(), lambda: sent[0].result())

    def release(self):
        self._link.write = self._write
        for send in self.held:
            send()


def assert_still_serves(rig, folder):
    rig.pair_up()
    assert_greedy(folder, PROMPT, rig.ask(PROMPT).tokens)


def without_last_page(spans):
    return spans[:-1]


def without_last_layer(spans):
    return spans - [0, 0, 2 * PAGE * 64]


def into_swapped_pages(spans):
    swapped = spans.copy()
    swapped[[0, 1], 1] = spans[[1, 0], 1]
    return swapped


@pytest.mark.parametrize("damage", [without_last_page, without_last_layer, into_swapped_pages])
def test_a_commit_of_rows_that_never_arrived_is_refused(folder, damage):
    with Rig(folder) as rig:
        link = rig.prefill.link
        write = link.write
        link.write = lambda spans, after=None: write(damage(spans) if len(spans) > 1 else spans)
        answer = rig.ask(PROMPT)
        assert answer.failed.cause == "handoff"
        assert "checksums" in answer.failed.message and rig.prefill.id in answer.failed.message
        assert not answer.choices
        assert rig.decode.status.checksum_failures == 1
        rig.settle()
        assert rig.decode.status.pages.cached == 0
        link.write = write
        assert_still_serves(rig, folder)


@pytest.mark.parametrize("checksums", [True, False])
def test_a_commit_that_covers_too_little_is_refused(folder, checksums):
    def one_page_of_eight(message):
        if not isinstance(message, Commit):
            return [message]
        return [replace(message, result=replace(message.result, written=[(0, PAGE)]))]

    with Rig(folder, handoff=replace(HANDOFF, checksums=checksums)) as rig:
        assert_greedy(folder, PROMPT[::-1], rig.ask(PROMPT[::-1]).tokens)
        rig.prefill.tamper = one_page_of_eight
        answer = rig.ask(PROMPT)
    assert "covers rows [(0, 16)], but [(0, 128)] were reserved" in answer.failed.message
    assert not answer.choices


def test_a_prompt_beyond_the_prefill_pool_is_rejected_on_both_sides(folder):
    with Rig(folder, prefill=0) as rig:
        rig.add("prefill", kv_cache_tokens=8 * PAGE)
        rig.pair_up()
        assert "outside this worker's range of 2 to 128" in rig.ask(PROMPT).failed.message
        assert_greedy(folder, PROMPT[:-1], rig.ask(PROMPT[:-1]).tokens)


@pytest.mark.parametrize("lost", [None, Abort, Drained])
def test_a_late_write_cannot_reach_the_next_request(folder, lost):
    second_prompt = random_prompt(8 * PAGE + 1, seed=1)
    with Rig(folder, kv_cache_tokens=9 * PAGE) as rig:
        writes = HeldWrites(rig.prefill.link)
        first = rig.submit(PROMPT)
        rig.run_until(lambda: writes.held)
        rig.prefill.tamper = rig.decode.tamper = drop(lost or (), times=2)
        rig.cancel(first)
        second = rig.submit(second_prompt, request={"prefill": None})
        rig.run_until(lambda: rig.decode.status.waiting and not rig.decode.status.running)
        rig.run_for(0.3)
        assert rig.decode.status.pages.held == 8 and not second.choices
        writes.release()
        rig.finish(second)
    assert_greedy(folder, second_prompt, second.tokens)
    assert not first.choices


def test_an_abort_that_overtakes_its_grant_closes_the_attempt(folder):
    with Rig(folder) as rig:
        rig.decode.tamper = lost = drop(Grant | Query, times=1000)
        answer = rig.submit(PROMPT)
        rig.run_until(lambda: lost.lost)
        rig.cancel(answer)
        rig.run_until(lambda: not rig.decode.status.pages.held)
        rig.decode.tamper = lambda message: [message]
        rig.send(rig.prefill, lost.lost[0])
        rig.run_for(0.2)
        assert rig.prefill.status.grants == rig.prefill.status.kv_bytes_sent == 0


@pytest.mark.parametrize("kind", [Hello, Welcome, Open, Linked, Probe, ProbeAck, Commit])
def test_a_lost_message_is_repeated(folder, kind):
    rig = Rig(folder)
    rig.prefill.tamper = rig.decode.tamper = lost = drop(kind)
    with rig:
        assert_greedy(folder, PROMPT, rig.ask(PROMPT).tokens)
    assert len(lost.lost) == 1


def test_a_lost_grant_is_an_error_and_not_a_hang(folder):
    with Rig(folder) as rig:
        rig.decode.tamper = drop(Grant)
        assert "the grant never arrived" in rig.ask(PROMPT).failed.message
        assert_still_serves(rig, folder)


def test_repeated_messages_change_nothing(folder):
    rig = Rig(folder)
    rig.prefill.tamper = rig.decode.tamper = lambda m: [m] if isinstance(m, Outputs) else [m, m]
    with rig:
        assert_greedy(folder, PROMPT, rig.ask(PROMPT).tokens)
        assert rig.prefill.status.prompt_tokens_computed == len(PROMPT) - 1


@pytest.mark.parametrize("turns", range(12))
def test_a_cancel_at_any_moment_frees_both_sides(folder, turns):
    with Rig(folder, max_num_batched_tokens=40) as rig:
        answer = rig.submit(PROMPT, 800, request={"choices": (0, 1)})
        rig.run_until(lambda: rig.decode.status.running)
        for _ in range(turns):
            rig.turn()
        rig.cancel(answer)
        rig.settle()
        assert not answer.done
        assert_still_serves(rig, folder)


def test_requests_of_a_router_that_has_gone_are_ended(folder):
    with Rig(folder) as rig:
        answer = rig.submit(PROMPT, 890)
        rig.run_until(lambda: answer.choices)
        rig.hang_up(rig.decode)
        rig.settle()
        assert rig.decode.status.tokens_generated < 890


def test_a_frozen_writer_is_fenced_before_its_pages_come_back(folder):
    with Rig(folder, prefill=0, decode=0) as rig:
        rig.add("prefill")
        rig.add("decode", handoff=replace(HANDOFF, peer_timeout_s=2, drain_timeout_s=2))
        rig.pair_up()
        link = rig.prefill.link
        rig.prefill.frozen = True
        assert "no answer for 2 s" in rig.ask(PROMPT).failed.message
        assert not rig.decode.status.pairs[0].healthy
        assert rig.decode.status.pages.held == 8
        rig.run_until(lambda: not rig.decode.status.pages.held)
        local = rig.submit(PROMPT, 30, request={"prefill": None})
        rig.run_until(lambda: local.choices)
        # It wakes with the grant still in its queue, and the pages are someone else's by now.
        rig.prefill.frozen = False
        rig.finish(local)
        rig.run_until(lambda: link.closed)
        assert_greedy(folder, PROMPT, local.tokens)
        assert rig.prefill.status.kv_bytes_sent == 0
        rig.pair_up()
        assert_greedy(folder, PROMPT[::-1], rig.ask(PROMPT[::-1]).tokens)


def test_a_writer_that_is_asked_to_part_finishes_its_writes_and_is_not_fenced(folder):
    with Rig(folder, max_num_batched_tokens=2 * PAGE) as rig:
        link, wire = rig.prefill.link, threading.Event()
        send = link._send
        link._send = lambda *write: wire.wait(240) and send(*write)
        rig.prefill.tamper = farewell = drop(Closed)
        answer = rig.submit(PROMPT)
        rig.run_until(lambda: rig.prefill.status.prompt_tokens_computed == 8 * PAGE)
        rig.decode.loop.connector.receiver.sessions[rig.prefill.id].close(
            "too slow", time.monotonic()
        )
        rig.run_until(lambda: not rig.prefill.status.pairs[0].healthy)
        wire.set()
        rig.run_until(lambda: farewell.lost and answer.failed)
        assert farewell.lost[0].drained and link.closed
        assert_still_serves(rig, folder)


def test_a_decode_worker_does_not_blame_its_peer_for_its_own_long_step(folder, clock):
    with Rig(folder, handoff=replace(HANDOFF, proof_interval_s=1e6)) as rig:
        rig.prefill.frozen = True
        answer = rig.submit(PROMPT)
        rig.run_until(lambda: rig.decode.status.grants)
        clock.ahead += HANDOFF.peer_timeout_s + 1
        rig.turn()
        rig.prefill.frozen = False
        rig.finish(answer)
        assert_greedy(folder, PROMPT, answer.tokens)


@pytest.mark.parametrize("moving", [True, False])
def test_writes_time_out_on_a_stuck_link_but_not_on_a_slow_one(folder, clock, moving):
    with Rig(folder, max_num_batched_tokens=PAGE) as rig:
        link = rig.prefill.link
        writes = HeldWrites(link)
        answer = rig.submit(PROMPT)
        rig.run_until(lambda: len(writes.held) >= 8)

        def is_answered():
            receiver = rig.decode.loop.connector.receiver.sessions[rig.prefill.id].pairing.handoffs
            return receiver.unanswered_since(math.inf) == math.inf

        def land_one_write():
            sent = rig.prefill.status.kv_bytes_sent
            writes.held.pop(0)()
            rig.run_until(lambda: link.closed or rig.prefill.status.kv_bytes_sent > sent)

        for _ in range(5 if moving else 3):
            if moving:
                land_one_write()
            clock.ahead += 0.4 * HANDOFF.peer_timeout_s
            rig.turn()
            rig.run_until(lambda: link.closed or is_answered())
        assert link.closed != moving
        writes.release()
        rig.finish(answer)
    if moving:
        assert_greedy(folder, PROMPT, answer.tokens)
    else:
        assert "no write completed in 600 s" in answer.failed.message


def test_a_write_is_not_blamed_for_the_step_before_it(folder, clock):
    """On a CPU, or in lockstep with other schedulers, a turn can take any time."""
    with Rig(folder, handoff=replace(HANDOFF, proof_interval_s=1e6)) as rig:
        link, runner = rig.prefill.link, rig.prefill.engine.runner
        writes, launch = HeldWrites(link), runner.launch

        def slowly(*arguments, **hooks):
            clock.ahead += HANDOFF.peer_timeout_s + 1
            return launch(*arguments, **hooks)

        runner.launch = slowly
        answer = rig.submit(PROMPT)
        rig.run_until(lambda: rig.decode.status.grants)
        rig.decode.frozen = True
        rig.run_until(lambda: writes.held)
        rig.turn()
        rig.decode.frozen = False
        writes.release()
        rig.finish(answer)
    assert_greedy(folder, PROMPT, answer.tokens)


def test_a_peer_that_overstates_its_pool_loses_the_pair_and_nothing_else(folder):
    with Rig(folder) as rig:
        [session] = rig.prefill.loop.connector.holder.sessions.values()
        pairing = session.pairing
        pairing.target = replace(pairing.target, pages=(1 << 20,))
        [[rank_link]] = rig.prefill.loop.rank_group.transfer_worker.links.values()
        rank_link.target = pairing.target
        targets = [TargetRows(0, 128, list(range(10**6, 10**6 + 8)))]
        rig.decode.tamper = lambda m: [
            replace(m, request=replace(m.request, targets=targets)) if isinstance(m, Grant) else m
        ]
        assert "outside the target pool" in rig.ask(PROMPT).failed.message
        rig.decode.tamper = lambda message: [message]
        assert_still_serves(rig, folder)


@pytest.mark.parametrize("granted", [True, False])
def test_a_failed_write_gets_its_writer_fenced_only_if_it_was_granted_pages(folder, granted):
    """A fence kills the writer, or on mori cuts every other pair."""
    with Rig(folder, handoff=replace(HANDOFF, proof_interval_s=1e6 if granted else 0.05)) as rig:
        link, endpoint, fenced = (
            rig.prefill.link,
            rig.decode.loop.rank_group.transfer_worker.endpoint,
            [],
        )
        endpoint.fence = lambda writer, fence=endpoint.fence: fenced.append(writer) or fence(writer)
        link.write = lambda spans, after=None: failed_write("cable pulled")
        if granted:
            assert "cable pulled" in rig.ask(PROMPT).failed.message
        else:
            rig.run_until(lambda: "cable pulled" in rig.decode.status.pairs[0].detail)
        assert_still_serves(rig, folder)
        assert bool(fenced) == granted


def test_a_revoked_writer_is_fenced_without_waiting_for_it(folder):
    """Later, the fence would rebuild another rank's MORI engine under pairs that had recovered."""
    with Rig(folder) as rig:
        rig.prefill.frozen = True
        answer = rig.submit(PROMPT)
        rig.run_until(lambda: rig.decode.status.grants)
        revoke_writers(rig.decode)
        rig.run_until(lambda: answer.failed and not rig.decode.status.pages.held)
        assert "revoked" in answer.failed.message and answer.failed.interrupted
        rig.prefill.frozen = False
        assert_still_serves(rig, folder)
        rig.prefill.link.write = lambda spans, after=None: failed_write("cable pulled")
        assert not rig.ask(PROMPT[::-1]).failed.interrupted


def test_a_peer_for_which_no_probe_slot_is_left_is_named(folder, monkeypatch, caplog):
    monkeypatch.setattr("kv_connector.receiver.PROBE_SLOTS", 2)
    with Rig(folder, prefill=2):
        assert "cannot pair with prefill-1" in caplog.text


def test_a_departed_peer_is_let_go_on_both_sides(folder):
    with Rig(folder) as rig:
        link = rig.prefill.link
        for node in rig.nodes:
            node.worker.set_peers([])
        rig.run_until(lambda: not any(node.status.pairs for node in rig.nodes))
        assert link.closed
        assert "no such worker" in rig.ask(PROMPT).failed.message
        assert_still_serves(rig, folder)


def test_an_idle_pair_notices_that_its_data_path_broke(folder):
    with Rig(folder, handoff=replace(HANDOFF, proof_interval_s=0.05)) as rig:
        rig.prefill.link.write = lambda spans, after=None: Pending(lambda: True, time.monotonic)
        rig.decode.tamper = lost = drop(Hello, times=10**6)
        rig.run_until(lambda: lost.lost)
        [pair] = rig.decode.status.pairs
        assert not pair.healthy and "a test transfer over tcp" in pair.detail
        rig.decode.tamper = drop(Close | Closed)
        assert_still_serves(rig, folder)


@pytest.mark.parametrize(
    ("field", "model", "engine"),
    [
        ("dtype", {}, {"dtype": "bfloat16"}),
        ("layout.kv.rows_per_page (32 against 16)", {}, {"block_size": 32}),
        ("rope", {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}, {}),
        ("weights", {}, {"load_format": "dummy"}),
    ],
)
def test_workers_that_differ_refuse_to_pair(folder, tmp_path, field, model, engine):
    with Rig(folder, prefill=0) as rig:
        rig.add("prefill", folder=save_tiny_model(tmp_path, **model), **engine)
        rig.announce()
        rig.run_until(lambda: rig.decode.status.pairs[0].refused)
        assert field in rig.decode.status.pairs[0].detail
        assert field in rig.ask(PROMPT).failed.message
        assert rig.prefill.status.kv_bytes_sent == 0


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"targets": [TargetRows(0, 128, [0, 1, 2, 3, 4, 5, 6, 128])]}, "page 128 is outside"),
        ({"targets": [TargetRows(0, 128, [0] * 8)]}, "8 distinct pages"),
        ({"targets": [TargetRows(0, 144, list(range(9)))]}, "not the end of KV group"),
        ({"targets": []}, "0 KV groups"),
        ({"tokens": VOCAB_SIZE.to_bytes(4, "little") * len(PROMPT)}, "outside the vocabulary"),
    ],
)
def test_a_grant_out_of_range_is_refused(folder, change, complaint):
    with Rig(folder) as rig:
        rig.decode.tamper = lambda m: [
            replace(m, request=replace(m.request, **change)) if isinstance(m, Grant) else m
        ]
        assert complaint in rig.ask(PROMPT).failed.message
        assert rig.prefill.status.kv_bytes_sent == 0
        rig.decode.tamper = lambda message: [message]
        assert_still_serves(rig, folder)


@pytest.mark.parametrize(
    ("prompt", "settings", "complaint"),
    [
        ([], {}, "empty"),
        ([5, VOCAB_SIZE], {}, "outside the vocabulary"),
        ([5, (1 << 32) - 1], {}, "outside the vocabulary"),
        ([], {"request": {"prompt": bytes(7)}}, "7 bytes are no whole number of token ids"),
        ([5], {"logit_bias": {VOCAB_SIZE: 1.0}}, "outside the vocabulary"),
        ([5], {"max_tokens": 1024}, "limit of 1024 tokens"),
        ([5], {"request": {"emitted": [5] * 8}}, "unfinished"),
        ([5], {"request": {"cache_salt": "x" * 4097}}, "cache_salt is over the limit"),
        ([5], {"grammar": "not a grammar"}, "the grammar failed"),
    ],
)
def test_an_invalid_request_ends_alone(folder, prompt, settings, complaint):
    with Rig(folder) as rig:
        neighbour = rig.submit(PROMPT)
        failed = rig.ask(prompt, **settings).failed
        rig.finish(neighbour)
    assert failed.cause == "invalid" and complaint in failed.message
    assert_greedy(folder, PROMPT, neighbour.tokens)


def test_ports_refuse_bad_frames_and_keep_serving(folder):
    message = Cancel(request_id=0)
    signed = Codec(SECRET, Cancel).encode(message)
    frames = [
        Codec("another secret", Cancel).encode(message),
        signed[:-1],
        b"\x01" + signed[1:],
        b"",
        np.random.default_rng(0).bytes(4096),
        Codec(SECRET, Outputs).encode(Outputs(events=[])),
    ]
    with Rig(folder) as rig, zmq.Context() as context:
        for node in rig.nodes:
            with context.socket(zmq.DEALER) as stranger:
                stranger.connect(node.status.address)
                for frame in frames:
                    stranger.send(frame)
                rig.run_until(lambda node=node: node.status.refused_frames == len(frames))
        assert_still_serves(rig, folder)


@pytest.mark.parametrize(("prefill_card", "yields"), [("GPU-1", True), ("GPU-2", False)])
def test_decode_steps_yield_only_to_a_prompt_on_the_same_gpu(folder, prefill_card, yields):
    rig = Rig(folder, prefill=0, handoff=replace(HANDOFF, shared_gpu_step_interval_s=600))
    rig.decode.engine.card = "GPU-1"
    prefill = rig.add("prefill")
    prefill.worker._status = replace(prefill.status, card=prefill_card)
    with rig:
        stream = rig.submit(PROMPT, 300)
        rig.run_until(lambda: stream.choices)
        rig.prefill.frozen = True
        newcomer = rig.submit(PROMPT[::-1])
        rig.run_until(lambda: rig.decode.status.grants == 2)
        before = rig.decode.status.tokens_generated
        for _ in range(20):
            rig.turn()
        assert rig.decode.status.tokens_generated - before == (0 if yields else 20)
        rig.prefill.frozen = False
        rig.finish(stream, newcomer)


def test_a_commit_goes_before_the_next_launch_while_the_device_has_work(folder, monkeypatch):
    prompts = [random_prompt(41, seed) for seed in range(3)]
    with Rig(folder, max_num_batched_tokens=40) as rig:
        engine, finished = rig.prefill.engine, set()
        engine.runner.max_steps_in_flight = 2
        writes = HeldWrites(rig.prefill.link)

        def is_finished(step):
            return step in finished or "all" in finished

        with monkeypatch.context() as late:
            late.setattr(engine.runner, "launch", finishing_when(engine.runner, is_finished))
            answers = [rig.submit(prompt) for prompt in prompts]
            rig.run_until(lambda: rig.prefill.status.grants == 3 and len(engine._in_flight) == 2)
            finished.add(engine._in_flight[0].launched)
            rig.run_for(0.1)
            assert rig.prefill.status.prompt_tokens_computed == 80
            writes.release()
            rig.run_until(lambda: rig.prefill.status.prompt_tokens_computed == 120)
            finished.add("all")
        rig.finish(*answers)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(folder, prompt, answer.tokens)
