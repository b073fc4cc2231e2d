"""Run a re-randomised module on variations of one clip, and watch what changes in its output and at a tap."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from framecost.bench.probing.dependence import Dependence
from framecost.bench.probing.float64 import InFloat64
from framecost.bench.workload.call import full_layer_name, tensors_in
from framecost.errors import InputError


@dataclass(frozen=True)
class Operand:
    """A tensor that no layer need return: an argument of the call of `operator` that has `later_calls` after it."""

    operator: str
    later_calls: int
    position: int


@dataclass(frozen=True)
class Tap:
    """What to watch beside the output. `axes` are the time axes of the operands and then of the layer, where known."""

    layer: str | None = None
    operands: tuple[Operand, ...] = ()
    axes: tuple[int | None, ...] = ()

    @property
    def name(self) -> str | None:
        return "before pooling" if self.operands else self.layer


def observe(module: nn.Module, run: Callable[[], Any], tap: Tap, mode: InFloat64, seed: int = 0) -> list[list[Tensor]]:
    """Run the model. Returns the tensors of its output, and then those of the tap if there is one."""
    calls: list[list[Tensor]] = []
    kept: dict[Operand, deque[list[Tensor]]] = {each: deque(maxlen=each.later_calls + 1) for each in tap.operands}

    def note_layer(_: nn.Module, args: Any, result: Any) -> None:
        # Out of the mode's sight, or these copies would count among the model's operators.
        with _disable_current_modes():
            calls.append([tensor.clone() for tensor in tensors_in(result)])

    def note_operator(name: str, operands: list[Tensor], results: list[Tensor]) -> None:
        for each, latest in kept.items():
            if each.operator == name:
                latest.append(operands[each.position : each.position + 1])

    # A model that draws random numbers in eval mode gets the same ones each time.
    torch.default_generator.manual_seed(seed)
    with ExitStack() as hooks, mode, mode.thresholds.seeing_lists():
        if tap.layer is not None:
            layers = dict(module.named_modules())
            hooks.enter_context(layers[full_layer_name(tap.layer, layers)].register_forward_hook(note_layer))
        if kept:
            hooks.enter_context(mode.listening(note_operator))
        seen = [tensors_in(run())]
    if tap.layer is not None and not calls:
        raise InputError(f"The forward pass never calls {tap.layer!r}. Probe a layer that it calls.")
    if tap.name is not None:
        seen.append([*(tensor for latest in kept.values() for tensor in latest[0]), *_across_calls(calls)])
    if not all(seen):
        raise InputError("The probed output holds no tensor. Return tensors, or name a layer that does.")
    return [[torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors] for tensors in seen]


def _across_calls(calls: list[list[Tensor]]) -> list[Tensor]:
    """Join a layer's outputs. If it is called once for each frame, its calls become a first axis."""
    if len(calls) > 1 and len({tuple(t.shape for t in call) for call in calls}) == 1:
        return [torch.stack(tensors) for tensors in zip(*calls, strict=True)]
    return [tensor for call in calls for tensor in call]


def flattened(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().double() for tensor in tensors])


# Float64 rounding stays near 1e-15 of the output, and real effects of order lie above 1e-6.
ORDER_TOLERANCE, _CLEAR_DIFFERENCE = 1e-10, 1e-6
_RANDOM_PERMUTATIONS = 2
# Large, so that a changed frame wins a maximum and survives a deep network's attenuation.
_DISTURBANCE = 100.0
# A shorter span would have to lose a factor of 100 a frame to fade below float64's precision.
_FADING_FRAMES = 8
# No recurrence loses this much from one frame that it reads to the next. A soft mask does, and so does rounding.
_CLIFF, _ROUNDING = 1e-14, 1e-11
_FEW_OUTPUTS, _FEW_FOLLOW = 64, 0.25
# A model may expect bytes, or normalise what it takes for bytes.
_SCALES = (1, 1 / 256, 256, 1 / 65536, 65536)
# An output that follows its input shows this nudge, and one behind a threshold almost never does.
_NUDGE, _VISIBLE = 1e-7, 1e-14


def _differ(first: Tensor, second: Tensor, tolerance: float = ORDER_TOLERANCE) -> bool:
    return first.shape != second.shape or bool((first - second).abs().max() > tolerance * second.abs().max())


def find_order(
    output: Callable[[Tensor], Tensor], clip: Tensor, time_axis: int, tolerance: float = ORDER_TOLERANCE
) -> str | None:
    frames = clip.shape[time_axis]
    if frames < 2:
        return None

    def permuted(permutation: Tensor) -> Tensor:
        return output(clip.index_select(time_axis, permutation))

    steps = torch.arange(frames)
    plain = permuted(steps)
    if _differ(permuted(steps.flip(0)), plain, tolerance):
        return "sensitive"
    # A rotation and one swap generate every permutation.
    generator = torch.Generator().manual_seed(0)
    others = [steps.roll(1), torch.cat([steps[:2].flip(0), steps[2:]])]
    others += [torch.randperm(frames, generator=generator) for _ in range(_RANDOM_PERMUTATIONS)]
    results = [permuted(permutation) for permutation in others]
    if not any(_differ(result, plain, tolerance) for result in results):
        return "invariant"
    # A saturated output can survive one reversal by chance.
    reversals = (_differ(permuted(p.flip(0)), result, tolerance) for p, result in zip(others, results, strict=True))
    return "sensitive" if any(reversals) else "reversal-blind"


