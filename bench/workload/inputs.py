"""A model's inputs: those that a factory brings along, and the layout that its first layer shows it expects."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from framecost.bench.workload.call import Call, Marks
from framecost.bench.workload.holdings import restoring_state, uncompiled
from framecost.errors import InputError
from framecost.models.layouts import FIVE_AXES, FOLDED, MOST_COLOURS, from_layout, to_layout


def unpack(name: str, built: Any) -> tuple[nn.Module, Call | None]:
    """The module that a factory returned, and its own call if it gave inputs."""
    module, *inputs = built if isinstance(built, tuple) and built else (built,)
    if not isinstance(module, nn.Module) or len(inputs) > 2 or (inputs[1:] and not isinstance(inputs[1], Mapping)):
        raise InputError(
            f"{name} returned {type(built).__name__}. Return a module, (module, args) or (module, args, kwargs)."
        )
    if not inputs:
        return module, None
    args, kwargs = inputs[0], dict(inputs[1]) if inputs[1:] else {}
    # A list or a dict is spread over the arguments if forward() has room, and is one argument otherwise.
    if isinstance(args, tuple) or (isinstance(args, list) and _takes(module, args, kwargs)):
        return module, Call(module, tuple(args), kwargs)
    if isinstance(args, Mapping) and not kwargs and _takes(module, (), args):
        return module, Call(module, (), dict(args))
    return module, Call(module, (args,), kwargs)


def _takes(module: nn.Module, args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def _first_view(tensor: Tensor) -> Tensor:
    """Take a video's first clip. Toolboxes give its clips an axis of their own, after the batch."""
    return tensor[:, 0] if tensor.dim() == 6 else tensor


@dataclass(frozen=True)
class OwnInputs:
    """Finds the clips among a call's inputs, so that they can be described and replaced."""

    call: Call
    layout: str | None
    frames: int
    channels: int = 3
    # Whether the factory was told `frames`, so that an axis of that length is time.
    told_frames: bool = False

    def _readings(self, tensor: Tensor) -> list[str]:
        """The layouts that a five-dimensional tensor may have, the likeliest first."""

        def fit(layout: str) -> tuple[bool, bool]:
            _, channels, frames, *_ = from_layout(tensor, layout, self.frames).shape
            return self.told_frames and frames == self.frames, channels == self.channels

        return sorted(FIVE_AXES, key=fit, reverse=True)

    def _layout_of(self, tensor: Tensor) -> str | None:
        if self.layout == FOLDED and tensor.dim() == 4 and len(tensor) % self.frames == 0:
            return FOLDED
        if tensor.dim() != 5:
            return None
        return self.layout if self.layout in FIVE_AXES else self._readings(tensor)[0]

    def _longest_clip(self) -> tuple[torch.Size, Tensor] | None:
        tensors = map(_first_view, self.call.tensors())
        clips = [(from_layout(t, layout, self.frames).shape, t) for t in tensors if (layout := self._layout_of(t))]
        return max(clips, key=lambda clip: clip[0][2], default=None)

    def clip_shape(self) -> torch.Size | None:
        """(B, C, T, H, W) of the longest clip, as of the fast pathway among several."""
        longest = self._longest_clip()
        return longest[0] if longest else None

    def read_as(self, layout: str) -> "OwnInputs":
        return replace(self, layout=layout)

    def guessed_layout(self) -> str | None:
        """The layout that is assumed, if the clip's shape allows another."""
        if self.layout or not (longest := self._longest_clip()):
            return None
        (_, channels, frames, *_), tensor = longest
        as_told = self.told_frames and frames == self.frames
        stem = next((layer for layer in self.call.module.modules() if isinstance(layer, nn.Conv3d)), None)
        # A first 3D convolution that would take the tensor as it is speaks for BCTHW.
        is_disputed = stem is not None and stem.in_channels == tensor.shape[1] != channels
        # Grey frames have one channel and flow has two, so up to three frames might be channels.
        if frames != channels and (as_told or (channels == 3 and frames > 3 and not is_disputed)):
            return None
        return self._readings(tensor)[0]

    def with_clip(self, clip: Tensor) -> Call:
        """The call with each of its clips replaced by evenly spaced frames of `clip`."""

        def swap(tensor: Tensor) -> Tensor:
            if tensor.dim() == 6:
                return torch.stack([swap(_first_view(tensor))] * tensor.shape[1], 1)
            layout = self._layout_of(tensor)
            if layout is None:
                return tensor.to(clip.device, clip.dtype if tensor.is_floating_point() else None)
            picked = clip
            for axis, length in enumerate(from_layout(tensor, layout, self.frames).shape):
                picked = picked.index_select(
                    axis, torch.arange(length, device=clip.device) * clip.shape[axis] // length
                )
            return to_layout(picked, layout).contiguous()

        return self.call.mapped(swap)

    def with_batch(self, batch: int) -> "OwnInputs":
        """Repeat or cut to `batch` every input whose first axis is the batch."""
        shape = self.clip_shape()
        if shape is None or shape[0] == batch:
            return self
        own = shape[0]

        def resize(tensor: Tensor) -> Tensor:
            rows = self.frames if self._layout_of(tensor) == FOLDED else 1
            if tensor.shape[:1] != (own * rows,):
                return tensor
            return tensor[torch.arange(batch * rows, device=tensor.device) % len(tensor)]

        return replace(self, call=self.call.mapped(resize))


