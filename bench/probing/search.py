"""Probe a case, lengthening the clip until the receptive field fits inside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from framecost.bench.case import Case
from framecost.bench.probing.dependence import Dependence
from framecost.bench.probing.observer import rerandomised
from framecost.bench.probing.probe import Prober
from framecost.bench.subject import Subject, build_blank, build_shapes
from framecost.models.registry import lookup

# Time's structure does not depend on the frame's size, and float64 convolutions are slow.
PROBE_SIZE = 16
_LONGER_CLIPS = (12, 20, 28, 40, 72, 128)


def probe_case(case: Case) -> Case:
    return case.but(size=min(case.size, PROBE_SIZE), batch=1, device="cpu", dtype="float32")


class CaseProbe:
    """Keeps one re-randomised network for all the questions about a case."""

    def __init__(self, case: Case, subject: Subject, layer: str | None) -> None:
        self.case, self.subject = case, subject
        declared = lookup(case.model).time_layer
        self.layer: str | None = layer
        self.axis: int | None = None
        if declared and layer is None:
            self.layer, self.axis = declared

    def _prober(self, frames: int, layer: str | None) -> Prober:
        clip = torch.empty(self.case.but(frames=frames).clip_shape())
        return Prober(self.subject.module, lambda clip: self.subject.feed(clip)(), clip, 2, layer)

    def order(self) -> str | None:
        return self._prober(self.case.frames, None).order()

    def field_at(self, layer: str | None) -> int | str:
        """On the case's own clip."""
        return self._prober(self.case.frames, layer).dependence(every_frame=False)[-1].field()

    @cached_property
    def _on_own_clip(self) -> list[Dependence]:
        prober = self._prober(self.case.frames, self.layer)
        prober.require_repeatable()
        return prober.dependence(every_frame=True)

    def causal(self) -> bool | None:
        return self._on_own_clip[-1].causal(self.axis, batch=1)

    def _takes(self, frames: int) -> bool:
        """T is free if the model for a longer clip has the very same parameters."""
        longer = build_shapes(self.case.but(frames=frames)).module
        return [p.shape for p in longer.parameters()] == [p.shape for p in self.subject.module.parameters()]

    def _fitting(self, found: list[Dependence]) -> list[Dependence]:
        """The dependence on the shortest clip whose ends do not cut the field."""
        for frames in (length for length in _LONGER_CLIPS if length > self.case.frames):
            if found[-1].clear_of_the_ends() or not self._takes(frames):
                break
            shorter, found = found, self._prober(frames, self.layer).dependence(every_frame=False)
            if found[-1].widest() == shorter[-1].widest():
                break
        return found

    def field(self) -> int | str:
        return self._fitting(self._prober(self.case.frames, self.layer).dependence(every_frame=False))[-1].field()

    def fields(self) -> dict[str, Any]:
        found = self._fitting(self._on_own_clip)
        # A longer clip can show a look ahead that the short one hid.
        causal = self.causal() and found[-1].causal(self.axis, batch=1)
        return {
            "receptive_field": found[-1].field(),
            "causal": causal,
            "output_receptive_field": found[0].field(),
            "probe_layer": self.layer,
            "probe_frames": found[-1].frames,
            "probe_size": self.case.size,
        }


@contextmanager
def probing(case: Case, layer: str | None = None) -> Iterator[CaseProbe]:
    subject = build_blank(case)
    with rerandomised(subject.module):
        yield CaseProbe(case, subject, layer)


def find_behaviour(case: Case, layer: str | None = None) -> dict[str, Any]:
    with probing(case, layer) as probe:
        return {"order": probe.order(), **probe.fields()}
