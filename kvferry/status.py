"""`kvferry status`."""

import http.client
import urllib.error
import urllib.request
from typing import Annotated

import msgspec
import typer

from kvferry.options import DEFAULT_URL, ApiKey, Url, key_header, server_root
from protocol.errors import KvferryError
from protocol.status import Membership, WorkerStatus

_TIMEOUT_S = 10.0
_COLOURS = {"starting": "yellow", "ready": "green", "draining": "yellow", "failed": "red"}
_HEADINGS = ["worker", "state", "device", "transport", "running", "waiting", "pages held", "KV MB"]


def status(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every field, as JSON.")] = False,
) -> None:
    """Show the workers of a running cluster."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    membership = fetch_membership(url, api_key)
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(membership)).decode())
        return
    table = Table(*_HEADINGS, box=None, pad_edge=False)
    for worker in membership.workers:
        state = Text(worker.state, _COLOURS[worker.state])
        table.add_row(Text(worker.id), state, *map(Text, _figures(worker)))
    Console(width=200).print(table)  # so that a narrow terminal cuts no worker's id short
    for worker in membership.workers:
        if worker.state != "ready":
            print(f"{worker.id}: {worker.detail}")
        for pair in worker.pairs:
            if not pair.healthy:
                print(f"{worker.id}: no verified path to {pair.peer}: {pair.detail}")


def fetch_membership(url: str, api_key: str | None = None) -> Membership:
    request = urllib.request.Request(f"{server_root(url)}/v1/cluster", headers=key_header(api_key))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(request, timeout=_TIMEOUT_S) as reply:
            return msgspec.json.decode(reply.read(), type=Membership)
    except urllib.error.HTTPError as error:
        if error.code == 401:
            raise KvferryError(f"{url} needs its --api-key") from None
        raise KvferryError(f"{url} answered {error.code} to /v1/cluster: is it kvferry?") from None
    except OSError as error:
        raise KvferryError(f"nothing answers at {url}: {getattr(error, 'reason', error)}") from None
    except (msgspec.DecodeError, http.client.HTTPException) as error:
        raise KvferryError(f"{url} is not a kvferry router: {error}") from None


def _figures(worker: WorkerStatus) -> list[str]:
    return [
        worker.device or "-",
        worker.transport or "-",
        str(worker.running),
        str(worker.waiting),
        f"{worker.pages.held}/{worker.pages.total}",
        f"{(worker.kv_bytes_sent + worker.kv_bytes_received) / 1e6:,.1f}",
    ]
