"""Which baseline each case is compared with, and which cases are timed together."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from framecost.axes import axes_of
from framecost.bench.planning.cases import classes_for, on_its_runtime
from framecost.bench.records.case import Case
from framecost.errors import InputError
from framecost.models.backbones.catalog import family
from framecost.models.registry import is_outside, lookup


@dataclass(frozen=True)
class Plan:
    """The cases to measure, in groups that should be timed together, and the baseline of each.

    A baseline that is in no group is measured only to be compared with, and gets no record.
    """

    groups: list[list[Case]]
    baselines: dict[Case, Case | None]

    @staticmethod
    def alone(cases: Sequence[Case]) -> "Plan":
        return Plan([list(cases)], dict.fromkeys(cases))

    @property
    def cases(self) -> list[Case]:
        return [case for group in self.groups for case in group]

    def beside_baselines(self, cases: Iterable[Case]) -> dict[Case, Case | None]:
        """Each case after its baseline, and each once."""
        return {each: self.baselines[each] for case in cases for each in (self.baselines[case], case) if each}


def baseline_of(case: Case, chosen: str | None = None) -> Case | None:
    """The chosen baseline, or else the model's own, on the same input."""
    name = chosen or lookup(case.model).baseline
    if name is None:
        return None
    entry = lookup(name)
    # A baseline stands at its defaults, and shares only the options that have none.
    options = {key: value for key, value in case.options.items() if entry.options.get(key) is Parameter.empty}
    if name == case.model:
        return case.but(options=options, weights=case.weights if options == case.options else None)
    if not lookup(case.model).case_describes_inputs:
        raise InputError(
            f"{case.model} brings inputs that are no clip of the size that it was told, so {name} cannot be fed the "
            "same. Give their shape with --size and --channels, or leave out --baseline and name both models."
        )
    shares_backbone = family(case.backbone) != "other" and entry.takes_backbone(case.backbone or "")
    baseline = case.but(
        model=name,
        weights=None,
        options=options,
        classes=classes_for(entry, case.classes),
        backbone=case.backbone if shares_backbone else entry.backbone,
        layout=(entry.own_layout if is_outside(name) else case.layout) if entry.origin == "user" else None,
    )
    return on_its_runtime(baseline)


def with_baselines(cases: Sequence[Case], chosen: str | None) -> dict[Case, Case | None]:
    """Each case with its baseline. A baseline that is not among the cases joins them."""
    with_weights = {case.but(weights=None): case for case in cases if case.weights}
    baselines = {case: (base := baseline_of(case, chosen)) and with_weights.get(base, base) for case in cases}
    return baselines | {base: base for base in baselines.values() if base and base not in baselines}


def repeated_baselines(
    cases: Sequence[Case], baselines: Mapping[Case, Case | None], labels: Mapping[str, str]
) -> list[str]:
    """A sentence for each model that gets a second row, as the baseline of a case with another input."""

    def axes(case: Case) -> dict[str, Any]:
        size = "x".join(map(str, case.sides())) if case.frame_width else case.size
        return {axis: getattr(case, axis) for axis in axes_of("input")} | {"size": size}

    asked, found = {case.model: case for case in cases}, []
    for case, base in baselines.items():
        if base and base not in cases and (named := asked.get(base.model)):
            flags = " ".join(f"--{axis} {n}" for axis, n in axes(base).items() if n and n != axes(named)[axis])
            name, other = (labels.get(each.model, each.model) for each in (base, case))
            found += [f"{name} gets a second row, to match {other}. For one row, add {flags}."] if flags else []
    return list(dict.fromkeys(found))


def sweep_plan(groups: list[list[Case]], chosen: str | None) -> Plan:
    """Give a sweep its baselines. A chosen one joins each group. A model's own is used only if the sweep holds it."""
    baselines: dict[Case, Case | None] = {}
    complete = []
    for group in groups:
        members = set(group)
        pairs = with_baselines(group, chosen)
        if not chosen:
            pairs = {case: pairs[case] if pairs[case] in members else None for case in group}
        complete.append([case for case in pairs if case not in baselines])
        baselines.update(pairs)
    return Plan(complete, baselines)
