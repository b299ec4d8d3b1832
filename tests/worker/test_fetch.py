"""A worker fetches a prefix from whichever worker has it cached, or else computes it."""

import pytest
from msgspec.structs import replace

from kv_connector.fetcher import PASSED_OVER_TIMEOUTS
from kv_connector.receiver import IDLE_PAIR_S
from protocol.config import ReuseConfig
from protocol.kv_transfer.handoff import Grant
from protocol.requests import HeldPrefix
from tests.engine.deepseek_v4.test_pair import ROOMY, finish_exactly, submit
from tests.support.late_runner import load_late_runner
from tests.support.oracle import assert_greedy, random_prompt
from tests.worker.ranks import ranks
from tests.worker.rig import HANDOFF, Rig
from tests.worker.test_faults import PAGE, HeldWrites, drop, into_swapped_pages
from tests.worker.test_roles import switch
from transport.link import failed_write

HELD = 17 * PAGE
HISTORY = random_prompt(HELD + 1)
TURN = HISTORY + random_prompt(20)
HERE = {"prefill": None}
PATIENT = replace(HANDOFF, proof_interval_s=1e6)


@pytest.fixture
def folder(tiny_model):
    return tiny_model()


def held_by(holder, tokens=HELD, **fields):
    return {"held_prefix": HeldPrefix(holder.id, tokens), **fields}


def pair_for_fetches(rig):
    """Leaves HISTORY on the decode worker alone, and gives its link to the prefill worker."""
    other = random_prompt(HELD + 1, seed="other")
    for prompt in other, HISTORY:
        rig.ask(prompt, 1, request=HERE)
    rig.ask([*other, 5], 1, request=held_by(rig.decode))
    assert rig.prefill.status.fetches == 1
    return rig.decode.link


def assert_recomputed(rig, folder, answer):
    rig.finish(answer)
    assert_greedy(folder, TURN, answer.tokens)
    assert (answer.prefilled.cached_tokens, rig.prefill.status.fetch_failures) == (0, 1)


@pytest.mark.parametrize(
    "settings",
    [
        {"backend": "tcp"},
        {"backend": "shm", "load": load_late_runner},
        {"backend": "shm", "handoff": replace(HANDOFF, checksums=False)},
        pytest.param({"backend": "tcp", "device": "cuda"}, marks=pytest.mark.gpu),
    ],
    ids=["tcp", "shm-overlapped", "no-checksums", "tcp-gpu"],
)
def test_the_prefill_worker_fetches_an_answer_that_is_still_being_written(
    folder, settings, monkeypatch
):
    monkeypatch.setattr("kv_connector.cache_sender.PIECE_BYTES", 20_000)
    prompt = random_prompt(40)
    with Rig(folder, **settings) as rig:
        stream = rig.submit(prompt, 340)
        rig.run_until(lambda: len(stream.choices[0]) >= 270)
        turn = prompt + stream.tokens[:270] + random_prompt(9)
        answer = rig.ask(turn, request=held_by(rig.decode, 19 * PAGE))
        rig.finish(stream)
        prefill, decode = rig.prefill.status, rig.decode.status
    assert_greedy(folder, prompt, stream.tokens)
    assert_greedy(folder, turn, answer.tokens)
    assert answer.prefilled.cached_tokens == 19 * PAGE
    assert (prefill.device_hit_tokens, prefill.fetched_tokens) == (2 * PAGE, 17 * PAGE)
    assert prefill.prompt_tokens_computed == 39 + len(turn) - 1 - 19 * PAGE
    page_bytes = rig.prefill.engine.cache.kv_groups[0].page_bytes
    assert prefill.fetched_bytes == decode.kv_bytes_sent == 17 * page_bytes
    assert len(prefill.pairs) == len(decode.pairs) == 1


