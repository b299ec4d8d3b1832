"""Disaggregated LLM serving. What this package exports is the whole public Python API."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvferry.api import Cluster, ConfigError, KvferryError

__all__ = ["Cluster", "ConfigError", "KvferryError"]


def __getattr__(name: str) -> Any:
    # The import is late, because `python -m kvferry` loads this module while the working folder can
    # still shadow `protocol`.
    if name not in __all__:
        raise AttributeError(f"module 'kvferry' has no attribute {name!r}")
    from kvferry import api

    return getattr(api, name)
