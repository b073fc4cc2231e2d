"""The parts of a profile's report that name the model's slowest source lines, and the fixes that save time.

An `Advice` is a fix that was timed and found to help. It is an edit if it has a `where`, a line of the model's code.
Otherwise it applies to the whole call.
"""

from framecost.bench.records.profiles import Advice, Line
from framecost.bench.records.record import Record
from framecost.reports.data.figures import Figure, change, exact, number, share_of_call
from framecost.reports.data.words import listed, sentences
from framecost.reports.formats.document import Block, Bullets, Columns, Folded, Listing, Table, section, table_of

# The most rows in the table of source lines.
_MOST_LINES = 12
# The most edits that get a finding of their own. The table has all of them.
_MOST_FINDINGS = 3
# The most source lines that one sentence lists.
_MOST_PLACES = 30
# The terminal prints the best edit's code only if it has at most this many lines.
_MOST_LINES_OF_CODE = 20
METHOD = (
    "Fixes are made on a recording of the call's torch functions, and timed over the whole call, in pairs with the "
    "unedited recording. A fix is offered only if its 95% interval over several fresh processes shows a gain, and if "
    "the output on other clips stays the same. Python's own time between the functions is measured against the real "
    "call. A gain is derived if a noticeable part of it is that time, or if the model's path depends on its clip. "
    "An edit's code is confined to inference, unless the edited recording also gave the model's outputs and gradients "
    "in training mode. The gains are those of inference."
)


def _gain(advice: Advice) -> str:
    """The change in the call's time that the fix gives, as a percentage with its interval."""
    return change(advice.ratio, advice.interval) + (", derived" if advice.is_derived else "")


def _instructions(advice: Advice) -> str:
    """What to change, with the other source lines that the change concerns."""
    parts = [advice.what]
    if advice.inference_only:
        parts.append("The code acts only in inference, and leaves training as it is.")
    elif advice.training_error is not None:
        parts.append("The code was checked in training too.")
    if advice.also_at:
        parts.append(f"Also at {listed(advice.also_at, _MOST_PLACES)}.")
    if advice.layers_built_at:
        parts.append(f"The layers are built at {listed(advice.layers_built_at, _MOST_PLACES)}.")
    return sentences(*parts)


def _edits(record: Record) -> list[Advice]:
    return [advice for advice in record.advice if advice.where]


def _whole_call_fixes(record: Record) -> list[Advice]:
    return [advice for advice in record.advice if not advice.where]


def _share_of_latency(line: Line, record: Record) -> str:
    assert record.latency_ms is not None, "A profile always has its call's time."
    return share_of_call(line.ms / record.latency_ms)


def advice_findings(record: Record) -> list[str]:
    """The best edit, then what all the edits give together, then the others. Without edits, the slowest line."""
    edits = _edits(record)
    findings = [f"{edit.where}, {_gain(edit)}: {_instructions(edit)}" for edit in edits[:_MOST_FINDINGS]]
    findings += [f"{fix.what} That gives {_gain(fix)}." for fix in _whole_call_fixes(record)]
    if together := record.advice_together:
        findings.insert(1, f"{len(edits)} edits together change the time by {_gain(together)}. {together.what}")
    if record.lines and not edits:
        slowest = record.lines[0]
        part = _share_of_latency(slowest, record)
        findings.insert(0, f"The slowest line is {slowest.where}, with {part} of the call, mostly in {slowest.mostly}.")
    return findings


def best_listing(record: Record) -> Listing | None:
    """The code of the best edit, if it is short enough for the terminal."""
    code = next((edit.code for edit in _edits(record)), None)
    return Listing(code) if code is not None and len(code.splitlines()) <= _MOST_LINES_OF_CODE else None


def _training_cell(advice: Advice) -> str:
    if advice.training_error is not None:
        return str(Figure(advice.training_error, kind="error"))
    return "inference only" if advice.inference_only else ""


def advice_table(record: Record) -> Table:
    """The gain of each edit, of all edits together, and of each fix for the whole call."""
    rows = _edits(record)
    if record.advice_together is not None:
        rows.append(record.advice_together)
    rows += _whole_call_fixes(record)
    columns: Columns[Advice] = {
        "Fix": lambda advice: advice.fix,
        "Where": lambda advice: "" if advice.where is None else advice.where,
        "Change in time": _gain,
        "Output error": lambda advice: str(Figure(advice.output_error, kind="error")),
        "Training error": _training_cell,
    }
    caption = "Each fix was tried alone, and is timed over the whole call."
    return table_of("advice", rows, columns, caption, spare=["Output error", "Training error"]).without_empty_columns()


def lines_table(record: Record) -> Table:
    """The slowest source lines of the model. `line.mostly` is the torch function that takes a line the longest."""
    columns: Columns[Line] = {
        "Line": lambda line: line.where,
        "Time (ms)": lambda line: number(line.ms),
        "Share": lambda line: _share_of_latency(line, record),
        "Calls": lambda line: exact(line.calls),
        "Touched (MB)": lambda line: number(line.bytes, unit=1e6),
        "Mostly in": lambda line: line.mostly,
    }
    caption = "A line has the torch functions that it calls itself or through a library, and its time outside torch."
    return table_of("lines", record.lines[:_MOST_LINES], columns, caption)


def advice_sections(record: Record) -> list[Block]:
    """The fixes that helped, those that were tried and did not, and the time of each source line."""
    instructions: list[Block] = []
    for advice in record.advice:
        subject = advice.where or advice.fix.capitalize()
        instructions.append(Bullets([f"{subject}: {_instructions(advice)}"]))
        if advice.code is not None:
            instructions.append(Listing(advice.code))
    if any(advice.code for advice in record.advice):
        instructions.append("In the code, y is the result, and F is torch.nn.functional. Rename the rest as you need.")
    blocks = section("What to change", advice_table(record), *instructions)
    if record.tried:
        blocks.append(Folded("Tried, and not offered", [Bullets(record.tried)]))
    return blocks + section("By line", lines_table(record))
