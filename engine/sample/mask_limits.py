"""Limits how many masks one request needs in a step, since a grammar can turn slow at any token."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from engine.core.sequence import Sequence

# A request's masks are built one at a time. A mask can jump from microseconds to some 8 ms, where
# it must try every token of a large vocabulary and find new states of the lexer.
MASKS_PER_REQUEST = 8


def surplus_choices(
    sequences: Iterable[Sequence], last_steps: Mapping[Sequence, int]
) -> set[Sequence]:
    """Return the choices beyond each request's limit. Those that have waited longest go first."""
    surplus: set[Sequence] = set()
    for choices in _by_request(sequences):
        if len(choices) > MASKS_PER_REQUEST:
            # An answer's first mask is free, since it was built when the grammar was compiled.
            begun = [
                s for s in choices if s.num_output_placeholders or len(s.tokens) > s.prompt_length
            ]
            begun.sort(key=lambda choice: (choice.paused, last_steps.get(choice, 0)))
            surplus.update(begun[MASKS_PER_REQUEST:])
    return surplus


def most_drafts(in_step: Iterable[Sequence]) -> Iterator[tuple[Sequence, int]]:
    """Yield each sequence with a grammar, and how many drafts its request has masks left for."""
    for choices in _by_request(in_step):
        for choice in choices:
            yield choice, max(0, MASKS_PER_REQUEST // len(choices) - 1)


def _by_request(sequences: Iterable[Sequence]) -> Iterable[list[Sequence]]:
    requests: dict[object, list[Sequence]] = defaultdict(list)
    for sequence in sequences:
        if sequence.grammar and sequence.sampling:
            requests[sequence.grammar].append(sequence)
    return requests.values()
