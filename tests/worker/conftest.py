import time
from types import SimpleNamespace

import pytest


@pytest.fixture
def clock(monkeypatch):
    """Add to `.ahead`, and that many seconds have passed for every worker's loop."""
    clock = SimpleNamespace(ahead=0.0, monotonic=lambda: time.monotonic() + clock.ahead)
    monkeypatch.setattr("worker.worker.Worker.clock", staticmethod(clock.monotonic))
    return clock
