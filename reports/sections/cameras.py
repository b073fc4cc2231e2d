"""Choose a model for live cameras, by the number of video streams that each candidate sustains at once.

A candidate is a record with a `capacity`: the most streams that kept up with their frames together, each batch of
streams in a process of its own. `capacity.limit` says what stood in the way of more: "time", the machine's "memory",
or "search" if the effort tries no larger number.
"""

from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from shlex import quote

from framecost.bench.records.record import Record
from framecost.bench.records.streams import Capacity
from framecost.reports.data import cells
from framecost.reports.data.figures import number
from framecost.reports.data.naming import Axes, group
from framecost.reports.data.words import counted, listed, sentences, texts_that_apply
from framecost.reports.formats.document import MISSING, Columns, Table, table_of

# A model that sees the order of frames is preferred, and one that is known not to see it comes last.
_ORDER_RANKS: dict[str | None, int] = {"sensitive": 2, "invariant": 0}
# The rank of a model that is blind only to reversal, or whose order was not probed.
_MIDDLE_ORDER_RANK = 1
# When no candidate keeps up, the report advises a frame rate or a deadline that leaves this share of the time unused.
_SLACK = 0.2
_CAPTION = (
    "Each stream ran in a process of its own, and all their frames arrived at the same moments. The count is the most "
    "that missed at most 1% of their frames together, and that fit in any budget together. Memory is a stream's "
    "resident peak with its process's Python and runtime, but not the libraries' code, which all streams share. On a "
    "GPU it is the peak with CUDA's context. The choice is the most accurate, if accuracies were supplied. Otherwise "
    "it is one that sees order, and then the one with the most streams."
)


def _capacity(record: Record) -> Capacity:
    """The capacity of a record that is known to be a candidate."""
    assert record.capacity is not None
    return record.capacity


def _capacity_column(cell: Callable[[Capacity], object]) -> Callable[[Record], str]:
    """Make a column from a function of the capacity. A row without a capacity gets a dash."""
    return lambda record: str(cell(record.capacity)) if record.capacity else MISSING


def _slowest_frame_ms(record: Record) -> float:
    """The longest time that a frame of one stream took, or the 99th percentile if the samples were not kept."""
    capacity = _capacity(record)
    # The record's own samples leave out decoding.
    if capacity.includes_decoding and capacity.slowest_ms is not None:
        return capacity.slowest_ms
    return max(record.samples_ms, default=capacity.p99_ms)


def _work_counted(record: Record) -> str:
    """The words that say whether a count of streams includes decoding."""
    return "decoding included" if _capacity(record).includes_decoding else "on decoded frames"


def _conditions(record: Record) -> tuple[object, ...]:
    """What counts of streams must share to be compared: the machine, the frame rate, and any video that they decode."""
    return record.column, record.fps, record.video if _capacity(record).includes_decoding else None


def _how_to_run(record: Record) -> str:
    """Tell the user how to run the chosen model. The first of `stream_files` is the exported script."""
    if record.runtime == "torch":
        return "It needs no export: framecost.stream runs it."
    if not record.stream_files:
        return "--export DIR keeps it, with a script that runs it." if record.exported_file else ""
    folder = "" if record.export_folder is None else record.export_folder
    opening = "Run its export with"
    # For privacy, a record abbreviates with "..." a path that is outside the working folder and the home folder.
    if "..." in folder:
        folder = ""
        opening = "In the folder of --export, run"
    script = quote(str(PurePosixPath(folder, record.stream_files[0])))
    # A shell does not expand ~ inside quotes, so the opening quote moves behind it.
    script = script.replace("'~/", "~/'")
    threads = _capacity(record).threads
    threads_flag = f" --threads {threads}" if threads > 1 else ""
    if record.batch > 1:
        return "Its script reads one video, so fill the batch from your cameras in a copy of it."
    return f"{opening}: python {script} VIDEO{threads_flag}"


