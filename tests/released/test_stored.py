"""What a release stored or sent opens whole: it is written back with every value."""

import functools
import json
import operator

import msgspec
import pytest

import kvferry
from tests.released import interface, internals
from tests.released.compare import lost, narrowed
from tests.released.interface import read
from tests.released.takeover import SECRET, unpack


def open_config(release, name):
    return internals.parse_cluster_config(internals.read_config(release / f"configs/{name}.yaml"))


def lost_in_reopening(samples, kinds):
    old, new = {}, {}
    for name, sizes in samples.items():
        for size, text in sizes.items():
            opened = msgspec.msgpack.decode(bytes.fromhex(text), type=kinds[name])
            old[name, size] = unpack(text)
            new[name, size] = msgspec.msgpack.decode(msgspec.msgpack.encode(opened))
    return lost(old, new)


def test_config_files_open_whole(release):
    old = read(release, "configs")
    assert lost(old, {name: msgspec.to_builtins(open_config(release, name)) for name in old}) == []


def test_the_python_api_takes_every_setting(release):
    settings = read(release, "configs")["every-setting"]
    from_file = kvferry.Cluster(config=release / "configs/every-setting.yaml")
    assert kvferry.Cluster(**settings).model == from_file.model == settings["served_model_name"]


@pytest.mark.parametrize("name", ["chart-every-value", "every-setting"])
def test_an_explicit_min_remote_tokens_reaches_the_workers(release, name):
    given = read(release, "configs")[name]["min_remote_tokens"]
    assert internals.min_remote_tokens_of_a_worker(open_config(release, name)) == given


@pytest.mark.parametrize("size", ["full", "least"])
@pytest.mark.parametrize("name", ["bench", "matrix", "gsm8k"])
def test_results_open_whole(release, name, size):
    path = release / f"results/{name}-{size}.json"
    if name == "bench":
        opened = internals.load_results(path)
    else:
        opened = msgspec.json.decode(path.read_bytes(), type=internals.RESULTS[name])
    assert lost(json.loads(path.read_bytes()), msgspec.to_builtins(opened)) == []


def test_the_controllers_records_open_whole(release):
    assert lost_in_reopening(read(release, "records"), internals.RECORDS) == []
    assert narrowed(read(release, "records-schema"), interface.schema_of(internals.RECORDS)) == []


def test_old_frames_mean_the_same_or_are_refused_for_their_version(release):
    """Workers are renewed one at a time, so old and new ones of one protocol version meet."""
    wire = read(release, "wire")
    codec = internals.Codec(SECRET, functools.reduce(operator.or_, internals.MESSAGES.values()))
    frames = {
        (tag, size): bytes.fromhex(text)
        for tag, sizes in wire["frames"].items()
        for size, text in sizes.items()
    }
    if wire["version"] != internals.PROTOCOL_VERSION:
        for frame in frames.values():
            with pytest.raises(kvferry.KvferryError, match=f"protocol version {wire['version']}"):
                codec.decode(frame)
        return
    # A message's tag is its class's name, so a renamed class must set `tag=` to the old one.
    kinds = internals.MESSAGES | internals.PAYLOADS
    assert narrowed(wire["schema"], interface.schema_of(kinds)) == []
    assert lost_in_reopening(wire["payloads"], internals.PAYLOADS) == []
    untyped = internals.Codec(SECRET, dict)
    old = {key: untyped.decode(frame) for key, frame in frames.items()}
    new = {key: untyped.decode(codec.encode(codec.decode(frame))) for key, frame in frames.items()}
    assert lost(old, new) == []
