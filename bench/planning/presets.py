"""The cases of the movement study."""

import itertools
from collections.abc import Collection, Sequence

from framecost.bench.planning.cases import with_options
from framecost.bench.records.case import Case
from framecost.models.registry import lookup

_SHIFTS: dict[str, tuple[object, ...]] = {"shift": ("copy", "inplace", "fused"), "fraction": (0.125, 0.25, 0.5, 1.0)}


def _variants(case: Case, fixed: Collection[str]) -> list[Case]:
    axes = {key: values for key, values in _SHIFTS.items() if key in lookup(case.model).options and key not in fixed}
    return [with_options(case, dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]


def shift_study(cases: Sequence[Case], fixed: Collection[str]) -> tuple[list[Case], list[Case]]:
    """Each model with a shift in every implementation and at several fractions, but for the options in `fixed`.

    Also returns the fused variants that were added, which not every backbone supports.
    """
    variants = [variant for case in cases for variant in _variants(case, fixed)]
    return variants, [case for case in variants if case.options.get("shift") == "fused" and "shift" not in fixed]
