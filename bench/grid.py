"""The cases of a sweep."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from framecost.bench.case import Case
from framecost.bench.machine import resolve_device
from framecost.bench.planning import Request, plan, vary, with_axes, with_baselines
from framecost.bench.suite import Suite, refuse_if_huge
from framecost.errors import InputError
from framecost.models.backbones.catalog import require_known
from framecost.models.entry import Entry


def first_request(suite: Suite) -> Request:
    """The first value of every axis."""
    first = {name: values[0] for name, values in suite.shared_axes().items() if name in Request.__dataclass_fields__}
    options = {key: values[0] for key, values in suite.set.items()}
    return Request(
        **first,
        backbones=(suite.backbone or [])[:1],
        options=options,
        layout=suite.layout,
        video=suite.video,
        flow=suite.flow,
    )


def named_variants(suite: Suite) -> list[dict[str, str]]:
    """The later values that are text, and so may lead a factory to another file."""
    axes = suite.set | {"backbone": suite.backbone or []}
    return [{key: value} for key, values in axes.items() for value in values[1:] if isinstance(value, str)]


def _own_axes(entry: Entry, suite: Suite) -> dict[str, list[Any]]:
    axes = {key: values for key, values in suite.set.items() if key in entry.options}
    return axes | ({"backbone": suite.backbone} if suite.backbone and "backbone" in entry.parameters else {})


def _combinations(axes: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def expand(entries: Sequence[Entry], suite: Suite) -> list[list[Case]]:
    """Cases in groups that share an input and conditions, since those are compared most."""
    variants = sum(math.prod(map(len, _own_axes(entry, suite).values())) for entry in entries)
    refuse_if_huge(variants * suite.cases_per_model(), exact=True)
    if suite.fps and set(suite.mode or ()) != {"stream"}:
        raise InputError("--fps is the rate of live video. Use it with --mode stream alone.")
    for device in suite.device or []:
        resolve_device(device)
    for entry in (entry for entry in entries if entry.origin == "user"):
        entry.require_arguments({"frames", "size", "classes", *_own_axes(entry, suite)})
    if all(entry.origin != "user" for entry in entries):
        for backbone in suite.backbone or []:
            require_known(backbone)
    models = dict.fromkeys(
        vary(case, own)
        for entry, case in zip(entries, plan(entries, first_request(suite)), strict=True)
        for own in _combinations(_own_axes(entry, suite))
    )
    return [[with_axes(case, shared) for case in models] for shared in _combinations(suite.shared_axes())]


def with_sweep_baselines(
    groups: list[list[Case]], chosen: str | None
) -> tuple[list[list[Case]], dict[Case, Case | None]]:
    """A chosen baseline joins each group. A model's own is used only if the sweep holds it anyway."""
    baselines: dict[Case, Case | None] = {}
    complete = []
    for group in groups:
        members = set(group)
        pairs = with_baselines(group, chosen)
        if not chosen:
            pairs = {case: pairs[case] if pairs[case] in members else None for case in group}
        complete.append([case for case in pairs if case not in baselines])
        baselines.update(pairs)
    return complete, baselines
