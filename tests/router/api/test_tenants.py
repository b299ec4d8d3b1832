"""Tenants: their file, their salts, their limits and their shares."""

import logging
import os

import openai
import pytest

from kvferry.cli.progress import StartupProgress
from protocol.cluster import ClusterConfig
from protocol.errors import ConfigError
from protocol.status import ClusterState, Membership, ModelInfo, WorkerStatus
from router.admin_auth import admin_headers
from router.config import RouterConfig
from router.metrics import Metrics
from router.routing.fair_share import FairShare
from router.tenants.directory import TenantDirectory
from router.tenants.file import TenantSettings, parse_tenants
from router.tenants.tenant import Meter
from tests.router.api.dialects import DIALECTS
from tests.router.api.test_admin import echo, token_file  # noqa: F401
from tests.router.routing.test_failures import PATH
from tests.router.simulated import HELLO, finish, wait_until
from tests.router.text.test_token_cache import encoded, prose  # noqa: F401

TWO = "loud: {keys: [sk-loud]}\nquiet: {keys: [sk-quiet]}\n"
LOUD, QUIET = ({"Authorization": f"Bearer sk-{name}"} for name in ("loud", "quiet"))
SHORT = {"prompt": "a"}
SAMPLE = "search:\n  keys:\n    - 0123\n    - sk-b\n  weight: 2\n  tokens_per_minute: 20000\n"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr("router.tenants.directory.POLL_S", 0.01)
    return tmp_path / "tenants.yaml"


@pytest.fixture
def shared(simulate, file):
    def start(text=TWO, **settings):
        file.write_text(text)
        return simulate(tenants_file=str(file), **settings)

    return start


def send_in_order(router, requests):
    """Each is queued or placed before the next is sent."""

    def held():
        return router.metric("num_requests_waiting") + router.metric("num_requests_running")

    connections = []
    for body, headers in requests:
        before = held()
        connections.append(router.start(PATH, body, headers))
        wait_until(lambda before=before: held() > before)
    return connections


@pytest.mark.parametrize(
    "data",
    [
        SAMPLE.encode(),
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        f"# Teams\n---\n{SAMPLE}  requests_per_minute:\n---\n".encode(),
        b'{"search": {"keys": ["0123", "sk-b\\n"], "weight": "2.0", "tokens-per-minute": 2e4}}',
        b"search:\n  <<: {weight: 2, tokens_per_minute: 1}\n  keys: [0123, sk-b]\n"
        b"  tokens_per_minute: 20_000",
    ],
)
def test_the_file_is_read_as_people_save_it(data):
    expected = TenantSettings(keys=("0123", "sk-b"), weight=2, tokens_per_minute=20000)
    assert parse_tenants("t.yaml", data) == {"search": expected}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "lists no tenant"),
        ("a: sk-secret", "line 1: a tenant must hold lines"),
        ("a:\n  key: sk-secret", "line 2: .* did you mean keys"),
        ("a:\n  sk-secret: 1", "line 2: a tenant has no such setting"),
        ("a:\n  keys: sk-secret,sk-other", "line 2: .* list several"),
        ("a:\n  keys: \u201csk-secret\u201d", "line 2: a key has"),
        ("a:\n  keys: [sk-secret, null]", "line 2: a key has"),
        ("a:\n\tkeys: sk-secret", "line 2: it is not YAML"),
        ("a: {keys: sk-secret}\na: {}", "line 2: .* only once"),
        ("a: {keys: sk-secret}\nb: {keys: sk-secret}", "line 2: b has a key that a has too"),
        ("a/b: {keys: sk-secret}", "line 1: a name may hold"),
        ("a: {weight: 0}", "weight: expected .* >= 0.001"),
        ("a: {tokens_per_minute: 1.5}", "tokens_per_minute: expected int"),
        ("a:\n  tokens_per_minute: 20,000", "line 2: tokens_per_minute takes a plain number"),
    ],
)
def test_a_mistake_is_named_by_its_line_and_shows_no_key(text, problem):
    with pytest.raises(ConfigError, match=problem) as raised:
        parse_tenants("t.yaml", text.encode())
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("flag", ["api_key", "admin_key"])
def test_a_flags_key_cannot_be_a_tenants_too(file, flag):
    file.write_text(TWO)
    settings = {"tenants_file": str(file), flag: "sk-loud"}
    config = RouterConfig(folder="", served_model_name="", **settings)
    with pytest.raises(ConfigError, match="loud"):
        TenantDirectory(config, FairShare(0), Metrics())


