"""Finding out why it was slow, in front of real workers: log lines, traces, resets and profiles."""

import gzip
import http.server
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from kvferry.cli import admin
from protocol.errors import ConfigError, KvferryError
from protocol.group import combine, find_worker
from protocol.status import WorkerStatus
from router.routing.timeline import Timeline, Visit
from tests.router.routing.test_failures import PATH
from tests.router.simulated import wait_until
from tests.router.test_real_workers import ask, real_cluster
from tests.support.oracle import random_prompt
from tests.worker.test_offload import HISTORY, PAGE, SMALL_POOL

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
KEY = "sk-root"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    """OpenTelemetry's own service definition, which keeps what it is sent."""

    def __init__(self):
        self.received = []

    def Export(self, request, context):
        self.received.append(request)
        return trace_service_pb2.ExportTraceServiceResponse()

    def spans(self, trace=TRACE):
        return {
            span.name: (attributes(group.resource)["service.name"], span)
            for request in self.received
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
            if span.trace_id.hex() == trace
        }


def attributes(item):
    return {each.key: each.value.ListFields()[0][1] for each in item.attributes}


@pytest.fixture(scope="module")
def router(tiny_model):
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    endpoint = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    routing = {"otlp_traces_endpoint": endpoint, "admin_key": KEY}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        with real_cluster(tiny_model(), routing=routing, **SMALL_POOL) as router:
            router.collector, router.url = collector, f"127.0.0.1:{router.port}"
            yield router
    server.stop(None)


def logged(caplog, router, path, body):
    """The line and the fields of one request."""
    caplog.set_level(logging.INFO, "router")
    name = f"r-{len(caplog.records)}"
    router.request(path, body, {"X-Request-Id": name})
    [record] = wait_until(lambda: [r for r in caplog.records if f"{name}: " in r.getMessage()])
    return record.getMessage(), record.fields


def evict(router):
    ask(router, random_prompt(10 * PAGE - 1, len(router.collector.received)), max_tokens=1)


def test_a_log_line_has_the_times_the_workers_and_the_sources(router, caplog):
    body = {"prompt": random_prompt(6 * PAGE + 1, "logged"), "max_tokens": 4, "ignore_eos": True}
    line, fields = logged(caplog, router, PATH, body)
    assert (
        "prefill_worker=prefill-0 decode_worker=decode-0 prompt_tokens=97 cached_tokens=0" in line
    )
    times = [fields[f"{stage}_s"] for stage in ("queue", "prefill", "handoff", "decode")]
    assert min(times) > 0 and sum(times) <= float(line.split(" in ")[1].split()[0]) + 0.001
    assert sum(times[:3]) - 0.001 <= fields["first_token_s"] <= sum(times) + 0.001
    assert "cached_in_pool=96 cached_on_host=0" in logged(caplog, router, PATH, body)[0]
    evict(router)
    assert "cached_in_pool=0 cached_on_host=96" in logged(caplog, router, PATH, body)[0]


def test_a_refusals_line_names_the_field_or_the_path(router, caplog):
    for path, body, ending in (
        (PATH, {"prompt": "a", "top_p": 7}, "field=top_p"),
        (PATH, {"prompt": "a", "x\nstatus=200": 1}, "field=body"),
        (PATH, {"prompt": "a", "x status=200": 1}, "field='x status=200'"),
        (PATH, b"{confidential", "field=body"),
        ("/v1/no%0Awhere?key=confidential", None, "path='GET /v1/no\\nwhere'"),
    ):
        line, _ = logged(caplog, router, path, body)
        assert line.endswith(ending) and "confidential" not in line


def test_the_stages_of_a_moved_answer_cover_its_whole_time():
    visits = [Visit(1, "d0", "p0"), Visit(3, "d0", "p1"), Visit(8, "d1", "p1")]
    timeline = Timeline(visits, Visit(6, "d0", "p1"), prefill_s=2, handoff_s=0.5)
    assert timeline.stages(0, 10) == [
        *(("queue", 0, 3.5, ""), ("prefill", 3.5, 5.5, "p1"), ("handoff", 5.5, 6, "d0")),
        *(("decode", 6, 8, "d0"), ("decode", 8, 10, "d1")),
    ]


