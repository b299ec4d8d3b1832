"""What a trace holds, whichever format it came in, and how it is scaled and cut."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, takewhile

import numpy as np
import xxhash

from kvferry.bench.traces.blocks import Blocks


@dataclass(frozen=True, slots=True)
class Turn:
    """One request of a conversation."""

    index: int  # This is its place in the recorded conversation, from 0.
    prompt_len: int
    output_len: int
    blocks: Blocks
    # The pause begins once the answer before, and every subagent that is awaited, has ended.
    pause_s: float = 0.0
    subagents: tuple["Subagent", ...] = ()  # This turn's answer launches them.

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the id of each block of the prompt, and the position at which it ends."""
        return self.blocks.spans(self.prompt_len)


@dataclass(frozen=True, slots=True)
class Subagent:
    """A conversation that another one launches. It is replayed in its parent's scope."""

    conversation: "Conversation"
    delay_s: float  # It starts this long after the end of the answer that launches it.
    awaited: bool  # If so, the parent's next turn waits for it.


@dataclass(frozen=True, slots=True)
class Conversation:
    """Turns that are sent one after another. A line of a Mooncake trace has just one."""

    name: str
    turns: tuple[Turn, ...]
    start_s: float = 0.0  # In a timed trace, it arrives at this time.
    global_ids: bool = False  # If so, its block ids mean the same in other conversations.

    def scope(self, seed: int, instance: int) -> int:
        """Return the scope within which equal block ids mean equal tokens.

        Give each replay of a conversation another number.
        """
        owner = "global" if self.global_ids else f"{instance} {self.name}"
        return xxhash.xxh3_64_intdigest(f"{seed} {owner}".encode(errors="replace"))

    def all_turns(self) -> Iterator[Turn]:
        """Yield its own turns and those of its subagents."""
        for turn in self.turns:
            yield turn
            for subagent in turn.subagents:
                yield from subagent.conversation.all_turns()

    def starting_at(self, share: float) -> "Conversation":
        """Return what is left after that share of its turns. The first turn left has no pause."""
        first, *rest = self.turns[min(int(share * len(self.turns)), len(self.turns) - 1) :]
        return replace(self, turns=(replace(first, pause_s=0.0), *rest))

    def first_turns(self, limit: int) -> "Conversation":
        """Keep at most that many of its own turns, and of each subagent's."""

        def cut(turn: Turn) -> Turn:
            subagents = (
                replace(s, conversation=s.conversation.first_turns(limit)) for s in turn.subagents
            )
            return replace(turn, subagents=tuple(subagents))

        return replace(self, turns=tuple(map(cut, self.turns[:limit])))

    def while_turns(self, keep: Callable[[Turn], bool]) -> "Conversation":
        """End it, and each of its subagents, before the first turn that is not kept."""

        def cut(turn: Turn) -> Turn:
            subagents = (
                replace(subagent, conversation=left)
                for subagent in turn.subagents
                if (left := subagent.conversation.while_turns(keep)).turns
            )
            return replace(turn, subagents=tuple(subagents)) if turn.subagents else turn

        return replace(self, turns=tuple(map(cut, takewhile(keep, self.turns))))


@dataclass(frozen=True, slots=True)
class Trace:
    """The conversations of a data set."""

    conversations: tuple[Conversation, ...]
    timed: bool  # If so, they arrive at their `start_s`. Otherwise one starts when another ends.

    def all_turns(self) -> Iterator[Turn]:
        for conversation in self.conversations:
            yield from conversation.all_turns()

    def scaled(
        self,
        *,
        input_scale: float = 1.0,
        output_scale: float = 1.0,
        time_scale: float = 1.0,
        max_pause_s: float = math.inf,
    ) -> "Trace":
        """Scale lengths and times.

        Blocks shrink with prompts, so the shared part stays. Pauses are capped, and then scaled.
        """

        def wait(seconds: float) -> float:
            return min(seconds, max_pause_s) * time_scale

        def scale_turn(turn: Turn) -> Turn:
            return replace(
                turn,
                prompt_len=max(1, int(turn.prompt_len * input_scale)),
                output_len=max(1, round(turn.output_len * output_scale)),
                blocks=replace(turn.blocks, size=turn.blocks.size * input_scale),
                pause_s=wait(turn.pause_s),
                subagents=tuple(
                    Subagent(scale(s.conversation), wait(s.delay_s), s.awaited)
                    for s in turn.subagents
                ),
            )

        def scale(conversation: Conversation) -> Conversation:
            turns = tuple(map(scale_turn, conversation.turns))
            return replace(conversation, turns=turns, start_s=conversation.start_s * time_scale)

        return replace(self, conversations=tuple(map(scale, self.conversations)))

    def within(self, max_model_len: int) -> "Trace":
        """Ends each conversation before its first turn that does not fit in that context."""
        cut = (
            conversation.while_turns(lambda t: t.prompt_len + t.output_len <= max_model_len)
            for conversation in self.conversations
        )
        return replace(self, conversations=tuple(c for c in cut if c.turns))

    def instances(
        self, seed: int, start_range: tuple[float, float] = (0.0, 0.0)
    ) -> Iterator[tuple[Conversation, int]]:
        """Yield shuffled conversations for a closed loop, each with its scope, without end.

        Each starts at a share of its turns that is drawn from `start_range`.
        """
        draws, numbers = random.Random(seed), count()
        while self.conversations:
            for conversation in draws.sample(self.conversations, len(self.conversations)):
                scope = conversation.scope(seed, next(numbers))
                yield conversation.starting_at(draws.uniform(*start_range)), scope
