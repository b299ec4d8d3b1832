"""kvferry serves when installed outside the checkout, with neither Triton nor transformers."""

import json
import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

from deploy.logs import PACKAGES
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import ROOT, serve, wait_for

WITH_A_CLUSTER = """
import json, multiprocessing, sys, time
from urllib.request import urlopen
import kvferry, psutil

settings = {"prefill": 0, "served_model_name": "mine", "drain_grace_s": "1h"}
with kvferry.Cluster(config="cluster.yaml", **settings) as cluster:
    body = {"model": cluster.model, "prompt": json.loads(sys.argv[1]), "max_tokens": 8}
    body |= {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    with urlopen(f"{cluster.url}/v1/completions", json.dumps(body).encode()) as reply:
        print(json.load(reply)["choices"][0]["token_ids"])
    with urlopen(f"{cluster.url}/v1/cluster") as reply:
        assert [worker["role"] for worker in json.load(reply)["workers"]] == ["decode"]
    processes = psutil.Process().children(recursive=True)
    multiprocessing.get_context("fork").Process(target=time.sleep, args=[600], daemon=True).start()
assert not [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
assert not {"torch", "ray"} & set(sys.modules)
"""


def run(*command, **options):
    result = subprocess.run(command, **options, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def from_a_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # by way of the sdist
    [wheel] = (source / "dist").glob("*.whl")
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    modules = {path for name in PACKAGES for path in (ROOT / name).rglob("*.py")}
    modules.remove(ROOT / "deploy/grafana/build.py")
    assert shipped == {str(path.relative_to(ROOT)) for path in modules}
    return str(wheel)


def from_git(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    run("git", *identity, "commit", "--no-gpg-sign", "--message", "A copy", cwd=source)
    return f"git+{source.as_uri()}"


def install(package, tmp_path):
    """Gives the new environment's programs, and how to run them in a user's folder."""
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
    hide = "import sys; sys.modules.update(triton=None, transformers=None)"
    (packages / "hidden.pth").write_text(hide)
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    run(venv / "bin/python", "-m", "pip", "install", *options, package(source), cwd=tmp_path)
    shutil.rmtree(source)

    home.mkdir()
    (home / "router.py").write_text("raise SystemExit('shadowed by a file of the user')")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    found = run(venv / "bin/python", "-I", "-c", "import engine; print(engine.__file__)")
    assert Path(found).is_relative_to(venv)
    return venv / "bin", {"env": env, "cwd": home}


def test_the_command_serves_from_git(tiny_model, tmp_path):
    programs, user = install(from_git, tmp_path)
    with serve(tiny_model(), "--device", "cpu", command=[programs / "kvferry"], **user) as server:
        prompt = random_prompt(40)
        assert_greedy(tiny_model(), prompt, server.complete(prompt))
        wait_for(lambda: server.total("grants", "decode") == 1, "the counters")


def test_the_python_api_serves_from_a_wheel(tiny_model, tmp_path):
    programs, user = install(from_a_wheel, tmp_path)
    (user["cwd"] / "cluster.yaml").write_text(f"model: {tiny_model()}\ndevice: cpu\nprefill: 5")
    prompt = random_prompt(40)
    output = run(programs / "python", "-I", "-c", WITH_A_CLUSTER, json.dumps(prompt), **user)
    assert_greedy(tiny_model(), prompt, json.loads(output))
