"""The ways to run a workload. Each file here is one: it sets `RUNTIME`, and its name is the value of --optimize.

Those that run an exported model are in `engines/`.

This file imports no torch, so that --help and the checking of a suite can list the runtimes.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framecost.errors import UnsupportedError

if TYPE_CHECKING:
    from torch import nn

    from framecost.bench.records.case import Case
    from framecost.bench.workload.call import Call


@dataclass(frozen=True)
class Purpose:
    """What a call is being prepared for. `synchronise` waits for its device.

    If it will be `observed`, its operators must stay visible even where hiding them is faster. `cache` is a folder
    that is empty for a case's first process, and that its later ones share. `exports` holds the exported models.
    """

    case: "Case"
    synchronise: Callable[[], None]
    observed: bool = False
    cache: str | None = None
    exports: Path | None = None

    @property
    def train(self) -> bool:
        return self.case.mode == "train"


@dataclass(frozen=True)
class Prepared:
    """The call to time, and what its record should say about it."""

    call: "Call"
    optimizations: list[str] = field(default_factory=list)
    compile_s: float | None = None
    # For a runtime that shows its operators as a rule, but not in this call.
    hides_operators: bool = False
    # Memory that each call uses on an accelerator, but does not allocate.
    hidden_bytes: int = 0
    # Loads a model that is not torch's, if that has not happened yet, and returns its settings.
    load: Callable[[], dict[str, Any]] = dict


class Runtime(ABC):
    """How a workload is prepared, and what can be seen through it."""

    # It can run a training step.
    trains = True
    # Its layers and operators can be timed one by one.
    shows_operators = True
    # It moves the bytes that the model's shapes say, once `arrange` has been applied.
    shows_bytes = True
    # torch's profiler sees its memory, and torch's fastest product is its ceiling.
    runs_on_torch = True
    # For the dry run's estimate.
    typical_preparation_s = 0.0

    def require(self, case: "Case") -> None:
        """Refuse a case that it cannot run."""
        if case.mode == "train" and not self.trains:
            raise UnsupportedError(
                f"The {case.optimize} path is for inference. Use another --optimize with --mode train."
            )
        if case.dtype == "int8":
            raise UnsupportedError(
                f"torch no longer has a static quantiser of its own. Add --runtime {' or '.join(engine_names())}."
            )

    def arrange(self, module: "nn.Module") -> None:  # noqa: B027
        """Make the changes that a count from shapes should see. The module has no values."""

    @abstractmethod
    def prepare(self, call: "Call", purpose: Purpose) -> Prepared:
        """Make the call that is timed, and check its output against the plain one. It may change the module."""


def _files() -> dict[str, str]:
    found = {file.name.replace("_", "-"): file.name for file in pkgutil.iter_modules(__path__) if not file.ispkg}
    return {"none": found.pop("eager"), **found}


def runtime_names() -> list[str]:
    return list(_files())


def runtime_choices() -> str:
    *others, last = runtime_names()
    return f"{', '.join(others)} or {last}"


def engine_names() -> list[str]:
    return [file.name for file in pkgutil.iter_modules([str(Path(__path__[0], "engines"))])]


def runtime_of(case: "Case") -> Runtime:
    if case.runtime == "torch":
        return runtime_named(case.optimize)
    engine: Runtime = import_module(f"{__name__}.engines.{case.runtime}").RUNTIME
    return engine


def runtime_named(name: str) -> Runtime:
    runtime: Runtime = import_module(f"{__name__}.{_files()[name]}").RUNTIME
    return runtime
