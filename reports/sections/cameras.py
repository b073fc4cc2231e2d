"""Which model goes on the cameras: how many streams each candidate sustains, and the choice among them."""

from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from shlex import quote

from framecost.bench.records.record import Record
from framecost.bench.records.streams import Capacity
from framecost.reports.data import cells
from framecost.reports.data.figures import number
from framecost.reports.data.naming import Axes, group, is_users_model
from framecost.reports.data.words import counted, listed, sentences, texts_that_apply
from framecost.reports.formats.document import MISSING, Columns, Table, table_of

_ORDER_RANKS = {"sensitive": 2, "invariant": 0}
# A rate or a deadline that is advised leaves this share of the time unused.
_SLACK = 0.2
_RULE = (
    "Each stream ran in a process of its own, and all their frames arrived at the same moments. The count is the most "
    "that missed at most 1% of their frames together, and that fit in any budget together. Memory is a stream's "
    "resident peak with its process's Python and runtime, or on a GPU its peak with CUDA's context. "
    "The choice is the most accurate, "
    "if accuracies were supplied. Otherwise it is one that sees order, and then the one with the most streams."
)


def _found(record: Record) -> Capacity:
    assert record.capacity
    return record.capacity


def _column(cell: Callable[[Capacity], object]) -> Callable[[Record], str]:
    return lambda record: str(cell(record.capacity)) if record.capacity else MISSING


def _how_to_run(record: Record) -> str:
    if record.runtime == "torch":
        return "It needs no export: framecost.stream runs it."
    if not record.stream_files:
        return "--export DIR keeps it, with a script that runs it." if record.exported_file else ""
    # Records hide a folder that lies outside the working folder and home.
    is_hidden = "..." in (record.export_folder or "")
    path = PurePosixPath("" if is_hidden else record.export_folder or "", record.stream_files[0])
    # A shell expands no ~ inside quotes.
    script, threads = quote(str(path)).replace("'~/", "~/'"), _found(record).threads
    where = "In the folder of --export, run" if is_hidden else "Run its export with"
    return f"{where}: python {script} VIDEO" + (f" --threads {threads}" if threads > 1 else "")


