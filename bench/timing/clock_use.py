"""Find out whether a model's calls depend on the time that passes, which goes on while a worker is stopped."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from framecost.bench.workload.restore import uncompiled

# What a model does in most calls, it does in one of any three in a row.
_CALLS = 3
_MODULES = {"time", "datetime", "_thread", "select", "_queue"}
_CPU_CLOCKS = ("thread_time", "process_time")


def _is_about_time(builtin: Any) -> bool:
    owner = getattr(builtin, "__self__", None)
    module = builtin.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__
    return module in _MODULES and not builtin.__name__.startswith((*_CPU_CLOCKS, "get_ident"))


def uses_clocks_or_threads(call: Callable[[], Any], get_ready: Callable[[], None] = lambda: None) -> bool:
    """Whether Python code in the next few calls reads the wall clock, sleeps, or deals with other threads."""
    found = False

    def notice(frame: FrameType, event: str, builtin: Any) -> None:
        nonlocal found
        found = found or (event == "c_call" and _is_about_time(builtin))

    with uncompiled():
        for _ in range(_CALLS):
            get_ready()
            sys.setprofile(notice)
            try:
                call()
            finally:
                sys.setprofile(None)
            if found:
                break
    return found
