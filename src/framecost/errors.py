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


class UnknownOptionError(InputError):
    """A model was given an option that it does not have."""


class Failed(Exception):
    """A command has delivered its results, and they call for an exit status other than 0."""

    def __init__(self, *problems: str, status: int = 1) -> None:
        super().__init__(*problems)
        self.problems, self.status = problems, status


class Advice(str):
    """A note of ours on someone else's exception. Records store it, unlike the exception's other notes."""


# A quotation with the colon that introduces it.
QUOTED = re.compile(r": «[^»]*»")


def quoted(text: str) -> str:
    """Quote text that other code wrote, to stand after a colon in a message.

    Such text may hold any secret, so the terminal shows a quotation and records leave it out.
    """
    return "«{}»".format(" ".join(text.replace("»", '"').split()))


def did_you_mean(name: str, known: Iterable[str], likeness: float = 0.5) -> str:
    """A sentence offering the known names nearest to a mistyped one, or nothing if none is near."""
    scores = {each: SequenceMatcher(None, each.lower(), name.lower()).ratio() for each in known}
    least = max([likeness, *(score - 0.15 for score in scores.values())])
    nearest = [each for each in sorted(scores, key=lambda each: -scores[each])[:3] if scores[each] >= least]
    return f"Did you mean {' or '.join(nearest)}?" if nearest else ""


def suggest(name: str, known: Iterable[str]) -> str:
    names = list(known)
    listed = f"Choose from {', '.join(names[:12])}{', ...' if len(names) > 12 else '.'}"
    return did_you_mean(name, names) or (listed if names else "There are none to choose from.")


def refuse_if_empty(name: str, value: object) -> None:
    """Refuse a flag or key whose text is empty, as an unset shell variable leaves it. It may be a list of texts."""
    texts = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(text, str) and not text.replace(",", "").strip() for text in texts):
        raise InputError(f"{name} is empty. Give it a value, or leave it out.")


def how_to_install(extra: str) -> str:
    # framecost is not on PyPI, so only the pip of the environment that holds it can add an extra.
    is_active = Path(shutil.which("pip") or "").parent == Path(sys.executable).parent
    return f'Run: {"pip" if is_active else f"{shlex.quote(sys.executable)} -m pip"} install "framecost[{extra}]"'


def missing_extra(what: str, library: str, extra: str) -> InputError:
    return InputError(f"{what} needs {library}, which is not installed. {how_to_install(extra)}")


_CODE_OR_FLAG = re.compile(r"`(?P<code>[^`]+)`|(?<![\w-])--(?P<flag>[a-z-]+)")
_CALLS = {"framecost list": "framecost.list_models()", "framecost run": "framecost.run"}


def _literal(value: str) -> str:
    """A value as Python writes it. VALUE stands for one that the user must choose."""
    return value if re.fullmatch(r"[\d.]+|VALUE", value) else f'"{value}"'


def _as_arguments(options: str, keywords: Collection[str]) -> str | None:
    """Turn options such as `--size 8 --set a=1` into keyword arguments, or return None if the call lacks one."""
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
    """The message with each option that is one of a call's `keywords` written as that argument."""

    def translated(match: re.Match[str]) -> str:
        if (code := match["code"]) is not None:
            python = _as_arguments(code, keywords) if code.startswith("--") else _CALLS.get(code)
            return match[0] if python is None else python
        name = match["flag"].replace("-", "_")
        if name not in keywords:
            return match[0]
        return "overwrite=True" if name == "overwrite" else f"`{name}`"

    return _CODE_OR_FLAG.sub(translated, message)


@contextmanager
def in_keywords(keywords: Collection[str]) -> Iterator[None]:
    """Word errors for a Python caller, who has no flags."""
    try:
        yield
    except InputError as error:
        error.args = (in_python(str(error), keywords),)
        raise
