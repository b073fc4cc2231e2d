"""The dispatch mode under which a probe runs a model: every operator computes in float64, and is watched."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from framecost.axes import MOST_FRAMES
from framecost.bench.counting.dispatch import BaseDispatchMode
from framecost.bench.probing.convolutions import Convolutions
from framecost.bench.probing.thresholds import Thresholds
from framecost.bench.workload.call import map_tensors, tensors_in

# A listener is given each operator's name, its operands and its results.
Listener = Callable[[str, list[Tensor], list[Tensor]], None]

_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# Models mask attention by adding a number such as -100 to a score. This number or any lower is taken for a mask.
MASK_THRESHOLD = -50
# A large score would get through such a mask, and look like a dependence. So masks are given this value instead.
_FULLY_MASKED = -1e30
# These operators may add a mask to attention's scores.
_MAY_ADD_A_MASK = ("aten::add", "aten::add_", "aten::baddbmm", "aten::_scaled_dot_product_flash_attention_for_cpu")
# These operators can move frames along the time axis, by the amounts in their second argument.
_SHIFTS = ("aten::constant_pad_nd", "aten::replication_pad1d", "aten::replication_pad3d", "aten::roll")
# The overhead of one operator is taken to cost as much as computing this many elements.
_ELEMENTS_PER_OPERATOR = 10_000


def _with_full_masking(value: Any) -> Any:
    """If a value is a mask, with only zeros and one large negative number, make that number _FULLY_MASKED.

    Any other value is returned unchanged.
    """
    if type(value) not in (Tensor, nn.Parameter) or not value.is_floating_point() or not value.numel():
        return value
    least, most = value.aminmax()
    is_mask = most == 0 and _FULLY_MASKED < least <= MASK_THRESHOLD and ((value == 0) | (value == least)).all()
    return value.masked_fill(value != 0, _FULLY_MASKED) if is_mask else value


def _without_narrow_floats(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.dtype in _NARROW_FLOATS else tensor


class InFloat64(BaseDispatchMode):
    """Keeps a model in float64. A cast inside the model would add rounding errors that pass for sensitivity to order.

    `is_our_model` says that every layer of the model is framecost's own. Any other model gets more care: its attention
    masks let nothing through, its dropout drops nothing, and the mode notes how far its operators reach. The mode also
    notes the model's `thresholds`, which are comparisons and flat functions that can hide a change in the clip.
    """

    def __init__(self, *, is_our_model: bool = False) -> None:
        super().__init__()
        self.is_our_model = is_our_model
        self.thresholds = Thresholds()
        # Whether the model has run a Fourier transform, which spreads rounding errors over the whole clip.
        self.used_fft = False
        # The longest distance, along any axis, between the first and the last position of a convolution's kernel.
        self.longest_reach = 0
        # The longest distance, along any axis, by which a padding, a roll or a slice has moved data from the clip.
        self.longest_shift = 0
        # The mode does not use this flag. The probe sets it when it skips a longer clip that would take too many macs,
        # and reads it when it decides whether a receptive field is proved.
        self.skipped_costly_clip = False
        # The work of all calls so far, in elements computed. It stands for time, but is the same in every run.
        self.total_work = 0
        # This runs convolutions faster than torch's own float64 kernel does.
        self._convolve = Convolutions()
        self._listener: Listener | None = None

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Show every operator in this block to `listener`."""
        earlier = self._listener
        self._listener = listener
        try:
            yield
        finally:
            self._listener = earlier

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self.is_our_model or not hasattr(func, "_schema"):
            # `_run` recognises masks and dropout by the operator's name. An empty name switches that off.
            result = self._run(func, "", args, kwargs)
        else:
            name = func._schema.name
            self._note_reach(name, args)
            # A constant from NumPy or from a frozen TorchScript graph may still be in float32, and is converted here.
            # The first argument of an in-place operator or a view must stay the same tensor, so it is left alone.
            left_alone = 1 if func._schema.is_mutable or func.is_view else 0
            args = [*args[:left_alone], *map_tensors(_without_narrow_floats, list(args[left_alone:]))]
            # `thresholds` runs the operator through this function, and notes or alters it if it is a threshold.
            result = self.thresholds.run(name, args, lambda: self._run(func, name, args, kwargs))
            self.total_work += _ELEMENTS_PER_OPERATOR
            if not func.is_view:
                self.total_work += sum(map(Tensor.numel, tensors_in(result)))
        if self._listener is not None:
            self._listener(func.name(), tensors_in(args), tensors_in(result))
        return result

    def _note_reach(self, name: str, args: Sequence[Any]) -> None:
        """Note any sign that the model reaches further in time than a short clip can show."""
        self.used_fft |= name.startswith("aten::_fft")
        # A padding may grow with the clip, so shifts are noted in only one call, on the probe's first clip. That is the
        # call in which `thresholds.watching` is true. A shift counts only if its tensor was computed from the clip.
        if not (self.thresholds.watching and self.thresholds.is_from_clip(args[:1])):
            return
        if name in _SHIFTS:
            self.longest_shift = max(self.longest_shift, *map(abs, args[1]))
        elif name == "aten::slice" and len(args) > 2 and args[2] is not None:
            tensor, axis, start = args[:3]
            # A slice that starts beyond the end of its axis is meant for a longer clip. No clip is longer than
            # MOST_FRAMES.
            if tensor.shape[axis] < abs(start) < MOST_FRAMES:
                self.longest_shift = max(self.longest_shift, abs(start))

    def _run(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
        """Run one operator, with a float64 result, with masks that let nothing through, and with no dropout."""
        kwargs = {} if kwargs is None else dict(kwargs)
        if kwargs.get("dtype") in _NARROW_FLOATS:
            kwargs["dtype"] = torch.float64
        if func is torch.ops.aten.convolution.default:
            # The arguments are the input, the weight, the bias, the stride, the padding, the dilation, and so on.
            kernel_size = args[1].shape[2:]
            dilation = args[5]
            self.longest_reach = max(self.longest_reach, max(dilation) * (max(kernel_size) - 1))
            return self._convolve(*args)
        # Dropout draws its mask with this operator, from one probability. A mask of ones drops nothing.
        if name == "aten::bernoulli_" and not tensors_in(args[1:]):
            return args[0].fill_(1)
        if name in _MAY_ADD_A_MASK:
            # An in-place operator must write to its own first argument, and not to a changed copy.
            left_alone = 1 if name.endswith("_") else 0
            args = [*args[:left_alone], *map(_with_full_masking, args[left_alone:])]
            if "attn_mask" in kwargs:
                kwargs["attn_mask"] = _with_full_masking(kwargs["attn_mask"])
        elif name.startswith("aten::masked_fill") and args[0].is_floating_point() and args[2] <= MASK_THRESHOLD:
            tensor, mask, fill_value = args[:3]
            args = [tensor, mask, min(float(fill_value), _FULLY_MASKED)]
        return func(*args, **kwargs)
