"""Each ends start-up with one message, and no traceback."""

import json
import shutil
import socket
from pathlib import Path

import pytest

from deploy.controller.budgets import check_host_fits
from protocol.errors import ConfigError
from tests.support.serving import environment, kvferry, the_one_error
from tests.support.tiny_models import save_tiny_model

UNIFIED = ("--prefill", 0)  # where one worker shows as much as two


def refusal(model, *flags, **variables):
    command = ("serve", model, "--port", 0, "--device", "cpu", *flags)
    return the_one_error(kvferry(*command, env=environment(HF_HUB_OFFLINE="1", **variables)))


@pytest.fixture
def own_model(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model(), tmp_path / "model"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--decode", 0], "--decode must be at least 1"),
        (["--decode-max-num-seqs", 0], "--decode-max-num-seqs: expected int >= 1"),
        (["--dtype", "int3"], "'int3' is not one of"),
        (["--prefill-env", "NAME"], "--prefill-env takes NAME=VALUE"),
        (["--decode-env", "HIP_VISIBLE_DEVICES=1"], "set HIP_VISIBLE_DEVICES for kvferry serve"),
        (["--revision", "main"], "--revision is for models on the hub"),
        (["--ray-address", "ray://127.0.0.1:10001"], "must be HOST:PORT or auto"),
    ],
)
def test_a_bad_flag(tiny_model, flags, message):
    assert message in refusal(tiny_model(), *flags)


def test_an_unknown_model(tmp_path):
    assert "nobody/nothing is not a folder, and HF_HUB_OFFLINE is set" in refusal("nobody/nothing")
    assert "is not a folder" in refusal(tmp_path / "missing")
    assert "is not a folder" in refusal("~no-such-user/model")
    assert "neither a folder nor a model id" in refusal("a" * 300)
    assert "has no config.json" in refusal(tmp_path)


def test_a_taken_port_is_found_before_the_model_is():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is taken" in refusal("nobody/nothing", "--port", port)


def test_no_ray_at_the_address(tiny_model):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert f"no Ray cluster answers at {address}" in refusal(
            tiny_model(), "--ray-address", address
        )


def test_no_tokenizer(own_model):
    (own_model / "tokenizer.json").unlink()
    assert "has no tokenizer.json" in refusal(own_model)


@pytest.mark.parametrize(("name", "text"), [("config.json", "{"), ("tokenizer_config.json", "[]")])
def test_a_malformed_file_is_named(own_model, name, text):
    (own_model / name).write_text(text)
    assert f"model/{name}" in refusal(own_model)


def test_an_unknown_architecture(own_model):
    config = {"architectures": ["MambaForCausalLM"], "model_type": "mamba"}
    (own_model / "config.json").write_text(json.dumps(config))
    assert "is not supported" in refusal(own_model, *UNIFIED)


def test_too_little_memory(tiny_model):
    assert "too little memory" in refusal(tiny_model(), *UNIFIED, "--gpu-memory-utilization", 1e-6)


def test_more_processes_than_a_host_could_hold():
    with pytest.raises(ConfigError, match="too little memory for 1000000 workers"):
        check_host_fits(10**6)


def test_a_length_that_one_pool_cannot_hold(tiny_model):
    message = refusal(tiny_model(), "--max-model-len", 1000, "--prefill-kv-cache-tokens", 256)
    assert "1000" in message and "256" in message and "prefill" in message


def test_a_stalled_start(tiny_model):
    message = refusal(tiny_model(), *UNIFIED, "--startup-stall-timeout-s", 0.01)
    assert "made no progress for 0.01 s" in message and "starting its process" in message


def test_workers_that_hold_different_models_refuse_to_pair(tmp_path):
    """The two roles find the same name and commit in two caches, as two nodes might."""
    commit = "0" * 40
    for role, variant in (("prefill", "llama"), ("decode", "qwen3")):
        repository = tmp_path / role / "models--somebody--tiny"
        save_tiny_model(repository / "snapshots" / commit, variant)
    message = refusal(
        "somebody/tiny",
        *("--revision", commit, "--prefill-env", f"HF_HUB_CACHE={tmp_path / 'prefill'}"),
        HF_HUB_CACHE=str(tmp_path / "decode"),
    )
    assert "cannot work with" in message


def test_status_without_a_server():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert f"nothing answers at {url}" in the_one_error(kvferry("status", "--url", url))
        two_lines = ("--url", url, "--api-key", "two\rlines")
        assert "--api-key must be printable" in the_one_error(kvferry("status", *two_lines))
    assert "--url must look like" in the_one_error(kvferry("status", "--url", "ftp://"))


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ((), "--control-address must name"),
        (("--control-address", "7000"), "must be HOST:PORT"),
        (("--control-address", "127.0.0.1:7000"), "needs the variable KVFERRY_SECRET"),
    ],
)
def test_a_router_that_cannot_join_says_why(tiny_model, flags, complaint):
    no_secret = environment(KVFERRY_SECRET="")
    assert complaint in the_one_error(
        kvferry("router", tiny_model(), "--port", 0, *flags, env=no_secret)
    )
