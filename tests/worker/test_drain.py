"""A draining worker's conversations go to other workers' caches, the most recent first."""

import pytest
from msgspec.structs import replace

from engine.core import conversations
from engine.core.conversations import EndedSequence, RecentConversations
from protocol.config import ReuseConfig
from protocol.kv_transfer.adoption import Adopt, AdoptReply
from protocol.kv_transfer.handoff import Grant
from protocol.requests import HeldPrefix
from tests.engine.deepseek_v4.test_pair import ROOMY, finish_exactly, submit
from tests.support.oracle import assert_greedy, random_prompt
from tests.worker.rig import Rig
from tests.worker.test_faults import PAGE, drop

REUSE = ReuseConfig(min_fetch_tokens=PAGE, fetch_timeout_s=100)
HISTORIES = [random_prompt(4 * PAGE + 1, seed) for seed in range(4)]
HERE = {"prefill": None}


@pytest.fixture
def folder(tiny_model):
    return tiny_model()


@pytest.fixture(autouse=True)
def no_quiet_time(monkeypatch):
    monkeypatch.setattr("kv_connector.evacuator.QUIET_S", 0)


def serve(rig, node, histories):
    for history in histories:
        rig.ask(history, 1, decode=node, request=HERE)
        rig.settle()


def begin_drain(node):
    node.worker.drain()
    node.worker.evacuate(True)
    assert node.status.evacuating


def finish_drain(rig, node):
    rig.run_until(lambda: not node.status.evacuating)
    rig.settle()
    rig.nodes.remove(node)
    rig.announce()


