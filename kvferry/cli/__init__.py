"""The `kvferry` command and the subcommands that run or steer a cluster."""

from kvferry.cli.app import main

__all__ = ["main"]
