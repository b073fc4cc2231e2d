"""Check a model's claims, measuring whatever their formulas ask for.

A claim states a formula for a quantity, such as "2d² extra parameters" for a layer with d channels. It is checked at
several settings, and each setting gives one "point": a measured value beside the expected one.

A formula is a function of a "trial", which is one case with the quantities that can be measured on it. `case.but(...)`
copies a case with some fields changed, and `lookup` returns a model's entry. `vary` copies a case with other axes or
options. A backbone is the image network on which one of our models is built.
"""

import itertools
import operator
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from torch import nn

from framecost.bench.counting.cases import count_case
from framecost.bench.counting.counter import Cost, params_of
from framecost.bench.planning.cases import vary
from framecost.bench.planning.plan import baseline_of
from framecost.bench.probing.search import CaseProbe, find_behaviour, probing
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import APPROXIMATE_WITHIN, ClaimCheck, Claimed, ClaimPoint, Probed, Value
from framecost.bench.workload.build import build_shapes, is_all_ours
from framecost.bench.workload.call import full_layer_name
from framecost.errors import UnsupportedError
from framecost.models.backbones.catalog import family
from framecost.models.claims import Claim
from framecost.models.registry import lookup


class CaseTrial:
    """One case as a claim's formula sees it. Each quantity is measured when a formula first asks for it.

    This implements the protocol `framecost.models.claims.Trial`. `known` holds the trials made so far, and is shared
    between them, so that no case is measured twice.

    A quantity whose name starts with `extra_` is the amount by which the model exceeds its baseline, which is the model
    that its entry names for comparison.
    """

    def __init__(self, case: Case, known: dict[Case, "CaseTrial"]) -> None:
        self.case = case
        self.model = case.model
        self.frames = case.frames
        self._known = known
        # The model's default options, overridden by those that the case sets.
        self.options: Mapping[str, Any] = lookup(case.model).options | case.options

    def at(self, case: Case) -> "CaseTrial":
        """Return the trial of another case."""
        return self._known.setdefault(case, CaseTrial(case, self._known))

    def other(self, model: str, **settings: Any) -> "CaseTrial":
        """Return another model's trial on this input and backbone. `settings` change its axes or set its options."""
        return self.at(vary(self.case.but(model=model, options={}), settings))

    @property
    def baseline(self) -> "CaseTrial":
        baseline = baseline_of(self.case)
        if baseline is None:
            raise UnsupportedError(f"{self.model} has no baseline. Register it with baseline=NAME.")
        return self.at(baseline)

    @property
    def patches(self) -> int:
        """The number of a vision transformer's patches in one frame."""
        patches = self.case.whole_patches()
        if patches is None:
            raise UnsupportedError(
                'Its formula needs frames that divide into whole patches. Give the claim at={"patches": (49,)}.'
            )
        return patches

    @cached_property
    def module(self) -> nn.Module:
        """The network, with shapes but no weights."""
        return build_shapes(self.case).module

    @cached_property
    def _cost(self) -> Cost:
        return count_case(self.case)

    @property
    def macs(self) -> int:
        return self._cost.macs

    @property
    def attention_macs(self) -> int:
        """The part of `macs` that is in fused attention's scores and weighted sums, without its projections."""
        return self._cost.attention_macs

    @property
    def extra_params(self) -> int:
        """The parameters beyond the baseline's. The layer named "" is the whole model."""
        return self.params_in("") - self.baseline.params_in("")

    @property
    def extra_macs(self) -> int:
        return self.macs - self.baseline.macs

    @property
    def extra_bytes_moved(self) -> int:
        return self._cost.bytes_moved - self.baseline._cost.bytes_moved

    def _full_name(self, layer: str) -> str:
        """Expand the end of a layer's dotted name to the whole name."""
        return full_layer_name(layer, dict(self.module.named_modules()))

    def params_in(self, layer: str) -> int:
        return params_of(self.module.get_submodule(self._full_name(layer)))

    def macs_in(self, layer: str) -> int:
        return self._cost.by_module[self._full_name(layer)]["macs"]

    def _probing(self) -> AbstractContextManager[CaseProbe]:
        """Start a probe of the case. `shrink` lets the probe use smaller frames, if the model takes them."""
        return probing(_with_tiny_frames(self.case), shrink=True)

    @cached_property
    def order(self) -> str | None:
        """Whether the output depends on the order of the frames, as a probe finds it."""
        with self._probing() as probe:
            # The result's `order` is "sensitive", "reversal-blind" or "invariant".
            return probe.order().order

    @cached_property
    def causal(self) -> bool | None:
        """Whether no position in time depends on a later frame. It is None if the probe finds no time axis."""
        with self._probing() as probe:
            return probe.causal()

    @cached_property
    def receptive_field(self) -> int | str:
        """The number of frames that affect one position in time, or "whole clip" if all of them do."""
        with self._probing() as probe:
            return probe.field()

    def receptive_field_at(self, layer: str | None) -> int | str:
        """The receptive field in frames at a layer, or at the output for None."""
        with self._probing() as probe:
            return probe.field_at(layer)


