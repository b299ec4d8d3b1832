"""`kvferry serve` replaces a controller that is frozen, but not one that is only held up."""

import time

import pytest

from tests.support.serving import alive, environment, kvferry, serve, wait_for
from tests.support.streams import under_load

pytestmark = pytest.mark.slow

# A sitecustomize.py that blocks the controller's loop for as many seconds as a file says.
BLOCK = """
import asyncio, ctypes, pathlib, sys

order = pathlib.Path(__file__).with_name("block")

def sleep(*arguments, real=asyncio.sleep):
    if sys._getframe(1).f_code.co_name == "_oversee" and order.exists():
        seconds = int(order.read_text())
        order.unlink()
        ctypes.PyDLL(None).sleep(seconds)  # which keeps the interpreter's lock
    return real(*arguments)

asyncio.sleep = sleep
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(BLOCK)
    return folder


@pytest.fixture(scope="module")
def server(tiny_model, site):
    with serve(tiny_model(), "--prefill", 0, "--device", "cpu", env=environment(site)) as server:
        yield server


def process(server, name):
    [found] = [p for p in alive(server.descendants()) if name in p.name()]
    return found


def block(site, seconds):
    (site / "draft").write_text(str(seconds))
    (site / "draft").rename(site / "block")
    wait_for(lambda: not (site / "block").exists(), "the loop to block")


def wait_for_news(server):
    """Which reach the router through the controller alone."""
    turns = server.total("turns")
    wait_for(lambda: server.total("turns") > turns, "fresh news")


@pytest.mark.parametrize("how", ["signal", "loop"])
def test_a_frozen_controller_ends_and_its_successor_takes_its_port(server, site, tiny_model, how):
    frozen, [worker], logged = process(server, "Controller"), server.workers(), len(server.log)
    with under_load(server, tiny_model()):
        if how == "signal":
            frozen.suspend()
        else:
            block(site, 3600)
        wait_for(lambda: not alive([frozen]), "its process to end")
        wait_for_news(server)
    kvferry("scale", "--decode", 1, "--url", server.url, check=True)
    assert [w["id"] for w in server.workers()] == [worker["id"]]
    [replaced] = [line for line in server.log[logged:].splitlines() if "is replaced" in line]
    assert "it was frozen for 30 s" in replaced


def test_long_turns_and_a_stall_of_rays_head_are_not_taken_for_it(server, site):
    controller, head = process(server, "Controller"), process(server, "gcs_server")
    for _ in range(3):  # together they take longer than the limit
        block(site, 15)
    wait_for_news(server)
    head.suspend()
    try:
        time.sleep(45)  # and Ray gives its head up after 60
    finally:
        head.resume()
    server.wait_until_idle()
    assert process(server, "Controller") == controller
