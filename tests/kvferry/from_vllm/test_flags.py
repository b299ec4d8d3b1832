"""vLLM's command lines and config files give the cluster that they describe, or say why not."""

import json
import re
import shlex

import pytest
import typer

from kvferry.cli.flags import TakesVllmFlags, cluster_config, cluster_signature, translation_of
from kvferry.cli.serve import ROUTER_SETTINGS
from kvferry.from_vllm.catalog import ALIASES, FLAGS, HARMLESS_VALUES, SHARED, VALUES
from protocol.cluster import ClusterConfig, PoolConfig
from protocol.errors import ConfigError
from tests.support.serving import ROOT


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("OMP_NUM_THREADS", "KVFERRY_API_KEY"):
        monkeypatch.delenv(name, raising=False)


def build(only=None):
    def command(**flags):
        return cluster_config(flags), translation_of(flags["context"])

    command.__signature__ = cluster_signature(only)
    app = typer.Typer()
    app.command(cls=TakesVllmFlags)(command)
    return typer.main.get_command(app)


SERVE = build()


def parse(line, command=SERVE):
    return command(shlex.split(line), standalone_mode=False)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--tensor-parallel-size 4", "--prefill-tp 4 --decode-tp 4"),
        ("-tp=4 --prefill-tp 2", "--prefill-tp 2 --decode-tp 4"),
        ("--tensor_parallel_size=4", "--prefill-tp 4 --decode-tp 4"),
        ("--tensor-parallel 8 -tp 4", "--prefill-tp 4 --decode-tp 4"),
        ("-dp 8 -ep -pp 1", "--prefill-dp 8 --decode-dp 8"),
        ("--max-model-len 32k", "--max-model-len 32000"),
        ("--max_model_len 32K", "--max-model-len 32768"),
        ("--max-model 25.6k", "--max-model-len 25600"),
        (
            "--max-model-len 1M --kv-cache-tokens 2m",
            "--max-model-len 1048576 --kv-cache-tokens 2e6",
        ),
        ("--decode-max-num-batched-tokens 8K", "--decode-max-num-batched-tokens 8192"),
        ("--max-model-len -1", ""),
        ("--max-model-len auto", ""),
        ("--dtype half -q fp8", "--dtype float16 --quantization fp8"),
        ("--kv-cache-dtype fp8_e4m3 --load_format safetensors", "--kv-cache-dtype fp8"),
        ("--reasoning-parser qwen3", "--reasoning-parser think"),
        ("--reasoning-parser glm45", "--reasoning-parser think"),
        ("--tool-call-parser openai --reasoning-parser openai_gptoss -q mxfp4", ""),
        ("--quantization compressed-tensors", ""),
        ("--quantization quark", ""),
        ("--tool-call-parser glm45", "--tool-call-parser glm47"),
        (
            "--enable-auto-tool-choice --tool-call-parser qwen3_xml",
            "--tool-call-parser qwen3_coder",
        ),
        (
            """-sc '{"method": "mtp", "num_speculative_tokens": 2}'""",
            "--speculative-method mtp --speculative-tokens 2",
        ),
        (
            """--speculative-config '{"method": "deepseek_mtp"}'""",
            "--speculative-method mtp --speculative-tokens 1",
        ),
        (
            "--speculative-config.method ngram --speculative_config.num_speculative_tokens=5",
            "--speculative-method ngram --speculative-tokens 5",
        ),
        (
            "--spec-method dspark --spec-tokens 3",
            "--speculative-method dspark --speculative-tokens 3",
        ),
        ("--spec-tokens 3", "--speculative-tokens 3"),
        (
            "--default-chat-template-kwargs.thinking=true --default-chat-template-kwargs.a_b.c low",
            """--default-chat-template-kwargs '{"thinking": true, "a_b": {"c": "low"}}'""",
        ),
        ("""--allowed-origins '["http://a", "*"]'""", "--allowed-origins http://a,*"),
        ("--no_enable_prefix_caching", "--no-enable-prefix-caching"),
        ("-O3 -cc.mode=3 --cudagraph-capture-sizes 1 2 4 --no-async-scheduling", ""),
        (
            "--max-num-queued-reqs 9 --shutdown-timeout 5",
            "--max-queued-requests 9 --drain-grace-s 5",
        ),
    ],
)
def test_a_flag_of_vllm_means_one_of_ours(theirs, ours):
    assert parse(f"m {theirs}")[0] == parse(f"m {ours}")[0]


@pytest.mark.parametrize("line", ["--model m", "--trust-remote-code m", "--seed 1 -- m"])
def test_the_model_is_found_wherever_it_stands(line):
    assert parse(line)[0] == ClusterConfig(model="m")


def test_a_second_name_is_not_taken_for_the_model():
    with pytest.raises(ConfigError, match="--served-model-name takes one value"):
        parse("--model m --served-model-name a b")


def test_the_values_of_our_flags_are_never_read_as_flags():
    config, translation = parse("--api-key --trust_remote_code --served-model-name -tp m")
    assert (config.api_key, config.served_model_name) == ("--trust_remote_code", "-tp")
    assert translation.notes == []


