"""The same models on several runtimes: their times, their ranks, and how far each export is from plain torch."""

import itertools
from collections.abc import Callable, Sequence
from statistics import geometric_mean

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.comparing import compare
from framecost.reports.data.figures import LATENCY, PEAK_MEMORY
from framecost.reports.data.grouping import Axes, group
from framecost.reports.formats.document import Block, Bullets, Heading, Table, table_of
from framecost.reports.sections.findings import flow_findings

Models = dict[str, dict[str, Record]]
_MOST_SWAPS = 8
# A change of places that the intervals do not confirm is mentioned only if the ratio moves by this factor.
_WIDE_SWAP = 1.35


def _by_runtime(records: Sequence[Record]) -> Models:
    """Each model's timed records, by their runtime."""
    axes = Axes(records)
    # --optimize is torch's alone, and one value of it makes no other model.
    apart = ["optimize"] if len({record.optimize for record in records if record.runtime == "torch"}) < 2 else []
    models = group(
        (record for record in records if record.latency_ms),
        lambda record: axes.name(record, "runtime", "classes", "frames", "size", *apart),
    )
    return {name: {record.runtime: record for record in members} for name, members in models.items()}


def ranking_changes(records: Sequence[Record]) -> list[str]:
    """The pairs that change places between the first runtime and another. The clear and the widest come first."""
    models, (first, *others) = _by_runtime(records), dict.fromkeys(record.runtime for record in records)
    swaps = []
    for other, ((name, own), (rival, theirs)) in itertools.product(others, itertools.permutations(models.items(), 2)):
        if not {first, other} <= own.keys() & theirs.keys():
            continue
        on_first, on_other = (compare(own[each], theirs[each]) for each in (first, other))
        if not (on_first and on_other):
            continue
        before, after, is_clear = on_first.ratio, on_other.ratio, on_first.sign > 0 > on_other.sign
        if before > 1 > after and (is_clear or before / after > _WIDE_SWAP):
            sentence = (
                f"{name} takes {before:.2f} times as long as {rival} on {first}, and {after:.2f} times on {other}."
            )
            doubt = "" if is_clear else " That is by the medians, and their intervals do not confirm it."
            swaps.append((is_clear, before / after, sentence + doubt))
    return [sentence for *_, sentence in sorted(swaps, reverse=True)]


def ranking_tables(records: Sequence[Record]) -> list[Table]:
    runtimes, models = list(dict.fromkeys(record.runtime for record in records)), _by_runtime(records)
    if len(runtimes) < 2 or not models:
        return []
    inputs = {name: cells.same_input(next(iter(each.values()))) for name, each in models.items()}
    inputs_differ = len(set(inputs.values())) > 1

    def cell(runtime: str) -> Callable[[str], str]:
        times = {name: each[runtime].latency_ms or 0 for name, each in models.items() if runtime in each}

        def text(name: str) -> str:
            if not (record := models[name].get(runtime)):
                return cells.MISSING
            rivals = [ms for other, ms in times.items() if inputs[other] == inputs[name]]
            rank = f" #{1 + sum(ms < times[name] for ms in rivals)}" if len(rivals) > 1 or not inputs_differ else ""
            return LATENCY.with_marks(record) + rank

        return text

    columns: dict[str, Callable[[str], str]] = {"Model": str}
    columns |= {"Input": lambda name: inputs[name][0]} if inputs_differ else {}
    columns |= {f"{runtime} (ms)": cell(runtime) for runtime in runtimes}
    among = ", among rows with the same input" if inputs_differ else ""
    caption = f"Measured latency, and after # the rank on that runtime{among}. Close ranks may be chance."
    caption += " Ranks leave out optical flow." if any(map(cells.reads_flow, records)) else ""
    return [table_of("runtimes", list(models), columns, caption + cells.legend(records, ratios=False))]


def runtime_findings(records: Sequence[Record]) -> list[str]:
    timed, (first, *others) = _by_runtime(records), dict.fromkeys(record.runtime for record in records)
    models, lines = timed.values(), []
    for other in others:
        both = (each for each in models if {first, other} <= each.keys())
        if ratios := [found.ratio for each in both if (found := compare(each[other], each[first]))]:
            over = f", in geometric mean over {len(ratios)} models" if len(ratios) > 1 else ""
            lines.append(f"{other} takes {geometric_mean(ratios):.2f} times as long as {first}{over}.")
    inputs = [cells.same_input(each[first]) for each in models if first in each and len(each) > 1]
    if len(set(inputs)) < len(inputs):
        swaps = [f"The ranking changes: {swap}" for swap in ranking_changes(records)[:1]]
        lines += swaps or ["No two models change places beyond their intervals."]
    flows = [(name, record) for name, each in timed.items() for record in each.values()]
    return lines + export_findings(records) + flow_findings(flows)


def export_findings(records: Sequence[Record]) -> list[str]:
    errors = [record.output_error for record in records if record.output_error is not None]
    if not errors:
        return []
    clips = [record.calibrated_on for record in records if record.calibrated_on]
    calibration = f" int8 was calibrated on {cells.listed(clips)}." if clips else ""
    return [f"The worst export is off by {max(errors):.2g} of its largest output.{calibration}"]


def ranking_section(records: Sequence[Record]) -> list[Block]:
    if not (tables := ranking_tables(records)):
        return []
    swaps = ranking_changes(records)
    more = [f"{len(swaps) - _MOST_SWAPS} more pairs change places."] if len(swaps) > _MOST_SWAPS else []
    changes: list[Block] = ["Where the ranking changes:", Bullets([*swaps[:_MOST_SWAPS], *more])] if swaps else []
    return [Heading("Across runtimes"), *tables, *changes]


def export_section(records: Sequence[Record], name: Callable[[Record], str] = cells.label) -> list[Block]:
    columns: dict[str, Callable[[Record], str]] = {
        "Model": name,
        "Output error": cells.output_error,
        "Peak memory (MB)": PEAK_MEMORY,
        "File": lambda r: cells.exact(r.exported_file),
    }
    exported = [record for record in records if record.exported_file or record.calibrated_on]
    if any(record.calibrated_on for record in exported):
        columns["Calibrated on"] = lambda r: cells.exact(r.calibrated_on)
    caption = "The error is the largest difference from plain float32 torch, over the largest output."
    return [Heading("Exports"), table_of("exports", exported, columns, caption)] if exported else []
