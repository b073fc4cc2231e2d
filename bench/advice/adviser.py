"""Try each fix on a case's trace, and keep those that are faster and give the same output.

A `Value` stands for one tensor of the trace. `trace.meta` has each value's shape and dtype. A step's `python_s` is the
time of the model's Python code just before that step. An `Edit` replaces some steps, and its `what` is the sentence
that advises the user. Edits with the same `what` and `key` form one piece of advice, and the `key` is usually the
FILE:LINE at which they apply.

A `Comparison` holds the timed pairs of two versions of the call, and its `ratio()` is the first's time over the
second's, with an interval. `trace.producer` has the step that outputs each value, and `trace.readers` the steps that
take it as an input.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from framecost.bench.advice.fixes import Edit, all_fixes
from framecost.bench.advice.lines import long_python_share, step_shares
from framecost.bench.advice.paired_timing import Comparison, PairedTimer, Runner
from framecost.bench.advice.recording import record
from framecost.bench.advice.selection import TOGETHER, AdviceId, rejection_note, shortlist
from framecost.bench.advice.trace import Trace
from framecost.bench.advice.training import TrainingCheck, checking_training
from framecost.bench.host.user_code import is_out_of_memory
from framecost.bench.records.case import Case
from framecost.bench.records.profiles import Advice
from framecost.bench.workload.call import Call, tensors_in, with_noise
from framecost.bench.workload.outputs import largest_error

# A fix is tried only if the steps that it affects take at least this share of the call's time.
_MIN_SHARE_TO_TRY = 0.02
# At most this many candidates are tried: those whose steps take the longest.
_MAX_CANDIDATES = 10
# Of the intermediate tensors that a candidate replaces, only this many of the first and of the last are checked.
_CHECKED_AT_EACH_END = 2
# The largest difference that counts as the same output, as a share of the largest value.
_TOLERANCE = 1e-4
# This tolerance applies instead to a call that computes in 16 bits or in TF32.
_HALF_PRECISION_TOLERANCE = 3e-2
# Rounding errors add up over a backward pass, so the tolerance in training is this many times as wide.
_TRAINING_TOLERANCE_FACTOR = 10
# Training keeps a call's tensors for the backward pass. It is not checked if they take more than this many bytes.
_MAX_TRAINING_BYTES = 2e9
# A trace runs none of the model's Python code, so a timed ratio is corrected for that code's time. If the correction
# moves the ratio by more than this share, the advice is marked as derived, which means worked out and not just timed.
_MAX_PYTHON_CORRECTION = 0.05


@dataclass
class _Candidate:
    """The edits of one piece of advice. `trace` has them applied, and `error` is its output's largest error."""

    # The kind of fix, such as "frame loop".
    fix: str
    edits: list[Edit]
    trace: Trace = field(init=False)
    error: float = 0
    # The largest error in training's outputs and gradients. It is None unless the edits were found to suit training.
    training_error: float | None = None
    # This times the edited trace against the unedited one.
    comparison: Comparison = field(init=False)

    @property
    def id(self) -> AdviceId:
        return AdviceId(self.fix, self.edits[0].key, self.edits[0].what)

    def code(self, *, inference_only: bool) -> str | None:
        """The code to print, in one of its two forms. It is None if some edit lacks that form."""
        parts = []
        for edit in self.edits:
            # The form `always` acts in training too, and `inference_only` leaves training as it was.
            part = edit.code.inference_only if inference_only else edit.code.always
            if part is None:
                return None
            parts.append(part)
        return "\n\n".join(dict.fromkeys(parts))


def _candidates(fix: str, trace: Trace) -> list[_Candidate]:
    """Find a fix's edits in a trace, and group them into pieces of advice."""
    grouped = defaultdict(list)
    for edit in all_fixes()[fix](trace):
        grouped[edit.key, edit.what].append(edit)
    return [_Candidate(fix, edits) for edits in grouped.values()]


def _edited(trace: Trace, edits: Sequence[Edit]) -> Trace:
    return trace.edited({step: new for edit in edits for step, new in edit.replacements.items()})


def _outputs_of(trace: Trace, call: Call) -> list[Tensor]:
    """Run a trace on copies of a call's inputs."""
    return trace.run(call.on_copies().tensors())


def _runner_of(trace: Trace) -> Runner:
    return lambda call: trace.run(call.tensors())


