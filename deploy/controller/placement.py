"""What a worker asks of Ray, and whether a cluster's nodes can give it. Needs no Ray."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from protocol.cluster import ROLES, ClusterConfig, PoolConfig
from protocol.config import Role
from protocol.errors import ConfigError

Resources = dict[str, float]
Sizes = dict[Role, int]

# This is enough to keep workers off a head that offers no CPU, and little enough for a laptop.
_CPU_RESERVATION = 0.01


class GroupSpec(Struct, frozen=True, kw_only=True):
    """What one worker's placement group asks of Ray."""

    bundle: Resources  # Each rank reserves these resources.
    ranks: int
    one_node: bool
    avoid: list[str]  # These are the ids of the cordoned nodes.
    ranks_per_node: int = 0  # If set, each run of so many ranks gets another node.

    @property
    def reserves_gpus(self) -> bool:
        return self.bundle.get("GPU") == 1


def may_grow(config: ClusterConfig, role: Role) -> bool:
    """Return whether Ray may add nodes. Ray does not say, so `max_workers` is taken as a yes."""
    return bool(config.ray_address and config.pool(role).max_workers)


def gpu_reservation(config: ClusterConfig, sizes: Sizes, nodes: Sequence[Resources]) -> float:
    """Return how much of a GPU each rank reserves. Below 1, the controller assigns the GPUs."""
    if config.device == "cpu" or not config.ray_address:
        return 0  # A Ray that we started has no other users, and its ranks may outnumber its GPUs.
    cards = [int(node["GPU"]) for node in nodes if node.get("GPU")]
    ranks = sum(sizes[role] * config.pool(role).ranks for role in ROLES)
    fixed = not any(may_grow(config, role) or config.pool(role).ray_resource for role in ROLES)
    # A worker that spans nodes waits for more of them, and must not share the first one's GPUs.
    spans = any(pool.ranks_together < pool.ranks for pool in map(config.pool, ROLES))
    if fixed and not spans and len(cards) == 1 and cards[0] < ranks:
        return math.floor(1e4 / math.ceil(ranks / cards[0])) / 1e4
    return 1


def request(
    pool: PoolConfig, gpu: float, nodes: Sequence[Resources], avoid: list[str]
) -> GroupSpec:
    bundle = {"CPU": _CPU_RESERVATION}
    if gpu:
        bundle["GPU"] = gpu
    if pool.ray_resource:
        bundle[pool.ray_resource] = 1
    if (each := pool.ranks_per_node) and each < pool.ranks:
        return GroupSpec(
            bundle=bundle, ranks=pool.ranks, one_node=False, avoid=avoid, ranks_per_node=each
        )
    one_node = bool(each) or any(_room(node, bundle) >= pool.ranks for node in nodes)
    # If no node has room for a rank yet, ask for a single node, since one may still join.
    one_node = one_node or not any(_room(node, bundle) for node in nodes)
    return GroupSpec(bundle=bundle, ranks=pool.ranks, one_node=one_node, avoid=avoid)


def describe(wanted: GroupSpec) -> str:
    parts = [f"{n:g} {name}" for name, n in wanted.bundle.items() if name != "CPU"] or ["a CPU"]
    each = f" for each of {wanted.ranks} ranks" if wanted.ranks > 1 else ""
    spread = f", {wanted.ranks_per_node} to a node" if wanted.ranks_per_node else ""
    return " and ".join(parts) + each + spread


def fits(requests: Mapping[Role, GroupSpec], sizes: Sizes, nodes: Sequence[Resources]) -> bool:
    left = [dict(node) for node in nodes]
    for role in sorted(requests, key=lambda r: (-len(requests[r].bundle), -requests[r].ranks)):
        wanted = requests[role]
        ranks = sizes[role] * wanted.ranks
        together = wanted.ranks if wanted.one_node else wanted.ranks_per_node or 1
        most = sizes[role] * wanted.ranks_per_node or ranks
        for node in left:
            placed = min(ranks, most, _room(node, wanted.bundle) // together * together)
            ranks -= placed
            for name, amount in wanted.bundle.items():
                node[name] = node.get(name, 0) - placed * amount
        if ranks:
            return False
    return True


def check_fits(
    requests: Mapping[Role, GroupSpec], sizes: Sizes, nodes: Sequence[Resources]
) -> None:
    """Refuse sizes that exceed the nodes' totals. Resources in use count, as they may be freed."""
    if fits(requests, sizes, nodes):
        return
    needs = [f"{sizes[r]} {r} with {describe(requests[r])}" for r in requests if sizes[r]]
    names = sorted({name for wanted in requests.values() for name in wanted.bundle})
    has = [f"{sum(node.get(name, 0) for node in nodes):g} {name}" for name in names]
    options = filter(None, (way(requests, sizes, nodes) for way in (_fewer_workers, _fewer_ranks)))
    advice = ", or ".join(options)
    raise ConfigError(
        f"Ray cannot place the workers ({'; '.join(needs)}): its usable nodes have "
        f"{', '.join(has)}. {f'There is room for {advice}' if advice else 'No size would fit'}"
    )


def _fewer_workers(
    requests: Mapping[Role, GroupSpec], sizes: Sizes, nodes: Sequence[Resources]
) -> str:
    fewer = {
        role: min(sizes[role], sum(_room(node, wanted.bundle) for node in nodes) // wanted.ranks)
        for role, wanted in requests.items()
    }
    while not fits(requests, fewer, nodes):
        fewer[max(fewer, key=fewer.__getitem__)] -= 1
    return " ".join(f"--{role} {n}" for role, n in fewer.items()) if fewer.get("decode", 1) else ""


def _fewer_ranks(
    requests: Mapping[Role, GroupSpec], sizes: Sizes, nodes: Sequence[Resources]
) -> str:
    for most in range(max(wanted.ranks for wanted in requests.values()) - 1, 0, -1):
        smaller = {role: replace(r, ranks=min(r.ranks, most)) for role, r in requests.items()}
        if fits(smaller, sizes, nodes):
            return f"these workers with a TP x DP of at most {most}"
    return ""


def _room(node: Resources, bundle: Resources) -> int:
    return min(int(node.get(name, 0) / amount + 1e-6) for name, amount in bundle.items())
