"""The same models, run in several ways: on other runtimes, with other threads or precisions, or on other machines."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import LATENCY, OUTPUT_ERROR, columns_of
from framecost.reports.data.comparing import compare
from framecost.reports.data.figures import exact, ratio
from framecost.reports.data.naming import Axes, group, row_name, users_rows, varies, with_names
from framecost.reports.data.words import listed, ordinal, sentences, within_the_noise
from framecost.reports.formats.document import MISSING, Block, Bullets, Columns, Table, section, table_of
from framecost.reports.sections import provenance
from framecost.reports.sections.findings import flow_findings

Models = dict[str, dict[str, Record]]
_MOST_SWAPS = 8
# A change of places that the intervals do not confirm is mentioned only if the ratio moves by this factor.
_WIDE_SWAP = 1.35


def _by_runtime(records: Sequence[Record]) -> Models:
    """Each model's timed records, by their runtime. They are named without it."""
    axes = Axes(records)
    # --optimize is torch's alone, and one value of it makes no other model.
    apart = [] if varies((record for record in records if record.runtime == "torch"), "optimize") else ["optimize"]
    timed = (record for record in records if record.latency_ms)
    models = group(with_names(timed, lambda r: axes.name(r, "runtime", "classes", "frames", "size", *apart)), row_name)
    return {name: {record.runtime: record for record in members} for name, members in models.items()}


def ranking_table(records: Sequence[Record]) -> Table | None:
    runtimes, models = list(dict.fromkeys(record.runtime for record in records)), _by_runtime(records)
    if len(runtimes) < 2 or not models:
        return None
    inputs = {name: cells.same_input(next(iter(each.values()))) for name, each in models.items()}
    inputs_differ = len(set(inputs.values())) > 1

    def cell(runtime: str, name: str) -> str:
        if not (record := models[name].get(runtime)):
            return MISSING
        rivals = [each[runtime] for other, each in models.items() if runtime in each and inputs[other] == inputs[name]]
        place = 1 + sum((rival.latency_ms or 0) < (record.latency_ms or 0) for rival in rivals)
        return sentences(f"{ordinal(place)}:" if len(rivals) > 1 else "", LATENCY.with_marks(record))

    columns: Columns[str] = {"Model": str}
    columns |= {"Input": lambda name: inputs[name][0]} if inputs_differ else {}
    columns |= {f"{runtime} (ms)": partial(cell, runtime) for runtime in runtimes}
    among = ", among rows with the same input" if inputs_differ else ""
    caption = sentences(
        f"Measured latency, with the rank on that runtime{among}. Close ranks may be chance.",
        "Ranks leave out optical flow." if any(map(cells.reads_flow, records)) else "",
        provenance.mark_notes(records),
    )
    table = table_of("runtimes", list(models), columns, caption)
    return replace(table, sources=[tuple(each.values()) for each in models.values()])


def ranking_changes(records: Sequence[Record]) -> list[str]:
    """The pairs that change places between the first runtime and another. The clear and the widest come first."""
    models, (first, *others) = _by_runtime(records), dict.fromkeys(record.runtime for record in records)
    found = []
    for other, ((name, own), (rival, theirs)) in itertools.product(others, itertools.permutations(models.items(), 2)):
        if not {first, other} <= own.keys() & theirs.keys():
            continue
        before, after = (compare(own[each], theirs[each]) for each in (first, other))
        if not (before and after and before.ratio > 1 > after.ratio):
            continue
        is_clear, width = before.sign > 0 > after.sign, before.ratio / after.ratio
        if is_clear or width > _WIDE_SWAP:
            sentence = sentences(
                f"{name} takes {ratio(before.ratio)} times as long as {rival} on {first},",
                f"and {ratio(after.ratio)} times on {other}.",
                "" if is_clear else "That is by the medians, and their intervals do not confirm it.",
            )
            found.append((is_clear, width, sentence))
    return [sentence for *_, sentence in sorted(found, reverse=True)]


def swaps(records: Sequence[Record]) -> list[Block]:
    found = ranking_changes(records)
    more = [f"{len(found) - _MOST_SWAPS} more pairs change places."] if len(found) > _MOST_SWAPS else []
    return ["Where the ranking changes:", Bullets([*found[:_MOST_SWAPS], *more])] if found else []


def _best_runtime(own: Mapping[str, Record]) -> str:
    first, best = next(iter(own.values())), min(own.values(), key=lambda record: record.latency_ms or 0)
    gain = compare(best, first) if best is not first else None
    beside = f": {gain} times as long as on {first.runtime}" if gain else ""
    close = [name for name, r in own.items() if r is not best and (found := compare(r, best)) and found.sign <= 0]
    tie = within_the_noise(close)
    return f"{row_name(best)} is fastest on {best.runtime}, at {LATENCY.figure(best).with_margin('ms')}{beside}.{tie}"


def runtime_findings(records: Sequence[Record]) -> list[str]:
    models, (first, *others) = _by_runtime(records).values(), dict.fromkeys(record.runtime for record in records)
    users = {record.model for record in users_rows(records)}
    own = [each for each in models if len(models) == 1 or users.intersection(r.model for r in each.values())]
    lines = [_best_runtime(each) for each in own[:1] if len(each) > 1]
    for other in others if len(models) > 1 else ():
        both = (each for each in models if {first, other} <= each.keys())
        if ratios := [found.ratio for each in both if (found := compare(each[other], each[first]))]:
            over = f", in geometric mean over {len(ratios)} models" if len(ratios) > 1 else ""
            lines.append(f"{other} takes {ratio(geometric_mean(ratios))} times as long as {first}{over}.")
    inputs = [cells.same_input(each[first]) for each in models if first in each and len(each) > 1]
    if len(set(inputs)) < len(inputs):
        changes = [f"The ranking changes: {swap}" for swap in ranking_changes(records)[:1]]
        lines += changes or ["No two models change places beyond their intervals."]
    return lines + export_findings(records) + flow_findings([record for each in models for record in each.values()])


def export_findings(records: Sequence[Record]) -> list[str]:
    if not (checked := [record for record in records if record.output_error is not None]):
        return []
    worst = max(checked, key=lambda record: record.output_error or 0)
    clips = [record.calibrated_on for record in records if record.calibrated_on]
    calibration = f" int8 was calibrated on {listed(clips)}." if clips else ""
    return [f"The worst export is off by {OUTPUT_ERROR(worst)} of its largest output.{calibration}"]


def export_section(records: Sequence[Record]) -> list[Block]:
    columns: Columns[Record] = {
        "Model": row_name,
        **columns_of("output_error", "peak_memory_mb"),
        "File": lambda r: exact(r.exported_file),
    }
    exported = [record for record in records if record.exported_file or record.calibrated_on]
    if any(record.calibrated_on for record in exported):
        columns["Calibrated on"] = lambda r: exact(r.calibrated_on)
    caption = "The error is the largest difference from plain float32 torch, over the largest output."
    return section("Exports", table_of("exports", exported, columns, caption))
