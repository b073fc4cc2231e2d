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
    """The library that executes a workload, and what can be measured when it does."""

    # Whether torch executes the workload. If so, torch's profiler sees the workload's memory, and torch's fastest
    # matrix product is the best rate that the workload could reach.
    runs_on_torch = False
    # Whether the model's layers and operators can be timed one by one.
    shows_operators = False
    # Whether the moved bytes can be counted from the model's shapes, after `arrange` has been applied.
    shows_bytes = False
    # The seconds that preparing a case usually takes. --dry-run uses this to estimate the length of a run.
    typical_preparation_s: float

    @abstractmethod
    def require(self, case: "Case") -> None:
        """Raise UnsupportedError if this runtime cannot run the case."""

    def arrange(self, module: "nn.Module") -> None:  # noqa: B027
        """Change the module as `prepare` would, for a count of its bytes. Its tensors have shapes but no values."""

    @abstractmethod
    def prepare(self, call: "Call", purpose: Purpose) -> Prepared:
        """Turn `call`, which is a module with its arguments, into the call that is timed.

        `purpose` holds the case, whether it will be profiled, and the folders of compiled code and exports. The result
        holds the new call, and a list of the changes that were made, for the case's record.
        """


class Torch(Runtime):
    """torch, with the optimization that --optimize picks."""

    runs_on_torch = True

    def __init__(self, optimization: Optimization) -> None:
        self.optimization = optimization
        self.typical_preparation_s = optimization.typical_preparation_s
        self.shows_operators = optimization.shows_operators
        self.shows_bytes = optimization.shows_bytes

    def require(self, case: "Case") -> None:
        # `trains` is false for an optimization that is only for inference.
        if case.mode == "train" and not self.optimization.trains:
            raise UnsupportedError(
                f"The {case.optimize} path is for inference. Leave out --optimize with `--mode train`."
            )
        if case.is_autocast() and not self.optimization.trains:
            raise UnsupportedError(f"The {case.optimize} path fixes each layer's type. Use `--dtype bfloat16` with it.")
        # `new_tokens` is how many tokens a video-language model is to generate after its first.
        if case.new_tokens and case.optimize != "none":
            raise UnsupportedError("New tokens are timed in plain torch. Leave out --optimize.")
        if case.dtype == "int8":
            others = " or ".join(export_runtimes())
            remedy = f"Use `framecost table` or `framecost run` with `--runtime {others}`."
            raise UnsupportedError(f"torch no longer has a static quantiser of its own. {remedy}")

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
