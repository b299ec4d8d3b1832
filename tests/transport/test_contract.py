"""What every back end promises, between real processes. The software RDMA rig runs it on `mori`."""

import signal
from typing import ClassVar

import numpy as np
import pytest
from msgspec.structs import replace

from protocol.config import TransportConfig
from protocol.errors import TransportError, WireError
from protocol.kv_transfer.offer import Offer
from protocol.layout import KVCacheGroup, PageRows, PoolLayout
from tests.transport.peers import Ends, eventually
from transport.peer import pair
from transport.spans import page_spans

LAYOUT = PoolLayout(
    (KVCacheGroup(name="kv", heads=2, layers=4, parts=2, row_bytes=256, rows_per_page=16),), (64,)
)


def scattered_spans(pool_bytes, count, seed):
    """Unaligned, of all sizes, and with gaps between their targets."""
    draws = np.random.default_rng(seed)
    edges = np.sort(draws.choice(pool_bytes, 2 * count, replace=False))
    lengths = edges[1::2] - edges[::2]
    spans = np.column_stack([draws.integers(0, pool_bytes - lengths), edges[::2], lengths])
    return draws.permutation(spans)


def after_writing(source, target, spans):
    for start, to, length in spans:
        target[to : to + length] = source[start : start + length]
    return target