class Prober:
    """Watches the output and, if there is one, a tap. Results come as a list of those one or two."""

    def __init__(
        self,
        module: nn.Module,
        run: Callable[[Tensor], Any],
        clip: Tensor,
        time_axis: int,
        tap: Tap,
        mode: InFloat64 | None = None,
        like: "Prober | None" = None,
    ) -> None:
        self.module, self.run, self.time_axis, self.tap = module, run, time_axis, tap
        self.frames, self.mode = clip.shape[time_axis], mode or InFloat64()
        self.generator = torch.Generator().manual_seed(0)
        # Only the clip's shape is used: a blank or still clip would make every model look invariant.
        self._unit_clip = torch.randn(clip.shape, dtype=torch.float64, generator=self.generator)
        for frame in self._unit_clip.unbind(time_axis):
            frame += torch.randn((), generator=self.generator)
        # It takes over the calibration of the prober that it is `like`.
        self.is_sluggish: bool = like.is_sluggish if like else False
        self._start_at(like.scale if like else 1)
        # Whether a change may have gone unseen, behind a threshold or in a saturated function.
        self.is_coarse = [False] * len(self.plain)
        self._saw_faint_changes = False

    def _start_at(self, scale: float) -> None:
        self.scale, self.clip = scale, scale * self._unit_clip
        seen = self.observe(self.clip)
        if not all(any(t.is_floating_point() for t in tensors) for tensors in seen):
            raise InputError("Whole-number outputs hide small changes. Probe the scores that come before them.")
        self.shapes = [[tensor.shape for tensor in tensors] for tensors in seen]
        self.plain = [flattened(tensors) for tensors in seen]

    def observe(
        self, clip: Tensor, *, gradients: bool = False, seed: int = 0, tap: Tap | None = None
    ) -> list[list[Tensor]]:
        """Run the model on a clip, and watch it at `tap`, which by default is the prober's own."""
        tap = self.tap if tap is None else tap
        self.mode.thresholds.start(clip)
        before = self.mode.effort
        with torch.set_grad_enabled(gradients):
            seen = observe(self.module, lambda: self.run(clip.clone()), tap, self.mode, seed)
        self.effort = self.mode.effort - before
        return seen

    def _values(self, clip: Tensor, seed: int = 0) -> list[Tensor]:
        return [flattened(tensors) for tensors in self.observe(clip, seed=seed)]

    def _shows(self, clip: Tensor, tolerance: float) -> list[bool]:
        return [_differ(*pair, tolerance) for pair in zip(self._values(clip), self.plain, strict=True)]

    def is_finite(self) -> bool:
        return all(values.isfinite().all() for values in self.plain)

    def calibrate(self) -> None:
        """Find a scale of input at which the model follows small changes, since only then is no change evidence."""
        with self.mode.thresholds.watched():
            repeated = self._values(self.clip)
        if self.is_finite() and not all(map(torch.equal, repeated, self.plain)):
            raise InputError(
                "The model gives two results for one clip, so it cannot be probed. "
                "Remove the state or randomness that it keeps in eval mode."
            )
        noise = torch.randn(self.clip.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
        responding, any_finite = {}, False
        for scale in _SCALES:
            if scale != self.scale:
                self._start_at(scale)
            if not self.is_finite():
                continue
            any_finite = True
            if self.mode.ours:
                return
            nudged = list(zip(self._values(self.clip + _NUDGE * scale * noise), self.plain, strict=True))
            follows = [_differ(*pair, _VISIBLE) for pair in nudged]
            self.is_sluggish = any(a.shape != b.shape or (a != b).double().mean() < _FEW_FOLLOW for a, b in nudged)
            if all(follows):
                return
            others = (self._shows(sign * scale * (1 + noise), ORDER_TOLERANCE) for sign in (1, -1))
            if any(map(all, others)):
                responding[scale] = follows
        if not any_finite:
            raise InputError("The model gives NaN or infinity with random weights, so it cannot be probed.")
        if not responding:
            raise InputError(
                "With random weights, the output is the same for every clip, so a probe can prove nothing. "
                "Return the scores that come before any threshold, and keep no cache of them."
            )
        best = max(responding, key=lambda scale: sum(responding[scale]))
        self._start_at(best)
        self.is_sluggish = True
        self.is_coarse = [not follows for follows in responding[best]]

    def is_random(self) -> bool:
        """Whether the output depends on random numbers, which would tie it to the frames' positions."""
        return not self.mode.ours and _differ(self._values(self.clip, seed=1)[0], self.plain[0])

    def order(self) -> str | None:
        def output(clip: Tensor) -> Tensor:
            return self._values(clip)[0]

        found = [find_order(output, self.clip, self.time_axis)]
        # One branch may be saturated at a scale that suits the others.
        for scale in () if self.mode.ours else _SCALES[1:]:
            if "sensitive" not in found:
                found.append(find_order(output, scale * self.clip, self.time_axis, _CLEAR_DIFFERENCE))
        return next((order for order in ("sensitive", "reversal-blind") if order in found), found[0])

    def disturbed(self, frames: Iterable[int], sign: int = 1) -> Tensor:
        clip, size = self.clip.clone(), self.scale * _DISTURBANCE
        for frame in frames:
            clip.select(self.time_axis, frame).normal_(sign * size, size, generator=self.generator)
        return clip

    def _affected(self, frames: Iterable[int]) -> Iterator[list[Tensor]]:
        """Yield the elements that change with these frames. Few or saturated outputs get more tries."""
        few = min(map(len, self.plain)) < _FEW_OUTPUTS
        for sign in (1, -1, 0, 0) * 2 if self.is_sluggish else (1, -1) * 2 if few else (1,):
            changed = self._values(self.disturbed(frames, sign))
            if [len(values) for values in changed] != [len(values) for values in self.plain]:
                raise InputError("The output's shape depends on the clip. Probe a layer before that, with --at.")
            yield [self._changes(values, plain) for values, plain in zip(changed, self.plain, strict=True)]

    def _changes(self, values: Tensor, plain: Tensor) -> Tensor:
        """The elements that differ by more than rounding, which an FFT or a running sum spreads over the whole clip."""
        changed = values != plain
        if self.mode.ours:
            return changed
        faint = changed & (
            (values - plain).abs() < _ROUNDING * torch.cat([values, plain]).nan_to_num(0, 0, 0).abs().max()
        )
        self._saw_faint_changes |= bool(faint.any())
        return changed & ~faint

    def dependence(self, *, every_frame: bool) -> list[Dependence]:
        """Find which frames affect which elements.

        Frames are tried from both ends inwards, which settles the widest span early. Causality needs `every_frame`.
        """
        found = [Dependence(self.frames, shapes) for shapes in self.shapes]
        for depth in range((self.frames + 1) // 2):
            for frame in {depth, self.frames - 1 - depth}:
                for affected in self._affected([frame]):
                    for each, elements in zip(found, affected, strict=True):
                        each.note(frame, elements)
                        if every_frame:
                            each.changed_by[frame] = each.changed_by.get(frame, elements) | elements
            widest_unseen = self.frames - depth - 1
            if not every_frame and all(each.widest() > widest_unseen for each in found):
                break
        self._extend_by_gradient(found)
        return found

    def reaches_past(self, field: int, offsets: int) -> bool:
        """Whether a probed element depends on frames further apart than `field`, at a few places in the clip."""

        def affected(frames: range) -> Tensor:
            return torch.stack([each[-1] for each in self._affected(frames)]).any(0)

        # Odd and even places, as the elements of a strided layer each start at one of the two.
        cuts = [cut for offset in range(offsets) if (cut := (self.frames - field + 1) // 2 - offset) > 0]
        return any((affected(range(cut)) & affected(range(cut + field - 1, self.frames))).any() for cut in cuts)

    def _extend_by_gradient(self, found: list[Dependence]) -> None:
        """Add dependence that fades below float64's precision, as over a long recurrence."""
        for index, each in enumerate(found):
            if (each.widest() < _FADING_FRAMES and not self._saw_faint_changes) or each.widest() == self.frames:
                continue
            clip, spans = self.clip.clone().requires_grad_(), each.spans()
            at_an_end = (each.last == each.last.max(), each.first == each.first.min())
            try:
                values = flattened(self.observe(clip, gradients=True)[index])
                for element in {int((spans * chosen).argmax()) for chosen in at_an_end}:
                    (gradient,) = torch.autograd.grad(values[element], clip, retain_graph=True)
                    sizes = [float(part.nan_to_num().abs().max()) for part in gradient.unbind(self.time_axis)]
                    cliff = _ROUNDING if self.mode.used_fft else _CLIFF
                    for frame in _fading_from(sizes, int(each.first[element]), int(each.last[element]), cliff):
                        each.note(frame, element)
            except RuntimeError:  # not differentiable: the perturbations stand alone
                continue


def _fading_from(sizes: list[float], first: int, last: int, cliff: float) -> Iterator[int]:
    """The frames beyond a span that its gradient reaches without falling off a cliff."""
    for edge, outwards in ((first, range(first - 1, -1, -1)), (last, range(last + 1, len(sizes)))):
        level = sizes[edge] if first <= last else 0
        for frame in outwards if level else ():
            if sizes[frame] > cliff * level:
                level = sizes[frame]
                yield frame
