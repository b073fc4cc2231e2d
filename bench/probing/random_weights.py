"""Give a module random float64 weights for the length of a probe.

A model's own weights can hide what its structure allows. A layer that starts at zero, for example, passes nothing on.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from framecost.bench.host.user_code import CACHED_FUNCTION
from framecost.bench.probing.float64 import MASK_THRESHOLD
from framecost.bench.workload.holdings import restoring_state, tensors_of, uncompiled

# Drawing random numbers takes time. So if the model never writes to its weights, a weight whose number of elements is
# in this range is a slice of a cached pool of random numbers.
_POOLED_SIZES = range(10_000, 12_000_000)
# Weights of one size share a pool, and each starts at one of this many offsets in it, so that they differ.
_POOL_OFFSETS = 4096
# A tensor is taken as set by hand, and not learnt, if a sample of its first elements has few distinct values. These are
# the size of that sample, and the most values that count as few.
_SAMPLED_ELEMENTS = 4096
_MOST_HAND_SET_VALUES = 64


def to_float64(tensor: Tensor) -> Tensor:
    """Move a tensor to the CPU, and convert it to float64 if it holds floats.

    Unlike some GPUs, the CPU has float64, and repeats its results exactly.
    """
    tensor = tensor.detach().cpu()
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def _range_for(name: str, parameter: Tensor) -> tuple[float, float]:
    """Choose the range from which a parameter is drawn uniformly, so that a signal keeps its scale."""
    if parameter.dim() > 1 and parameter.numel():
        # A uniform range of ±bound has a variance of bound² / 3. So this bound gives a matrix or a convolution's weight
        # a variance of 1 / fan-in, where fan-in is the number of inputs to each output.
        bound = (3 * parameter.shape[0] / parameter.numel()) ** 0.5
        return -bound, bound
    if "bias" in name.rpartition(".")[2]:
        return -0.1, 0.1
    # Any other vector is taken for a scale, as a norm's weight is.
    return 0.5, 1.5


def _looks_hand_set(values: Tensor) -> bool:
    """Whether a tensor looks like a fixed kernel or an attention mask, and not like a learnt weight or plain zeros."""
    if not values.any():
        return False
    has_few_values = len(values.flatten()[:_SAMPLED_ELEMENTS].unique()) <= _MOST_HAND_SET_VALUES
    # An attention mask hides a score by adding a large negative number, which is MASK_THRESHOLD or lower.
    return has_few_values or bool(values.min() <= MASK_THRESHOLD)


def _parameters_to_draw(module: nn.Module) -> dict[int, str]:
    """Choose the parameters that get random values, and map the id of each to its name.

    A parameter is frozen if it requires no gradient. Such a parameter, like a mask or a fixed kernel, is part of the
    model's structure, and keeps its values.
    """
    floats = {name: weight for name, weight in module.named_parameters() if weight.is_floating_point()}
    if not any(weight.requires_grad for weight in floats.values()):
        # In a model that is frozen as a whole, only the values can tell structure from weights.
        return {id(weight): name for name, weight in floats.items() if not _looks_hand_set(weight.detach())}
    # A frozen normalisation layer is an exception, and gets random values too. It is frozen only to keep its trained
    # values, and before training its weight may be all zeros.
    norms = (layer for layer in module.modules() if "Norm" in type(layer).__name__)
    in_norms = {id(weight) for norm in norms for weight in norm.parameters(recurse=False)}
    return {id(weight): name for name, weight in floats.items() if weight.requires_grad or id(weight) in in_norms}


@lru_cache(maxsize=32)
def _pool(low: float, high: float, elements: int) -> Tensor:
    """Draw enough numbers in a range for a weight of this many elements, at any of the offsets."""
    return torch.from_numpy(np.random.default_rng(elements).uniform(low, high, elements + _POOL_OFFSETS))


def _clear_caches(module: nn.Module) -> None:
    """Empty each `lru_cache` in the model's own classes and files. One may hold a tensor of the wrong dtype."""
    for layer_type in set(map(type, module.modules())):
        if layer_type.__module__.startswith(("torch.", "framecost.")):
            continue
        members = list(vars(layer_type).values())
        file = sys.modules.get(layer_type.__module__)
        if file is not None:
            members += vars(file).values()
        for member in members:
            if isinstance(member, CACHED_FUNCTION):
                member.cache_clear()


@contextmanager
def with_random_weights(module: nn.Module, seed: int = 0, *, read_only: bool = False) -> Iterator[None]:
    """Give the module random float64 weights. Its own tensors are set aside untouched, and return on exit.

    Pass `read_only` if the model never writes to its weights. They may then share memory, which saves drawing them.
    """
    default_dtype = torch.get_default_dtype()
    # `restoring_state` puts the module's own tensors back on exit. Nothing writes to them meanwhile, so their values
    # need no restoring. `uncompiled` runs any compiled part eagerly.
    with restoring_state(module, restore_values=False), uncompiled():
        generator = np.random.default_rng(seed)
        names = _parameters_to_draw(module)
        for position, tensor in enumerate(tensors_of(module)):
            if id(tensor) not in names:
                tensor.data = to_float64(tensor).clone()
                continue
            low, high = _range_for(names[id(tensor)], tensor)
            if read_only and tensor.numel() in _POOLED_SIZES:
                pool = _pool(low, high, tensor.numel())
                tensor.data = pool.narrow(0, position % _POOL_OFFSETS, tensor.numel()).view(tensor.shape)
            else:
                # NumPy draws random numbers several times faster than torch.
                tensor.data = torch.from_numpy(generator.uniform(low, high, tuple(tensor.shape)))
        for layer in module.modules():
            # A norm's trained mean and variance do not fit the activations of random weights.
            if isinstance(layer, nn.modules.batchnorm._NormBase):
                layer.reset_running_stats()
        torch.set_default_dtype(torch.float64)
        _clear_caches(module)
        try:
            yield
        finally:
            _clear_caches(module)
            torch.set_default_dtype(default_dtype)