class Candidates:
    """The records whose streams were counted, ranked under the user's budgets.

    `budget_ms` is the deadline for each frame, and `budget_mb` is the memory for all streams together.
    `groups` has a list of candidates for each machine, frame rate and decoded video, with the best candidate first.
    """

    def __init__(self, records: Sequence[Record], axes: Axes, budget_ms: float | None, budget_mb: float | None) -> None:
        self.axes = axes
        self.budget_ms = budget_ms
        self.budget_mb = budget_mb
        candidates = []
        # These rows had a frame rate, but failed or were not counted. The table lists them last.
        self._uncounted = []
        for record in records:
            if record.capacity and record.status == "ok":
                candidates.append(record)
            elif record.fps:
                self._uncounted.append(record.but(capacity=None))
        groups = group(candidates, _conditions).values()
        self.groups = [sorted(members, key=self._preference, reverse=True) for members in groups]

    def _misses_deadline(self, record: Record) -> bool:
        """Whether `budget_ms` is tighter than the deadline that the streams were counted with, and they miss it."""
        capacity = _capacity(record)
        return bool(self.budget_ms and self.budget_ms < min(capacity.deadline_ms, capacity.p99_ms))

    def _streams(self, record: Record) -> int:
        """The number of streams that the candidate sustains within both budgets."""
        return 0 if self._misses_deadline(record) else record.streams_within(self.budget_mb)

    def _limit(self, record: Record) -> str:
        """What stands in the way of more streams: "budget" for `budget_mb`, or else the capacity's own limit."""
        capacity = _capacity(record)
        processes = self._streams(record) / record.batch
        if self.budget_mb and capacity.memory_mb * (processes + 1) > self.budget_mb:
            return "budget"
        return capacity.limit

    def _preference(self, record: Record) -> tuple[float, ...]:
        """A sort key that is larger for the better candidate. The last two parts prefer the one with time to spare."""
        streams = self._streams(record)
        accuracy = -1 if record.accuracy is None else record.accuracy
        order_rank = _ORDER_RANKS.get(record.order, _MIDDLE_ORDER_RANK)
        capacity = _capacity(record)
        return streams > 0, accuracy, order_rank, streams, capacity.streams, -capacity.p99_ms

    def _model_name(self, record: Record) -> str:
        """The row's name without its runtime, frame rate and machine, which a finding states apart."""
        return self.axes.name(record, "runtime", "mode", "fps", "machine")

    def _name_with_runtime(self, record: Record) -> str:
        return f"{self._model_name(record)} on {record.runtime}"

    def _row_name(self, record: Record) -> str:
        """The row's name in the table, with its frame rate only if the table has several."""
        rates = {member.fps for members in (*self.groups, self._uncounted) for member in members}
        return self.axes.name(record, "runtime", "mode", *(["fps"] if len(rates) == 1 else []))

    def _streams_cell(self, record: Record) -> str:
        capacity = record.capacity
        if capacity is None:
            return "not counted" if record.status == "ok" else record.status
        streams = self._streams(record)
        if capacity.busy:
            # Other work shared the machine, so the count is only a lower bound.
            return f"{streams}+ (busy)" if streams else "busy"
        if capacity.streams == 0:
            return "0 (too slow)"
        if self._misses_deadline(record):
            return "over budget"
        limit = self._limit(record)
        if limit == "time":
            return str(streams)
        if limit == "search":
            return f"{streams} or more"
        return f"{streams} (by memory)"

    def tables(self) -> list[Table]:
        """The table for the report, if any streams were counted."""
        if not self.groups:
            return []
        rows = [record for candidates in self.groups for record in candidates] + self._uncounted
        columns: Columns[Record] = {
            "Model": self._row_name,
            "Runtime": lambda row: row.runtime,
            "Streams": self._streams_cell,
            "Memory each (MB)": lambda row: number(row.capacity.memory_mb / row.batch if row.capacity else None),
            "Sees order": cells.sees_order,
            "Accuracy": cells.accuracy,
            "Threads each": _capacity_column(lambda capacity: capacity.threads),
            # If no stream kept up, the figures are those of one stream alone.
            "Ran at once": _capacity_column(lambda capacity: max(1, capacity.streams)),
            "Missed": _capacity_column(lambda capacity: f"{capacity.frames_missed} of {capacity.frames_arrived}"),
            "p99 (ms)": _capacity_column(lambda capacity: number(capacity.p99_ms)),
            "Decoding": _capacity_column(lambda capacity: "included" if capacity.includes_decoding else "left out"),
            "Script": lambda row: row.stream_files[0] if row.stream_files else MISSING,
        }
        return [table_of("cameras", rows, columns, _CAPTION).without_empty_columns()]

    def screens(self) -> list[Table]:
        """The same table for the terminal, which has room only for the columns before "Ran at once"."""
        return [table.with_columns(range(table.headers.index("Ran at once"))) for table in self.tables()]

    def _answer(self, candidates: Sequence[Record]) -> str:
        """Say which of one group's candidates to choose, or why none can be chosen."""
        best = candidates[0]
        name = self._name_with_runtime(best)
        streams = self._streams(best)
        capacity = _capacity(best)
        machine = best.column if "machine" in self.axes.shared else "this machine"
        rate = f"at {best.fps:g} frames a second"
        work = _work_counted(best)
        if any(_capacity(record).busy for record in candidates):
            return sentences(
                f"Other work kept {machine} busy, so the streams that it sustains {rate} are unknown.",
                f"Beside that work, {name} sustained {streams}, {work}." if streams else "",
                "Run the same command when it is quiet.",
            )
        if streams == 0:
            return f"No candidate sustains a stream {rate} on {machine}, {work}. {self._remedy(candidates)}"
        at_least = "at least " if self._limit(best) == "search" else ""
        unit = f" of the {self.budget_mb:g} MB" if self.budget_mb else " MB"
        return sentences(
            f"Choose {name}: {machine} sustains {at_least}{counted(streams, 'stream')} {rate}, {work}, with",
            f"{counted(capacity.threads, 'thread')} each.",
            "Its process takes" if streams == 1 else "Their processes take",
            f"{number(capacity.memory_mb * streams / best.batch)}{unit}.",
            _how_to_run(best),
        )

    def _remedy(self, candidates: Sequence[Record]) -> str:
        """Say what to change when no candidate sustains even one stream within the budgets."""
        kept_up = [record for record in candidates if _capacity(record).streams]
        on_time = [record for record in kept_up if not self._misses_deadline(record)]
        if on_time:
            smallest = min(on_time, key=lambda record: _capacity(record).memory_mb)
            needed_mb = int(_capacity(smallest).memory_mb) + 1
            return f"{self._name_with_runtime(smallest)} keeps up: raise --budget-mb to {needed_mb} for one."
        if kept_up:
            return "They were counted with a later deadline. Give this --budget-ms to framecost run."

        fastest = min(candidates, key=_slowest_frame_ms)
        frame_ms = _slowest_frame_ms(fastest)
        period_ms = frame_ms / (1 - _SLACK)
        feasible_fps = 1000 / period_ms
        more_time = []
        if fastest.fps is not None and 1 <= feasible_fps < fastest.fps:
            more_time.append(f"lower --fps to {int(feasible_fps)}")
        if self.budget_ms and self.budget_ms < period_ms:
            more_time.append(f"raise --budget-ms to {int(period_ms) + 1}")
        # The number of frames matters only to a model that recomputes a window of them for each new frame.
        advice = "lower --size or --frames" if fastest.stream_method == "window" else "lower --size"
        if _capacity(fastest).includes_decoding:
            advice += ", or the video's resolution"
        if more_time:
            advice = f"{' and '.join(more_time)}, or {advice}"
        return f"The nearest is {self._name_with_runtime(fastest)}, at up to {number(frame_ms)} ms a frame: {advice}."

    def _reason(self, candidates: Sequence[Record]) -> str:
        """Say why the best candidate was chosen, and name any candidate that sustains more streams."""
        usable = [record for record in candidates if self._streams(record)]
        best = usable[0]
        most_streams = max(usable, key=self._streams)
        if best.accuracy is not None:
            without_accuracy = [self._model_name(record) for record in usable if record.accuracy is None]
            reason = "It is the most accurate of those that keep up and fit"
            reason += (
                f", leaving out {listed(without_accuracy)} for lack of an --accuracy." if without_accuracy else "."
            )
        elif most_streams is not best:
            verb = "see" if best.order == "sensitive" else "may see"
            reason = f"Of those that {verb} order, it sustains the most."
        elif self._limit(best) == "search" and any(self._limit(record) == "search" for record in usable[1:]):
            reason = "Others also kept up with all the streams that were tried, and it answered the soonest."
        else:
            reason = "No other candidate sustains more streams."

        parts = [reason]
        if best.order in cells.BLIND:
            parts.append(f"It is {cells.BLIND[best.order]}.")
        if most_streams is not best:
            drawback = f", but is {cells.BLIND[most_streams.order]}" if most_streams.order in cells.BLIND else ""
            parts.append(f"{self._name_with_runtime(most_streams)} sustains {self._streams(most_streams)}{drawback}.")
        return sentences(*parts)

    def _evidence(self, best: Record) -> str:
        """Say what was measured of the chosen candidate, and what that measurement leaves out."""
        capacity = _capacity(best)
        limit = self._limit(best)
        streams = self._streams(best)
        notes = {
            "The budget holds no more.": limit == "budget" and streams == capacity.streams,
            f"The budget holds only {streams} of them.": limit == "budget" and streams < capacity.streams,
            "The machine's memory holds no more.": limit == "memory",
            "A higher --effort tries more streams.": limit == "search" and best.run.effort != "careful",
            "Decoding takes time and memory on top: give --video FILE to count it.": not capacity.includes_decoding,
        }
        return sentences(
            f"{counted(capacity.streams, 'stream')} of {self._name_with_runtime(best)} ran at once,",
            f"and missed {capacity.frames_missed} of {capacity.frames_arrived:,} frames.",
            *texts_that_apply(notes),
        )

    def _group_findings(self, candidates: Sequence[Record]) -> list[str]:
        """The answer for one group. If a candidate was chosen, the reason and the evidence follow."""
        findings = [self._answer(candidates)]
        was_busy = any(_capacity(record).busy for record in candidates)
        if self._streams(candidates[0]) and not was_busy:
            findings += [self._reason(candidates), self._evidence(candidates[0])]
        return findings

    def findings(self) -> list[str]:
        """The findings of the only group. Several groups get one finding each, with the answer and its reason."""
        by_group = [self._group_findings(candidates) for candidates in self.groups]
        if len(by_group) == 1:
            return by_group[0]
        return [sentences(*findings[:2]) for findings in by_group]
