"""Options shared by the commands that talk to a running server."""

from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from protocol.admin import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE
from protocol.errors import ConfigError

DEFAULT_URL = "http://127.0.0.1:8000"
Url = Annotated[str, typer.Option("--url", "--base-url", help="The server, with or without /v1.")]
ApiKey = Annotated[str | None, typer.Option(envvar=API_KEY_VARIABLE, help="The server's key.")]
AdminKey = Annotated[
    str | None, typer.Option(envvar=ADMIN_KEY_VARIABLE, help="The server's admin key.")
]
ModelName = Annotated[str | None, typer.Option(help="By default, the first that the server lists.")]
Timeout = Annotated[float, typer.Option(min=0.001, max=1e9, help="Seconds until a request fails.")]
ResultFile = Annotated[Path | None, typer.Option(help="Save the result here, as JSON.")]


def key_header(api_key: str | None) -> dict[str, str]:
    if not (api_key := (api_key or "").rstrip()):  # A key from a file ends with a line break.
        return {}
    if not (api_key.isascii() and api_key.isprintable()):
        raise ConfigError("--api-key must be printable ASCII, with no line break")
    return {"Authorization": f"Bearer {api_key}"}


def server_root(url: str) -> str:
    full = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(full)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(f"--url must look like {DEFAULT_URL}, not {url}")
    return full.rstrip("/").removesuffix("/v1")
