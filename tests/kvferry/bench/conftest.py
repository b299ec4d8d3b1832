import pytest

from tests.kvferry.bench.scripted import scripted_server


@pytest.fixture
def scripted():
    with scripted_server() as server:
        yield server
