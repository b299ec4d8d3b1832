"""Saves a tokenizer in the files that Kimi's is published as."""

import base64
import json


def save_kimi_tokenizer(folder, tokens, names):
    """`names` are those of the ids after the tokens. None leaves an id unnamed."""
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {
        i: {"content": name, "special": "tool" not in name and "think" not in name}
        for i, name in enumerate(names, len(tokens))
        if name
    }
    settings = {
        "added_tokens_decoder": added,
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('this must not run')")
