import functools

import pytest

from tests.deepseek_v4.tiny import VARIANTS, save_tiny_v4
from tests.kernels.conftest import compiling, interpreted  # noqa: F401


@pytest.fixture(scope="session")
def tiny_v4(tmp_path_factory):
    @functools.cache
    def folder(variant="flash"):
        return save_tiny_v4(tmp_path_factory.mktemp(variant), VARIANTS[variant])

    return folder
