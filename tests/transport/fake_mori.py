"""A stand-in for `mori.io` in one process. As in MORI, queue pairs are made at a key's first use,
stay failed once they fail, and last as long as their engine. The rig checks the same on MORI.
"""

import ctypes
import itertools
from types import SimpleNamespace

import msgspec


class Descriptor(msgspec.Struct, array_like=True):
    key: str
    port: int
    address: int = 0
    size: int = 0
    gpu: int = -1
    host = "127.0.0.1"

    def pack(self):
        return msgspec.msgpack.encode(self)

    @classmethod
    def unpack(cls, packed):
        return msgspec.msgpack.decode(packed, type=cls)


def status(problem="", ended=True):
    return SimpleNamespace(
        Failed=lambda: bool(problem), InProgress=lambda: not ended, Message=lambda: problem
    )


class FakeMori:
    EngineDesc = MemoryDesc = Descriptor
    IOEngineConfig = staticmethod(lambda host, port: None)
    RdmaBackendConfig = SimpleNamespace
    BackendType = SimpleNamespace(RDMA=0)
    MemoryLocationType = SimpleNamespace(CPU=0, GPU=1)
    StatusCode = SimpleNamespace(SUCCESS=0)

    def __init__(self, current_nic):
        self.engines, self._ports, self.current_nic = {}, itertools.count(1), current_nic
        # By the two NICs: "lost" packets, "silence" with no end, or "no route" after the target
        # has made its queue pairs. With "no control", only new sessions fail.
        self.faults = {}
        self.down = set()

    def IOEngine(self, key, _):
        return Engine(self, key, next(self._ports))

    def queue_pairs(self):
        return sum(engine.queue_pairs for engine in self.engines.values())


class Engine:
    def __init__(self, fabric, key, port):
        self._fabric, self._own, self.nic = fabric, Descriptor(key, port), fabric.current_nic()
        self.queue_pairs, self._works, self._sessions = 0, {}, set()

    def create_backend(self, _, settings):
        if self.nic in self._fabric.down:
            raise RuntimeError("no active RDMA device on this host")
        self._fabric.engines[self._own.port], self._each = self, settings.qp_per_transfer

    def remove_backend(self, _):
        del self._fabric.engines[self._own.port]

    def get_engine_desc(self):
        return self._own

    def register_memory(self, address, size, gpu, _):
        return Descriptor(self._own.key, self._own.port, address, size, gpu)

    register_remote_engine = deregister_memory = lambda *_: None

    def write(self, local, start, remote, to, size, _):
        return self._post(local, remote, [(remote.address + to, local.address + start, size)])

    def read(self, local, to, remote, start, size, _):
        return self._post(local, remote, [(local.address + to, remote.address + start, size)])

    def batch_write(self, *columns):
        return [
            self.write(local, start, remote, to, size, uid)
            for local, starts, remote, targets, sizes, uid in zip(*columns, strict=True)
            for start, to, size in zip(starts, targets, sizes, strict=True)
        ]

    def wait_all(self, statuses, _):
        return int(any(each.Failed() or each.InProgress() for each in statuses))

    def _post(self, local, remote, copies):
        target = self._fabric.engines.get(remote.port)
        fault = self._fabric.faults.get((self.nic, target.nic)) if target else "lost"
        connection = remote.key, local.gpu
        if (session := (remote.key, local.address, remote.address)) not in self._sessions:
            if not target or fault == "no control":
                raise RuntimeError("connect: Connection refused")
            if connection not in self._works:
                target.queue_pairs += self._each
                if fault == "no route":
                    raise RuntimeError("ibv_modify_qp(RTR) failed")
                self.queue_pairs += self._each
                self._works[connection] = True
            self._sessions.add(session)
        if fault == "silence":
            return status(ended=False)
        self._works[connection] &= fault in (None, "no control")
        if not self._works[connection]:
            return status("transport retry counter exceeded")
        for copy in copies:
            ctypes.memmove(*copy)
        return status()
