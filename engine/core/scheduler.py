"""Decides, in integers, which tokens the next step computes."""

import bisect
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from operator import attrgetter, countOf, sub

from engine.core.kv_cache_manager import KVCacheManager
from engine.core.scheduler_output import ModelRunnerOutput
from engine.core.sequence import Sequence, SequenceStatus
from engine.core.step_builder import PlannedDrafts, ScheduledStep, StepBuilder
from engine.core.step_limit import StepLimit
from protocol.overtaking import PromptWork
from protocol.prefix import Match
from protocol.requests import (
    YIELDING_PRIORITY,
    BroughtTokens,
    FinishReason,
    Logprobs,
    PromptLogprobs,
)
from protocol.status import WorkerCounters

Sampled = tuple[Sequence, int, Logprobs | None, FinishReason | None]

# Only this many of the oldest waiting sequences may overtake, which bounds a step's host time.
OVERTAKING_DEPTH = 256
# A sequence that lacks pages is looked up again when they are free. It also is after this many
# refusals, since another sequence may have cached its prefix meanwhile.
REFUSALS_PER_LOOKUP = 128
# A sequence waits while this many others fetch from its holder, or reload. Younger ones pass it.
MAX_FETCHES = 8
# Announcing a choice's end walks all its blocks, and a request's choices may end in one turn. So a
# choice ends silently if its unfinished siblings have more blocks than this together. Its answer
# then stays cached on the device, but is not offloaded.
MAX_REPEATED_BLOCKS = 1 << 10
# Extra choices join a step only until it uploads this many entries of page tables. All of a
# request's choices can be ready at once, such as when their grammar has been compiled.
MAX_TABLE_ENTRIES = 1 << 14
# A newcomer with more blocks than this is hashed in one step's planning, and admitted in a later
# one's. Together with the eviction that makes room for it, that would hold up the streams.
HASH_AHEAD_BLOCKS = 1 << 13
# A step's planning reserves pages for at most this many handoffs, at some 0.3 ms each.
MAX_GRANTS = 64
HOST_TIER = object()  # This is the source of a reload. That of a fetch is its holder's id.

_NO_DRAFTS = PlannedDrafts(0)
_by_priority = attrgetter("extra", "priority", "arrival")


@dataclass(slots=True)
class EngineOutput:
    """What happened in one call of `Engine.step`, for the worker's role to act on."""

    # These have pages and are now RECEIVING, so their prompts must be granted to a peer.
    reserved: list[Sequence] = field(default_factory=list)
    # These are RECEIVING too, and their first `computed` tokens must be fetched.
    fetching: list[Sequence] = field(default_factory=list)
    reloading: list[Sequence] = field(default_factory=list)  # Host memory has those of these.
    prefilled: list[Sequence] = field(default_factory=list)  # These are now PREFILLED.
    sampled: list[Sampled] = field(default_factory=list)
    has_first_token: bool = False  # One of those tokens begins an answer.
    failed: list[tuple[Sequence, str]] = field(default_factory=list)  # Their grammars failed.
    launched: bool = False  # A step with some of this scheduler's own work was launched.
    stepped: bool = False  # Any step was launched or read.


