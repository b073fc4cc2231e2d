"""Tell the user's files from others, and turn their exceptions into messages that show their own line. No torch."""

import inspect
import linecache
import re
import sysconfig
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from framecost.errors import InputError, UnsupportedError

_LONGEST_CAUSE, _SHORTEST_QUOTE = 400, 8
# Causes that have one fix, whatever was being done.
_FIXES = {
    "more than 1 value per channel when training": "A batch norm needs two clips to train. Give `--batch 2`.",
    "not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|CUDA driver|on a CUDA device|on the same device": (
        "It names a device of its own. Create tensors on the input's device, and load files with map_location='cpu'."
    ),
    "modified by an inplace operation": "It overwrites a tensor that training needs. Write y = y + z for y += z.",
    r"forward\(\) missing": "Return its inputs from the factory, as in (module, args).",
    "to have the same dtype|(Input|weight) type .* should be the same|expected scalar type": (
        "It mixes types of numbers. Give new tensors the input's dtype, or change --dtype."
    ),
}
_OUT_OF_MEMORY = re.compile("(can't|Cannot) allocate memory|std::bad_alloc|out of memory|Insufficient memory")
# No other input or setting would prevent these.
_MISTAKES_IN_CODE = (NameError, AttributeError, ImportError, KeyError, OSError)


def package_folder() -> Path:
    return Path(inspect.getfile(InputError)).parent


def is_installed(path: Path) -> bool:
    """Whether a file is in the standard library, or in an environment's packages."""
    in_packages = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(in_packages) or path.is_relative_to(sysconfig.get_path("stdlib"))


@cache
def _our_folders() -> list[Path]:
    return [package_folder(), *(link.resolve() for link in package_folder().iterdir() if link.is_symlink())]


def is_users(path: Path) -> bool:
    return path.is_absolute() and not is_installed(path) and not any(map(path.is_relative_to, _our_folders()))


def _without_source(message: str, files: set[str]) -> str:
    """Take the user's code out of a message. torch's tracers and compilers quote the code that they fail on."""
    if "<--- HERE" in message:
        parts = [part.strip() for part in message.splitlines() if part.strip()]
        return parts[-1] if re.match(r"\w+Error: ", parts[-1]) else message.partition('  File "')[0]
    files = {*files, *(name for name in re.findall(r'File "(.+?)"', message) if is_users(Path(name)))}
    lines = {line.strip() for file in files for line in linecache.getlines(file)}
    for line in sorted(lines, key=len, reverse=True):
        # A line of a long message is no code.
        message = (
            message.replace(line, "...") if len(line) > _SHORTEST_QUOTE and re.search(r"[=(\[]", line) else message
        )
    return message


def describe(error: BaseException) -> str:
    """The cause on one line, after the last line of the user's code that led to it. Records drop that line's text."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(Path(frame.filename))]
    message = _without_source(str(error), {frame.filename for frame in own})
    message = f"{type(error).__name__}: {message}"
    # Cut between words, since half of a secret would not be recognised.
    cause = textwrap.shorten(message, _LONGEST_CAUSE, placeholder="", break_on_hyphens=False).rstrip(".: ")
    cause = ". ".join([cause, *(note.rstrip(".") for note in getattr(error, "__notes__", []))])
    if not own:
        return f"{cause}."
    # A notebook's cell is no file, so its line cannot be read.
    line = f", `{own[-1].line.replace('`', '')}`" if own[-1].line else ""
    return f"{Path(own[-1].filename).name}, line {own[-1].lineno}{line}: {cause}."


def is_out_of_memory(error: BaseException) -> bool:
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return not kinds.isdisjoint({"MemoryError", "OutOfMemoryError"}) or bool(_OUT_OF_MEMORY.search(str(error)))


@contextmanager
def blaming(what: str, advice: str | Callable[[], str] = "", *, as_unsupported: bool = False) -> Iterator[None]:
    """Turn an exception into an error about `what`. A NotImplementedError means that a setting is not supported."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise
        kind = UnsupportedError if as_unsupported or isinstance(error, NotImplementedError) else InputError
        advice = "" if isinstance(error, _MISTAKES_IN_CODE) else advice
        advice = next((fix for cause, fix in _FIXES.items() if re.search(cause, str(error))), advice)
        raise kind(f"{what}. {describe(error)} {advice() if callable(advice) else advice}".strip()) from error
