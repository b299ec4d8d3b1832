"""Draws a line for each result, and a point for each of its runs. Replays get a second row."""

from pathlib import Path
from typing import TYPE_CHECKING

from kvferry.bench.results import Results, Run, tokens_per_user
from kvferry.report import check_writable
from protocol.errors import ConfigError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PANELS = {
    "ttft_ms": "Time to first token",
    "tpot_ms": "Time per output token",
    "itl_ms": "Gap between tokens",
}
_FORMATS = (".png", ".svg", ".pdf")


def check_plottable(path: Path) -> None:
    check_writable(path)
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"the plot's name must end in one of {', '.join(_FORMATS)}: {path}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ConfigError("plots need matplotlib: pip install matplotlib") from None


def draw(compared: list[Results], path: Path) -> None:
    check_plottable(path)
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    rows = 2 if any(run.by_turn for results in compared for run in results.runs) else 1
    figure = Figure(figsize=(13, 4.4 * rows), layout="constrained")
    grid = figure.subplots(rows, len(_PANELS), squeeze=False)
    for i, results in enumerate(compared):
        for axes, metric in zip(grid[0], _PANELS, strict=True):
            _latency(axes, results.runs, metric, f"C{i}")
        if rows == 2:
            for axes, panel in zip(grid[1], (_per_user, _hit_rate, _by_turn), strict=True):
                panel(axes, results.runs, f"C{i}")
    for axes in grid.flat:
        axes.update_datalim([(0, 0)], updatex=axes.get_xscale() == "linear")
        axes.margins(0.1)
        axes.set(ylim=(0, None))
        if axes.get_xscale() == "linear":
            axes.set(xlim=(0, None))
        axes.grid(alpha=0.3)
    lines = [Line2D([], [], marker="o", color=f"C{i}") for i in range(len(compared))]
    labels = [results.label.replace("$", r"\$") for results in compared]
    note = "circles: median; triangles: p99; labels: concurrency or rate"
    figure.legend(lines, labels, loc="outside lower center", ncols=4, title=note)
    figure.savefig(path, dpi=120)


def _latency(axes: "Axes", runs: list[Run], metric: str, color: str) -> None:
    runs = [run for run in runs if getattr(run, metric)]
    _labelled(axes, [(r, r.output_throughput, getattr(r, metric).p50) for r in runs], color)
    tails = [getattr(run, metric).p99 for run in runs]
    axes.plot([run.output_throughput for run in runs], tails, "^--", color=color, alpha=0.6)
    axes.set(title=_PANELS[metric], xlabel="output tokens/s", ylabel="ms")


def _per_user(axes: "Axes", runs: list[Run], color: str) -> None:
    # It is derived here, since older results have the TPOT and not this figure.
    speeds = [(run, tokens_per_user(run.tpot_ms)) for run in runs]
    _labelled(axes, [(run, speed, run.output_throughput) for run, speed in speeds if speed], color)
    axes.set(title="Throughput", xlabel="output tokens/s for each user", ylabel="output tokens/s")


def _hit_rate(axes: "Axes", runs: list[Run], color: str) -> None:
    hits = [(r, r.output_throughput, 100 * r.hit_rate) for r in runs if r.hit_rate is not None]
    _labelled(axes, hits, color)
    best = [(r.output_throughput, 100 * r.best_hit_rate) for r in runs if r.best_hit_rate]
    axes.plot([x for x, _ in best], [y for _, y in best], "x:", color=color, alpha=0.6)
    axes.set(title="Hit rate (crosses: best possible)", xlabel="output tokens/s", ylabel="%")


def _by_turn(axes: "Axes", runs: list[Run], color: str) -> None:
    for run in runs:
        if points := [(group.first, group.ttft_ms.p50) for group in run.by_turn]:
            axes.plot([x for x, _ in points], [y for _, y in points], "o-", color=color)
            _label(axes, run, points[-1])
    axes.set(title="Time to first token by turn", xlabel="turn", ylabel="ms")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")


def _labelled(axes: "Axes", points: list[tuple[Run, float, float]], color: str) -> None:
    axes.plot([x for _, x, _ in points], [y for _, _, y in points], "o-", color=color)
    for run, x, y in points:
        _label(axes, run, (x, y))


def _label(axes: "Axes", run: Run, point: tuple[float, float]) -> None:
    note = run.title.replace("concurrency ", "")
    note += f" ({run.failed} failed)" if run.failed else ""
    axes.annotate(note, point, (4, 4), textcoords="offset points", fontsize=7)
