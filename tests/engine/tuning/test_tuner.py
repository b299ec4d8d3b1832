"""The search and the table, with launches that are plain functions."""

import json
import logging
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from engine.kernels.launch import triton
from engine.tuning.tuner import Tuner
from hardware.platform import Platform, resolve
from hardware.tiles import MAX_FILE_BYTES, TileTable, TunedTile, write_tiles
from kvferry.cli.tune import engines_to_tune
from protocol.cluster import parse_cluster_config
from protocol.config import EngineConfig
from protocol.errors import ConfigError

MI355X = Platform("rocm", "MI355X", 0, "gfx950")
CHOICES = {"rows": (16, 32, 64, 128), "warps": (2, 4, 8)}


class Tile(NamedTuple):
    rows: int = 16
    warps: int = 4
    depth: int = 7


def search(cost, wrong=(), too_large=()):
    """Tunes a kernel that adds 1 to its output, and returns the result and that output."""
    out, ran = torch.full((3, 4), 5.0), []

    def run(tile):
        if tile in too_large:
            raise triton.OutOfResources(2, 1, "shared memory")
        ran.append(tile)
        out[: 2 if tile in wrong else 3] += 1

    tuner = Tuner({}, tolerance=1e-4)
    tuner.on_tuned = mock.Mock()
    with mock.patch("engine.tuning.tuner.microseconds", lambda launch: launch() or cost(ran[-1])):
        tuner.launch("add", Tile(), CHOICES, run, out)
    return tuner.tuned["add"], out


def falling(tile):
    return 1024 / tile.rows / tile.warps


def test_the_search_walks_to_the_fastest_tile_and_leaves_the_output_as_one_launch_would():
    tuned, out = search(falling)
    assert tuned == TunedTile({"rows": 128, "warps": 8}, 1, 16)
    assert out.unique().tolist() == [6]


def test_a_gain_within_the_noise_keeps_the_default():
    tuned, _ = search(lambda tile: 100 if tile == Tile() else 99)
    assert tuned.tile == {"rows": 16, "warps": 4}


def test_a_tile_that_is_wrong_or_does_not_fit_is_never_chosen(caplog):
    with caplog.at_level(logging.WARNING):
        tuned, _ = search(falling, wrong=[Tile(128, 8)], too_large=[Tile(128, 4)])
    assert tuned.tile == {"rows": 64, "warps": 8}
    assert "rows=128, warps=8, depth=7) gives another result" in caplog.text


def launched_with(table, key="add"):
    run = mock.Mock()
    table.launch(key, Tile(), CHOICES, run, None)
    return run.call_args.args[0]


def loaded(path, platform=MI355X):
    return resolve(EngineConfig(folder="", memory_bytes=1, tuned_tiles=str(path)), platform).tiles


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "tiles.json"
    write_tiles(path, MI355X.card, triton.__version__, {"add": TunedTile({"rows": 64}, 1, 2)})
    return path


def test_a_worker_launches_tuned_tiles_and_counts_those_it_lacks(table):
    tiles = loaded(table)
    assert (launched_with(tiles), launched_with(tiles, "other")) == (Tile(rows=64), Tile())
    assert tiles.coverage() == (1, 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_that_was_saved_on_windows_loads(table, encoding):
    table.write_text(table.read_text(), encoding=encoding, newline="\r\n")
    assert launched_with(loaded(table)) == Tile(rows=64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"card": "MI300X (gfx942)"}, r"tuned on MI300X \(gfx942\) .* this is MI355X \(gfx950\)"),
        ({"triton": "2.0.0"}, f"with Triton 2.0.0, but .* with Triton {triton.__version__}"),
        ({"version": 2, "tiles": None}, "has version 2, but this kvferry reads 1"),
        ({"tiles": []}, r"cannot read the tuned tiles in .*tiles.json: .*\$.tiles"),
        ({"card": "x" * MAX_FILE_BYTES}, "is over 1,048,576 bytes"),
    ],
)
def test_a_table_that_does_not_suit_is_refused_by_name(table, change, message):
    table.write_text(json.dumps(json.loads(table.read_text()) | change))
    with pytest.raises(ConfigError, match=message):
        loaded(table)


def test_a_missing_table_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"No such file.*absent.json"):
        loaded(tmp_path / "absent.json")


@pytest.mark.parametrize("fields", [{"rows": 48}, {"depth": 1}])
def test_a_tile_that_the_kernel_does_not_offer_is_never_launched(fields):
    with pytest.raises(ConfigError, match="the tuned tile of 'add' cannot have"):
        launched_with(TileTable({"add": TunedTile(fields, 1, 1)}))


def test_each_different_role_is_tuned_once_with_random_weights():
    def sizes(**pools):
        config = parse_cluster_config({"model": "m", "tuned_tiles": "earlier.json", **pools})
        engines = engines_to_tune(config, Path("m"))
        assert all(e.load_format == "dummy" and not isinstance(e.tuned_tiles, str) for e in engines)
        return [(engine.parallel.tp, engine.parallel.dp) for engine in engines]

    assert sizes() == [(1, 1)]
    assert sizes(prefill={"tp": 4}, decode={"dp": 8}) == [(4, 1), (1, 8)]
    assert sizes(prefill={"workers": 0}, decode={"dp": 8}) == [(1, 8)]
