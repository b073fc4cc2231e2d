"""What a probe concludes, on clips long enough to prove it. Also `framecost.probe`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from framecost.axes import MOST_FRAMES
from framecost.bench.host.user_code import blaming
from framecost.bench.probing.dependence import Dependence
from framecost.bench.probing.float64 import InFloat64, rerandomised, widened
from framecost.bench.probing.prober import Prober, Tap
from framecost.bench.records.measurements import WHOLE_CLIP, Probed
from framecost.bench.workload.call import Call
from framecost.errors import InputError

_LONGER_CLIPS = (12, 20, 28, 40, 72, 128)
# About a twentieth of a second.
_LONGEST_CHEAP_CLIP, _CHEAP_EFFORT = 1024, 10e6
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
    """Make a prober for a clip long enough to show a dilated layer's far taps. Our models have none."""
    longest = max(128, 2 * found.frames, min(2 * max(mode.longest_reach, mode.longest_shift), MOST_FRAMES))
    lengths = [found.frames + 8] if mode.ours else sorted({longest, 128, 64, 32, 2 * found.frames}, reverse=True)
    prober = next(filter(None, (longer(frames) for frames in lengths if frames > found.frames)), None)
    # Python code can delay a frame by any number of steps, and no operator shows it.
    while prober and not mode.ours and prober.frames < _LONGEST_CHEAP_CLIP and prober.effort < _CHEAP_EFFORT:
        if not (doubled := longer(2 * prober.frames)):
            break
        prober = doubled
    return prober


def fitting(found: list[Dependence], longer: Longer, mode: InFloat64) -> tuple[list[Dependence], bool]:
    """Lengthen the clip until a longer one shows no wider field. Also says whether the field is proved."""
    shorter = None
    for frames in (*(length for length in _LONGER_CLIPS if length > found[-1].frames), None):
        field = found[-1].widest()
        is_settled = found[-1].clear_of_the_ends() or field == shorter
        if field < found[-1].frames and (is_settled or frames is None):
            longest = _confirming(found[-1], longer, mode)
            if longest is None or not longest.reaches_past(field, 1 if mode.ours else 2):
                # A model that takes no longer clip has no wider field, unless a layer was made for one.
                fits = mode.longest_reach < (longest or found[-1]).frames
                return found, fits and (longest is not None or is_settled or not mode.declined_a_clip)
        if prober := longer(frames) if frames else None:
            shorter, found = field, prober.dependence(every_frame=False)
        elif mode.ours:
            # Other people's models may take only some lengths, and ours take all or one.
            break
    return found, False


def _without_field(found: Probed, why: str) -> Probed:
    """Withhold the field. A look ahead that was seen stays proved, as does an output that sees the whole clip."""
    output = found.output_receptive_field if found.output_receptive_field == WHOLE_CLIP else None
    withheld = Probed(receptive_field=None, dependence=None, output_receptive_field=output, doubts={"field": why})
    return found.adding(withheld).but(causal=False if found.causal is False else None)


def behaviour_of(prober: Prober, longer: Longer, batch: int, *, beyond_whole_clip: bool = True) -> Probed:
    """Find the order, the causality and the field at the prober's tap, or else at the output."""
    own = prober.dependence(every_frame=True)
    lengthen = beyond_whole_clip or own[-1].field() != WHOLE_CLIP
    found, is_proved = fitting(own, longer, prober.mode) if lengthen else (own, True)
    axes = own[-1].time_axes(prober.tap.axes, batch, prober.time_axis)
    causal, field = own[-1].causal(axes, batch), found[-1].field()
    behaviour = order_of(prober).but(
        receptive_field=field,
        # A longer clip can show a look ahead that the short one hid.
        causal=causal and found[-1].causal(axes, batch) is not False,
        output_receptive_field=found[0].field(),
        probe_layer=prober.tap.name,
        probe_frames=found[-1].frames,
        dependence=None if prober.is_coarse[-1] else own[-1].by_step(axes, batch),
    )
    if prober.is_coarse[-1] and (causal or field != WHOLE_CLIP):
        why = "What was probed is thresholded or saturated, so its field is unknown. Probe the scores before that."
        return _without_field(behaviour, why)
    if prober.is_coarse[0] and behaviour.output_receptive_field != WHOLE_CLIP:
        behaviour = behaviour.but(output_receptive_field=None)
    if not (is_proved or prober.mode.ours or field == WHOLE_CLIP):
        why = f"Its field is unknown, as it may reach further than {found[-1].frames} frames show. Probe a longer clip."
        return _without_field(behaviour, why)
    return behaviour


