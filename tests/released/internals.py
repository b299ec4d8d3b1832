"""The only file of this folder that imports kvferry's internal modules.

When a name moves or changes, mend its line here. The fixtures refer to the keys below, so those
stay as they are.
"""

import contextlib

from deploy.control_plane import _authorization
from deploy.controller.bundle import Incident
from deploy.controller.pool_state import PoolState
from deploy.controller.state_store import StateStore
from deploy.runtime.messages import CrashReport, DesiredState, ProcessStatus, RankStatus
from deploy.runtime.worker_group import WorkerActor
from hardware.memory import HostPool
from kvferry.bench.results import Results, load_results
from kvferry.cli.app import app
from kvferry.config_file import read_config
from kvferry.eval.gsm8k import Score
from kvferry.matrix.results import Matrix
from kvferry.report import save_json
from protocol import requests
from protocol.admin import Drain, Scale
from protocol.cluster import ClusterConfig, parse_cluster_config
from protocol.config import TransportConfig
from protocol.kv_transfer import handoff, pairing
from protocol.status import ClusterState, WorkerStatus
from protocol.wire import PROTOCOL_VERSION, Codec
from router.admin_auth import admin_token
from router.api.dialects.chat import ChatBody
from router.api.dialects.completions import CompletionBody
from router.api.dialects.tokenize import DetokenizeBody, TokenizeBody
from transport.backends.mapped import IpcOffer, ShmOffer
from transport.backends.mori_engine import MoriOffer
from transport.backends.tcp import TcpOffer
from transport.endpoint import Endpoint
from transport.process import Process
from worker.metrics import serve_metrics

__all__ = [
    "PROTOCOL_VERSION",
    "ClusterConfig",
    "Codec",
    "StateStore",
    "WorkerActor",
    "WorkerStatus",
    "app",
    "load_results",
    "parse_cluster_config",
    "read_config",
    "save_json",
]

REQUEST_BODIES = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/admin/scale": Scale,
    "/admin/drain": Drain,
}
RESULTS = {"bench": Results, "matrix": Matrix, "gsm8k": Score}
# A controller keeps these in Ray, or exchanges them with actors and routers.
RECORDS = {
    "roster": PoolState,
    "incidents": list[Incident],
    "order": DesiredState,
    "sighting": ProcessStatus,
    "report": RankStatus,
    "evidence": CrashReport,
    "cluster state": ClusterState,
}
# These travel between workers as plain bytes inside the pairing messages.
PAYLOADS = {
    "writer": Process,
    "tcp offer": TcpOffer,
    "shm offer": ShmOffer,
    "ipc offer": IpcOffer,
    "mori offer": MoriOffer,
}
# These pass between routers and workers, by tag. The ranks of one worker always share a version.
MESSAGES = {
    kind.__struct_config__.tag: kind
    for module in (requests, pairing, handoff)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, requests.Message)
    if not any(child.__module__.startswith("protocol") for child in kind.__subclasses__())
}


def credentials(secret):
    return {"admin": admin_token(secret), "control": _authorization(secret)}


def min_remote_tokens_of_a_worker(config):
    return config.worker("decode-0", "decode", "127.0.0.1", folder="").handoff.min_remote_tokens


@contextlib.contextmanager
def worker_metrics_url(status):
    """Serves the metrics of a worker that has this status and a tcp endpoint."""
    endpoint = Endpoint(HostPool(1 << 20), TransportConfig(backend="tcp"), "127.0.0.1", "secret")
    with (
        contextlib.closing(endpoint),
        serve_metrics("127.0.0.1", lambda: status, endpoint.stats) as url,
    ):
        yield url
