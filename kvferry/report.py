"""How `bench` and `eval` show progress, print figures and save them."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table

from kvferry.bench.results import Run
from protocol.errors import ConfigError

_ERRORS_SHOWN = 5


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[bool], None]]:
    """Gives a function to call for each request that ends, with whether it failed."""
    columns = (
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}"),
    )
    console = Console(stderr=True)
    # Drawing competes with the timing of arrivals, so it is rare.
    with Progress(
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
    print(f"\n{run.load}: {run.completed} completed, {run.failed} failed, {run.duration_s:.1f} s")
    for error, count in list(run.errors.items())[:_ERRORS_SHOWN]:
        print(f"  {count} x {error}")
    if not run.completed:
        return
    print(
        f"tokens      {run.input_tokens:,} in ({run.cached_tokens:,} cached), "
        f"{run.output_tokens:,} out\n"
        f"throughput  {run.request_throughput:,.2f} requests/s, "
        f"{run.output_throughput:,.1f} output tokens/s, "
        f"{run.total_token_throughput:,.1f} total tokens/s"
    )
    if run.request_goodput is not None:
        share = run.request_goodput * run.duration_s / (run.completed + run.failed)
        print(f"goodput     {run.request_goodput:,.2f} requests/s ({share:.0%} of those sent)")
    if not run.usage_reported:
        print("The server reports no usage: input is uncounted, and each event counts as a token.")
    headings = ("mean", "p50", "p90", "p95", "p99", "max")
    table = Table("ms", *(Column(h, justify="right") for h in headings), box=None, pad_edge=False)
    latencies = {"TTFT": run.ttft_ms, "TPOT": run.tpot_ms, "ITL": run.itl_ms, "E2EL": run.e2el_ms}
    for name, latency in latencies.items():
        if latency:
            table.add_row(name, *(f"{getattr(latency, heading):,.2f}" for heading in headings))
    Console(width=120).print(table)


def check_writable(path: Path | None) -> None:
    """Before a long run, not after it."""
    if path and (path.is_dir() or not path.absolute().parent.is_dir()):
        raise ConfigError(f"cannot write {path}: it must name a file in a folder that exists")


def save_json(path: Path, document: msgspec.Struct) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
