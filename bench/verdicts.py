"""Check a model's claims against measurements."""

import itertools
import operator
from typing import Any

from framecost.bench.case import Case
from framecost.bench.planning import vary
from framecost.bench.records import APPROXIMATE_WITHIN, ClaimCheck, ClaimPoint, Value
from framecost.bench.trial import CaseTrial
from framecost.errors import UnsupportedError
from framecost.models.claims import Claim
from framecost.models.registry import lookup

_RELATIONS = {"=": operator.eq, "<": operator.lt, ">": operator.gt}
_trials: dict[Case, CaseTrial] = {}


def check_claims(case: Case, probed: dict[str, Any]) -> list[ClaimCheck]:
    """`probed` is what probing found for this case, which need not be found again."""
    # The formulas are for one clip.
    trial = CaseTrial(case, _trials).at(case.but(batch=1))
    vars(trial).update({name: probed[name] for name in ("order", "causal", "receptive_field") if name in probed})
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
