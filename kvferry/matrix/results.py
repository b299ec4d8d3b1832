"""The matrix's rows, as a table and as a JSON file."""

from msgspec import Struct

from kvferry.bench.results import Run

_FIGURES = ("accuracy", "tokens/s", "TTFT s", "TPOT ms", "accepted")


class Row(Struct, kw_only=True):
    """One configuration's figures, None where not measured. Fields may be added, not changed."""

    model: str
    configuration: str
    failures: list[str] = []
    accuracy: float | None = None
    questions: int = 0
    benchmark: Run | None = None
    # It is measured on GSM8K, since random prompts say little.
    accepted_length: float | None = None


class Matrix(Struct, kw_only=True, tag_field="format", tag="kvferry-matrix"):
    """The saved result. Fields may be added, not changed."""

    version: int = 1
    date: str
    ranks: int | None
    input_len: int
    output_len: int
    min_accuracy: float
    rows: list[Row] = []


def print_table(rows: list[Row]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    figures = (Column(heading, justify="right") for heading in _FIGURES)
    table = Table("model", "configuration", *figures, "result", box=None, pad_edge=False)
    for row in rows:
        verdict = Text("FAIL", "red") if row.failures else Text("pass", "green")
        table.add_row(Text(row.model or "-"), row.configuration, *_figures(row), verdict)
    Console(width=300).print(table)
    for row in rows:
        for failure in row.failures:
            print(f"{row.model} {row.configuration}: {failure}".lstrip())


def _figures(row: Row) -> list[str]:
    run = row.benchmark if row.benchmark and row.benchmark.completed else None
    shown = [
        (row.accuracy, ".3f"),
        (run.total_token_throughput if run else None, ",.0f"),
        (run.ttft_ms.mean / 1e3 if run and run.ttft_ms else None, ".2f"),
        (run.tpot_ms.mean if run and run.tpot_ms else None, ".1f"),
        (row.accepted_length, ".2f"),
    ]
    return ["-" if value is None else format(value, form) for value, form in shown]
