import msgspec
import pytest

from decode_worker.role import DecodeRole
from kv_connector.connector import KVConnector
from protocol.errors import WireError
from protocol.kv_transfer.handoff import Grant, TargetRows, TransferRequest
from protocol.requests import (
    LOWEST_LOGPROB,
    Cancel,
    Generate,
    Logprobs,
    PromptLogprobs,
    SamplingParams,
)
from protocol.wire import MAX_FRAME_BYTES, PROTOCOL_VERSION, Codec
from tests.support.logprobs import packed

WORKERS_ACCEPT = DecodeRole.ACCEPTS | KVConnector.ACCEPTS
CODEC = Codec("secret", WORKERS_ACCEPT)
GENERATE = Generate(
    request_id=1,
    prompt=bytes(range(12)),
    sampling=SamplingParams(max_tokens=4, temperature=0.5, logit_bias={7: 1.0}, grammar="é"),
)
GRANT = Grant(
    pairing="d/1",
    attempt=3,
    oldest_open=2,
    request=TransferRequest(tokens=bytes(range(8)), targets=[TargetRows(0, 1, [5])]),
)


def signed(body):
    """As a peer that knows the secret but is otherwise broken would send it."""
    return bytes([PROTOCOL_VERSION]) + CODEC._tag(body) + body


@pytest.mark.parametrize("message", [GENERATE, GRANT])
def test_a_message_survives_the_wire_and_no_damage_to_it_does(message):
    frame = CODEC.encode(message)
    assert CODEC.decode(frame) == message
    for place in range(len(frame)):
        flipped = frame[:place] + bytes([frame[place] ^ 1]) + frame[place + 1 :]
        for damaged in (frame[:place], flipped):
            with pytest.raises(WireError):
                CODEC.decode(damaged)


def test_the_secret_is_demanded_and_never_sent():
    frame = Codec("another", Cancel).encode(Cancel(request_id=1))
    assert b"another" not in frame
    with pytest.raises(WireError, match="secret"):
        CODEC.decode(frame)


def test_another_version_is_named():
    with pytest.raises(WireError, match=f"protocol version 9, not {PROTOCOL_VERSION}"):
        CODEC.decode(b"\x09" + CODEC.encode(GRANT)[1:])


def test_an_oversized_frame_is_refused_in_both_directions():
    with pytest.raises(WireError, match="oversized"):
        CODEC.decode(bytes(MAX_FRAME_BYTES + 1))
    with pytest.raises(WireError, match="over the limit"):
        CODEC.encode(msgspec.structs.replace(GENERATE, cache_salt="x" * MAX_FRAME_BYTES))


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": [1]},
        {"emitted": [-1]},
        {"emitted": [1 << 31]},
        {"choices": []},
        {"choices": list(range(129))},
        {"sampling": {"max_tokens": 1, "temperature": float("nan")}},
        {"sampling": {"max_tokens": 1, "top_p": 0.0}},
        {"sampling": {"max_tokens": 1, "logit_bias": {1: float("inf")}}},
        {"type": "Outputs"},
    ],
)
def test_values_out_of_range_never_reach_a_worker(change):
    fields = msgspec.to_builtins(GENERATE, builtin_types=[bytes])
    assert CODEC.decode(signed(msgspec.msgpack.encode(fields))) == GENERATE
    with pytest.raises(WireError, match="malformed"):
        CODEC.decode(signed(msgspec.msgpack.encode(fields | change)))


def test_prompt_logprobs_cross_whole_or_are_refused():
    entries = [Logprobs(-i / 8, [i, 1 << 20], [-0.5, LOWEST_LOGPROB], i + 1) for i in range(5)]
    sent = PromptLogprobs()
    sent.extend(packed(entries[:2]))
    sent.extend(packed(entries[2:]))
    received = msgspec.msgpack.decode(msgspec.msgpack.encode(sent), type=PromptLogprobs)
    assert len(received) == 5 and list(received) == entries
    sent.packed.pop()
    with pytest.raises(msgspec.ValidationError, match="end in the middle"):
        msgspec.msgpack.decode(msgspec.msgpack.encode(sent), type=PromptLogprobs)


def test_a_prompt_that_ends_inside_a_token_id_is_refused():
    encoded = msgspec.msgpack.encode({"tokens": bytes(7), "targets": []})
    with pytest.raises(msgspec.ValidationError, match="7 bytes are no whole number"):
        msgspec.msgpack.decode(encoded, type=TransferRequest)
