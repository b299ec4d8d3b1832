import pytest

from tests.released.interface import RELEASES


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """Gives the folder of fixtures that a release wrote."""
    return request.param
