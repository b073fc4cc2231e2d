"""A module made ready for probing: float64, random weights, and a tap on one layer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framecost.bench.counting.dispatch import Mode
from framecost.bench.workload.call import full_layer_name, tensors_in
from framecost.bench.workload.restore import borrowed, tensors_of, uncompiled
from framecost.errors import InputError

_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class _StayInFloat64(Mode):
    """A cast inside the model would add rounding that passes for sensitivity to order."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs and kwargs.get("dtype") in _NARROW_FLOATS:
            kwargs = kwargs | {"dtype": torch.float64}
        if func is torch.ops.aten.convolution.default:
            args = _without_idle_taps(*args)
        return func(*args, **(kwargs or {}))


def _without_idle_taps(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    """Along an axis of length 1, all taps but the centre meet zeros. At small sizes that is most of the work."""
    bias, stride, padding, dilation, transposed, *others = rest
    padding = list(padding)
    if not transposed and len(padding) == x.dim() - 2 and set(dilation) == {1}:
        for axis, pad in enumerate(padding):
            if x.shape[axis + 2] == 1 and weight.shape[axis + 2] == 2 * pad + 1:
                weight, padding[axis] = weight.narrow(axis + 2, pad, 1), 0
    return (x, weight, bias, stride, padding, dilation, transposed, *others)


def widened(tensor: Tensor) -> Tensor:
    """On the CPU, which has float64 and repeats its results exactly."""
    tensor = tensor.detach().cpu()
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def _random_like(name: str, parameter: Tensor, generator: np.random.Generator) -> Tensor:
    """Values that hide nothing: no zeros, no accidental symmetry, and a signal that keeps its scale."""
    if parameter.dim() > 1 and parameter.numel():
        centre, spread = 0, (3 * parameter.shape[0] / parameter.numel()) ** 0.5
    else:
        centre, spread = (0, 0.1) if "bias" in name.rpartition(".")[2] else (1, 0.5)
    # NumPy draws several times faster than torch.
    return torch.from_numpy(generator.uniform(centre - spread, centre + spread, tuple(parameter.shape)))


@contextmanager
def rerandomised(module: nn.Module, seed: int = 0) -> Iterator[None]:
    """The module's own tensors are set aside untouched, and return on exit."""
    default_dtype = torch.get_default_dtype()
    with borrowed(module, restore_values=False), uncompiled():
        generator = np.random.default_rng(seed)
        names = {id(p): name for name, p in module.named_parameters() if p.is_floating_point()}
        for tensor in tensors_of(module):
            name = names.get(id(tensor))
            tensor.data = widened(tensor).clone() if name is None else _random_like(name, tensor, generator)
        for layer in module.modules():
            # Trained statistics do not fit random weights.
            if isinstance(layer, nn.modules.batchnorm._NormBase):
                layer.reset_running_stats()
        torch.set_default_dtype(torch.float64)
        try:
            yield
        finally:
            torch.set_default_dtype(default_dtype)


def observe(module: nn.Module, run: Callable[[], Any], layer: str | None) -> list[list[Tensor]]:
    """The tensors of the output and, if a layer is named, of that layer."""
    calls: list[list[Tensor]] = []

    def tap(_: nn.Module, args: Any, result: Any) -> None:
        calls.append([tensor.clone() for tensor in tensors_in(result)])

    # A model that draws random numbers in eval mode gets the same ones each time.
    torch.default_generator.manual_seed(0)
    with ExitStack() as hooks, _StayInFloat64():
        if layer is not None:
            layers = dict(module.named_modules())
            hooks.enter_context(layers[full_layer_name(layer, layers)].register_forward_hook(tap))
        seen = [tensors_in(run())]
    if layer is not None:
        if not calls:
            raise InputError(f"The forward pass never calls {layer!r}. Probe a layer that it calls.")
        seen.append(_across_calls(calls))
    if not all(seen):
        raise InputError("The probed output holds no tensor. Return tensors, or name a layer that does.")
    return seen


def _across_calls(calls: list[list[Tensor]]) -> list[Tensor]:
    """A layer called once for each frame gets its calls as a first axis."""
    if len(calls) > 1 and len({tuple(t.shape for t in call) for call in calls}) == 1:
        return [torch.stack(tensors) for tensors in zip(*calls, strict=True)]
    return [tensor for call in calls for tensor in call]


def flattened(tensors: list[Tensor]) -> Tensor:
    real = (torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors)
    return torch.cat([tensor.flatten().double() for tensor in real])
