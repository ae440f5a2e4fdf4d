"""The `ebbtide` command. Commands import what they need when they run, so that it starts fast."""

import sys

import typer

from app.cli import processes
from app.core.errors import Refusal

cli = typer.Typer(
    help="Delivers agent tasks to VMs and sandboxes, and sleeps and recycles the idle ones.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
cli.add_typer(processes.commands)


def main() -> None:
    try:
        cli(prog_name="ebbtide")
    except Refusal as refusal:
        print("error:", " ".join(str(refusal).split()), file=sys.stderr)
        sys.exit(1)
