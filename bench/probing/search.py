"""Probe a case, on small frames and on whatever longer clips its model takes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property
from typing import Any

import torch

from framecost.bench.counting.cases import Uncountable, count_case
from framecost.bench.probing.float64 import InFloat64, rerandomised
from framecost.bench.probing.probe import (
    Longer,
    behaviour_of,
    blaming_the_probe,
    fitting,
    is_one_clip,
    order_of,
    with_thresholds_open,
)
from framecost.bench.probing.prober import Prober, Tap
from framecost.bench.probing.time_layer import last_with_time
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Probed
from framecost.bench.workload.build import Workload, build, build_blank, build_shapes, is_all_ours
from framecost.errors import InputError, UnsupportedError
from framecost.models.layouts import FOLDED
from framecost.models.registry import lookup

# Time's structure does not depend on the frame's size, and float64 convolutions are slow.
_SMALL_SIZES = (16, 32, 64, 96)
_MOST_MACS_IN_A_PASS = 20e9


def _on_the_cpu(case: Case) -> Case:
    """The case as the probe runs it: one clip in plain torch, with random weights."""
    if lookup(case.model).is_graph:
        raise UnsupportedError(
            "The probe runs a network in torch, with other weights. Probe the module that was exported."
        )
    if lookup(case.model).is_video_language:
        raise UnsupportedError(
            "A video-language model's processor rounds the frames to bytes, which hides the changes that a probe "
            "looks for. Probe its vision encoder, from a factory."
        )
    case = case.but(batch=1, device="cpu", dtype="float32", runtime="torch", optimize="none", mode="inference")
    return case.but(fps=None, video=None, flow=None, weights=None)


def _macs_per_frame(case: Case) -> float:
    """Count the case, which raises if it does not run. The result is 0 if it runs but cannot be counted."""
    # Every approach takes the smallest size and is cheap there, and asking would add a count to each probe.
    if is_all_ours(case) and not lookup(case.model).publication:
        return 0
    with suppress(Uncountable):
        macs = count_case(case).macs
        return 0 if is_all_ours(case) else macs / case.frames
    return 0


def smallest_case(case: Case) -> tuple[Case, float]:
    """The case at the smallest size that its model takes. Also returns the macs that limit a longer clip."""
    for size in _SMALL_SIZES:
        if size < case.size:
            with suppress(InputError):
                return case.resized(size), _macs_per_frame(case.resized(size))
    return case, _macs_per_frame(case)


def _parameter_shapes(workload: Workload) -> list[torch.Size]:
    return [parameter.shape for parameter in workload.module.parameters()]


class CaseProbe:
    """Keeps one re-randomised network for all the questions about a case."""

    def __init__(self, case: Case, layer: str | None, stack: ExitStack, macs_per_frame: float) -> None:
        self.case, self.stack, self.entry, self.asked_layer = case, stack, lookup(case.model), layer
        self._macs_per_frame = macs_per_frame
        self.workload, self.mode = self._rerandomised(build_blank(case)), InFloat64(ours=is_all_ours(case))

    def _rerandomised(self, workload: Workload) -> Workload:
        self.stack.enter_context(rerandomised(workload.module, read_only=is_all_ours(self.case)))
        return workload

    def _prober(self, frames: int, tap: Tap, workload: Workload, like: Prober | None = None) -> Prober:
        if workload.own_inputs and not workload.own_inputs.clip_shape():
            raise UnsupportedError("The factory's inputs hold no clip. Use framecost.probe with their time axis.")
        clip = torch.empty(self.case.but(frames=frames).clip_shape(), device="meta")
        return Prober(workload.module, lambda clip: workload.feed(clip)(), clip, 2, tap, self.mode, like)

    def _own(self, tap: Tap) -> Prober:
        prober = self._prober(self.case.frames, tap, self.workload)
        prober.calibrate()
        return prober

    def _workload_for(self, frames: int, *, same_parameters: bool) -> Workload | None:
        case, workload = self.case.but(frames=frames), self.workload
        if "frames" not in self.entry.parameters:
            return None if workload.own_inputs or workload.layout == FOLDED else workload
        # Our networks read T from the clip; others may rely on what they were told.
        other = build_shapes(case) if self.entry.origin == "ours" else build(case)
        if same_parameters and _parameter_shapes(workload) != _parameter_shapes(other):
            return None
        return workload if self.entry.origin == "ours" else self._rerandomised(other)

    def _longer(self, own: Prober, frames: int, *, same_parameters: bool = True) -> Prober | None:
        """A prober for a longer clip, if the model takes it as one clip."""
        with suppress(Exception):
            if workload := self._workload_for(frames, same_parameters=same_parameters):
                prober = self._prober(frames, own.tap, workload, own)
                was_told = "frames" in self.entry.parameters and prober.is_finite()
                return prober if was_told or is_one_clip(prober, own) else None
        return None

    def _tap(self) -> Tap:
        if self.asked_layer is not None:
            return Tap(self.asked_layer)
        if self.entry.time_layer:
            return Tap(self.entry.time_layer[0], axes=self.entry.time_layer[1:])
        if self.entry.origin == "ours":
            return Tap()
        own = self._own(Tap())
        return last_with_time(own, self._longer(own, 2 * self.case.frames, same_parameters=False))

    def _probers(self, tap: Tap) -> tuple[Prober, Longer]:
        own = self._own(tap)

        @cache
        def longer(frames: int) -> Prober | None:
            is_affordable = frames * self._macs_per_frame <= _MOST_MACS_IN_A_PASS
            self.mode.declined_a_clip |= not is_affordable
            return self._longer(own, frames) if is_affordable else None

        return own, longer

    @cached_property
    def _at_time_layer(self) -> tuple[Prober, Longer]:
        return self._probers(self._tap())

    def order(self) -> Probed:
        return with_thresholds_open(lambda: order_of(self._own(Tap())), self.mode)

    def field_at(self, layer: str | None) -> int | str:
        """The receptive field at a layer, on the case's own clip."""
        return self._own(Tap(layer)).dependence(every_frame=False)[-1].field()

    def causal(self) -> bool | None:
        own = self._at_time_layer[0]
        found = own.dependence(every_frame=True)[-1]
        return found.causal(found.time_axes(own.tap.axes, 1, own.time_axis), batch=1)

    def field(self) -> int | str:
        own, longer = self._at_time_layer
        return fitting(own.dependence(every_frame=False), longer, self.mode)[0][-1].field()

    def behaviour(self) -> Probed:
        def find() -> Probed:
            is_open = self.mode.thresholds.open
            return behaviour_of(*self._probers(self._tap()) if is_open else self._at_time_layer, batch=1)

        return with_thresholds_open(find, self.mode).but(probe_size=self.case.size)


