"""Measures one server, and says why it fails."""

import random
import sys
from dataclasses import dataclass

from kvferry.bench.load import Bench
from kvferry.bench.results import Load, Run, Workload
from kvferry.bench.worker_counters import growth, read_workers
from kvferry.client import Client, connect
from kvferry.eval.gsm8k import Problem, score
from kvferry.matrix.results import Row
from protocol.errors import KvferryError
from protocol.status import Membership


@dataclass(frozen=True)
class MatrixTrial:
    """The GSM8K run and the benchmark that every configuration goes through."""

    shots: list[Problem]
    questions: list[Problem]
    max_tokens: int
    min_accuracy: float
    input_len: int
    output_len: int
    num_prompts: int
    max_concurrency: int
    timeout_s: float

    async def run(self, row: Row, url: str, api_key: str | None, model: str | None) -> None:
        """Fill `row` step by step, so that an error keeps what was measured before it."""
        load = Load(max_concurrency=self.max_concurrency)
        async with connect(url, api_key, model, self.timeout_s) as client:
            row.model = row.model or client.model
            try:
                before = await read_workers(url, api_key)
            except KvferryError as error:  # The server need not be kvferry.
                print(f"The workers are not checked: {error}", file=sys.stderr)
                before = None
            result = await score(client, self.shots, self.questions, self.max_tokens, load)
            row.accuracy, row.questions = result.accuracy, len(result.answers)
            row.failures += _failed_requests("GSM8K", result.run)
            if result.accuracy < self.min_accuracy:
                row.failures.append(f"accuracy {row.accuracy:.3f} is below {self.min_accuracy:g}")
            if before:
                row.accepted_length = _accepted_length(before, await read_workers(url, api_key))

            bench = await Bench.prepare(client, self._workload(self.num_prompts))
            await bench.warm_up(1)
            row.benchmark = await bench.run(load)
            row.failures += _failed_requests("benchmark", row.benchmark)
            if before:
                after = await read_workers(url, api_key)
                if _no_handoff(before, after):
                    await self._crowd_decode_workers(client, after)
                    after = await read_workers(url, api_key)
                row.failures += hidden_faults(before, after)

    async def _crowd_decode_workers(self, client: Client, membership: Membership) -> None:
        """Force handoffs with a burst, as an idle decode worker computes short prompts itself."""
        decodes = [worker for worker in membership.workers if worker.role == "decode"]
        prompts = 4 * sum(len(worker.schedulers) for worker in decodes)
        bench = await Bench.prepare(client, self._workload(prompts))
        await bench.run(Load(max_concurrency=prompts))

    def _workload(self, num_prompts: int) -> Workload:
        return Workload(
            input_len=self.input_len,
            output_len=self.output_len,
            num_prompts=num_prompts,
            # A deployed server may have cached an earlier run's prompts.
            seed=random.getrandbits(31),
        )


def hidden_faults(before: Membership, after: Membership) -> list[str]:
    """List the faults that the router hides from clients, which the answers do not show."""
    faults = [f"{lost} did not stay ready" for lost in sorted(_ready(before) - _ready(after))]
    if failures := growth(before, after, "handoff_failures"):
        faults.append(f"{failures} of the handoffs failed")
    if _no_handoff(before, after):
        faults.append("no KV page crossed between the pools")
    return faults


def _no_handoff(before: Membership, after: Membership) -> bool:
    return not (after.unified or growth(before, after, "kv_bytes_received"))


def _ready(membership: Membership) -> set[str]:
    return {worker.id for worker in membership.workers if worker.state == "ready"}


def _accepted_length(before: Membership, after: Membership) -> float | None:
    steps = growth(before, after, "drafted_steps")
    return 1 + growth(before, after, "accepted_drafts") / steps if steps else None


def _failed_requests(part: str, run: Run) -> list[str]:
    if not run.failed:
        return []
    return [f"{run.failed} of the {part} requests failed: {next(iter(run.errors))}"]
