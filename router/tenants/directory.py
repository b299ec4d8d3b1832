"""Finds the tenant of an API key, and follows the tenants file as it changes."""

import asyncio
import logging
from collections.abc import Iterable
from hashlib import sha256

from protocol.errors import ConfigError
from router.config import RouterConfig
from router.errors import wrong_key
from router.metrics import Metrics
from router.routing.fair_share import DEFAULT_TENANT, FairShare
from router.tenants.file import TenantSettings, parse_tenants, read_bytes
from router.tenants.tenant import Tenant

logger = logging.getLogger(__name__)

POLL_S = 1.0


def key_digest(key: str) -> bytes:
    """Keys are compared by their hashes, so that the time taken says nothing about them."""
    return sha256(key.encode(errors="surrogateescape")).digest()


class TenantDirectory:
    """The tenants that the file lists, and the default one, whose key is `--api-key`."""

    def __init__(self, config: RouterConfig, fair_share: FairShare, metrics: Metrics) -> None:
        self._config, self._fair_share, self._metrics = config, fair_share, metrics
        self._tenants: dict[str, Tenant] = {}
        self._by_key: dict[bytes, Tenant] = {}
        path = config.tenants_file
        self._contents = read_bytes(path) if path else b""
        self._apply(parse_tenants(path, self._contents) if path else {})

    @property
    def shared(self) -> bool:
        return self._fair_share.shared

    def find(self, keys: Iterable[str]) -> Tenant:
        if not (self._config.api_key or self._config.tenants_file):
            return self._tenants[DEFAULT_TENANT]
        for key in keys:
            if tenant := self._by_key.get(key_digest(key)):
                return tenant
        raise wrong_key()

    async def follow_file(self) -> None:
        """Apply each change, until cancelled. A file that cannot be used changes nothing."""
        if not (path := self._config.tenants_file):
            return await asyncio.Future()
        seen, complaint = self._contents, ""
        tried: bytes | None = seen
        while True:
            await asyncio.sleep(POLL_S)
            earlier = seen
            try:
                try:
                    seen = await asyncio.to_thread(read_bytes, path)
                except ConfigError:
                    tried = None  # Whatever the file holds when it is back is news.
                    raise
                # A file that is still being written could end in the middle of a key.
                if seen == earlier != tried:
                    tried = seen
                    self._apply(await asyncio.to_thread(parse_tenants, path, seen))
                    logger.info("%s was read again", path)
                    complaint = ""
            except ConfigError as error:
                if complaint != str(error):
                    logger.error("%s. The tenants stay as they were", complaint := str(error))
                self._metrics.tenants_file_valid.set(0)

    def _apply(self, listed: dict[str, TenantSettings]) -> None:
        config = self._config
        keys = {key: name for name, settings in listed.items() for key in settings.keys}
        if config.api_key and keys.setdefault(config.api_key, DEFAULT_TENANT) != DEFAULT_TENANT:
            owner = keys[config.api_key]
            raise ConfigError(f"{config.tenants_file}: {owner} has the key of --api-key")
        if config.admin_key in keys:
            raise ConfigError(f"--admin-key is also the key of the tenant {keys[config.admin_key]}")
        listed = {DEFAULT_TENANT: TenantSettings()} | listed
        for name, settings in listed.items():
            # No name holds a slash, so no tenant can spell another's salt.
            salt = f"{name}/" if config.tenants_file else ""
            self._tenants.setdefault(name, Tenant(name, salt=salt)).settings = settings
        self._by_key = {key_digest(key): self._tenants[name] for key, name in keys.items()}
        self._fair_share.set_weights({name: listed[name].weight for name in keys.values()})
        self._metrics.tenants_file_valid.set(1)
