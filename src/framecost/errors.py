"""Errors that the user can fix. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """The request is wrong. The message names the cause and the fix."""


class UnsupportedError(InputError):
    """The request is well formed, but this model or device cannot take it."""


class Failed(Exception):
    """A command has delivered its results, and they call for an exit status other than 0."""

    def __init__(self, *problems: str, status: int = 1) -> None:
        super().__init__(*problems)
        self.problems, self.status = problems, status


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence offering the known names nearest to a mistyped one."""
    names = list(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=3, cutoff=0.5)
    if nearest:
        return f"Did you mean {' or '.join(nearest)}?"
    more = ", ..." if len(names) > 12 else "."
    return f"Choose from {', '.join(names[:12])}{more}" if names else "There are none to choose from."


def missing_extra(what: str, library: str, extra: str) -> InputError:
    # framecost is installed already, so pip fetches only the extra's libraries.
    return InputError(f'{what} needs {library}, which is not installed. Run: pip install "framecost[{extra}]"')
