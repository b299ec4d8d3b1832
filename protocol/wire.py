"""Frames of the request plane: a version byte, a keyed hash, then one named msgpack message."""

import hmac
from hashlib import blake2b
from typing import Any

import msgspec

from protocol.errors import WireError
from protocol.requests import Message

PROTOCOL_VERSION = 3
MAX_FRAME_BYTES = 64 << 20
_TAG_BYTES = 16
_HEADER_BYTES = 1 + _TAG_BYTES


class Codec:
    """Encodes any message, and decodes those of the union `accepts`."""

    def __init__(self, secret: str, accepts: Any) -> None:
        key = blake2b(secret.encode(), person=b"request plane").digest()
        self._keyed = blake2b(key=key, digest_size=_TAG_BYTES)
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(accepts)

    def encode(self, message: Message) -> bytearray:
        frame = bytearray(_HEADER_BYTES)  # The body is written behind it, and so is never copied.
        self._encoder.encode_into(message, frame, _HEADER_BYTES)
        if len(frame) > MAX_FRAME_BYTES:
            size = len(frame) - _HEADER_BYTES
            raise WireError(f"a message of {size} bytes is over the limit of {MAX_FRAME_BYTES}")
        frame[0] = PROTOCOL_VERSION
        frame[1:_HEADER_BYTES] = self._tag(memoryview(frame)[_HEADER_BYTES:])
        return frame

    def decode(self, frame: bytes | bytearray | memoryview) -> Any:
        if not _HEADER_BYTES < len(frame) <= MAX_FRAME_BYTES:
            raise WireError(f"a frame of {len(frame)} bytes is truncated or oversized")
        if frame[0] != PROTOCOL_VERSION:
            raise WireError(f"the peer speaks protocol version {frame[0]}, not {PROTOCOL_VERSION}")
        body = memoryview(frame)[_HEADER_BYTES:]
        if not hmac.compare_digest(frame[1:_HEADER_BYTES], self._tag(body)):
            raise WireError("a frame is damaged, or was not signed with this cluster's secret")
        try:
            return self._decoder.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise WireError(f"malformed message: {error}") from error

    def _tag(self, body: bytes | memoryview) -> bytes:
        keyed = self._keyed.copy()
        keyed.update(body)
        return keyed.digest()
