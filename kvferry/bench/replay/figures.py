"""The figures that a replay adds to those of any run."""

from itertools import groupby

from msgspec.structs import replace

from kvferry.bench.replay.sender import SentTurn
from kvferry.bench.results import Load, Run, TurnGroup, hit_rate, latency, summarise


def summarise_turns(turns: list[SentTurn], load: Load, goodput_ms: dict[str, float]) -> Run:
    run = summarise([turn.exchange for turn in turns], load, goodput_ms)
    done = sorted((turn for turn in turns if not turn.exchange.error), key=lambda t: t.number)
    # Groups double in size (1, 2, 3-4, 5-8), since few conversations reach their later turns.
    groups = [list(group) for _, group in groupby(done, lambda t: (t.number - 1).bit_length())]
    return replace(
        run,
        best_hit_rate=_best_hit_rate(done),
        by_turn=[_group(group, reported=run.hit_rate is not None) for group in groups],
        send_lag_ms=latency([1e3 * (turn.exchange.sent - turn.due) for turn in done]),
    )


def _group(turns: list[SentTurn], reported: bool) -> TurnGroup:
    exchanges = [turn.exchange for turn in turns]
    ttft = latency([1e3 * (e.arrivals[0] - e.sent) for e in exchanges])
    assert ttft, "a group is never empty"
    return TurnGroup(
        first=turns[0].number,
        last=turns[-1].number,
        completed=len(turns),
        input_tokens=sum(e.input_tokens for e in exchanges),
        # vLLM leaves the count out when it is 0, as it is for every first turn.
        hit_rate=(hit_rate(exchanges) or 0.0) if reported else None,
        best_hit_rate=_best_hit_rate(turns),
        ttft_ms=ttft,
    )


def _best_hit_rate(turns: list[SentTurn]) -> float | None:
    total = sum(turn.prompt_len for turn in turns)
    return sum(turn.best_cached for turn in turns) / total if total else None
