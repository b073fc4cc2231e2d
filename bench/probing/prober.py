"""Run a module with random weights on variations of one random clip, and see what changes.

The prober watches one or two places: the module's output, and then any "tap", which is a place inside the module.
Wherever a method takes or returns a list by place, the output comes first, and the place being probed comes last.

`mode` is the dispatch mode that runs the module in float64. It also tracks the model's "thresholds": comparisons and
flat functions, which can hide a change in the clip. To "disturb" a frame is to replace it by large noise. An element's
"span" is the number of frames from the first that affects it to the last, and the widest span is the receptive "field".

A `Dependence` holds the `first` and the `last` frame that were seen to affect each element of a place. `differ` says
whether two vectors differ by more than a relative tolerance, which is ORDER_TOLERANCE unless another is given.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from framecost.bench.probing.dependence import Dependence
from framecost.bench.probing.float64 import InFloat64
from framecost.bench.probing.order import ORDER_TOLERANCE, differ, find_order
from framecost.bench.probing.taps import Tap, observe
from framecost.errors import InputError

# The clip is tried at these scales, since a model may expect pixels up to 255, or divide its input by that.
_SCALES = (1, 1 / 256, 256, 1 / 65536, 65536)
# Calibration chooses one of those scales. At any other, only a relative change of at least this size counts as an
# effect of order.
_CLEAR_DIFFERENCE = 1e-6
# Calibration nudges the clip, by adding noise of this relative size. A smooth output then changes by more than the
# tolerance below, and an output behind a threshold almost never does.
_NUDGE = 1e-7
_NUDGE_TOLERANCE = 1e-14
# A changed element is easily missed if a place has fewer elements than this, or if less than this share of them respond
# to the nudge. Each frame is then disturbed several times.
_FEW_ELEMENTS = 64
_FEW_RESPONDING = 0.25
# A disturbed frame is this many times larger than the others, so that it wins a max pool and survives many layers.
_DISTURBANCE = 100.0
# A change below this share of the largest value may be a rounding error.
_ROUNDING = 1e-11
# A frame's effect can fade with distance until float64 no longer shows it. To do so within fewer frames than this, it
# would have to shrink a hundredfold with each frame. So a narrower span is not suspected of having faded.
_FADING_FRAMES = 8
# No recurrent layer shrinks a gradient by this factor from one frame to the next. An attention mask that lets a tiny
# weight through does, and such a leak must not count as a dependence.
_STEEPEST_FADING = 1e-14


def _flattened(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().double() for tensor in tensors])


class Prober:
    """Probes one module on clips of one shape.

    `run` calls the module on a clip. Of `clip`, only the shape is used. If `calibrated_like` is given, this prober
    takes its scale of input from that prober, and need not be calibrated itself.
    """

    def __init__(
        self,
        module: nn.Module,
        run: Callable[[Tensor], Any],
        clip: Tensor,
        time_axis: int,
        tap: Tap,
        mode: InFloat64 | None = None,
        calibrated_like: "Prober | None" = None,
    ) -> None:
        self.module = module
        self.run = run
        self.time_axis = time_axis
        self.tap = tap
        self.frames = clip.shape[time_axis]
        self.mode = InFloat64() if mode is None else mode
        self.generator = torch.Generator().manual_seed(0)
        # A blank or still clip would make every model look invariant. So the clip is noise, and each frame has a
        # brightness of its own.
        self._unit_clip = torch.randn(clip.shape, dtype=torch.float64, generator=self.generator)
        for frame in self._unit_clip.unbind(time_axis):
            frame += torch.randn((), generator=self.generator)
        # Whether few elements respond to a small change in the clip.
        self.responds_weakly: bool = False if calibrated_like is None else calibrated_like.responds_weakly
        self._set_scale(1 if calibrated_like is None else calibrated_like.scale)
        # For each place, whether a threshold or a saturated function may hide a change there.
        self.may_hide_changes = [False] * len(self.undisturbed)
        # Whether some change was so small that it was taken for a rounding error.
        self._saw_faint_changes = False

    def _set_scale(self, scale: float) -> None:
        """Scale the clip, and note the shapes and the values that it gives at each place."""
        self.scale = scale
        self.clip = scale * self._unit_clip
        observed = self.observe(self.clip)
        for tensors in observed:
            if not any(tensor.is_floating_point() for tensor in tensors):
                raise InputError("Whole-number outputs hide small changes. Probe the scores that come before them.")
        self.shapes = [[tensor.shape for tensor in tensors] for tensors in observed]
        # For each place, all its values on the unchanged clip, as one vector.
        self.undisturbed = [_flattened(tensors) for tensors in observed]

    def observe(
        self, clip: Tensor, *, gradients: bool = False, seed: int = 0, tap: Tap | None = None
    ) -> list[list[Tensor]]:
        """Run the model on a clip, and return the tensors at each place. `tap` replaces the prober's own tap."""
        tap = self.tap if tap is None else tap
        # This tells the mode which tensor is the clip, so that it can follow the values that are computed from it.
        self.mode.thresholds.start(clip)
        work_before = self.mode.total_work
        with torch.set_grad_enabled(gradients):
            observed = observe(self.module, lambda: self.run(clip.clone()), tap, self.mode, seed)
        # The work of the latest call, in elements computed.
        self.work_per_call = self.mode.total_work - work_before
        return observed

    def _values(self, clip: Tensor, seed: int = 0) -> list[Tensor]:
        """Run the model on a clip, and return all the values at each place as one vector."""
        return [_flattened(tensors) for tensors in self.observe(clip, seed=seed)]

    def _changes_every_place(self, clip: Tensor) -> bool:
        """Whether this clip gives other values than the prober's own clip, at every place."""
        pairs = zip(self._values(clip), self.undisturbed, strict=True)
        return all(differ(values, undisturbed, ORDER_TOLERANCE) for values, undisturbed in pairs)

    def is_finite(self) -> bool:
        return all(values.isfinite().all() for values in self.undisturbed)

    def calibrate(self) -> None:
        """Find a scale of input at which the model responds to small changes.

        Only at such a scale is an unchanged element evidence that it does not depend on a frame. If there is no such
        scale, the best is taken, and `may_hide_changes` says which places cannot be trusted.
        """
        # This call both looks for thresholds and checks that the model repeats its result.
        with self.mode.thresholds.watched():
            repeated = self._values(self.clip)
        if self.is_finite() and not all(map(torch.equal, repeated, self.undisturbed)):
            raise InputError(
                "The model gives two results for one clip, so it cannot be probed. "
                "Remove the state or randomness that it keeps in eval mode."
            )
        noise = torch.randn(self.clip.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
        # A scale is usable if a wholly different clip changes every place, even though the nudge does not. This maps
        # each usable scale to a list that says which places do respond to the nudge.
        usable_scales: dict[float, list[bool]] = {}
        any_finite = False
        for scale in _SCALES:
            if scale != self.scale:
                self._set_scale(scale)
            if not self.is_finite():
                continue
            any_finite = True
            # Our own models have no thresholds, so any scale with finite results will do.
            if self.mode.is_our_model:
                return
            pairs = list(zip(self._values(self.clip + _NUDGE * scale * noise), self.undisturbed, strict=True))
            responds = [differ(nudged, undisturbed, _NUDGE_TOLERANCE) for nudged, undisturbed in pairs]
            self.responds_weakly = any(_few_respond(nudged, undisturbed) for nudged, undisturbed in pairs)
            if all(responds):
                return
            # The two wholly different clips are noise around a positive and around a negative mean.
            if any(self._changes_every_place(sign * scale * (1 + noise)) for sign in (1, -1)):
                usable_scales[scale] = responds
        if not any_finite:
            raise InputError("The model gives NaN or infinity with random weights, so it cannot be probed.")
        if not usable_scales:
            raise InputError(
                "With random weights, the output is the same for every clip, so a probe can prove nothing. "
                "Return the scores that come before any threshold, and keep no cache of them."
            )
        best_scale = max(usable_scales, key=lambda scale: sum(usable_scales[scale]))
        self._set_scale(best_scale)
        self.responds_weakly = True
        self.may_hide_changes = [not place_responds for place_responds in usable_scales[best_scale]]

    def is_random(self) -> bool:
        """Whether the output depends on random numbers. Their effect would pass for an effect of order."""
        return not self.mode.is_our_model and differ(self._values(self.clip, seed=1)[0], self.undisturbed[0])

    def order(self) -> str | None:
        """Say whether the output is "sensitive" to the frames' order, "reversal-blind" or "invariant".

        A reversal-blind output changes when the frames are shuffled, but not when they are reversed.
        """

        def output_of(clip: Tensor) -> Tensor:
            return self._values(clip)[0]

        order = find_order(output_of, self.clip, self.time_axis)
        if self.mode.is_our_model:
            return order
        # One branch of a model may be saturated at the scale that suits the others. So the other scales are tried too,
        # and the strongest dependence on order at any of them counts.
        for scale in _SCALES[1:]:
            if order == "sensitive":
                break
            order_at_scale = find_order(output_of, scale * self.clip, self.time_axis, _CLEAR_DIFFERENCE)
            if order_at_scale in ("sensitive", "reversal-blind"):
                order = order_at_scale
        return order

    def disturbed(self, frames: Iterable[int], sign: int = 1) -> Tensor:
        """Copy the clip, and replace these frames by large noise whose mean has this sign."""
        clip = self.clip.clone()
        size = self.scale * _DISTURBANCE
        for frame in frames:
            clip.select(self.time_axis, frame).normal_(sign * size, size, generator=self.generator)
        return clip

    def _disturbance_signs(self) -> tuple[int, ...]:
        """The sign of the noise's mean, for each disturbance to try on a frame. A sign of 0 gives noise around zero.

        There are more disturbances where a change is easily missed.
        """
        if self.responds_weakly:
            return (1, -1, 0, 0) * 2
        if min(map(len, self.undisturbed)) < _FEW_ELEMENTS:
            return (1, -1) * 2
        return (1,)

    def _affected_by(self, frames: Iterable[int]) -> Iterator[list[Tensor]]:
        """Disturb these frames one or more times. For each time, yield a mask of the changed elements at each place."""
        for sign in self._disturbance_signs():
            disturbed = self._values(self.disturbed(frames, sign))
            if [len(values) for values in disturbed] != [len(values) for values in self.undisturbed]:
                raise InputError("The output's shape depends on the clip. Probe a layer before that, with --at.")
            pairs = zip(disturbed, self.undisturbed, strict=True)
            yield [self._changed_elements(values, undisturbed) for values, undisturbed in pairs]

    def _changed_elements(self, values: Tensor, undisturbed: Tensor) -> Tensor:
        """Mark the elements that differ by more than a rounding error. An FFT or a running sum spreads such errors."""
        changed = values != undisturbed
        if self.mode.is_our_model:
            return changed
        largest_finite = torch.cat([values, undisturbed]).nan_to_num(0, 0, 0).abs().max()
        faint = changed & ((values - undisturbed).abs() < _ROUNDING * largest_finite)
        self._saw_faint_changes |= bool(faint.any())
        return changed & ~faint

    def dependence(self, *, every_frame: bool) -> list[Dependence]:
        """Find which frames affect which elements, at each place.

        Frames are disturbed from both ends of the clip inwards, and the search stops once the widest span is certain.
        That gives the receptive field. Causality needs `every_frame`, which tries them all.
        """
        dependences = [Dependence(self.frames, shapes) for shapes in self.shapes]
        # `depth` is the distance, in frames, from the nearer end of the clip.
        for depth in range((self.frames + 1) // 2):
            for frame in {depth, self.frames - 1 - depth}:
                for masks in self._affected_by([frame]):
                    for dependence, changed in zip(dependences, masks, strict=True):
                        dependence.note(frame, changed)
                        if every_frame:
                            # This mask collects the elements that any disturbance of the frame has changed.
                            dependence.changed_by[frame] = dependence.changed_by.get(frame, changed) | changed
            # A span that starts or ends at a frame that has not been tried can be no wider than this.
            widest_unseen = self.frames - depth - 1
            if not every_frame and all(dependence.widest_span() > widest_unseen for dependence in dependences):
                break
        for place, dependence in enumerate(dependences):
            self._extend_by_gradient(place, dependence)
        return dependences

    def reaches_past(self, field: int, offsets: int) -> bool:
        """Whether some probed element spans more than `field` frames. This takes far fewer calls than `dependence`.

        It disturbs all frames before a gap in the middle of the clip, and then all frames after it. The gap is so long
        that an element which changes both times spans more than `field`. The spans of a strided layer's elements start
        only at odd or only at even frames, so `offsets` says at how many neighbouring positions the gap is tried.
        """

        def changed_by(frames: range) -> Tensor:
            return torch.stack([masks[-1] for masks in self._affected_by(frames)]).any(0)

        for offset in range(offsets):
            gap_start = (self.frames - field + 1) // 2 - offset
            if gap_start <= 0:
                break
            by_earlier = changed_by(range(gap_start))
            by_later = changed_by(range(gap_start + field - 1, self.frames))
            if (by_earlier & by_later).any():
                return True
        return False

    def _extend_by_gradient(self, place: int, dependence: Dependence) -> None:
        """Add the dependence at one place that is too faint for a disturbance to show, as over a long recurrence.

        A gradient still shows it, since a gradient is not added to larger values that would round it away.
        """
        may_have_faded = dependence.widest_span() >= _FADING_FRAMES or self._saw_faint_changes
        if not may_have_faded or dependence.widest_span() == self.frames:
            return
        clip = self.clip.clone().requires_grad_()
        spans = dependence.spans()
        # Gradients are taken of two elements. One has the widest span among those that depend on the latest frame, and
        # the other among those that depend on the earliest.
        sees_latest = dependence.last == dependence.last.max()
        sees_earliest = dependence.first == dependence.first.min()
        # A model that cannot be differentiated raises RuntimeError, and then the disturbances alone have to do.
        with suppress(RuntimeError):
            values = _flattened(self.observe(clip, gradients=True)[place])
            for element in {int((spans * candidates).argmax()) for candidates in (sees_latest, sees_earliest)}:
                (gradient,) = torch.autograd.grad(values[element], clip, retain_graph=True)
                sizes = [float(frame.nan_to_num().abs().max()) for frame in gradient.unbind(self.time_axis)]
                # An FFT spreads its rounding errors over every frame's gradient, so a gradient must exceed those.
                steepest = _ROUNDING if self.mode.used_fft else _STEEPEST_FADING
                first = int(dependence.first[element])
                last = int(dependence.last[element])
                for frame in _fading_frames(sizes, first, last, steepest):
                    dependence.note(frame, element)


def _few_respond(nudged: Tensor, undisturbed: Tensor) -> bool:
    """Whether a nudge to the clip changed only a small share of these values, or changed how many there are."""
    return nudged.shape != undisturbed.shape or bool((nudged != undisturbed).double().mean() < _FEW_RESPONDING)


def _fading_frames(sizes: list[float], first: int, last: int, steepest: float) -> Iterator[int]:
    """Yield the frames before `first` and after `last` into which a gradient fades gradually.

    `sizes` holds the gradient's size at each frame, and `first` and `last` are the ends of the span that is known.
    Going outwards from each end, a frame counts if its size is more than `steepest` times that of the previous frame
    that counted. So `steepest` is a tiny ratio: the sharpest drop that is still taken for fading.
    """
    # An element that no frame affects has no span to extend.
    if first > last:
        return
    for edge, outwards in ((first, range(first - 1, -1, -1)), (last, range(last + 1, len(sizes)))):
        previous_size = sizes[edge]
        if previous_size == 0:
            continue
        for frame in outwards:
            if sizes[frame] > steepest * previous_size:
                previous_size = sizes[frame]
                yield frame
