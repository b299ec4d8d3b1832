"""Keeps a controller's records in Ray's head, where they last exactly as long as the workers."""

import secrets
from typing import Any, TypeVar

import msgspec
import ray
from ray.experimental import internal_kv

T = TypeVar("T")


class SupersededError(Exception):
    """A newer controller owns the store.

    This is not a KvferryError, so that no handler mistakes it for a worker's failure.
    """


class StateStore:
    """Reads and writes records in Ray's key-value store. Only the newest controller may write."""

    def __init__(self) -> None:
        self._owner = secrets.token_bytes(16)
        internal_kv._internal_kv_put(_key("owner"), self._owner)

    def check_owned(self) -> None:
        if internal_kv._internal_kv_get(_key("owner")) != self._owner:
            raise SupersededError

    def read(self, name: str, kind: type[T]) -> T | None:
        data = internal_kv._internal_kv_get(_key(name))
        return msgspec.msgpack.decode(data, type=kind) if data else None

    def write(self, name: str, record: Any) -> None:
        self.check_owned()
        internal_kv._internal_kv_put(_key(name), msgspec.msgpack.encode(record))


def erase_state() -> None:
    internal_kv._internal_kv_del(_key(""), del_by_prefix=True)


def _key(name: str) -> str:
    return f"kvferry/{ray.get_runtime_context().namespace}/{name}"
