"""`kvferry bench`. Flags are named as in `vllm bench serve`, where it has them."""

import json
import logging
import math
import random
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import typer
from typer import Option

from kvferry.bench.results import ApiPath, Dataset, Load, Results, Workload, load_results
from kvferry.options import DEFAULT_URL, ApiKey, ModelName, ResultFile, Timeout, Url
from protocol.errors import ConfigError, KvferryError

Number = TypeVar("Number", int, float)
GOODPUT_METRICS = ("ttft", "tpot", "e2el")
_DEFAULT = Workload()
_INPUT_LEN = ("--input-len", "--random-input-len", "--prefix-repetition-suffix-len")
_OUTPUT_LEN = (
    "--output-len",
    "--random-output-len",
    "--prefix-repetition-output-len",
    "--custom-output-len",
)
_CHAT: ApiPath = "/v1/chat/completions"
_PLOT = Path("bench.png")
_REPLAYS = ("trace", "sharegpt")
# Each of these flags means something only for the data sets beside it.
_DATASETS_OF_FLAG = {
    "dataset_path": ("custom", *_REPLAYS),
    "length_scale": _REPLAYS,
    "output_scale": _REPLAYS,
    "time_scale": _REPLAYS,
    "max_pause": _REPLAYS,
    "max_turns": _REPLAYS,
    "duration": _REPLAYS,
    "max_model_len": _REPLAYS,
    "start_range": ("trace",),
    "timed_trace_chunk_hash_size": ("trace",),
    "sharegpt_output_len": ("sharegpt",),
}

log = logging.getLogger(__name__)
app = typer.Typer()