# For each operator with weights: the positions of the two factors, and the axis of each that it sums over.
_FACTORS = {
    "aten::convolution": ((0, 1), (1, 1)),
    "aten::_convolution": ((0, 1), (1, 1)),
    "aten::mkldnn_rnn_layer": ((0, -1), (1, -1)),
    **dict.fromkeys(["aten::mm", "aten::bmm"], ((0, -1), (1, -2))),
    **dict.fromkeys(["aten::addmm", "aten::baddbmm"], ((1, -1), (2, -2))),
}
_VIEWS = ("aten::view", "aten::_unsafe_view")
_VISIBLE_CHANGE = 0.05
Feed = Callable[[Tensor], Call]


class _Reached(BaseException):
    """Ends the call, past any handler of the model's."""


class _FirstLayer(TorchDispatchMode):
    """Stops a call at the first layer that sums over `narrowest` or more of the clip's values. `fed` is what that
    layer gets, with the summed axis last. With `folding`, a view as a batch of pictures counts as a layer."""

    def __init__(self, call: Call, narrowest: int, *, folding: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fed: Tensor | None = None
        self._narrowest, self._folding = narrowest, folding
        # An exception that passes through TorchScript's interpreter can crash it.
        self._may_stop = not any(isinstance(layer, torch.jit.ScriptModule) for layer in call.module.modules())
        self._from_clip = Marks([tensor for tensor in call.tensors() if tensor.dim() >= 4])
        try:
            with restoring_state(call.module, restore_values=True), torch.no_grad(), uncompiled(), self:
                call()
        except (_Reached, RuntimeError):
            if self.fed is None:
                raise

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, name, is_from_clip = func(*args, **(kwargs or {})), func._schema.name, self._from_clip.on_any
        fed = [args[at].movedim(axis, -1) for at, axis in _FACTORS.get(name, ()) if is_from_clip(args[at])]
        if self._folding and name in _VIEWS and is_from_clip(args[0]) and (args[0].dim(), result.dim()) == (5, 4):
            fed = [result.movedim(1, -1)] if result.shape[1] <= MOST_COLOURS else []
        if self.fed is None and len(fed) == 1 and fed[0].shape[-1] >= self._narrowest:
            self.fed = fed[0] if self._may_stop else fed[0].clone()
            if self._may_stop:
                raise _Reached
        if is_from_clip((args, kwargs)):
            self._from_clip.add(result)
        return result


def _random_clip(shape: Sequence[int], like: Tensor) -> Tensor:
    """Make a random clip. Each picture has its own brightness, so that pictures still differ after pooling."""
    generator = torch.Generator().manual_seed(0)
    clip = torch.rand(shape, generator=generator) + torch.rand(*shape[:3], 1, 1, generator=generator)
    return (clip / 2 if like.is_floating_point() else 127 * clip).to(like.device, like.dtype)


def _joins_colours(feed: Feed, clip: Tensor, fed: Tensor, *, folding: bool = False) -> bool:
    """Whether the first layer reads the first and the last colour together, as it does if its frames are whole."""

    def places_that_show(colour: int) -> Tensor:
        # Moved and not changed, so that a normalisation over the whole clip stays as it was.
        moved = clip.clone()
        moved[:, colour] = clip[:, colour].roll((1, 1), (1, 2))
        other = _FirstLayer(feed(moved), 2, folding=folding).fed
        change = (other - fed).abs().amax(-1) if other is not None and other.shape == fed.shape else fed.new_zeros(())
        return change > _VISIBLE_CHANGE * change.max()

    first, last = places_that_show(0), places_that_show(-1)
    return bool(2 * (first & last).sum() > (first | last).sum())


def layout_for(module: nn.Module, shape: Sequence[int], like: Tensor) -> str:
    """The layout for a (B, C, T, H, W) clip of `like`'s type: ours, unless the model shows that it expects another.

    The TSN family folds a clip with `view`, so it runs on ours too, but on scrambled frames.
    """
    clip, (_, colours, frames, *_) = _random_clip(shape, like), shape
    for layout in (*FIVE_AXES, FOLDED):

        def feed(clip: Tensor, layout: str = layout) -> Call:
            return Call(module, (to_layout(clip, layout).contiguous().clone(),), {})

        with suppress(Exception, SystemExit):
            fed = _FirstLayer(feed(clip), min(2, colours)).fed
            # A model that makes its frames grey, or that has no weights, still shows how it folds them.
            if folding := fed is None and colours > 1:
                fed = _FirstLayer(feed(clip), 2, folding=True).fed
            if layout == "BCTHW":
                # A layer on each colour's run of frames is no scramble.
                if fed is None or colours == 1 or colours != frames == fed.shape[-1]:
                    return layout
                # Nor is a layer on the clip as it came, which spares most 3D networks two more calls.
                if colours != frames and torch.equal(fed.movedim(-1, 1), clip):
                    return layout
            if fed is not None and (
                fed.shape[-1] == 1 if colours == 1 else _joins_colours(feed, clip, fed, folding=folding)
            ):
                return layout
    return "BCTHW"


def layout_of_own(inputs: OwnInputs) -> str | None:
    """The layout of a factory's own clip, where its shape allows several. None if the model does not settle it."""
    shapes = {layout: shape for layout in FIVE_AXES if (shape := inputs.read_as(layout).clip_shape())}
    fed = None
    with suppress(Exception, SystemExit):
        fed = _FirstLayer(inputs.call.on_copies(), 1).fed
    # A 2D layer that reads many planes at once has frames stacked as its channels.
    fitting = [
        layout
        for layout, (_, colours, frames, *_) in shapes.items()
        if fed is not None and fed.shape[-1] == colours and (colours <= MOST_COLOURS or frames > 1 or fed.dim() == 5)
    ]
    if len(fitting) > 1 and fed is not None and fed.shape[-1] > 1:
        like = next(tensor for tensor in inputs.call.tensors() if tensor.dim() >= 5)
        for layout in fitting:
            feed, clip = inputs.read_as(layout).with_clip, _random_clip(shapes[layout], like)
            with suppress(Exception, SystemExit):
                if (fed := _FirstLayer(feed(clip), 2).fed) is not None and _joins_colours(feed, clip, fed):
                    return layout
    few_colours = [layout for layout, shape in shapes.items() if shape[1] <= MOST_COLOURS < shape[2]]
    usual = ["BCTHW"] if shapes["BCTHW"][1] == 3 else []
    return next((found[0] for found in (fitting, few_colours, usual) if found), None)
