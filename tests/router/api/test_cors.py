"""What a browser needs before it lets a page call the API, and /version."""

import http.client
from importlib import metadata

import pytest

from tests.router.simulated import MODEL, finish

PAGE = "https://chat.example"
KEY = {"Authorization": "Bearer key"}
ALLOW = "Access-Control-Allow-Origin"


def preflight(router, origin, path="/v1/chat/completions"):
    connection = http.client.HTTPConnection("127.0.0.1", router.port, timeout=120)
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-stainless-os",
    }
    connection.request("OPTIONS", path, headers=headers)
    return finish(connection)


@pytest.mark.parametrize("allowed", ["*", "https://Chat.example/"])
def test_an_allowed_page_reads_replies_streams_and_errors(simulate, allowed):
    _, router = simulate(allowed_origins=(allowed,), api_key="key")
    asked = preflight(router, PAGE)
    assert (asked.status, asked.headers[ALLOW]) == (204, PAGE)
    assert asked.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
    assert "POST" in asked.headers["Access-Control-Allow-Methods"]
    for stream, key, status in (False, KEY, 200), (True, KEY, 200), (False, {}, 401):
        body = {"model": MODEL, "prompt": "a", "stream": stream}
        reply = router.request("/v1/completions", body, {"Origin": PAGE} | key)
        assert (reply.status, reply.headers[ALLOW], reply.headers["Vary"]) == (
            status,
            PAGE,
            "Origin",
        )
        assert "X-Request-Id" in reply.headers["Access-Control-Expose-Headers"]
        assert "Access-Control-Allow-Credentials" not in reply.headers
    admin = preflight(router, PAGE, "/admin/scale")
    assert (admin.status, admin.headers[ALLOW]) == (403, None)


def test_other_pages_are_not_let_in(simulate):
    _, router = simulate(allowed_origins=(PAGE,), allow_credentials=True)
    assert preflight(router, PAGE).headers["Access-Control-Allow-Credentials"] == "true"
    for origin in "http://chat.example", f"{PAGE}:8443", f"{PAGE}.other.example", "null":
        refused = preflight(router, origin)
        assert (refused.status, refused.headers[ALLOW]) == (403, None)
        assert ALLOW not in router.request("/v1/models", None, {"Origin": origin}).headers


def test_by_default_no_page_is_let_in(router):
    assert ALLOW not in preflight(router, PAGE).headers
    assert ALLOW not in router.request("/v1/models", None, {"Origin": PAGE}).headers


def test_the_version_needs_no_key(simulate):
    _, router = simulate(api_key="key")
    assert router.request("/version").json == {"version": metadata.version("kvferry")}
