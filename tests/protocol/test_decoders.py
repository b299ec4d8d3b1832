"""Every decoder of a peer's bytes, fed damaged messages of each kind that it accepts."""

import random
from functools import partial

import msgspec
import pytest
from msgspec import inspect

from protocol.admin import Drain, Scale, parse_command
from protocol.errors import ConfigError, WireError
from protocol.requests import CacheEvents, Delta, Outputs, Prefilled
from protocol.wire import Codec
from tests.protocol.test_wire import CODEC, WORKERS_ACCEPT, signed
from transport.backends.mapped import IpcOffer, ShmOffer
from transport.backends.mori_engine import MoriOffer
from transport.backends.tcp import TcpOffer
from transport.link import decode
from transport.process import Process

ROUTERS_ACCEPT = Outputs | CacheEvents
ROUTERS_CODEC = Codec("secret", ROUTERS_ACCEPT)
# What it accepts, in which format, and the decoder.
DECODERS = {
    "worker": (WORKERS_ACCEPT, msgspec.msgpack, lambda body: CODEC.decode(signed(body))),
    "router": (ROUTERS_ACCEPT, msgspec.msgpack, lambda body: ROUTERS_CODEC.decode(signed(body))),
    "scale": (Scale, msgspec.json, partial(parse_command, "scale")),
    "drain": (Drain, msgspec.json, partial(parse_command, "drain")),
} | {
    kind.__name__: (kind, msgspec.msgpack, partial(decode, kind=kind))
    for kind in (Process, TcpOffer, ShmOffer, IpcOffer, MoriOffer)
}
# A length that promises four billion entries, and nesting deeper than the stack.
TRAPS = [b"\xdd\xff\xff\xff\xff", b"\x81\xa1x" + b"\x91" * 100_000, b'{"x":' + b"[" * 100_000]
PLAIN = {
    inspect.IntType: 1,
    inspect.FloatType: 1.0,
    inspect.BoolType: True,
    inspect.StrType: "é",
    inspect.BytesType: bytes(16),
    inspect.ByteArrayType: bytes(16),
    inspect.NoneType: None,
}


def example(kind, draws):
    """A value of that type, as builtins."""
    match kind:
        case inspect.StructType(fields=fields, tag_field=tag_field, tag=tag):
            values = {tag_field: tag} if tag_field else {}
            values |= {field.encode_name: example(field.type, draws) for field in fields}
            return list(values.values()) if kind.array_like else values
        case inspect.UnionType(types=types):
            return example(draws.choice(types), draws)
        case inspect.LiteralType(values=values):
            return draws.choice(values)
        case inspect.CollectionType(item_type=item):
            return [example(item, draws) for _ in range(draws.randint(1, 2))]
        case inspect.TupleType(item_types=items):
            return [example(item, draws) for item in items]
        case inspect.DictType(key_type=key, value_type=value):
            return {example(key, draws): example(value, draws)}
    return PLAIN[type(kind)]


def damage(body, draws):
    body = bytearray(body)
    for _ in range(draws.randint(0, 3)):
        place = draws.randrange(len(body) + 1)
        body[place : place + draws.choice([0, 1, 1, 1, 4, 999])] = draws.randbytes(1)
    return bytes(body)


@pytest.mark.parametrize(
    "event", [Prefilled(request_id=1, cached_tokens=-1), Delta(request_id=1, token_ids=[-1])]
)
def test_a_negative_count_or_token_never_reaches_a_reply(event):
    with pytest.raises(WireError, match="malformed"):
        ROUTERS_CODEC.decode(ROUTERS_CODEC.encode(Outputs(events=[event])))


@pytest.mark.parametrize("rounds", [1000, pytest.param(200_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", DECODERS)
def test_damage_gives_a_message_or_a_refusal(name, rounds):
    accepts, form, decoder = DECODERS[name]
    draws, kind, refused = random.Random(name), inspect.type_info(accepts), 0
    examples = [form.encode(example(kind, draws)) for _ in range(200)]
    for body in [*TRAPS, *(damage(draws.choice(examples), draws) for _ in range(rounds))]:
        try:
            decoder(body)
        except (WireError, ConfigError):
            refused += 1
    assert 0.3 * rounds < refused < 0.9 * rounds
