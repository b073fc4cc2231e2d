"""The cases of both sides, counted on both, with a name for each. A renamed model is matched with its predecessor."""

import ast
import builtins
import fnmatch
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from framecost.bench.gate.side import Side, on_both
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Counts
from framecost.bench.workers.terms import CaseFailure
from framecost.errors import InputError, suggest

_SIMILAR = 0.6
Definition = ast.FunctionDef | ast.ClassDef
Counted = Counts | CaseFailure
_GONE = CaseFailure("unsupported", "The base has this case, and the working tree does not.")


def _definitions(file: Path) -> dict[str, Definition]:
    with suppress(OSError, SyntaxError, ValueError):
        return {node.name: node for node in ast.parse(file.read_bytes()).body if isinstance(node, Definition)}
    return {}


def _changed_files(base: Path, now: Path) -> list[Path]:
    """The base's Python files that the working tree lacks or has changed, relative to either."""
    files = (Path(folder, name) for folder, _, names in os.walk(base) for name in names if name.endswith(".py"))
    own = (file.relative_to(base) for file in files if not file.is_symlink())
    return [f for f in own if not (now / f).is_file() or (now / f).read_bytes() != (base / f).read_bytes()]


def _file_of(source: str, folder: Path, root: Path) -> Path | None:
    as_module = source.replace(".", "/")
    names = [source] if source.endswith(".py") else [f"{as_module}.py", f"{as_module}/__init__.py"]
    files = ((home / name).resolve() for home in (folder, root, root / "src") for name in names)
    return next((file for file in files if file.is_file() and file.is_relative_to(root)), None)


def _similarity(first: ast.AST, second: ast.AST) -> float:
    return SequenceMatcher(None, ast.unparse(first).split(), ast.unparse(second).split()).ratio()


def _called(definition: Definition) -> set[str]:
    """The plain names that it calls, such as the class that a factory builds."""
    calls = (node.func for node in ast.walk(definition) if isinstance(node, ast.Call))
    return {each.id for each in calls if isinstance(each, ast.Name) and not hasattr(builtins, each.id)}


def _only_calls(definition: Definition, name: str, before: Definition) -> bool:
    last = definition.body[-1]
    is_a_call = isinstance(last, ast.Return) and isinstance(last.value, ast.Call)
    return is_a_call and ast.unparse(last).startswith(f"return {name}(") and name not in _called(before)


def candidates(model: str, folder: Path, root: Path, base: Path) -> list[tuple[str, bool]]:
    """The base's functions and classes that have gone and that `model` may replace, the likeliest first.

    Each is a MODEL relative to `folder`, with whether it is surely a factory: it has the same name or much the same
    text. Any other is one only if it runs.
    """
    place, _, name = model.rpartition(":")
    insert, colon, source = place.rpartition(":")
    file = _file_of(source, folder, root)
    own = _definitions(file).get(name) if file else None
    is_new_file = file is not None and not (base / file.relative_to(root)).exists()
    found = []
    for old in _changed_files(base, root):
        remaining = _definitions(root / old)
        for former in _definitions(base / old).values():
            # One that stays only to call its successor has gone too.
            if former.name in remaining and not _only_calls(remaining[former.name], name, former):
                continue
            similarity = _similarity(former, own) if own else 0
            is_sure = former.name == name or similarity > _SIMILAR
            is_near = root / old == file or (is_new_file and not (root / old).exists())
            if is_sure or is_near or (own and _called(former) & _called(own)):
                reference = f"{insert}{colon}{os.path.relpath(root / old, folder)}:{former.name}"
                found.append(((former.name == name, similarity), reference, is_sure))
    return [(reference, is_sure) for _, reference, is_sure in sorted(found, reverse=True)]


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
    # Each side's counts by layer, where a count rose.
    layers: Sequence[Any] = (None, None)

    def is_new_setting(self) -> bool:
        """Whether the base has the model, and says that it does not take this setting or option."""
        failure = None if self.formerly else self.base
        return isinstance(failure, CaseFailure) and (
            failure.status == "unsupported" or "has no option" in failure.cause
        )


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
    model, match.is_first = match.case.model, True
    for former, is_sure in candidates(model, base.root / base.folder.relative_to(base.tree), base.root, base.tree):
        base.former_names[model] = former
        counted = count_all(base, [match.case])[match.case][0]
        if is_sure or not isinstance(counted, CaseFailure):
            match.base, match.formerly, match.is_first = counted, former, False
            return
        del base.former_names[model]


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
