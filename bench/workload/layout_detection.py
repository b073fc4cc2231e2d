"""Detect the order of axes in which a user's model expects its clip, by watching what its first layer receives.

A model may run without an error on a clip in the wrong layout, if it reshapes that clip into scrambled frames. In the
right layout, the first layer with weights sums over the colours of each pixel. That is what is tested here.

A "layout" is an order of axes. B is the batch, C the channels (here called colours), T the frames, H the height and W
the width. FIVE_AXES lists the layouts such as "BCTHW", and FOLDED is (B*T, C, H, W). An axis that is longer than
MOST_COLOURS is taken to hold something other than colours.

A `Call` is a module with its arguments. `OwnInputs` holds the call on the inputs that a factory returned. Its `read_as`
takes them to be in a given layout, and its `with_clip` makes the call with another clip in their place.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from framecost.bench.workload.call import Call, MarkedTensors, map_tensors, tensors_in
from framecost.bench.workload.holdings import restoring_state, uncompiled
from framecost.bench.workload.inputs import OwnInputs
from framecost.models.layouts import FIVE_AXES, FOLDED, MOST_COLOURS, to_layout

# The operators that multiply by weights. Each has a pair for each of its two factors: the factor's position among the
# arguments, and the axis of that factor that is summed over.
_FACTORS = {
    "aten::convolution": ((0, 1), (1, 1)),
    "aten::_convolution": ((0, 1), (1, 1)),
    "aten::mkldnn_rnn_layer": ((0, -1), (1, -1)),
    **dict.fromkeys(["aten::mm", "aten::bmm"], ((0, -1), (1, -2))),
    **dict.fromkeys(["aten::addmm", "aten::baddbmm"], ((1, -1), (2, -2))),
}
_VIEWS = ("aten::view", "aten::_unsafe_view")
# A place in a layer's input counts as changed if it changes by more than this share of the largest change.
_VISIBLE_CHANGE = 0.05
# A layer can mix colours only if it sums over at least this many values.
_FEWEST_TO_MIX = 2
# Such a function makes the model's call on a (B, C, T, H, W) clip, in the layout that is being tried.
CallOnClip = Callable[[Tensor], Call]


class _StopCall(BaseException):
    """Ends the model's call. It is no Exception, so that an `except Exception` in the model does not catch it."""


def _with_values(weight: Tensor) -> Tensor:
    """Replace a weight on the meta device by ones, so that a real clip can pass it. Other tensors stay as they are."""
    return torch.ones((), dtype=weight.dtype).expand(weight.shape) if weight.is_meta else weight


