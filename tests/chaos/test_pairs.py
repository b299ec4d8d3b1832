"""Faults of pairs under pressure, and second lives of an address or a request id."""

import shutil

import pytest
import zmq
from tokenizers import Tokenizer

from tests.support.oracle import assert_greedy, random_prompt
from tests.worker.rig import Rig
from tests.worker.test_faults import PAGE, PROMPT, HeldWrites


def test_two_full_decode_workers_and_two_prefill_workers_do_not_deadlock(tiny_model):
    """Each pool fits one request, and the decode workers call on the others in opposite order."""
    with Rig(tiny_model(), prefill=2, decode=2, kv_cache_tokens=9 * PAGE) as rig:
        sources, targets = rig.nodes[:2], rig.nodes[2:]
        answers = []
        for order, target in zip((sources, sources[::-1]), targets, strict=True):
            for source in order + order[::-1]:
                prompt = random_prompt(len(PROMPT), seed=len(answers))
                answer = rig.submit(prompt, decode=target, request={"prefill": source.id})
                answers.append((prompt, answer))
        rig.finish(*(answer for _, answer in answers))
        assert [node.status.grants for node in rig.nodes] == [4] * 4
    for prompt, answer in answers:
        assert_greedy(tiny_model(), prompt, answer.tokens)


def test_a_late_write_cannot_reach_a_request_that_reuses_the_id(tiny_model):
    prompt = random_prompt(len(PROMPT), seed=1)
    with Rig(tiny_model(), kv_cache_tokens=20 * PAGE) as rig:
        writes = HeldWrites(rig.prefill.link)
        first = rig.submit(PROMPT)
        rig.run_until(lambda: writes.held)
        rig.cancel(first)
        second = rig.submit(prompt, request={"request_id": first.request_id})
        rig.run_until(lambda: len(writes.held) > 1)
        assert rig.decode.status.pages.held >= 16 and not second.choices
        writes.held.reverse()
        writes.release()
        rig.finish(second)
    assert_greedy(tiny_model(), prompt, second.tokens)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_successor_on_the_same_port_is_not_taken_for_its_predecessor(
    tiny_model, monkeypatch, role
):
    with Rig(tiny_model()) as rig:
        old = getattr(rig, role)
        address, survivor = old.status.address, rig.decode if role == "prefill" else rig.prefill
        source = rig.prefill.id
        rig.nodes.remove(old)
        old.loop.channel.close()
        with monkeypatch.context() as same_port:
            same_port.setattr(
                zmq.Socket, "bind", lambda s, _, bind=zmq.Socket.bind: bind(s, address)
            )
            new = rig.add(role)
        assert new.status.address == address and new.id != old.id

        # Nobody has heard of the change yet.
        early = rig.ask(PROMPT, request={"prefill": source})
        assert early.failed.cause == "handoff" and not early.choices
        rig.announce()
        rig.run_until(
            lambda: (
                [(pair.peer, pair.healthy) for pair in survivor.status.pairs] == [(new.id, True)]
            )
        )
        assert_greedy(tiny_model(), PROMPT, rig.ask(PROMPT).tokens)


def test_a_request_that_is_cancelled_while_preempted_frees_its_pages(tiny_model):
    prompts = [random_prompt(10, seed) for seed in range(4)]
    with Rig(tiny_model(), kv_cache_tokens=7 * PAGE) as rig:
        *others, youngest = (rig.submit(prompt, 60) for prompt in prompts)
        rig.run_until(lambda: rig.decode.status.preemptions)
        assert rig.decode.status.waiting == 1
        rig.cancel(youngest)
        rig.finish(*others)
    assert 0 < len(youngest.tokens) < 60
    for prompt, answer in zip(prompts, [*others, youngest], strict=True):
        assert_greedy(tiny_model(), prompt, answer.tokens)


def test_another_tokenizer_is_refused_by_name(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|new|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    with Rig(tiny_model(), prefill=0) as rig:
        rig.add("prefill", folder=str(folder))
        rig.announce()
        rig.run_until(lambda: rig.decode.status.pairs[0].refused)
        assert "differ in tokenizer" in rig.decode.status.pairs[0].detail