@pytest.mark.parametrize("turn", [TURN, HISTORY], ids=["longer", "same"])
def test_two_decode_workers_fetch_from_each_other(folder, turn):
    with Rig(folder, prefill=0, decode=2) as rig:
        prompts = dict(zip(rig.nodes, (turn, turn[::-1]), strict=True))
        for node, prompt in prompts.items():
            rig.ask(prompt, 1, decode=node)
        answers = [
            rig.submit(prompts[holder], decode=node, request=held_by(holder, choices=(0, 1)))
            for node, holder in (rig.nodes, rig.nodes[::-1])
        ]
        rig.finish(*answers)
        assert [(node.status.fetches, node.status.pairs) for node in rig.nodes] == [(1, [])] * 2
    for prompt, answer in zip((turn[::-1], turn), answers, strict=True):
        assert answer.prefilled.cached_tokens == HELD
        assert_greedy(folder, prompt, answer.choices[1])


def test_either_role_fetches_from_a_prefill_worker(folder):
    with Rig(folder, prefill=2, decode=3) as rig:
        holder, other, *decodes = rig.nodes
        rig.ask(HISTORY, 1)
        answers = [
            rig.ask(TURN, decode=node, request=held_by(holder, prefill=prefill))
            for node, prefill in zip(decodes[1:], (other.id, None), strict=True)
        ]
        assert [node.status.fetched_tokens for node in rig.nodes] == [0, HELD, 0, 0, HELD]
    for answer in answers:
        assert_greedy(folder, TURN, answer.tokens)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_deepseek_v4_resumes_from_a_fetched_window(tiny_v4, device):
    folder, prompt = tiny_v4(), random_prompt(500)
    with Rig(folder, device=device, **ROOMY) as rig:
        turn = prompt + rig.ask(prompt, 20).tokens + random_prompt(5)
        request = submit(rig, turn, request=held_by(rig.decode, 512))
        finish_exactly(rig, folder, [request])
        assert (request[1].prefilled.cached_tokens, rig.prefill.status.fetched_tokens) == (512, 256)
        # What was fetched is now a resume point of the prefill worker too.
        assert rig.ask(turn[:-1], 1).prefilled.cached_tokens == 512


def test_the_rows_of_the_mtp_module_are_fetched_too(with_head):
    with Rig(with_head.folder, speculative_tokens=2, kv_cache_tokens=4096) as rig:
        turn = HISTORY[:250] + rig.ask(HISTORY[:250], 12).tokens + random_prompt(3)
        answer = rig.ask(turn, request=held_by(rig.decode, 256))
    assert answer.prefilled.cached_tokens == 256
    assert_greedy(with_head.folder, turn, answer.tokens)


@pytest.mark.parametrize(
    ("prefill", "decode", "settings"),
    [
        ((2, 1), (1, 2), {"backend": "shm"}),
        ((1, 1), (2, 1), {"backend": "tcp"}),
        pytest.param((1, 1), (1, 1), {"backend": "ipc", "device": "cuda"}, marks=pytest.mark.gpu),
    ],
    ids=["tp2-from-dp2", "tp1-from-tp2", "ipc"],
)
def test_processes_of_different_sizes_fetch(tiny_model, prefill, decode, settings):
    folder = tiny_model("qwen3-moe")
    with ranks(folder, prefill, decode, **settings) as (rig, *_):
        holder = rig.nodes[-1]
        rig.ask(HISTORY, 1, decode=holder, request=HERE)
        answer = rig.ask(TURN, request=held_by(holder))
    assert answer.prefilled.cached_tokens == HELD
    assert_greedy(folder, TURN, answer.tokens)


@pytest.mark.parametrize(
    ("reuse", "sampling"),
    [
        (ReuseConfig(kv_fetch=False), {}),
        (ReuseConfig(min_fetch_tokens=HELD + 1), {}),
        (ReuseConfig(), {"prompt_logprobs": 0}),
    ],
    ids=["off", "too short", "prompt logprobs"],
)
def test_no_fetch_is_tried(folder, reuse, sampling):
    with Rig(folder, reuse=reuse) as rig:
        rig.ask(HISTORY, 1, request=HERE)
        answer = rig.ask(TURN, request=held_by(rig.decode), **sampling)
        assert answer.prefilled.cached_tokens == 0
        assert not rig.prefill.loop.connector.receiver.sessions


