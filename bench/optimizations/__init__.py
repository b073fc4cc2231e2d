"""The values of --optimize. Each file here is one, is named after it, and sets `OPTIMIZATION`.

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
    # For an optimization that shows its operators as a rule, but not in this call.
    hides_operators: bool = False
    # Memory that each call uses on an accelerator, but does not allocate.
    hidden_bytes: int = 0
    # Loads a model that is not torch's, if that has not happened yet, and returns its settings.
    load: Callable[[], dict[str, Any]] = dict


class Optimization(ABC):
    """How torch runs a workload, and what can be seen of it then."""

    # It can run a training step.
    trains = True
    # Its layers and operators can be timed one by one.
    shows_operators = True
    # It moves the bytes that the model's shapes say, once `arrange` has been applied.
    shows_bytes = True
    # For the dry run's estimate.
    typical_preparation_s = 0.0

    def arrange(self, module: "nn.Module") -> None:  # noqa: B027
        """Make the changes that a count from shapes should see. The module has no values."""

    @abstractmethod
    def prepare(self, call: "Call", purpose: Purpose) -> Prepared:
        """Make the call that is timed, and check its output against the plain one. It may change the module."""


def _files() -> dict[str, str]:
    found = {file.name.replace("_", "-"): file.name for file in pkgutil.iter_modules(__path__)}
    return {"none": found.pop("eager"), **found}


def optimization_names() -> list[str]:
    return list(_files())


def optimization_choices() -> str:
    *others, last = optimization_names()
    return f"{', '.join(others)} or {last}"


def optimization_named(name: str) -> Optimization:
    optimization: Optimization = import_module(f"{__name__}.{_files()[name]}").OPTIMIZATION
    return optimization
