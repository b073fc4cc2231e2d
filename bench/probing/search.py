"""Probe a case, on small frames and on whatever longer clips its model takes.

A `Prober` runs the model on clips of one length. It watches the model's output, and any `Tap`, which is a place inside
the model. Its lists have an item for each of those places, so `[-1]` is the place being probed.

"Field" means the receptive field. `mode` is the dispatch mode that runs the model in float64, except in `case.mode`. A
model's "thresholds" are its comparisons and flat functions, which can hide a branch from random clips.
`confirmed_with_thresholds_open` probes such a model a second time, with its thresholds altered to pass every change on,
and keeps only the results that stay the same.

An entry's `origin` is "ours", "zoo" or "user", and its `parameters` are those of the function that builds it. A
workload's `own_inputs` are inputs that the user's factory returned with its module.

A prober's `dependence` says which frames affect which elements at each place. Without `every_frame`, it stops once the
widest span of frames is certain. A model's "order" is whether its output depends on the order of the frames. `Probed`
holds the findings for a record.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property
from typing import Any

import torch

from framecost.bench.counting.cases import Uncountable, count_case
from framecost.bench.probing.float64 import InFloat64
from framecost.bench.probing.probe import (
    ProberFactory,
    behaviour_of,
    confirmed_with_thresholds_open,
    order_of,
    reporting_probe_failures,
    settle_field,
    takes_clip_whole,
)
from framecost.bench.probing.prober import Prober
from framecost.bench.probing.random_weights import with_random_weights
from framecost.bench.probing.taps import Tap
from framecost.bench.probing.time_layer import tap_last_time_axis
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Probed
from framecost.bench.workload.build import (
    Workload,
    build,
    build_shapes,
    build_uninitialised,
    is_all_ours,
    require_reads_clips,
)
from framecost.errors import InputError, UnsupportedError
from framecost.models.layouts import FOLDED
from framecost.models.registry import lookup

# How a model mixes frames does not depend on their size, and float64 convolutions are slow. So a probe uses the first
# of these sizes that the model takes.
_SMALL_SIZES = (16, 32, 64, 96)
# A longer clip is not tried if one call on it would take more macs than this.
_MOST_MACS_IN_A_PASS = 20e9
# The axes of the probe's clips are the batch, channels, frames, height and width.
_TIME_AXIS = 2


def _on_the_cpu(case: Case) -> Case:
    """The case as the probe runs it: one clip in plain torch on the CPU, with no checkpoint."""
    # A "graph" is a model that was given as an ONNX file.
    if lookup(case.model).is_graph:
        raise UnsupportedError(
            "The probe runs a network in torch, with other weights. Probe the module that was exported."
        )
    if lookup(case.model).is_video_language:
        raise UnsupportedError(
            "A video-language model's processor rounds the frames to bytes, which hides the changes that a probe "
            "looks for. Probe its vision encoder, from a factory."
        )
    require_reads_clips(case)
    case = case.but(batch=1, device="cpu", dtype="float32", runtime="torch", optimize="none", mode="inference")
    return case.but(fps=None, video=None, flow=None, weights=None)


def _macs_per_frame(case: Case) -> float:
    """Return the macs of one frame, which limit the length of a probed clip.

    The result is 0, which sets no limit, for our own models and for a model that runs but cannot be counted. If the
    case does not run, this raises InputError. `smallest_case` relies on that to find a size that the model takes.
    """
    # Our own approaches all run at the smallest size, so counting them would only make each probe slower. An
    # architecture from a paper, whose entry has a `publication`, may refuse that size, and is counted to find out.
    if is_all_ours(case) and not lookup(case.model).publication:
        return 0
    with suppress(Uncountable):
        macs = count_case(case).macs
        return 0 if is_all_ours(case) else macs / case.frames
    return 0


def smallest_case(case: Case) -> tuple[Case, float]:
    """Return the case at the smallest size that its model takes, and its macs for one frame at that size."""
    for size in _SMALL_SIZES:
        if size < case.size:
            with suppress(InputError):
                return case.resized(size), _macs_per_frame(case.resized(size))
    return case, _macs_per_frame(case)


def _parameter_shapes(workload: Workload) -> list[torch.Size]:
    return [parameter.shape for parameter in workload.module.parameters()]


class CaseProbe:
    """Answers questions about one case, from one network with random float64 weights."""

    def __init__(self, case: Case, layer: str | None, stack: ExitStack, macs_per_frame: float) -> None:
        self.case = case
        self.entry = lookup(case.model)
        # The layer that the user asked to probe, if any.
        self.asked_layer = layer
        # Each network keeps its random weights until this stack is closed.
        self.stack = stack
        self._macs_per_frame = macs_per_frame
        self.workload = self._give_random_weights(build_uninitialised(case))
        self.mode = InFloat64(is_our_model=is_all_ours(case))

    def _give_random_weights(self, workload: Workload) -> Workload:
        # Our own models never write to their weights, so those are `read_only` and may share memory.
        self.stack.enter_context(with_random_weights(workload.module, read_only=is_all_ours(self.case)))
        return workload

    def _prober(self, frames: int, tap: Tap, workload: Workload, calibrated_like: Prober | None = None) -> Prober:
        """Make a prober for a clip of so many frames. With `calibrated_like`, it takes that prober's scale of input."""
        if workload.own_inputs and not workload.own_inputs.clip_shape():
            raise UnsupportedError("The factory's inputs hold no clip. Use framecost.probe with their time axis.")
        clip = torch.empty(self.case.but(frames=frames).clip_shape(), device="meta")

        def run(clip: torch.Tensor) -> Any:
            call_on_clip = workload.feed(clip)
            return call_on_clip()

        return Prober(workload.module, run, clip, _TIME_AXIS, tap, self.mode, calibrated_like)

    def _calibrated_prober(self, tap: Tap) -> Prober:
        """Make a prober for a clip of the case's length, at a scale of input to which the model responds."""
        prober = self._prober(self.case.frames, tap, self.workload)
        prober.calibrate()
        return prober

    def _workload_for(self, frames: int, *, same_parameters: bool) -> Workload | None:
        """Return a workload that can be fed a clip of another length, or None if there is none.

        With `same_parameters`, the result is also None if the shapes of the model's parameters depend on the length,
        because the longer clip would then probe a different model.
        """
        case = self.case.but(frames=frames)
        if "frames" not in self.entry.parameters:
            # The model's builder takes no length, so the existing network has to take the longer clip. It cannot if it
            # brings its own inputs. Nor can it if its frames are folded into the batch axis, where it would mistake
            # more frames for more clips.
            if self.workload.own_inputs or self.workload.layout == FOLDED:
                return None
            return self.workload
        # Our networks read the length from the clip, and are rebuilt only to compare their parameters' shapes.
        # Another network may rely on the length that its builder was given, so the rebuilt one is used.
        is_ours = self.entry.origin == "ours"
        rebuilt = build_shapes(case) if is_ours else build(case)
        if same_parameters and _parameter_shapes(self.workload) != _parameter_shapes(rebuilt):
            return None
        return self.workload if is_ours else self._give_random_weights(rebuilt)

    def _longer_prober(self, original: Prober, frames: int, *, same_parameters: bool = True) -> Prober | None:
        """Make a prober like `original` for a longer clip.

        Return None if the model refuses that clip, or splits it into a batch of shorter clips.
        """
        with suppress(Exception):
            workload = self._workload_for(frames, same_parameters=same_parameters)
            if workload is not None:
                longer = self._prober(frames, original.tap, workload, calibrated_like=original)
                # A model that was built for this length has no reason to split the clip into shorter ones.
                # `is_finite` checks that the model gives no NaN or infinity on that clip.
                is_built_for_length = "frames" in self.entry.parameters and longer.is_finite()
                return longer if is_built_for_length or takes_clip_whole(longer, original) else None
        return None

    def _choose_tap(self) -> Tap:
        """Choose where to probe: at the layer that the user or the entry names, or else the last with a time axis.

        An entry names that layer, and its time axis, in `time_layer`. One of our models that names no layer is probed
        at its output, which is what an empty `Tap()` means.
        """
        if self.asked_layer is not None:
            return Tap(self.asked_layer)
        if self.entry.time_layer:
            layer, time_axis = self.entry.time_layer
            return Tap(layer, axes=(time_axis,))
        if self.entry.origin == "ours":
            return Tap()
        prober = self._calibrated_prober(Tap())
        longer = self._longer_prober(prober, 2 * self.case.frames, same_parameters=False)
        return tap_last_time_axis(prober, longer)

    def _probers(self, tap: Tap) -> tuple[Prober, ProberFactory]:
        """Return a prober for the case's length, and a function that makes probers for longer clips."""
        prober = self._calibrated_prober(tap)

        @cache
        def prober_for(frames: int) -> Prober | None:
            is_affordable = frames * self._macs_per_frame <= _MOST_MACS_IN_A_PASS
            # `settle_field` reads this flag, since the model might have shown a wider field on the skipped clip.
            self.mode.skipped_costly_clip |= not is_affordable
            return self._longer_prober(prober, frames) if is_affordable else None

        return prober, prober_for

    @cached_property
    def _probers_at_time_layer(self) -> tuple[Prober, ProberFactory]:
        return self._probers(self._choose_tap())

    def order(self) -> Probed:
        return confirmed_with_thresholds_open(lambda: order_of(self._calibrated_prober(Tap())), self.mode)

    def field_at(self, layer: str | None) -> int | str:
        """The receptive field at a layer, or at the output for None, on a clip of the case's length."""
        return self._calibrated_prober(Tap(layer)).dependence(every_frame=False)[-1].field()

    def causal(self) -> bool | None:
        """Whether no position in time reads a later frame, on a clip of the case's length. None if none is found."""
        prober, _ = self._probers_at_time_layer
        dependence = prober.dependence(every_frame=True)[-1]
        axes = dependence.time_axes(prober.tap.axes, batch=1, input_axis=prober.time_axis)
        return dependence.causal(axes, batch=1)

    def field(self) -> int | str:
        """The receptive field, on a clip that is long enough to show it."""
        prober, prober_for = self._probers_at_time_layer
        # `settle_field` lengthens the clip until a longer one shows no wider field.
        dependences, _ = settle_field(prober.dependence(every_frame=False), prober_for, self.mode)
        return dependences[-1].field()

    def behaviour(self) -> Probed:
        """Find the order, the causality and the receptive field together."""

        def find() -> Probed:
            # The second probe runs with the model's thresholds altered. The model then gives other values, so the
            # cached probers cannot be used.
            if self.mode.thresholds.open:
                prober, prober_for = self._probers(self._choose_tap())
            else:
                prober, prober_for = self._probers_at_time_layer
            return behaviour_of(prober, prober_for, batch=1)

        return confirmed_with_thresholds_open(find, self.mode).but(probe_size=self.case.size)