def test_each_difference_has_a_note():
    _, translation = parse("m --trust-remote-code --dtype half --no-async-scheduling")
    notes = "\n".join(translation.notes)
    assert "--trust-remote-code is not needed: no code from a model's folder ever runs" in notes
    assert "--dtype half is float16 here" in notes
    assert "--no-async-scheduling has no effect" in notes


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-pp 2", "--pipeline-parallel-size is not supported: use --tensor-parallel-size"),
        ("--kv-transfer-config {}", "--prefill N --decode N"),
        ("--headless", "--ray-address"),
        ("--lora-modules a=b c=d", "merge the adapter"),
        ("--hf-token secret", "^vLLM's --hf-token is not supported: set the variable HF_TOKEN$"),
        ("--spec-method eagle3", "cannot draft with eagle3: leave it out, or use the method"),
        ("--spec-model small/draft", "cannot draft with small/draft"),
        ("--spec-tokens 17", "--speculative-config: expected int <= 16"),
        ("--speculative-config {method:mtp}", "--speculative-config: JSON is malformed"),
        ("-tp 0", "--tensor-parallel-size: expected int >= 1"),
        ("-tp two", "--tensor-parallel-size: expected int"),
        ("-tp", "--tensor-parallel-size needs a value"),
        ("--seed --port 1", "--seed needs a value"),
        ("--trust-remote-code=1", "takes no value"),
        ("--served-model-name a b", "--served-model-name takes one value"),
        ("--api-key a b", "--api-key takes one value here: list several keys in a --tenants-file"),
        ("--allowed-origins chat.example", "chat.example is not . or an origin such as"),
        ("--allowed-origins [*]", "takes a,b or the JSON list"),
        ("--allowed-origins * --allow-credentials", "to name each"),
        ("--model other", "name the model once"),
    ],
)
def test_what_cannot_be_honoured_says_what_to_do(line, message):
    with pytest.raises(ConfigError, match=message):
        parse(f"m {line}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-model-len 32kb", r"32k \(32,000\) or 32K \(32,768\), not '32kb'"),
        ("--max-model-len 1.0001k", "whole number"),
        ("--tool-call-parser pythonic", "is not one of 'auto', .*'hermes'"),
        ("--decod 2", "No such option"),
        ("--transpor tcp", "No such option"),
    ],
)
def test_a_mistake_is_still_an_error(line, message):
    with pytest.raises(Exception, match=message):
        parse(f"m {line}")


def test_a_config_file_of_vllm(tmp_path):
    path = tmp_path / "vllm.yaml"
    path.write_text(
        "model: m\ntensor-parallel-size: 2\ndecode: {tp: 4}\ndtype: Half\nmax-model-len: auto\n"
        "max-num-batched-tokens: 8K\nno-enable-prefix-caching: true\nenable-lora: false\n"
        "compilation-config: '{\"mode\": 3}'\ntrust_remote_code: yes\nseed:\n"
        "speculative-config: {method: ngram, num_speculative_tokens: 4}\n"
    )
    config, translation = parse(f"--config {path}")
    assert config == ClusterConfig(
        model="m",
        prefill=PoolConfig(tp=2),
        decode=PoolConfig(tp=4),
        dtype="float16",
        max_num_batched_tokens=8192,
        enable_prefix_caching=False,
        speculative_method="ngram",
        speculative_tokens=4,
    )
    assert "--trust-remote-code is not needed" in "".join(translation.notes)
    assert parse(f"--config {path} --spec-tokens 2")[0].speculative_tokens == 2
    assert parse(f"--config {path} --spec-tokens 2", build(ROUTER_SETTINGS))[0].model == "m"
    path.write_text("model: m\nenable-lora: true")
    with pytest.raises(ConfigError, match="line 2: vLLM's --enable-lora is not supported: merge"):
        parse(f"--config {path}")


@pytest.mark.parametrize(
    ("model", "pool"),
    [({}, PoolConfig(workers=4, tp=2)), ({"num_experts_per_tok": 8}, PoolConfig(tp=2, dp=4))],
)
def test_data_parallelism_over_a_dense_model_is_more_workers(tmp_path, model, pool):
    (tmp_path / "config.json").write_text(json.dumps(model))
    config, translation = parse("m -tp 2 -dp 4")
    assert translation.fit(config, tmp_path) == ClusterConfig(model="m", prefill=pool, decode=pool)
    assert "With GPUs for only one pool, add --prefill 0" in translation.notes[0]


@pytest.mark.parametrize(
    ("line", "tokens"),
    [
        ("""-sc '{"method":"dspark","num_speculative_tokens":7,"draft_sample_method":"x"}'""", 5),
        ("--spec-tokens 7", 5),
        ("--spec-method dspark --spec-tokens 3", 3),
        ("--spec-method ngram --spec-tokens 7", 7),
        ("--speculative-tokens 7", 7),  # Our own flag is never overruled, but refused by workers.
    ],
)
def test_vllms_drafts_are_cut_to_the_block_of_dspark(tmp_path, line, tokens):
    (tmp_path / "config.json").write_text(json.dumps({"dspark_block_size": 5}))
    config, translation = parse(f"m {line}")
    assert translation.fit(config, tmp_path).speculative_tokens == tokens
    assert ("drafts 5 tokens, and not 7" in "".join(translation.notes)) == (tokens == 5)


def test_the_catalog_agrees_with_our_own_flags():
    ours = {flag[2:] for parameter in SERVE.params for flag in parameter.opts}
    assert not ours & FLAGS.keys()
    assert VALUES.keys() <= set(SHARED.split()) <= ours
    assert {flag[2:].partition(".")[0] for flag in ALIASES.values()} <= ours | FLAGS.keys()
    assert {FLAGS[name].fate for name in HARMLESS_VALUES} == {"unsupported"}
    for name, values in VALUES.items():
        for value in values:
            assert parse(f"m --{name} {value}")[1].notes


def test_the_manuals_command_line_is_taken():
    page = (ROOT / "docs/from-vllm.md").read_text().replace("\\\n", "")
    config, _ = parse(re.search(r"^kvferry serve (.*)", page, re.MULTILINE)[1])
    assert (config.decode.tp, config.max_model_len) == (2, 32768)