@app.callback(invoke_without_command=True)
def bench(
    context: typer.Context,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: ModelName = None,
    endpoint: Annotated[
        ApiPath | None, Option(help="The route to load: /v1/completions, or chat for sharegpt.")
    ] = None,
    dataset_name: Annotated[
        Dataset | None, Option(help="The prompts: random, or custom with --dataset-path.")
    ] = None,
    dataset_path: Annotated[
        Path | None, Option(help="For custom, sharegpt or trace. A trace may be a folder or a tar.")
    ] = None,
    num_prompts: Annotated[
        int | None, Option(min=1, help="Prompts or conversations a run: 100, or the whole file.")
    ] = None,
    input_len: Annotated[
        int, Option(*_INPUT_LEN, min=1, help="New tokens in each prompt or turn.")
    ] = _DEFAULT.input_len,
    output_len: Annotated[
        int, Option(*_OUTPUT_LEN, min=1, help="Tokens in each answer.")
    ] = _DEFAULT.output_len,
    random_range_ratio: Annotated[
        float, Option(min=0, max=0.99, help="Lengths vary by up to this share, either way.")
    ] = _DEFAULT.range_ratio,
    prefix_repetition_prefix_len: Annotated[
        int, Option(min=1, help="Tokens in each shared prefix.")
    ] = _DEFAULT.prefix_len,
    prefix_repetition_num_prefixes: Annotated[
        int, Option(min=1, help="How many prefixes the prompts share.")
    ] = _DEFAULT.num_prefixes,
    num_turns: Annotated[
        int, Option(min=1, help="Requests in each multi_turn conversation.")
    ] = _DEFAULT.num_turns,
    length_scale: Annotated[
        float, Option(min=1e-6, max=1, help="Shortens a replay's prompts and answers.")
    ] = _DEFAULT.length_scale,
    output_scale: Annotated[
        float | None, Option(min=1e-6, max=1, help="For its answers, in place of --length-scale.")
    ] = None,
    time_scale: Annotated[
        float, Option(min=0, max=1000, help="Multiplies a trace's pauses and timestamps.")
    ] = _DEFAULT.time_scale,
    max_pause: Annotated[
        float | None, Option(min=0, help="The longest pause in seconds, before --time-scale.")
    ] = _DEFAULT.max_pause_s,
    start_range: Annotated[
        str, Option(help="How far through a trace's conversations start, such as 0.25,0.75.")
    ] = "0",
    max_turns: Annotated[
        int | None, Option(min=1, help="The most turns to replay of each conversation.")
    ] = None,
    duration: Annotated[
        float | None, Option(min=0.001, max=1e9, help="Seconds until a replay stops sending.")
    ] = None,
    max_model_len: Annotated[
        int | None, Option(min=2, help="A replay's context. By default, the server's.")
    ] = None,
    timed_trace_chunk_hash_size: Annotated[
        int, Option(min=1, max=1 << 24, help="Tokens for each of Mooncake's hash_ids.")
    ] = _DEFAULT.hash_block_size,
    sharegpt_output_len: Annotated[
        int | None, Option(min=1, help="Tokens in each answer, in place of the recorded length.")
    ] = None,
    max_concurrency: Annotated[
        str, Option(help="The most requests, or conversations, at once. 1,4,16 is a sweep.")
    ] = "inf",
    request_rate: Annotated[
        str, Option(help="Poisson arrivals a second. A list such as 1,2,4 is a sweep.")
    ] = "inf",
    goodput: Annotated[
        list[str] | None, Option(help="Latency limits in ms, such as ttft:500,tpot:50,e2el:9000.")
    ] = None,
    ignore_eos: Annotated[
        bool | None, Option(help="Ask for answers of full length. On, except with custom.")
    ] = None,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = _DEFAULT.temperature,
    extra_body: Annotated[str, Option(help="A JSON object to merge into each request.")] = "{}",
    seed: Annotated[
        int | None, Option(help="For prompts and arrivals. New each time, to miss the cache.")
    ] = None,
    num_warmups: Annotated[int, Option(min=0, help="Uncounted requests to send first.")] = 1,
    timeout: Timeout = 3600,
    label: Annotated[str | None, Option(help="This result's name in plots.")] = None,
    result_filename: ResultFile = None,
    plot: Annotated[Path | None, Option(help="Draw the runs in this PNG, SVG or PDF.")] = None,
) -> None:
    """Measure the throughput and latency of an OpenAI-compatible server."""
    if context.invoked_subcommand:
        return
    dataset_name = dataset_name or ("custom" if dataset_path else "random")
    if dataset_name == "custom" and dataset_path:
        from kvferry.bench.datasets import dataset_in

        dataset_name = dataset_in(dataset_path)
    _check_dataset_flags(context, dataset_name)
    if dataset_name == "sharegpt" and endpoint not in (None, _CHAT):
        raise ConfigError(f"--dataset-name sharegpt is a chat, so it needs --endpoint {_CHAT}")
    workload = Workload(
        dataset_name=dataset_name,
        dataset_path=str(dataset_path) if dataset_path else None,
        endpoint=endpoint or (_CHAT if dataset_name == "sharegpt" else _DEFAULT.endpoint),
        num_prompts=num_prompts,
        input_len=input_len,
        output_len=output_len,
        range_ratio=random_range_ratio,
        prefix_len=prefix_repetition_prefix_len,
        num_prefixes=prefix_repetition_num_prefixes,
        num_turns=num_turns,
        ignore_eos=dataset_name != "custom" if ignore_eos is None else ignore_eos,
        temperature=temperature,
        extra_body=_json_object(extra_body),
        seed=random.getrandbits(31) if seed is None else seed,
        goodput_ms=_latency_limits(goodput or []),
        length_scale=length_scale,
        output_scale=output_scale,
        time_scale=time_scale,
        max_pause_s=None if max_pause == math.inf else max_pause,
        start_range=_shares("--start-range", start_range),
        max_turns=max_turns,
        duration_s=duration,
        max_model_len=max_model_len,
        hash_block_size=timed_trace_chunk_hash_size,
        sharegpt_output_len=sharegpt_output_len,
    )
    loads = [
        Load(max_concurrency=concurrency, request_rate=rate)
        for concurrency in _sweep("--max-concurrency", max_concurrency, int)
        for rate in _sweep("--request-rate", request_rate, float)
    ]

    import uvloop

    from kvferry.bench.load import Bench
    from kvferry.bench.plot import check_plottable, draw
    from kvferry.bench.replay import Replay, read_dataset
    from kvferry.bench.worker_counters import acceptance_by_position, read_workers, speculates
    from kvferry.client import connect
    from kvferry.report import check_writable, print_run, print_sweep, save_json

    async def measure() -> Results:
        async with connect(url, api_key, model, timeout) as client:
            runner: Bench | Replay = await (
                Replay.prepare(client, workload, recorded)
                if recorded
                else Bench.prepare(client, workload)
            )
            results = Results(
                label=label or (result_filename.stem if result_filename else client.model),
                date=datetime.now(timezone.utc).isoformat(timespec="seconds"),
                url=client.root,
                model=client.model,
                token_id_prompts=bool(runner.token_ids),
                workload=workload,
                runs=[],
            )
            form = "token ids" if runner.token_ids else "words, about one token each"
            prompts = dataset_path or f"{dataset_name} {form}"
            prompts = f"{prompts} as {form}" if dataset_name == "trace" else prompts
            print(f"{client.model} at {client.root}; prompts: {prompts}; seed {workload.seed}")
            if isinstance(runner, Replay):
                print(runner.fit)
            await runner.warm_up(num_warmups)
            has_drafts = await speculates(url, api_key)
            for load in loads:
                before = await read_workers(url, api_key) if has_drafts else None
                run = await runner.run(load)
                if before:
                    with suppress(KvferryError):  # A cluster that fails now must not lose the run.
                        shares = acceptance_by_position(before, await read_workers(url, api_key))
                        run = msgspec.structs.replace(run, acceptance_by_position=shares)
                results.runs.append(run)
                print_run(run)
                # It is saved after each run, so Ctrl-C keeps the finished ones.
                if result_filename:
                    save_json(result_filename, results)
            return results

    check_writable(result_filename)
    if plot:
        check_plottable(plot)
    recorded = read_dataset(workload) if dataset_name in _REPLAYS else None
    results = uvloop.run(measure())
    if recorded and len(loads) > 1:
        print_sweep(results.runs)
    if plot:
        draw([results], plot)
    if failed := sum(run.failed for run in results.runs):
        raise KvferryError(f"{failed} of the requests failed")


