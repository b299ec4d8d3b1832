"""The controller's decisions that need no cluster: settings, budgets, GPUs and downloads."""

import asyncio
import contextlib
import re

import grpc
import pytest
import ray
from grpc_health.v1 import health_pb2, health_pb2_grpc
from huggingface_hub import constants

from deploy import control_plane, download
from deploy.actor import reserved_gpus
from deploy.controller.budgets import DeviceInfo, fix_budgets, warn_of_sharing
from kvferry.cli.flags import cluster_config
from kvferry.options import key_header
from protocol.cluster import ClusterConfig, PoolConfig
from protocol.config import EngineConfig, HandoffConfig, ReuseConfig, TransportConfig
from protocol.errors import ConfigError, WireError
from protocol.status import ClusterState, Membership, WorkerStatus
from router.config import RouterConfig
from tests.conftest import SMOLLM2


def site(gpu=None, free=1000, host="a", cores=8):
    return DeviceInfo(host=host, gpu=gpu, free_memory=free, cores=cores)


def budgets(*workers):
    pools = [(PoolConfig(gpu_memory_utilization=share), where) for share, where in workers]
    fixed = fix_budgets(pools)
    warn_of_sharing(fixed)
    return [(budget.memory_bytes, budget.cpu_threads) for budget in fixed]


def test_a_key_from_a_file_loses_its_line_break_and_a_blank_one_opens_nothing():
    config = ClusterConfig(model="m", api_key="key\n", admin_key="root \r\n")
    assert (config.api_key, config.admin_key) == ("key", "root")
    assert key_header("key\r\n") == {"Authorization": "Bearer key"}
    assert ClusterConfig(model="m", api_key="\n").api_key


def test_flags_reach_the_worker_of_their_role():
    config = cluster_config(
        {
            "model": "m",
            "max_num_seqs": 5,
            "decode__max_num_seqs": 9,
            "kernels": ["norm=torch"],
            "transport": "mori",
            "rdma_devices": "rdma0, rdma1",
            "checksums": False,
            "block_size": None,
        }
    )
    prefill, decode = (config.worker("w", role, "h", folder="f") for role in ("prefill", "decode"))
    assert prefill.engine == EngineConfig(folder="f", max_num_seqs=5, kernels={"norm": "torch"})
    assert decode.engine.max_num_seqs == 9
    assert decode.transport == TransportConfig(backend="mori", rdma_devices=("rdma0", "rdma1"))
    assert decode.handoff == HandoffConfig(checksums=False)


def test_no_setting_is_lost_for_want_of_a_field_of_its_name():
    parts = (EngineConfig, TransportConfig, HandoffConfig, ReuseConfig, RouterConfig)
    passed_on = {name for part in parts for name in part.__struct_fields__}
    used_here = {"model", "revision", "prefill", "decode", "host", "port", "transport"}
    used_here |= {"ray_address", "gpu_memory_utilization", "env", "tokenizer_revision"}
    used_here |= {"startup_stall_timeout_s", "worker_stall_timeout_s", "max_surge"}
    used_here |= {"log_format", "switchable", "ray_resource", "min_workers", "max_workers"}
    used_here |= {"autoscale", "ttft_target_s", "tpot_target_s", "autoscale_window_s"}
    assert set(ClusterConfig.__struct_fields__) - passed_on == used_here
    assert set(RouterConfig.__struct_fields__) - set(ClusterConfig.__struct_fields__) == {"folder"}


def test_workers_split_a_devices_memory_and_a_hosts_cores(caplog):
    assert budgets((None, site(0)), (None, site(1))) == [(900, 4), (900, 4)]
    assert budgets((None, site()), (None, site()), (None, site(host="b", cores=1))) == [
        (250, 4),
        (250, 4),
        (500, 1),
    ]
    assert not caplog.text
    assert budgets((None, site(0, free=1200)), (None, site(0))) == [(450, 4), (450, 4)]
    assert "2 workers or ranks share GPU 0 of a" in caplog.text
    assert budgets((0.25, site(0)), (None, site(0))) == [(250, 4), (650, 4)]