@contextmanager
def probing(case: Case, layer: str | None = None, *, shrink: bool = False) -> Iterator[CaseProbe]:
    """Probe a case that is known to run, so that any failure is the probe's. `shrink` allows smaller frames."""
    case = _on_the_cpu(case)
    with ExitStack() as stack, blaming_the_probe():
        case, macs_per_frame = smallest_case(case) if shrink else (case, _macs_per_frame(case))
        yield CaseProbe(case, layer, stack, macs_per_frame)


def find_behaviour(case: Case, layer: str | None = None, shrink: bool = True) -> Probed:
    with probing(case, layer, shrink=shrink) as probe:
        return probe.behaviour()


def probe_order(case: Case) -> Probed:
    """Find the order alone. A stream of the user's is probed through its steps, as it may have no whole-clip form."""
    if lookup(case.model).origin != "user" or case.mode != "stream":
        with probing(case, shrink=True) as probe:
            return probe.order()
    live = build(case.but(batch=1, device="cpu", dtype="float32", runtime="torch")).module

    def replay(clip: torch.Tensor) -> Any:
        output = state = None
        for frame in clip.unbind(2):
            output, state = live(frame.contiguous(), state)
        return output

    def find() -> Probed:
        prober = Prober(live, replay, torch.empty(case.but(batch=1).clip_shape()), 2, Tap(), mode)
        prober.calibrate()
        return order_of(prober)

    with rerandomised(live):
        return with_thresholds_open(find, mode := InFloat64())
