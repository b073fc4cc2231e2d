"""Errors that the user can fix. The command line prints them without a traceback.

A message names an option by its flag, as in "Raise --frames". Options with values go in backticks, as in
"Use `--frames 4 --size 64`". `in_python` turns both forms into keyword arguments for a Python caller.
"""

import re
import shlex
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher
from pathlib import Path


class InputError(ValueError):
    """The request is wrong. The message names the cause and the fix."""


class UnsupportedError(InputError):
    """The request is well formed, but this model or device cannot take it."""


class ContextError(UnsupportedError):
    """A prompt is longer than a language model's context window."""


class FixedInputsError(UnsupportedError):
    """The inputs that a factory brings cannot be given the batch or the clip that was asked for."""


class UnknownOptionError(InputError):
    """A model was given an option that it does not have."""


class Failed(Exception):
    """A command has delivered its results, and they call for an exit status other than 0."""

    def __init__(self, *problems: str, status: int = 1) -> None:
        super().__init__(*problems)
        self.problems = problems
        self.status = status


class Advice(str):
    """A note that framecost adds to an exception with `add_note`. Records store it, and drop any other note."""


# Matches what `quoted` returns, with the colon before it.
QUOTED = re.compile(r": «[^»]*»")


def quoted(text: str) -> str:
    """Quote text that other code wrote, to stand after a colon in a message.

    Such text may hold any secret, so the terminal shows a quotation and records leave it out.
    """
    return "«{}»".format(" ".join(text.replace("»", '"').split()))


def did_you_mean(name: str, known: Iterable[str], likeness: float = 0.5) -> str:
    """Return a sentence that offers up to three known names near a mistyped one, or "" if none is near.

    A name is near if difflib's similarity, from 0 to 1, is at least `likeness` and within 0.15 of the best name's.
    """
    scores = {candidate: SequenceMatcher(None, candidate.lower(), name.lower()).ratio() for candidate in known}
    least_score = max([likeness, *(score - 0.15 for score in scores.values())])
    best_three = sorted(scores, key=lambda candidate: -scores[candidate])[:3]
    nearest = [candidate for candidate in best_three if scores[candidate] >= least_score]
    return f"Did you mean {' or '.join(nearest)}?" if nearest else ""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the names nearest to a mistyped one, or else lists the first twelve."""
    names = list(known)
    if not names:
        return "There are none to choose from."
    ending = ", ..." if len(names) > 12 else "."
    return did_you_mean(name, names) or f"Choose from {', '.join(names[:12])}{ending}"


def refuse_if_empty(name: str, value: object) -> None:
    """Refuse a flag or key whose text is empty, as an unset shell variable leaves it. It may be a list of texts."""
    texts = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(text, str) and not text.replace(",", "").strip() for text in texts):
        raise InputError(f"{name} is empty. Give it a value, or leave it out.")


def how_to_install(extra: str) -> str:
    """Return a sentence with the command that installs one of framecost's extras."""
    # framecost is not on PyPI, so only the pip of the environment that holds it can add an extra.
    pip_on_path = shutil.which("pip")
    is_our_pip = pip_on_path is not None and Path(pip_on_path).parent == Path(sys.executable).parent
    pip = "pip" if is_our_pip else f"{shlex.quote(sys.executable)} -m pip"
    return f'Run: {pip} install "framecost[{extra}]"'


def missing_extra(what: str, library: str, extra: str) -> InputError:
    return InputError(f"{what} needs {library}, which is not installed. {how_to_install(extra)}")


# Matches text in backticks, or a bare flag such as --frames.
_CODE_OR_FLAG = re.compile(r"`(?P<code>[^`]+)`|(?<![\w-])--(?P<flag>[a-z-]+)")
# The Python call for each command that messages mention.
_CALLS = {"framecost list": "framecost.list_models()", "framecost run": "framecost.run"}


def _literal(value: str) -> str:
    """Write a flag's value as a Python literal. Numbers and the placeholder VALUE get no quotation marks."""
    return value if re.fullmatch(r"[\d.]+|VALUE", value) else f'"{value}"'


def _as_arguments(options: str, keywords: Collection[str]) -> str | None:
    """Turn options such as `--size 8 --set a=1` into keyword arguments, or return None if one is not a keyword."""
    arguments = []
    dictionaries: dict[str, list[str]] = {}
    for option in options.removeprefix("--").split(" --"):
        flag, _, value = option.partition(" ")
        name = flag.replace("-", "_")
        key, _, value = value.strip("'").rpartition("=")
        if name in keywords and key:
            dictionaries.setdefault(name, []).append(f'"{key}": {_literal(value)}')
        elif name in keywords:
            arguments.append(f"{name}={_literal(value)}")
        elif name == "set":
            # framecost.create takes a model's options as arguments of its own.
            arguments.append(f"{key}={_literal(value)}")
        else:
            return None
    arguments += [f"{name}={{{', '.join(items)}}}" for name, items in dictionaries.items()]
    return ", ".join(arguments)


def in_python(message: str, keywords: Collection[str]) -> str:
    """Rewrite a message for a Python caller: each flag that is among the call's `keywords` becomes that argument."""

    def translated(match: re.Match[str]) -> str:
        code = match["code"]
        if code is not None:
            python = _as_arguments(code, keywords) if code.startswith("--") else _CALLS.get(code)
            return match[0] if python is None else python
        name = match["flag"].replace("-", "_")
        if name not in keywords:
            return match[0]
        return "overwrite=True" if name == "overwrite" else f"`{name}`"

    return _CODE_OR_FLAG.sub(translated, message)


@contextmanager
def in_keywords(keywords: Collection[str]) -> Iterator[None]:
    """Rewrite the message of any InputError from the block with `in_python`, since a Python caller has no flags."""
    try:
        yield
    except InputError as error:
        error.args = (in_python(str(error), keywords),)
        raise