class Candidates:
    """The records whose streams were counted, under a budget for each frame and one for all streams together.

    `rivals` has a list for each machine and frame rate, with its best record first.
    """

    def __init__(self, records: Sequence[Record], axes: Axes, budget_ms: float | None, budget_mb: float | None) -> None:
        self.axes, self.budget_ms, self.budget_mb = axes, budget_ms, budget_mb
        measured = (record for record in records if record.capacity and record.status == "ok")
        groups = group(measured, lambda record: (record.column, record.fps)).values()
        self.groups = [sorted(members, key=self._merit, reverse=True) for members in groups]
        self._uncounted = [r.but(capacity=None) for r in records if r.fps and not (r.capacity and r.status == "ok")]

    def _is_late(self, record: Record) -> bool:
        """Whether it misses a tighter budget than the one that its streams were counted with."""
        found = _found(record)
        return bool(self.budget_ms and self.budget_ms < min(found.deadline_ms, found.p99_ms))

    def _streams(self, record: Record) -> int:
        return 0 if self._is_late(record) else record.streams_within(self.budget_mb)

    def _limit(self, record: Record) -> str:
        found = _found(record)
        one_more_mb = found.memory_mb * (1 + self._streams(record) / record.batch)
        return "budget" if self.budget_mb and one_more_mb > self.budget_mb else found.limit

    def _merit(self, record: Record) -> tuple[float, ...]:
        streams, accuracy = self._streams(record), -1 if record.accuracy is None else record.accuracy
        time_to_spare = _found(record).streams, -_found(record).p99_ms
        return streams > 0, accuracy, _ORDER_RANKS.get(record.order or "", 1), streams, *time_to_spare

    def _model(self, record: Record) -> str:
        return self.axes.name(record, "runtime", "fps", "machine")

    def _name(self, record: Record) -> str:
        return f"{self._model(record)} on {record.runtime}"

    def _cell(self, record: Record) -> str:
        if not (found := record.capacity):
            return "not counted" if record.status == "ok" else record.status
        streams = self._streams(record)
        if found.busy:
            return f"{streams}+ (busy)" if streams else "busy"
        if self._is_late(record) or not found.streams:
            return "over budget" if found.streams else "0 (too slow)"
        return f"{streams}" + {"time": "", "search": " or more"}.get(self._limit(record), " (by memory)")

    def tables(self) -> list[Table]:
        """The table for the report, if any streams were counted."""
        rows = [*(record for rivals in self.groups for record in rivals), *self._uncounted]
        columns: Columns[Record] = {
            "Model": lambda r: self.axes.name(r, "runtime"),
            "Runtime": lambda r: r.runtime,
            "Streams": self._cell,
            "Memory each (MB)": lambda r: number(r.capacity.memory_mb / r.batch if r.capacity else None),
            "Sees order": cells.sees_order,
            "Accuracy": cells.accuracy,
            "Threads each": _column(lambda found: found.threads),
            "Ran at once": _column(lambda found: found.streams or 1),
            "Missed": _column(lambda found: f"{found.frames_missed} of {found.frames_arrived}"),
            "p99 (ms)": _column(lambda found: number(found.p99_ms)),
            "Script": lambda r: r.stream_files[0] if r.stream_files else MISSING,
        }
        return [table_of("cameras", rows, columns, _RULE).without_empty_columns()] if self.groups else []

    def screens(self) -> list[Table]:
        """The same table, as far as it fits a terminal."""
        return [t.with_columns(range(t.headers.index("Ran at once"))) for t in self.tables()]

    def _answer(self, rivals: Sequence[Record]) -> str:
        best, streams = rivals[0], self._streams(rivals[0])
        machine = best.column if "machine" in self.axes.shared else "this machine"
        rate, found = f"at {best.fps:g} frames a second", _found(best)
        if any(_found(record).busy for record in rivals):
            return sentences(
                f"Other work kept {machine} busy, so the streams that it sustains {rate} are unknown.",
                f"Beside that work, {self._name(best)} sustained {streams}." if streams else "",
                "Run the same command when it is quiet.",
            )
        if not streams:
            return f"No candidate sustains a stream {rate} on {machine}. {self._remedy(rivals)}"
        at_least = "at least " if self._limit(best) == "search" else ""
        budget = f" of the {self.budget_mb:g} MB" if self.budget_mb else " MB"
        return sentences(
            f"Choose {self._name(best)}: {machine} sustains {at_least}{counted(streams, 'stream')} {rate}, with",
            f"{counted(found.threads, 'thread')} each.",
            "Its process takes" if streams == 1 else "Their processes take",
            f"{number(found.memory_mb * streams / best.batch)}{budget}.",
            _how_to_run(best),
        )

    def _remedy(self, rivals: Sequence[Record]) -> str:
        if fast := [record for record in rivals if _found(record).streams and not self._is_late(record)]:
            lean = min(fast, key=lambda record: _found(record).memory_mb)
            return f"{self._name(lean)} keeps up: raise --budget-mb to {int(_found(lean).memory_mb) + 1} for one."
        if any(_found(record).streams for record in rivals):
            return "They were counted with a later deadline. Give this --budget-ms to framecost run."
        near = min(rivals, key=lambda record: max(record.samples_ms, default=_found(record).p99_ms))
        frame_ms = max(near.samples_ms, default=_found(near).p99_ms)
        period_ms = frame_ms / (1 - _SLACK)
        changes = {
            f"lower --fps to {int(1000 / period_ms)}": 1 <= 1000 / period_ms < (near.fps or 0),
            f"raise --budget-ms to {int(period_ms) + 1}": self.budget_ms and self.budget_ms < period_ms,
        }
        smaller = "lower --size or --frames" if near.stream_method == "window" else "lower --size"
        advice = ", or ".join(filter(None, [" and ".join(texts_that_apply(changes)), smaller]))
        return f"The nearest is {self._name(near)}, at up to {number(frame_ms)} ms a frame: {advice}."

    def _reason(self, rivals: Sequence[Record]) -> str:
        fit = [record for record in rivals if self._streams(record)]
        best, most = fit[0], max(fit, key=self._streams)
        reason = "No other candidate sustains more streams."
        if self._limit(best) == "search" and any(self._limit(record) == "search" for record in fit[1:]):
            reason = "Others also kept up with all the streams that were tried, and it answered the soonest."
        if best.accuracy is not None:
            unscored = [self._model(record) for record in fit if record.accuracy is None]
            reason = "It is the most accurate of those that keep up and fit"
            reason += f", leaving out {listed(unscored)} for lack of an --accuracy." if unscored else "."
        elif most is not best:
            reason = f"Of those that {'' if best.order == 'sensitive' else 'may '}see order, it sustains the most."
        own = f"It is {cells.BLIND[best.order]}." if best.order in cells.BLIND else ""
        rival = f"{self._name(most)} sustains {self._streams(most)}"
        rival += f", but is {cells.BLIND[most.order]}." if most.order in cells.BLIND else "."
        return sentences(reason, own, rival if most is not best else "")

    def _evidence(self, best: Record) -> str:
        found = _found(best)
        unless = ", unless your factory loads its own" if is_users_model(best) else ""
        notes = {
            "The budget holds no more.": self._limit(best) == "budget",
            "The machine's memory holds no more.": self._limit(best) == "memory",
            "A higher --effort tries more streams.": self._limit(best) == "search" and best.run.effort != "careful",
            "Decoding takes time and memory on top.": True,
            f"The export has random weights{unless}: give --weights.": best.stream_files and not best.weights,
        }
        ran = f"{counted(found.streams, 'stream')} of {self._name(best)} ran at once"
        return sentences(
            f"{ran}, and missed {found.frames_missed} of {found.frames_arrived:,} frames.", *texts_that_apply(notes)
        )

    def findings(self) -> list[str]:
        """The answer, its reason and its evidence. Several machines or frame rates get one finding each."""
        answers = []
        for rivals in self.groups:
            is_choice = self._streams(rivals[0]) and not any(_found(record).busy for record in rivals)
            grounds = [self._reason(rivals), self._evidence(rivals[0])] if is_choice else []
            answers.append([self._answer(rivals), *grounds])
        return answers[0] if len(answers) == 1 else [sentences(*each[:2]) for each in answers]
