"""The lines that take a call's time, and the edits that were found to save some of it."""

from framecost.bench.records.profiles import Advice, Line
from framecost.bench.records.record import Record
from framecost.reports.data.figures import Figure, change, exact, number, share_of_call
from framecost.reports.data.words import listed, sentences
from framecost.reports.formats.document import Block, Bullets, Columns, Folded, Table, section, table_of

_SHOWN_LINES, _MOST_FINDINGS, _MOST_PLACES = 12, 3, 30
METHOD = (
    "Fixes are made on a recording of the call's torch functions, and timed over the whole call, in pairs with the "
    "unedited recording. A fix is offered only if its 95% interval over several fresh processes shows a gain, and if "
    "the output on other clips stays the same. Python's own time between the functions is measured against the real "
    "call. A gain is derived if a noticeable part of it is that time, or if the model's path depends on its clip."
)


def _gain(advice: Advice) -> str:
    return change(advice.ratio, advice.interval) + (", derived" if advice.is_derived else "")


def _edit(advice: Advice) -> str:
    others = f"Also at {listed(advice.also_at, _MOST_PLACES)}." if advice.also_at else ""
    built = f"The layers are built at {listed(advice.layers_built_at, _MOST_PLACES)}." if advice.layers_built_at else ""
    return sentences(advice.what, others, built)


def advice_findings(record: Record) -> list[str]:
    """The best edit, then what all the edits give together, then the others. Without edits, the slowest line."""
    edits = [advice for advice in record.advice if advice.where]
    found = [f"{advice.where}, {_gain(advice)}: {_edit(advice)}" for advice in edits[:_MOST_FINDINGS]]
    found += [f"{advice.what} That gives {_gain(advice)}." for advice in record.advice if not advice.where]
    if together := record.advice_together:
        found.insert(1, f"{len(edits)} edits together change the time by {_gain(together)}. {together.what}")
    if record.lines and not edits:
        line = record.lines[0]
        part = share_of_call(line.ms / (record.latency_ms or 1))
        found.insert(0, f"The slowest line is {line.where}, with {part} of the call, mostly in {line.mostly}.")
    return found


def advice_table(record: Record) -> Table:
    edits = [advice for advice in record.advice if advice.where]
    rows = [*edits, *filter(None, [record.advice_together]), *(each for each in record.advice if not each.where)]
    columns: Columns[Advice] = {
        "Fix": lambda advice: advice.fix,
        "Where": lambda advice: advice.where or "",
        "Change in time": _gain,
        "Output error": lambda advice: str(Figure(advice.output_error, "error")),
    }
    caption = "Each fix was tried alone, and is timed over the whole call."
    return table_of("advice", rows, columns, caption, spare=["Output error"])


def lines_table(record: Record) -> Table:
    columns: Columns[Line] = {
        "Line": lambda line: line.where,
        "Time (ms)": lambda line: number(line.ms),
        "Share": lambda line: share_of_call(line.ms / (record.latency_ms or 1)),
        "Calls": lambda line: exact(line.calls),
        "Touched (MB)": lambda line: number(line.bytes, 1e6),
        "Mostly in": lambda line: line.mostly,
    }
    caption = "A line has the torch functions that it calls itself or through a library, and the Python before them."
    return table_of("lines", record.lines[:_SHOWN_LINES], columns, caption)


def advice_sections(record: Record) -> list[Block]:
    edits = Bullets([f"{advice.where or advice.fix.capitalize()}: {_edit(advice)}" for advice in record.advice])
    rejected: list[Block] = [Folded("Tried, and not offered", [Bullets(record.tried)])] if record.tried else []
    return [
        *section("What to change", advice_table(record), edits),
        *rejected,
        *section("By line", lines_table(record)),
    ]
