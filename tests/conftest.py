import functools
import os

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI, a test that skips for a missing tool has failed."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"only GPU tests may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a variant in tests/support/tiny_models.py, made once."""
    from tests.support.tiny_models import save_tiny_model

    @functools.cache
    def folder(variant="llama"):
        return save_tiny_model(tmp_path_factory.mktemp(variant), variant)

    return folder


@pytest.fixture(scope="session")
def smollm2():
    from huggingface_hub import snapshot_download

    return snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors", "*.jinja"])
