"""Check a model's claims, measuring whatever their formulas ask for."""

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
    """Implements `framecost.models.claims.Trial`. Trials that share `known` measure a case once."""

    def __init__(self, case: Case, known: dict[Case, "CaseTrial"]) -> None:
        self.case, self._known = case, known
        self.model, self.frames = case.model, case.frames
        self.options: Mapping[str, Any] = lookup(case.model).options | case.options

    def at(self, case: Case) -> "CaseTrial":
        return self._known.setdefault(case, CaseTrial(case, self._known))

    def other(self, model: str, **settings: Any) -> "CaseTrial":
        return self.at(vary(self.case.but(model=model, options={}), settings))

    @property
    def baseline(self) -> "CaseTrial":
        baseline = baseline_of(self.case)
        if baseline is None:
            raise UnsupportedError(f"{self.model} has no baseline. Register it with baseline=NAME.")
        return self.at(baseline)

    @property
    def patches(self) -> int:
        return self.case.whole_patches() or 0

    @cached_property
    def module(self) -> nn.Module:
        return build_shapes(self.case).module

    @cached_property
    def _cost(self) -> Cost:
        return count_case(self.case)

    @property
    def macs(self) -> int:
        return self._cost.macs

    @property
    def attention_macs(self) -> int:
        return self._cost.attention_macs

    @property
    def extra_params(self) -> int:
        return self.params_in("") - self.baseline.params_in("")

    @property
    def extra_macs(self) -> int:
        return self.macs - self.baseline.macs

    @property
    def extra_bytes_moved(self) -> int:
        return self._cost.bytes_moved - self.baseline._cost.bytes_moved

    def _full_name(self, layer: str) -> str:
        return full_layer_name(layer, dict(self.module.named_modules()))

    def params_in(self, layer: str) -> int:
        return params_of(self.module.get_submodule(self._full_name(layer)))

    def macs_in(self, layer: str) -> int:
        return self._cost.by_module[self._full_name(layer)]["macs"]

    def _probing(self) -> AbstractContextManager[CaseProbe]:
        return probing(_tiny(self.case), shrink=True)

    @cached_property
    def order(self) -> str | None:
        with self._probing() as probe:
            return probe.order().order

    @cached_property
    def causal(self) -> bool | None:
        with self._probing() as probe:
            return probe.causal()

    @cached_property
    def receptive_field(self) -> int | str:
        with self._probing() as probe:
            return probe.field()

    def receptive_field_at(self, layer: str | None) -> int | str:
        with self._probing() as probe:
            return probe.field_at(layer)


_TINY_SIZE = 8
_RELATIONS = {"=": operator.eq, "<": operator.lt, ">": operator.gt}
_trials: dict[Case, CaseTrial] = {}


def _tiny(case: Case) -> Case:
    """Give our ResNets even smaller frames, which saves two thirds of the arithmetic of a table's many probes."""
    is_ours = is_all_ours(case) and family(case.backbone) == "convolutional" and not lookup(case.model).publication
    return case.resized(min(case.size, _TINY_SIZE)) if is_ours else case


def probe_and_check(case: Case) -> Claimed:
    probed = find_behaviour(_tiny(case))
    return Claimed(**dict(probed), claims=check_claims(case, probed))


def check_claims(case: Case, probed: Probed) -> list[ClaimCheck]:
    """Check each of the model's claims. What was `probed` for this case need not be found again."""
    # The formulas are for one RGB clip.
    trial = CaseTrial(case, _trials).at(case.but(batch=1, channels=None, weights=None))
    vars(trial).update(probed.model_dump(include={"order", "causal", "receptive_field"}, exclude_unset=True))
    return [_check(claim, trial) for claim in lookup(case.model).claims]


def _check(claim: Claim, origin: CaseTrial) -> ClaimCheck:
    points, explained, refusal = [], True, ""
    for values in itertools.product(*claim.at.values()):
        at = dict(zip(claim.at, values, strict=True))
        trial = origin.at(vary(origin.case, at))
        try:
            measured: Any = getattr(trial, claim.measured) if isinstance(claim.measured, str) else claim.measured(trial)
            expected: Any = claim.expected(trial) if callable(claim.expected) else claim.expected
        except UnsupportedError as error:
            refusal = str(error)
            continue
        points.append(_point(claim, at, measured, expected))
        if claim.gap:
            explained &= _numbers(measured, expected) and measured - expected == claim.gap(trial)
    check = ClaimCheck(says=claim.says, relation=claim.relation, verdict="exact", points=points)
    misses = [point.deviation for point in points if not point.holds]
    if not points:
        check.verdict, check.reason = "unchecked", refusal
    elif misses:
        close = claim.relation == "=" and all(d is not None and abs(d) <= APPROXIMATE_WITHIN for d in misses)
        check.verdict = "approximate" if close else "differs"
        check.reason = claim.reason if explained else ""
    return check


def _numbers(*values: Value) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


def _point(claim: Claim, at: dict[str, Any], measured: Any, expected: Any) -> ClaimPoint:
    numeric = _numbers(measured, expected)
    holds = (numeric or claim.relation == "=") and _RELATIONS[claim.relation](measured, expected)
    deviation = (measured - expected) / abs(expected) if numeric and expected else None
    return ClaimPoint(at=at, measured=measured, expected=expected, holds=holds, deviation=deviation)
