"""From a case to the module and the inputs that get measured."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from framecost.bench.call import Call
from framecost.bench.case import Case
from framecost.bench.clips import drifting_texture
from framecost.models.parts.flow import TwoStream
from framecost.models.registry import lookup


@dataclass(frozen=True)
class Subject:
    module: nn.Module
    clip: Tensor

    def feed(self, clip: Tensor) -> Call:
        """The call on a (B, C, T, H, W) clip."""
        return Call(self.module, (clip,), {})

    def flow_call(self) -> Call | None:
        return Call(self.module.estimate_flow, (self.clip,), {}) if isinstance(self.module, TwoStream) else None

    def call(self) -> Call:
        """The networks alone: optical flow is estimated here, ahead of the call."""
        call, estimate = self.feed(self.clip), self.flow_call()
        return Call(call.module, call.args, {"flow": estimate()}) if estimate else call


def _create(case: Case) -> Any:
    shared = case.model_dump(include={"frames", "size", "classes", "backbone"})
    return lookup(case.model).build(**shared, **case.options)


def build(case: Case) -> Subject:
    torch.manual_seed(0)
    place: dict[str, Any] = {"device": case.device, "dtype": getattr(torch, case.dtype)}
    clip = drifting_texture(case.batch, case.frames, case.size)
    return Subject(_create(case).eval().to(**place), clip.to(**place))


def build_shapes(case: Case) -> Subject:
    """The same on the meta device: no weights and no pixels."""
    dtype = getattr(torch, case.dtype)
    with torch.device("meta"):
        return Subject(_create(case).eval().to(dtype), torch.empty(case.clip_shape(), dtype=dtype))


def build_blank(case: Case) -> Subject:
    """Skips initialisation, for a caller that overwrites every weight."""
    return Subject(build_shapes(case).module.to_empty(device="cpu"), torch.empty(case.clip_shape()))
