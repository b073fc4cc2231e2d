"""Printed figures beside measured ones."""

from collections.abc import Sequence
from decimal import Decimal

from framecost.bench.records.record import Published, Record
from framecost.reports.data import cells
from framecost.reports.data.cells import LATENCY, PARAMS, PEAK_MEMORY, columns_of
from framecost.reports.data.figures import change, exact, fixed
from framecost.reports.data.naming import model_name, published_name, row_name
from framecost.reports.data.words import listed, sentences
from framecost.reports.formats.document import MISSING, Block, Bullets, Columns, Report, Table, section, table_of
from framecost.reports.sections import accuracy, findings, provenance
from framecost.reports.sections.details import table_page
from framecost.reports.sections.latency_plot import latency_against_macs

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
        f"{name} {change(count / unit / float(figure))}"
        for name, count, unit, figure in pairs
        if figure and count is not None and not rounds_to(count, unit, figure)
    ]


def _is_checked(record: Record) -> bool:
    printed = _printed(record)
    return bool(printed.params_m or printed.gmacs) and record.macs is not None


def _counts(records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Model": published_name,
        "Input": cells.shape,
        "Classes": lambda r: exact(r.classes),
        "Params (M), printed": lambda r: exact(_printed(r).params_m),
        "Params (M), measured": PARAMS,
        "GMACs, printed": lambda r: exact(_printed(r).gmacs),
        "GMACs, measured": cells.all_arithmetic,
        "To the printed digits": lambda r: (", ".join(gaps(r)) or "agree") if _is_checked(r) else MISSING,
    }
    caption = (
        "Printed figures are from the paper or from model zoos; measured ones are counted here, for one view. "
        "† is a reconstruction from the paper, with no independent implementation behind it."
    )
    return table_of("published", records, columns, caption)


def _costs(records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Model": published_name,
        "Views": cells.views,
        "GMACs per video": cells.per_video,
        "Latency per view (ms)": LATENCY.with_marks,
        **columns_of("peak_memory_mb"),
        "Paper": lambda r: _printed(r).source,
    }
    caption = (
        "Views are clips × crops, as published or given with --views. Cost per video is derived: measured "
        "GMACs times views, or one view where none is known. "
        f"Latency is measured, with its 95% interval: {provenance.conditions(records)}. All run on torch's own "
        "operators. A network whose paper has a CUDA kernel of its own, as VideoMamba's does, is far faster with that."
    )
    return table_of(
        "per-video", records, columns, sentences(caption, provenance.mark_notes(records))
    ).without_empty_columns()


def _reasons(records: Sequence[Record]) -> list[Block]:
    def line(record: Record) -> str:
        apart = ", ".join(gaps(record))
        note = _printed(record).note or "The cause is unknown."
        return f"{row_name(record)} ({apart}): {note}" if apart else f"{row_name(record)}: {note}"

    differing = [line(record) for record in records if gaps(record)]
    remarks = [line(record) for record in records if _printed(record).note and not gaps(record)]
    return [*section("Why figures differ", Bullets(differing)), *section("Remarks", Bullets(remarks))]


def _accuracies(records: Sequence[Record]) -> list[Block]:
    rows = [
        [model_name(record), dataset, fixed(top1, 1), _printed(record).source]
        for record in records
        for dataset, top1 in _printed(record).accuracies.items()
    ]
    caption = "Published, at the paper's input, and not measured here: framecost's networks have random weights."
    table = Table("accuracies", ["Model", "Data set", "Published top-1 (%)", "Source"], rows, caption)
    return section("Published accuracies", table)


def printed_findings(records: Sequence[Record]) -> list[str]:
    printed = list(filter(_is_checked, records))
    apart = [row_name(record) for record in printed if gaps(record)]
    others = f" {listed(apart)} {'do' if len(apart) > 1 else 'does'} not." if apart else ""
    matching = f"{len(printed) - len(apart)} of {len(printed)} models with printed counts match them to the last digit."
    return [matching + others] if printed else []


def _on_screen(records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Model": row_name,
        "Input": cells.shape,
        "M params": PARAMS,
        "printed ": lambda r: exact(_printed(r).params_m),
        "GMACs": cells.per_view,
        "printed": lambda r: exact(_printed(r).gmacs),
        "ms": cells.time_with_flow,
        "Memory (MB)": PEAK_MEMORY,
    }
    table = table_of("screen", records, columns, spare=["Memory (MB)", "Input"])
    return table.without_empty_columns()


def published(records: Sequence[Record]) -> Report:
    records = [record.but(views=record.views or _printed(record).views) for record in records]
    counts, scored = _counts(records), accuracy.supplied(records)
    checked: Columns[Record] = {
        "Model": row_name,
        "Same counts as": lambda r: _printed(r).checked_against or "reconstruction from the paper",
    }
    ours = [record for record in records if record.published]
    body = [
        counts,
        *_reasons(records),
        *section("Cost per video", _costs(records)),
        *accuracy.accuracy_section(scored),
        *latency_against_macs(records),
        *_accuracies(records),
        *section("Independent implementations", table_of("implementations", ours, checked)),
    ]
    found = [*findings.users_model(records), *printed_findings(records), *accuracy.front_findings(scored)]
    found += findings.macs_mislead(records)
    found += findings.fastest(records) or findings.fewest_macs(records)
    title = "Published architectures, printed and measured"
    return table_page(title, records, found, body, counts, _on_screen(records))
