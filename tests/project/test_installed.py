"""kvferry serves when installed outside the checkout, in an environment with no Triton."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from deploy.logs import PACKAGES
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import ROOT, serve, wait_for


def run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def from_a_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # by way of the sdist
    [wheel] = (source / "dist").glob("*.whl")
    return str(wheel)


def from_git(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    run("git", *identity, "commit", "--no-gpg-sign", "--message", "A copy", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize(("package", "prefill"), [(from_a_wheel, 1), (from_git, 0)])
def test_an_installed_kvferry_serves(tiny_model, tmp_path, package, prefill):
    source, venv, home = tmp_path / "source", tmp_path / "venv", tmp_path / "home"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)

    # The dependencies are borrowed from this environment. Its own kvferry is not: that is
    # installed by a .pth file, and Python reads none in a folder that it finds this way.
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    (packages / "no_triton.pth").write_text("import sys; sys.modules['triton'] = None")
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    run(venv / "bin/python", "-m", "pip", "install", *options, package(source), cwd=tmp_path)
    shutil.rmtree(source)

    home.mkdir()
    (home / "router.py").write_text("raise SystemExit('shadowed by a file of the user')")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    found = run(venv / "bin/python", "-I", "-c", "import engine; print(engine.__file__)")
    assert Path(found).is_relative_to(venv)
    flags = ("--device", "cpu", "--prefill", prefill)
    with serve(tiny_model(), *flags, command=[venv / "bin/kvferry"], env=env, cwd=home) as server:
        prompt = random_prompt(40)
        assert_greedy(tiny_model(), prompt, server.complete(prompt))
        wait_for(lambda: server.total("grants", "decode") == prefill, "the counters")
