"""Draws latency against throughput: a line for each result, and a point for each of its runs."""

from pathlib import Path

from kvferry.bench.results import Results
from kvferry.report import check_writable
from protocol.errors import ConfigError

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

    figure = Figure(figsize=(13, 4.4), layout="constrained")
    legend = {}
    for axes, (metric, title) in zip(
        figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True
    ):
        for i, results in enumerate(compared):
            runs = [run for run in results.runs if getattr(run, metric)]
            speeds = [run.output_throughput for run in runs]
            medians = [getattr(run, metric).p50 for run in runs]
            tails = [getattr(run, metric).p99 for run in runs]
            [legend[i]] = axes.plot(speeds, medians, "o-", color=f"C{i}")
            axes.plot(speeds, tails, "^--", color=f"C{i}", alpha=0.6)
            for run, point in zip(runs, zip(speeds, medians, strict=True), strict=True):
                note = str(run.load).replace("concurrency ", "")
                note += f" ({run.failed} failed)" if run.failed else ""
                axes.annotate(note, point, (4, 4), textcoords="offset points", fontsize=7)
        axes.set(title=title, xlabel="output tokens/s", ylabel="ms")
        axes.update_datalim([(0, 0)])
        axes.margins(0.1)
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
    labels = [results.label.replace("$", r"\$") for results in compared]
    note = "circles: median; triangles: p99; labels: concurrency or rate"
    figure.legend(legend.values(), labels, loc="outside lower center", ncols=4, title=note)
    figure.savefig(path, dpi=120)
