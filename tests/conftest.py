import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_collection_modifyitems(items):
    """The long files go first, so that no process is left to run one alone at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("chaos", "cluster", "softroce"))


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
def tiny_v4(tmp_path_factory):
    from tests.engine.deepseek_v4.tiny import VARIANTS, save_tiny_v4

    @functools.cache
    def folder(variant="flash"):
        return save_tiny_v4(tmp_path_factory.mktemp(variant), VARIANTS[variant])

    return folder


@pytest.fixture(scope="session")
def with_head(tmp_path_factory):
    from tests.engine.spec_decode.head import ModelWithHead

    return ModelWithHead(tmp_path_factory.mktemp("drafting"))


@pytest.fixture(scope="session")
def with_dspark(tmp_path_factory):
    from tests.engine.spec_decode.dspark import ModelWithDSpark

    return ModelWithDSpark(tmp_path_factory.mktemp("dspark"))


@pytest.fixture(scope="session")
def smollm2():
    from huggingface_hub import snapshot_download

    return snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors", "*.jinja"])


def child_process(**environment):
    """Triton decides at import whether to interpret, so each mode needs a process of its own."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, set_environment, (environment,)) as child:
        yield lambda function, *arguments: child.submit(function, *arguments).result()


def set_environment(environment):
    os.environ.update(environment)


@pytest.fixture(scope="module")
def interpreted():
    yield from child_process(TRITON_INTERPRET="1")


@pytest.fixture(scope="module")
def compiling(tmp_path_factory):
    # Triton 3.6 gives a process's second AMD target the first one's FP8 conversions. Such binaries
    # must stay out of the cache that a real worker reads.
    cache = tmp_path_factory.getbasetemp() / "triton"
    yield from child_process(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(cache))
