"""`kvferry doctor`."""

import json
import os
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from msgspec.structs import replace

from kvferry.config_file import read_config
from protocol.cluster import derive, parse_cluster_config
from protocol.config import BackendName, TransportConfig

_COLOURS = {"ok": "green", "note": "yellow", "failed": "red"}


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    kernels: Annotated[
        bool, typer.Option("--kernels", help="Check each kernel and graph replay on the GPU.")
    ] = False,
    ray_address: Annotated[
        str | None, typer.Option(help="Also test transfers between this Ray cluster's nodes.")
    ] = None,
    transport: Annotated[BackendName, typer.Option(help="Test only this transport.")] = "auto",
    rdma_devices: Annotated[str, typer.Option(help="NIC names, separated by commas.")] = "",
    pool_bytes: Annotated[
        int, typer.Option(min=1, help="The size of KV pool that the NICs must register.")
    ] = 8 << 30,
    ranks: Annotated[
        int | None,
        typer.Option(
            min=2,
            max=64,
            help="Test collectives among this many ranks. By default one for each GPU, or two.",
        ),
    ] = None,
    config_file: Annotated[
        Path | None,
        typer.Option("--config", help="Test the transport and the paths of this cluster."),
    ] = None,
) -> None:
    """Check the GPUs, NICs, transports and collectives here, and say how to fix what fails."""
    from kvferry.doctor.checks import run_checks

    cluster, config = None, TransportConfig()
    if config_file:
        cluster = parse_cluster_config(read_config(config_file))
        config = derive(TransportConfig, cluster, backend=cluster.transport)
        os.environ.update({name: os.path.expandvars(text) for name, text in cluster.env.items()})
    if devices := tuple(filter(None, rdma_devices.split(","))):
        config = replace(config, rdma_devices=devices)
    if transport != "auto":
        config = replace(config, backend=transport)
    results = []
    for result in run_checks(config, pool_bytes, kernels, ray_address, ranks, cluster):
        results.append(result)
        if not as_json:
            status = typer.style(f"{result.status:6}", _COLOURS[result.status])
            typer.echo(f"{status} {result.name:18} {result.detail}")
            for label, *cells in result.matrix or ():
                typer.echo(f"{'':25} {label:22}{''.join(f'{cell:>8}' for cell in cells)}")
            if result.fix:
                typer.echo(f"{'':25} {result.fix}")
    ok = all(result.status != "failed" for result in results)
    if as_json:
        print(json.dumps({"ok": ok, "checks": msgspec.to_builtins(results)}))
    raise typer.Exit(0 if ok else 1)
