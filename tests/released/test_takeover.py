"""Today's controller and router take over the workers and the state that a release left in Ray."""

import inspect
import os
import pkgutil
import re
import socket
import subprocess
import sys

import pytest
import typer

from tests.released import internals
from tests.released.compare import lost
from tests.released.interface import read
from tests.released.takeover import NODE, SECRET, take_over, unpack
from tests.support.serving import environment


@pytest.fixture(scope="module")
def cluster(release, tmp_path_factory):
    with take_over(read(release, "ray"), tmp_path_factory.mktemp("takeover")) as cluster:
        cluster.heard = cluster.observe()
        yield cluster


def test_the_class_of_running_actors_can_be_imported_by_its_old_name(release):
    """Ray unpickles it to make a handle. If it cannot, every call with an argument fails.

    If the class moves, its old module must stay and import it.
    """
    recording = read(release, "ray")
    methods = inspect.getmembers(pkgutil.resolve_name(recording["actor class"]), inspect.isfunction)
    assert next(iter(recording["actors"].values())).keys() <= dict(methods).keys()


@pytest.mark.parametrize(
    "part", ["routes", "replies", "router metrics", "orders", "control plane", "keys in Ray"]
)
def test_users_and_older_processes_see_what_they_did(release, cluster, part):
    assert lost(read(release, "takeover")[part], cluster.heard[part]) == []


def test_the_state_in_ray_survives_the_new_controllers_writes(release, cluster):
    old, new = read(release, "ray")["store"], cluster.store()
    assert lost(*({key: unpack(store[key]) for key in store} for store in (old, new))) == []


@pytest.fixture
def run_in_pod(cluster, tmp_path):
    """Runs a pod's command, and gives the calls of `ray` and `kvferry`, which only print them."""
    scripts = {name: f'echo "called {name} $*"' for name in ("ray", "kvferry")}
    for name, script in (scripts | {"python": f'exec "{sys.executable}" "$@"'}).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    env = environment(PATH=path, HOME=str(tmp_path), POD_IP=NODE, KVFERRY_SECRET=SECRET)

    def run(command):
        services = {"6379": f"127.0.0.1:{head.getsockname()[1]}", "7000": cluster.control_address}
        local = [re.sub(r"kvferry[\w.-]*:(\d+)", lambda m: services[m[1]], w) for w in command]
        done = subprocess.run(local, env=env, cwd=tmp_path, capture_output=True, timeout=60)
        assert done.returncode == 0, done.stderr.decode()
        return [call.split() for call in re.findall("^called (.*)", done.stdout.decode(), re.M)]

    with socket.create_server(("127.0.0.1", 0)) as head:
        yield run


def test_the_commands_of_the_old_charts_pods_run(release, run_in_pod):
    commands = read(release, "pod-commands")
    subcommands = typer.main.get_command(internals.app).commands
    for place, command in commands.items():
        if place.startswith("prefill"):  # Its pods run what those of the decode pool do.
            continue
        calls = run_in_pod(command)
        expected = ["ray"] * ("start" in command) + ["kvferry"] * any(
            word.split()[0] == "kvferry" for word in command
        )
        assert [call[0] for call in calls] == expected, place
        for program, subcommand, *arguments in calls:
            if program == "ray":
                assert subcommand == "start" and f"--node-ip-address={NODE}" in arguments, place
            else:
                parsed = subcommands[subcommand].make_context(subcommand, arguments)
                assert subcommand != "drain" or NODE in parsed.params.values(), place
