"""What has been printed about an architecture. Nothing here is measured."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from framecost.models.protocol import Protocol
from framecost.models.registry import Builder, amend, register

PYSLOWFAST = "facebookresearch/SlowFast"
SECOND_LSTM_BIAS = "nn.LSTM keeps two bias vectors where the paper's has one, which adds 4h parameters."


@dataclass(frozen=True)
class Publication:
    """What a paper says about its model. Printed figures are text, since their digits show how they were rounded.

    `checked_against` is an independent implementation with the same counts; without one the network is a reconstruction
    from the paper. `views` are clips and crops at test time. `note` explains a known difference.
    """

    source: str
    params_m: str | None = None
    gmacs: str | None = None
    views: tuple[int, int] | None = None
    checked_against: str | None = None
    note: str = ""
    accuracies: Mapping[str, float] = field(default_factory=dict)


def published(name: str, publication: Publication, **registration: Any) -> Callable[[Builder], Builder]:
    """Register a published architecture. `needs` names the library that builds it, if one does, and
    `protocol` says how its clips were cut."""
    needs, protocol = registration.pop("needs", None), registration.pop("protocol", Protocol())

    def decorate(builder: Builder) -> Builder:
        register(name, **registration)(builder)
        amend(name, publication=publication, needs=needs, protocol=protocol, origin="zoo" if needs else "ours")
        return builder

    return decorate