class Adviser:
    """Records a call as a trace, and then checks and times edits of that trace."""

    def __init__(self, call: Call, case: Case, timer: PairedTimer) -> None:
        self._call = call
        self._device = case.device
        self._timer = timer
        # After `advise`, these hold a sentence for each rejected fix, and the ids of the fixes that are offered.
        self.tried: list[str] = []
        self.offered: list[AdviceId] = []
        trace, self._model_outputs = record(call, case.device)
        # `observe` runs the trace and keeps each step's shortest time, so a second run removes a first call's cost.
        self.trace = trace.observe(timer.now).observe(timer.now)
        has_half = any(meta.dtype.itemsize == 2 and meta.dtype.is_floating_point for meta in trace.meta.values())
        self._tolerance = _HALF_PRECISION_TOLERANCE if has_half or case.dtype == "tf32" else _TOLERANCE
        self._run_unedited = _runner_of(trace)
        # The trace runs none of the model's Python code, so this comparison shows the time that the code takes.
        self.model_vs_trace = timer.new_comparison(lambda model_call: model_call(), self._run_unedited)

    def is_repeatable(self) -> bool:
        """Whether the trace gives the model's output on the inputs that it was recorded on."""
        if not self._model_outputs:
            return False
        return largest_error(self._model_outputs, _outputs_of(self.trace, self._call)) <= self._tolerance

    @cached_property
    def _check_calls(self) -> list[Call]:
        """Two copies of the call with different noise in their inputs. Outputs are checked on these other clips."""
        return [with_noise(self._call, seed) for seed in (1, 2)]

    @cached_property
    def _expected_outputs(self) -> list[list[Tensor]]:
        """The unedited trace's outputs for each of `_check_calls`."""
        return [_outputs_of(self.trace, call) for call in self._check_calls]

    @cached_property
    def _trace_generalises(self) -> bool:
        """Whether the trace gives the model's output on other clips too.

        If not, the model's branches depend on its clip, and the trace holds only those that one clip took.
        """
        return all(
            largest_error(tensors_in(call.on_copies()()), expected) <= self._tolerance
            for call, expected in zip(self._check_calls, self._expected_outputs, strict=True)
        )

    def _python_share(self) -> float:
        """The share of the model's call that goes to its own Python code, which the trace does not run.

        It is negative if the trace is slower, as with many tiny steps. If the two times cannot be told apart, the
        long stretches of Python in the recording still count, except on a GPU, which works on meanwhile.
        """
        ratio, (low, high) = self.model_vs_trace.ratio()
        if low <= 1 <= high:
            return long_python_share(self.trace) if self._device == "cpu" else 0
        return 1 - 1 / ratio

    def _output_error(self, edited: Trace, edits: Sequence[Edit]) -> float:
        """The edited trace's largest output error on other clips, or infinity if an intermediate tensor is wrong.

        A layer that starts at zero, or a deep network with random weights, would hide a wrong edit from the output.
        So some of the tensors that the edits replace are compared too.
        """
        replaced = [value for edit in edits for step in edit.replacements for value in step.outputs]
        in_both_traces = [value for value in replaced if value in edited.producer and self.trace.readers[value]]
        sample = [*in_both_traces[:_CHECKED_AT_EACH_END], *in_both_traces[-_CHECKED_AT_EACH_END:]]
        before = self.trace.tensors_of(set(sample), copies=True)
        after = edited.tensors_of(set(sample), copies=True)
        # A tensor that the model fills in later does not have its final numbers yet, so it cannot be compared.
        complete = [value for value in sample if not self.trace.is_filled_later(value)]
        error = largest_error([before[value] for value in complete], [after[value] for value in complete])
        if error > self._tolerance:
            return math.inf
        return max(
            largest_error(expected, _outputs_of(edited, call))
            for call, expected in zip(self._check_calls, self._expected_outputs, strict=True)
        )

    def _apply_and_check(self, candidate: _Candidate) -> bool:
        """Give the candidate its edited trace and its comparison. Returns False if that trace fails or is wrong."""
        try:
            candidate.trace = _edited(self.trace, candidate.edits)
            candidate.error = self._output_error(candidate.trace, candidate.edits)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._reject(candidate, "the model then fails")
            return False
        if candidate.error > self._tolerance:
            self._reject(candidate, "it changes the output")
            return False
        candidate.comparison = self._compare_with_unedited(candidate.trace)
        return True

    def _compare_with_unedited(self, edited: Trace) -> Comparison:
        return self._timer.new_comparison(_runner_of(edited), self._run_unedited)

    def _reject(self, candidate: _Candidate, reason: str) -> None:
        self.tried.append(rejection_note(candidate.fix, self._locations(candidate)[0], reason))

    def _locations(self, candidate: _Candidate) -> list[str]:
        """The lines to edit, as FILE:LINE, with the slowest first."""
        seconds: dict[str, float] = defaultdict(float)
        for edit in candidate.edits:
            replaced_s = sum(self.trace.seconds[step] + step.python_s for step in edit.replacements)
            seconds[edit.location or edit.step.location] += replaced_s
        return sorted(seconds, key=seconds.__getitem__, reverse=True)

    def _worth_trying(self) -> list[_Candidate]:
        """The candidates whose steps take enough of the call's time, with the largest share first."""
        shares = step_shares(self.trace)
        with_shares = []
        for fix in all_fixes():
            # A tensor that NumPy computed from the clip looks like a constant in the trace. The trace then gives
            # a wrong output on other clips, and caching its "constants" would be wrong advice.
            if not self._trace_generalises and fix == "rebuilt constant":
                continue
            try:
                candidates = _candidates(fix, self.trace)
            except Exception:
                reason = "the model uses a function in a way that this fix cannot read"
                self.tried.append(rejection_note(fix, None, reason))
                continue
            for candidate in candidates:
                # `also_affects` has steps that are not replaced, but whose time the edit may save.
                steps = {step for edit in candidate.edits for step in (*edit.replacements, *edit.also_affects)}
                with_shares.append((sum(shares[step] for step in steps), candidate))
        with_shares.sort(key=lambda pair: -pair[0])
        return [candidate for share, candidate in with_shares if share >= _MIN_SHARE_TO_TRY][:_MAX_CANDIDATES]

    def _whole_call_ratio(self, trace_ratio: float, edited: Trace) -> float:
        """Turn the ratio of two traces into the ratio of the model's whole call, which also runs Python code."""
        python_share = self._python_share()
        if python_share > 0:
            # Of the Python time, an edit saves only the part that led up to the steps which the edit removes.
            remaining = edited.python_s() / self.trace.python_s()
        else:
            # Running the trace is slower than running the model, by an overhead for each of the trace's steps.
            remaining = len(edited.steps) / len(self.trace.steps)
        return trace_ratio * (1 - python_share) + python_share * min(1, remaining)

    def _advice(self, candidate: _Candidate, what: str, locations: Sequence[str]) -> Advice:
        """Turn a timed candidate into advice. `what` tells the user what to change, and `locations` where."""
        trace_ratio, (low, high) = candidate.comparison.ratio()
        ratio = self._whole_call_ratio(trace_ratio, candidate.trace)
        is_corrected = abs(ratio - trace_ratio) > _MAX_PYTHON_CORRECTION * trace_ratio
        # A step's `layer_location` is the line that built its layer. An edit with a `location` of its own needs none.
        layer_locations = dict.fromkeys(edit.step.layer_location for edit in candidate.edits if not edit.location)
        return Advice(
            fix=candidate.fix,
            what=what,
            where=locations[0] if locations else None,
            also_at=list(locations[1:]),
            layers_built_at=[location for location in layer_locations if location and location not in locations],
            ratio=ratio,
            interval=(self._whole_call_ratio(low, candidate.trace), self._whole_call_ratio(high, candidate.trace)),
            output_error=candidate.error,
            is_derived=not self._trace_generalises or is_corrected,
        )

    def _training_error(self, candidate: _Candidate, check: TrainingCheck) -> float:
        """The error of the same edits in training. It is infinite if training would need other code, or none."""
        for in_training in _candidates(candidate.fix, check.trace):
            has_same_code = in_training.code(inference_only=False) == candidate.code(inference_only=False)
            if in_training.id == candidate.id and has_same_code:
                return check.error(_edited(check.trace, in_training.edits))
        return math.inf

    def _check_in_training(self, candidates: Sequence[_Candidate]) -> None:
        """Give a `training_error` to each candidate that leaves training's outputs and gradients as they were."""
        candidates = [candidate for candidate in candidates if candidate.code(inference_only=False) is not None]
        # Views share a `storage`. In reverse order, each storage ends with the size of the first tensor that had it.
        bytes_by_storage = {meta.storage: meta.bytes() for meta in reversed(self.trace.meta.values())}
        if not candidates or sum(bytes_by_storage.values()) > _MAX_TRAINING_BYTES:
            return
        # The model may not train on this input at all, and an edit may fail in the backward pass. Either way the edit
        # stays unchecked, and so is confined to inference.
        with suppress(Exception), checking_training(self._call, self._device) as check:
            for candidate in candidates:
                with suppress(Exception):
                    error = self._training_error(candidate, check)
                    if error <= _TRAINING_TOLERANCE_FACTOR * self._tolerance:
                        candidate.training_error = error

    def _with_code(self, advice: Advice, candidate: _Candidate) -> Advice:
        inference_only = candidate.training_error is None
        code = candidate.code(inference_only=inference_only)
        return advice.but(code=code, inference_only=inference_only, training_error=candidate.training_error)

    def _trace_with(self, ids: Collection[AdviceId]) -> Trace:
        """The trace with some pieces of advice applied. Each fix looks for its edits in the previous fix's result."""
        trace = self.trace
        for fix in all_fixes():
            if not any(advice_id.fix == fix for advice_id in ids):
                continue
            chosen = [candidate for candidate in _candidates(fix, trace) if candidate.id in ids]
            edits = [edit for candidate in chosen for edit in candidate.edits]
            if edits:
                trace = _edited(trace, edits).observe()
        return trace

    def advise(self, seconds: float) -> tuple[list[Advice], Advice | None]:
        """Try the fixes for about `seconds`.

        Returns the advice to offer, with the largest gain first, and the result of making all those edits at once.
        """
        deadline = time.monotonic() + seconds
        correct = [candidate for candidate in self._worth_trying() if self._apply_and_check(candidate)]
        comparisons = [candidate.comparison for candidate in correct]
        # The last fifth of the time is left for timing all the edits at once.
        self._timer.run([self.model_vs_trace, *comparisons], deadline - seconds / 5)
        timed = {
            candidate.id: self._advice(candidate, candidate.id.what, self._locations(candidate))
            for candidate in correct
        }
        # `shortlist` keeps the fixes that save enough time, and the fastest of any alternatives.
        self.offered, notes = shortlist(timed)
        self.tried += notes
        together = self._advise_together(deadline) if len(self.offered) > 1 else None
        by_id = {candidate.id: candidate for candidate in correct}
        self._check_in_training([by_id[advice_id] for advice_id in self.offered])
        return [self._with_code(timed[advice_id], by_id[advice_id]) for advice_id in self.offered], together

    def _advise_together(self, deadline: float) -> Advice | None:
        """Time all the offered edits at once. Returns None if their combination fails or changes the output."""
        # TOGETHER is the id that stands for all the edits at once.
        combined = _Candidate(TOGETHER.fix, edits=[])
        try:
            combined.trace = self._trace_with(self.offered)
            combined.error = self._output_error(combined.trace, edits=[])
        except Exception:
            combined.error = math.inf
        if combined.error > self._tolerance:
            self.tried.append("All the fixes together: they do not combine, so make one at a time.")
            return None
        combined.comparison = self._compare_with_unedited(combined.trace)
        self._timer.run([combined.comparison], deadline)
        return self._advice(combined, what="Make all of them.", locations=[])

    def retime(self, alone: Sequence[AdviceId], combined: Sequence[AdviceId], seconds: float) -> dict[AdviceId, float]:
        """Time fixes that another process has checked: those in `alone` one by one, and those in `combined` at once."""
        traces = {advice_id: self._trace_with([advice_id]) for advice_id in alone}
        if combined:
            traces[TOGETHER] = self._trace_with(combined)
        comparisons = {advice_id: self._compare_with_unedited(trace) for advice_id, trace in traces.items()}
        self._timer.run([self.model_vs_trace, *comparisons.values()], time.monotonic() + seconds)
        ratios = {}
        for advice_id, comparison in comparisons.items():
            trace_ratio, _ = comparison.ratio()
            ratios[advice_id] = self._whole_call_ratio(trace_ratio, traces[advice_id])
        return ratios
