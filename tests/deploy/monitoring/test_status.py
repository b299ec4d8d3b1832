"""The table of `kvferry status`, with no cluster."""

from kvferry.cli.status import status
from kvferry.remote import AdminClient
from protocol.status import Membership, WorkerStatus


def test_a_worker_has_a_hit_rate_from_its_first_prompt_on(monkeypatch, capsys):
    counts = {"idle": (0, 0), "cold": (0, 500), "warm": (958, 1000)}
    workers = [
        WorkerStatus(id=name, role="decode", state="ready", cached_tokens=hit, prompt_tokens=asked)
        for name, (hit, asked) in counts.items()
    ]
    monkeypatch.setattr(AdminClient, "membership", lambda _: Membership(workers=workers))
    status()
    heading, *rows = map(str.split, capsys.readouterr().out.splitlines())
    assert heading[-2:] == ["hit", "rate"]
    assert {row[0]: row[-1] for row in rows} == {"idle": "-", "cold": "0.0%", "warm": "95.8%"}
