"""Tell the user's files from others, and turn their exceptions into messages that show their own line. No torch."""

import inspect
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from framecost.bench.host.safe_messages import is_safe_message
from framecost.errors import Advice, InputError, UnsupportedError, quoted

_LONGEST_CAUSE = 1000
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


def _is_ours(path: Path) -> bool:
    return any(map(path.is_relative_to, _our_folders()))


def is_users(path: Path) -> bool:
    return path.is_absolute() and not is_installed(path) and not _is_ours(path)


def _raised_by_us(error: BaseException) -> bool:
    """Whether it comes from a raise statement of ours. Any other line of ours may have called compiled code."""
    frames = traceback.extract_tb(error.__traceback__)
    return bool(frames) and _is_ours(Path(frames[-1].filename)) and (frames[-1].line or "").startswith("raise ")


def is_our_refusal(error: BaseException) -> bool:
    """Whether it is an InputError in our own words. The class is public, so the user's code may raise it too."""
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, InputError) and not (frames and is_users(Path(frames[-1].filename)))


def _cause(error: BaseException) -> str:
    """Return an exception's type, message and notes. Whatever text might hold a secret is quoted."""
    notes = getattr(error, "__notes__", [])
    message = str(error).strip()
    # TorchScript prints a long traceback, and the cause on the last line.
    if "<--- HERE" in message and re.match(r"[\w.]+Error: ", last_line := message.splitlines()[-1]):
        message = last_line
    message = " ".join([message, *(str(note) for note in notes if not isinstance(note, Advice))]).strip()
    is_safe = is_safe_message(message) or _raised_by_us(error)
    message = " ".join(message.split())[:_LONGEST_CAUSE].rstrip(".: ")
    cause = type(error).__name__
    if message:
        cause += f": {message if is_safe else quoted(message)}"
    return ". ".join([cause, *(note.rstrip(".") for note in notes if isinstance(note, Advice))])


def describe(error: BaseException) -> str:
    """Return the cause on one line, after the last line of the user's code that led to it.

    Records keep the file, the line's number and the type. They drop the line's text and any quotation.
    """
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(Path(frame.filename))]
    if not own:
        return f"{_cause(error)}."
    # A notebook's cell is no file, so its line cannot be read.
    line = f", `{own[-1].line.replace('`', '')}`" if own[-1].line else ""
    return f"{Path(own[-1].filename).name}, line {own[-1].lineno}{line}: {_cause(error)}."


def is_out_of_memory(error: BaseException) -> bool:
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return not kinds.isdisjoint({"MemoryError", "OutOfMemoryError"}) or bool(_OUT_OF_MEMORY.search(str(error)))


@contextmanager
def as_input_error(what: str, advice: str | Callable[[], str] = "", *, as_unsupported: bool = False) -> Iterator[None]:
    """Turn an exception into an error about `what`. A NotImplementedError means that a setting is not supported."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if is_our_refusal(error) or is_out_of_memory(error):
            raise
        kind = UnsupportedError if as_unsupported or isinstance(error, NotImplementedError) else InputError
        advice = "" if isinstance(error, _MISTAKES_IN_CODE) else advice
        advice = next((fix for cause, fix in _FIXES.items() if re.search(cause, str(error))), advice)
        raise kind(f"{what}. {describe(error)} {advice() if callable(advice) else advice}".strip()) from error
