"""Errors that the user can fix. The command line prints them without a traceback."""

import re
import shlex
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher
from pathlib import Path

from framecost.axes import AXES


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


def how_to_install(extra: str) -> str:
    # framecost is not on PyPI, so only the pip of the environment that holds it can add an extra.
    is_active = Path(shutil.which("pip") or "").parent == Path(sys.executable).parent
    return f'Run: {"pip" if is_active else f"{shlex.quote(sys.executable)} -m pip"} install "framecost[{extra}]"'


def missing_extra(what: str, library: str, extra: str) -> InputError:
    return InputError(f"{what} needs {library}, which is not installed. {how_to_install(extra)}")


# The word after a flag is its value if it is one of these, or if it has a digit, a capital or a sign.
_CHOICES = "|".join(choice for axis in AXES.values() for choice in axis.choices)
_CHOICES += "|torch|onnxruntime|openvino|slurm|features|blocks|folded|raft|careful|compile|tuned|channels-last"
_FLAG = re.compile(rf"(?<![\w-])--([a-z-]+)(?: ('[^']+'|(?:{_CHOICES}|\S*?[\dA-Z=:]\S*?)(?=[.,;:]?(?:\s|$))))?")


def in_python(message: str, keywords: Collection[str]) -> str:
    """The message with each flag that is one of a call's `keywords` written as that argument."""

    def literal(text: str) -> str:
        return text if re.fullmatch(r"[\d.]+|VALUE", text) else f'"{text}"'

    def argument(match: re.Match[str]) -> str:
        name, value = match[1].replace("-", "_"), (match[2] or "").strip("'")
        key, _, own = value.rpartition("=")
        if name == "set" and key and name not in keywords:
            return f"{key}={literal(own)}"
        if name not in keywords:
            return match[0]
        if key:
            return f'{name}={{"{key}": {literal(own)}}}'
        return f"{name}={literal(value)}" if value else "overwrite=True" if name == "overwrite" else f"`{name}`"

    message = message.replace("`framecost list`", "framecost.list_models()").replace("`framecost run`", "framecost.run")
    return re.sub(r'(=[\w.]+|=".*?"|\}) (?=\w+=)', r"\1, ", _FLAG.sub(argument, message)).replace("}, set={", ", ")


@contextmanager
def in_keywords(keywords: Collection[str]) -> Iterator[None]:
    """Word errors for a Python caller, who has no flags."""
    try:
        yield
    except InputError as error:
        error.args = (in_python(str(error), keywords),)
        raise
