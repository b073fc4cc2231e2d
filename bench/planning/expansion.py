"""From a suite's axes to its cases."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from framecost.bench.host.devices import resolve_device
from framecost.bench.planning.cases import (
    Request,
    cases_for,
    require_runtimes,
    vary,
    with_axes,
)
from framecost.bench.planning.suite import Suite, refuse_if_huge
from framecost.bench.records.case import Case
from framecost.errors import InputError
from framecost.models.backbones.catalog import require_known
from framecost.models.entry import Entry


def first_request(suite: Suite) -> Request:
    """The first value of every axis."""
    first = {name: values[0] for name, values in suite.shared_axes().items() if name in Request.__dataclass_fields__}
    # The other runtimes run on the CPU, and torch is compared with them there.
    first = ({"device": "cpu"} if set(suite.along("runtime")) - {"torch"} else {}) | first
    options = {key: values[0] for key, values in suite.set.items()}
    return Request(
        **first,
        backbones=(suite.along("backbone"))[:1],
        options=options,
        layouts=suite.layout or (),
        weights=suite.weights or (),
        baseline=suite.baseline,
        video=suite.video,
        flow=suite.flow,
    )


def named_variants(suite: Suite) -> list[dict[str, str]]:
    """The later values that are text, and so may lead a factory to another file."""
    axes = suite.set | {"backbone": suite.along("backbone")}
    return [{key: value} for key, values in axes.items() for value in values[1:] if type(value) is str]


def _own_axes(entry: Entry, suite: Suite) -> dict[str, list[Any]]:
    axes = {key: values for key, values in suite.set.items() if key in entry.options}
    return axes | (
        {"backbone": suite.along("backbone")} if suite.along("backbone") and "backbone" in entry.parameters else {}
    )


def _combinations(axes: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def expand(entries: Sequence[Entry], suite: Suite) -> list[list[Case]]:
    """Cases in groups that share an input and conditions, since those are compared most."""
    variants = sum(math.prod(map(len, _own_axes(entry, suite).values())) for entry in entries)
    refuse_if_huge(variants * suite.cases_per_model(), exact=True)
    if suite.along("fps") and set(suite.along("mode")) != {"stream"}:
        raise InputError("--fps is the rate of live video. Use it with --mode stream alone.")
    for device in suite.device or []:
        resolve_device(device)
    for entry in (entry for entry in entries if entry.origin == "user"):
        channels = entry.channels_argument if suite.along("channels") else None
        entry.require_arguments({"frames", "size", "classes", channels or "", *_own_axes(entry, suite)})
    if all(entry.origin != "user" for entry in entries):
        for backbone in suite.along("backbone"):
            require_known(backbone)
    models = dict.fromkeys(
        vary(case, own)
        for entry, case in zip(entries, cases_for(entries, first_request(suite)), strict=True)
        for own in _combinations(_own_axes(entry, suite))
    )
    groups = [[with_axes(case, shared) for case in models] for shared in _combinations(suite.shared_axes())]
    require_runtimes(itertools.chain(*groups))
    # --optimize gives another runtime the same case again.
    first_in = {case: id(group) for group in reversed(groups) for case in group}
    return [own for group in groups if (own := [case for case in group if first_in[case] == id(group)])]
