"""The command and its configurations."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from kvferry.config_file import read_config
from kvferry.matrix.results import Matrix, Row, print_table
from kvferry.options import ApiKey, ModelName, ResultFile, Timeout
from protocol.errors import ConfigError, KvferryError

CONFIGURATIONS = ("base", "mtp", "dp-ep", "dp-ep-mtp")
_ALL = ",".join(CONFIGURATIONS)


def matrix(
    checkpoints: Annotated[
        list[str] | None,
        typer.Argument(help="Model ids or folders, such as deepseek-ai/DeepSeek-V4-Flash-0731."),
    ] = None,
    url: Annotated[str | None, Option(help="Check this running server instead.")] = None,
    api_key: ApiKey = None,
    model: ModelName = None,
    ranks: Annotated[int, Option(min=1, help="GPUs in each worker: its TP, or its DP.")] = 8,
    speculative_tokens: Annotated[int, Option(min=1, help="Drafts a step, where any.")] = 3,
    configurations: Annotated[str, Option(help="Those to run for each checkpoint.")] = _ALL,
    config: Annotated[Path | None, Option(help="A YAML file of the other settings.")] = None,
    min_accuracy: Annotated[float, Option(min=0, max=1, help="Fail below this accuracy.")] = 0.9,
    dataset_path: Annotated[
        Path | None, Option(help="A JSONL file of GSM8K questions. By default, the hub's.")
    ] = None,
    shots_path: Annotated[Path | None, Option(help="A JSONL file of examples.")] = None,
    num_shots: Annotated[int, Option(min=0, help="Worked examples before each question.")] = 5,
    num_questions: Annotated[int | None, Option(min=1, help="Ask only the first so many.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="The longest answer to a question.")] = 512,
    input_len: Annotated[int, Option(min=1, help="Tokens in each benchmark prompt.")] = 8192,
    output_len: Annotated[int, Option(min=1, help="Tokens in each benchmark answer.")] = 1024,
    num_prompts: Annotated[
        int | None, Option(min=1, help="Benchmark requests. By default, 4 times the concurrency.")
    ] = None,
    max_concurrency: Annotated[int, Option(min=1, help="The most requests in flight.")] = 256,
    timeout: Timeout = 3600,
    result_filename: ResultFile = None,
) -> None:
    """Check GSM8K accuracy and speed: of checkpoints in each configuration, or of one server."""
    if bool(checkpoints) == bool(url):
        raise ConfigError("give either checkpoints to start, or the --url of a running server")
    if url and config:
        raise ConfigError("--config is for checkpoints to start, and a --url is checked as it is")
    names = _chosen(configurations)
    if config:
        stored = read_config(config)  # It is read now, or a mistake in it would fail every row.
        api_key = api_key or stored.get("api_key")

    import uvloop

    from kvferry import Cluster
    from kvferry.eval.gsm8k import load_problems
    from kvferry.matrix.trial import MatrixTrial
    from kvferry.report import check_writable, save_json

    check_writable(result_filename)
    shots, questions = load_problems(dataset_path, shots_path, num_shots)
    trial = MatrixTrial(
        shots=shots,
        questions=questions[:num_questions],
        max_tokens=max_tokens,
        min_accuracy=min_accuracy,
        input_len=input_len,
        output_len=output_len,
        num_prompts=num_prompts or 4 * max_concurrency,
        max_concurrency=max_concurrency,
        timeout_s=timeout,
    )
    result = Matrix(
        date=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        ranks=None if url else ranks,
        input_len=input_len,
        output_len=output_len,
        min_accuracy=min_accuracy,
    )

    @contextmanager
    def recorded(row: Row) -> Iterator[Row]:
        """Save a row as it ends, so that a failure stops no other row and Ctrl-C loses only one."""
        try:
            yield row
        except KvferryError as error:
            row.failures.append(str(error))
        result.rows.append(row)
        if result_filename:
            save_json(result_filename, result)

    try:
        if url:
            with recorded(Row(model=model or "", configuration="deployed")) as row:
                uvloop.run(trial.run(row, url, api_key, model))
        for checkpoint in checkpoints or []:
            for name in names:
                typer.echo(f"{checkpoint}: {name}", err=True)
                chosen = settings(name, ranks, speculative_tokens)
                with (
                    recorded(Row(model=checkpoint, configuration=name)) as row,
                    Cluster(checkpoint, config=config, api_key=api_key, **chosen) as cluster,
                ):
                    uvloop.run(trial.run(row, cluster.url, api_key, None))
    finally:
        print_table(result.rows)
    if failed := sum(bool(row.failures) for row in result.rows):
        raise KvferryError(f"{failed} of {len(result.rows)} failed")


def settings(name: str, ranks: int, speculative_tokens: int) -> dict[str, Any]:
    sizes = {"tp": 1, "dp": ranks} if name.startswith("dp-ep") else {"tp": ranks, "dp": 1}
    drafts = speculative_tokens if name.endswith("mtp") else 0
    return {"prefill": sizes, "decode": sizes, "speculative_tokens": drafts}


def _chosen(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in CONFIGURATIONS:
            raise ConfigError(f"--configurations takes {', '.join(CONFIGURATIONS)}, not {name!r}")
    return names
