"""From a suite to its plan: the cases, the baseline of each, and which of them are timed together.

In a suite, `set` holds the values of the models' options, and the shared axes are those that every model takes.
`lookup` finds a model's entry, whose `origin` is "user" for the user's own model. An entry's `parameters` are its
factory's arguments, and its `options` map the model's own options to their defaults. A backbone is the image network
that a model is built on.

`resolve` finds the entries that MODEL arguments name, and `cases_for` makes a case of each. `vary` copies a case with
other options or axes. `models_and_blocks` lists a suite's MODELs, including the user's modules given with --temporal.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Any

from framecost.axes import AXES, axes_of
from framecost.bench.host.devices import resolve_device
from framecost.bench.planning.cases import (
    Request,
    cases_for,
    classes_for,
    require_runtimes,
    vary,
    warnings_for_unused_settings,
    with_applicable_settings,
    with_axes,
)
from framecost.bench.planning.resolve import resolve
from framecost.bench.planning.suite import Suite, refuse_if_huge
from framecost.bench.records.case import Case
from framecost.errors import InputError
from framecost.models.backbones.catalog import family, require_known
from framecost.models.entry import Entry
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
        """A plan in which these cases are one group, and have no baselines."""
        return Plan([list(cases)], dict.fromkeys(cases))

    @property
    def cases(self) -> list[Case]:
        return [case for group in self.groups for case in group]

    def with_cases(self, new: Mapping[Case, Case]) -> "Plan":
        """The plan with each case replaced by the case that `new` maps it to."""
        groups = [[new[case] for case in group] for group in self.groups]
        return Plan(groups, {new[case]: baseline and new[baseline] for case, baseline in self.baselines.items()})

    def cases_and_baselines(self, cases: Iterable[Case]) -> dict[Case, Case | None]:
        """Return these cases together with their baselines, as the keys of a dictionary.

        Each key's value is its own baseline. A baseline comes before the cases that use it.
        """
        return {each: self.baselines[each] for case in cases for each in (self.baselines[case], case) if each}


def first_request(suite: Suite) -> Request:
    """Make a `Request`, which holds the settings for one case of each model, from the first value of every axis."""
    first = {name: values[0] for name, values in suite.shared_axes().items() if name in Request.__dataclass_fields__}
    # Runtimes other than torch run on the CPU. If any is asked for, the CPU is the default, so that torch is compared
    # with it there.
    first = ({"device": "cpu"} if set(suite.values_on("runtime")) - {"torch"} else {}) | first
    options = {key: values[0] for key, values in suite.set.items()}
    return Request(
        **first,
        backbones=suite.values_on("backbone")[:1],
        options=options,
        layouts=suite.layout or (),
        weights=suite.weights or (),
        baseline=suite.baseline,
        video=suite.video,
        flow=suite.flow,
    )


def later_text_values(suite: Suite) -> list[dict[str, str]]:
    """List the text values, after the first, of each option and of the backbone.

    Such a value may name a file that a user's factory reads, and the files that it reads are watched for changes.
    A model is first built with the first values, so those are covered already.
    """
    axes = suite.set | {"backbone": suite.values_on("backbone")}
    return [{key: value} for key, values in axes.items() for value in values[1:] if type(value) is str]


def _axes_of_model(entry: Entry, suite: Suite) -> dict[str, list[Any]]:
    """The suite's values for this model's options, and for the backbone if the model takes one."""
    axes = {key: values for key, values in suite.set.items() if key in entry.options}
    return axes | (
        {"backbone": suite.values_on("backbone")}
        if suite.values_on("backbone") and "backbone" in entry.parameters
        else {}
    )


def _combinations(axes: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _require_settings_act(suite: Suite, cases: Sequence[Case]) -> None:
    """Refuse an axis that was given and acts on none of the cases."""
    for name, axis in AXES.items():
        # An axis with a `mode` acts only in that mode. One with `is_for` acts only on the models whose entries list it
        # in `own_axes`, and `is_for` describes those models in words.
        if not (axis.mode or axis.is_for) or not suite.values_on(name):
            continue
        flag = f"--{name.replace('_', '-')}"
        if axis.mode and axis.mode not in suite.values_on("mode"):
            raise InputError(f"{flag} acts only in one mode. Add `--mode {axis.mode}`.")
        if axis.is_for and not any(name in lookup(case.model).own_axes for case in cases):
            raise InputError(f"{flag} is for {axis.is_for}. Leave it out.")
    # This refuses a runtime whose libraries are not installed.
    require_runtimes(cases)


def expand(entries: Sequence[Entry], suite: Suite) -> list[list[Case]]:
    """Make every case of a suite. Cases that differ only in the model are compared most, so they form a group."""
    variants = sum(math.prod(map(len, _axes_of_model(entry, suite).values())) for entry in entries)
    # `exact` says that this is the true number of cases, and not a lower bound.
    refuse_if_huge(variants * suite.cases_per_model(), exact=True)
    # This refuses a device that is not here.
    for device in suite.device or []:
        resolve_device(device)
    for entry in (entry for entry in entries if entry.origin == "user"):
        # Refuse a user's factory that has a required argument which nothing gives. `channels_argument` is its name for
        # the number of channels, if it has one.
        channels = entry.channels_argument if suite.values_on("channels") else None
        entry.require_arguments({"frames", "size", "classes", channels or "", *_axes_of_model(entry, suite)})
    # A user's factory may take any name as its backbone. Other models take only known ones.
    if all(entry.origin != "user" for entry in entries):
        for backbone in suite.values_on("backbone"):
            require_known(backbone)
    models = dict.fromkeys(
        vary(case, settings)
        for entry, case in zip(entries, cases_for(entries, first_request(suite)), strict=True)
        for settings in _combinations(_axes_of_model(entry, suite))
    )
    groups = [[with_axes(case, shared) for case in models] for shared in _combinations(suite.shared_axes())]
    _require_settings_act(suite, list(itertools.chain(*groups)))
    # Some settings do not act on every case, as --optimize does not on another runtime. So a case may have come up in
    # several groups, and it stays in the first.
    first_group_of = {case: id(group) for group in reversed(groups) for case in group}
    groups_without_repeats = ([case for case in group if first_group_of[case] == id(group)] for group in groups)
    return [group for group in groups_without_repeats if group]


def _table_request(suite: Suite) -> Request:
    """Make a request that has all of the suite's backbones.

    A sweep has a case for each backbone, but a table does not. In a table, each model takes the one backbone that is of
    its family, convolutional or attention.
    """
    return replace(first_request(suite), backbones=suite.values_on("backbone"))


def table_cases(suite: Suite, default_backbones: Sequence[str], warn: Callable[[str], None]) -> list[Case]:
    """A case for each model on each runtime, from a suite with one value on each other axis.

    `default_backbones` are a preset's. They serve the families for which the suite names no backbone.
    """
    request = replace(_table_request(suite), default_backbones=default_backbones)
    models = cases_for(resolve(suite.models_and_blocks(), request, suite.limits()), request)
    for sentence in warnings_for_unused_settings(models, request):
        warn(sentence)
    # A request has no field for some axes, such as the runtime. Those are applied to its cases here.
    other_settings = _combinations(
        {name: values for name, values in suite.shared_axes().items() if not hasattr(request, name)}
    )
    cases = list(dict.fromkeys(with_axes(case, settings) for case in models for settings in other_settings))
    if set(suite.values_on("optimize")) - {"none"} and all(case.runtime != "torch" for case in cases):
        raise InputError("--optimize is for `--runtime torch`. Leave one of them out.")
    _require_settings_act(suite, cases)
    return cases


def _chosen_baseline(suite: Suite, request: Request) -> str | None:
    if suite.baseline is None:
        return None
    first, *others = resolve([suite.baseline], request, suite.limits())
    if others:
        raise InputError(f"`--baseline {suite.baseline}` matches {1 + len(others)} models. Name one.")
    return first.name


def baselines_of(cases: Sequence[Case], suite: Suite) -> dict[Case, Case | None]:
    """Give each of a table's cases the suite's baseline, or else the baseline that its model's entry names."""
    return with_baselines(cases, _chosen_baseline(suite, _table_request(suite)))


