"""Replaces a rank's failed RDMA connections one by one, without touching its others.

A failed connection never recovers, and both of its engines keep its queue pairs for as long as
they live. So a new one is made only once a trial has shown that the path works.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from protocol.errors import TransportError
from transport.backends.mori_engine import MoriOffer, RemoteEngine

logger = logging.getLogger(__name__)

LONGEST_PAUSE_S = 3600.0


@dataclass
class _Replacement:
    """The newest connection to a target's engine, after its first has failed."""

    alias: str = ""
    count: int = 0
    next_at: float = 0.0  # No other replaces it before then.


class Paths:
    """Knows which connection to each target is the current one, and which have failed."""

    def __init__(self, trial: Callable[[str, MoriOffer], None]) -> None:
        self._trial = trial
        self._lock = threading.Lock()
        self._failures: dict[str, str] = {}  # Each failed connection's key maps to the cause.
        self._replacements: dict[str, _Replacement] = {}  # These are by the target's own key.

    def open(self, offer: MoriOffer) -> RemoteEngine:
        """Return the target under a key whose connection has not failed, or raise why not."""
        target = RemoteEngine(offer).engine
        with self._lock:
            newest = self._replacements.setdefault(target.key, _Replacement())
            key, count = newest.alias or target.key, newest.count
        if cause := self._failures.get(key):
            if (pause_s := newest.next_at - time.monotonic()) > 0:
                raise TransportError(f"{cause}; the path is tried again in {pause_s:.0f} s")
            self._trial(target.host, offer)
            with self._lock:
                if newest.count == count:  # Otherwise another pairing was quicker.
                    newest.count += 1
                    newest.alias = f"{target.key}/{newest.count}"
                    # A path may pass its trials and still fail, and each time leaves queue pairs.
                    pause_s = min(2**count - 1, LONGEST_PAUSE_S)
                    newest.next_at = time.monotonic() + pause_s
                    logger.info("the RDMA path to %s works again", target.host)
        return RemoteEngine(offer, newest.alias)

    @contextmanager
    def watching(self, remote: RemoteEngine) -> Iterator[None]:
        """Give this connection up if the work inside fails."""
        try:
            yield
        except TransportError as error:
            self._failures.setdefault(remote.engine.key, str(error))
            raise
