"""Printed figures beside measured ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal

from framecost.bench.records.record import Published, Record
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import exact, label
from framecost.reports.data.figures import LATENCY, METRICS, PARAMS, PEAK_MEMORY, columns_of
from framecost.reports.formats.document import MISSING, Block, Bullets, Heading, Report, Table, table_of
from framecost.reports.sections import accuracy, findings, provenance
from framecost.reports.sections.details import details, latency_against_macs, table_page

_UNPUBLISHED = Published(
    source=MISSING, input=(0, 0, 0), params_m=None, gmacs=None, views=None, checked_against=None, note="", accuracies={}
)


def _printed(record: Record) -> Published:
    """The printed figures, if the record has the paper's input. They say nothing about another."""
    printed = record.published or _UNPUBLISHED
    same_input = printed.input == (record.frames, record.given_size(), record.classes)
    same_input &= record.clip_shape()[:2] == (1, 3)
    return printed if same_input else printed.model_copy(update={"params_m": None, "gmacs": None, "note": ""})


def rounds_to(count: int | None, unit: int, printed: str) -> bool:
    return count is not None and (Decimal(count) / unit).quantize(Decimal(printed)) == Decimal(printed)


def gaps(record: Record) -> list[str]:
    printed = _printed(record)
    pairs = [("parameters", record.params, 10**6, printed.params_m), ("macs", record.macs, 10**9, printed.gmacs)]
    return [
        f"{name} {cells.percent(count / unit / float(figure) - 1)}"
        for name, count, unit, figure in pairs
        if figure and count is not None and not rounds_to(count, unit, figure)
    ]


def _agreement(record: Record) -> str:
    printed = _printed(record)
    if not (printed.params_m or printed.gmacs) or record.macs is None:
        return MISSING
    return ", ".join(gaps(record)) or "agree"


def _views(record: Record) -> tuple[int, int] | None:
    return record.views or _printed(record).views


def _tables(records: Sequence[Record]) -> list[Table]:
    counts: dict[str, Callable[[Record], str]] = {
        "Model": cells.published_label,
        "Input": cells.shape,
        "Classes": lambda r: exact(r.classes),
        "Params (M), printed": lambda r: exact(_printed(r).params_m),
        "Params (M), measured": PARAMS,
        "GMACs, printed": lambda r: exact(_printed(r).gmacs),
        "GMACs, measured": figures.all_arithmetic,
        "To the printed digits": _agreement,
    }
    costs: dict[str, Callable[[Record], str]] = {
        "Model": cells.published_label,
        "Views": lambda r: cells.views(_views(r)),
        "GMACs per video": lambda r: figures.per_video(r, _views(r) or (1, 1)),
        "Latency per view (ms)": LATENCY.with_marks,
        **columns_of("peak_memory_mb"),
        "Paper": lambda r: _printed(r).source,
    }
    return [
        table_of(
            "published",
            records,
            counts,
            "Printed figures are from the paper or from model zoos; measured ones are counted here, for one view. "
            "† is a reconstruction from the paper, with no independent implementation behind it.",
        ),
        table_of(
            "per-video",
            records,
            costs,
            "Views are clips × crops, as published or given with --views. Cost per video is derived: measured "
            "GMACs times views, or one view where none is known. "
            f"Latency is measured, with its 95% interval: {provenance.conditions(records)}."
            + cells.legend(records, ratios=False),
        ),
    ]


def _reasons(records: Sequence[Record]) -> list[Block]:
    def line(record: Record) -> str:
        apart = ", ".join(gaps(record))
        note = _printed(record).note or "The cause is unknown."
        return f"{label(record)} ({apart}): {note}" if apart else f"{label(record)}: {note}"

    differing = [line(record) for record in records if gaps(record)]
    remarks = [line(record) for record in records if _printed(record).note and not gaps(record)]
    blocks: list[Block] = [Heading("Why figures differ"), Bullets(differing)] if differing else []
    return [*blocks, Heading("Remarks"), Bullets(remarks)] if remarks else blocks


def _accuracies(records: Sequence[Record]) -> list[Block]:
    rows = [
        [cells.name(record), dataset, f"{accuracy:.1f}", _printed(record).source]
        for record in records
        for dataset, accuracy in _printed(record).accuracies.items()
    ]
    caption = "Published, at the paper's input, and not measured here: framecost's networks have random weights."
    table = Table("accuracies", ["Model", "Data set", "Published top-1 (%)", "Source"], rows, caption)
    return [Heading("Published accuracies"), table] if rows else []


def printed_findings(records: Sequence[Record]) -> list[str]:
    printed = [r for r in records if _agreement(r) != MISSING]
    apart = [label(record) for record in printed if gaps(record)]
    others = f" {cells.listed(apart)} {'do' if len(apart) > 1 else 'does'} not." if apart else ""
    matching = f"{len(printed) - len(apart)} of {len(printed)} models with printed counts match them to the last digit."
    return [matching + others] if printed else []


def _on_screen(records: Sequence[Record]) -> Table:
    columns: dict[str, Callable[[Record], str]] = {
        "Model": label,
        "Input": cells.shape,
        "M params": PARAMS,
        "printed ": lambda r: exact(_printed(r).params_m),
        "GMACs": lambda r: figures.per_video(r),
        "printed": lambda r: exact(_printed(r).gmacs),
        "ms": figures.time_alone,
        "Flow ms": METRICS["flow_ms"],
        "Memory (MB)": PEAK_MEMORY,
    }
    table = table_of("screen", records, columns, provenance.at_a_glance(records)).without_empty_columns()
    return replace(table, spare=["Memory (MB)", "Input"])


def published(records: Sequence[Record]) -> Report:
    (counts, costs), scored = _tables(records), accuracy.supplied([r.but(views=_views(r)) for r in records])
    checked = {
        "Model": label,
        "Same counts as": lambda r: _printed(r).checked_against or "reconstruction from the paper",
    }
    body = [
        counts,
        *_reasons(records),
        Heading("Cost per video"),
        costs.without_empty_columns(),
        *accuracy.accuracy_section(scored),
        *latency_against_macs(records),
        *_accuracies(records),
        Heading("Independent implementations"),
        table_of("implementations", [record for record in records if record.published], checked),
        *details(records),
    ]
    found = [
        *printed_findings(records),
        *accuracy.front_findings(scored),
        *findings.macs_mislead(records, findings.marked(label)),
    ]
    found += findings.fastest(records, findings.marked(label)) or findings.fewest_macs(records, label)
    return table_page(
        "Published architectures, printed and measured", records, found, body, counts, _on_screen(records)
    )
