"""Notice when a model hands work to another thread, where its operators cannot be counted.

Operators are counted by a torch dispatch mode, which sees only the thread that entered it. Python has no hook for
starting a thread or for submitting work to a pool, so those two methods are patched.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch


@contextmanager
def noticing_other_threads(notice: Callable[[], None]) -> Iterator[None]:
    """Call `notice` whenever this thread starts a thread or submits work to a pool."""
    this_thread = threading.get_ident()

    def with_notice(method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == this_thread:
                notice()
            return method(*args, **kwargs)

        return wrapper

    with (
        patch.object(threading.Thread, "start", with_notice(threading.Thread.start)),
        patch.object(ThreadPoolExecutor, "submit", with_notice(ThreadPoolExecutor.submit)),
    ):
        yield
