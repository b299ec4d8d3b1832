"""`kvferry status`."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from kvferry.options import DEFAULT_URL, AdminKey, ApiKey, Url
from kvferry.remote import AdminClient, ControlAddress
from kvferry.text_file import write_text
from protocol.errors import ConfigError, KvferryError
from protocol.status import WorkerStatus

_COLOURS = {"starting": "yellow", "ready": "green", "draining": "yellow", "failed": "red"}
_FIGURES = ["device", "transport", "running", "waiting", "pages held", "KV MB", "hit rate"]


def status(
    file: Annotated[Path | None, typer.Argument(help="Where --bundle goes, or stdout.")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
    control_address: ControlAddress = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every field, as JSON.")] = False,
    bundle: Annotated[
        bool, typer.Option("--bundle", help="Export stacks, logs and past failures, as JSON.")
    ] = False,
) -> None:
    """Show the workers of a running cluster."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    remote = AdminClient(url, admin_key or api_key, control_address)
    if bundle:
        _export(remote, file)
        return
    if file:
        raise ConfigError(f"{file} would be the file of --bundle, which is not given")
    membership = remote.membership()
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(membership)).decode())
        return
    table = Table("worker", "state", *_FIGURES, box=None, pad_edge=False)
    for worker in membership.workers:
        state = Text(worker.state, _COLOURS[worker.state])
        table.add_row(Text(worker.id), state, *map(Text, _figures(worker)))
    Console(width=200).print(table)  # A narrow terminal must not cut a worker's id short.
    for worker in membership.workers:
        if worker.state != "ready" and worker.detail:
            print(f"{worker.id}: {worker.detail}")
        if worker.restarts:
            reason = "" if worker.state == "failed" else f", the last: {worker.last_failure}"
            print(f"{worker.id}: failures in its place: {worker.restarts}{reason}")
        for pair in worker.pairs:
            if not pair.healthy:
                print(f"{worker.id}: no verified path to {pair.peer}: {pair.detail}")
    if unlisted := sum(worker.unlisted_pairs for worker in membership.workers):
        print(f"{unlisted:,} pairs are not listed. Each scheduler lists its broken ones first.")


def _export(remote: AdminClient, file: Path | None) -> None:
    try:
        text = msgspec.json.format(remote.send("bundle", b"{}")).decode()
    except msgspec.DecodeError as error:
        raise KvferryError(f"the answer is not that of a kvferry cluster: {error}") from None
    if file:
        write_text(file, text)
    else:
        print(text)


def _figures(worker: WorkerStatus) -> list[str]:
    return [
        worker.device or "-",
        worker.transport or "-",
        str(worker.running),
        str(worker.waiting),
        f"{worker.pages.held}/{worker.pages.total}",
        f"{(worker.kv_bytes_sent + worker.kv_bytes_received) / 1e6:,.1f}",
        f"{worker.cached_tokens / worker.prompt_tokens:.1%}" if worker.prompt_tokens else "-",
    ]
