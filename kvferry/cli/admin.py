"""`kvferry scale` and `kvferry drain`."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Annotated

import msgspec
import typer

from kvferry.options import DEFAULT_URL, ApiKey, Url
from kvferry.remote import AdminClient, ControlAddress
from protocol.admin import Accepted, AdminAction, Drain, Scale
from protocol.errors import ConfigError, KvferryError, UnreachableError
from protocol.group import partners
from protocol.status import WorkerStatus

_POLL_S = 0.25
WaitOption = Annotated[bool, typer.Option(help="Return only when it is done.")]
Patience = Annotated[float, typer.Option(min=0, max=1e9, help="The most seconds to wait.")]


def scale(
    prefill: Annotated[int | None, typer.Option(min=0, help="Prefill workers.")] = None,
    decode: Annotated[int | None, typer.Option(min=1, help="Decode workers.")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    control_address: ControlAddress = None,
    wait: WaitOption = True,
    timeout: Patience = 1800,
) -> None:
    """Resize the pools of a running cluster. A pool that is not named keeps its size."""
    if prefill is None and decode is None:
        raise ConfigError("give --prefill, --decode or both")
    remote = AdminClient(url, api_key, control_address)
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
    worker: Annotated[str | None, typer.Argument(metavar="ID", help="As in status.")] = None,
    node: Annotated[
        str | None,
        typer.Option(metavar="IP", help="Drain every worker of this Ray node, and cordon it."),
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Let --node take workers again.")] = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    control_address: ControlAddress = None,
    wait: WaitOption = True,
    timeout: Patience = 1800,
) -> None:
    """Let a worker finish or hand over its requests, and replace it."""
    if (worker is None) == (node is None):
        raise ConfigError("name either a worker or a --node")
    remote = AdminClient(url, api_key, control_address)
    ids = _send(remote, "drain", Drain(worker=worker, node=node, undo=undo)).draining
    if wait:
        _await(remote, lambda workers: [_describe(w) for w in workers if w.id in ids], timeout)
    for worker_id in ids:
        print(f"{worker_id} {'has drained' if wait else 'will drain'}")


def _send(remote: AdminClient, action: AdminAction, command: Scale | Drain) -> Accepted:
    answer = remote.send(action, msgspec.json.encode(command))
    try:
        accepted = msgspec.json.decode(answer, type=Accepted)
    except msgspec.DecodeError as error:
        raise KvferryError(f"the answer is not that of a kvferry cluster: {error}") from None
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
