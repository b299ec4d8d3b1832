"""A worker drains, changes its role with its weights and cache in place, and counts its work."""

import pytest
from msgspec.structs import replace

from engine.runner.startup import load_runner
from protocol.config import BatchLimits
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.workers import worker_config
from tests.worker.rig import Node, Rig
from tests.worker.test_faults import PAGE, PROMPT, HeldWrites


@pytest.fixture
def folder(tiny_model):
    return tiny_model()


def switch(rig, node, role):
    node.worker.switch_role(role, f"{role}-new")
    assert node.worker.status().state == "draining"
    rig.run_until(lambda: node.status.state == "ready")
    assert (node.id, node.status.role) == (f"{role}-new", role)


def test_a_draining_worker_finishes_what_it_was_sent(folder):
    with Rig(folder) as rig:
        answer = rig.submit(PROMPT)
        for node in rig.nodes:
            node.worker.drain()
        rig.finish(answer)
        assert [node.status.state for node in rig.nodes] == ["draining"] * 2
    assert_greedy(folder, PROMPT, answer.tokens)


def test_two_workers_swap_roles_and_keep_their_caches(folder):
    longer = PROMPT + random_prompt(3 * PAGE)
    with Rig(folder) as rig:
        first, second = rig.nodes
        rig.ask(longer[: 4 * PAGE + 1])
        rig.ask(PROMPT, request={"prefill": None})
        switch(rig, first, "decode")
        switch(rig, second, "prefill")
        rig.pair_up()
        computed = second.status.prompt_tokens_computed
        assert_greedy(folder, longer, rig.ask(longer).tokens)
        # One had 8 pages cached as a decode worker, and the other 4 as a prefill worker.
        assert second.status.prompt_tokens_computed - computed == 3 * PAGE
        assert first.status.kv_bytes_received == 7 * first.page_bytes(0, 0).numel()


def test_a_switch_brings_the_batch_limits_of_the_new_role(folder):
    limits = {
        "prefill": BatchLimits(max_num_seqs=1, max_num_batched_tokens=48),
        "decode": BatchLimits(max_num_seqs=3, max_num_batched_tokens=16),
    }
    with Rig(folder, prefill=0, decode=0) as rig:
        config = replace(worker_config("prefill-0", folder), limits_by_role=limits)
        rig.nodes.append(node := Node(rig._stack, config, load_runner))
        runner, plans = node.engine.runner, []
        assert (runner.max_num_seqs, runner.max_num_batched_tokens) == (3, 48)
        launch = runner.launch
        runner.launch = lambda plan, **hooks: plans.append(plan) or launch(plan, **hooks)
        switch(rig, node, "decode")
        prompts = [random_prompt(n) for n in range(20, 25)]
        answers = [rig.submit(prompt, request={"prefill": None}) for prompt in prompts]
        rig.finish(*answers)
    assert max(len(plan.token_ids) for plan in plans) == 16
    assert max(len(plan.req_indices) for plan in plans) == 3
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(folder, prompt, answer.tokens)


def test_a_cache_with_a_drafting_head_serves_the_other_role(with_head):
    folder, prompts = with_head.folder, [random_prompt(n) for n in (260, 261)]
    here = {"request": {"prefill": None}}
    with Rig(folder, speculative_tokens=2, kv_cache_tokens=4096) as rig:
        first, second = rig.nodes
        rig.finish(rig.submit(prompts[0], 1), rig.submit(prompts[1], 1, **here))
        switch(rig, first, "decode")
        switch(rig, second, "prefill")
        rig.pair_up()
        # Each prompt goes to the worker that computed it in its former role.
        answers = [rig.ask(prompts[0], **here), rig.ask(prompts[1])]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.prefilled.cached_tokens == 256
        assert_greedy(folder, prompt, answer.tokens)


@pytest.mark.parametrize(("index", "role"), [(0, "decode"), (1, "prefill")])
def test_a_role_does_not_end_while_a_write_is_in_flight(folder, index, role):
    with Rig(folder) as rig:
        node, nodes = rig.nodes[index], rig.nodes
        writes = HeldWrites(rig.prefill.link)
        answer = rig.submit(PROMPT)
        rig.run_until(lambda: writes.held)
        old_id = node.id
        node.worker.switch_role(role, "new")
        for _ in range(50):
            assert (node.status.id, node.status.state) == (old_id, "draining")
            rig.turn()
        assert all(each.status.pages.held >= 8 for each in nodes)
        writes.release()
        rig.run_until(lambda: node.status.id == "new" and answer.done)
        assert "changing its role" in answer.failed.message and not answer.choices


def test_a_request_for_the_former_role_is_refused(folder):
    with Rig(folder) as rig:
        former = rig.decode
        switch(rig, former, "prefill")
        assert rig.ask(PROMPT, decode=former).failed.cause == "overloaded"


def test_a_refusal_that_quotes_the_request_stays_out_of_the_log(folder, caplog):
    with Rig(folder, prefill=0) as rig:
        failed = rig.ask([5], grammar="start: my_diagnosis", request={"prefill": None}).failed
    assert "my_diagnosis" in failed.message
    assert "failed" in caplog.text and "my_diagnosis" not in caplog.text


def test_work_and_waiting_are_counted(folder):
    with Rig(folder) as rig:
        rig.run_for(0.05)
        assert rig.prefill.status.busy_s == rig.decode.status.busy_s == 0
        answer = rig.ask(PROMPT, request={"waited_s": 1000.0, "choices": (0, 1, 2)})
        local = rig.ask(PROMPT[::-1], request={"prefill": None, "emitted": [5]})
        prefill, decode = rig.prefill.status, rig.decode.status
    times = answer.prefilled
    assert 0 < prefill.busy_s == prefill.sequence_s
    assert 0 < decode.busy_s < decode.sequence_s < 3 * decode.busy_s
    assert decode.first_tokens == decode.handoffs == 1
    assert times.prefill_s > 0 and decode.transfer_s == times.transfer_s > 0
    assert decode.first_token_s > 1000 + times.prefill_s + times.transfer_s
    assert local.prefilled.prefill_s is local.prefilled.transfer_s is None
