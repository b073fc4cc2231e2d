"""Measure what each way of modelling time costs in a video network."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.counting.counter import count
    from framecost.bench.counting.formulas import register_formula
    from framecost.bench.optimizations.tuned import optimize
    from framecost.bench.probing.probe import probe
    from framecost.bench.timing.ready import measure
    from framecost.calls import experiment, list_models, profile, report, run, table
    from framecost.models.claims import Claim
    from framecost.models.modes import stream
    from framecost.models.registry import create, register
    from framecost.reports.data.dataframe import load

__all__ = [
    "Claim",
    "InputError",
    "count",
    "create",
    "experiment",
    "list_models",
    "load",
    "measure",
    "optimize",
    "probe",
    "profile",
    "register",
    "register_formula",
    "report",
    "run",
    "stream",
    "table",
]

# The module that defines each public name. It is imported when the name is first used, because importing torch takes
# seconds, and neither --help nor reports need torch.
_MODULE_OF = {
    "Claim": "models.claims",
    "count": "bench.counting.counter",
    "create": "models.registry",
    "experiment": "calls",
    "list_models": "calls",
    "load": "reports.data.dataframe",
    "measure": "bench.timing.ready",
    "optimize": "bench.optimizations.tuned",
    "probe": "bench.probing.probe",
    "profile": "calls",
    "register": "models.registry",
    "register_formula": "bench.counting.formulas",
    "report": "calls",
    "run": "calls",
    "stream": "models.modes",
    "table": "calls",
}


def __getattr__(name: str) -> Any:
    if name == "sampling":
        return import_module("framecost.sampling")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'framecost' has no attribute {name!r}")
    return getattr(import_module(f"framecost.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