@pytest.mark.parametrize(
    "fields",
    [
        {"cache_salt": "another tenant"},
        {"held_prefix": HeldPrefix("decode-1", HELD + PAGE)},
        {"held_prefix": HeldPrefix("nobody", HELD)},
    ],
    ids=["salt", "more than it has", "unknown holder"],
)
def test_a_holder_gives_only_what_it_has_under_the_named_hashes(folder, fields):
    with Rig(folder) as rig:
        rig.ask(HISTORY, 1, request=HERE)
        assert_recomputed(rig, folder, rig.submit(TURN, request=held_by(rig.decode) | fields))
        assert rig.decode.status.kv_bytes_sent == 0


def test_a_grant_for_more_rows_than_its_hashes_name_is_refused(folder):
    def one_hash_fewer(message):
        if isinstance(message, Grant):
            hashes = message.request.block_hashes[:-1]
            message = replace(message, request=replace(message.request, block_hashes=hashes))
        return [message]

    with Rig(folder) as rig:
        rig.ask(HISTORY, 1, request=HERE)
        rig.prefill.tamper = one_hash_fewer
        assert_recomputed(rig, folder, rig.submit(TURN, request=held_by(rig.decode)))
        assert rig.decode.status.kv_bytes_sent == 0


@pytest.mark.parametrize("fault", ["swapped pages", "failed write", "lost grant"])
def test_a_fetch_that_goes_wrong_costs_only_the_recompute(folder, fault):
    with Rig(folder, handoff=PATIENT) as rig:
        link = pair_for_fetches(rig)
        write = link.write
        if fault == "swapped pages":
            link.write = lambda spans, after=None: write(into_swapped_pages(spans))
        elif fault == "failed write":
            link.write = lambda spans, after=None: failed_write("cable pulled")
        else:
            rig.prefill.tamper = drop(Grant)
        assert_recomputed(rig, folder, rig.submit(TURN, request=held_by(rig.decode)))
        assert rig.prefill.status.checksum_failures == (fault == "swapped pages")
        assert rig.decode.status.handoff_failures == 0


def test_a_stalled_fetch_is_computed_in_other_pages_and_its_holder_is_passed_over(folder, clock):
    with Rig(folder, handoff=PATIENT, reuse=ReuseConfig(fetch_timeout_s=150)) as rig:
        writes = HeldWrites(pair_for_fetches(rig))
        answer = rig.submit(TURN, request=held_by(rig.decode))
        rig.run_until(lambda: writes.held)
        assert_greedy(folder, TURN[:50], rig.ask(TURN[:50], request={"cache_salt": "s"}).tokens)
        clock.ahead += 151
        assert_recomputed(rig, folder, answer)
        assert rig.prefill.status.pages.held == 17

        def fetches_tried(seed):
            rig.ask(prompt := random_prompt(HELD + 1, seed), 1, request=HERE)
            rig.ask([*prompt, 5], 1, request=held_by(rig.decode))
            return rig.prefill.status.fetches + rig.prefill.status.fetch_failures

        assert fetches_tried(1) == 2
        writes.release()
        clock.ahead += 150 * PASSED_OVER_TIMEOUTS
        assert fetches_tried(2) == 3


@pytest.mark.parametrize(("token_s", "fetches"), [(0.001, 2), (10, 3)])
def test_a_holder_is_passed_over_if_computing_is_sooner(
    folder, clock, monkeypatch, token_s, fetches
):
    monkeypatch.setattr("kv_connector.fetcher.TELLING_BYTES", 0)
    with Rig(folder, handoff=PATIENT) as rig:
        writes = HeldWrites(pair_for_fetches(rig))
        counters = rig.prefill.loop.counters
        counters.busy_s, counters.prompt_tokens_computed = token_s * 1e9, 10**9
        answer = rig.submit(TURN, request=held_by(rig.decode))
        rig.run_until(lambda: writes.held)
        clock.ahead += 100
        writes.release()
        rig.finish(answer)
        rig.ask(prompt := random_prompt(HELD + 1, "next"), 1, request=HERE)
        rig.ask([*prompt, 5], 1, request=held_by(rig.decode))
        assert (rig.prefill.status.fetches, rig.prefill.status.fetch_failures) == (fetches, 0)


