"""Tell the user's files from others, and turn exceptions into messages that show the user's own line of code.

"Ours" means framecost's. "Advice" here is a sentence that tells the user how to avoid an error. This module does not
import torch.
"""

import inspect
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TypeGuard

from framecost.bench.host.safe_messages import is_safe_message
from framecost.errors import Advice, InputError, UnsupportedError, quoted

# The class of a function that `lru_cache` has wrapped, which functools does not export.
CACHED_FUNCTION = type(cache(int))
# An exception's message is cut to this length.
_MOST_CAUSE_CHARACTERS = 1000
# For errors that always have the same remedy: a regular expression for the error's message, and the advice.
# In the advice, "it" is the user's model.
_REMEDIES = {
    "more than 1 value per channel when training": "A batch norm needs two clips to train. Give `--batch 2`.",
    "not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|CUDA driver|on a CUDA device|on the same device": (
        "It names a device of its own. Create tensors on the input's device, and load files with map_location='cpu'."
    ),
    "modified by an inplace operation": "It overwrites a tensor that training needs. Write y = y + z for y += z.",
    r"forward\(\) missing": (
        "Return a model's inputs from its factory, as in (module, args). Give a block's further arguments defaults."
    ),
    "to have the same dtype|(Input|weight) type .* should be the same|expected scalar type": (
        "It mixes types of numbers. Give new tensors the input's dtype, or change --dtype."
    ),
}
_OUT_OF_MEMORY = re.compile("(can't|Cannot) allocate memory|std::bad_alloc|out of memory|Insufficient memory")
# These exceptions mean a bug in the model's code, so advice to change its input or a setting would mislead.
_MISTAKES_IN_CODE = (NameError, AttributeError, ImportError, KeyError, OSError)


def package_folder() -> Path:
    """The folder of the framecost package. InputError is defined in a file at its top level."""
    return Path(inspect.getfile(InputError)).parent


def is_installed(path: Path) -> bool:
    """Whether a file is in the standard library, or in an environment's packages."""
    in_packages = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(in_packages) or path.is_relative_to(sysconfig.get_path("stdlib"))


@cache
def _our_folders() -> list[Path]:
    """framecost's package, and the targets of its symbolic links. In a git checkout, some subpackages are links."""
    return [package_folder(), *(link.resolve() for link in package_folder().iterdir() if link.is_symlink())]


def _is_ours(path: Path) -> bool:
    return any(map(path.is_relative_to, _our_folders()))


def is_users(path: Path) -> bool:
    """Whether a file is the user's own: neither installed nor framecost's. A name such as <string> is no file."""
    return path.is_absolute() and not is_installed(path) and not _is_ours(path)


@cache
def is_users_file(name: str) -> bool:
    """`is_users` for a file's name, with the answer remembered."""
    return is_users(Path(name))


def is_users_module(value: object) -> TypeGuard[ModuleType]:
    """Whether the value is a module from a file of the user's. A worker gets `__main__`'s code by pickle instead."""
    file = vars(value).get("__file__") if isinstance(value, ModuleType) else None
    return isinstance(file, str) and vars(value).get("__name__") != "__main__" and is_users_file(file)


def _raised_by_us(error: BaseException) -> bool:
    """Whether an exception comes from a raise statement of ours, so that we wrote its text.

    A traceback that ends in any other line of ours may come from compiled code that the line called.
    """
    frames = traceback.extract_tb(error.__traceback__)
    return bool(frames) and _is_ours(Path(frames[-1].filename)) and (frames[-1].line or "").startswith("raise ")


def is_our_refusal(error: BaseException) -> bool:
    """Whether an exception is an InputError that we raised, to refuse a wrong request.

    The class is public, so the user's code may raise it too.
    """
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, InputError) and not (frames and is_users(Path(frames[-1].filename)))


def _cause(error: BaseException) -> str:
    """Return an exception's type, message and notes as one line.

    A message might hold a secret, unless we wrote it or it is one of the known safe messages. Any other message is put
    in special quotation marks by `quoted`, so that the terminal shows it and records leave it out.

    The notes are those from the exception's `add_note`. A note of the type `Advice` is our own, so it comes last and is
    not quoted.
    """
    notes = getattr(error, "__notes__", [])
    message = str(error).strip()
    # A TorchScript error has a long traceback with this arrow in it, and the cause on its last line.
    if "<--- HERE" in message:
        last_line = message.splitlines()[-1]
        if re.match(r"[\w.]+Error: ", last_line):
            message = last_line
    message = " ".join([message, *(str(note) for note in notes if not isinstance(note, Advice))]).strip()
    is_safe = is_safe_message(message) or _raised_by_us(error)
    message = " ".join(message.split())[:_MOST_CAUSE_CHARACTERS].rstrip(".: ")
    cause = type(error).__name__
    if message:
        cause += f": {message if is_safe else quoted(message)}"
    return ". ".join([cause, *(note.rstrip(".") for note in notes if isinstance(note, Advice))])


def describe(error: BaseException) -> str:
    """Return the cause on one line, after the last line of the user's code that led to it.

    Records keep the file, the line's number and the exception's type. They drop the line's text, and whatever `_cause`
    marked as possibly secret.
    """
    user_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(Path(frame.filename))]
    if not user_frames:
        return f"{_cause(error)}."
    frame = user_frames[-1]
    # The text of a line is not available if it is in no file, as in a notebook's cell.
    source = f", `{frame.line.replace('`', '')}`" if frame.line else ""
    return f"{Path(frame.filename).name}, line {frame.lineno}{source}: {_cause(error)}."


def is_out_of_memory(error: BaseException) -> bool:
    # The classes are compared by name, since torch's OutOfMemoryError cannot be imported here.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return not kinds.isdisjoint({"MemoryError", "OutOfMemoryError"}) or bool(_OUT_OF_MEMORY.search(str(error)))


@contextmanager
def as_input_error(what: str, advice: str | Callable[[], str] = "", *, as_unsupported: bool = False) -> Iterator[None]:
    """Turn any exception in the block into an InputError that states `what` failed, the cause, and the `advice`.

    If `as_unsupported` is true or the exception is a NotImplementedError, the error is an UnsupportedError. That marks
    the case as one that the model does not support, and not as a failure.

    Our own InputErrors and running out of memory pass through unchanged. `advice` is replaced if `_REMEDIES` has one
    for the exception, and dropped if the exception is one of `_MISTAKES_IN_CODE`.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        if is_our_refusal(error) or is_out_of_memory(error):
            raise
        kind = UnsupportedError if as_unsupported or isinstance(error, NotImplementedError) else InputError
        remedies = [remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, str(error))]
        if remedies:
            advice = remedies[0]
        elif isinstance(error, _MISTAKES_IN_CODE):
            advice = ""
        elif callable(advice):
            advice = advice()
        raise kind(f"{what}. {describe(error)} {advice}".strip()) from error
