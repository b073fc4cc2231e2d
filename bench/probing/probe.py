"""Draw a probe's conclusions: order, causality and receptive field. The public `framecost.probe` is here too.

A `Prober` runs the model on clips of one length. It watches the model's output, and any "tap" inside the model. It
reports lists with an item for each of those places: `[0]` is the output, and `[-1]` is the place being probed, which is
the tap if there is one. A short clip can hide part of a receptive field, so a conclusion is checked on longer clips,
and is withheld if they cannot prove it.

"Field" means the receptive field, in frames. A `Dependence` holds the frames that affect each element at one place. An
element's "span" runs from the first such frame to the last, and the field is the widest span. A "step" is one position
along a time axis. A `Probed` holds the conclusions as a record's fields, and its `adding` merges in those of another.

`mode` is the dispatch mode that runs the model in float64, and not the case's axis of that name. It notes two
distances: `longest_reach` is from the first to the last position of a convolution's kernel, and `longest_shift` is how
far a padding, a roll or a slice has moved data.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from framecost.axes import MOST_FRAMES
from framecost.bench.host.user_code import as_input_error
from framecost.bench.probing.dependence import Dependence
from framecost.bench.probing.float64 import InFloat64
from framecost.bench.probing.prober import Prober
from framecost.bench.probing.random_weights import to_float64, with_random_weights
from framecost.bench.probing.taps import Tap
from framecost.bench.records.measurements import WHOLE_CLIP, Probed
from framecost.bench.workload.call import Call
from framecost.errors import InputError

# A field that the first clip does not settle is measured again on clips of these lengths.
_LONGER_CLIPS = (12, 20, 28, 40, 72, 128)
# The clip that confirms a field is doubled while it has fewer frames than the first of these limits, and while a call
# on it does less work than the second. Work is counted in elements computed, and this much takes about a twentieth of a
# second.
_LONGEST_CHEAP_CLIP = 1024
_CHEAP_CALL_WORK = 10e6
# Such a function makes a prober for a clip of so many frames, or returns None if that length cannot be probed.
ProberFactory = Callable[[int], Prober | None]


def order_of(prober: Prober) -> Probed:
    """Find whether the output depends on the order of the frames, or say why that cannot be proved."""
    if prober.is_random():
        why = "It draws random numbers in eval mode, which would pass for sensitivity to order. Switch them off."
        return Probed(order=None, doubts={"order": why})
    # This is "sensitive", "reversal-blind" (only other permutations matter), "invariant", or None for a single frame.
    order = prober.order()
    # `may_hide_changes` says, for each place, whether a threshold or a saturated function can hide a change there.
    if order not in ("sensitive", None) and prober.may_hide_changes[0]:
        why = "Its output is thresholded or saturated, so seeing no effect of order proves nothing. Return its scores."
        return Probed(order=None, doubts={"order": why})
    return Probed(order=order)


def _confirming_prober(frames: int, prober_for: ProberFactory, mode: InFloat64) -> Prober | None:
    """Make a prober for a clip much longer than `frames`, on which to confirm a field. Return None if there is none.

    The clip must be long enough to show the whole reach of a dilated convolution. Our own models have no such
    convolution, so a few more frames do for them.
    """
    if mode.is_our_model:
        return prober_for(frames + 8)
    furthest_reach = max(mode.longest_reach, mode.longest_shift)
    # The first choice is at least 128 frames, twice the present clip, and twice the furthest reach. If the model
    # refuses that length, shorter ones are tried.
    longest = max(128, 2 * frames, min(2 * furthest_reach, MOST_FRAMES))
    prober = None
    for length in sorted({longest, 128, 64, 32, 2 * frames}, reverse=True):
        if prober is None and length > frames:
            prober = prober_for(length)
    if prober is None:
        return None
    # Python code can delay a frame by any number of steps, which no operator shows. So a cheap model gets more frames.
    while prober.frames < _LONGEST_CHEAP_CLIP and prober.work_per_call < _CHEAP_CALL_WORK:
        doubled = prober_for(2 * prober.frames)
        if doubled is None:
            break
        prober = doubled
    return prober


def settle_field(
    dependences: list[Dependence], prober_for: ProberFactory, mode: InFloat64
) -> tuple[list[Dependence], bool]:
    """Lengthen the clip until a longer one shows no wider field.

    Return the dependences on the last clip that was measured, and whether the field that they show is proved.
    """
    previous_field = None
    longer_clips = [length for length in _LONGER_CLIPS if length > dependences[-1].frames]
    # The final None stands for the iteration in which no longer clip is left to measure.
    for next_length in (*longer_clips, None):
        probed = dependences[-1]
        field = probed.widest_span()
        # The field has settled if neither end of the clip cut it short, or if a longer clip did not widen it.
        is_settled = probed.is_clear_of_the_ends() or field == previous_field
        if field < probed.frames and (is_settled or next_length is None):
            confirming = _confirming_prober(probed.frames, prober_for, mode)
            if confirming is None:
                # No longer clip could be probed. If the model refuses longer clips, it has no wider field, unless one
                # of its convolutions reaches further than this clip. If a longer clip was only skipped for its cost,
                # the model might take it, so the field is proved only if it has also settled.
                is_proved = mode.longest_reach < probed.frames and (is_settled or not mode.skipped_costly_clip)
                return dependences, is_proved
            # This asks whether some element spans more than `field` frames of the longer clip. A strided layer's spans
            # start only at odd or only at even frames, so a foreign model is tested at two neighbouring `offsets`.
            if not confirming.reaches_past(field, offsets=1 if mode.is_our_model else 2):
                return dependences, mode.longest_reach < confirming.frames
        prober = None if next_length is None else prober_for(next_length)
        if prober is not None:
            previous_field = field
            # Changing only some of the frames is enough for the field. Only causality needs every frame.
            dependences = prober.dependence(every_frame=False)
        elif mode.is_our_model:
            # Our models take either every length or only one. Another model may refuse one length and take the next.
            break
    return dependences, False


def _without_field(probed: Probed, why: str) -> Probed:
    """Withhold the receptive field and causality, but keep what was seen to happen.

    A model that was seen to read a later frame is not causal, whatever else the probe could not prove. In the same
    way, an output that was seen to read the whole clip keeps that field.
    """
    output_field = WHOLE_CLIP if probed.output_receptive_field == WHOLE_CLIP else None
    withheld = Probed(receptive_field=None, dependence=None, output_receptive_field=output_field, doubts={"field": why})
    return probed.adding(withheld).but(causal=False if probed.causal is False else None)


def behaviour_of(prober: Prober, prober_for: ProberFactory, batch: int, *, beyond_whole_clip: bool = True) -> Probed:
    """Find the order, and the causality and the field at the prober's tap, or else at the output.

    `batch` is the number of clips in the input. A field that fills the prober's clip is followed onto longer clips only
    with `beyond_whole_clip`.
    """
    on_first_clip = prober.dependence(every_frame=True)
    if beyond_whole_clip or on_first_clip[-1].field() != WHOLE_CLIP:
        on_last_clip, is_proved = settle_field(on_first_clip, prober_for, prober.mode)
    else:
        on_last_clip = on_first_clip
        is_proved = True
    # This finds the time axis of each probed tensor. The tap may know some of them already.
    axes = on_first_clip[-1].time_axes(known=prober.tap.axes, batch=batch, input_axis=prober.time_axis)
    causal = on_first_clip[-1].causal(axes, batch)
    field = on_last_clip[-1].field()
    frames = on_last_clip[-1].frames
    # `but` copies the result with these fields set. `dependence` shows which frames change which steps.
    behaviour = order_of(prober).but(
        receptive_field=field,
        # A longer clip can show that a step reads a later frame, where the first clip was too short for that.
        causal=causal and on_last_clip[-1].causal(axes, batch) is not False,
        output_receptive_field=on_last_clip[0].field(),
        probe_layer=prober.tap.name,
        probe_frames=frames,
        dependence=None if prober.may_hide_changes[-1] else on_first_clip[-1].by_step(axes, batch),
    )
    # Where changes may be hidden, only a change that was seen is evidence. "Causal" and a narrow field both
    # rest on seeing no change.
    if prober.may_hide_changes[-1] and (causal or field != WHOLE_CLIP):
        why = "What was probed is thresholded or saturated, so its field is unknown. Probe the scores before that."
        return _without_field(behaviour, why)
    if prober.may_hide_changes[0] and behaviour.output_receptive_field != WHOLE_CLIP:
        behaviour = behaviour.but(output_receptive_field=None)
    if not (is_proved or prober.mode.is_our_model or field == WHOLE_CLIP):
        why = f"Its field is unknown, as it may reach further than {frames} frames show. Probe a longer clip."
        return _without_field(behaviour, why)
    return behaviour


def confirmed_with_thresholds_open(find: Callable[[], Probed], mode: InFloat64) -> Probed:
    """Probe a model through `find`, and withhold any result that one of the model's thresholds may have falsified.

    A comparison, or a function that is flat, can hide a branch from random clips. If the model has one, it is probed
    again with its thresholds "open", so that they pass every change on. Only results that stay the same are kept.
    """
    probed = find()
    # Nothing is left to confirm if the model has no threshold. The same holds if the field is withheld already and the
    # output was seen to depend on order, since a threshold can only hide a change.
    if not mode.thresholds.found or (probed.order == "sensitive" and probed.receptive_field is None):
        return probed
    try:
        with mode.thresholds.opened():
            opened = find()
    except Exception:
        # A model that fails when its comparisons change is taken to use them only for assertions.
        return probed

    why = "A threshold hides a branch from random clips, so its {} is unknown. Probe the model without that branch."
    if probed.order not in (opened.order, "sensitive", None):
        probed = probed.adding(Probed(order=None, doubts={"order": why.format("sensitivity to order")}))
    may_be_wider = probed.receptive_field not in (opened.receptive_field, WHOLE_CLIP, None)
    if may_be_wider or (probed.causal and not opened.causal):
        return _without_field(probed, why.format("field"))
    if probed.output_receptive_field not in (opened.output_receptive_field, WHOLE_CLIP):
        probed = probed.but(output_receptive_field=None)
    if probed.dependence != opened.dependence:
        probed = probed.but(dependence=None)
    return probed


@contextmanager
def reporting_probe_failures() -> Iterator[None]:
    """Report any error in the block as a limit of the probe. Use it only for a model that is known to run otherwise."""
    failure = "The probe needs the model in float64 with random weights, and it does not run so"
    with as_input_error(failure, "Probe the module as it is before it is quantised or optimised.", as_unsupported=True):
        yield


def takes_clip_whole(longer: Prober, original: Prober) -> bool:
    """Whether a model took the longer clip whole, and did not split it into a batch of clips of the original length."""
    # These are the lengths of the first axis of the output's first tensor. Splitting the clip would have multiplied
    # that length. It shows no split if it is 1, the number of frames, or the same as for the original clip.
    first_axis = longer.shapes[0][0][:1]
    original_first_axis = original.shapes[0][0][:1]
    has_finite_output = longer.is_finite()
    return has_finite_output and first_axis in ((1,), (longer.frames,), original_first_axis)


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
        return Call(module, args=(clip,), kwargs={})()

    def find() -> Probed:
        @cache
        def prober_for(frames: int) -> Prober | None:
            shape = (*clip.shape[:time_axis], frames, *clip.shape[time_axis + 1 :])
            with suppress(Exception):
                # A prober makes its own random clip, and reads only the shape of the one that it is given.
                shape_only = torch.empty(shape, device="meta")
                longer = Prober(module, run, shape_only, time_axis, prober.tap, mode, calibrated_like=prober)
                return longer if takes_clip_whole(longer, prober) else None
            return None

        prober = Prober(module, run, to_float64(clip), time_axis, Tap(layer=at), mode)
        # Calibrating finds a scale of input at which the model responds to small changes.
        prober.calibrate()
        # The first axis is the batch, unless it holds the frames.
        batch = 1 if time_axis == 0 else clip.shape[0]
        return behaviour_of(prober, prober_for, batch, beyond_whole_clip=False)

    mode = InFloat64()
    with reporting_probe_failures(), with_random_weights(module):
        probed = confirmed_with_thresholds_open(find, mode)
    for cause in probed.doubts.values():
        warnings.warn(cause, stacklevel=2)
    return Behaviour(probed.order, probed.receptive_field, probed.causal, probed.output_receptive_field)