@pytest.mark.parametrize("paired", [False, True])
def test_the_death_of_a_holder_fails_no_request(folder, paired):
    with Rig(folder, decode=2, handoff=PATIENT) as rig:
        holder, survivor = rig.nodes[1:]
        if paired:
            pair_for_fetches(rig)
        holder.frozen = True
        answer = rig.submit(TURN, decode=survivor, request=held_by(holder))
        rig.run_until(lambda: rig.prefill.status.running)
        rig.nodes.remove(holder)
        rig.announce()
        assert_recomputed(rig, folder, answer)
        rig.run_until(lambda: not rig.prefill.loop.connector.receiver.sessions)


def test_a_holder_keeps_its_pages_while_they_are_read(folder):
    with Rig(folder, handoff=PATIENT, kv_cache_tokens=40 * PAGE) as rig:
        writes = HeldWrites(pair_for_fetches(rig))
        answer = rig.submit(TURN, request=held_by(rig.decode))
        rig.run_until(lambda: writes.held)
        rig.cancel(answer)
        for seed in range(3):
            rig.ask(random_prompt(20 * PAGE, seed), 1, request=HERE)
        assert rig.decode.status.pages.held == rig.prefill.status.pages.held == 17
        writes.release()
        rig.settle()
        assert rig.ask(TURN, request=held_by(rig.decode)).prefilled.cached_tokens == HELD


@pytest.mark.parametrize("turns", [0, 2, 5, 9, 12])
def test_a_cancel_at_any_moment_of_a_fetch_frees_every_page(folder, turns):
    with Rig(folder, prefill=0, decode=2) as rig:
        holder = rig.nodes[1]
        rig.ask(HISTORY, 1, decode=holder)
        answer = rig.submit(TURN, 500, request=held_by(holder))
        rig.run_until(lambda: rig.decode.status.running)
        for _ in range(turns):
            rig.turn()
        rig.cancel(answer)
        rig.settle()
        assert_greedy(folder, TURN, rig.ask(TURN, request=held_by(holder)).tokens)


@pytest.mark.parametrize("bound", ["engine.core.scheduler", "kv_connector.holder"])
def test_fetches_are_bounded_at_both_ends(folder, monkeypatch, bound):
    """A receiver has the next fetch wait, and a holder refuses it."""
    waits = bound.endswith("scheduler")
    monkeypatch.setattr(f"{bound}.{'MAX_FETCHES' if waits else 'MAX_SERVED_FETCHES'}", 1)
    with Rig(folder, handoff=PATIENT) as rig:
        writes = HeldWrites(pair_for_fetches(rig))
        rig.ask(TURN[::-1], 1, request=HERE)
        prompts = TURN, [*TURN[::-1], 5]
        answers = [rig.submit(prompt, request=held_by(rig.decode)) for prompt in prompts]
        rig.run_until(lambda: writes.held and (answers[1].done or rig.prefill.status.waiting))
        assert len(writes.held) == 1
        writes.release()
        rig.finish(*answers)
    assert [answer.prefilled.cached_tokens for answer in answers] == [HELD, HELD * waits]


def test_a_pair_for_fetches_ends_when_it_is_idle(folder, clock):
    with Rig(folder, handoff=replace(HANDOFF, peer_timeout_s=1e6)) as rig:
        link = pair_for_fetches(rig)
        clock.ahead += IDLE_PAIR_S + 1
        rig.run_until(lambda: link.closed and not rig.prefill.loop.connector.receiver.sessions)
        assert rig.ask(TURN, request=held_by(rig.decode)).prefilled.cached_tokens == HELD


def test_a_holder_does_not_pair_under_the_id_of_its_former_role(folder):
    """Its process would be killed as a fence, once that id had left the cluster."""
    with Rig(folder, decode=2) as rig:
        holder = rig.nodes[2]
        rig.ask(HISTORY, 1, decode=holder, request=HERE)
        stale = held_by(holder)
        switch(rig, holder, "prefill")
        assert_recomputed(rig, folder, rig.submit(TURN, request=stale))
        assert not holder.loop.connector.holder.sessions