class Contract:
    backend: str
    pool_bytes = 20_000_003
    environments = ({}, {})
    settings: ClassVar = {"timeout_s": 200}

    @pytest.fixture(scope="class")
    @classmethod
    def ends(cls):
        config = TransportConfig(backend=cls.backend, **cls.settings)
        ends = Ends(cls.pool_bytes, 0 if issubclass(cls, OnGpu) else None, config, cls.environments)
        yield ends
        ends.close()

    @pytest.fixture(autouse=True)
    def paired(self, ends):
        self.writer, self.target = ends.get()
        self.writer.fill(1)
        self.target.fill(2)
        self.pairing, backend, _ = pair(self.writer, self.target)
        assert backend == self.backend
        yield
        if self.writer.alive:
            self.writer.close_link()
        if self.target.alive:
            self.target.on_endpoint("forget", self.pairing)

    @property
    def maps_the_pool(self):
        return self.backend in ("shm", "ipc")

    def assert_whole_pool_moves(self, writer, target):
        assert writer.digest() != target.digest()
        writer.send_pool()
        assert writer.digest() == target.digest()

    def test_a_whole_pool_moves_byte_for_byte(self):
        self.assert_whole_pool_moves(self.writer, self.target)

    @pytest.mark.parametrize("count", [3, 2500])
    def test_scattered_spans_land_and_nothing_else_changes(self, count):
        spans = scattered_spans(self.pool_bytes, count, seed=count)
        expected = after_writing(self.writer.contents(), self.target.contents(), spans)
        self.writer.write(spans.tolist())
        assert np.array_equal(self.target.contents(), expected)

    def test_spans_land_from_the_host_tier_too(self):
        tier, spans = self.writer.contents()[::-1], scattered_spans(self.pool_bytes, 40, seed=1)
        expected = after_writing(tier, self.target.contents(), spans)
        self.writer.write_from_tier(tier.tobytes(), spans.tolist())
        assert np.array_equal(self.target.contents(), expected)

    def test_many_writes_in_flight_and_empty_ones(self):
        spans = scattered_spans(self.pool_bytes, 60, seed=0)
        expected = after_writing(self.writer.contents(), self.target.contents(), spans)
        self.writer.write([], [[5, 5, 0]], *(part.tolist() for part in np.split(spans, 30)))
        assert np.array_equal(self.target.contents(), expected)

    def test_pages_have_the_same_checksums_where_they_land(self):
        rows, pages = [PageRows(9, 5, 11), PageRows(63, 16, 16), PageRows(0, 32, 3)], [30, 1, 62]
        landed = [replace(listed, page=page) for listed, page in zip(rows, pages, strict=True)]
        sent = self.writer.checksums(LAYOUT, [rows])
        assert self.target.checksums(LAYOUT, [landed]) != sent
        self.writer.write(page_spans(LAYOUT, LAYOUT, 0, rows, pages).tolist())
        assert self.target.checksums(LAYOUT, [landed]) == sent

    def test_spans_outside_either_pool_are_refused_whole(self):
        before, end, most = self.target.digest(), self.pool_bytes, 2**63 - 1
        for bad in (
            [-1, 0, 1],
            [0, -1, 1],
            [0, 0, -1],
            [end, 0, 1],
            [0, end - 1, 2],
            [1, most, most],
        ):
            with pytest.raises(WireError, match="outside"):
                self.writer.write([[0, 0, 64], bad])
        assert self.target.digest() == before
        self.assert_whole_pool_moves(self.writer, self.target)

    def test_junk_is_refused(self):
        for junk in (b"", b"\xc1", b"\x81\xa3pid\x00", b"\x91" * 5000):
            with pytest.raises(WireError):
                self.target.on_endpoint("offer", "junk", junk)
            with pytest.raises(TransportError, match="malformed"):
                self.writer.connect([Offer(self.backend, junk)])
        with pytest.raises(WireError):
            self.target.on_endpoint("use", "nobody", self.backend)

    def test_a_target_can_write_back(self):
        pairing, _, _ = pair(self.target, self.writer)
        self.assert_whole_pool_moves(self.target, self.writer)
        self.target.close_link()
        self.writer.on_endpoint("forget", pairing)

    def test_a_closed_link_writes_nothing_and_unmaps_the_pool(self):
        before = self.target.digest()
        self.writer.close_link()
        with pytest.raises(TransportError, match="closed"):
            self.writer.send_pool()
        assert self.target.digest() == before
        if self.backend == "shm":
            eventually(lambda: self.writer.mapped_pools() == 1)

    def test_a_forgotten_writer_pairs_again(self):
        self.writer.close_link()
        self.target.on_endpoint("forget", self.pairing)
        assert self.target.on_endpoint("fence", self.pairing)
        self.pairing, _, _ = pair(self.writer, self.target)
        self.assert_whole_pool_moves(self.writer, self.target)

    def test_nothing_lands_after_a_fence_though_the_writer_froze_in_mid_write(self):
        self.writer.start_flood()
        sent = self.writer.digest()
        eventually(lambda: self.target.digest() == sent)
        self.writer.process.send_signal(signal.SIGSTOP)
        eventually(lambda: self.target.on_endpoint("fence", self.pairing))
        self.target.fill(3)
        reused = self.target.digest()

        if self.maps_the_pool:
            assert self.writer.process.poll() == -signal.SIGKILL
        else:
            self.writer.process.send_signal(signal.SIGCONT)
            assert "link is broken" in eventually(self.writer.flood_error)
            with pytest.raises(TransportError, match="link is broken"):
                self.writer.send_pool()
        assert self.target.digest() == reused
        assert self.target.on_endpoint("stats")["writers"] == 0

        if self.writer.alive:
            self.pairing, _, _ = pair(self.writer, self.target)
            self.assert_whole_pool_moves(self.writer, self.target)

    def test_a_killed_target_is_never_a_hang(self):
        self.writer.send_pool()
        self.target.process.kill()
        self.target.process.wait()
        if self.backend == "shm":
            self.writer.send_pool()  # into memory that only the link keeps alive
            self.writer.close_link()
            eventually(lambda: self.writer.mapped_pools() == 1)
        elif self.backend == "ipc":
            self.writer.send_pool()
            taken = self.writer.free_gpu_bytes()
            self.writer.close_link()
            eventually(lambda: self.writer.free_gpu_bytes() >= taken + self.pool_bytes)
        else:
            with pytest.raises(TransportError, match="link is broken"):
                self.writer.send_pool()


class OnGpu:
    def test_a_write_waits_for_its_step_and_the_host_does_not(self):
        assert self.writer.write_behind_a_step(7)
        assert (self.target.contents() == 7).all()


class TestTcp(Contract):
    backend = "tcp"


class TestShm(Contract):
    backend = "shm"


@pytest.mark.gpu
class TestIpc(Contract, OnGpu):
    backend = "ipc"


@pytest.mark.gpu
class TestTcpBetweenGpus(Contract, OnGpu):
    backend = "tcp"
