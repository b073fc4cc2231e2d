"""Find the layout that a model expects, by trying what its first layer is fed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from framecost.bench.workload.call import Call, tensors_in
from framecost.bench.workload.own_inputs import FIVE_AXES, OwnInputs
from framecost.bench.workload.restore import borrowed, uncompiled
from framecost.models.layouts import FOLDED, to_layout

# For each operator with weights: the positions of the two factors, and the axis of each that it sums over.
_FACTORS = {
    "aten::convolution": ((0, 1), (1, 1)),
    "aten::_convolution": ((0, 1), (1, 1)),
    "aten::mkldnn_rnn_layer": ((0, -1), (1, -1)),
    **dict.fromkeys(["aten::mm", "aten::bmm"], ((0, -1), (1, -2))),
    **dict.fromkeys(["aten::addmm", "aten::baddbmm"], ((1, -1), (2, -2))),
}
_VIEWS = ("aten::view", "aten::_unsafe_view")
_VISIBLE_CHANGE, _MOST_COLOURS = 0.05, 4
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
        clips = [tensor for tensor in tensors_in((call.args, call.kwargs)) if tensor.dim() >= 4]
        self._from_clip = WeakSet(tensor.untyped_storage() for tensor in clips)
        try:
            with borrowed(call.module, restore_values=True), torch.no_grad(), uncompiled(), self:
                call()
        except (_Reached, RuntimeError):
            if self.fed is None:
                raise

    def _is_from_clip(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._from_clip

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func._schema.name
        fed = [args[at].movedim(axis, -1) for at, axis in _FACTORS.get(name, ()) if self._is_from_clip(args[at])]
        if self._folding and name in _VIEWS and self._is_from_clip(args[0]) and (args[0].dim(), result.dim()) == (5, 4):
            fed = [result.movedim(1, -1)] if result.shape[1] <= _MOST_COLOURS else []
        if self.fed is None and len(fed) == 1 and fed[0].shape[-1] >= self._narrowest:
            self.fed = fed[0] if self._may_stop else fed[0].clone()
            if self._may_stop:
                raise _Reached
        if any(map(self._is_from_clip, tensors_in((args, kwargs)))):
            self._from_clip.update(t.untyped_storage() for t in tensors_in(result) if t.layout == torch.strided)
        return result


def _random_clip(shape: Sequence[int], like: Tensor) -> Tensor:
    """Each picture has its own brightness, so that it stays apart after pooling."""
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
        if fed is not None and fed.shape[-1] == colours and (colours <= _MOST_COLOURS or frames > 1 or fed.dim() == 5)
    ]
    if len(fitting) > 1 and fed is not None and fed.shape[-1] > 1:
        like = next(tensor for tensor in tensors_in((inputs.call.args, inputs.call.kwargs)) if tensor.dim() >= 5)
        for layout in fitting:
            feed, clip = inputs.read_as(layout).showing, _random_clip(shapes[layout], like)
            with suppress(Exception, SystemExit):
                if (fed := _FirstLayer(feed(clip), 2).fed) is not None and _joins_colours(feed, clip, fed):
                    return layout
    few_colours = [layout for layout, shape in shapes.items() if shape[1] <= _MOST_COLOURS < shape[2]]
    usual = ["BCTHW"] if shapes["BCTHW"][1] == 3 else []
    return next((found[0] for found in (fitting, few_colours, usual) if found), None)
