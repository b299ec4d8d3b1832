"""Decides, in integers, which tokens the next step computes."""

import bisect
from dataclasses import dataclass, field
from operator import attrgetter

from engine.cache import Cache
from engine.plan import PENDING_TOKEN, Admission, StepPlan, TableWrite
from engine.sequence import Sequence, State, draw_key
from protocol.requests import FinishReason, Logprobs, SamplingParams

Sampled = tuple[Sequence, int, Logprobs | None, FinishReason | None]

_by_arrival = attrgetter("arrival")
_NO_SAMPLING = SamplingParams(max_tokens=0)


@dataclass(slots=True)
class Step:
    plan: StepPlan
    sequences: list[Sequence]  # one for each entry of the plan
    admitted: list[Sequence]  # one for each of its admissions


@dataclass(slots=True)
class _Outline:
    budget: int  # tokens that the step still has room for
    plan: StepPlan = field(default_factory=StepPlan)
    decodes: list[Sequence] = field(default_factory=list)  # again for each of its drafts
    chunks: list[tuple[Sequence, int]] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)


@dataclass(slots=True)
class Progress:
    """What a role must hear of."""

    reserved: list[Sequence] = field(default_factory=list)  # now RECEIVING
    prefilled: list[Sequence] = field(default_factory=list)  # now PREFILLED
    sampled: list[Sampled] = field(default_factory=list)
    failed: list[tuple[Sequence, str]] = field(default_factory=list)  # by its own fault; ENDED
    launched: bool = False
    stepped: bool = False  # a step was launched or read