def with_thresholds_open(find: Callable[[], Probed], mode: InFloat64) -> Probed:
    """Call `find`, and withhold any result that differs once the model's thresholds let every change through."""
    found = find()
    if not mode.thresholds.found or (found.order == "sensitive" and found.receptive_field is None):
        return found
    try:
        with mode.thresholds.opened():
            opened = find()
    except Exception:
        # The comparison only guards an assertion.
        return found
    why = "A threshold hides a branch from random clips, so its {} is unknown. Probe the model without that branch."
    if found.order not in (opened.order, "sensitive", None):
        found = found.adding(Probed(order=None, doubts={"order": why.format("sensitivity to order")}))
    is_wider = found.receptive_field not in (opened.receptive_field, WHOLE_CLIP, None)
    if is_wider or (found.causal and not opened.causal):
        return _without_field(found, why.format("field"))
    differing = (
        name for name in ("output_receptive_field", "dependence") if getattr(found, name) != getattr(opened, name)
    )
    return found.but(**{name: None for name in differing if getattr(found, name) != WHOLE_CLIP})


@contextmanager
def blaming_the_probe() -> Iterator[None]:
    """Report any error as a limit of the probe. The model must be known to run."""
    failure = "The probe needs the model in float64 with random weights, and it does not run so"
    with blaming(failure, "Probe the module as it is before it is quantised or optimised.", as_unsupported=True):
        yield


def is_one_clip(longer: Prober, own: Prober) -> bool:
    """Whether a model took the longer clip whole, and did not split it into clips of its own length."""
    return longer.is_finite() and longer.shapes[0][0][:1] in ((1,), (longer.frames,), own.shapes[0][0][:1])


@dataclass(frozen=True)
class Behaviour:
    """What a probe found. `receptive_field` and `causal` are the probed layer's, or the output's if none was named."""

    order: str | None
    receptive_field: int | str | None
    causal: bool | None
    output_receptive_field: int | str | None


def probe(module: nn.Module, clip: Tensor, time_axis: int = 2, at: str | None = None) -> Behaviour:
    """Order sensitivity, temporal receptive field and causality, for clips shaped like `clip`.

    `at` names a layer to probe instead of the output. A field that fills the clip reads "whole clip", and a narrower
    one is checked on longer clips. What could not be proved is None, and a warning says why.
    """
    if not isinstance(clip, Tensor) or not -clip.dim() <= time_axis < clip.dim():
        raise InputError(f"The clip must be a tensor that has the axis time_axis={time_axis}.")
    time_axis %= clip.dim()

    def run(clip: Tensor) -> object:
        return Call(module, (clip,), {})()

    def find() -> Probed:
        @cache
        def longer(frames: int) -> Prober | None:
            shape = (*clip.shape[:time_axis], frames, *clip.shape[time_axis + 1 :])
            with suppress(Exception):
                other = Prober(module, run, torch.empty(shape, device="meta"), time_axis, prober.tap, mode, prober)
                return other if is_one_clip(other, prober) else None
            return None

        prober = Prober(module, run, widened(clip), time_axis, Tap(at), mode)
        prober.calibrate()
        return behaviour_of(prober, longer, clip.shape[0] if time_axis else 1, beyond_whole_clip=False)

    mode = InFloat64()
    with blaming_the_probe(), rerandomised(module):
        found = with_thresholds_open(find, mode)
    for cause in found.doubts.values():
        warnings.warn(cause, stacklevel=2)
    return Behaviour(found.order, found.receptive_field, found.causal, found.output_receptive_field)
