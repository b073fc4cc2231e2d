"""Pair up the cases of the gate's two sides, count each on both, and name it.

The sides are the base revision and the working tree, which is called `now`. A pattern is a MODEL as the user typed it,
which may have wildcards. A renamed model is paired with its predecessor.
"""

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from framecost.bench.gate.gpu_comparison import OnGpu
from framecost.bench.gate.renames import predecessors
from framecost.bench.gate.side import Side, on_both
from framecost.bench.planning.gpus import Gpu
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Counts
from framecost.bench.workers.terms import CaseFailure
from framecost.errors import InputError, suggest

CountsOrFailure = Counts | CaseFailure
_CASE_REMOVED = CaseFailure(status="unsupported", cause="The base has this case, and the working tree does not.")


@dataclass
class SidePlan:
    """The cases that the gate's settings give on one side."""

    cases: list[Case] = field(default_factory=list)
    # The patterns that gave no case. A failure's status is "error" if the model's code raised, and otherwise
    # "unsupported".
    missing: dict[str, CaseFailure] = field(default_factory=dict)
    # The failure, if the side could not plan at all.
    refusal: CaseFailure | None = None


@dataclass
class Match:
    """One case with its counts on each side, or with the reason why that side has none."""

    case: Case
    base: CountsOrFailure
    now: CountsOrFailure
    # What was imported for the case. "files" lists the working tree's files, and "own" is their number. "zoo_prefixes"
    # names each zoo as a MODEL does before its colon. "shared" lists the working tree's files that the base used too.
    imports: dict[str, Any] = field(default_factory=dict)
    # The model's name or label, with the settings that tell this case from the model's other cases.
    name: str = ""
    # Whether the model is new: the base lacks it, and the change removes nothing that it could replace.
    is_new_model: bool = False
    # The base's name for a model that was renamed or moved.
    former_name: str | None = None
    # The models that the change removes, if the base lacks this one and it is unclear which of them it replaces.
    may_replace: Sequence[str] = ()
    # The base's and the working tree's counts by layer. They are taken only if one of the case's counts rose.
    layers: Sequence[Any] = (None, None)
    # The base's and the working tree's figures for each GPU that `--gpu` names, if both sides run the case.
    on_gpus: Mapping[Gpu, Sequence[OnGpu]] = field(default_factory=dict)

    def is_new_setting(self) -> bool:
        """Whether the base has the model, but does not know or support one of the case's settings or options."""
        if self.former_name or self.may_replace or not isinstance(self.base, CaseFailure):
            return False
        return self.base.status == "unsupported" or self.base.unknown_option


def plan_of(side: Side, asked: Mapping[str, Any], patterns: Sequence[str]) -> SidePlan:
    """Have a side list the cases of the suite `asked`, in a fresh worker. `side.call` runs a job there by its name."""
    side.replace_worker()
    try:
        reply = side.call("plan", dict(asked), list(patterns))
    except CaseFailure as failure:
        return SidePlan(refusal=failure)
    # "missing" gives the cause for each pattern without a model, and whether the model's own code raised.
    # A side's files may be in a temporary folder, `side.tree`, whose name is cut from the messages.
    missing = {
        pattern: CaseFailure("error" if raised else "unsupported", cause.replace(f"{side.tree}/", ""))
        for pattern, (cause, raised) in reply["missing"].items()
    }
    return SidePlan([Case(**fields) for fields in reply["cases"]], missing)


def require_usable(base: SidePlan, now: SidePlan) -> None:
    """Refuse a request that is invalid or that neither side can plan. That is a user's mistake, not a regression."""
    # `bad_input` means that the user must change the request.
    if now.refusal and (not base.cases or now.refusal.bad_input):
        raise InputError(now.refusal.cause)
    for pattern, failure in now.missing.items():
        if not any(_pattern_matches(pattern, case) for case in base.cases):
            raise InputError(failure.cause)


def _pattern_matches(pattern: str, case: Case) -> bool:
    return case.model == pattern or fnmatch.fnmatchcase(case.model, pattern)


