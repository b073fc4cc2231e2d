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

        Left to itself, typer reads an empty path as the working folder, and answers an unknown flag only with flags
        of a similar spelling.
        """
        try:
            texts, _, _ = self.make_parser(ctx).parse_args(list(args))
            for parameter in self.params:
                name = parameter.opts[0] if parameter.opts[0].startswith("-") else "An argument"
                refuse_if_empty(name, texts.get(parameter.name))
            return super().parse_args(ctx, args)
        except Exception as error:
            # The parser's error for an unknown flag has the flag as its `option_name`.
            flag = getattr(error, "option_name", "")
            flags_by_command = {
                name: [spelling for parameter in command.params for spelling in parameter.opts]
                for name, command in ctx.parent.command.commands.items()
            }
            own_flags = flags_by_command[self.name]
            commands_with_flag = [name for name, flags in flags_by_command.items() if flag in flags]
            if flag in own_flags or not commands_with_flag:
                raise
            advice = did_you_mean(flag, own_flags, likeness=0.85)
            if not advice:
                advice = f"Leave it out, or use a command that has: {', '.join(commands_with_flag)}."
            raise InputError(f"This command has no {flag}. {advice}") from None


def _add(name: str, command: Callable[..., None]) -> None:
    """Add a command to the program. A parameter that stands for a group of flags appears as those flags."""

    def with_flags(**given: Any) -> None:
        require_supported(name)
        # A shell does not expand the ~ in --out=~/results, so that is done here.
        given = {name: expand_home(value) if isinstance(value, Path) else value for name, value in given.items()}
        arguments = {}
        for argument, parameter in inspect.signature(command).parameters.items():
            group = group_of(parameter)
            if group:
                arguments[argument] = group.from_flags({flag.name: given[flag.name] for flag in group.flags})
            else:
                arguments[argument] = given[argument]
        command(**arguments)

    # typer makes the flags from the signature and annotations of the function that it is given.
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
    # This function exists only to declare --version, which belongs to no command.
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
