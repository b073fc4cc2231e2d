"""The page of published architectures: the counts that their papers print, beside measured ones."""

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

# This stands in for the printed figures of a model that has none, such as the user's own.
_UNPUBLISHED = Published(
    source=MISSING, input=(0, 0, 0), params_m=None, gmacs=None, views=None, checked_against=None, note="", accuracies={}
)


def _printed(record: Record) -> Published:
    """What the model's paper prints. Its counts hold only for the paper's input, and are left out for any other."""
    printed = _UNPUBLISHED if record.published is None else record.published
    batch, channels, *_ = record.clip_shape()
    is_one_rgb_clip = batch == 1 and channels == 3
    if is_one_rgb_clip and printed.input == (record.frames, record.given_size(), record.classes):
        return printed
    return printed.but(params_m=None, gmacs=None, note="")


def _rounds_to(count: int, unit: int, printed: str) -> bool:
    """Whether count / unit equals a printed figure, once it is rounded to as many decimals as that has."""
    return (Decimal(count) / unit).quantize(Decimal(printed)) == Decimal(printed)


def _discrepancies(record: Record) -> list[str]:
    """Say how far each measured count is from the printed one, as in "macs +1.2%", unless it rounds to that."""
    printed = _printed(record)
    counts = [("parameters", record.params, 10**6, printed.params_m), ("macs", record.macs, 10**9, printed.gmacs)]
    discrepancies = []
    for name, measured, unit, printed_figure in counts:
        if printed_figure and measured is not None and not _rounds_to(measured, unit, printed_figure):
            discrepancies.append(f"{name} {change(measured / unit / float(printed_figure))}")
    return discrepancies


def _can_be_checked(record: Record) -> bool:
    """Whether the record has both printed counts and measured ones."""
    printed = _printed(record)
    return bool(printed.params_m or printed.gmacs) and record.macs is not None


def _agreement_cell(record: Record) -> str:
    if not _can_be_checked(record):
        return MISSING
    discrepancies = _discrepancies(record)
    return ", ".join(discrepancies) if discrepancies else "agree"


def _counts_table(records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Model": published_name,
        "Input": cells.shape,
        "Classes": lambda record: exact(record.classes),
        "Params (M), printed": lambda record: exact(_printed(record).params_m),
        "Params (M), measured": PARAMS,
        "GMACs, printed": lambda record: exact(_printed(record).gmacs),
        "GMACs, measured": cells.all_arithmetic,
        "To the printed digits": _agreement_cell,
    }
    caption = (
        "Printed figures are from the paper or from model zoos; measured ones are counted here, for one view. "
        "† is a reconstruction from the paper, with no independent implementation behind it."
    )
    return table_of("published", records, columns, caption)


def _cost_per_video_table(records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Model": published_name,
        "Views": cells.views,
        "GMACs per video": cells.per_video,
        "Latency per view (ms)": LATENCY.with_marks,
        **columns_of("peak_memory_mb"),
        "Paper": lambda record: _printed(record).source,
    }
    caption = (
        "Views are clips × crops, as published or given with --views. Cost per video is derived: measured "
        "GMACs times views, or one view where none is known. "
        f"Latency is measured, with its 95% interval: {provenance.conditions(records)}. All run on torch's own "
        "operators. A network whose paper has a CUDA kernel of its own, as VideoMamba's does, is far faster with that."
    )
    table = table_of("per-video", records, columns, sentences(caption, provenance.mark_notes(records)))
    return table.without_empty_columns()


def _notes_sections(records: Sequence[Record]) -> list[Block]:
    """Give the reason for each count that differs from its paper's, and then the notes on the other models."""
    reasons = []
    remarks = []
    for record in records:
        discrepancies = _discrepancies(record)
        note = _printed(record).note
        if discrepancies:
            reason = note or "The cause is unknown."
            reasons.append(f"{row_name(record)} ({', '.join(discrepancies)}): {reason}")
        elif note:
            remarks.append(f"{row_name(record)}: {note}")
    return [*section("Why figures differ", Bullets(reasons)), *section("Remarks", Bullets(remarks))]


def _accuracies_section(records: Sequence[Record]) -> list[Block]:
    rows = []
    for record in records:
        printed = _printed(record)
        for dataset, top1 in printed.accuracies.items():
            rows.append([model_name(record), dataset, fixed(top1, 1), printed.source])
    caption = "Published, at the paper's input, and not measured here: framecost's networks have random weights."
    table = Table("accuracies", ["Model", "Data set", "Published top-1 (%)", "Source"], rows, caption)
    return section("Published accuracies", table)


def _implementations_section(records: Sequence[Record]) -> list[Block]:
    """Name the independent implementation that each published architecture's counts were checked against."""
    columns: Columns[Record] = {
        "Model": row_name,
        "Same counts as": lambda record: _printed(record).checked_against or "reconstruction from the paper",
    }
    rows = [record for record in records if record.published]
    return section("Independent implementations", table_of("implementations", rows, columns))


def printed_findings(records: Sequence[Record]) -> list[str]:
    """Say how many models match their printed counts, and name those that do not."""
    checked = [record for record in records if _can_be_checked(record)]
    if not checked:
        return []
    differing = [row_name(record) for record in checked if _discrepancies(record)]
    matching_count = len(checked) - len(differing)
    finding = f"{matching_count} of {len(checked)} models with printed counts match them to the last digit."
    if differing:
        verb = "do" if len(differing) > 1 else "does"
        finding += f" {listed(differing)} {verb} not."
    return [finding]


def _terminal_table(records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Model": row_name,
        "Input": cells.shape,
        "M params": PARAMS,
        # Two columns are headed "printed". The trailing space keeps their keys apart.
        "printed ": lambda record: exact(_printed(record).params_m),
        "GMACs": cells.per_view,
        "printed": lambda record: exact(_printed(record).gmacs),
        "ms": cells.time_with_flow,
        "Memory (MB)": PEAK_MEMORY,
    }
    # A narrow terminal leaves out the `spare` columns first.
    table = table_of("screen", records, columns, spare=["Memory (MB)", "Input"])
    return table.without_empty_columns()


def published(records: Sequence[Record]) -> Report:
    # A row for which the user gave no views gets those of its paper.
    records = [record.but(views=record.views or _printed(record).views) for record in records]
    counts = _counts_table(records)
    with_accuracy = accuracy.supplied(records)
    body = [
        counts,
        *_notes_sections(records),
        *section("Cost per video", _cost_per_video_table(records)),
        *accuracy.accuracy_section(with_accuracy),
        *latency_against_macs(records),
        *_accuracies_section(records),
        *_implementations_section(records),
    ]
    lines = [
        *findings.users_model(records),
        *printed_findings(records),
        *accuracy.front_findings(with_accuracy),
        *findings.macs_mislead(records),
    ]
    lines += findings.fastest(records) or findings.fewest_macs(records)
    title = "Published architectures, printed and measured"
    return table_page(title, records, lines, body, counts, _terminal_table(records))
