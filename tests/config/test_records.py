"""More on JSONL files is in tests/bench, through the commands that read them."""

import pytest

from kvferry.bench.prompts import Turn
from kvferry.jsonl import read_records
from protocol.errors import ConfigError


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "prompts.jsonl").write_text(text)
        return read_records(tmp_path / "prompts.jsonl", Turn)

    return read


def test_quoted_numbers_tabs_and_keys_of_the_data_set_make_no_difference(read, caplog):
    text = '\t{"prompt":\t"a", "output_tokens": "12", "prompt_id": 1, "prompt": "a"}'
    assert read(text) == [Turn(prompt="a", output_tokens=12)]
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
    ],
    ids=["repeated key", "fence", "nesting"],
)
def test_a_bad_file_is_told_why(read, text, message):
    with pytest.raises(ConfigError, match=message):
        read(text)