class Scheduler:
    """Oldest first, in everything. Only a younger sequence is preempted, so the oldest advances."""

    def __init__(
        self, cache: Cache, max_num_seqs: int, max_num_batched_tokens: int, head_drafts: int = 0
    ) -> None:
        """A drafting head that makes `head_drafts` tokens needs rows for all but the last."""
        self.cache = cache
        self.waiting: list[Sequence] = []
        self.receiving: set[Sequence] = set()
        self.active: list[Sequence] = []
        self.prompt_tokens_computed = 0
        self.tokens_generated = 0
        self.preemptions = 0
        self.drafted_steps = 0  # for each sequence, the steps in which it had drafts
        self.accepted_drafts = 0
        self._head_drafts = head_drafts
        self.limit(max_num_seqs, max_num_batched_tokens)

    def limit(self, max_num_seqs: int, max_num_batched_tokens: int) -> None:
        """To at most what the runner was built for, and only while no sequence holds a row."""
        assert not self.active
        self._max_num_seqs = max_num_seqs
        self._max_tokens = max_num_batched_tokens
        self._free_rows = list(reversed(range(max_num_seqs)))

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=_by_arrival)

    def received(self, sequence: Sequence) -> None:
        """A peer's rows have been verified, so the sequence has all but its last token."""
        self.receiving.remove(sequence)
        self.cache.settle(sequence, sequence.computed)
        self._activate(sequence)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Start a child with the same tokens from a PREFILLED parent's pages."""
        self.cache.fork(parent, child)
        child.arrival = parent.arrival
        child.computed = parent.computed
        child.admitted = len(child.tokens)
        child.state = State.ACTIVE
        bisect.insort(self.active, child, key=_by_arrival)

    def end(self, sequence: Sequence) -> None:
        """Safe in every state, and more than once."""
        if sequence.state is State.WAITING:
            self.waiting.remove(sequence)
        elif sequence.state is State.RECEIVING:
            self.receiving.remove(sequence)
        elif sequence.state is State.ACTIVE:
            self._deactivate(sequence)
        self.cache.release(sequence)
        sequence.state = State.ENDED

    def schedule(self, progress: Progress, even_if_empty: bool = False) -> Step | None:
        """Plan a step. Steps must be passed to `finish` in the order of their planning."""
        self.cache.begin_step()
        # An older, long prompt must leave one token for each answer behind it.
        answering = sum(sequence.answering for sequence in self.active)
        set_aside = min(answering, self._max_tokens - 1)
        outline = _Outline(budget=self._max_tokens - set_aside)
        starved = False
        for sequence in self.active:
            if set_aside and sequence.answering:
                set_aside -= 1
                outline.budget += 1
            if not self._place(sequence, outline):
                starved = True
                # Its pages come back once the steps in flight end, so this one sits a step out.
                if not self.cache.releasing and self.active[-1] is not sequence:
                    self._preempt(self.active[-1])
        while not starved and (admitted := self._admit(outline.budget, progress)):
            starved = admitted.state is State.ACTIVE and not self._place(admitted, outline)

        if not (outline.decodes or outline.chunks or even_if_empty):
            self.cache.cancel_step()
            return None
        self._write_decodes(outline.plan, outline.decodes)
        for sequence, count in outline.chunks:
            self._write_chunk(outline.plan, sequence, count)
        sequences = outline.decodes + [sequence for sequence, _ in outline.chunks]
        return Step(outline.plan, sequences, outline.admitted)

    def finish(
        self, step: Step, tokens: list[int], logprobs: dict[int, Logprobs], progress: Progress
    ) -> None:
        """Take in a step's results: a token for each sampled entry, and logprobs by entry."""
        self.cache.end_step()
        plan, block = step.plan, self.cache.block
        draws = dict(zip(plan.sampled, tokens, strict=True))
        previous = None
        for entry, sequence in enumerate(step.sequences):
            start, count, token = plan.starts[entry], plan.counts[entry], draws.get(entry)
            is_draft, previous = sequence is previous, sequence
            sequence.steps_in_flight -= 1
            sequence.unread -= token is not None
            if sequence.state is State.ENDED:
                continue
            if is_draft:
                if sequence.tokens[start:] != [plan.token_ids[entry]]:
                    sequence.computed = len(sequence.tokens) - 1  # the whole of a rollback
                    continue
                self.accepted_drafts += 1
            if token is not None:
                sequence.accept(token)
                self.tokens_generated += 1
                progress.sampled.append(
                    (sequence, token, logprobs.get(entry), sequence.finish_reason)
                )
            if sequence.state is State.ACTIVE:
                end = start + count
                if count > 1 or end % block == 0 or sequence.sampling is None:
                    self.cache.settle(sequence, end)
                if sequence.sampling is None and end == sequence.goal:
                    self._deactivate(sequence)
                    sequence.state = State.PREFILLED
                    progress.prefilled.append(sequence)
            if sequence.finish_reason:
                self.end(sequence)

    def _admit(self, budget: int, progress: Progress) -> Sequence | None:
        admitted = len(self.active) + len(self.receiving)
        if not self.waiting or admitted >= self._max_num_seqs:
            return None
        sequence = self.waiting[0]
        if sequence.steps_in_flight:
            return None  # just preempted, and its last token is not known yet
        hit = self.cache.longest_hit(sequence)
        known = len(sequence.tokens)
        threshold = sequence.min_remote_tokens
        remote = threshold is not None and known - hit >= max(threshold, 2)
        if not remote and budget <= 0:
            return None
        resume_at = known - 1 if remote else hit
        # Leave a page for each answer that is growing, or the newcomer would be preempted at once.
        spare = sum(other.sampling is not None for other in (*self.active, *self.receiving))
        if not self.cache.admit(sequence, resume_at, spare):
            return None
        del self.waiting[0]
        sequence.cached_tokens = min(hit, sequence.cached_tokens) if sequence.admitted else hit
        sequence.computed = resume_at
        sequence.admitted = known
        sequence.prompt_logprobs = []
        if remote:
            sequence.state = State.RECEIVING
            self.receiving.add(sequence)
            progress.reserved.append(sequence)
        else:
            self._activate(sequence)
            if sequence.state is State.PREFILLED:
                progress.prefilled.append(sequence)
        return sequence

    def _activate(self, sequence: Sequence) -> None:
        if sequence.sampling is None and sequence.computed == sequence.goal:
            sequence.state = State.PREFILLED
        else:
            sequence.state = State.ACTIVE
            bisect.insort(self.active, sequence, key=_by_arrival)

    def _deactivate(self, sequence: Sequence) -> None:
        self.active.remove(sequence)
        if sequence.row is not None:
            self._free_rows.append(sequence.row)
            sequence.row = None

    def _place(self, sequence: Sequence, outline: _Outline) -> bool:
        """Add what a sequence can do now to the step. False if it lacks pages."""
        count = min(sequence.goal - sequence.computed, outline.budget)
        if count <= 0 or (sequence.row is None and not self._free_rows):
            return True
        if sequence.unread and sequence.sampling and sequence.sampling.grammar:
            return True  # its next mask depends on a token that is still on the device
        decoding = sequence.sampling is not None and sequence.computed + 1 >= len(sequence.tokens)
        reach = sequence.computed + count
        if decoding and (sequence.drafts or self._head_drafts):
            left = sequence.final_length - sequence.computed
            count = min(1 + len(sequence.drafts), left, outline.budget)
            reach = sequence.computed + min(count + max(0, self._head_drafts - 1), left)
        if reach > sequence.capacity:
            if not self.cache.grow(sequence, reach, outline.plan.copies):
                return False
            count = min(count, sequence.capacity - sequence.computed)
            self._upload(sequence, outline)
        outline.budget -= count
        if decoding:
            outline.decodes += [sequence] * count
            self.drafted_steps += count > 1
        else:
            outline.chunks.append((sequence, count))
        if self._head_drafts and sequence.row is not None:
            outline.plan.capacities[sequence.row] = sequence.capacity
        return True

    def _preempt(self, victim: Sequence) -> None:
        self.end(victim)
        victim.state = State.WAITING
        victim.computed = 0
        self.add(victim)
        self.preemptions += 1

    def _upload(self, sequence: Sequence, outline: _Outline) -> None:
        plan = outline.plan
        if sequence.row is None:
            sequence.row = self._free_rows.pop()
            sampling = sequence.sampling or _NO_SAMPLING
            key = draw_key(sampling.seed, sequence.choice)
            plan.admissions.append(Admission(sequence.row, sampling, key))
            outline.admitted.append(sequence)
        for stream, table in enumerate(sequence.tables):
            first = max(table.first, table.uploaded)
            if first < len(table.pages):
                plan.table_writes.append(
                    TableWrite(stream, sequence.row, first, table.pages[first:])
                )
                table.uploaded = len(table.pages)

    def _write_decodes(self, plan: StepPlan, decodes: list[Sequence]) -> None:
        for sequence in decodes:
            assert sequence.row is not None
            plan.rows.append(sequence.row)
            plan.starts.append(sequence.computed)
            if not sequence.unread:
                plan.token_ids.append(sequence.tokens[-1])
            else:
                plan.token_ids.append(sequence.drafts.pop(0) if sequence.drafts else PENDING_TOKEN)
            self.prompt_tokens_computed += sequence.computed < sequence.admitted
            sequence.computed += 1
            sequence.steps_in_flight += 1
            sequence.unread += 1
        plan.decodes = len(decodes)
        plan.counts += [1] * len(decodes)
        plan.sampled += range(len(decodes))

    def _write_chunk(self, plan: StepPlan, sequence: Sequence, count: int) -> None:
        assert sequence.row is not None
        start, end = sequence.computed, sequence.computed + count
        if end == len(sequence.tokens):
            plan.sampled.append(len(plan.rows))
            sequence.unread += 1
        else:
            plan.following[len(plan.rows)] = sequence.tokens[end]
        plan.rows.append(sequence.row)
        plan.starts.append(start)
        plan.counts.append(count)
        plan.token_ids += sequence.tokens[start:end]
        self.prompt_tokens_computed += count
        sequence.computed = end
        sequence.steps_in_flight += 1
