"""Weights as they are stored: the bytes and the number of parameters of quantised ones, and casts that spare them.

A quantised weight's shape and dtype may both mislead. bitsandbytes packs two 4-bit values into each element, and keeps
the scales in an attribute of the tensor. torchao shows a floating-point "wrapper" tensor, which has no values of its
own and holds the packed values and the scales. Neither library is imported here, so neither is needed.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

# Quantised layers keep their packed values under one of these names. The quantisation methods AWQ and GPTQ
# use the second.
_WEIGHT_NAMES = ("weight", "qweight", "weight_packed")
# A quantised layer's scales and zero points have one of these words in their names.
_SCALE_WORDS = ("scale", "zero")


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor stands for a dense one, and keeps its values in other tensors, as those of torchao do."""
    # torch's test is also true of some nested tensors, which are batches of unequal lengths and not packed weights.
    return is_traceable_wrapper_subclass(tensor) and not tensor.is_nested


def _bitsandbytes_scales(owner: object) -> list[Tensor]:
    """List the scales and tables that bitsandbytes keeps on a weight, or in the `state` of an 8-bit layer."""
    # `SCB` holds an 8-bit weight's scales, and a `quant_state` those of a 4-bit one. The latter may be quantised in
    # turn, with their own scales in `state2`.
    attributes = getattr(owner, "__dict__", {})
    values = [attributes.get("SCB")]
    state = attributes.get("quant_state")
    while state is not None:
        values += vars(state).values()
        state = getattr(state, "state2", None)
    return [value for value in values if isinstance(value, Tensor)]


def stored_parts(tensors: Iterable[Tensor]) -> list[Tensor]:
    """List the plain tensors in which these tensors are stored, each once. An ordinary tensor is its own only part."""
    parts = []
    for tensor in tensors:
        if is_wrapper(tensor):
            # This names the attributes in which the wrapper keeps its inner tensors.
            names, _ = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
            parts += stored_parts(getattr(tensor, name) for name in names)
        else:
            parts += [tensor, *_bitsandbytes_scales(tensor)]
    return list({id(part): part for part in parts}.values())


def bitsandbytes_layers(module: nn.Module) -> list[nn.Module]:
    """List the module's layers whose weight is one of bitsandbytes' kinds of parameter."""

    def has_such_weight(layer: nn.Module) -> bool:
        weight_type = type(dict(layer._parameters.items()).get("weight"))
        return weight_type.__module__.startswith("bitsandbytes.")

    return list(filter(has_such_weight, module.modules()))


def scales_in_layers(module: nn.Module) -> list[Tensor]:
    """List the scales that bitsandbytes' 8-bit layers take off their weights in their first call."""
    states = (vars(layer).get("state") for layer in bitsandbytes_layers(module))
    return [scale for state in states for scale in _bitsandbytes_scales(state)]


def _is_quantised(tensor: Tensor) -> bool:
    """Whether a weight is stored in something other than an ordinary floating-point type."""
    # bitsandbytes can pack its 4-bit values into a tensor of any type, such as bfloat16.
    if is_wrapper(tensor) or getattr(tensor, "quant_state", None) is not None:
        return True
    # A lazy layer's weight has a type, but refuses `element_size` until the layer has been called.
    return tensor.dtype.itemsize == 1 or not (tensor.is_floating_point() or tensor.is_complex())


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor holds plain floating-point values, of two bytes or more."""
    return tensor.is_floating_point() and not _is_quantised(tensor)


def _own_tensors(layer: nn.Module) -> dict[str, Tensor]:
    """Map the names of a layer's own parameters and buffers to them."""
    named = (*layer._parameters.items(), *layer._buffers.items())
    return {name: tensor for name, tensor in named if tensor is not None}


def _quantised_weight(layer: nn.Module) -> Tensor | None:
    """Return the layer's own weight if that is quantised, whether it is a parameter or a buffer."""
    tensors = _own_tensors(layer)
    return next((tensors[name] for name in _WEIGHT_NAMES if name in tensors and _is_quantised(tensors[name])), None)


def _scales_of(layer: nn.Module) -> list[Tensor]:
    """List the parameters and buffers that hold the scales and zero points of the layer's quantised weight."""
    if _quantised_weight(layer) is None:
        return []
    return [tensor for name, tensor in _own_tensors(layer).items() if any(word in name for word in _SCALE_WORDS)]


def _unpacked_size(layer: nn.Module, weight: Tensor) -> int:
    """The number of values in a layer's quantised weight, of which each element may hold several."""
    if (state := getattr(weight, "quant_state", None)) is not None:
        # bitsandbytes keeps a 4-bit weight's unpacked shape here.
        return int(state.shape.numel())
    # Some of GPTQ's layers spell these two names without the underscore.
    inputs = getattr(layer, "in_features", getattr(layer, "infeatures", None))
    outputs = getattr(layer, "out_features", getattr(layer, "outfeatures", None))
    if isinstance(inputs, int) and isinstance(outputs, int) and not weight.is_floating_point():
        return inputs * outputs
    return weight.numel()


def parameter_count(module: nn.Module) -> int:
    """Count the parameters that the module would have unquantised. Scales are left out, and shared ones count once."""
    sizes = {id(parameter): parameter.numel() for parameter in module.parameters()}
    for layer in module.modules():
        if (weight := _quantised_weight(layer)) is not None:
            sizes[id(weight)] = _unpacked_size(layer, weight)
            sizes |= {id(scale): 0 for scale in _scales_of(layer)}
    return sum(sizes.values())


def cast_unquantised(module: nn.Module, dtype: torch.dtype) -> None:
    """Convert the module's floating-point tensors to `dtype`, except for quantised weights, float8 ones included.

    A weight's scales are converted only if they have the type of the model's ordinary parameters. Any other type was
    chosen for a kernel, as float32 is for products in float8.
    """
    scales = {id(scale): scale for layer in module.modules() for scale in _scales_of(layer)}
    ordinary_types = {weight.dtype for weight in filter(is_ordinary, module.parameters()) if id(weight) not in scales}

    def convert(tensor: Tensor) -> Tensor:
        is_kernels_scale = id(tensor) in scales and tensor.dtype not in ordinary_types
        return tensor.to(dtype) if is_ordinary(tensor) and not is_kernels_scale else tensor

    module._apply(convert)
