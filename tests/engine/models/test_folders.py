"""Model folders as they are published and saved: each works, or the file and cause are named."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from deploy import download
from deploy.runtime.messages import Assignment, Node
from deploy.runtime.rank import RankRunner
from engine.models.loader import check_model
from protocol.cluster import ClusterConfig
from protocol.config import EngineConfig
from protocol.errors import ConfigError
from router.text.conversation import Conversation, Message
from router.text.template import ChatTemplate
from router.text.tokenizer import Tokenizer
from tests.engine.driver import small_runner
from tests.support.kimi_tokenizer import save_kimi_tokenizer
from tests.support.tiny_models import EOS, VOCAB_SIZE

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 99\n"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
HELLO = Conversation(messages=[Message("user", "héllo")])


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model(), tmp_path / "model"))


def edit(path, **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))


def load(folder):
    """Reads the folder as the command, a router and a worker do."""
    download.pin_model(ClusterConfig(model=str(folder)))
    prompt = Tokenizer(str(folder)).encode(ChatTemplate(str(folder)).render(HELLO), False)
    runner = small_runner(folder)
    return prompt, runner.info, runner.fingerprint


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_and_crlf_make_no_difference(folder, encoding):
    expected = load(folder)
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert load(folder) == expected


def test_a_template_may_be_given_or_saved_in_any_form(folder):
    template = "\ufeff<{{ messages[0].content }}>"
    (path := folder / "chat_template.jinja").write_text(template)
    given = [ChatTemplate(str(folder), override) for override in (str(path), template)]
    path.unlink()
    for inline in template, {"default": template}, [{"name": "default", "template": template}]:
        edit(folder / "tokenizer_config.json", chat_template=inline)
        given.append(ChatTemplate(str(folder)))
    assert {template.render(HELLO) for template in given} == {"<héllo>"}


@pytest.mark.parametrize(
    ("name", "token"),
    [("tokenizer_config.json", "a"), ("special_tokens_map.json", {"content": "a"})],
)
def test_an_eos_that_only_the_tokenizer_names_ends_answers_too(folder, name, token):
    (folder / "tokenizer_config.json").unlink()
    edit(folder / name, eos_token=token)
    assert small_runner(folder).info.eos_token_ids == (EOS, Tokenizer(str(folder)).token_id("a"))


@pytest.mark.parametrize("named", [-1, [], [EOS, -1, VOCAB_SIZE]])
def test_eos_ids_that_no_token_has_are_left_out(folder, named):
    (folder / "tokenizer_config.json").unlink()
    edit(folder / "generation_config.json", eos_token_id=named)
    assert small_runner(folder).info.eos_token_ids == (EOS,)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("generation_config.json", {"top_p": 95}, "sets top_p to 95: expected float <= 1"),
        ("generation_config.json", {"repetition_penalty": 0}, "sets repetition_penalty to 0"),
        ("generation_config.json", {"temperature": float("nan")}, "sets temperature to nan"),
        ("generation_config.json", {"top_k": 1 << 31}, "sets top_k to"),
        ("generation_config.json", {"min_p": "0.1"}, "sets min_p to '0.1'"),
        ("generation_config.json", {"eos_token_id": "</s>"}, "sets eos_token_id to '</s>'"),
        ("config.json", {"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM is not"),
        ("config.json", {"rope_parameters": {"rope_type": "longrope"}}, "'longrope' is not"),
        ("config.json", {"quantization_config": FP8 | {"quant_algo": "NVFP4"}}, "NVFP4"),
        ("config.json", {"quantization": {"bits": 4}}, "mlx"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "NVFP4"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "FP8"),
        ("quantize_config.json", {"bits": 4}, "gptq"),
    ],
)
def test_a_worker_refuses_a_model_before_it_fetches_weights(
    folder, monkeypatch, name, changes, message
):
    edit(folder / name, **changes)
    fetched = []
    monkeypatch.setattr(download, "fetch_weights", lambda *_: fetched.append(1) or 1 / 0)
    monkeypatch.setattr(RankRunner, "_name_the_log", lambda _: None)
    config = ClusterConfig(model=str(folder))
    assignment = Assignment(
        worker_id="w", role="decode", rank=0, local_rank=0, config=config, secret="s", version=""
    )
    rank = RankRunner(assignment, Node(id="n", host="127.0.0.1", cores=1, reserved_gpu=None))
    with pytest.raises(ConfigError, match=f"{folder / name}.*{message}"):
        rank._prepare()
    assert not fetched


@pytest.mark.parametrize(
    "pattern", ["config.json", "tokenizer.json", "*.jinja", "*.index.json", "*-00002-*"]
)
def test_a_pointer_or_a_broken_link_is_named(folder, pattern):
    (path := next(folder.glob(pattern))).write_text(POINTER)
    with pytest.raises(ConfigError, match=f"{path}: it is a Git LFS pointer.*git lfs pull"):
        load(folder)
    path.unlink()
    path.symlink_to("../../blobs/1f")
    with pytest.raises(ConfigError, match=f"{path}: it links to ../../blobs/1f, which is missing"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("generation_config.json", b"", "generation_config.json: it is empty"),
        ("tokenizer_config.json", b'{"a": 1,\n}', "tokenizer_config.json: it is not JSON.*line 2"),
        ("chat_template.jinja", "für".encode("cp1252"), "jinja: it is not UTF-8, at byte 1"),
        ("chat_template.jinja", b"a\n{% if %}", "line 2 of .*chat_template.jinja"),
    ],
)
def test_a_broken_file_is_named(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        load(folder)


def test_an_empty_template_is_named(folder, caplog):
    (folder / "chat_template.jinja").write_text("\n")
    ChatTemplate(str(folder))
    assert f"{folder}/chat_template.jinja is empty" in caplog.text


def test_weights_that_are_cut_short_or_in_another_format(folder):
    shard = next(folder.glob("*-00001-*"))
    torch.save(load_file(shard), folder / "pytorch_model.bin")
    shard.write_bytes(shard.read_bytes()[:5000])
    with pytest.raises(ConfigError, match=f"{shard}: it is cut short or damaged, at 5,000 bytes"):
        load(folder)
    for path in list(folder.glob("model*")):
        path.unlink()
    with pytest.raises(ConfigError, match=r"neither model\.safetensors .* only pytorch_model\.bin"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("adapter_config.json", "merge this adapter"),
        ("model.Q4.gguf", "GGUF is not supported"),
        ("snapshots/1f/config.json", "name that folder"),
    ],
)
def test_a_folder_that_is_something_else_is_recognized(tmp_path, name, advice):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).touch()
    with pytest.raises(ConfigError, match=f"has no config.json. It has {name}: {advice}"):
        load(tmp_path)


def test_every_file_that_is_read_is_fetched_from_the_hub(monkeypatch, folder, tmp_path):
    def snapshot_download(model, revision, allow_patterns):
        for name in filter(lambda name: (folder / name).exists(), allow_patterns):
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / name, cache / name)
        return cache

    cache = tmp_path / "1f"
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("with tools")
    edit(folder / "hf_quant_config.json", quantization={"quant_algo": "NVFP4"})
    monkeypatch.setattr(download, "snapshot_download", snapshot_download)
    config, fetched = download.pin_model(ClusterConfig(model="a/model", tokenizer="a/tokenizer"))
    assert (config.revision, config.tokenizer_revision) == ("1f", "1f")
    with_tools = Conversation(messages=HELLO.messages, tools=[{"function": {"name": "f"}}])
    assert ChatTemplate(str(fetched)).render(with_tools) == "with tools"
    with pytest.raises(ConfigError, match="NVFP4"):
        check_model(EngineConfig(folder=str(fetched)))


def test_a_tokenizer_that_cannot_be_the_models(folder, smollm2):
    with pytest.raises(ConfigError, match=r"--tokenizer does not fit the model: .* 49,152 tokens"):
        check_model(EngineConfig(folder=str(folder), tokenizer=str(smollm2)))
    with pytest.raises(ConfigError, match="--tokenizer: the model /missing is not a folder"):
        download.pin_model(ClusterConfig(model=str(folder), tokenizer="/missing"))


def test_kimis_tokenizer_is_fetched_and_read_like_any_other(monkeypatch, folder, tmp_path):
    def snapshot_download(model, revision, allow_patterns):
        for pattern in allow_patterns:
            for path in folder.glob(pattern):
                shutil.copy(path, tmp_path)
        return tmp_path

    (folder / "tokenizer.json").unlink()
    tokens = [bytes([byte]) for byte in range(256)]
    save_kimi_tokenizer(folder, tokens, ["[BOS]", "[EOS]"])
    prompt, info, fingerprint = load(folder)
    assert bytes(prompt).decode() == ChatTemplate(str(folder)).render(HELLO)
    assert info.eos_token_ids == (EOS, 257)

    monkeypatch.setattr(download, "snapshot_download", snapshot_download)
    fetched = download.fetch_small_files(ClusterConfig(model="maker/kimi"))
    with pytest.raises(ConfigError, match=r"tiktoken\.model has 512 tokens"):
        check_model(EngineConfig(folder=str(folder), tokenizer=str(fetched)))

    for other in (tokens[::-1], ["[BOS]", "[EOS]"]), (tokens, ["[EOS]", "[BOS]"]):
        save_kimi_tokenizer(folder, *other)
        assert small_runner(folder).fingerprint["tokenizer"] != fingerprint["tokenizer"]