@app.command("plot")
def compare(
    results: Annotated[list[Path], typer.Argument(help="Files saved with --result-filename.")],
    output: Annotated[Path, Option("--output", "-o", help="A PNG, SVG or PDF.")] = _PLOT,
) -> None:
    """Compare saved results in one plot."""
    from kvferry.bench.plot import draw

    draw([load_results(path) for path in results], output)
    print(f"wrote {output}")


def _check_dataset_flags(context: typer.Context, dataset_name: Dataset) -> None:
    """Refuse a flag that would do nothing, so that nobody thinks that it shaped the figures."""

    def given(name: str) -> bool:
        source = context.get_parameter_source(name)
        return bool(source and source.name == "COMMANDLINE")

    if dataset_name in _DATASETS_OF_FLAG["dataset_path"] and not given("dataset_path"):
        raise ConfigError(f"--dataset-name {dataset_name} needs --dataset-path")
    for name, datasets in _DATASETS_OF_FLAG.items():
        flag, value = f"--{name.replace('_', '-')}", context.params[name]
        if given(name) and dataset_name not in datasets:
            raise ConfigError(f"{flag} needs --dataset-name {' or '.join(datasets)}")
        if isinstance(value, float) and math.isnan(value):  # It passes every check of a range.
            raise ConfigError(f"{flag} takes a number, not nan")
    if dataset_name in _REPLAYS and any(map(given, ("input_len", "output_len", "num_turns"))):
        log.warning(
            "a replay ignores --input-len, --output-len and --num-turns: "
            "see --length-scale, --output-scale and --max-turns"
        )


def _shares(flag: str, text: str) -> tuple[float, float]:
    low, comma, high = text.partition(",")
    with suppress(ValueError):
        shares = float(low), float(high if comma else low)
        if 0 <= shares[0] <= shares[1] <= 1:
            return shares
    raise ConfigError(f"{flag} takes shares from 0 to 1, such as 0.25,0.75, not {text!r}")


def _positive(flag: str, text: str, parse: Callable[[str], Number]) -> Number:
    with suppress(ValueError):
        if 0 < (value := parse(text)) < math.inf:
            return value
    kind = "whole numbers" if parse is int else "numbers"
    raise ConfigError(f"{flag} takes {kind} above 0, not {text!r}")


def _sweep(flag: str, text: str, parse: Callable[[str], Number]) -> list[Number | None]:
    values = [value.strip() for value in text.split(",")]
    return [None if value == "inf" else _positive(flag, value, parse) for value in values]


def _latency_limits(entries: list[str]) -> dict[str, float]:
    limits = {}
    for entry in re.findall(r"[^,\s]+", " ".join(entries)):
        name, _, limit = entry.partition(":")
        if name not in GOODPUT_METRICS:
            raise ConfigError(f"--goodput limits {', '.join(GOODPUT_METRICS)}, not {name!r}")
        limits[name] = _positive("--goodput", limit, float)
    return limits


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ConfigError(f"--extra-body must be a JSON object, not {text}")