class Scheduler:
    """Serves the oldest request first. Only a younger one is preempted, so the oldest advances.

    There are three exceptions. A lower `priority` counts as older, a short prompt may overtake a
    long one, and the extra choices of a request come after every other request.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        draft_rows_ahead: int = 0,
    ) -> None:
        """The drafter writes `draft_rows_ahead` KV rows beyond those that a step computes."""
        self.cache = cache
        self.waiting: list[Sequence] = []
        self._unhashed: list[Sequence] = []  # These newcomers have over HASH_AHEAD_BLOCKS.
        self.receiving: set[Sequence] = set()
        self._fetching: dict[Sequence, object] = {}  # These receive from the sources named.
        self._fetched_whole: list[Sequence] = []  # These have yet to be reported as PREFILLED.
        self.running: list[Sequence] = []
        self.counters = WorkerCounters()
        self._draft_rows_ahead = draft_rows_ahead
        self._step_limit = StepLimit()
        self.limit(max_num_seqs, max_num_batched_tokens)

    def limit(self, max_num_seqs: int, max_num_batched_tokens: int) -> None:
        """Set the batch limits, up to those that the runner was built for. Nothing may run."""
        assert not self.running
        self._max_num_seqs = max_num_seqs
        self._max_tokens = max_num_batched_tokens
        self._free_indices = list(reversed(range(max_num_seqs)))

    def add(self, sequence: Sequence) -> None:
        self._step_limit.in_use |= sequence.priority >= YIELDING_PRIORITY
        bisect.insort(self.waiting, sequence, key=_by_priority)
        if (
            sequence.kv.hashes is None
            and len(sequence.tokens) > HASH_AHEAD_BLOCKS * self.cache.block
        ):
            self._unhashed.append(sequence)

    def received(
        self,
        sequence: Sequence,
        cached_tokens: int = 0,
        prompt_logprobs: PromptLogprobs | None = None,
    ) -> None:
        """Start a sequence whose handoff has been verified, with what its peer reported."""
        sequence.cached_tokens = cached_tokens
        if sequence.top_prompt_logprobs is not None:
            sequence.prompt_logprobs = prompt_logprobs
        self._use_received_pages(sequence)

    def fetched(self, sequence: Sequence) -> int:
        """Start a sequence whose fetch or reload has been verified. Return the tokens saved."""
        saved = sequence.computed - sequence.kv.cached_blocks * self.cache.block
        reloaded = sequence.source is HOST_TIER
        sequence.brought = BroughtTokens(host=saved) if reloaded else BroughtTokens(peer=saved)
        self._use_received_pages(sequence)
        if sequence.status is SequenceStatus.PREFILLED:
            self._fetched_whole.append(sequence)
        return saved

    def fetch_failed(self, sequence: Sequence) -> None:
        """Admit a sequence again, with other pages. A write may still land in those that it had."""
        self._requeue(sequence)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Start a choice from a PREFILLED parent's pages."""
        child.arrival = parent.arrival
        child.siblings, child.extra = parent.siblings, bool(parent.siblings)
        child.siblings.append(child)
        if len(child.tokens) > len(parent.tokens):
            # It began on another worker. Like a preempted one, it finds the prompt in the cache.
            child.kv.hashes = parent.kv.hashes and parent.kv.hashes.fork()
            self.add(child)
            return
        self.cache.fork(parent, child)
        child.computed = parent.computed
        child.admitted_length = len(child.tokens)
        child.status = SequenceStatus.RUNNING
        bisect.insort(self.running, child, key=_by_priority)

    def end(self, sequence: Sequence, announce: bool = True) -> None:
        """Finish a sequence and release its pages. This is safe in any status, and to repeat.

        Without `announce`, its blocks are not offloaded, and do not count as a conversation.
        """
        is_choice = sequence in sequence.siblings
        later = len(sequence.siblings) - 1 if is_choice else 0
        if announce and later * sequence.kv.cached_blocks <= MAX_REPEATED_BLOCKS:
            self.cache.announce_end(sequence)
        self._remove(sequence)
        if is_choice:
            sequence.siblings.remove(sequence)
            if sequence.siblings and not sequence.extra:
                self._promote(sequence.siblings[0])

    def schedule(
        self,
        output: EngineOutput,
        even_if_empty: bool = False,
        drafts: Mapping[Sequence, PlannedDrafts] | None = None,
        skipped: Container[Sequence] = (),
    ) -> ScheduledStep | None:
        """Plan a step, without the `skipped` sequences.

        Steps must reach `update_from_output` in the order of their planning.
        """
        output.prefilled += (s for s in self._fetched_whole if s.status is SequenceStatus.PREFILLED)
        self._fetched_whole.clear()
        self.cache.begin_step()
        if admitting := not self._unhashed:
            self._admit_overtakers(output)
        else:
            self._look_up(self._unhashed.pop())
        self._pause_extra_choices()
        self._preempt_extra_choices()
        step_tokens = self._step_tokens(drafts or {})
        reserved = self._reserve_tokens(step_tokens)
        builder = StepBuilder(budget=step_tokens - sum(reserved.values()))
        starved = None  # This is the first sequence that lacked pages.
        for sequence in self.running:
            builder.budget += reserved.get(sequence, 0)
            if sequence in skipped:
                continue
            if not self._schedule_sequence(
                sequence, builder, drafts.get(sequence) if drafts else None
            ):
                starved = starved or sequence
                # If steps or offloads are about to give pages back, waiting for them is enough.
                if not self.cache.releasing and self.running[-1] is not sequence:
                    self._preempt(self.running[-1])
        passed = 0
        while admitting and passed < min(len(self.waiting), OVERTAKING_DEPTH):
            oldest = self.waiting[passed]
            if starved and starved.extra <= oldest.extra:
                break  # A newcomer would only take the pages that a running sequence lacks.
            if oldest.extra and builder.table_entries >= MAX_TABLE_ENTRIES:
                break
            if not self._admit(oldest, output, may_compute=builder.budget > 0):
                if not self._source_is_busy(oldest):
                    break
                passed += 1
            running = oldest.status is SequenceStatus.RUNNING and oldest not in skipped
            if running and not self._schedule_sequence(oldest, builder):
                starved = oldest

        if not (builder.decodes or builder.chunks or even_if_empty):
            self.cache.cancel_step()
            return None
        step = builder.build()
        self.counters.prompt_tokens_computed += builder.prompt_tokens
        return step

    def update_from_output(
        self, step: ScheduledStep, result: ModelRunnerOutput, output: EngineOutput
    ) -> None:
        """Take in the results of the oldest step in flight, and report them in `output`."""
        self.cache.end_step()
        plan, page_edge, logprobs = step.plan, self.cache.page_edge, result.logprobs
        tokens = dict(zip(plan.sampled, result.tokens, strict=True))
        for entry, scores in result.prompt_logprobs:
            gathered = step.sequences[entry].prompt_logprobs
            assert gathered is not None
            gathered.extend(scores)
        previous, nth_draft, run = None, 0, -1
        for entry, sequence in enumerate(step.sequences):
            start, count, token = plan.starts[entry], plan.counts[entry], tokens.get(entry)
            nth_draft, previous = nth_draft + 1 if sequence is previous else 0, sequence
            run += not nth_draft
            sequence.steps_in_flight -= 1
            sequence.num_output_placeholders -= token is not None
            if sequence.status is SequenceStatus.FINISHED:
                continue
            if nth_draft:
                self.counters.drafted_steps += nth_draft == 1
                if nth_draft > result.accepted[run]:
                    # The rows of a rejected draft are simply overwritten by the next step.
                    sequence.computed -= sequence.status is SequenceStatus.RUNNING
                    continue
                self.counters.count_accepted_draft(nth_draft)
            if token is not None:
                output.has_first_token |= len(sequence.tokens) == sequence.prompt_length
                sequence.append_output_token(token)
                self.counters.tokens_generated += 1
                output.sampled.append(
                    (sequence, token, logprobs.get(entry), sequence.finish_reason)
                )
            if sequence.status is SequenceStatus.RUNNING:
                end = start + count if token is None else len(sequence.tokens) - 1
                if count > 1 or end % page_edge == 0 or sequence.sampling is None:
                    self.cache.mark_computed(sequence, end)
                if sequence.sampling is None and end == sequence.target_length:
                    self._deactivate(sequence)
                    sequence.status = SequenceStatus.PREFILLED
                    output.prefilled.append(sequence)
            if sequence.finish_reason:
                self.end(sequence)

    def _admit_overtakers(self, output: EngineOutput) -> None:
        """Start short prompts ahead of the oldest unfinished one, as far as its allowance goes.

        Each prompt is charged only while it is the oldest. So those that wait behind it lose the
        same small share of their time as it does, and none starves.
        """
        if not self.waiting:
            return
        computing = (s for s in self.running if s.computed + 1 < len(s.tokens) and not s.overtakes)
        oldest = next(computing, self.waiting[0])
        for sequence in self.waiting[:OVERTAKING_DEPTH]:
            if sequence is oldest or sequence.extra or self._source_is_busy(sequence):
                continue
            # A handoff takes none of the step's tokens, so it need not wait for a running prompt.
            if oldest.status is SequenceStatus.RUNNING and self._is_remote(sequence):
                if not self._admit(sequence, output, may_compute=False):
                    return
            elif self._may_overtake(sequence, oldest):
                if not self._admit(sequence, output, may_compute=True, ahead_of=oldest):
                    return
                sequence.overtakes = True
                oldest.overtaken += self._work(sequence).delay_to(self._work(oldest))

    def _may_overtake(self, short: Sequence, long: Sequence) -> bool:
        if short.priority < long.priority:
            return True
        return self._work(short).may_overtake(self._work(long), long.overtaken, self._max_tokens)

    def _is_remote(self, sequence: Sequence) -> bool:
        """Whether a peer computes the prompt. The last token is always computed here."""
        threshold = sequence.min_remote_tokens
        return threshold is not None and self._work(sequence).uncached >= max(threshold, 2)

    def _source_is_busy(self, sequence: Sequence) -> bool:
        return countOf(self._fetching.values(), sequence.source) >= MAX_FETCHES

    def _work(self, sequence: Sequence) -> PromptWork:
        """Return what a sequence had left to compute at its last lookup, or look it up."""
        if sequence.work is None:
            self._look_up(sequence)
        assert sequence.work is not None
        return sequence.work

    def _look_up(self, sequence: Sequence) -> Match:
        match, known = self.cache.find_cached_prefix(sequence), len(sequence.tokens)
        ready = max(match.hit * self.cache.block, self.cache.find_offloaded_prefix(sequence))
        held, source = sequence.held_prefix, HOST_TIER
        if held and held.tokens - ready >= max(1, sequence.min_fetch_tokens):
            ready, source = held.tokens, held.holder
        sequence.work = PromptWork(known, known - ready)
        fetches = ready > match.hit * self.cache.block and not self._is_remote(sequence)
        sequence.source = source if fetches else None
        return match

    def _admit(
        self,
        sequence: Sequence,
        output: EngineOutput,
        may_compute: bool,
        ahead_of: Sequence | None = None,
    ) -> bool:
        """Give a waiting sequence its pages, if it can have them now.

        Most refusals need no lookup, whose time would grow with the prompt.
        """
        if sequence.steps_in_flight:
            return False  # It was just preempted, and its last token is not known yet.
        if not (may_compute or self._is_remote(sequence)) or self._source_is_busy(sequence):
            return False
        if len(output.reserved) >= MAX_GRANTS:
            return False
        requests, spare = self._count_admitted(sequence)
        if requests >= self._max_num_seqs:
            return False
        if (needed := sequence.kv.pages_needed) and not self.cache.has_room(needed, spare):
            sequence.refusals += 1
            if sequence.refusals % REFUSALS_PER_LOOKUP:
                return False
        # The cache may have changed since the lookup on which the checks above rest.
        match = self._look_up(sequence)
        known, hit = len(sequence.tokens), match.hit * self.cache.block
        if not ((remote := self._is_remote(sequence)) or may_compute):
            return False
        if ahead_of and not self._may_overtake(sequence, ahead_of):
            return False
        resume_at = known - (1 if remote else self._work(sequence).uncached)
        if self._source_is_busy(sequence):
            return False
        if not self.cache.allocate(sequence, match, resume_at, spare):
            return False
        self.waiting.remove(sequence)
        reused = hit if remote else resume_at
        if sequence.admitted_length:
            sequence.cached_tokens = min(reused, sequence.cached_tokens)
        else:
            sequence.cached_tokens = reused
            self.counters.device_hit_tokens += 0 if remote else hit
        sequence.computed = resume_at
        sequence.admitted_length = known
        if sequence.top_prompt_logprobs is not None:
            sequence.prompt_logprobs = PromptLogprobs()
        if remote or sequence.source is not None:
            sequence.status = SequenceStatus.RECEIVING
            self.receiving.add(sequence)
            if sequence.source is None:
                output.reserved.append(sequence)
            else:
                self._fetching[sequence] = sequence.source
                reloads = sequence.source is HOST_TIER
                (output.reloading if reloads else output.fetching).append(sequence)
        else:
            self._activate(sequence)
            if sequence.status is SequenceStatus.PREFILLED:
                output.prefilled.append(sequence)
        return True

    def _count_admitted(self, newcomer: Sequence) -> tuple[int, int]:
        """Count the requests that hold pages, and the answers that come before a newcomer.

        It must leave a page for each of those answers, or it would be preempted at once.
        """
        admitted = [s for s in (*self.running, *self.receiving) if s.extra <= newcomer.extra]
        answers = sum(s.sampling is not None and not s.paused for s in admitted)
        return sum(not s.extra for s in admitted), answers

    def _activate(self, sequence: Sequence) -> None:
        if sequence.sampling is None and sequence.computed == sequence.target_length:
            sequence.status = SequenceStatus.PREFILLED
        else:
            sequence.status = SequenceStatus.RUNNING
            bisect.insort(self.running, sequence, key=_by_priority)

    def _deactivate(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._free_index(sequence)

    def _use_received_pages(self, sequence: Sequence) -> None:
        self._stop_receiving(sequence)
        self.cache.mark_computed(sequence, sequence.computed)
        self._activate(sequence)

    def _stop_receiving(self, sequence: Sequence) -> None:
        self.receiving.remove(sequence)
        self._fetching.pop(sequence, None)

    def _free_index(self, sequence: Sequence) -> None:
        if sequence.req_index is not None:
            self._free_indices.append(sequence.req_index)
            sequence.req_index = None

    def _remove(self, sequence: Sequence) -> None:
        if sequence.status is SequenceStatus.WAITING:
            self.waiting.remove(sequence)
        elif sequence.status is SequenceStatus.RECEIVING:
            self._stop_receiving(sequence)
        elif sequence.status is SequenceStatus.RUNNING:
            self._deactivate(sequence)
        self.cache.release(sequence)
        sequence.status = SequenceStatus.FINISHED

    def _promote(self, choice: Sequence) -> None:
        """Let an extra choice count as its request, so that every request keeps advancing."""
        choice.extra = False
        self.waiting.sort(key=_by_priority)
        self.running.sort(key=_by_priority)

    def _pause_extra_choices(self) -> None:
        """Take request indices from extra choices until every request has one.

        A paused choice keeps its pages, and goes on when an index is free again.
        """
        if not (self.running and self.running[-1].extra):
            return
        needed = sum(s.req_index is None and not s.extra for s in self.running)
        for choice in reversed(self.running):
            if needed <= len(self._free_indices) or not choice.extra:
                return
            self._free_index(choice)
            self.cache.forget_uploads(choice)

    def _preempt_extra_choices(self) -> None:
        """Free as many extra choices' pages as the oldest waiting request was refused for."""
        if not (self.waiting and self.running and self.running[-1].extra):
            return
        if (oldest := self.waiting[0]).extra or not oldest.kv.pages_needed:
            return
        lacking = self.cache.shortfall(oldest.kv.pages_needed, self._count_admitted(oldest)[1])
        while max(lacking) > 0 and self.running and self.running[-1].extra:
            freed = self.cache.count_unshared(self.running[-1])
            lacking = list(map(sub, lacking, freed))
            self._preempt(self.running[-1])

    def _step_tokens(self, drafts: Mapping[Sequence, PlannedDrafts]) -> int:
        if not self._step_limit.in_use:
            return self._max_tokens
        ends = dict.fromkeys(self.waiting[:1] + self.waiting[-1:])
        local = [s for s in ends if self._work(s).uncached and not self._is_remote(s)]
        return self._step_limit.tokens(self.running + local, drafts, self._max_tokens)

    def _reserve_tokens(self, step_tokens: int) -> dict[Sequence, int]:
        """Set aside what an older, long prompt must leave for answers and for its overtakers."""
        left = step_tokens - 1
        running = [sequence for sequence in self.running if not sequence.paused]
        reserved = dict.fromkeys([s for s in running if s.answering][:left], 1)
        left -= len(reserved)
        for sequence in running:
            if sequence.overtakes and not sequence.answering:
                reserved[sequence] = min(sequence.target_length - sequence.computed, left)
                left -= reserved[sequence]
        return reserved

    def _schedule_sequence(
        self, sequence: Sequence, builder: StepBuilder, drafts: PlannedDrafts | None = None
    ) -> bool:
        """Add what a sequence can compute now to the step. Return False if it lacks pages."""
        count = min(sequence.target_length - sequence.computed, builder.budget)
        if count <= 0:
            return True
        if sequence.req_index is None and (sequence.steps_in_flight or not self._free_indices):
            return True  # A paused choice's last token was sampled at the index that it gave up.
        if sequence.req_index is None and sequence.grammar and not sequence.grammar.done():
            return True
        if builder.table_entries >= MAX_TABLE_ENTRIES and sequence.paused:
            return True
        if drafts is None or sequence.req_index is None:  # Drafts are lost with the index.
            drafts = _NO_DRAFTS
        decoding = sequence.sampling is not None and sequence.computed + 1 >= len(sequence.tokens)
        reach = sequence.computed + count
        if decoding and (drafts.length or self._draft_rows_ahead):
            left = sequence.final_length - sequence.computed
            count = min(1 + drafts.length, left, builder.budget)
            reach = sequence.computed + min(count + self._draft_rows_ahead, left)
        if reach > sequence.kv.capacity:
            if not self.cache.extend(sequence, reach, builder.plan.copies):
                return False
            count = min(count, sequence.kv.capacity - sequence.computed)
            if (index := sequence.req_index) is None:
                builder.assign_index(sequence, index := self._free_indices.pop())
            builder.plan.table_writes += self.cache.take_table_writes(sequence, index)
        builder.budget -= count
        if decoding:
            builder.add_decode(sequence, count, drafts.guess)
        else:
            builder.chunks.append((sequence, count))
        if self._draft_rows_ahead and sequence.req_index is not None:
            builder.plan.capacities[sequence.req_index] = sequence.kv.capacity
        return True

    def _preempt(self, victim: Sequence) -> None:
        """Take a sequence's pages away. It will be admitted again, and recompute what is lost."""
        self._requeue(victim)
        self.counters.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self._remove(sequence)
        sequence.status = SequenceStatus.WAITING
        sequence.computed, sequence.source = 0, None
        sequence.work, sequence.overtakes, sequence.held_prefix = None, False, None
        self.add(sequence)
