"""A benchmark's figures, and the JSON file that holds them. Fields may be added, not changed."""

from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import Struct

from protocol.errors import ConfigError

if TYPE_CHECKING:
    from kvferry.client import TimedRequest

VERSION = 1
Dataset = Literal["random", "prefix_repetition", "multi_turn", "custom", "trace", "sharegpt"]
ApiPath = Literal["/v1/completions", "/v1/chat/completions"]


class Workload(Struct, frozen=True, kw_only=True):
    """What a benchmark sends, as its flags describe it."""

    dataset_name: Dataset = "random"
    dataset_path: str | None = None
    endpoint: ApiPath = "/v1/completions"
    num_prompts: int | None = None  # None means 100, or all of a file.
    input_len: int = 1024
    output_len: int = 128
    range_ratio: float = 0.0
    prefix_len: int = 256
    num_prefixes: int = 10
    num_turns: int = 4
    ignore_eos: bool = True
    temperature: float = 0.0
    extra_body: dict[str, Any] = msgspec.field(default_factory=dict)
    seed: int = 0
    goodput_ms: dict[str, float] = msgspec.field(default_factory=dict)
    # The rest is for replays of a trace or of ShareGPT.
    length_scale: float = 1.0
    output_scale: float | None = None  # None follows length_scale.
    time_scale: float = 1.0
    max_pause_s: float | None = 300.0  # It applies before time_scale. None sets no limit.
    start_range: tuple[float, float] = (0.0, 0.0)
    max_turns: int | None = None
    duration_s: float | None = None
    max_model_len: int | None = None  # None asks the server.
    hash_block_size: int = 512
    sharegpt_output_len: int | None = None


class Load(Struct, frozen=True, kw_only=True):
    """How hard one run presses the server. None means unlimited."""

    max_concurrency: int | None = None
    request_rate: float | None = None

    def __str__(self) -> str:
        return self.describe(self_timed=False)

    def describe(self, self_timed: bool) -> str:
        limits = [
            "by timestamps" if self_timed else "",
            f"concurrency {self.max_concurrency}" if self.max_concurrency else "",
            f"{self.request_rate:g} a second" if self.request_rate else "",
        ]
        return ", ".join(filter(None, limits)) or "all at once"


class Latency(Struct, frozen=True):
    """The mean and percentiles of one kind of latency, in milliseconds."""

    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


class TurnGroup(Struct, frozen=True, kw_only=True):
    """The completed requests that were turn `first` to `last` of their conversations."""

    first: int
    last: int
    completed: int
    input_tokens: int
    hit_rate: float | None
    best_hit_rate: float | None
    ttft_ms: Latency

    def __str__(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"


class Run(Struct, frozen=True, kw_only=True):
    """The figures of one load. Failed requests add to the duration, but to no tokens or latency."""

    load: Load
    duration_s: float
    completed: int
    failed: int
    errors: dict[str, int]
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    usage_reported: bool  # Without usage, input is uncounted and each event counts as one token.
    request_throughput: float
    output_throughput: float
    total_token_throughput: float
    request_goodput: float | None
    ttft_ms: Latency | None
    tpot_ms: Latency | None
    itl_ms: Latency | None
    e2el_ms: Latency | None
    hit_rate: float | None = None  # This is None if the server does not report cached tokens.
    user_throughput: float | None = None  # This is one stream's output tokens/s at the median TPOT.
    # For each position of a draft, this is the share of steps with drafts that accepted it.
    acceptance_by_position: list[float] | None = None
    # The rest is for replays.
    best_hit_rate: float | None = None
    by_turn: list[TurnGroup] = msgspec.field(default_factory=list)
    conversations: int | None = None
    turns_left_out: int = 0  # These turns do not fit in the context that the server states.
    turns_too_long: int = 0  # The server refused these turns, or ones before them, as too long.
    send_lag_ms: Latency | None = None
    self_timed: bool = False  # The trace's timestamps set the arrivals.

    @property
    def title(self) -> str:
        return self.load.describe(self.self_timed)


class Results(Struct, kw_only=True, tag_field="format", tag="kvferry-bench"):
    """The saved file: one workload, and a run for each load."""

    version: int = VERSION
    label: str
    date: str
    url: str
    model: str
    token_id_prompts: bool
    workload: Workload
    runs: list[Run]


def summarise(exchanges: list["TimedRequest"], load: Load, goodput_ms: dict[str, float]) -> Run:
    duration = max(e.ended for e in exchanges) - min(e.sent for e in exchanges if e.sent)
    done = [e for e in exchanges if not e.error]
    timings = [_timings(e) for e in done]
    good = sum(all(t.get(name, 0) <= ms for name, ms in goodput_ms.items()) for t in timings)
    inputs, outputs = sum(e.input_tokens for e in done), sum(e.output_tokens for e in done)
    tpot = latency([t["tpot"] for t in timings if "tpot" in t])
    return Run(
        load=load,
        duration_s=duration,
        completed=len(done),
        failed=len(exchanges) - len(done),
        errors=dict(Counter(e.error for e in exchanges if e.error).most_common()),
        input_tokens=inputs,
        output_tokens=outputs,
        cached_tokens=sum(e.cached_tokens for e in done),
        usage_reported=all(e.has_usage for e in done),
        request_throughput=len(done) / duration,
        output_throughput=outputs / duration,
        total_token_throughput=(inputs + outputs) / duration,
        request_goodput=good / duration if goodput_ms else None,
        ttft_ms=latency([t["ttft"] for t in timings]),
        tpot_ms=tpot,
        itl_ms=latency([1e3 * (b - a) for e in done for a, b in pairwise(e.arrivals)]),
        e2el_ms=latency([t["e2el"] for t in timings]),
        hit_rate=hit_rate(done),
        user_throughput=tokens_per_user(tpot),
    )


def hit_rate(exchanges: list["TimedRequest"]) -> float | None:
    inputs = sum(e.input_tokens for e in exchanges)
    reported = inputs and any(e.has_cached_tokens for e in exchanges)
    return sum(e.cached_tokens for e in exchanges) / inputs if reported else None


def tokens_per_user(tpot_ms: Latency | None) -> float | None:
    return 1e3 / tpot_ms.p50 if tpot_ms and tpot_ms.p50 else None


def _timings(exchange: "TimedRequest") -> dict[str, float]:
    first, last = (1e3 * (exchange.arrivals[i] - exchange.sent) for i in (0, -1))
    later_tokens = exchange.output_tokens - 1
    tpot = {"tpot": (last - first) / later_tokens} if later_tokens > 0 else {}
    return {"ttft": first, "e2el": last} | tpot


def latency(samples: list[float]) -> Latency | None:
    import numpy

    if not samples:
        return None
    percentiles = numpy.percentile(samples, [50, 90, 95, 99, 100]).tolist()
    return Latency(sum(samples) / len(samples), *percentiles)


def load_results(path: Path) -> Results:
    try:
        document = msgspec.json.decode(path.read_bytes(), type=dict)
        version = document.get("version")
        if isinstance(version, int) and version > VERSION:
            raise ConfigError(f"{path} has version {version}, and this kvferry reads {VERSION}")
        return msgspec.convert(document, Results)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path} is not a result of kvferry bench: {error}") from None
