"""What a probe concludes, on clips long enough to prove it. Also `framecost.probe`."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from framecost.bench.probing.dependence import Dependence
from framecost.bench.probing.observer import InFloat64, Tap, rerandomised, widened
from framecost.bench.probing.prober import Prober
from framecost.bench.records.measurements import WHOLE_CLIP, Probed
from framecost.bench.workload.call import Call
from framecost.errors import InputError
from framecost.limits import MOST_FRAMES

_LONGER_CLIPS = (12, 20, 28, 40, 72, 128)
# A prober for a clip of so many frames, or None if the model does not take that.
Longer = Callable[[int], Prober | None]


def order_of(prober: Prober) -> Probed:
    if prober.is_random():
        why = "It draws random numbers in eval mode, which would pass for sensitivity to order. Switch them off."
        return Probed(order=None, doubts={"order": why})
    order = prober.order()
    if order not in ("sensitive", None) and prober.is_coarse[0]:
        why = "Its output is thresholded or saturated, so seeing no effect of order proves nothing. Return its scores."
        return Probed(order=None, doubts={"order": why})
    return Probed(order=order)


def _confirming(found: Dependence, longer: Longer, mode: InFloat64) -> Prober | None:
    """The longest clip that the model takes, where a far tap of a dilated layer shows. Ours have none."""
    longest = max(128, 2 * found.frames, min(2 * mode.longest_reach, MOST_FRAMES))
    lengths = [found.frames + 8] if mode.ours else sorted({longest, 128, 64, 32, 2 * found.frames}, reverse=True)
    return next(filter(None, (longer(frames) for frames in lengths if frames > found.frames)), None)


def fitting(found: list[Dependence], longer: Longer, mode: InFloat64) -> tuple[list[Dependence], bool]:
    """Lengthen the clip until a longer one shows no wider field. Also says whether one did agree."""
    shorter = None
    for frames in (*(length for length in _LONGER_CLIPS if length > found[-1].frames), None):
        field = found[-1].widest()
        if field < found[-1].frames and (found[-1].clear_of_the_ends() or field == shorter or frames is None):
            longest = _confirming(found[-1], longer, mode)
            if longest is None or not longest.reaches_past(field, 1 if mode.ours else 2):
                return found, longest is not None
        if prober := longer(frames) if frames else None:
            shorter, found = field, prober.dependence(every_frame=False)
        elif mode.ours:
            # Other people's models may take only some lengths, and ours take all or one.
            break
    return found, False


def behaviour_of(prober: Prober, longer: Longer, batch: int, *, beyond_whole_clip: bool = True) -> Probed:
    """Everything about the prober's tap, or else about the output."""
    own = prober.dependence(every_frame=True)
    lengthen = beyond_whole_clip or own[-1].field() != WHOLE_CLIP
    found, confirmed = fitting(own, longer, prober.mode) if lengthen else (own, True)
    axes = own[-1].time_axes(prober.tap.axes, batch, prober.time_axis)
    causal, field = own[-1].causal(axes, batch), found[-1].field()
    # A longer clip can show a look ahead that the short one hid.
    causal = causal and found[-1].causal(axes, batch) is not False
    doubt = None
    if any(prober.is_coarse) and (causal or field != WHOLE_CLIP):
        doubt = "What was probed is thresholded or saturated, so the field may be wider. Probe the scores before that."
        causal = None if causal and prober.is_coarse[-1] else causal
    elif not (confirmed or prober.mode.ours or field == WHOLE_CLIP):
        doubt = (
            f"The field and causality are those within {found[-1].frames} frames, and no longer clip confirmed them. "
            "A dilated layer may reach further. Probe a longer clip."
        )
    return order_of(prober).adding(
        Probed(
            receptive_field=field,
            causal=causal,
            output_receptive_field=found[0].field(),
            probe_layer=prober.tap.name,
            probe_frames=found[-1].frames,
            dependence=None if prober.is_coarse[-1] else own[-1].by_step(axes, batch),
            doubts={"field": doubt} if doubt else {},
        )
    )


def is_one_clip(longer: Prober, own: Prober) -> bool:
    """Whether a model took the longer clip whole, and did not split it into clips of its own length."""
    return longer.is_finite() and longer.shapes[0][0][:1] in ((1,), (longer.frames,), own.shapes[0][0][:1])


@dataclass(frozen=True)
class Behaviour:
    """What a probe found. `receptive_field` and `causal` are the probed layer's, or the output's if none was named."""

    order: str | None
    receptive_field: int | str
    causal: bool | None
    output_receptive_field: int | str


def probe(module: nn.Module, clip: Tensor, time_axis: int = 2, at: str | None = None) -> Behaviour:
    """Order sensitivity, temporal receptive field and causality, for clips shaped like `clip`.

    `at` names a layer to probe instead of the output. A field that fills the clip reads "whole clip", and a narrower
    one is checked on longer clips. What could not be proved gets a warning.
    """
    if not isinstance(clip, Tensor) or not -clip.dim() <= time_axis < clip.dim():
        raise InputError(f"The clip must be a tensor that has the axis time_axis={time_axis}.")
    time_axis %= clip.dim()

    def run(clip: Tensor) -> object:
        return Call(module, (clip,), {})()

    @cache
    def longer(frames: int) -> Prober | None:
        shape = (*clip.shape[:time_axis], frames, *clip.shape[time_axis + 1 :])
        with suppress(Exception):
            other = Prober(module, run, torch.empty(shape, device="meta"), time_axis, prober.tap, prober.mode, prober)
            return other if is_one_clip(other, prober) else None
        return None

    with rerandomised(module):
        prober = Prober(module, run, widened(clip), time_axis, Tap(at))
        prober.calibrate()
        found = behaviour_of(prober, longer, clip.shape[0] if time_axis else 1, beyond_whole_clip=False)
    for doubt in found.doubts.values():
        warnings.warn(doubt, stacklevel=2)
    return Behaviour(found.order, found.receptive_field or 0, found.causal, found.output_receptive_field or 0)