def test_keys_follow_a_mounted_secret_and_outlast_a_broken_one(shared, file, caplog):
    def publish(text):
        """Kubernetes swaps a link."""
        (version := file.with_name(f"v{len(text)}")).write_text(text)
        file.with_name("link").symlink_to(version)
        os.replace(file.with_name("link"), file)

    def statuses():
        return [router.request("/v1/models", headers=key).status for key in (LOUD, QUIET, {})]

    cluster, router = shared("loud: {keys: [sk-loud]}")
    assert statuses() == [200, 401, 401]
    cluster.hold_after = 1
    [begun] = send_in_order(router, [(SHORT, LOUD)])
    publish("quiet: {keys: [sk-quiet]}")
    wait_until(lambda: statuses() == [401, 200, 401])
    for damage in lambda: publish("loud: {keys: [sk-loud"), file.unlink:
        damage()
        wait_until(lambda: not router.metric("tenants_file_valid"))
        assert statuses() == [401, 200, 401]
        publish("quiet: {keys: [sk-quiet]}" + " " * len(caplog.text))
        wait_until(lambda: router.metric("tenants_file_valid"))
    assert "line 1" in caplog.text and "cannot read" in caplog.text and "sk-" not in caplog.text
    cluster.hold_after = None
    assert finish(begun).status == 200


def test_no_tenant_can_reach_the_cache_of_another(shared):
    def cached(headers, **fields):
        usage = router.request(PATH, {"prompt": "x" * 40} | fields, headers).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    _, router = shared(api_key="sk-old")
    old = {"X-Api-Key": "sk-old"}
    assert [cached(LOUD), cached(LOUD), cached(LOUD, cache_salt="user")] == [0, 32, 0]
    assert [cached(QUIET), cached(QUIET, cache_salt="user")] == [0, 0]
    assert [cached(old), cached(old, cache_salt="loud/"), cached(old)] == [0, 0, 32]
    assert router.metric("tenant_tokens_total", tenant="loud", kind="cached") == 32
    assert router.metric("tenant_requests_total", tenant="default", status="200") == 3


@pytest.mark.parametrize("kind", DIALECTS)
def test_every_dialect_takes_its_tenants_salt(shared, kind):
    cluster, router = shared()
    for key, salt in (LOUD, ""), (QUIET, ""), (QUIET, "loud/"):
        body = {kind.history_field: HELLO, "cache_salt": salt}
        assert router.request(kind.path, body, key).status == 200
    assert [each.cache_salt for each in cluster.generates] == ["loud/", "quiet/", "quiet/loud/"]


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/tokenize", "messages"),
        ("/v1/chat/completions", "messages"),
        ("/v1/messages/count_tokens", "messages"),
        ("/v1/responses/input_tokens", "input"),
    ],
)
def test_no_tenant_is_spared_tokenizing_by_another(shared, encoded, path, field):  # noqa: F811
    def is_encoded_whole(key):
        body = {field: [{"role": "user", "content": text}], "cache_salt": "same"}
        assert router.request(path, body, key).status == 200
        return encoded() >= len(text)

    _, router = shared(max_model_len=1 << 16)
    text = prose(0)
    assert [is_encoded_whole(key) for key in (LOUD, LOUD, QUIET)] == [True, False, True]


@pytest.mark.parametrize(
    ("path", "body"), [(PATH, SHORT), ("/v1/chat/completions", {"messages": HELLO})]
)
def test_no_tenant_is_spared_compiling_a_grammar_by_another(shared, path, body):
    cluster, router = shared()
    for key in LOUD, LOUD, QUIET:
        assert router.request(path, body | {"guided_choice": ["yes", "no"]}, key).status == 200
    first, again, other = (request.sampling.grammar for request in cluster.generates)
    assert first == again != other


def test_the_line_to_try_has_a_place_for_a_tenants_key(capsys):
    config = ClusterConfig(model="m", served_model_name="m", tenants_file="tenants.yaml")
    model = ModelInfo(max_model_len=64, vocab_size=8, eos_token_ids=(), prefix_block=16)
    worker = WorkerStatus(id="decode-0", role="decode", state="ready", model=model)
    progress = StartupProgress(config)
    progress.starting(config, ("127.0.0.1", 8000))
    progress.update(ClusterState(phase="ready", membership=Membership(workers=[worker])))
    assert '-H "Authorization: Bearer $KVFERRY_API_KEY"' in capsys.readouterr().out


def test_the_api_key_alone_adds_no_salt(simulate):
    cluster, router = simulate(api_key="key")
    router.complete(extra_body={"cache_salt": "pepper"})
    assert (cluster.generates[0].cache_salt, cluster.generates[0].priority) == ("pepper", 0)


@pytest.mark.parametrize(
    ("limit", "waits"), [("requests_per_minute: 2", 30), ("tokens_per_minute: 20", 33)]
)
def test_a_rate_limit_says_when_to_come_back(shared, limit, waits):
    _, router = shared(TWO.replace("[sk-loud]", f"[sk-loud], {limit}"))
    assert [router.request(PATH, SHORT, LOUD).status for _ in range(2)] == [200, 200]
    with pytest.raises(openai.RateLimitError, match="tenant loud is at its limit") as raised:
        router.client.with_options(api_key="sk-loud").completions.create(model="model", prompt="a")
    assert 1 < int(raised.value.response.headers["Retry-After"]) <= waits
    refusal = router.request("/v1/messages", {"messages": HELLO}, LOUD)
    assert (refusal.status, refusal.json["error"]["type"]) == (429, "rate_limit_error")
    assert router.request(PATH, SHORT, QUIET).status == 200