def baseline_of(case: Case, chosen: str | None = None) -> Case | None:
    """Make a case's baseline, on the same input. Its model is `chosen`, or else the one that the entry names."""
    name = chosen or lookup(case.model).baseline
    if name is None:
        return None
    entry = lookup(name)
    # A baseline keeps its default options. It takes from the case only the options that have no default.
    options = {key: value for key, value in case.options.items() if entry.options.get(key) is Parameter.empty}
    if name == case.model:
        return case.but(options=options, weights=case.weights if options == case.options else None)
    # A factory may return inputs of its own, which the case's frames, size and channels do not describe.
    if not lookup(case.model).case_describes_inputs:
        raise InputError(
            f"{case.model} brings inputs that are no clip of the size that it was told, so {name} cannot be fed the "
            "same. Give their shape with --size and --channels, or leave out --baseline and name both models."
        )
    # A backbone's family is "other" if framecost does not know that backbone.
    shares_backbone = family(case.backbone) != "other" and entry.takes_backbone(case.backbone or "")
    baseline = case.but(
        model=name,
        weights=None,
        options=options,
        # This is None if the baseline's factory takes no number of classes.
        classes=classes_for(entry, case.classes),
        backbone=case.backbone if shares_backbone else entry.backbone,
        # Only a user's model has a layout, which is the order of its input's axes. One that is named from outside, as
        # in my.py:build, has the layout that was found for it.
        layout=(entry.own_layout if is_outside(name) else case.layout) if entry.origin == "user" else None,
    )
    # This resets the settings that cannot act on the baseline's model.
    return with_applicable_settings(baseline)


