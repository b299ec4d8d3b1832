"""Limits how many of one grammar's masks a step builds.

A mask usually takes microseconds, but some grammars need milliseconds for each. Every answer in the
step waits for them, so the sequences that share such a grammar take turns. A grammar can also turn
slow with no warning, so a request with very many choices always takes turns.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from engine.core.sequence import Sequence

# A step's masks must be ready before its model ends, so several threads build them.
MASK_THREADS = 8
BUDGET_S = 0.02  # One grammar's masks should take at most this long in a step.
MASKS_PER_CORE = 8  # A core builds this many of the slowest masks that we know in some 70 ms.


@dataclass(slots=True)
class _Turns:
    limit: int = MASK_THREADS  # Fewer masks would only leave threads idle.
    first: int = 0  # The next step begins at this position among the grammar's sequences.


def budgeted_grammar(sequence: Sequence, tokens_in_flight: int = 0) -> str | None:
    """Return the grammar whose budget pays for a sequence's next mask, if any.

    An answer's first mask is free, since it was built when the grammar was compiled.
    """
    if sequence.sampling and len(sequence.tokens) + tokens_in_flight > sequence.prompt_length:
        return sequence.sampling.grammar
    return None


class MaskBudget:
    """Learns what each grammar's masks cost, and names the sequences that must skip a step."""

    def __init__(self, cores: int, drafts: int) -> None:
        masks = MASKS_PER_CORE * min(cores, MASK_THREADS)
        self._choices_per_request = max(MASK_THREADS, masks // (1 + drafts))
        self._turns: dict[str, _Turns] = {}

    def skipped(self, running: Iterable[Sequence]) -> set[Sequence]:
        sharing: dict[str, list[Sequence]] = defaultdict(list)
        for sequence in running:
            if grammar := budgeted_grammar(sequence, sequence.num_output_placeholders):
                sharing[grammar].append(sequence)
        self._turns = {grammar: self._turns.get(grammar) or _Turns() for grammar in sharing}
        skipped: set[Sequence] = set()
        for grammar, sequences in sharing.items():
            turns = self._turns[grammar]
            if len(sequences) > self._choices_per_request:
                skipped.update(self._surplus_choices(sequences))
                sequences = [s for s in sequences if s not in skipped]
            # One without a request index may find none free, and would waste a turn.
            skipped.update([s for s in sequences if s.req_index is None][turns.limit :])
            in_batch = [s for s in sequences if s.req_index is not None]
            if len(in_batch) > turns.limit:
                first = turns.first % len(in_batch)
                skipped.update((in_batch[first:] + in_batch[:first])[turns.limit :])
                turns.first = first + turns.limit
        return skipped

    def observe(self, grammar: str, sequences: int, seconds: float) -> None:
        """The limit at most doubles, since a grammar's early masks can be its cheapest."""
        if turns := self._turns.get(grammar):
            affordable = int(sequences * BUDGET_S / seconds)
            turns.limit = max(MASK_THREADS, min(affordable, 2 * turns.limit))

    def _surplus_choices(self, sequences: list[Sequence]) -> Iterator[Sequence]:
        """Yield the choices beyond each request's limit. Those with the fewest tokens go first."""
        by_request: dict[int, list[Sequence]] = defaultdict(list)
        for sequence in sequences:
            if sequence.siblings:
                by_request[id(sequence.siblings)].append(sequence)
        for choices in by_request.values():
            choices.sort(key=lambda choice: (choice.paused, choice.computed))
            yield from choices[self._choices_per_request :]
