"""The values of --runtime: torch, and one file here for each library that runs an export. Such a file sets `RUNTIME`.

This file imports no torch, so that --help and the checking of a suite can list the runtimes.
"""

import pkgutil
from abc import ABC, abstractmethod
from importlib import import_module
from typing import TYPE_CHECKING

from framecost.bench.optimizations import Optimization, Prepared, Purpose, optimization_named
from framecost.errors import UnsupportedError

if TYPE_CHECKING:
    from torch import nn

    from framecost.bench.records.case import Case
    from framecost.bench.workload.call import Call


class Runtime(ABC):
    """What executes a workload. Its other attributes and methods mean what those of an `Optimization` do."""

    # torch's profiler sees its memory, and torch's fastest product is its ceiling.
    runs_on_torch = False
    shows_operators = shows_bytes = False
    typical_preparation_s: float

    @abstractmethod
    def require(self, case: "Case") -> None:
        """Refuse a case that it cannot run."""

    def arrange(self, module: "nn.Module") -> None:  # noqa: B027
        """Make the changes that a count from shapes should see."""

    @abstractmethod
    def prepare(self, call: "Call", purpose: Purpose) -> Prepared:
        """Make the call that is timed."""


class Torch(Runtime):
    """torch, with the optimization that --optimize picks."""

    runs_on_torch = True

    def __init__(self, optimization: Optimization) -> None:
        self.optimization, self.typical_preparation_s = optimization, optimization.typical_preparation_s
        self.shows_operators, self.shows_bytes = optimization.shows_operators, optimization.shows_bytes

    def require(self, case: "Case") -> None:
        if case.mode == "train" and not self.optimization.trains:
            raise UnsupportedError(
                f"The {case.optimize} path is for inference. Leave out --optimize with `--mode train`."
            )
        if case.dtype == "autocast" and not self.optimization.trains:
            raise UnsupportedError(f"The {case.optimize} path fixes each layer's type. Use `--dtype bfloat16` with it.")
        if case.new_tokens and case.optimize != "none":
            raise UnsupportedError("New tokens are timed in plain torch. Leave out --optimize.")
        if case.dtype == "int8":
            others = " or ".join(export_runtimes())
            fix = f"Use `framecost table` or `framecost run` with `--runtime {others}`."
            raise UnsupportedError(f"torch no longer has a static quantiser of its own. {fix}")

    def arrange(self, module: "nn.Module") -> None:
        self.optimization.arrange(module)

    def prepare(self, call: "Call", purpose: Purpose) -> Prepared:
        return self.optimization.prepare(call, purpose)


def export_runtimes() -> list[str]:
    """The runtimes other than torch. `exported.py` holds what they share."""
    return [file.name for file in pkgutil.iter_modules(__path__) if file.name != "exported"]


def runtime_of(case: "Case") -> Runtime:
    if case.runtime == "torch":
        return Torch(optimization_named(case.optimize))
    runtime: Runtime = import_module(f"{__name__}.{case.runtime}").RUNTIME
    return runtime
