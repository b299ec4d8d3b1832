"""Small traces in the published formats, and the prefix that two prompts share."""

import json

from tests.support import shared_data


def request(length, hash_ids, out=2, **fields):
    return {"type": "n", "in": length, "out": out, "hash_ids": list(hash_ids)} | fields


def subagent(*requests, **fields):
    return {"type": "subagent", "status": "completed", "requests": list(requests)} | fields


def recording(*requests, name="a", block_size=8, scope="local"):
    return {"id": name, "block_size": block_size, "hash_id_scope": scope, "requests": requests}


def growing(name, turns, step=32):
    """Each turn adds `step` tokens to the one before."""
    lengths = range(step, step * turns + 1, step)
    return recording(*(request(n, range(n // 8)) for n in lengths), name=name)


def arrival(timestamp, length, hash_ids, out=2):
    lengths = {"input_length": length, "output_length": out}
    return {"timestamp": timestamp, **lengths, "hash_ids": list(hash_ids)}


def sharegpt(*messages):
    return {"id": "x", "conversations": [{"from": who, "value": text} for who, text in messages]}


def save(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def published(name):
    return shared_data.published(f"traces/{name}")


def shared_prefix(a, b):
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