def cached_pages(rig, folder, histories, **settings):
    """Of each history, when its next turn comes."""
    found = []
    for history in histories:
        answer = rig.ask(turn := [*history, 5, 6], 2, **settings)
        assert_greedy(folder, turn, answer.tokens)
        found.append(answer.prefilled.cached_tokens // PAGE)
    return found


@pytest.mark.parametrize("variant", ["llama", "mistral"])
@pytest.mark.parametrize("host_gib", [0, 0.02], ids=["pool", "host tier"])
def test_a_worker_of_the_same_role_takes_over_the_cache(tiny_model, variant, host_gib):
    folder, reuse = tiny_model(variant), replace(REUSE, kv_offloading_size=host_gib)
    pool = 6 * PAGE if host_gib else 2048
    with Rig(folder, decode=2, reuse=reuse, kv_cache_tokens=pool) as rig:
        leaver, heir = rig.nodes[1:]
        serve(rig, leaver, HISTORIES)
        begin_drain(leaver)
        finish_drain(rig, leaver)
        assert (heir.status.adopted_tokens, rig.prefill.status.adopted_tokens) == (16 * PAGE, 0)
        assert cached_pages(rig, folder, HISTORIES, request=HERE) == [4] * 4
        assert cached_pages(rig, folder, HISTORIES[:1], request=HERE | {"cache_salt": "s"}) == [0]


def test_deepseek_v4_resumes_after_the_prompt_and_after_the_answer(tiny_v4):
    folder, prompt = tiny_v4(), random_prompt(500)
    with Rig(folder, prefill=0, decode=2, reuse=REUSE, **ROOMY) as rig:
        answer = rig.ask(prompt, 20).tokens
        begin_drain(leaver := rig.decode)
        finish_drain(rig, leaver)
        turns = [submit(rig, history + random_prompt(5)) for history in (prompt, prompt + answer)]
        finish_exactly(rig, folder, turns)
    assert [turn.prefilled.cached_tokens for _, turn in turns] == [256, 512]


def test_a_full_heir_takes_the_latest_conversations_and_keeps_its_own_latest(folder):
    own = [random_prompt(4 * PAGE + 1, f"own {seed}") for seed in range(4)]
    with Rig(folder, prefill=0, decode=2, reuse=REUSE, kv_cache_tokens=17 * PAGE) as rig:
        leaver, heir = rig.nodes
        serve(rig, heir, own)
        serve(rig, leaver, [*HISTORIES, HISTORIES[0]])
        begin_drain(leaver)
        finish_drain(rig, leaver)
        assert heir.status.adopted_tokens == 8 * PAGE
        assert cached_pages(rig, folder, [*own[2:], HISTORIES[0], HISTORIES[3]]) == [4] * 4


@pytest.mark.parametrize("trouble", ["drains", "leaves", "never answers", "cannot fetch"])
def test_the_other_role_takes_what_no_worker_of_its_own_does(folder, clock, trouble):
    with Rig(folder, decode=2, reuse=REUSE) as rig:
        leaver, heir = rig.nodes[1:]
        serve(rig, leaver, HISTORIES)
        heir.frozen, heir.tamper = trouble == "leaves", drop(AdoptReply)
        if trouble == "drains":
            heir.tamper = lambda message: [message]
            heir.worker.drain()
            assert heir.status.state == "draining"
        elif trouble == "cannot fetch":
            heir.tamper = drop(Grant, 10**6)
        begin_drain(leaver)
        rig.turn()
        if trouble == "leaves":
            rig.nodes.remove(heir)
            rig.announce()
        elif trouble == "never answers":
            rig.run_until(lambda: heir.status.adopted_tokens)
            clock.ahead += 401
        finish_drain(rig, leaver)
        assert rig.prefill.status.adopted_tokens >= 12 * PAGE


@pytest.mark.parametrize(("lost", "times"), [(Grant, 3), (Adopt, 1), (AdoptReply, 1)])
def test_an_heir_gets_everything_despite_a_few_failures(folder, lost, times):
    with Rig(folder, decode=2, reuse=REUSE) as rig:
        leaver, heir = rig.nodes[1:]
        serve(rig, leaver, HISTORIES)
        leaver.tamper = heir.tamper = tamper = drop(lost, times)
        begin_drain(leaver)
        finish_drain(rig, leaver)
        assert len(tamper.lost) == times
        assert (heir.status.adopted_tokens, rig.prefill.status.adopted_tokens) == (16 * PAGE, 0)


def test_conversations_wait_for_the_requests_and_stay_once_the_time_is_up(folder):
    with Rig(folder, prefill=0, decode=2, reuse=REUSE) as rig:
        leaver, heir = rig.nodes
        serve(rig, leaver, HISTORIES)
        stream = rig.submit(random_prompt(9), 40)
        rig.run_until(lambda: stream.tokens)
        begin_drain(leaver)
        rig.run_until(lambda: len(stream.tokens) > 30)
        assert not heir.status.fetches
        rig.run_until(lambda: heir.status.fetches)
        leaver.worker.evacuate(False)
        assert not leaver.status.evacuating
        rig.run_for(0.1)
        assert heir.status.fetches <= 2


def test_conversations_pass_a_request_that_stays_once_the_time_is_short(folder, monkeypatch):
    with Rig(folder, prefill=0, decode=2, reuse=REUSE) as rig:
        leaver, heir = rig.nodes
        serve(rig, leaver, HISTORIES)
        stream = rig.submit(prompt := random_prompt(9), 40)
        rig.run_until(lambda: stream.tokens)
        monkeypatch.setattr(leaver.loop.role, "may_launch", lambda now: False)
        begin_drain(leaver)
        leaver.worker.evacuate(True, urgent=True)
        assert leaver.status.evacuating
        rig.run_until(lambda: heir.status.adopted_tokens == 16 * PAGE)
        assert not stream.done and leaver.status.evacuating
        monkeypatch.delattr(leaver.loop.role, "may_launch")
        rig.finish(stream)
        finish_drain(rig, leaver)
        assert_greedy(folder, prompt, stream.tokens)
        assert cached_pages(rig, folder, HISTORIES) == [4] * 4


def test_a_worker_that_parts_is_granted_nothing_more(folder):
    """Its peers would otherwise have to fence it, which on mori interrupts their other pairs."""
    with Rig(folder, prefill=0, decode=2, reuse=REUSE) as rig:
        other, leaver = rig.nodes
        serve(rig, leaver, HISTORIES)
        held = {"held_prefix": HeldPrefix(leaver.id, 4 * PAGE)}
        assert cached_pages(rig, folder, HISTORIES[:1], request=held) == [4]
        [session] = other.loop.connector.receiver.sessions.values()
        leaver.frozen = True
        rig.run_until(lambda: leaver.loop.part(0) or not session.pairing.status.healthy)
        assert cached_pages(rig, folder, HISTORIES[1:2], request=held) == [0]


def test_only_the_latest_turns_are_remembered_and_within_a_bound(monkeypatch):
    def turn(blocks, prompt_end):
        return EndedSequence([block.encode() * 32 for block in blocks], 0, prompt_end)

    monkeypatch.setattr(conversations, "MAX_HASH_BYTES", 32 * 9)
    recent = RecentConversations()
    for each in turn("sx", 2), turn("sabc", 2), turn("sy", 2), turn("sade", 3), turn("sz", 2):
        recent.add(each)
    remembered = [recent.pop_latest() for _ in range(len(recent))]
    assert remembered == [turn("sz", 2), turn("sade", 3), turn("sy", 2)]
