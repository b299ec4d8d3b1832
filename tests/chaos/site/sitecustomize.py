"""On a cluster's PYTHONPATH, this damages a write of pages whenever the run leaves a file for it.

The damage is the worst kind: whole, plausible rows, taken from the wrong place in the pool.
"""

import contextlib
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

ORDER = Path(os.environ["CHAOS_FOLDER"], "corrupt")


def make_unreliable(link):
    from protocol.layout import SCRATCH_BYTES

    write = link.Link.write

    def unreliable_write(self, spans, *rest):
        if len(spans) and spans[0, link.TARGET] < self._target_bytes - SCRATCH_BYTES:
            with contextlib.suppress(FileNotFoundError):
                ORDER.unlink()
                spans = spans.copy()
                spans[0, link.SOURCE] += 64
        return write(self, spans, *rest)

    link.Link.write = unreliable_write


class OnImport:
    """Importing the transport here would slow down every one of Ray's processes."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "transport.link":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), make_unreliable(module))
        return spec


sys.meta_path.insert(0, OnImport)
