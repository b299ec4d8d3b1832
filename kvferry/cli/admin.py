"""`kvferry scale`, `drain`, `reset-prefix-cache` and `profile`."""

import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from kvferry.options import DEFAULT_URL, AdminKey, ApiKey, Url
from kvferry.remote import AdminClient, ControlAddress
from protocol.admin import (
    Accepted,
    AdminAction,
    CacheWasReset,
    Command,
    Drain,
    Profile,
    ResetPrefixCache,
    Scale,
)
from protocol.errors import ConfigError, KvferryError, UnreachableError
from protocol.group import partners
from protocol.status import WorkerStatus

_POLL_S = 0.25
_WORKER_HELP = "As in status, or as on the dashboards."
WaitOption = Annotated[bool, typer.Option(help="Return only when it is done.")]
Patience = Annotated[float, typer.Option(min=0, max=1e9, help="The most seconds to wait.")]


def scale(
    prefill: Annotated[int | None, typer.Option(min=0, help="Prefill workers.")] = None,
    decode: Annotated[int | None, typer.Option(min=1, help="Decode workers.")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
    control_address: ControlAddress = None,
    wait: WaitOption = True,
    timeout: Patience = 1800,
) -> None:
    """Resize the pools of a running cluster. A pool that is not named keeps its size."""
    if prefill is None and decode is None:
        raise ConfigError("give --prefill, --decode or both")
    remote = AdminClient(url, admin_key or api_key, control_address)
    sizes = _send(remote, "scale", Scale(prefill=prefill, decode=decode)).sizes

    def outstanding(workers: list[WorkerStatus]) -> list[str]:
        for worker in workers:
            if worker.fatal:
                raise KvferryError(f"{worker.id} cannot start, and is tried again: {worker.detail}")
        news = [_describe(worker) for worker in workers if worker.state != "ready"]
        if not news and Counter(worker.role for worker in workers) != +Counter(sizes):
            return ["the pools have other sizes"]
        return news or _unpaired(workers)

    if wait:
        _await(remote, outstanding, timeout)
    print(f"{sizes['prefill']} prefill and {sizes['decode']} decode", "ready" if wait else "wanted")


def drain(
    worker: Annotated[str | None, typer.Argument(metavar="ID", help=_WORKER_HELP)] = None,
    node: Annotated[
        str | None,
        typer.Option(metavar="IP", help="Drain every worker of this Ray node, and cordon it."),
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Let --node take workers again.")] = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
    control_address: ControlAddress = None,
    wait: WaitOption = True,
    timeout: Patience = 1800,
) -> None:
    """Let a worker finish or hand over its requests, and replace it."""
    if (worker is None) == (node is None):
        raise ConfigError("name either a worker or a --node")
    remote = AdminClient(url, admin_key or api_key, control_address)
    ids = _send(remote, "drain", Drain(worker=worker, node=node, undo=undo)).draining
    if wait:
        _await(remote, lambda workers: [_describe(w) for w in workers if w.id in ids], timeout)
    for worker_id in ids:
        print(f"{worker_id} {'has drained' if wait else 'will drain'}")


def reset_prefix_cache(
    worker: Annotated[str | None, typer.Argument(metavar="ID", help="By default, all.")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
) -> None:
    """Empty the workers' prefix caches, with their tiers in host memory. Requests go on."""
    remote, command = AdminClient(url, admin_key or api_key), ResetPrefixCache(worker=worker)
    answer = remote.ask_workers("reset_prefix_cache", msgspec.json.encode(command))
    for worker_id in _decode(answer, CacheWasReset).workers:
        print(f"{worker_id} has emptied its cache")


def profile(
    worker: Annotated[str, typer.Argument(metavar="ID", help=_WORKER_HELP)],
    steps: Annotated[int, typer.Option(help="Stop after this many steps.")] = 20,
    seconds: Annotated[float, typer.Option(help="Or stop after this long.")] = 10.0,
    output: Annotated[Path, typer.Option(help="The file to write.")] = Path("trace.json.gz"),
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
) -> None:
    """Take a torch profile of a worker. Its streams pause while it writes the result."""
    command = msgspec.json.encode(Profile(worker=worker, steps=steps, seconds=seconds))
    trace = AdminClient(url, admin_key or api_key).ask_workers("profile", command)
    try:
        output.write_bytes(trace)
    except OSError as error:
        raise ConfigError(f"cannot write {output}: {error.strerror}") from None
    print(f"wrote {output}, which Perfetto or chrome://tracing opens")


def _decode(answer: bytes, kind: type[Command]) -> Command:
    try:
        return msgspec.json.decode(answer, type=kind)
    except msgspec.DecodeError as error:
        raise KvferryError(f"the answer is not that of a kvferry cluster: {error}") from None


def _send(remote: AdminClient, action: AdminAction, command: Scale | Drain) -> Accepted:
    accepted = _decode(remote.send(action, msgspec.json.encode(command)), Accepted)
    for note in accepted.notes:
        print(note, flush=True)
    return accepted


def _await(
    remote: AdminClient, outstanding: Callable[[list[WorkerStatus]], list[str]], timeout: float
) -> None:
    deadline, told = time.monotonic() + timeout, set[str]()
    time.sleep(4 * _POLL_S)  # A router's list of workers may be a second old.
    while True:
        try:
            news = outstanding(remote.membership().workers)
        except UnreachableError as error:  # The next controller carries the command on.
            news = [str(error)]
        if not news:
            return
        if time.monotonic() > deadline:
            raise KvferryError(f"not done after {timeout:g} s, and going on: {'; '.join(news)}")
        for line in news:
            if line.partition(" (")[0] not in told:
                told.add(line.partition(" (")[0])
                print(line, flush=True)
        time.sleep(_POLL_S)


def _describe(worker: WorkerStatus) -> str:
    state = "serving until its successor is ready" if worker.state == "ready" else worker.state
    return f"{worker.id}: {worker.detail or state}"


def _unpaired(workers: list[WorkerStatus]) -> list[str]:
    """Describe the schedulers with no healthy pair. One broken pair does not hold a command up."""
    pairs = [(d.id, p.peer) for w in workers for d in w.schedulers for p in d.pairs if p.healthy]
    paired = {name for pair in pairs for name in pair}
    return [
        f"{each.id}: verifying its first transfer"
        for worker in workers
        for each in worker.schedulers
        if each.id not in paired and partners(each, workers, same_rail=False)
    ]