def count_all(side: Side, cases: Sequence[Case]) -> dict[Case, tuple[CountsOrFailure, dict[str, Any]]]:
    """Count the cases on one side. Returns each case's counts or failure, with a report of what it imported."""
    counted: dict[Case, tuple[CountsOrFailure, dict[str, Any]]] = {}
    # The device and the outside model that the current worker serves. With None, the next case gets a new worker.
    worker_serves = None
    for case in cases:
        # A model from outside has a colon in its name, as in my.py:build. Two such models may each import a different
        # package of the same name, so they share no worker.
        outside_model = case.model if ":" in case.model else None
        if worker_serves != (case.device, outside_model):
            side.replace_worker(threads=1, device=case.device)
        worker_serves = (case.device, outside_model)
        try:
            counts = Counts(**side.call("count", case.model_dump()))
        except CaseFailure as failure:
            counted[case] = (failure, {})
            worker_serves = None
            continue
        try:
            # The job "audit" lists the files that the worker imported. It fails if they are another version's.
            counted[case] = (counts, side.call("audit"))
        except CaseFailure as failure:
            raise InputError(failure.cause) from None
        # Most models are counted on shapes alone. One that had to run on real values may have cached its output in a
        # global, which would spoil the next count.
        if counts.counted_by == "running":
            worker_serves = None
    return counted


def match(sides: Sequence[Side], base: SidePlan, now: SidePlan) -> list[Match]:
    """Pair the sides' cases. One that only the working tree asks for is still compared, if the base can build it."""
    cases = list(dict.fromkeys([*now.cases, *base.cases]))
    cases_of_side = dict(zip(sides, (cases, now.cases), strict=True))
    on_base, in_working_tree = on_both(sides, lambda side: count_all(side, cases_of_side[side]))
    matches = []
    for case in cases:
        base_counts, base_imports = on_base[case]
        if case in in_working_tree:
            counts, imports = in_working_tree[case]
            # "shared" lists the working tree's files that the base imported too.
            matches.append(Match(case, base_counts, counts, imports | {"shared": base_imports.get("shared", [])}))
        elif not isinstance(base_counts, CaseFailure):
            causes = (failure for pattern, failure in now.missing.items() if _pattern_matches(pattern, case))
            matches.append(Match(case, base_counts, now.refusal or next(causes, _CASE_REMOVED)))
    _assign_names(matches)
    return matches


def is_absent(side: Side, model: str) -> bool:
    """Whether a side has no such file, factory or name at all. A model whose code raises is not absent."""
    missing = plan_of(side, asked={}, patterns=[model]).missing
    return model in missing and missing[model].status == "unsupported"


def find_predecessor(base: Side, match: Match) -> None:
    """For a model whose name the base lacks, look for the model that it replaces, and update `match`."""
    model = match.case.model
    # `root` is the working tree, `tree` holds the base's files, and `folder` is where the base runs within those.
    working_folder = base.root / base.folder.relative_to(base.tree)
    # This finds the models that the change `removed`, and the `former_name` if one of them is clearly this model.
    candidates = predecessors(model, working_folder, base.root, base.tree)
    if candidates.former_name is not None:
        # From now on the base side uses the former name whenever it is sent a case of this model.
        base.former_names[model] = candidates.former_name
        match.former_name = candidates.former_name
        match.base, _ = count_all(base, [match.case])[match.case]
    else:
        match.may_replace = candidates.removed
        match.is_new_model = not candidates.removed


def _assign_names(matches: Sequence[Match]) -> None:
    """Name each case by its model, and by the settings that tell it from the model's other cases."""
    cases = [match.case for match in matches]
    settings_of = {case: case.model_dump(exclude={"model", "options"}) | case.options for case in cases}
    for match in matches:
        settings = settings_of[match.case]
        of_same_model = [settings_of[case] for case in cases if case.model == match.case.model]
        differing = [key for key in settings if any(other.get(key) != settings[key] for other in of_same_model)]
        match.name = " ".join([match.case.model, *(f"{key}={settings[key]}" for key in differing)])


def accepted_names(matches: Sequence[Match], patterns: Sequence[str]) -> set[str]:
    """The names of the cases that the patterns of `--accept` select, by a case's name or by its model."""
    names = [match.name for match in matches]
    accepted = set()
    for pattern in patterns:
        selected = [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        selected += [match.name for match in matches if _pattern_matches(pattern, match.case)]
        if matches and not selected:
            raise InputError(f"--accept {pattern} names no case. {suggest(pattern, names)}")
        accepted.update(selected)
    return accepted
