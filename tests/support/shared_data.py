"""Published data that the tests read, and that is no part of this project."""

import pytest

from tests.support.serving import ROOT

DATA = ROOT.parent / "shared/data"


def published(name):
    if not (DATA / name).exists():
        pytest.skip(f"needs {name} in {DATA}")
    return DATA / name
