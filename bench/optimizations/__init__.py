"""The optimizations that --optimize chooses from.

Every other file in this folder defines one optimization, as its `OPTIMIZATION`. The file's name, with - for _, is the
value of --optimize, except that eager.py is `none`.

This file imports no torch, so that --help and the checking of a suite can list the optimizations.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

    from framecost.bench.records.case import Case
    from framecost.bench.workload.call import Call


@dataclass(frozen=True)
class Purpose:
    """What a call is being prepared for."""

    case: "Case"
    # Waits until the case's device has finished its work.
    synchronise: Callable[[], None]
    # Whether the call will be profiled. Its operators must then stay visible, so a CUDA graph cannot be used.
    observed: bool = False
    # A folder for compiled code. A case's first process finds nothing in it, and its later ones reuse the code.
    cache: str | None = None
    # The folder that holds the exported ONNX files.
    exports: Path | None = None

    @property
    def train(self) -> bool:
        return self.case.mode == "train"


@dataclass(frozen=True)
class Prepared:
    """The call to time, and what its record should say about it."""

    # A `Call` is a module with its arguments.
    call: "Call"
    # A short description of each change that was made to the model.
    optimizations: list[str] = field(default_factory=list)
    compile_s: float | None = None
    # This overrides the optimization's `shows_operators` for one call whose operators cannot be timed one by one, such
    # as a call that replays a CUDA graph.
    hides_operators: bool = False
    # Accelerator memory that a call uses without allocating it, as a CUDA graph does. It is added to the peak.
    hidden_bytes: int = 0
    # For a runtime other than torch, this returns the runtime's settings. Its first call also loads the model.
    # The default returns an empty dict.
    load: Callable[[], dict[str, Any]] = dict


class Optimization(ABC):
    """How torch runs a workload, and what can be measured when it runs that way."""

    # Whether a training step can run with this optimization.
    trains = True
    # Whether the model's layers and operators can still be timed one by one.
    shows_operators = True
    # Whether the moved bytes can be counted from the model's shapes, after `arrange` has been applied.
    shows_bytes = True
    # The seconds that `prepare` usually takes. --dry-run uses this to estimate the length of a run.
    typical_preparation_s = 0.0

    def arrange(self, module: "nn.Module") -> None:  # noqa: B027
        """Change the module as `prepare` would, for a count of its bytes. Its tensors have shapes but no values."""

    @abstractmethod
    def prepare(self, call: "Call", purpose: Purpose) -> Prepared:
        """Make the call that is timed, and check its output against that of `call`. This may change the module."""


def _files() -> dict[str, str]:
    """The module for each value of --optimize. The value `none` comes first, and its module is `eager`."""
    modules = {file.name.replace("_", "-"): file.name for file in pkgutil.iter_modules(__path__)}
    eager = modules.pop("eager")
    return {"none": eager, **modules}


def optimization_names() -> list[str]:
    return list(_files())


def optimization_choices() -> str:
    """The names as a phrase for a message, as in "a, b or c"."""
    *others, last = optimization_names()
    return f"{', '.join(others)} or {last}"


def optimization_named(name: str) -> Optimization:
    optimization: Optimization = import_module(f"{__name__}.{_files()[name]}").OPTIMIZATION
    return optimization