def test_one_trace_spans_the_router_and_both_workers_under_the_caller(router):
    body = {"prompt": "confidential" * 3, "cache_salt": "pepper", "max_tokens": 4}
    assert router.request(PATH, body, {"traceparent": f"00-{TRACE}-{PARENT}-01"}).status == 200
    spans = wait_until(lambda: len(found := router.collector.spans()) == 5 and found)
    service, root = spans.pop(f"POST {PATH}")
    assert (service, root.parent_span_id.hex()) == ("kvferry-router", PARENT)
    assert attributes(root)["kvferry.prompt_tokens"] == 36
    stages = [(n, s, attributes(span).get("kvferry.worker")) for n, (s, span) in spans.items()]
    assert sorted(stages) == [
        ("decode", "kvferry-decode", "decode-0"),
        ("handoff", "kvferry-decode", "decode-0"),
        ("prefill", "kvferry-prefill", "prefill-0"),
        ("queue", "kvferry-router", None),
    ]
    reached = root.start_time_unix_nano
    for _, span in map(spans.get, ("queue", "prefill", "handoff", "decode")):
        assert (span.parent_span_id, span.start_time_unix_nano) == (root.span_id, reached)
        reached = span.end_time_unix_nano
    assert reached <= root.end_time_unix_nano
    sent = b"".join(request.SerializeToString() for request in router.collector.received)
    assert b"confidential" not in sent and b"pepper" not in sent


def test_traces_go_over_http_and_follow_the_callers_sampling(simulate, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["Content-Length"]))
            collector.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(data), None)
            self.send_response(200)
            self.end_headers()

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    collector, unsampled = Collector(), "1" * 32
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}/v1/traces"
        cluster, router = simulate(otlp_traces_endpoint=endpoint)
        for parent in "broken", f"00-{unsampled}-{PARENT}-00", f"00-{TRACE}-{PARENT}-01":
            assert router.request(PATH, {"prompt": "a"}, {"traceparent": parent}).status == 200
        cluster.routers.pop().close()  # A router that stops sends what is left.
        server.shutdown()
    assert "decode" in collector.spans() and not collector.spans(unsampled)


def test_a_reset_empties_the_pools_and_the_host_tiers(router, capsys):
    def cached():
        return ask(router, HISTORY, max_tokens=1).usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached()] == [0, 6 * PAGE]
    admin.reset_prefix_cache("decode-0", router.url, admin_key=KEY)
    assert capsys.readouterr().out == "decode-0 has emptied its cache\n"
    assert cached() == 6 * PAGE
    evict(router)
    admin.reset_prefix_cache(None, router.url, admin_key=KEY)
    assert [cached(), cached()] == [0, 6 * PAGE]
    with pytest.raises(KvferryError, match="needs its --admin-key"):
        admin.reset_prefix_cache(None, router.url)


def test_a_profile_holds_the_workers_own_operations(router, tmp_path):
    path = tmp_path / "trace.json.gz"
    with ThreadPoolExecutor(1) as thread:
        taken = thread.submit(admin.profile, "decode-0", 3, 60, path, router.url, admin_key=KEY)
        while not taken.done():
            ask(router)
        taken.result()
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    assert any(event.get("name") == "aten::mul" for event in events)
    admin.profile("prefill-0", 3, 0.05, path, router.url, admin_key=KEY)  # An idle one ends too.
    for worker, steps, problem in ("decode-7", 1, "no worker decode-7"), ("decode-0", 0, "steps"):
        with pytest.raises(KvferryError, match=problem):
            admin.profile(worker, steps, 1, path, router.url, admin_key=KEY)


def test_a_worker_is_found_by_the_name_on_the_dashboards():
    def worker(name, state="ready", dp=1):
        usual = {"id": name, "role": "decode", "state": state, "dp": dp}
        return combine([WorkerStatus(**usual, dp_rank=rank) for rank in range(dp)])

    workers = [worker("decode-0-7f3a", "draining"), worker("decode-0-09bc")]
    workers += worker("decode-1-aaaa", dp=2), worker("decode-10-bbbb")
    names = ["decode-0-7f3a", "decode-0", "decode-1", "decode-1.1", "decode-10"]
    assert [workers.index(find_worker(name, workers)) for name in names] == [0, 1, 2, 2, 3]
    with pytest.raises(ConfigError, match=r"no worker decode-1\.2, only decode-0-7f3a"):
        find_worker("decode-1.2", workers)
