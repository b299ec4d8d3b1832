"""`kvferry bench`. Flags are named as in `vllm bench serve`, where it has them."""

import json
import math
import random
import re
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer import Option

from kvferry.bench.results import (
    GOODPUT_METRICS,
    Dataset,
    Endpoint,
    Load,
    Results,
    Workload,
    load_results,
)
from kvferry.options import DEFAULT_URL, ApiKey, Model, ResultFile, Timeout, Url
from protocol.errors import ConfigError, KvferryError

Number = TypeVar("Number", int, float)
_DEFAULT = Workload()
_INPUT_LEN = ("--input-len", "--random-input-len", "--prefix-repetition-suffix-len")
_OUTPUT_LEN = (
    "--output-len",
    "--random-output-len",
    "--prefix-repetition-output-len",
    "--custom-output-len",
)

app = typer.Typer()


@app.callback(invoke_without_command=True)
def bench(
    context: typer.Context,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: Model = None,
    endpoint: Annotated[Endpoint, Option(help="The route to load.")] = _DEFAULT.endpoint,
    dataset_name: Annotated[
        Dataset | None, Option(help="The prompts: random, or custom with --dataset-path.")
    ] = None,
    dataset_path: Annotated[Path | None, Option(help="A JSONL file of prompts.")] = None,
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
    max_concurrency: Annotated[
        str, Option(help="The most requests in flight. A list such as 1,4,16 is a sweep.")
    ] = "inf",
    request_rate: Annotated[
        str, Option(help="Poisson arrivals a second. A list such as 1,2,4 is a sweep.")
    ] = "inf",
    goodput: Annotated[
        list[str] | None, Option(help="Latency limits in ms, such as ttft:500,tpot:50,e2el:9000.")
    ] = None,
    ignore_eos: Annotated[
        bool | None, Option(help="Ask for answers of full length. On, except with a file.")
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
    if (dataset_name == "custom") != bool(dataset_path):
        raise ConfigError("--dataset-name custom and --dataset-path go together")
    workload = Workload(
        dataset_name=dataset_name,
        dataset_path=str(dataset_path) if dataset_path else None,
        endpoint=endpoint,
        num_prompts=num_prompts,
        input_len=input_len,
        output_len=output_len,
        range_ratio=random_range_ratio,
        prefix_len=prefix_repetition_prefix_len,
        num_prefixes=prefix_repetition_num_prefixes,
        num_turns=num_turns,
        ignore_eos=not dataset_path if ignore_eos is None else ignore_eos,
        temperature=temperature,
        extra_body=_json_object(extra_body),
        seed=random.getrandbits(31) if seed is None else seed,
        goodput_ms=_latency_limits(goodput or []),
    )
    loads = [
        Load(max_concurrency=concurrency, request_rate=rate)
        for concurrency in _sweep("--max-concurrency", max_concurrency, int)
        for rate in _sweep("--request-rate", request_rate, float)
    ]

    import uvloop

    from kvferry.bench.load import Bench
    from kvferry.bench.plot import check_plottable, draw
    from kvferry.client import connect
    from kvferry.report import check_writable, print_run, save_json

    async def measure() -> Results:
        async with connect(url, api_key, model, timeout) as client:
            runner = await Bench.prepare(client, workload)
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
            print(f"{client.model} at {client.root}; prompts: {prompts}; seed {workload.seed}")
            await runner.warm_up(num_warmups)
            for load in loads:
                results.runs.append(await runner.run(load))
                print_run(results.runs[-1])
                if result_filename:  # after each run, so that Ctrl-C keeps the finished ones
                    save_json(result_filename, results)
            return results

    check_writable(result_filename)
    if plot:
        check_plottable(plot)
    results = uvloop.run(measure())
    if plot:
        draw([results], plot)
    if failed := sum(run.failed for run in results.runs):
        raise KvferryError(f"{failed} of the requests failed")


@app.command("plot")
def compare(
    results: Annotated[list[Path], typer.Argument(help="Files saved with --result-filename.")],
    output: Annotated[Path, Option("--output", "-o", help="A PNG, SVG or PDF.")] = Path(
        "bench.png"
    ),
) -> None:
    """Compare saved results in one plot."""
    from kvferry.bench.plot import draw

    draw([load_results(path) for path in results], output)
    print(f"wrote {output}")


def _positive(flag: str, text: str, parse: Callable[[str], Number]) -> Number:
    try:
        if 0 < (value := parse(text)) < math.inf:
            return value
    except ValueError:
        pass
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
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise ConfigError(f"--extra-body must be a JSON object, not {text}")
