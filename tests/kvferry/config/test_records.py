"""The JSONL files of `bench` and `eval`."""

import json

import pytest

from kvferry.bench.prompts import BenchTurn
from kvferry.jsonl import read_records
from protocol.errors import ConfigError

RECORDS = [{"prompt": "caf\u00e9 \u2028 x", "output_tokens": 5}, {"prompt": "b"}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "prompts.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_records(path, BenchTurn)

    return read


@pytest.mark.parametrize(
    "data",
    [
        "\r\n".join(["", LINES[0], "  ", LINES[1]]).encode("utf-8-sig"),
        "\r\n".join(LINES).encode("utf-16"),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
        json.dumps(RECORDS, indent=2).encode(),
    ],
    ids=["notepad", "powershell", "joined", "pretty", "array"],
)
def test_files_read_the_same_however_they_were_saved(read, data):
    assert read(data) == [BenchTurn(**record) for record in RECORDS]


def test_quoted_numbers_tabs_and_keys_of_the_data_set_make_no_difference(read, caplog):
    text = '\t{"prompt":\t"a", "output_tokens": "12", "prompt_id": 1, "prompt": "a"}'
    assert read(text) == [BenchTurn(prompt="a", output_tokens=12)]
    assert not caplog.messages


def test_a_misspelt_key_gets_one_suggestion(read, caplog):
    read('{"prompt": "a", "output_token": 1}\n' * 2)
    [warning] = caplog.messages
    assert warning.endswith("line 1: output_token is ignored: did you mean output_tokens?")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"prompt": "a"}\n{"prompt": "a", "prompt": "b"}', "line 2: prompt is set twice"),
        ('```json\n{"prompt": "a"}', "line 1: not JSON.* at '```json'"),
        ("[" * 100_000, "line 1: .*recursion"),
        ('{"prompt": "a"}\n\n{"prompt": "b"\n', "line 3: not JSON"),
        ('{"prompt": "a"}\n{"text": "b"}\n', "line 2: a record needs either `prompt`"),
        ('{"prompt": "caf\u00e9"}'.encode("cp1252"), "is not UTF-8"),
        ("\n", "holds no records"),
    ],
    ids=["repeated key", "fence", "nesting", "cut short", "no prompt", "cp1252", "empty"],
)
def test_a_bad_file_is_told_why(read, text, message):
    with pytest.raises(ConfigError, match=message):
        read(text)
