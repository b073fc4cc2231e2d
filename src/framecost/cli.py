"""The command line: it turns flags into a command's arguments, and errors into an exit status."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from framecost.bench.host.system import require_supported
from framecost.commands import evaluate, experiment, facts, gate, profile, report, run, table, video
from framecost.commands.flags import flags_of, group_of
from framecost.commands.process import running_a_command
from framecost.commands.terminal import say, show
from framecost.errors import Failed, InputError, did_you_mean, refuse_if_empty
from framecost.home import expand_home

app = typer.Typer(
    help="Measure what each way of modelling time costs in a video network.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse empty values, and say which commands have a flag that this one lacks.

        typer would read an empty path as the working folder, and offer flags that only look like the one given.
        """
        try:
            texts, _, _ = self.make_parser(ctx).parse_args(list(args))
            for parameter in self.params:
                name = parameter.opts[0] if parameter.opts[0].startswith("-") else "An argument"
                refuse_if_empty(name, texts.get(parameter.name))
            return super().parse_args(ctx, args)
        except Exception as error:
            flag, commands = getattr(error, "option_name", ""), ctx.parent.command.commands.items()
            flags = {name: [word for each in command.params for word in each.opts] for name, command in commands}
            own, others = flags[self.name], [name for name in flags if flag in flags[name]]
            if flag in own or not others:
                raise
            advice = did_you_mean(flag, own, 0.85) or f"Leave it out, or use a command that has: {', '.join(others)}."
            raise InputError(f"This command has no {flag}. {advice}") from None


def _add(name: str, command: Callable[..., None]) -> None:
    """Add a command to the program, with a flag for each member of its groups."""

    def with_flags(**given: Any) -> None:
        require_supported(name)
        # A shell leaves the ~ of --out=~/results as it is.
        given = {name: expand_home(value) if isinstance(value, Path) else value for name, value in given.items()}
        arguments = {}
        for argument, parameter in inspect.signature(command).parameters.items():
            if group := group_of(parameter):
                arguments[argument] = group.from_flags({flag.name: given[flag.name] for flag in group.flags})
            else:
                arguments[argument] = given[argument]
        command(**arguments)

    flags = [flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags_of(command)]
    with_flags.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {flag.name: flag.annotation for flag in flags}
    app.command(name, cls=_Command, help=inspect.getdoc(command))(with_flags)


_add("table", table.table)
_add("list", facts.list_models)
_add("count", facts.count)
_add("probe", facts.probe)
_add("run", run.run)
_add("profile", profile.profile)
_add("gate", gate.gate)
_add("video", video.video)
_add("evaluate", evaluate.evaluate)
_add("experiment", experiment.experiment)
_add("report", report.report)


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
    try:
        with running_a_command():
            app(prog_name="framecost")
    except Failed as failure:
        for problem in failure.problems:
            say(f"error: {problem}")
        sys.exit(failure.status)
    except InputError as error:
        say(f"error: {error}")
        sys.exit(2)
