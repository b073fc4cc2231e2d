"""Follow the memory that a call allocates and frees, and say what its peak is made of.

`bytes_written` gives a tensor's size: the number of its elements times the size of one.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from math import prod
from typing import Any, NamedTuple

import torch

from framecost.bench.counting.flex_attention import FLEX_ATTENTION, unfused_scratch
from framecost.bench.counting.formulas import bytes_written
from framecost.bench.counting.quantised import cpu_product_scratch
from framecost.bench.workload.call import storages_in
from framecost.models.parts.mamba import SCRATCH_BYTES

# An optimiser keeps this many tensors of each trained parameter's size: SGD its momentum, and AdamW two moments.
_STATE_COPIES = {"sgd": 1, "adamw": 2}
# Scratch space is memory that an operator allocates and frees again before it returns. A function of this type gives
# its bytes, from the operator's name, its arguments and its result.
Scratch = Callable[[str, dict[str, Any], Any], int]


class MemoryUse(NamedTuple):
    """What some memory is for, such as "activations" or "gradients", and the name of the layer that it belongs to.

    A replay may also note the `site` in the model's code that has allocated it.
    """

    kind: str
    layer: str = ""
    site: Hashable = None


def _rounded_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def _onednn_copy_bytes(tensor: torch.Tensor) -> int:
    """The size of the copy of a tensor that oneDNN, torch's library of CPU kernels, makes for a convolution.

    The copy's channels are padded to fill whole SIMD registers. A tensor with an image's few channels is not copied.
    """
    channels = tensor.shape[1]
    if channels <= 3:
        return 0
    floats_per_register = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    return bytes_written(tensor) // channels * _rounded_up(channels, floats_per_register)


def cpu_scratch(name: str, arguments: dict[str, Any], result: Any) -> int:
    """The scratch space of a convolution, a quantised product or flex_attention on the CPU. Any other has none."""
    if name == FLEX_ATTENTION:
        return unfused_scratch(arguments)
    if name not in ("aten::convolution", "aten::convolution_backward"):
        return cpu_product_scratch(name, arguments, result)
    features = arguments["input"]
    weight = arguments["weight"]
    # In the backward pass, the output's gradient has the output's shape.
    output = arguments.get("grad_output", result)
    settings = [arguments[key] for key in ("stride", "padding", "dilation", "transposed", "output_padding", "groups")]
    # The two None arguments are the bias and its sizes.
    backend = torch._C._select_conv_backend(features, weight, None, *settings, None)

    # The back ends with "Slow" in their names are torch's own kernels, as opposed to oneDNN's.
    if "Slow" in backend.name:
        # They unfold the input into a column for each position of the output (im2col). A pointwise convolution without
        # a stride can use the input as it is.
        if prod(weight.shape[2:]) * prod(arguments["stride"]) <= 1:
            return 0
        positions = output.numel() // output.shape[1]
        return int(positions * prod(weight.shape[1:]) * features.element_size())

    # oneDNN works on copies in a layout of its own. If the input is in channels-last order, it copies only the weight.
    is_channels_last = features.dim() > 3 and features.shape[1] > 1 and features.stride(1) == 1
    if is_channels_last:
        return bytes_written(weight)
    operand_copies = _onednn_copy_bytes(features) + bytes_written(weight)
    if name == "aten::convolution_backward":
        return operand_copies + _onednn_copy_bytes(output)
    # oneDNN frees the operands' copies before it allocates the output in torch's layout. That output is counted as a
    # live tensor, so only the amount by which the copies exceed it is added.
    return _onednn_copy_bytes(output) + max(0, operand_copies - bytes_written(output))


class LiveMemory:
    """Follows the tensors that are alive during a call, and remembers what they were for when their total peaked.

    The allocator is taken to round each tensor up to a multiple of `block_bytes`. `scratch` gives the bytes that an
    operator needs only while it runs.
    """

    def __init__(self, scratch: Scratch = cpu_scratch, block_bytes: int = 1) -> None:
        self._scratch = scratch
        self._block_bytes = block_bytes
        self._live_by_use: Counter[MemoryUse] = Counter()
        self._live_bytes = 0
        self._peak_by_use: dict[MemoryUse, int] = {}
        self._peak_bytes = 0
        # The most bytes that an operator has needed since a caller last set this to 0.
        self.recent_peak_bytes = 0
        # For each parameter that has got a gradient, by its id: the name of its layer, and its bytes.
        self._gradients: dict[int, tuple[str, int]] = {}

    def _change(self, use: MemoryUse, size: int) -> None:
        """Add `size` bytes to the live memory of this use. A negative size frees them."""
        self._live_by_use[use] += size
        self._live_bytes += size

    def rounded(self, size: int) -> int:
        """The bytes that the allocator gives a tensor of this size."""
        return _rounded_up(size, self._block_bytes)

    def hold(self, storages: Iterable[torch.UntypedStorage], use: MemoryUse) -> None:
        """Add storages to the live memory. Each is subtracted again when Python frees it."""
        for storage in storages:
            size = self.rounded(storage.nbytes())
            self._change(use, size)
            weakref.finalize(storage, self._change, use, -size)

    def note(self, name: str, arguments: dict[str, Any], result: Any, use: MemoryUse) -> None:
        """Add the storages that an operator has allocated, and note any new peak."""
        # A storage is new if the result has it and no argument does.
        self.hold(set(storages_in(result)) - set(storages_in(arguments)), use)
        # Our Mamba layers have custom operators. SCRATCH_BYTES maps the name of each to a formula for its scratch
        # space.
        scratch = SCRATCH_BYTES[name](arguments) if name in SCRATCH_BYTES else self._scratch(name, arguments, result)
        self.recent_peak_bytes = max(self.recent_peak_bytes, self._live_bytes + scratch)
        if self._live_bytes + scratch > self._peak_bytes:
            self._peak_bytes = self._live_bytes + scratch
            self._peak_by_use = {**self._live_by_use, MemoryUse("scratch", use.layer): scratch}

    def note_gradient(self, layer: str, parameter: torch.Tensor, gradients: Any) -> tuple[None]:
        """Add a parameter's gradient to the live memory, as a pre-hook of the autograd node that would store it.

        The model may be the user's own object, whose `.grad` must not change. So the hook passes on None instead.
        """
        if id(parameter) not in self._gradients and gradients[0] is not None:
            self._gradients[id(parameter)] = layer, bytes_written(parameter)
            self._change(MemoryUse("gradients", layer), bytes_written(parameter))
        return (None,)

    def forget_peak(self) -> None:
        """Let the next operator start a new peak. The tensors that are alive stay counted."""
        self._peak_bytes = 0

    @property
    def live_bytes(self) -> int:
        return self._live_bytes

    @property
    def peak_bytes(self) -> int:
        return self._peak_bytes

    @property
    def trained_bytes(self) -> int:
        """The size of the parameters that have got a gradient."""
        return sum(size for _, size in self._gradients.values())

    def peak(self, optimizer: str = "sgd", *, updates_all_at_once: bool = False) -> Counter[MemoryUse]:
        """Return the bytes of each use at the peak, without the weights and the inputs.

        In training, this is the peak of any step after the first, so it includes the optimiser's state. It may lie in
        the call or in the optimiser's update. On CUDA an optimiser `updates_all_at_once`, and on the CPU it updates
        one parameter after another.
        """
        optimiser_state: Counter[MemoryUse] = Counter()
        during_update: Counter[MemoryUse] = Counter()
        for layer, size in self._gradients.values():
            optimiser_state[MemoryUse("optimiser", layer)] += _STATE_COPIES[optimizer] * size
            during_update[MemoryUse("gradients", layer)] += size
        if optimizer == "adamw" and self._gradients:
            # AdamW computes the denominator of its update in temporary tensors of the parameters' size. It holds one
            # for every parameter if it updates them all at once, and otherwise two for the parameter that it is
            # updating.
            largest = max(size for _, size in self._gradients.values())
            during_update[MemoryUse("scratch")] = self.trained_bytes if updates_all_at_once else 2 * largest
        return optimiser_state + max(Counter(self._peak_by_use), during_update, key=Counter.total)
