"""Graphs on a CPU, as strict as a GPU's, for ranks that cannot each have a card.

A capture records torch's operations, Triton's launches and the collectives, with their very
buffers and arguments, and refuses whatever would read a value on the host. A replay runs no code
of the model. As on ROCm, a capture also fails while earlier collectives are still being watched.
"""

import threading
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hardware.distributed.collectives import ProcessGroup

_thread = threading.local()
_interpreter = threading.Lock()  # it keeps its grid in a global


class HostRead(AssertionError):
    pass


def capturing():
    return getattr(_thread, "graph", None)


def _watched():
    return vars(_thread).setdefault("watched", set())


def _watching(run):
    def call(group, *arguments, **options):
        if not capturing():
            _watched().add(group)
        return run(group, *arguments, **options)

    return call


class Graph:
    def __init__(self):
        self.steps = []

    def capture_begin(self, *_, **__):
        self._capture = ExitStack()
        self._capture.enter_context(capture(self))
        self.capture_end = self._capture.close

    def replay(self):
        for step in self.steps:
            step()


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        def run():
            return operation(*arguments, **(options or {}))

        if not capturing():
            return run()
        masks = [x for x in tree_leaves(arguments[1:]) if getattr(x, "dtype", None) == torch.bool]
        by_integers = operation is torch.ops.aten.index.Tensor and not masks
        shaped_by_values = torch.Tag.dynamic_output_shape in operation.tags and not by_integers
        if shaped_by_values or torch.Tag.data_dependent_output in operation.tags:
            raise HostRead(operation)
        results = run()

        def again():
            for old, new in zip(tree_leaves(results), tree_leaves(run()), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        capturing().steps.append(again)
        return results


class _HostReads(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if capturing() and function.__name__ in ("tolist", "numpy", "cpu", "__array__"):
            raise HostRead(function)
        return function(*arguments, **(options or {}))


@contextmanager
def capture(graph, *_, **__):
    assert not _watched(), "torch's watchdog would poll an event during this capture"
    with _Operations(), _HostReads():
        _thread.graph = graph
        try:
            yield
        finally:
            _thread.graph = None


def _recorded(function, lock):
    def call(*arguments, **options):
        def run():
            with lock:
                return function(*arguments, **options)

        graph, _thread.graph = capturing(), None
        result = run()
        if graph:
            graph.steps.append(run)
        _thread.graph = graph
        return result

    return call


@contextmanager
def recorded_graphs():
    from triton.runtime.interpreter import InterpretedFunction

    stand_ins = dict.fromkeys(("graph_pool_handle", "Stream", "current_stream"), mock.Mock())
    stand_ins |= {"stream": nullcontext, "CUDAGraph": Graph, "graph": capture}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **stand_ins))
        stack.enter_context(mock.patch("engine.runner.model_runner.MOST_TOKENS", 4))  # for speed
        # No pool keeps freed memory here, so the pieces must own theirs.
        stack.enter_context(mock.patch("engine.runner.piecewise_graphs.weak_ref", lambda x: x))
        for owner, name, lock in (
            (InterpretedFunction, "run", _interpreter),
            (ProcessGroup, "_run", nullcontext()),
        ):
            stack.enter_context(
                mock.patch.object(owner, name, _recorded(getattr(owner, name), lock))
            )
        watchdog = {
            "_run": _watching(ProcessGroup._run),
            "wait_for_pending": lambda own: _watched().discard(own),
        }
        stack.enter_context(mock.patch.multiple(ProcessGroup, **watchdog))
        yield