def with_baselines(cases: Sequence[Case], chosen: str | None) -> dict[Case, Case | None]:
    """Each case with its baseline. A baseline that is not among the cases joins them."""
    # A baseline is made without weights. If the same case was asked for with weights, that one serves instead.
    with_weights = {case.but(weights=None): case for case in cases if case.weights}
    baselines = {case: (base := baseline_of(case, chosen)) and with_weights.get(base, base) for case in cases}
    return baselines | {base: base for base in baselines.values() if base and base not in baselines}


def repeated_baselines(
    cases: Sequence[Case], baselines: Mapping[Case, Case | None], labels: Mapping[str, str]
) -> list[str]:
    """A sentence for each model that gets a second row, as the baseline of a case with another input.

    `labels` maps a model to its label.
    """

    def axes(case: Case) -> dict[str, Any]:
        """The case's values on the axes that shape its input, as they would be typed."""
        size = "x".join(map(str, case.sides())) if case.frame_width else case.size
        return {axis: getattr(case, axis) for axis in axes_of("input")} | {"size": size}

    asked = {case.model: case for case in cases}
    sentences = []
    for case, base in baselines.items():
        if base and base not in cases and (named := asked.get(base.model)):
            flags = " ".join(f"--{axis} {n}" for axis, n in axes(base).items() if n and n != axes(named)[axis])
            name, other = (labels.get(each.model, each.model) for each in (base, case))
            sentences += [f"{name} gets a second row, to match {other}. For one row, add `{flags}`."] if flags else []
    return list(dict.fromkeys(sentences))


def sweep_plan(suite: Suite, warn: Callable[[str], None]) -> Plan:
    """Plan a sweep. A chosen baseline joins each group. An entry's baseline is used only if it is in the group.

    A temporal block is judged by what it adds to a clip's cost, so the entries' baselines also join a group with one.
    """
    request = first_request(suite)
    groups = expand(resolve(suite.models_and_blocks(), request, suite.limits(), later_text_values(suite)), suite)
    for sentence in warnings_for_unused_settings(list(itertools.chain(*groups)), _table_request(suite)):
        warn(sentence)
    chosen = _chosen_baseline(suite, request)
    baselines: dict[Case, Case | None] = {}
    groups_with_baselines = []
    for group in groups:
        members = set(group)
        baselines_in_group = with_baselines(group, chosen)
        has_block = any(case.is_block() and case.takes_whole_clips() for case in group)
        if not (chosen or has_block):
            baselines_in_group = {
                case: baselines_in_group[case] if baselines_in_group[case] in members else None for case in group
            }
        groups_with_baselines.append([case for case in baselines_in_group if case not in baselines])
        baselines.update(baselines_in_group)
    return Plan(groups_with_baselines, baselines)
