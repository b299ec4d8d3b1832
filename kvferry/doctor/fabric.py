"""Tests the paths between GPUs, and says which NIC or rail is to blame for those that fail."""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing

from msgspec.structs import replace

from kvferry.doctor.verdict import Verdict, transfer_verdict
from protocol.cluster import ClusterConfig
from protocol.config import TransportConfig
from transport.child import Child
from transport.peer import TIMEOUT_S
from transport.survey import End, Outcome, gpu_ordinals, survey, used_paths

HERE = ""  # This machine's node needs no name.
SAME_RAIL = "Set `same_rail: true`, and give both pools the same TP and DP."
BAD_RAIL = "Check that NIC's link, address and GID index, its cable, and its port on the switch."


def survey_here(
    config: TransportConfig, cluster: ClusterConfig | None, gpus: int, nbytes: int
) -> list[Outcome]:
    """Have each GPU's NIC write to itself, and to those of other workers on this machine."""
    paths = [(End(HERE, gpu), End(HERE, gpu, twin=True)) for gpu in gpu_ordinals(gpus)]
    if config.backend == "mori":  # Otherwise workers on one machine map each other's pools.
        paths += used_paths({HERE: gpus}, cluster)
    settings = replace(config, backend="mori"), "127.0.0.1", secrets.token_hex(16)
    with ExitStack() as stack:

        def open_end(end: End) -> Child:
            peer = stack.enter_context(closing(Child("transport.peer", TIMEOUT_S)))
            peer.call("open", nbytes, end.gpu, *settings)
            return peer

        return survey(paths, open_end, nbytes)


def judge(outcomes: Sequence[Outcome], configured: bool) -> Iterator[Verdict]:
    """`configured` says that a cluster's config uses all of these paths."""
    crossing = [each for each in outcomes if each.writer.gpu != each.target.gpu]
    isolated = bool(crossing) and not _any_works(crossing) and _any_works(outcomes)
    along = [each for each in outcomes if each.writer.gpu == each.target.gpu]

    by_nodes = defaultdict(list)
    for each in outcomes:
        by_nodes[each.writer.node, each.target.node].append(each)
    for (writer, target), tested in by_nodes.items():
        name = "mori" if writer == HERE else f"{writer} -> {target}"
        yield _summary(name, tested, may_cross=configured or not isolated)

    if isolated:
        detail = "they are isolated: a GPU reaches only the GPUs of its own number"
        yield Verdict("rails", "failed" if configured else "note", detail, SAME_RAIL)
    if _any_works(outcomes):
        yield from _bad_rails(along if isolated else outcomes)


def _summary(name: str, tested: list[Outcome], may_cross: bool) -> Verdict:
    if len(tested) == 1:
        return transfer_verdict(name, tested[0].report)
    needed = [each for each in tested if may_cross or each.writer.gpu == each.target.gpu]
    if failed := [each for each in needed if not each.report["ok"]]:
        verdict = transfer_verdict(name, failed[0].report)
        first = f"GPU {failed[0].writer.gpu} to GPU {failed[0].target.gpu}: {verdict.detail}"
        detail = f"{len(failed)} of {len(needed)} paths failed, such as {first}"
        return replace(verdict, detail=detail, matrix=_matrix(tested))
    backends = ", ".join(sorted({each.report["backend"] for each in needed}))
    slowest = min(each.report["gb_per_s"] for each in needed)
    detail = f"{len(needed)} paths verified over {backends}, the slowest at {slowest} GB/s"
    return Verdict(name, "ok", detail, gb_per_s=slowest, matrix=_matrix(tested))


def _matrix(tested: list[Outcome]) -> list[list[str]]:
    writers = {each.writer.gpu: _label(each.writer, each.nics[0]) for each in tested}
    targets = sorted({each.target.gpu for each in tested}, key=lambda gpu: gpu or 0)
    cells = {
        (each.writer.gpu, each.target.gpu): str(each.report.get("gb_per_s", "fail"))
        for each in tested
    }
    rows = [
        [label, *(cells.get((writer, target), "-") for target in targets)]
        for writer, label in writers.items()
    ]
    return [["GB/s to GPU", *map(str, targets)], *rows]


def _bad_rails(outcomes: Sequence[Outcome]) -> Iterator[Verdict]:
    """Name the ends that no path reaches or leaves. Two ends of one rail cannot be told apart."""
    touching: dict[tuple[End, str], list[Outcome]] = defaultdict(list)
    for each in outcomes:
        for end, nic in zip((each.writer, each.target), each.nics, strict=True):
            touching[end._replace(twin=False), nic].append(each)
    dead = defaultdict(list)
    for (end, nic), tested in touching.items():
        if not _any_works(tested):
            dead[end.gpu].append(f"{_label(end, nic)}{f' of {end.node}' if end.node else ''}")
    for gpu, ends in dead.items():
        yield Verdict(
            f"rail {gpu or 0}", "failed", f"no path works at {' or '.join(ends)}", BAD_RAIL
        )


def _label(end: End, nic: str) -> str:
    memory = "host memory" if end.gpu is None else f"GPU {end.gpu}"
    return f"{memory} ({nic})" if nic else memory


def _any_works(outcomes: Sequence[Outcome]) -> bool:
    return any(each.report["ok"] for each in outcomes)