def test_a_meter_has_room_again_after_the_time_that_it_names():
    meter = Meter(used=179, drained_at=1000)
    assert [meter.wait_s(60, now) for now in (1000, 1100, 1120, 9000)] == [120, 20, 0, 0]
    assert meter.used == 0


def test_a_concurrency_limit_counts_streams_until_their_clients_leave(shared):
    cluster, router = shared("loud: {keys: [sk-loud], max_concurrent_requests: 1}")
    cluster.hold_after = 1
    [stream] = send_in_order(router, [(SHORT | {"stream": True}, LOUD)])
    refusal = router.request(PATH, SHORT, LOUD)
    assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
    stream.close()
    cluster.wait_until_idle()
    cluster.hold_after = None
    assert router.request(PATH, SHORT, LOUD).status == 200


def test_a_flood_leaves_places_in_the_batch_and_in_the_queue(shared):
    cluster, router = shared(status={"max_num_seqs": 4}, max_queued_requests=8)
    cluster.hold_after = 1
    flood = send_in_order(router, [(SHORT | {"priority": -9}, LOUD)] * 7)
    assert (len(cluster.generates), router.metric("num_requests_waiting")) == (3, 4)
    assert "loud has filled its share" in router.request(PATH, SHORT, LOUD).text
    assert router.request(PATH, SHORT | {"max_tokens": 1}, QUIET).status == 200
    *loud, quiet = cluster.generates
    assert quiet.priority < min(request.priority for request in loud)
    cluster.hold_after = None
    assert [finish(connection).status for connection in flood] == [200] * 7


def test_a_flood_of_prompts_leaves_room_on_the_prefill_worker(shared):
    cluster, router = shared()
    cluster.hold_prefill = True
    prompts = [({"prompt": [first] * 2048}, LOUD) for first in range(10, 14)]
    connections = send_in_order(router, [*prompts, ({"prompt": [9] * 500}, QUIET)])
    wait_until(lambda: [request.prompt[0] for request in cluster.generates] == [10, 11, 9])
    cluster.hold_prefill = False
    assert [finish(connection).status for connection in connections] == [200] * 5


def test_busy_tenants_are_served_by_their_weights(shared):
    weighted = TWO.replace("[sk-quiet]", "[sk-quiet], weight: 3")
    cluster, router = shared(weighted, status={"max_num_seqs": 1})
    cluster.hold_prefill = True
    batch = {"prompt": ["a"] * 30, "max_tokens": 1}
    connections = [router.start(PATH, batch, key) for key in (LOUD, QUIET)]
    wait_until(lambda: router.metric("num_requests_waiting") == 59)
    cluster.hold_prefill = False
    assert [finish(connection).status for connection in connections] == [200] * 2
    assert 6 <= [request.cache_salt for request in cluster.generates[:32]].count("loud/") <= 10


def test_a_lower_priority_leaves_the_queue_first(simulate):
    cluster, router = simulate(status={"max_num_seqs": 1})
    cluster.hold_after = 1
    priorities = [0, 5, "high", -1, 5, -(1 << 70)]
    bodies = [{"prompt": [10 + i], "priority": each} for i, each in enumerate(priorities)]
    connections = send_in_order(router, [(body, {}) for body in bodies])
    cluster.hold_after = None
    assert [finish(connection).status for connection in connections] == [200] * 6
    served = [(request.prompt[0], request.priority) for request in cluster.generates]
    assert served == [(10, 0), (15, -(1 << 31)), (13, -1), (12, 0), (11, 5), (14, 5)]


@pytest.mark.parametrize("priority", [0, 0.0, None])
def test_the_priorities_that_the_first_release_took_mean_the_usual_one(cluster, router, priority):
    for path, body in (PATH, SHORT), ("/tokenize", SHORT), ("/detokenize", {"tokens": [9]}):
        assert router.request(path, body | {"priority": priority}).status == 200
    assert [request.priority for request in cluster.generates] == [0]


def test_the_admin_key_opens_the_admin_routes_and_nothing_else_does(shared, caplog):
    caplog.set_level(logging.INFO, "router")
    _, router = shared(admin_key="sk-root", relay=echo)
    root = {"Authorization": "Bearer sk-root"}
    for headers, status in (root, 200), (LOUD, 401), (admin_headers() | LOUD, 401), ({}, 401):
        assert router.request("/admin/scale", {}, headers).status == status
    assert router.request("/v1/cluster", headers=root).status == 200
    assert router.request(PATH, SHORT, root).status == 401
    assert "sk-" not in caplog.text