def test_one_share_that_would_overfill_a_card_is_split(caplog):
    assert budgets((0.9, site(0)), (0.9, site(0)), (0.9, site(1))) == [(450, 2), (450, 2), (900, 2)]
    assert "2 workers or ranks split a share of 0.9 of GPU 0" in caplog.text
    assert budgets((0.5, site(0)), (0.5, site(0))) == [(500, 4), (500, 4)]


@pytest.mark.parametrize("shares", [(0.9, 0.8), (0.9, None)])
def test_shares_that_do_not_fit_one_card_are_refused(shares):
    with pytest.raises(ConfigError, match="2 workers share the memory of GPU 0"):
        budgets(*((share, site(0)) for share in shares))


@pytest.mark.parametrize(
    ("variables", "reserved", "ordinal"),
    [
        ({}, 3, 3),
        ({"CUDA_VISIBLE_DEVICES": "4,6"}, 6, 1),
        ({"CUDA_VISIBLE_DEVICES": "GPU-aa,GPU-bb"}, "GPU-bb", 1),
        ({"HIP_VISIBLE_DEVICES": "7,2"}, "7", 0),
    ],
)
def test_a_reserved_gpu_is_found_among_the_visible(monkeypatch, variables, reserved, ordinal):
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, variables.get(name, ""))
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: [reserved])
    assert reserved_gpus() == [ordinal]


def test_dummy_weights_download_only_the_small_files(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    config, folder = download.pin_model(ClusterConfig(model=SMOLLM2, load_format="dummy"))
    download.fetch_weights(config, folder)
    assert re.fullmatch("[0-9a-f]{40}", config.revision)
    assert (folder / "tokenizer.json").exists()
    assert 1e6 < download.downloaded_bytes(folder) < 5e6


def fetched_weights(monkeypatch, folder, index, on_the_hub):
    def snapshot_download(model, revision, allow_patterns):
        for name in set(allow_patterns) & set(on_the_hub):
            (folder / name).touch()
        return folder

    monkeypatch.setattr(download, "snapshot_download", snapshot_download)
    (folder / "model.safetensors.index.json").write_text(index)
    download.fetch_weights(ClusterConfig(model="somebody/tiny"), folder)
    return {path.stem for path in folder.glob("*.safetensors")}


@pytest.mark.parametrize(("extra", "expected"), [("unused", {"a", "b"}), ("model", {"model"})])
def test_the_weights_fetched_are_those_that_the_loader_reads(
    monkeypatch, tmp_path, extra, expected
):
    index = '\ufeff{"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}'
    on_the_hub = [f"{name}.safetensors" for name in ("a", "b", extra)]
    assert fetched_weights(monkeypatch, tmp_path, index, on_the_hub) == expected


@pytest.mark.parametrize("index", ["{", "{}", '{"weight_map": ["a"]}'])
def test_a_malformed_index_on_the_hub_is_named(monkeypatch, tmp_path, index):
    with pytest.raises(ConfigError, match=r"index\.json(: it is not JSON| does not map tensors)"):
        fetched_weights(monkeypatch, tmp_path, index, [])


def test_the_control_plane_demands_the_secret_and_a_watch_outlasts_a_restart():
    def state(worker_id):
        worker = WorkerStatus(id=worker_id, role="decode", state="ready")
        return ClusterState(membership=Membership(workers=[worker]))

    async def scenario():
        server, port = await control_plane.start_server(
            "127.0.0.1:0", "secret", lambda: state("old")
        )
        address = f"127.0.0.1:{port}"
        with pytest.raises(WireError, match="refused the secret"):
            await anext(control_plane.watch(address, "wrong"))
        async with grpc.aio.insecure_channel(address) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            reply = await check(health_pb2.HealthCheckRequest())
            assert reply.status == health_pb2.HealthCheckResponse.SERVING
        async with contextlib.aclosing(control_plane.watch(address, "secret")) as states:
            assert await anext(states) == state("old")
            await server.stop(None)
            server, _ = await control_plane.start_server(address, "secret", lambda: state("new"))
            while await anext(states) != state("new"):
                pass
        await server.stop(None)

    asyncio.run(asyncio.wait_for(scenario(), 120))
