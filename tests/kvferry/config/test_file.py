import json
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml
from msgspec.structs import replace

from kvferry.cli.config_schema import config_schema
from kvferry.cli.flags import TakesVllmFlags, cluster_config, cluster_signature
from protocol.cluster import ClusterConfig, PoolConfig
from protocol.errors import ConfigError
from tests.support.serving import ROOT, kvferry, the_one_error

SAMPLE = Path(__file__).with_name("cluster-v1.yaml")
TEXT = SAMPLE.read_text("utf-8")
EXPECTED = ClusterConfig(
    model="Qwen/Qwen3-8B",
    revision="1e10",
    served_model_name="Qwen für alle",
    port=8080,
    max_body_bytes=64 << 20,
    queue_timeout_s=120.0,
    gpu_memory_utilization=0.85,
    enable_prefix_caching=False,
    transport="mori",
    rdma_devices=("rdma0", "rdma1"),
    rdma_region_bytes=2 << 30,
    kernels={"norm": "torch"},
    env={"MORI_IB_GID_INDEX": "3"},
    prefill=PoolConfig(workers=2),
    decode=PoolConfig(workers=4, tp=2, max_num_seqs=128, env={"TORCH_LOGS": "recompiles"}),
)


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("OMP_NUM_THREADS", "KVFERRY_API_KEY"):
        monkeypatch.delenv(name, raising=False)


def parse(*arguments, only=None):
    def command(**flags):
        return cluster_config(flags)

    command.__signature__ = cluster_signature(only)
    app = typer.Typer()
    app.command(cls=TakesVllmFlags)(command)
    return app(list(map(str, arguments)), standalone_mode=False)


@pytest.fixture
def read(tmp_path):
    def read(content, *flags):
        path = tmp_path / "cluster.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return parse("--config", path, *flags)

    return read


def test_a_file_of_version_1_still_opens():
    assert parse("--config", SAMPLE) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_and_line_ends_make_no_difference(read, encoding, newline):
    assert read(TEXT.replace("\n", newline).encode(encoding)) == EXPECTED


@pytest.mark.parametrize(
    ("clean", "written"),
    [
        ("version: 1\n", ""),
        ("version: 1", "---\nversion: '1'"),
        ('"1e10"', "1e10"),
        ("8080", '"8080"'),
        ("8080", "08080"),
        ("0.85", "'85e-2'"),
        ("64MiB", "64 Mi"),
        ("64MiB", "67_108_864"),
        ("2147483648", "2.147483648e+09"),
        ("2147483648", "2GiB"),
        ("2m", "120"),
        ("false", '"No"'),
        ("mori", "MORI"),
        ("[rdma0, rdma1]", "rdma0, rdma1"),
        ("max_num_seqs", "max-num-seqs"),
        ("prefill: 2", "prefill: {workers: 2}\nmax_model_len:"),
        ("  tp: 2", "  <<: {tp: 2, workers: 9}"),
    ],
)
def test_other_spellings_make_no_difference(read, clean, written):
    assert clean in TEXT
    assert read(TEXT.replace(clean, written)) == EXPECTED


def test_json_is_read_too(read):
    assert read(json.dumps(yaml.safe_load(TEXT), indent=2)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max_modle_len: 9", "line 1: max_modle_len is not a setting: did you mean max_model_len"),
        ("maxModelLen: 9", "did you mean max_model_len"),
        ("decode:\n  wrokers: 2", "line 2: decode.wrokers .* did you mean decode.workers"),
        ("decode:\n  dtype: auto", "did you mean dtype"),
        ("decode_tp: 2", "did you mean decode.tp"),
        ("zebra: 1", "zebra is not a setting$"),
        ("port: 1\nport: 2", "line 2: port is set twice"),
        ("block-size: 1\nblock_size: 2", "block_size is set twice"),
        ("decode:\n\ttp: 2", "line 2: it has a tab"),
        ("port: 70000", "line 1: port: expected int <= 65535"),
        ("max_num_seqs: 32k", "takes a whole number such as 8192, not '32k'"),
        ("gpu_memory_utilization: 0,9", "takes a number such as 0.9, not '0,9'"),
        ("max_body_bytes: 8 gigs", "takes a size"),
        ("decode: 1.5", "takes a whole number"),
        ("transport: rdma", "takes auto, ipc, mori, shm, tcp, not 'rdma'"),
        ("model: \u201cm\u201d", "typographic quotes"),
        ("env:\n  - A=1", "env must hold lines of the form"),
        ("model: [a, b]", "model must be a single value"),
        ("version: 2\nnew_key: 1", "it has version 2, and this kvferry reads 1"),
        ("model: a\n---\nmodel: b", "a second document"),
        ("# nothing", "holds no settings"),
        ("port: 1", "name a MODEL"),
        ("model: für".encode("cp1252"), "is not UTF-8"),
        ("model: \x07", "is not YAML"),
    ],
)
def test_a_bad_file_is_told_why(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)


def test_flags_override_the_file_even_with_their_default_values():
    flags = ("--port", 8000, "--decode", 1, "--enable-prefix-caching", "--env", "A=b")
    assert parse("other", "--config", SAMPLE, *flags, "--max-body-bytes", "1KiB") == replace(
        EXPECTED,
        model="other",
        port=8000,
        decode=replace(EXPECTED.decode, workers=1),
        enable_prefix_caching=True,
        env=EXPECTED.env | {"A": "b"},
        max_body_bytes=1024,
    )


def test_template_variables_keep_their_types(read):
    expected = {"thinking": True, "effort": "high", "budget": 7, "tools": ["a"]}
    lines = "{thinking: true, effort: high, budget: 7, tools: [a]}"
    flag, key = "--default-chat-template-kwargs", "model: m\ndefault_chat_template_kwargs: "
    text = json.dumps(expected)
    for config in parse("m", flag, text), read(key + lines), read(f"{key}'{text}'"):
        assert config.default_chat_template_kwargs == expected
    for wrong in "thinking=true", "[1]":
        with pytest.raises(ConfigError, match=f"{flag} takes a JSON object"):
            parse("m", flag, wrong)
        with pytest.raises(ConfigError, match="line 2: default_chat_template_kwargs"):
            read(key + wrong)


def test_the_file_overrides_variables(read, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert read("model: m").cpu_threads == 3
    assert read("model: m\ncpu_threads: 5").cpu_threads == 5


def test_a_command_with_fewer_flags_takes_the_whole_file():
    assert parse("--config", SAMPLE, only={"model", "port"}) == EXPECTED


def test_the_command_reports_a_missing_file(tmp_path):
    assert "No such file" in the_one_error(kvferry("serve", "--config", tmp_path / "none.yaml"))


def test_the_published_schema_is_current():
    path = "deploy/helm/kvferry/config.schema.json"
    published = json.loads((ROOT / path).read_text())
    assert published == json.loads(json.dumps(config_schema())), f"kvferry schema > {path}"


def test_the_schema_accepts_the_sample_and_refuses_mistakes():
    jsonschema.Draft202012Validator.check_schema(config_schema())
    valid = jsonschema.Draft202012Validator(config_schema()).is_valid
    assert valid(yaml.safe_load(TEXT))
    mistakes = [{"prot": 1}, {"port": -1}, {"port": "x"}, {"dtype": "x"}, {"decode": {"tp": 0}}]
    assert not list(filter(valid, mistakes))