class _FirstLayerWatcher(TorchDispatchMode):
    """Follows the clip through a call's operators, and saves the input of the first layer in `layer_input`.

    The first layer is the first operator that multiplies values from the clip by weights, and sums over at least
    `fewest_summed` of them. With `watch_folding`, a view that folds the clip into a batch of pictures counts too.
    """

    def __init__(self, call: Call, fewest_summed: int, *, watch_folding: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layer_input: Tensor | None = None
        self._fewest_summed = fewest_summed
        self._watch_folding = watch_folding
        # An exception that passes through TorchScript's interpreter can crash it, so such a model runs to its end.
        self._may_stop = not any(isinstance(layer, torch.jit.ScriptModule) for layer in call.module.modules())
        # The tensors that have been computed from the clip. At first, these are the inputs with enough axes to be a
        # clip.
        self._from_clip = MarkedTensors([tensor for tensor in call.tensors() if tensor.dim() >= 4])

    def _summed_inputs(self, operator: str, args: Sequence[Any], result: Any) -> list[Tensor]:
        """List the operator's factors that come from the clip, each with its summed axis last."""
        if self._watch_folding and operator in _VIEWS and self._from_clip.contains_any(args[0]):
            folds_into_pictures = args[0].dim() == 5 and result.dim() == 4 and result.shape[1] <= MOST_COLOURS
            return [result.movedim(1, -1)] if folds_into_pictures else []
        return [
            args[position].movedim(axis, -1)
            for position, axis in _FACTORS.get(operator, ())
            if self._from_clip.contains_any(args[position])
        ]

    def _is_meta_clip(self, tensor: Tensor) -> bool:
        return tensor.is_meta and self._from_clip.contains_any(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if self._from_clip.contains_any(args) and not any(self._is_meta_clip(tensor) for tensor in tensors_in(args)):
            args = map_tensors(_with_values, args)
        result = func(*args) if kwargs is None else func(*args, **kwargs)
        inputs = self._summed_inputs(func._schema.name, args, result)
        # If both factors come from the clip, as in attention, the operator has no weights.
        if self.layer_input is None and len(inputs) == 1 and inputs[0].shape[-1] >= self._fewest_summed:
            if self._may_stop:
                self.layer_input = inputs[0]
                raise _StopCall
            # The rest of the call might write to the tensor.
            self.layer_input = inputs[0].clone()
        if self._from_clip.contains_any((args, kwargs)):
            self._from_clip.add(result)
        return result


def _first_layer_input(call: Call, fewest_summed: int, *, watch_folding: bool = False) -> Tensor | None:
    """Run the call up to the first layer that sums over at least `fewest_summed` values from the clip.

    Returns that layer's input with the summed axis last, or None if there is no such layer. With `watch_folding`, a
    view of the clip as a batch of pictures also counts as a layer, which sums over their colours.
    """
    watcher = _FirstLayerWatcher(call, fewest_summed, watch_folding=watch_folding)
    try:
        # The module is left as it was, and any compiled code runs eagerly, so that its operators can be watched.
        with restoring_state(call.module, restore_values=True), torch.no_grad(), uncompiled(), watcher:
            call()
    except (_StopCall, RuntimeError):
        # An error after the first layer does not matter here.
        if watcher.layer_input is None:
            raise
    return watcher.layer_input


def _random_clip(shape: Sequence[int], like: Tensor) -> Tensor:
    """Make a random clip with the device and the type of `like`: from 0 to 1, or as integers from 0 to 254."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(shape, generator=generator)
    # Each colour of each frame gets a brightness of its own, so that they still differ after pooling over pixels.
    clip = noise + torch.rand(*shape[:3], 1, 1, generator=generator)
    # The trials compare values, so a model on the meta device gets its clip on the CPU.
    device = "cpu" if like.is_meta else like.device
    return (clip / 2 if like.is_floating_point() else 127 * clip).to(device, like.dtype)


def _sums_over_colours(call_on: CallOnClip, clip: Tensor, layer_input: Tensor, *, watch_folding: bool = False) -> bool:
    """Whether the first layer sums the first and the last colour together, as it does if its frames are unscrambled.

    `layer_input` is what that layer gets for `clip`. Each colour is altered in turn. If the two are summed together,
    both alterations change mostly the same places of the layer's input.
    """

    def places_changed_by(colour: int) -> Tensor:
        # The colour's values are only moved, by one frame and one row, so that a normalisation over the whole clip
        # stays as it was.
        altered = clip.clone()
        altered[:, colour] = clip[:, colour].roll((1, 1), (1, 2))
        altered_input = _first_layer_input(call_on(altered), _FEWEST_TO_MIX, watch_folding=watch_folding)
        if altered_input is None or altered_input.shape != layer_input.shape:
            return layer_input.new_zeros((), dtype=torch.bool)
        change = (altered_input - layer_input).abs().amax(-1)
        return change > _VISIBLE_CHANGE * change.max()

    by_first = places_changed_by(0)
    by_last = places_changed_by(-1)
    # More than half of the places that either colour changes must be changed by both.
    return bool(2 * (by_first & by_last).sum() > (by_first | by_last).sum())


def _fits_layout(module: nn.Module, clip: Tensor, layout: str) -> bool:
    """Whether the model's first layer gets unscrambled frames when the (B, C, T, H, W) clip is given in this layout."""
    _, colours, frames, *_ = clip.shape

    def call_on(clip: Tensor) -> Call:
        return Call(module, args=(to_layout(clip, layout).contiguous().clone(),), kwargs={})

    layer_input = _first_layer_input(call_on(clip), min(_FEWEST_TO_MIX, colours))
    # A model that makes its frames grey, or that has no weights, has no layer that sums over colours. The way in which
    # it folds the frames into the batch can still show its layout.
    watch_folding = layer_input is None and colours > 1
    if watch_folding:
        layer_input = _first_layer_input(call_on(clip), _FEWEST_TO_MIX, watch_folding=True)
    if layer_input is None:
        # Without any evidence, the default layout stands.
        return layout == "BCTHW"
    summed_length = layer_input.shape[-1]
    if layout == "BCTHW":
        if colours == 1:
            return True
        # A first layer that sums over time, for each colour apart, is not scrambling anything.
        if colours != frames and summed_length == frames:
            return True
        # Nor is a layer that gets the clip unchanged. This spares most 3D networks the test of colours below.
        if colours != frames and torch.equal(layer_input.movedim(-1, 1), clip):
            return True
    if colours == 1:
        # With a single colour, a layer that sums over more than one value is summing over some other axis.
        return summed_length == 1
    return _sums_over_colours(call_on, clip, layer_input, watch_folding=watch_folding)


def detect_layout(module: nn.Module, shape: Sequence[int], like: Tensor) -> str:
    """Detect the layout in which the module takes a clip of this (B, C, T, H, W) shape, with the type of `like`.

    It is "BCTHW" unless the model shows that it expects another. Temporal Segment Networks, for example, fold a clip's
    frames into the batch with `view`, so they run on BCTHW too, but on scrambled frames.
    """
    clip = _random_clip(shape, like)
    for layout in (*FIVE_AXES, FOLDED):
        # A model may fail in any way on a clip in the wrong layout.
        with suppress(Exception, SystemExit):
            if _fits_layout(module, clip, layout):
                return layout
    return "BCTHW"


def _layouts_that_fit_first_layer(shapes: Mapping[str, torch.Size], layer_input: Tensor) -> list[str]:
    """List the layouts in which the clip has as many colours as the first layer sums over.

    `shapes` gives the (B, C, T, H, W) shape that the clip has under each layout.
    """
    fitting = []
    for layout, (_, colours, frames, *_) in shapes.items():
        # A layout may give the clip a single frame with too many channels to be colours. If the first layer is 2D,
        # those channels are really frames, so that layout is wrong.
        has_stacked_frames = colours > MOST_COLOURS and frames <= 1 and layer_input.dim() != 5
        if layer_input.shape[-1] == colours and not has_stacked_frames:
            fitting.append(layout)
    return fitting


def _takes_any_length(inputs: OwnInputs, axis: int, layer_input: Tensor) -> bool:
    """Whether the first layer just works at twice as many places if this axis of the clip is twice as long.

    That is so for time, and not for channels. `layer_input` is what the layer gets for the clip as it is.
    """
    longer = inputs.call.on_copies(
        lambda tensor: torch.cat([tensor] * 2, axis) if tensor.dim() == 5 else tensor.clone()
    )
    with suppress(Exception, SystemExit):
        trial_input = _first_layer_input(longer, fewest_summed=1)
        if trial_input is not None:
            return trial_input.shape[-1] == layer_input.shape[-1] and trial_input.numel() > layer_input.numel()
    return False


def detect_layout_of_inputs(inputs: OwnInputs) -> str | None:
    """Detect the layout of the clip among the inputs that a user's factory returned.

    This is for a clip whose shape allows several layouts. The result is None if nothing settles the question.
    """
    # The clip's (B, C, T, H, W) shape under each layout.
    shapes = {}
    for layout in FIVE_AXES:
        if shape := inputs.read_as(layout).clip_shape():
            shapes[layout] = shape
    layer_input = None
    with suppress(Exception, SystemExit):
        # The model may overwrite its inputs, so it is called on copies of them.
        layer_input = _first_layer_input(inputs.call.on_copies(), fewest_summed=1)
    fitting = [] if layer_input is None else _layouts_that_fit_first_layer(shapes, layer_input)
    if len(fitting) > 1 and layer_input is not None and layer_input.shape[-1] > 1:
        # Several axes have the right length, so the model is tried on a random clip in each of those layouts.
        own_clip = next(tensor for tensor in inputs.call.tensors() if tensor.dim() >= 5)
        for layout in fitting:
            call_on = inputs.read_as(layout).with_clip
            clip = _random_clip(shapes[layout], like=own_clip)
            with suppress(Exception, SystemExit):
                trial_input = _first_layer_input(call_on(clip), _FEWEST_TO_MIX)
                if trial_input is not None and _sums_over_colours(call_on, clip, trial_input):
                    return layout
    if fitting:
        return fitting[0]
    # A latent, such as (1, 16, 1, H, W), has the shape of a clip of grey frames. A short last axis would hold colours.
    may_be_latent = shapes["BCTHW"][-1] > MOST_COLOURS
    if may_be_latent and layer_input is not None:
        second, third = (_takes_any_length(inputs, axis, layer_input) for axis in (1, 2))
        if third and not second:
            return "BCTHW"
    # The model has shown nothing, so the shape must decide. A layout fits if it gives few colours and more frames.
    # Failing that, three channels on the second axis are taken for RGB.
    for layout, (_, colours, frames, *_) in shapes.items():
        if colours <= MOST_COLOURS < frames:
            return layout
    return "BCTHW" if shapes["BCTHW"][1] == 3 else None
