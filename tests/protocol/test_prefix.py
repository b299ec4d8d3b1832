"""Block hashes do not depend on how a prompt grew, or on what was hashed before."""

import random
from array import array
from hashlib import sha256
from unittest import mock

import pytest

from protocol import prefix
from protocol.prefix import RUN_TOKENS, PrefixHashes, short_hashes

TOKENS = random.Random(0).choices(range(1000), k=3 * RUN_TOKENS + 100)


def hashed(tokens, *settings):
    hashes = PrefixHashes(*settings)
    hashes.extend(tokens, len(tokens))
    return hashes.digests


def block_by_block(tokens, block, salt, lookahead):
    digests = [sha256(b"salt" + sha256(salt.encode()).digest()).digest()]
    for end in range(block, len(tokens) - lookahead + 1, block):
        packed = array("I", tokens[end - block : end + lookahead]).tobytes()
        digests.append(sha256(digests[-1] + packed).digest())
    return digests[1:]


@pytest.mark.parametrize("block", [1, 12, 16, RUN_TOKENS + 1])
@pytest.mark.parametrize("lookahead", [0, 1])
def test_remembered_runs_change_no_hash(block, lookahead):
    rewritten = [*TOKENS[:RUN_TOKENS], 1000, *TOKENS[RUN_TOKENS + 1 :]]
    for tokens, salt in (TOKENS, ""), (TOKENS, ""), (TOKENS, "other"), (rewritten, ""):
        expected = block_by_block(tokens, block, salt, lookahead)
        assert hashed(tokens, block, salt, lookahead) == expected
        growing = PrefixHashes(block, salt, lookahead)
        for length in (0, 5, RUN_TOKENS - 1, RUN_TOKENS, 2 * RUN_TOKENS + 1, len(tokens)):
            growing.extend(tokens[:length], length)
            assert growing.digests == expected[: max(0, length - lookahead) // block]


def test_a_turn_hashes_only_what_follows_the_runs_of_its_own_salt():
    def blocks_hashed(tokens, salt):
        hashes = PrefixHashes(16, salt)
        with mock.patch.object(prefix, "sha256", wraps=sha256) as counted:
            hashes.extend(tokens, len(tokens))
        return counted.call_count

    hashed(TOKENS[: 2 * RUN_TOKENS + 50], 16, "ours")
    assert blocks_hashed(TOKENS, "ours") == (RUN_TOKENS + 100) // 16
    assert blocks_hashed(TOKENS, "theirs") == len(TOKENS) // 16


def test_short_hashes_are_the_first_eight_bytes():
    digests = hashed(TOKENS[:100], 16)
    expected = [int.from_bytes(digest[:8], "little") for digest in digests]
    assert short_hashes(digests) == expected
    assert short_hashes([]) == []


def test_small_blocks_do_not_make_a_remembered_run_larger():
    with mock.patch.object(prefix, "_remembered_chain", wraps=prefix._chain) as remembered:
        hashed(TOKENS, 1)
    assert {len(prefix._chain(*call.args)) for call in remembered.call_args_list} == {128}
