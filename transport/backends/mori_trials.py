"""Tries an RDMA path between two throw-away engines, whose queue pairs go with them.

They use the ranks' own NICs, and host memory. They live in a child of each rank, because MORI holds
Python's lock while it starts or ends an engine. That child starts at the rank's first trial.
"""

import hmac
import logging
import secrets
import socket
import socketserver
import threading
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import encode
from msgspec.structs import replace

from hardware.memory import Pool, allocate_pool
from protocol.config import TransportConfig
from protocol.errors import KvferryError, TransportError
from transport.backends.mori_engine import MoriEngine, MoriOffer, RemoteEngine
from transport.child import Child, ChildDied, serve
from transport.link import decode

logger = logging.getLogger(__name__)

TRIAL_BYTES = 64 << 10  # It fills several packets, so a path with too small an MTU fails.
TOKEN_BYTES = 16
MAX_OFFER_BYTES = 1 << 16
TOKEN_TIMEOUT_S = 5.0
START_TIMEOUT_S = 120.0  # A child imports MORI, and so torch.


class Trials:
    """A rank's part in trials: it runs one at a time as the writer, and one as the target."""

    def __init__(self, config: TransportConfig, host: str) -> None:
        self._settings = config, host
        self._patience_s = START_TIMEOUT_S + 2 * config.timeout_s
        self._turn_s = config.timeout_s
        self._token = secrets.token_bytes(TOKEN_BYTES)
        self._writing, self._calling = threading.Lock(), threading.Lock()
        self._child: Child | None = None
        self._closed = False
        self._server = socketserver.TCPServer((host, 0), self._receive)  # type: ignore[arg-type]
        threading.Thread(target=self._server.serve_forever, name="trials", daemon=True).start()

    def invite(self, offer: MoriOffer) -> MoriOffer:
        """Tell the recipient of our offer where to ask for a trial."""
        return replace(offer, trial_port=self._server.server_address[1], trial_token=self._token)

    def run(self, host: str, offer: MoriOffer) -> None:
        """Raise TransportError unless our NIC can write to that of the offer's maker."""
        if not offer.trial_port:  # An earlier release made this offer.
            return
        if not self._writing.acquire(timeout=self._turn_s):
            raise TransportError(f"the path to {host} waits for its trial")
        try:
            with socket.create_connection((host, offer.trial_port), TOKEN_TIMEOUT_S) as target:
                target.settimeout(self._patience_s)
                target.sendall(offer.trial_token)
                with target.makefile("rb") as answer:
                    details = answer.read(MAX_OFFER_BYTES)
                if not details:
                    raise TransportError("the target has no engine for it, and its log says why")
                self._call("write", details, *self._settings)
        except (OSError, KvferryError) as error:
            raise TransportError(f"a trial of the path to {host} failed: {error}") from error
        finally:
            self._writing.release()

    def close(self) -> None:
        self._closed = True
        threading.Thread(target=self._stop, name="trials", daemon=True).start()

    def _stop(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        with self._calling:
            if self._child:
                self._child.close()

    def _receive(self, writer: socket.socket, *_: Any) -> None:
        """Keep an engine for this writer until it hangs up."""
        writer.settimeout(TOKEN_TIMEOUT_S)
        with suppress(OSError), writer.makefile("rb") as request:
            if not hmac.compare_digest(request.read(TOKEN_BYTES), self._token):
                return
            writer.settimeout(self._patience_s)
            try:
                try:
                    writer.sendall(self._call("open_target", *self._settings))
                    writer.shutdown(socket.SHUT_WR)
                    request.read(1)
                finally:
                    self._call("close_target")
            except KvferryError as error:
                logger.warning("cannot take part in a trial of an RDMA path: %s", error)

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._calling:
            if self._closed:
                raise TransportError("the endpoint is closed")
            self._child = self._child or Child(__name__, self._patience_s)
            try:
                return self._child.call(method, *arguments)
            except ChildDied:
                self._child.close()
                self._child = None
                raise


class TrialEngines:
    """Runs in the child process. Between trials it has no engine, and so uses no CPU."""

    def __init__(self) -> None:
        self._source, self._landing = (allocate_pool(TRIAL_BYTES, None) for _ in range(2))
        self._target: MoriEngine | None = None

    def open_target(self, config: Any, host: str) -> bytes:
        self._target = _start(self._landing, config, host)
        return encode(self._target.offer)

    def close_target(self) -> None:
        if self._target:
            self._target.destroy()
            self._target = None

    def write(self, details: bytes, config: Any, host: str) -> None:
        remote = RemoteEngine(decode(details, MoriOffer))
        engine = _start(self._source, config, host)
        try:
            engine.reach(remote)
            engine.write(remote, self._source, np.array([[0, 0, TRIAL_BYTES]]))
        finally:
            engine.destroy()


def _start(pool: Pool, config: Any, host: str) -> MoriEngine:
    settings = msgspec.convert(config, TransportConfig, from_attributes=True)
    try:
        return MoriEngine(pool, settings, host, TRIAL_BYTES)
    except (OSError, RuntimeError) as error:
        raise TransportError(f"MORI cannot start: {error}") from error


if __name__ == "__main__":
    serve(TrialEngines())
