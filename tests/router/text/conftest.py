import gzip
import json
import shutil
from pathlib import Path

import pytest
import tokenizers

from tests.router.text.writers import DEEPSEEK_TOKENS, GLM_TOKENS, KIMI_TOKENS

V4_FILES = Path(__file__).parents[4] / "shared/data/deepseek-v4"


@pytest.fixture(scope="session")
def v4_files():
    if not V4_FILES.is_dir():
        pytest.skip(f"needs DeepSeek-V4's tokenizer and vectors in {V4_FILES}")
    return V4_FILES


@pytest.fixture(scope="session")
def deepseek_v4(v4_files, tmp_path_factory):
    """A folder with the real tokenizer, and the texts of the checkpoint's encoder."""
    path = tmp_path_factory.mktemp("v4")
    packed = (v4_files / "tokenizer.json.gz").read_bytes()
    (path / "tokenizer.json").write_bytes(gzip.decompress(packed))
    (path / "config.json").write_text('{"model_type": "deepseek_v4"}')
    texts = json.loads((v4_files / "encoding-vectors/fixed-texts-0731.json").read_bytes())
    (path / "encoding").mkdir()
    source = "".join(f"{name} = {value!a}\n" for name, value in texts.items())
    (path / "encoding/encoding_dsv4.py").write_text(source)
    return str(path)


@pytest.fixture(scope="session")
def with_call_tokens(folder, tmp_path_factory):
    """The usual tokenizer, with the tokens that frame DeepSeek's, GLM's and Kimi's calls."""
    path = shutil.copytree(folder, tmp_path_factory.mktemp("calls"), dirs_exist_ok=True)
    tokenizer = tokenizers.Tokenizer.from_file(f"{path}/tokenizer.json")
    tokenizer.add_tokens([*DEEPSEEK_TOKENS, *GLM_TOKENS])
    tokenizer.add_special_tokens(KIMI_TOKENS)
    tokenizer.save(f"{path}/tokenizer.json")
    return str(path)
