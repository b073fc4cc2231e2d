"""Probe a case, lengthening the clip until the receptive field fits inside it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch

from framecost.bench.counting.cases import count_case
from framecost.bench.probing.dependence import Dependence
from framecost.bench.probing.observer import InFloat64, rerandomised
from framecost.bench.probing.probe import Prober
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Probed
from framecost.bench.workload.build import Workload, build, build_blank, build_shapes, is_all_ours
from framecost.errors import InputError, UnsupportedError
from framecost.models.layouts import FOLDED
from framecost.models.registry import lookup

# Time's structure does not depend on the frame's size, and float64 convolutions are slow.
_SMALL_SIZES = (16, 32, 64, 96)
_LONGER_CLIPS = (12, 20, 28, 40, 72, 128)


def probe_case(case: Case, *, shrink: bool = True) -> Case:
    """The case on the CPU, at the smallest size that it takes."""
    case = case.but(
        batch=1, device="cpu", dtype="float32", optimize="none", mode="inference", fps=None, video=None, flow=None
    )
    for size in _SMALL_SIZES if shrink else ():
        if size < case.size and _runs(case.but(size=size)):
            return case.but(size=size)
    return case


def _runs(case: Case) -> bool:
    # Every approach takes the smallest size, and asking would add a count to each probe.
    if is_all_ours(case) and not lookup(case.model).publication:
        return True
    try:
        count_case(case)
    except InputError:
        return False
    return True


def _parameter_shapes(workload: Workload) -> list[torch.Size]:
    return [parameter.shape for parameter in workload.module.parameters()]


class CaseProbe:
    """Keeps one re-randomised network for all the questions about a case."""

    def __init__(self, case: Case, layer: str | None, stack: ExitStack) -> None:
        self.case, self.stack, self.entry = case, stack, lookup(case.model)
        self.workload, self.mode = self._build(case), InFloat64()
        self.layer: str | None = layer
        self.axis: int | None = None
        if self.entry.time_layer and layer is None:
            self.layer, self.axis = self.entry.time_layer

    def _build(self, case: Case) -> Workload:
        workload = build_blank(case)
        self.stack.enter_context(rerandomised(workload.module, read_only=is_all_ours(case)))
        return workload

    def _prober(self, frames: int, layer: str | None, workload: Workload | None = None) -> Prober:
        fed = workload or self.workload
        if fed.own_inputs and not fed.own_inputs.clip_shape():
            raise UnsupportedError("The factory's inputs hold no clip. Use framecost.probe with their time axis.")
        clip = torch.empty(self.case.but(frames=frames).clip_shape())
        return Prober(fed.module, lambda clip: fed.feed(clip)(), clip, 2, layer, self.mode)

    def order(self) -> str | None:
        return self._prober(self.case.frames, None).order()

    def field_at(self, layer: str | None) -> int | str:
        """The receptive field at a layer, on the case's own clip."""
        return self._prober(self.case.frames, layer).dependence(every_frame=False)[-1].field()

    @cached_property
    def _on_own_clip(self) -> list[Dependence]:
        prober = self._prober(self.case.frames, self.layer)
        prober.require_repeatable()
        return prober.dependence(every_frame=True)

    def causal(self) -> bool | None:
        return self._on_own_clip[-1].causal(self.axis, batch=1)

    def _longer(self, frames: int, output_shape: torch.Size) -> Prober | None:
        """A prober for a longer clip, if the model takes it as one clip and with the very same parameters."""
        case, workload = self.case.but(frames=frames), self.workload
        told = "frames" in self.entry.parameters
        if not told and (workload.own_inputs or workload.layout == FOLDED):
            return None
        try:
            if told and _parameter_shapes(workload) != _parameter_shapes(build_shapes(case)):
                return None
            # Our networks read T from the clip; others may rely on what they were told.
            if told and self.entry.origin != "ours":
                workload = self._build(case)
            prober = self._prober(frames, self.layer, workload)
        except Exception:
            return None
        splits_the_clip = not told and prober.shapes[0][:1] not in ((1,), (frames,), output_shape[:1])
        return None if splits_the_clip else prober

    def _fitting(self, found: list[Dependence]) -> list[Dependence]:
        """The dependence on the shortest clip whose ends do not cut the field."""
        for frames in (length for length in _LONGER_CLIPS if length > self.case.frames):
            prober = None if found[-1].clear_of_the_ends() else self._longer(frames, found[0].shape)
            if prober is None:
                break
            shorter, found = found, prober.dependence(every_frame=False)
            if found[-1].widest() == shorter[-1].widest():
                break
        return found

    def field(self) -> int | str:
        return self._fitting(self._prober(self.case.frames, self.layer).dependence(every_frame=False))[-1].field()

    def behaviour(self) -> Probed:
        order = self.order()
        found = self._fitting(self._on_own_clip)
        # A longer clip can show a look ahead that the short one hid.
        causal = self.causal() and found[-1].causal(self.axis, batch=1)
        return Probed(
            order=order,
            receptive_field=found[-1].field(),
            causal=causal,
            output_receptive_field=found[0].field(),
            probe_layer=self.layer,
            probe_frames=found[-1].frames,
            probe_size=self.case.size,
        )


@contextmanager
def probing(case: Case, layer: str | None = None) -> Iterator[CaseProbe]:
    with ExitStack() as stack:
        yield CaseProbe(case, layer, stack)


def find_behaviour(case: Case, layer: str | None = None, shrink: bool = True) -> Probed:
    with probing(probe_case(case, shrink=shrink), layer) as probe:
        return probe.behaviour()


def probe_order(case: Case) -> Probed:
    """Find the order alone. A stream of the user's is probed through its steps, as it may have no whole-clip form."""
    if lookup(case.model).origin != "user" or case.mode != "stream":
        with probing(probe_case(case)) as probe:
            return Probed(order=probe.order())
    live = build(case.but(batch=1, device="cpu", dtype="float32")).module

    def replay(clip: torch.Tensor) -> Any:
        output = state = None
        for frame in clip.unbind(2):
            output, state = live(frame.contiguous(), state)
        return output

    with rerandomised(live):
        clip = torch.empty(case.but(batch=1).clip_shape())
        return Probed(order=Prober(live, replay, clip, 2, None).order())