# Our convolutional models are probed on frames with sides of this many pixels.
_TINY_SIZE = 8
_RELATIONS = {"=": operator.eq, "<": operator.lt, ">": operator.gt}
# Every trial of this process. A baseline that several models share is thus measured only once.
_trials: dict[Case, CaseTrial] = {}


def _with_tiny_frames(case: Case) -> Case:
    """Shrink the frames of our own convolutional models further than a probe would. Other cases stay as they are.

    `framecost table` probes many of these models, and the smaller frames save two thirds of the probes' arithmetic. An
    architecture from a paper, whose entry has a `publication`, is not shrunk here, because it may refuse so small a
    size.
    """
    if is_all_ours(case) and family(case.backbone) == "convolutional" and not lookup(case.model).publication:
        return case.resized(min(case.size, _TINY_SIZE))
    return case


def probe_and_check(case: Case) -> Claimed:
    """Probe the case's order, causality and receptive field, and then check its model's claims."""
    probed = find_behaviour(_with_tiny_frames(case))
    return Claimed(**dict(probed), claims=check_claims(case, probed))


def check_claims(case: Case, probed: Probed) -> list[ClaimCheck]:
    """Check each of the model's claims. `probed` holds a probe's results for this case, which are used again."""
    # The formulas are written for one RGB clip, and hold for any weights.
    trial = CaseTrial(case, _trials).at(case.but(batch=1, channels=None, weights=None))
    # A cached_property keeps its value in the instance's dict, so this sets the trial's `order`, `causal` and
    # `receptive_field` without another probe.
    vars(trial).update(probed.model_dump(include={"order", "causal", "receptive_field"}, exclude_unset=True))
    return [_check(claim, trial) for claim in lookup(case.model).claims]


def _check(claim: Claim, base_trial: CaseTrial) -> ClaimCheck:
    """Check one claim at every combination of the settings in `claim.at`, each applied to `base_trial`'s case.

    `claim.at` maps an axis or an option to its values, as in {"frames": (4, 16)}.
    """
    points = []
    why_unsupported = ""
    # A claim may give a `reason` why the measured value differs from the expected one, and a formula `gap` for that
    # difference. The reason is reported only if the formula gives the exact difference at every point.
    reason_holds = True
    for values in itertools.product(*claim.at.values()):
        settings = dict(zip(claim.at, values, strict=True))
        trial = base_trial.at(vary(base_trial.case, settings))
        try:
            # `measured` is a trial's attribute or a formula, and `expected` is a formula or a constant.
            measured: Any = getattr(trial, claim.measured) if isinstance(claim.measured, str) else claim.measured(trial)
            expected: Any = claim.expected(trial) if callable(claim.expected) else claim.expected
            if claim.gap is not None:
                reason_holds &= _are_numbers(measured, expected) and measured - expected == claim.gap(trial)
        except UnsupportedError as error:
            why_unsupported = str(error)
            continue
        points.append(_point(claim, settings, measured, expected))

    # `claim.says` is the claim in words. The verdict stays "exact" only if there are points, and every one holds.
    check = ClaimCheck(says=claim.says, relation=claim.relation, verdict="exact", points=points)
    misses = [point for point in points if not point.holds]
    if not points:
        check.verdict = "unchecked"
        check.reason = why_unsupported
    elif misses:
        is_approximate = claim.relation == "=" and all(map(_is_near_miss, misses))
        check.verdict = "approximate" if is_approximate else "differs"
        check.reason = claim.reason if reason_holds else ""
    return check


def _is_near_miss(point: ClaimPoint) -> bool:
    """Whether the measured value is within APPROXIMATE_WITHIN, a small share, of the expected one."""
    return point.deviation is not None and abs(point.deviation) <= APPROXIMATE_WITHIN


def _are_numbers(*values: Value) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


def _point(claim: Claim, settings: dict[str, Any], measured: Any, expected: Any) -> ClaimPoint:
    """Compare a measured value with the expected one. The deviation is their difference, as a share of the expected."""
    are_numbers = _are_numbers(measured, expected)
    # Values such as "whole clip" can be equal, but neither is less than the other.
    are_comparable = are_numbers or claim.relation == "="
    holds = are_comparable and _RELATIONS[claim.relation](measured, expected)
    deviation = (measured - expected) / abs(expected) if are_numbers and expected != 0 else None
    return ClaimPoint(at=settings, measured=measured, expected=expected, holds=holds, deviation=deviation)
