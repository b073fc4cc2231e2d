"""Try each fix on a case's trace, and keep those that are faster and give the same output."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from torch import Tensor

from framecost.bench.advice.fixes import Edit, all_fixes
from framecost.bench.advice.racing import Race, Racer
from framecost.bench.advice.recording import record
from framecost.bench.advice.trace import Step, Trace
from framecost.bench.host.user_code import is_out_of_memory
from framecost.bench.records.case import Case
from framecost.bench.records.profiles import Advice, Line
from framecost.bench.workload.call import Call, tensors_in, with_noise
from framecost.bench.workload.outputs import largest_error

# A fix is tried if its steps take this share of the call, and offered if it surely saves that much.
_WORTH_TRYING, _WORTH_OFFERING = 0.02, 0.02
_MOST_TRIED, _CHECKED_VALUES = 10, 4
# The largest difference that counts as the same output, as a share of the largest value.
_ALLOWED_ERROR, _ALLOWED_IN_HALF = 1e-4, 3e-2
# A gain is derived once this share of the call is Python's own time that a fix may or may not save.
_NOTICEABLE_PYTHON = 0.05
# A piece of advice has the same name in every process: its fix, its key and its sentence.
Name = tuple[str, str, str]
TOGETHER: Name = ("all together", "", "")


def is_sure_gain(advice: Advice) -> bool:
    return advice.interval[1] < 1 and advice.ratio <= 1 - _WORTH_OFFERING


@dataclass
class _Candidate:
    """The edits of one piece of advice, and the trace with them."""

    fix: str
    edits: list[Edit]
    trace: Trace = field(init=False)
    error: float = 0
    racer: Racer = field(init=False)

    @property
    def name(self) -> Name:
        return self.fix, self.edits[0].key, self.edits[0].what


def _candidates(fix: str, trace: Trace) -> list[_Candidate]:
    grouped = defaultdict(list)
    for edit in all_fixes()[fix](trace):
        grouped[edit.key, edit.what].append(edit)
    return [_Candidate(fix, edits) for edits in grouped.values()]


def _edited(trace: Trace, edits: Sequence[Edit]) -> Trace:
    return trace.edited({step: new for edit in edits for step, new in edit.replacements.items()})


class Adviser:
    """Records a call. `offered` collects the names of the fixes that worked, and `tried` a sentence for each other."""

    def __init__(self, call: Call, case: Case, race: Race) -> None:
        self._call, self._race = call, race
        self.tried: list[str] = []
        self.offered: list[Name] = []
        trace, self._outputs = record(call, case.device)
        self.trace = trace.observe(race.now).observe(race.now)
        is_half = any(form.dtype.itemsize == 2 and form.dtype.is_floating_point for form in trace.form.values())
        self._allowed = _ALLOWED_IN_HALF if is_half or case.dtype == "tf32" else _ALLOWED_ERROR
        self.replay = self._runner(trace)
        self.model = race.enter(lambda inputs: inputs(), self.replay)

    def is_repeatable(self) -> bool:
        return bool(self._outputs) and largest_error(self._outputs, self._on(self.trace, self._call)) <= self._allowed

    @cached_property
    def _others(self) -> list[Call]:
        return [with_noise(self._call, seed) for seed in (1, 2)]

    @cached_property
    def _expected(self) -> list[list[Tensor]]:
        return [self._on(self.trace, other) for other in self._others]

    @cached_property
    def is_the_model(self) -> bool:
        """If not, the model's path depends on its clip, and the trace is only the path that this clip took."""
        return all(
            largest_error(tensors_in(other.on_copies()()), expected) <= self._allowed
            for other, expected in zip(self._others, self._expected, strict=True)
        )

    @staticmethod
    def _on(trace: Trace, call: Call) -> list[Tensor]:
        return trace.run(call.on_copies().tensors())

    @staticmethod
    def _runner(trace: Trace) -> Callable[[Call], object]:
        return lambda call: trace.run(call.tensors())

    def python_share(self) -> float:
        """The share of the model's call that its trace does not take, which is its own Python's.

        It is negative if the trace is the slower, as when it has many tiny steps.
        """
        ratio, (low, high) = self.model.ratio()
        return 0 if low <= 1 <= high else 1 - 1 / ratio

    def step_shares(self) -> dict[Step, float]:
        python, steps = max(0, self.python_share()), self.trace.steps
        in_torch, between = sum(self.trace.seconds.values()), sum(step.python_s for step in steps)
        return {s: (1 - python) * self.trace.seconds[s] / in_torch + python * s.python_s / between for s in steps}

    def _error_of(self, edited: Trace, edits: Sequence[Edit]) -> float:
        """The output's largest error on other clips. It is infinite if what the edits make differs on the way.

        A layer that starts at zero, or a deep network with random weights, would hide a wrong edit from the output.
        """
        made = (value for edit in edits for step in edit.replacements for value in step.outputs)
        checked = [value for value in made if value in edited.maker and self.trace.readers[value]]
        checked = [*checked[: _CHECKED_VALUES // 2], *checked[-_CHECKED_VALUES // 2 :]]
        before, after = (trace.values_of(set(checked), copies=True) for trace in (self.trace, edited))
        filled = [value for value in checked if not self.trace.is_filled_later(value)]
        if largest_error([before[value] for value in filled], [after[value] for value in filled]) > self._allowed:
            return math.inf
        return max(map(largest_error, self._expected, (self._on(edited, other) for other in self._others)))

    def _is_sound(self, candidate: _Candidate, make: Callable[[], Trace]) -> bool:
        try:
            candidate.trace = make()
            candidate.error = self._error_of(candidate.trace, candidate.edits)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._reject(candidate, "the model then fails")
            return False
        if candidate.error > self._allowed:
            self._reject(candidate, "it changes the output")
            return False
        candidate.racer = self._race.enter(self._runner(candidate.trace), self.replay)
        return True

    def _reject(self, candidate: _Candidate, why: str) -> None:
        self.tried.append(f"{candidate.fix.capitalize()} at {self._places(candidate)[0]}: {why}.")

    def _places(self, candidate: _Candidate) -> list[str]:
        """The lines to edit, from the one that takes the most time."""
        seconds: Counter[str] = Counter()
        for edit in candidate.edits:
            seconds[edit.place or edit.at.place] += sum(self.trace.seconds[step] for step in edit.replacements)  # type: ignore[assignment]
        return [place for place, _ in seconds.most_common()]

    def _worth_trying(self) -> list[_Candidate]:
        shares, found = self.step_shares(), {}
        # What NumPy made of a clip would pass for a constant.
        for fix in (fix for fix in all_fixes() if self.is_the_model or fix != "rebuilt constant"):
            try:
                candidates = _candidates(fix, self.trace)
            except Exception:
                self.tried.append(f"{fix.capitalize()}: the model uses a function in a way that this fix cannot read.")
                continue
            for candidate in candidates:
                steps = {step for edit in candidate.edits for step in (*edit.replacements, *edit.about)}
                found[candidate.name] = sum(shares[step] for step in steps), candidate
        ranked = sorted(found.values(), key=lambda pair: -pair[0])
        return [candidate for share, candidate in ranked if share >= _WORTH_TRYING][:_MOST_TRIED]

    def _over_whole_call(self, ratio: float, edited: Trace) -> float:
        """Add Python's own time to a ratio of traces. It stays, except that which led up to the steps that went."""
        python = self.python_share()
        # What a trace adds of its own goes with the number of its steps.
        before, after = (sum(step.python_s if python > 0 else 1 for step in t.steps) for t in (self.trace, edited))
        return ratio * (1 - python) + python * min(1, after / before)

    def _advice(self, candidate: _Candidate, what: str, places: Sequence[str]) -> Advice:
        ratio, interval = candidate.racer.ratio()
        whole = [self._over_whole_call(each, candidate.trace) for each in (ratio, *interval)]
        layers = dict.fromkeys(edit.at.layer_place for edit in candidate.edits if not edit.place)
        return Advice(
            fix=candidate.fix,
            what=what,
            where=places[0] if places else None,
            also_at=list(places[1:]),
            layers_built_at=[place for place in layers if place and place not in places],
            ratio=whole[0],
            interval=(whole[1], whole[2]),
            output_error=candidate.error,
            is_derived=not self.is_the_model or abs(whole[0] - ratio) > _NOTICEABLE_PYTHON * ratio,
        )

    def _together(self, offered: Collection[Name]) -> Trace:
        trace = self.trace
        for fix in (fix for fix in all_fixes() if any(name[0] == fix for name in offered)):
            if edits := [edit for each in _candidates(fix, trace) if each.name in offered for edit in each.edits]:
                trace = _edited(trace, edits).observe()
        return trace

    def advise(self, seconds: float) -> tuple[list[Advice], Advice | None]:
        deadline = time.monotonic() + seconds
        sound = [
            each for each in self._worth_trying() if self._is_sound(each, partial(_edited, self.trace, each.edits))
        ]
        self._race.run([self.model, *(each.racer for each in sound)], deadline - seconds / 5)
        advice = {each.name: self._advice(each, each.edits[0].what, self._places(each)) for each in sound}
        best: dict[tuple[str, str], _Candidate] = {}
        for each in sorted(sound, key=lambda each: advice[each.name].ratio):
            if is_sure_gain(advice[each.name]):
                best.setdefault(each.name[:2], each)
            elif each.name[:2] not in best:
                self._reject(each, "no sure gain")
        self.offered = [each.name for each in best.values()]
        offered, everything = [advice[name] for name in self.offered], _Candidate(TOGETHER[0], [])
        if len(offered) < 2:
            return offered, None
        try:
            everything.trace = self._together(self.offered)
            everything.error = self._error_of(everything.trace, [])
        except Exception:
            everything.error = math.inf
        if everything.error > self._allowed:
            self.tried.append("All the fixes together: they do not combine, so make one at a time.")
            return offered, None
        everything.racer = self._race.enter(self._runner(everything.trace), self.replay)
        self._race.run([everything.racer], deadline)
        return offered, self._advice(everything, "Make all of them.", [])

    def retime(self, alone: Sequence[Name], combined: Sequence[Name], seconds: float) -> dict[Name, float]:
        """The ratios of fixes that another process has checked: some one by one, and some together."""
        traces = {name: self._together([name]) for name in alone}
        traces |= {TOGETHER: self._together(combined)} if combined else {}
        racers = {name: self._race.enter(self._runner(trace), self.replay) for name, trace in traces.items()}
        self._race.run([self.model, *racers.values()], time.monotonic() + seconds)
        return {name: self._over_whole_call(racer.ratio()[0], traces[name]) for name, racer in racers.items()}

    def lines(self, latency_ms: float) -> Iterator[Line]:
        shares, trace, by_place = self.step_shares(), self.trace, defaultdict(list)
        for step in trace.steps:
            by_place[step.place].append(step)

        def touched_bytes(step: Step) -> int:
            """A view touches nothing."""
            is_view = {trace.form[v].storage for v in step.outputs} <= {trace.form[v].storage for v in step.inputs}
            values = step.inputs[1:] * 2 if step.name == "setitem" else [*step.inputs, *step.outputs]
            return 0 if is_view and not trace.writes[step] else sum(trace.form[value].bytes() for value in values)

        for place, steps in by_place.items():
            ms = latency_ms * sum(shares[step] for step in steps)
            functions = Counter[str]()
            for step in steps:
                functions[step.name] += shares[step]  # type: ignore[assignment]
            slowest = functions.most_common(1)[0][0]
            yield Line(where=place, ms=ms, calls=len(steps), bytes=sum(map(touched_bytes, steps)), mostly=slowest)
