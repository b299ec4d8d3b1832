"""The `kvferry` command. Each subcommand imports what is heavy only when it runs."""

import sys

import typer

from kvferry.bench import command as bench
from kvferry.cli.admin import drain, profile, reset_prefix_cache, scale
from kvferry.cli.config_schema import schema
from kvferry.cli.flags import TakesVllmFlags
from kvferry.cli.serve import controller, router, serve
from kvferry.cli.status import status
from kvferry.cli.tune import tune
from kvferry.doctor.command import doctor
from kvferry.eval import command as evaluate
from kvferry.matrix.command import matrix
from kvferry.parent import report_startup
from protocol.errors import KvferryError

app = typer.Typer(
    help="Serve language models from separate pools of prefill and decode workers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in serve, router, controller:
    app.command(cls=TakesVllmFlags, epilog="It takes the flags of `vllm serve` too.")(command)
app.command()(status)
app.command()(scale)
app.command()(drain)
app.command()(reset_prefix_cache)
app.command()(profile)
app.command()(doctor)
app.command()(tune)
app.command()(schema)
app.command()(matrix)
app.add_typer(bench.app, name="bench")
app.add_typer(evaluate.app, name="eval")


def main() -> None:
    try:
        app(prog_name="kvferry")
    except KvferryError as error:
        report_startup(failure=str(error))
        sys.exit(f"Error: {error}")
