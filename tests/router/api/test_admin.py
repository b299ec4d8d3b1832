"""The routes that change a cluster, and a router that is told to stop."""

import http.client

import pytest

from hardware.network import is_loopback
from kvferry.remote import AdminClient
from protocol.admin import ADMIN_HEADER, USER_HEADER
from protocol.errors import ConfigError, KvferryError
from router.admin_auth import admin_headers, admin_token
from tests.router.routing.test_failures import PATH, busy_decode
from tests.router.simulated import SECRET, finish, wait_until

KEY = {"Authorization": "Bearer key"}


@pytest.fixture(autouse=True)
def token_file(monkeypatch, tmp_path):
    monkeypatch.setattr("router.admin_auth.USER_TOKEN_FILE", path := tmp_path / "cache/token")
    return path


async def echo(action, command):
    if b"refuse" in command:
        raise ConfigError("no such worker")
    if b"away" in command:
        raise KvferryError("the controller does not answer")
    return b'{"%b": %b}' % (action.encode(), command)


def test_commands_and_their_errors_are_relayed(simulate):
    _, router = simulate(relay=echo)
    for action in "scale", "drain", "bundle":
        assert router.request(f"/admin/{action}", {"a": 1}, admin_headers()).json == {
            action: {"a": 1}
        }
    for word, status, message in ("refuse", 400, "no such"), ("away", 503, "not answer"):
        response = router.request("/admin/drain", {"worker": word}, admin_headers())
        assert response.status == status and message in response.json["error"]["message"]
    assert router.request("/admin/other", {}, admin_headers()).status == 404


def test_without_a_shared_secret_only_its_own_users_command_is_taken(simulate, token_file):
    _, router = simulate(relay=echo, api_key="key")
    # A bare proxy or a browser on this machine sends just this, over loopback.
    assert router.request("/admin/scale", {}, KEY).status == 403
    own = admin_headers()
    assert own == admin_headers() and token_file.stat().st_mode & 0o077 == 0
    for headers, status in (
        (own | KEY, 200),
        (own, 401),
        (KEY, 403),
        (KEY | {USER_HEADER: "é"}, 403),
    ):
        assert router.request("/admin/scale", {}, headers).status == status, headers


def test_a_home_that_cannot_be_written_leaves_the_secret(token_file, monkeypatch):
    token_file.parent.touch()
    monkeypatch.setenv("KVFERRY_SECRET", SECRET)
    assert admin_headers() == {USER_HEADER: "", ADMIN_HEADER: admin_token(SECRET)}


@pytest.mark.parametrize("loopback", [True, False])
def test_the_users_token_stays_on_this_machine(simulate, monkeypatch, loopback):
    _, router = simulate(relay=echo)
    remote = AdminClient(f"localhost:{router.port}")
    if loopback:
        assert remote.send("scale", b"{}") == b'{"scale": {}}'
        return
    assert not is_loopback("192.0.2.1")
    monkeypatch.setattr("kvferry.remote.is_loopback", lambda host: False)
    with pytest.raises(KvferryError, match="only over loopback"):
        remote.send("scale", b"{}")


def test_with_a_shared_secret_nothing_else_will_do(simulate):
    _, router = simulate(relay=echo, api_key="key", control_address="127.0.0.1:7000")
    remote = {"Host": "llm.example"}
    for token, status in (admin_token(SECRET), 200), (admin_token("other"), 403), ("é", 403):
        assert router.request("/admin/scale", {}, remote | {ADMIN_HEADER: token}).status == status
    assert router.request("/admin/scale", {}, admin_headers() | KEY).status == 403


@pytest.mark.parametrize("in_time", [True, False])
def test_a_stopping_router_finishes_its_streams_within_the_grace(simulate, in_time):
    cluster, router = simulate(drain_grace_s=600 if in_time else 0.1)
    cluster.hold_after = 1
    response = router.start(PATH, {"prompt": "a", "stream": True}).getresponse()
    cluster.routers.pop().stop_gracefully()
    if in_time:
        wait_until(lambda: router.request("/accepting").status == 503)
        assert router.request("/ready").status == 503
        assert router.request("/health").status == 200
        assert "shutting down" in router.request(PATH, {"prompt": "a"}).text
        cluster.hold_after = None
    body = response.read()
    assert (b"[DONE]" in body, b"shutting down" in body) == (in_time, not in_time)
    wait_until(lambda: router.stopped)
    router.close()
    cluster.hold_after = None


def test_an_open_connection_gets_one_last_answer(simulate):
    cluster, router = simulate(drain_grace_s=600)
    kept = http.client.HTTPConnection("127.0.0.1", router.port)
    kept.request("GET", "/accepting")
    assert kept.getresponse().read() == b'{"status":"accepting"}'
    cluster.hold_after = 8
    running = router.start(PATH, {"prompt": "a"})
    busy_decode(cluster)
    cluster.routers.pop().stop_gracefully()
    wait_until(lambda: router.request("/accepting").status == 503)
    kept.request("POST", PATH, '{"prompt": "a", "max_tokens": 2}')
    last = finish(kept)
    assert (last.status, last.headers["Connection"]) == (200, "close")
    cluster.hold_after = None
    assert finish(running).status == 200
    wait_until(lambda: router.stopped)
    router.close()