@contextmanager
def probing(case: Case, layer: str | None = None, *, shrink: bool = False) -> Iterator[CaseProbe]:
    """Probe a case. `shrink` allows smaller frames.

    The case must be known to run, because any failure in the block is reported as a limit of the probe.
    """
    case = _on_the_cpu(case)
    with ExitStack() as stack, reporting_probe_failures():
        case, macs_per_frame = smallest_case(case) if shrink else (case, _macs_per_frame(case))
        yield CaseProbe(case, layer, stack, macs_per_frame)


def find_behaviour(case: Case, layer: str | None = None, shrink: bool = True) -> Probed:
    """Find a case's order, causality and receptive field, at `layer` if it is given. `shrink` allows smaller frames."""
    with probing(case, layer, shrink=shrink) as probe:
        return probe.behaviour()


def probe_order(case: Case) -> Probed:
    """Find the order alone. A user's streaming model is fed frame by frame, as it may not take a whole clip."""
    if lookup(case.model).origin != "user" or case.mode != "stream":
        with probing(case, shrink=True) as probe:
            return probe.order()
    stream = build(case.but(batch=1, device="cpu", dtype="float32", runtime="torch")).module

    def last_output(clip: torch.Tensor) -> Any:
        """Feed the clip to the stream frame by frame, and return its output after the last."""
        output = None
        state = None
        for frame in clip.unbind(_TIME_AXIS):
            output, state = stream(frame.contiguous(), state)
        return output

    def find() -> Probed:
        prober = Prober(stream, last_output, torch.empty(case.but(batch=1).clip_shape()), _TIME_AXIS, Tap(), mode)
        prober.calibrate()
        return order_of(prober)

    mode = InFloat64()
    with with_random_weights(stream):
        return confirmed_with_thresholds_open(find, mode)
