"""The command line. Commands import their machinery when they run, so that --help is instant."""

import sys
from typing import Annotated

import typer

from framecost.cli import evaluate, experiment, facts, gate, listing, profile, report, run, table, video
from framecost.cli.output import complain, show
from framecost.cli.process import settle_streams, stopping_cleanly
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
app.command("count")(facts.count)
app.command("probe")(facts.probe)
app.command("run")(run.run)
app.command("profile")(profile.profile)
app.command("gate")(gate.gate)
app.command("video")(video.video)
app.command("evaluate")(evaluate.evaluate)
app.command("experiment")(experiment.experiment)
app.command("report")(report.report)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        show(f"framecost {version('framecost')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    settle_streams()
    try:
        with stopping_cleanly():
            app(prog_name="framecost")
    except InputError as error:
        complain(str(error))
        sys.exit(2)
    except OSError as error:
        complain(f"{error}. Check the folder and the free space, then run the command again.")
        sys.exit(2)
