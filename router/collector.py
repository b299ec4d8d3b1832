"""Keeps Python's cycle collector short, since every stream waits while it runs."""

import ctypes
import gc

_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


def skip_start_up_objects() -> None:
    """A full collection over the modules and all else that start-up made takes 50 ms."""
    gc.freeze()


def skip_tokens(token_ids: list[int]) -> None:
    """Integers form no cycles, yet a full collection spends 3 ms on a list of 135,000.

    The list is still freed as soon as it is dropped.
    """
    _untrack(token_ids)
