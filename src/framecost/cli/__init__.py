"""The command line. Commands import their machinery when they run, so that --help is instant."""

import sys
from typing import Annotated

import typer

from framecost.cli import count, experiment, gate, listing, probe, profile, report, run, table, video
from framecost.errors import InputError

app = typer.Typer(
    help="Measure what each way of modelling time costs in a video network.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("table")(table.table)
app.command("list")(listing.list_models)
app.command("count")(count.count)
app.command("probe")(probe.probe)
app.command("run")(run.run)
app.command("profile")(profile.profile)
app.command("gate")(gate.gate)
app.command("video")(video.video)
app.command("experiment")(experiment.experiment)
app.command("report")(report.report)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"framecost {version('framecost')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="framecost")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(f"error: {error}. Check the folder and the free space, then run the command again.", file=sys.stderr)
        sys.exit(2)
