"""The order that a batch keeps between a decode graph's two streams."""

from unittest import mock

import pytest
import torch

from engine.batch import Batch


@pytest.fixture
def streams(monkeypatch):
    """A mock that notes what each of the two streams waits for."""
    both = mock.MagicMock()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: both.main)
    monkeypatch.setattr(torch.cuda, "stream", both.switch_to)
    return both


def batch_with(aux_stream):
    return Batch(*torch.zeros(3, 1), (), 1, (), aux_stream=aux_stream)


def test_the_main_stream_waits_only_when_the_other_has_work(streams):
    """Waiting for a stream that has not joined a capture would break it."""
    batch = batch_with(streams.aux)
    batch.join_aux_stream()
    with batch.on_aux_stream():
        streams.launch()
    batch.join_aux_stream()
    batch.join_aux_stream()
    fork, join = mock.call.aux.wait_stream(streams.main), mock.call.main.wait_stream(streams.aux)
    assert [streams.mock_calls[at] for at in (0, 1, -1)] == [
        fork,
        mock.call.switch_to(streams.aux),
        join,
    ]
    between = [name.rpartition(".")[2] for name, *_ in streams.mock_calls[2:-1]]
    assert between == ["__enter__", "launch", "__exit__"]


def test_what_the_aux_stream_derives_is_hidden_until_the_join(streams):
    batch = batch_with(streams.aux)
    batch.derive("earlier", lambda: "main")
    with batch.on_aux_stream():
        seen = [batch.derive(key, lambda: "aux") for key in ("earlier", "both", "own")]
    assert seen == ["main", "aux", "aux"]
    assert batch.derive("both", lambda: "main") == "main"
    with batch.on_aux_stream():
        assert batch.derive("own", lambda: "again") == "aux"
    batch.join_aux_stream()
    assert batch.derive("own", lambda: "main") == "aux"
