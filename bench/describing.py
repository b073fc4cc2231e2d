"""Learn about an outside model in a worker, so that its code never runs in the command's own process."""

import contextlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from framecost.bench.blame import blaming
from framecost.bench.case import Case
from framecost.bench.planning import Request, plan
from framecost.bench.subject import create
from framecost.bench.workers.worker import CaseFailure, Worker
from framecost.errors import InputError
from framecost.models.backbones.catalog import ResNetName
from framecost.models.entry import Entry
from framecost.models.outside.references import outside_entry
from framecost.models.registry import is_outside, lookup, remember, select


@dataclass(frozen=True)
class _Deferred:
    """A builder with its signature at hand, and its code imported only when it is called."""

    reference: str
    __signature__: inspect.Signature

    def __call__(self, **settings: Any) -> Any:
        return outside_entry(self.reference).build(**settings)


def _portable(parameter: inspect.Parameter) -> inspect.Parameter:
    """Without objects whose unpickling would import the user's code."""
    plain = parameter.default is parameter.empty or type(parameter.default) in (bool, int, float, str, type(None))
    return parameter.replace(
        default=parameter.default if plain else repr(parameter.default).partition(" at 0x")[0],
        annotation=ResNetName if parameter.annotation is ResNetName else parameter.empty,
    )


def _load(reference: str) -> Entry:
    with blaming(f"{reference} could not be imported"):
        entry = lookup(reference)
    signature = inspect.Signature([_portable(parameter) for parameter in entry.parameters.values()])
    return replace(entry, builder=_Deferred(reference, signature))


def _shape_of_examples(case: Case) -> dict[str, int]:
    examples = create(case)[1]
    shape = examples.clip_shape() if examples else None
    return {"batch": shape[0], "frames": shape[2], "size": shape[3]} if shape else {}


def resolve(patterns: Sequence[str], request: Request, timeout_s: float) -> list[Entry]:
    """The entries for a command's MODEL arguments."""
    for reference in filter(is_outside, patterns):
        with Worker(threads=1, timeout_s=timeout_s) as worker:
            try:
                entry = worker.call(_load, reference)
            except CaseFailure as failure:
                raise InputError(failure.cause if failure.bad_input else f"{reference}: {failure.cause}") from None
            remember(entry)
            if entry.origin == "user" and entry.baseline is None:
                # A factory that fails here fails again when it is counted, where that is reported.
                with contextlib.suppress(CaseFailure):
                    (case,) = plan([entry], request.suiting(entry))
                    shape: dict[str, Any] = worker.call(_shape_of_examples, case)
                    remember(replace(entry, **{k: v for k, v in shape.items() if k not in entry.parameters}))
    return select(patterns)
