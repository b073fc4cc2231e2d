"""Probe a module on one clip by changing or permuting frames, and watching what else changes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from framecost.bench.probing.dependence import Dependence
from framecost.bench.probing.observer import InFloat64, flattened, observe, rerandomised, widened
from framecost.errors import InputError

# Float64 rounding stays near 1e-15 of the output, and real effects of order lie above 1e-6.
ORDER_TOLERANCE = 1e-10
_RANDOM_PERMUTATIONS = 2


def find_order(output: Callable[[Tensor], Tensor], clip: Tensor, time_axis: int) -> str | None:
    frames = clip.shape[time_axis]
    if frames < 2:
        return None

    def permuted(permutation: Tensor) -> Tensor:
        return output(clip.index_select(time_axis, permutation))

    steps = torch.arange(frames)
    plain = permuted(steps)
    if _differ(permuted(steps.flip(0)), plain):
        return "sensitive"
    # A rotation and one swap generate every permutation.
    generator = torch.Generator().manual_seed(0)
    others = [steps.roll(1), torch.cat([steps[:2].flip(0), steps[2:]])]
    others += [torch.randperm(frames, generator=generator) for _ in range(_RANDOM_PERMUTATIONS)]
    results = [permuted(permutation) for permutation in others]
    if not any(_differ(result, plain) for result in results):
        return "invariant"
    # A saturated output can survive one reversal by chance.
    reversals = (_differ(permuted(p.flip(0)), result) for p, result in zip(others, results, strict=True))
    return "sensitive" if any(reversals) else "reversal-blind"


def _differ(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() > ORDER_TOLERANCE * second.abs().max())


# Large, so that a changed frame wins a maximum and survives a deep network's attenuation.
_DISTURBANCE = 100.0
# A shorter span would have to lose a factor of 100 a frame to fade below float64's precision.
_FADING_FRAMES = 8
_FEW_OUTPUTS = 64


@dataclass(frozen=True)
class Behaviour:
    """What a probe found. `receptive_field` and `causal` are the probed layer's, or the output's if none was named."""

    order: str | None
    receptive_field: int | str
    causal: bool | None
    output_receptive_field: int | str


class Prober:
    """Runs a re-randomised module on variations of one clip."""

    def __init__(
        self,
        module: nn.Module,
        run: Callable[[Tensor], Any],
        clip: Tensor,
        time_axis: int,
        layer: str | None,
        mode: InFloat64 | None = None,
    ) -> None:
        self.module, self.run, self.time_axis, self.layer = module, run, time_axis, layer
        self.frames, self.mode = clip.shape[time_axis], mode or InFloat64()
        self.generator = torch.Generator().manual_seed(0)
        # Only the clip's shape is used: a blank or still clip would make every model look invariant.
        self.clip = torch.randn(clip.shape, dtype=torch.float64, generator=self.generator)
        for frame in self.clip.unbind(time_axis):
            frame += torch.randn((), generator=self.generator)
        seen = self._observe(self.clip)
        if not all(any(t.is_floating_point() or t.is_complex() for t in tensors) for tensors in seen):
            raise InputError("Whole-number outputs hide small changes. Probe the scores that come before them.")
        self.shapes = [tensors[0].shape for tensors in seen]
        self.plain = [flattened(tensors) for tensors in seen]
        if not all(values.isfinite().all() for values in self.plain):
            raise InputError("The model gives NaN or infinity with random weights, so it cannot be probed.")

    def _observe(self, clip: Tensor, *, gradients: bool = False) -> list[list[Tensor]]:
        with torch.set_grad_enabled(gradients):
            return observe(self.module, lambda: self.run(clip.clone()), self.layer, self.mode)

    def require_repeatable(self) -> None:
        again = map(flattened, self._observe(self.clip))
        if not all(map(torch.equal, again, self.plain)):
            raise InputError(
                "The model gives two results for one clip, so it cannot be probed. "
                "Remove the state or randomness that it keeps in eval mode."
            )

    def order(self) -> str | None:
        return find_order(lambda clip: flattened(self._observe(clip)[0]), self.clip, self.time_axis)

    def dependence(self, *, every_frame: bool) -> list[Dependence]:
        """Find which frames affect which elements. For the output and then the layer. Frames are tried from both ends
        inwards, since that settles the widest span early; causality needs `every_frame`."""
        found = [Dependence(self.frames, len(v), s) for v, s in zip(self.plain, self.shapes, strict=True)]
        for depth in range((self.frames + 1) // 2):
            for frame in {depth, self.frames - 1 - depth}:
                for clip in self._disturbed(frame):
                    for each, plain, tensors in zip(found, self.plain, self._observe(clip), strict=True):
                        each.note(frame, flattened(tensors) != plain)
            widest_unseen = self.frames - depth - 1
            if not every_frame and all(each.widest() > widest_unseen for each in found):
                break
        self._extend_by_gradient(found)
        return found

    def _disturbed(self, frame: int) -> Iterator[Tensor]:
        """Clips with one frame changed. A model with few outputs gets more, as each may hide behind a maximum."""
        few = min(map(len, self.plain)) < _FEW_OUTPUTS
        for _ in range(2 if few else 1):
            clip = self.clip.clone()
            changed = clip.select(self.time_axis, frame).normal_(_DISTURBANCE, _DISTURBANCE, generator=self.generator)
            yield clip
            if few:
                changed.neg_()
                yield clip

    def _extend_by_gradient(self, found: list[Dependence]) -> None:
        """Add dependence that fades below float64's precision, as over a long recurrence."""
        for index, each in enumerate(found):
            if each.widest() < _FADING_FRAMES or each.widest() == self.frames:
                continue
            clip = self.clip.clone().requires_grad_()
            values = flattened(self._observe(clip, gradients=True)[index])
            spans = each.spans()
            at_an_end = (each.last == each.last.max(), each.first == each.first.min())
            for element in {int((spans * chosen).argmax()) for chosen in at_an_end}:
                try:
                    (gradient,) = torch.autograd.grad(values[element], clip, retain_graph=True)
                except RuntimeError:  # not differentiable: the perturbations stand alone
                    break
                for frame, part in enumerate(gradient.unbind(self.time_axis)):
                    if part.nan_to_num().any():
                        each.note(frame, element)


def probe(module: nn.Module, clip: Tensor, time_axis: int = 2, at: str | None = None) -> Behaviour:
    """Order sensitivity, temporal receptive field and causality, for clips shaped like `clip`.

    `at` names a layer to probe instead of the output. A field is only as wide as the clip allows.
    """
    if not isinstance(clip, Tensor) or not -clip.dim() <= time_axis < clip.dim():
        raise InputError(f"The clip must be a tensor that has the axis time_axis={time_axis}.")
    time_axis %= clip.dim()
    with rerandomised(module):
        prober = Prober(module, module, widened(clip), time_axis, at)
        prober.require_repeatable()
        found = prober.dependence(every_frame=True)
        causal = found[-1].causal(None, batch=clip.shape[0] if time_axis else 1, input_axis=time_axis)
        return Behaviour(prober.order(), found[-1].field(), causal, found[0].field())
