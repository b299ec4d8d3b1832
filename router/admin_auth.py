"""The tokens that authorize admin commands. A client sends them, and the router checks them.

In a cluster with a `--control-address`, the command needs the cluster's `KVFERRY_SECRET`, and may
come from anywhere, as through `kubectl port-forward`. What it sends is derived from the secret and
opens only these routes, but can be replayed: use TLS or a trusted network. Otherwise the command
must come over loopback from the user that started the router, with the API key if there is one. It
proves who sent it with `~/.cache/kvferry/admin_token`, which the first command makes, and which is
sent only to loopback addresses. Anything else is a 403, so a reverse proxy or a web page cannot use
them.

`--admin-key` (or `KVFERRY_ADMIN_KEY`, or the chart's `secrets.admin`) opens them and `/v1/cluster`
from anywhere, and takes the place of the user's token. The commands take the same flag and
variable.
"""

import contextlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path

from protocol.admin import ADMIN_HEADER, SECRET_VARIABLE, USER_HEADER

# The path is expanded on import, because `kvferry serve` later gives Ray another HOME.
USER_TOKEN_FILE = Path(os.path.expanduser("~/.cache/kvferry/admin_token"))


def admin_token(secret: str) -> str:
    # The token is sent unencrypted, so it must not reveal the secret, which other ports use too.
    return hmac.new(secret.encode(errors="surrogateescape"), b"admin routes", "sha256").hexdigest()


def user_token() -> str:
    """Return the token that proves a command to be this user's, or "" if there is none yet.

    Coming over loopback is no such proof, because proxies and browsers use loopback too.
    """
    try:
        return USER_TOKEN_FILE.read_bytes().hex()
    except OSError:
        return ""


def admin_headers() -> dict[str, str]:
    """Return every token that is available here. The router says so if it needs another."""
    if not user_token():
        with contextlib.suppress(OSError):
            USER_TOKEN_FILE.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=USER_TOKEN_FILE.parent, buffering=0) as private:
                private.write(secrets.token_bytes(32))
                os.link(private.name, USER_TOKEN_FILE)  # If two commands race, the first wins.
    secret = os.environ.get(SECRET_VARIABLE)
    return {USER_HEADER: user_token(), ADMIN_HEADER: admin_token(secret) if secret else ""}
