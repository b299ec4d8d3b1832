import pytest

from tests.speculation.head import ModelWithHead


@pytest.fixture(scope="session")
def with_head(tmp_path_factory):
    return ModelWithHead(tmp_path_factory.mktemp("drafting"))
