"""Follow the memory that a call allocates and frees, and say what its peak is made of."""

import weakref
from collections import Counter
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch

from framecost.bench.counting.formulas import bytes_written
from framecost.bench.workload.call import storages_in
from framecost.models.parts.mamba import SCRATCH_BYTES

# The copies of each trained parameter that an optimiser keeps.
_STATE_COPIES = {"sgd": 1, "adamw": 2}
# What an operator allocates and frees again before it returns, from its name, its arguments and its result.
Scratch = Callable[[str, dict[str, Any], Any], int]


class Use(NamedTuple):
    """What memory is for, and the layer that it belongs to."""

    kind: str
    layer: str = ""


def _in_blocks(tensor: torch.Tensor) -> int:
    """The size of oneDNN's copy of a tensor, whose channels fill whole vectors. A picture's few need no copy."""
    channels, lanes = tensor.shape[1], 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    return 0 if channels <= 3 else bytes_written(tensor) // channels * -(-channels // lanes) * lanes


def cpu_scratch(name: str, given: dict[str, Any], result: Any) -> int:
    """The scratch space of the CPU's convolutions. That of other operators is small."""
    if name not in ("aten::convolution", "aten::convolution_backward"):
        return 0
    clip, weight = given["input"], given["weight"]
    output = given.get("grad_output", result)
    settings = [given[key] for key in ("stride", "padding", "dilation", "transposed", "output_padding", "groups")]
    backend = torch._C._select_conv_backend(clip, weight, None, *settings, None)
    if "Slow" in backend.name:
        # It unfolds the input into a column for each position of the output.
        unfolds = prod(weight.shape[2:]) * prod(given["stride"]) > 1
        return int(output.numel() // output.shape[1] * prod(weight.shape[1:]) * clip.element_size()) if unfolds else 0
    # oneDNN works on copies in a layout of its own, unless the channels come last already.
    if clip.dim() > 3 and clip.shape[1] > 1 == clip.stride(1):
        return bytes_written(weight)
    copied = _in_blocks(clip) + bytes_written(weight)
    if name == "aten::convolution_backward":
        return copied + _in_blocks(output)
    # It frees the input's copy before it copies the output back.
    return _in_blocks(output) + max(0, copied - bytes_written(output))


class LiveMemory:
    """The tensors that are alive at once. The allocator rounds each up to a whole number of `block` bytes."""

    def __init__(self, scratch: Scratch = cpu_scratch, block: int = 1) -> None:
        self._scratch, self._block = scratch, block
        self._live: Counter[Use] = Counter()
        self._bytes = self._peak_bytes = 0
        self._at_peak: dict[Use, int] = {}
        # The layer and the size of each parameter that has got a gradient.
        self._gradients: dict[int, tuple[str, int]] = {}

    def _change(self, use: Use, size: int) -> None:
        self._live[use] += size
        self._bytes += size

    def note(self, name: str, given: dict[str, Any], result: Any, use: Use) -> None:
        """Take note of what an operator has allocated."""
        for storage in set(storages_in(result)) - set(storages_in(given)):
            size = -(-storage.nbytes() // self._block) * self._block
            self._change(use, size)
            weakref.finalize(storage, self._change, use, -size)
        scratch = SCRATCH_BYTES[name](given) if name in SCRATCH_BYTES else self._scratch(name, given, result)
        if self._bytes + scratch > self._peak_bytes:
            self._peak_bytes, self._at_peak = self._bytes + scratch, {**self._live, Use("scratch", use.layer): scratch}

    def keep_gradient(self, layer: str, parameter: torch.Tensor, gradients: Any) -> tuple[None]:
        """A hook that notes a parameter's gradient, and keeps it from the parameter, which may be the caller's."""
        if id(parameter) not in self._gradients and gradients[0] is not None:
            self._gradients[id(parameter)] = layer, bytes_written(parameter)
            self._change(Use("gradients", layer), bytes_written(parameter))
        return (None,)

    def forget_peak(self) -> None:
        self._peak_bytes = 0

    @property
    def trained_bytes(self) -> int:
        return sum(size for _, size in self._gradients.values())

    def peak(self, optimizer: str = "sgd", *, steps_together: bool = False) -> Counter[Use]:
        """The peak of a later call, in which the optimiser has its state. Weights and inputs are not in it.

        On CUDA an optimiser `steps_together` for all parameters, and on the CPU for one after another.
        """
        state, at_step = Counter[Use](), Counter[Use]()
        for layer, size in self._gradients.values():
            state[Use("optimiser", layer)] += _STATE_COPIES[optimizer] * size
            at_step[Use("gradients", layer)] += size
        if optimizer == "adamw" and self._gradients:
            # Its denominator is a tensor of its own.
            largest = max(size for _, size in self._gradients.values())
            at_step[Use("scratch")] = self.trained_bytes if steps_together else 2 * largest
        return state + max(Counter(self._at_peak), at_step, key=Counter.total)
