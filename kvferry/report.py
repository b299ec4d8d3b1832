"""How `bench` and `eval` show progress, print figures and save them."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table

from kvferry.bench.results import Run, TurnGroup
from kvferry.text_file import write_text
from protocol.errors import ConfigError

_ERRORS_SHOWN = 5


@contextlib.contextmanager
def progress_bar(title: str, total: int | None) -> Iterator[Callable[[bool], None]]:
    """Yield a function to call as each request ends, with whether it failed."""
    columns = MofNCompleteColumn(), TextColumn("{task.fields[note]}")
    console = Console(stderr=True)
    # The bar is redrawn rarely, because drawing competes with the timing of arrivals.
    with Progress(
        *Progress.get_default_columns(),
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    ) as progress:
        task, failures = progress.add_task(title, total=total, note=""), 0

        def advance(failed: bool) -> None:
            nonlocal failures
            failures += failed
            progress.update(task, advance=1, note=f"[red]{failures} failed" if failures else "")

        yield advance


def print_run(run: Run) -> None:
    print(f"\n{run.title}: {run.completed} completed, {run.failed} failed, {run.duration_s:.1f} s")
    for error, count in list(run.errors.items())[:_ERRORS_SHOWN]:
        print(f"  {count} x {error}")
    if run.turns_too_long:
        print(f"  {run.turns_too_long} turns were left out: the server refused them as too long")
    if not run.completed:
        return
    print(
        f"tokens      {run.input_tokens:,} in ({run.cached_tokens:,} cached), "
        f"{run.output_tokens:,} out\n"
        f"throughput  {run.request_throughput:,.2f} requests/s, "
        f"{run.output_throughput:,.1f} output tokens/s, "
        f"{run.total_token_throughput:,.1f} total tokens/s"
    )
    if run.by_turn:
        _print_replay(run)
    if shares := run.acceptance_by_position:
        accepted = ", ".join(f"{share:.0%}" for share in shares)
        print(f"drafts      {1 + sum(shares):.2f} tokens a step; accepted by position: {accepted}")
    if run.request_goodput is not None:
        share = run.request_goodput * run.duration_s / (run.completed + run.failed)
        print(f"goodput     {run.request_goodput:,.2f} requests/s ({share:.0%} of those sent)")
    if not run.usage_reported:
        print("The server reports no usage: input is uncounted, and each event counts as a token.")
    headings = ("mean", "p50", "p90", "p95", "p99", "max")
    table = _table("ms", *headings)
    latencies = {"TTFT": run.ttft_ms, "TPOT": run.tpot_ms, "ITL": run.itl_ms, "E2EL": run.e2el_ms}
    latencies["Send lag"] = run.send_lag_ms
    for name, latency in latencies.items():
        if latency:
            table.add_row(name, *(f"{getattr(latency, heading):,.2f}" for heading in headings))
    Console(width=120).print(table)
    if run.by_turn:
        _print_turns(run.by_turn)


def print_sweep(runs: list[Run]) -> None:
    """Print what the server gains in throughput as the load grows, and what each user loses."""
    speeds = ("output tokens/s", "total tokens/s", "tokens/s per user")
    table = _table("load", *speeds, "hit rate", "best possible", "TTFT p50, ms")
    for run in runs:
        table.add_row(
            run.title,
            *map(_number, (run.output_throughput, run.total_token_throughput, run.user_throughput)),
            *map(_percent, (run.hit_rate, run.best_hit_rate)),
            _number(run.ttft_ms.p50 if run.ttft_ms else None),
        )
    print()
    Console(width=120).print(table)


def _print_replay(run: Run) -> None:
    hits = "not reported by the server" if run.hit_rate is None else _percent(run.hit_rate)
    if not run.self_timed:
        print(f"started     {run.conversations:,} conversations")
    print(
        f"per user    {_number(run.user_throughput)} output tokens/s\n"
        f"hit rate    {hits} (best possible {_percent(run.best_hit_rate)})"
    )


def _print_turns(groups: list[TurnGroup]) -> None:
    ttft = ("TTFT p50, ms", "p90", "p99")
    table = _table("turn", "requests", "mean input", "hit rate", "best possible", *ttft)
    for group in groups:
        table.add_row(
            str(group),
            f"{group.completed:,}",
            f"{group.input_tokens // group.completed:,}",
            *map(_percent, (group.hit_rate, group.best_hit_rate)),
            *map(_number, (group.ttft_ms.p50, group.ttft_ms.p90, group.ttft_ms.p99)),
        )
    Console(width=120).print(table)


def _table(label: str, *headings: str) -> Table:
    return Table(label, *(Column(h, justify="right") for h in headings), box=None, pad_edge=False)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def check_writable(path: Path | None) -> None:
    """Refuse a bad output path before a long run, instead of after it."""
    if path and (path.is_dir() or not path.absolute().parent.is_dir()):
        raise ConfigError(f"cannot write {path}: it must name a file in a folder that exists")


def save_json(path: Path, document: msgspec.Struct) -> None:
    write_text(path, msgspec.json.format(msgspec.json.encode(document)).decode())
