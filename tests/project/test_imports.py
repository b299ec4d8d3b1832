import subprocess
import sys

from deploy.logs import PACKAGES
from tests.support.serving import ROOT, environment

VENDOR_PACKAGES = ("triton", "mori")


def run_python(script):
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_every_module_imports_with_the_vendor_packages_absent():
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    modules = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in paths
        if path.stem != "__main__"
    ]
    assert len(modules) > 50
    run_python(
        f"import importlib, sys; sys.modules.update(dict.fromkeys({VENDOR_PACKAGES}))\n"
        f"for module in {modules}: importlib.import_module(module)"
    )


def test_the_command_line_starts_without_heavy_imports():
    loaded = run_python("import sys, kvferry.cli; print(*sys.modules)")
    assert not {"torch", "ray", "grpc", "aiohttp", "huggingface_hub", "numpy"} & set(loaded)
