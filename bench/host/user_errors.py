"""Turn an exception inside a model into a message that shows the user's own line."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from framecost.bench.host.user_files import is_users
from framecost.errors import InputError, UnsupportedError

_LONGEST_CAUSE = 400


def describe(error: BaseException) -> str:
    """The cause on one line, after the last line of the user's code that led to it."""
    cause = " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_CAUSE].rstrip(".: ")
    cause = ". ".join([cause, *(note.rstrip(".") for note in getattr(error, "__notes__", []))])
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(Path(frame.filename))]
    if not own:
        return f"{cause}."
    # A notebook's cell is no file, so its line cannot be read.
    line = f", `{own[-1].line}`" if own[-1].line else ""
    return f"{Path(own[-1].filename).name}, line {own[-1].lineno}{line}: {cause}."


def is_out_of_memory(error: BaseException) -> bool:
    signs = (
        "can't allocate memory",
        "std::bad_alloc",
        "out of memory",
        "Insufficient memory",
        "Cannot allocate memory",
    )
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


@contextmanager
def blaming(what: str, advice: str = "", *, as_unsupported: bool = False) -> Iterator[None]:
    """Turn an exception into an error about `what`. NotImplementedError is how torch, and a user's model, say that a
    setting is not supported."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise
        kind = UnsupportedError if as_unsupported or isinstance(error, NotImplementedError) else InputError
        raise kind(f"{what}. {describe(error)} {advice}".strip()) from error
