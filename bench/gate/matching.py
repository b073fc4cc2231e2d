"""The cases of both sides, counted on both, with a name for each. A renamed model is matched with its predecessor."""

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from framecost.bench.gate.renames import predecessors
from framecost.bench.gate.side import Side, on_both
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Counts
from framecost.bench.workers.terms import CaseFailure
from framecost.errors import InputError, suggest

Counted = Counts | CaseFailure
_GONE = CaseFailure("unsupported", "The base has this case, and the working tree does not.")


@dataclass
class SidePlan:
    cases: list[Case] = field(default_factory=list)
    # Patterns that gave no case. Their code raised if the status is "error".
    missing: dict[str, CaseFailure] = field(default_factory=dict)
    refusal: CaseFailure | None = None


@dataclass
class Match:
    """One case with its counts on both sides. `imports` is the audit of what the sides loaded."""

    case: Case
    base: Counted
    now: Counted
    imports: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    is_first: bool = False
    # The base's name for a model that was renamed or moved.
    formerly: str | None = None
    # What the change removes, if the base lacks the model and nothing says which of these it replaces.
    may_replace: Sequence[str] = ()
    # Each side's counts by layer, where a count rose.
    layers: Sequence[Any] = (None, None)

    def is_new_setting(self) -> bool:
        """Whether the base has the model, and says that it does not take this setting or option."""
        if self.formerly or self.may_replace or not isinstance(self.base, CaseFailure):
            return False
        return self.base.status == "unsupported" or self.base.unknown_option


def plan_of(side: Side, asked: Mapping[str, Any], patterns: Sequence[str]) -> SidePlan:
    side.fresh()
    try:
        found = side.call("plan", dict(asked), list(patterns))
    except CaseFailure as failure:
        return SidePlan(refusal=failure)
    missing = {
        pattern: CaseFailure("error" if raised else "unsupported", cause.replace(f"{side.tree}/", ""))
        for pattern, (cause, raised) in found["missing"].items()
    }
    return SidePlan([Case(**fields) for fields in found["cases"]], missing)


def require_usable(base: SidePlan, now: SidePlan) -> None:
    """Refuse a request that the base cannot take either: it is a mistake, and no regression."""
    if now.refusal and (not base.cases or now.refusal.bad_input):
        raise InputError(now.refusal.cause)
    for pattern, failure in now.missing.items():
        if not any(_names(pattern, case) for case in base.cases):
            raise InputError(failure.cause)


def _names(pattern: str, case: Case) -> bool:
    return case.model == pattern or fnmatch.fnmatchcase(case.model, pattern)


def count_all(side: Side, cases: Sequence[Case]) -> dict[Case, tuple[Counted, dict[str, Any]]]:
    counted: dict[Case, tuple[Counted, dict[str, Any]]] = {}
    loaded = None
    for case in cases:
        # Two models of the user's may each have a package of the same name.
        wanted = (case.device, case.model if ":" in case.model else None)
        if wanted != loaded:
            side.fresh(1, case.device)
        loaded = wanted
        try:
            counts = Counts(**side.call("count", case.model_dump()))
        except CaseFailure as failure:
            counted[case], loaded = (failure, {}), None
            continue
        try:
            counted[case] = counts, side.call("audit")
        except CaseFailure as failure:
            raise InputError(failure.cause) from None
        # It may remember the clip outside its module.
        loaded = None if counts.counted_by == "running" else loaded
    return counted


def match(sides: Sequence[Side], base: SidePlan, now: SidePlan) -> list[Match]:
    """Pair the sides' cases. One that only the working tree asks for is still compared, if the base can build it."""
    cases = list(dict.fromkeys([*now.cases, *base.cases]))
    wanted = dict(zip(sides, (cases, now.cases), strict=True))
    before, after = on_both(sides, lambda side: count_all(side, wanted[side]))
    matches = []
    for case in cases:
        if case in after:
            imports = after[case][1] | {"shared": before[case][1].get("shared", [])}
            matches.append(Match(case, before[case][0], after[case][0], imports))
        elif not isinstance(before[case][0], CaseFailure):
            causes = (failure for pattern, failure in now.missing.items() if _names(pattern, case))
            matches.append(Match(case, before[case][0], now.refusal or next(causes, _GONE)))
    _name(matches)
    return matches


def is_absent(side: Side, model: str) -> bool:
    """Whether a side has no such file, factory or name, rather than code that fails."""
    missing = plan_of(side, {}, [model]).missing
    return model in missing and missing[model].status == "unsupported"


def find_predecessor(base: Side, match: Match) -> None:
    """Match a model that the base lacks by that name with the one that it replaces, if there is one."""
    model = match.case.model
    found = predecessors(model, base.root / base.folder.relative_to(base.tree), base.root, base.tree)
    if found.former_name is not None:
        base.former_names[model] = found.former_name
        match.formerly = found.former_name
        match.base = count_all(base, [match.case])[match.case][0]
    else:
        match.may_replace = found.removed
        match.is_first = not found.removed


def _name(matches: Sequence[Match]) -> None:
    """Name each case by its model, and by the settings that tell it from the model's other cases."""
    settings = {m.case: m.case.model_dump(exclude={"model", "options"}) | m.case.options for m in matches}
    for each in matches:
        own = settings[each.case]
        namesakes = [values for case, values in settings.items() if case.model == each.case.model]
        telling = [key for key in own if any(other.get(key) != own[key] for other in namesakes)]
        each.name = " ".join([each.case.model, *(f"{key}={own[key]}" for key in telling)])


def accepted_names(matches: Sequence[Match], patterns: Sequence[str]) -> set[str]:
    accepted = set()
    for pattern in patterns:
        found = [m.name for m in matches if m.name == pattern or fnmatch.fnmatchcase(m.name, pattern)]
        found += [m.name for m in matches if _names(pattern, m.case)]
        if matches and not found:
            raise InputError(f"--accept {pattern} names no case. {suggest(pattern, [m.name for m in matches])}")
        accepted.update(found)
    return accepted
