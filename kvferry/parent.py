"""How `kvferry serve` talks to the `kvferry.Cluster` that started it, if one did.

The child inherits a pipe, and writes one JSON object into it: its URL once it is ready, or the
reason why it failed. The parent reads until the pipe closes.
"""

import contextlib
import json
import os
import select
import signal
import threading

PIPE_VARIABLE = "KVFERRY_STARTUP_PIPE"

_pipe: int | None = None


def follow_parent() -> None:
    """Take the pipe, and end this process when its input has a line or its parent is gone."""
    global _pipe

    def wait(parent: int) -> None:
        while os.getppid() == parent and not select.select([0], [], [], 1)[0]:
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    if descriptor := os.environ.pop(PIPE_VARIABLE, None):
        os.set_inheritable(_pipe := int(descriptor), False)
        threading.Thread(target=wait, args=[os.getppid()], daemon=True).start()


def report_startup(**outcome: str) -> None:
    """Send `url` or `failure` to the parent. Only the first call has an effect.

    After a failure the pipe stays open until the process exits, so the parent lets it finish.
    """
    global _pipe
    pipe, _pipe = _pipe, None
    if pipe is not None:
        with contextlib.suppress(OSError), open(pipe, "w", closefd="url" in outcome) as parent:
            json.dump(outcome, parent)
