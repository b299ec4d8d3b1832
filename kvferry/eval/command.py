"""`kvferry eval`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from kvferry.options import DEFAULT_URL, ApiKey, ModelName, ResultFile, Timeout, Url
from protocol.errors import KvferryError

app = typer.Typer(help="Measure the accuracy of an OpenAI-compatible server.", no_args_is_help=True)


@app.command()
def gsm8k(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: ModelName = None,
    dataset_path: Annotated[
        Path | None, Option(help="A JSONL file of questions. By default, the hub's test set.")
    ] = None,
    shots_path: Annotated[
        Path | None, Option(help="A JSONL file of examples. By default, the first of the data.")
    ] = None,
    num_shots: Annotated[int, Option(min=0, help="Worked examples before each question.")] = 5,
    num_questions: Annotated[int | None, Option(min=1, help="Ask only the first so many.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 256,
    max_concurrency: Annotated[int, Option(min=1, help="The most requests in flight.")] = 64,
    min_accuracy: Annotated[float, Option(min=0, max=1, help="Fail below this accuracy.")] = 0,
    timeout: Timeout = 3600,
    result_filename: ResultFile = None,
) -> None:
    """Few-shot accuracy on grade-school arithmetic, with greedy decoding."""
    import uvloop

    from kvferry.bench.results import Load
    from kvferry.client import connect
    from kvferry.eval.gsm8k import Score, load_problems, score
    from kvferry.report import check_writable, print_run, save_json

    check_writable(result_filename)
    shots, questions = load_problems(dataset_path, shots_path, num_shots)

    async def measure() -> Score:
        async with connect(url, api_key, model, timeout) as client:
            load = Load(max_concurrency=max_concurrency)
            return await score(client, shots, questions[:num_questions], max_tokens, load)

    result = uvloop.run(measure())
    asked = len(result.answers)
    print(f"GSM8K, {num_shots}-shot, {result.model}")
    print(f"accuracy    {result.accuracy:.3f} ({result.correct} of {asked})")
    print(f"invalid     {result.invalid / asked:.3f} ({result.invalid} without a number)")
    print_run(result.run)
    if result_filename:
        save_json(result_filename, result)
    if result.run.failed:
        raise KvferryError(f"{result.run.failed} of the requests failed, and count as wrong")
    if result.accuracy < min_accuracy:
        raise KvferryError(f"accuracy {result.accuracy:.3f} is below {min_accuracy:g}")
