import pytest

from transport.rdma import verbs


@pytest.fixture
def list_nics(tmp_path, monkeypatch):
    """Hides this machine's RDMA NICs. Gives a function that lists others, by their port's state."""
    folder = tmp_path / "infiniband"
    monkeypatch.setattr(verbs, "SYSFS", folder)

    def add(**states):
        for name, state in states.items():
            (folder / name / "ports/1").mkdir(parents=True)
            (folder / name / "ports/1/state").write_text(state)

    return add
