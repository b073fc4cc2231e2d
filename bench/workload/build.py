"""From a case to its workload: the built module with its inputs."""

import math
import random
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial, update_wrapper
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framecost.bench.host.devices import DEVICES
from framecost.bench.records.case import Case
from framecost.bench.video.preparing import to_pictures
from framecost.bench.workload.call import Call, map_tensors, tensors_in
from framecost.bench.workload.clips import DRIFT_PIXELS, clip_of, drifting_texture
from framecost.bench.workload.holdings import has_own_kernels, quantised_weights, tensors_of
from framecost.bench.workload.inputs import OwnInputs, layout_for, layout_of_own, unpack
from framecost.bench.workload.torch_patches import replacing_uniform
from framecost.errors import UnsupportedError
from framecost.models.layouts import to_layout
from framecost.models.modes import set_training, stream
from framecost.models.outside.hub import saved_model
from framecost.models.outside.own_code import Inserted
from framecost.models.outside.video_language import VideoLanguage
from framecost.models.parts.flow import NEEDS_OPENCV, FlowEstimator, FrameDifferences, TwoStream, has_opencv
from framecost.models.registry import is_outside, lookup
from framecost.models.tuning.packed import packed_bytes
from framecost.models.weights import load_weights

# A prime, so that no row of a weight repeats another.
_DRAWN_ELEMENTS = 65_537
_LONGEST_FILLING = 520
# Counting promises to need no memory for a long clip.
_LARGEST_TRIED_CLIP = 50e6


@dataclass(frozen=True)
class Workload:
    """A case's built module with its inputs. `plain` is the model on the synthetic clip, or on its own inputs."""

    plain: Call
    layout: str
    own_inputs: OwnInputs | None
    # Apart from the model, so that RAFT's weights are not counted as the model's.
    estimator: nn.Module | None = None
    # The frames after which a stream's state has its full size.
    filling_frames: int = 0

    @property
    def module(self) -> nn.Module:
        return self.plain.module

    def feed(self, clip: Tensor) -> Call:
        """Make the call on another (B, C, T, H, W) clip."""
        if self.own_inputs:
            return self.own_inputs.with_clip(clip)
        if isinstance(self.module, VideoLanguage):
            return _prompted(self.module, clip, clip.device, clip.dtype)
        return Call(self.module, (to_layout(clip, self.layout).contiguous(),), {})

    def held_bytes(self, *, inputs: bool = True) -> int:
        """The size of the weights, and of the inputs."""
        tensors = [*tensors_of(self.module), *(self.plain.tensors() if inputs else ())]
        tensors += [weight for layer in self.module.modules() for weight in quantised_weights(layer)]
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors) + packed_bytes(self.module)

    def lacks_flow(self) -> bool:
        return isinstance(self.estimator, FrameDifferences)

    def require_flow(self) -> None:
        if self.lacks_flow():
            raise UnsupportedError(NEEDS_OPENCV)

    def flow_call(self) -> Call | None:
        return Call(self.estimator, self.plain.args, {}) if self.estimator else None

    def call(self) -> Call:
        """Make the call of the networks alone. Any optical flow is estimated here, ahead of that call."""
        estimate = self.flow_call()
        return Call(self.module, self.plain.args, {"flow": estimate()}) if estimate else self.plain


def _prompted(module: VideoLanguage, clip: Tensor, device: torch.device | str, dtype: torch.dtype) -> Call:
    """Make the call on what the model's own processor makes of the clip."""
    with torch.device("cpu"):
        inputs = module.inputs_for([to_pictures(each) for each in clip])
    return Call(module, (), map_tensors(lambda t: t.to(device, dtype if t.is_floating_point() else None), inputs))


def create(case: Case) -> tuple[nn.Module, OwnInputs | None]:
    entry = lookup(case.model)
    source = saved_model(case.model, case.weights)
    # Counting from shapes needs no download.
    if source and entry.pretrained and torch.get_default_device().type != "meta":
        entry = entry.pretrained(source)
    settings = case.model_dump(include={"frames", "classes", "backbone"}) | {"size": case.given_size()}
    if case.channels and (name := entry.channels_argument):
        settings[name] = case.channels
    settings |= {"layout": case.layout} if entry.is_graph else {}
    module, own_call = unpack(case.model, entry.build(**settings | case.options))
    if case.weights and not source:
        load_weights(module, case.weights)
    set_training(module, False)
    told = "frames" in entry.parameters
    return module, OwnInputs(own_call, case.layout, case.frames, case.channels or 3, told) if own_call else None


def _matching(own_inputs: OwnInputs, case: Case, *, pixels: bool) -> OwnInputs:
    """Fit a factory's own inputs to the case, or refuse: a record must show the shape that was fed."""
    shape = own_inputs.clip_shape()
    entry = lookup(case.model)
    if (
        shape is None
        and entry.is_graph
        and (case.layout or (case.frames != entry.frames and "frames" not in entry.parameters))
    ):
        raise UnsupportedError(
            f"{case.model} has no input that is a clip of {case.frames} frames. Correct --frames, --size or --layout."
        )
    advice = "Export it at that shape" if entry.is_graph else "Have the factory take and use `{}`"
    if shape is None and case.batch > 1:
        raise UnsupportedError(f"{case.model} brings inputs with no clip to repeat. Leave out --batch.")
    if shape is None and case.video:
        raise UnsupportedError(f"{case.model} brings inputs with no clip to replace. Leave out --video.")
    if shape and tuple(shape[2:]) != (case.frames, case.size, case.frame_width or shape[4]):
        raise UnsupportedError(
            f"{case.model} brings inputs with {shape[2]} frames of {shape[3]} x {shape[4]}, not {case.frames} of "
            f"{' x '.join(map(str, case.sides()))}. Use `--frames {shape[2]} --size {shape[3]}x{shape[4]}`. "
            f"For another clip: {advice.format('frames` and `size').lower()}, or correct --layout."
        )
    if case.channels and (shape is None or shape[1] != case.channels):
        raise UnsupportedError(
            f"{case.model} brings inputs with {shape[1] if shape else 'no clip, and so no'} channels, not "
            f"{case.channels}. {advice.format('channels')}, or correct --layout."
        )
    # A count needs no memory for a large batch.
    if not pixels and shape and case.batch > shape[0] and math.prod(case.clip_shape()) > _LARGEST_TRIED_CLIP:
        own_inputs = replace(own_inputs, call=own_inputs.call.mapped(lambda tensor: tensor.to("meta")))
    return own_inputs.with_batch(case.batch)


def _cast(module: nn.Module, dtype: torch.dtype) -> bool:
    """Give the real-valued tensors the case's type. A float32 model that mixes in others does so on purpose."""
    kinds = {parameter.dtype for parameter in module.parameters() if parameter.is_floating_point()}
    if dtype == torch.float32 and dtype in kinds and len(kinds) > 1:
        return False
    module._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
    return True


def _under_autocast(device: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device):
        return forward(*args, **kwargs)


def _assemble(case: Case, device: str, *, pixels: bool) -> Workload:
    workload = _in_its_type(case, device, pixels=pixels)
    module = workload.module
    if case.dtype == "autocast":
        # On the module itself, so that every call of it is covered, and its layers keep their names.
        outermost = module.model if isinstance(module, VideoLanguage) else module
        wrapped = partial(_under_autocast, case.device, outermost.forward)
        vars(outermost)["forward"] = update_wrapper(wrapped, outermost.forward, assigned=(), updated=())
    if case.new_tokens and isinstance(module, VideoLanguage):
        _require_room_to_answer(module, workload.plain, case.new_tokens)
    return workload


def _require_room_to_answer(module: VideoLanguage, prompted: Call, new_tokens: int) -> None:
    if module.context_share(prompted.kwargs, new_tokens) > 1:
        raise UnsupportedError(
            f"The prompt and {new_tokens:,} new tokens are longer than the model's context of {module.context:,} "
            "tokens. Lower --new-tokens or --frames."
        )


def _in_its_type(case: Case, device: str, *, pixels: bool) -> Workload:
    if case.dtype == "tf32" and "tf32" not in DEVICES[case.device].dtypes():
        raise UnsupportedError("Only NVIDIA's GPUs since Ampere multiply in TF32. Use `--dtype float32`.")
    dtype = getattr(torch, case.tensor_type())
    module, own_inputs = create(case)
    layout = case.layout or lookup(case.model).layout or "BCTHW"
    if isinstance(module, VideoLanguage):
        if case.mode != "inference":
            raise UnsupportedError("A video-language model is timed to its first token. Use `--mode inference`.")
        _cast(module.to(device), dtype)
        # Its control flow reads the prompt, so even a count needs real inputs.
        clip = clip_of(case) if pixels else torch.zeros((), device="cpu").expand(case.clip_shape())
        return Workload(_prompted(module, clip, case.device, dtype), layout, None)
    for layer in module.modules():
        if isinstance(layer, Inserted):
            # --layout then describes the block's input, and the network around it is ours.
            layer.layout, layout = case.layout or layer.layout, "BCTHW"
    lazy = any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))
    input_device = device
    if own_inputs:
        own_inputs = _matching(own_inputs, case, pixels=pixels or lazy)
        own = own_inputs.with_clip(clip_of(case)) if case.video and pixels else own_inputs.call
        inputs: Any = (own.args, own.kwargs)
        input_device = "meta" if any(tensor.is_meta for tensor in own.tensors()) else device
    elif pixels or lazy:
        inputs = ((to_layout(clip_of(case), layout).contiguous(),), {})
    else:
        input_device = "meta"
        inputs = ((to_layout(torch.empty(case.clip_shape(), device="meta"), layout).contiguous(),), {})
    module.to(device)
    cast = _cast(module, dtype)
    placed = map_tensors(lambda t: t.to(input_device, dtype if cast and t.is_floating_point() else None), inputs)
    plain = Call(module, *placed)
    if lazy:
        with torch.no_grad():
            plain.on_copies()()
    estimator: nn.Module | None = None
    if isinstance(module, TwoStream) and not own_inputs:
        estimator = FlowEstimator(case.flow or "farneback").eval().to(device, dtype)
        if case.mode == "stream":
            module.estimate_flow = estimator
        elif not (case.flow or has_opencv()):
            estimator = module.estimate_flow = FrameDifferences()
    if case.mode == "stream":
        return _streaming(case, plain, layout, own_inputs)
    return Workload(plain, layout, own_inputs, estimator)


def _streaming(case: Case, whole: Call, layout: str, own_inputs: OwnInputs | None) -> Workload:
    """Make a stream's workload: one step, on a frame and the state that earlier frames have filled.

    If the state never stops growing, the step gets the state that two frames leave.
    """
    live = stream(whole.module, frames=case.frames, layout=layout)
    if own_inputs and live.method == "window":
        raise UnsupportedError(
            f"{case.model} brings its own inputs. To stream it, give it a step(frame, state) method."
        )
    like = whole.tensors()[0]
    shape = case.but(frames=1).clip_shape()
    picture = (torch.empty(shape, device="meta") if like.is_meta else drifting_texture(*shape))[:, :, 0]

    def frame(number: int) -> Tensor:
        moved = picture.roll([number * pixels for pixels in DRIFT_PIXELS], (2, 3))
        # A moved picture has the same sum, which a cache may take for its name.
        return (moved + number / 100).to(like.device, getattr(torch, case.tensor_type())).contiguous()

    state, forms = None, []
    with torch.no_grad():
        for seen in range(1, max(_LONGEST_FILLING, 2 * case.frames)):
            _, state = live(frame(seen - 1), state)
            forms.append([tensor.shape for tensor in tensors_in(state)])
            if seen >= 2 and (forms[-1] == forms[-2] or lookup(case.model).origin != "user"):
                return Workload(Call(live, (frame(seen), state), {}), layout, None, filling_frames=seen)
            if seen == 2:
                third_step = Call(live, (frame(seen), state), {}).on_copies()
    return Workload(third_step, layout, None, filling_frames=2)


def expected_layout(case: Case, module: nn.Module, own_inputs: OwnInputs | None) -> str | None:
    """The layout that a user's model shows it needs, if that is not the one that it gets without --layout."""
    entry = lookup(case.model)
    if case.layout or entry.origin != "user" or entry.has_our_backbone or has_own_kernels(module):
        return None
    if own_inputs:
        if (guessed := own_inputs.guessed_layout()) and not (found := layout_of_own(own_inputs)):
            raise UnsupportedError(
                f"Neither the shape of {case.model}'s input nor its first layer shows which axis is time. "
                "Give `--layout BCTHW`, BTCHW or BTHWC."
            )
        return found if guessed and found != guessed else None
    if math.prod(case.clip_shape()[1:]) > _LARGEST_TRIED_CLIP:
        return None
    like = next((weight for weight in module.parameters() if weight.is_floating_point()), torch.empty(0))
    return None if (found := layout_for(module, case.but(batch=1).clip_shape(), like)) == "BCTHW" else found


def is_all_ours(case: Case) -> bool:
    """Whether no layer of the case comes from a zoo or from the user."""
    return lookup(case.model).origin == "ours" and not is_outside(case.backbone or "")


def _repeating_draws(weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Tensor.uniform_, several times faster: a large weight repeats its first values, which changes no cost."""
    if weight.numel() <= _DRAWN_ELEMENTS or not weight.is_contiguous():
        return torch._C.TensorBase.uniform_(weight, *args, **kwargs)
    drawn, *others = weight.view(-1).split(_DRAWN_ELEMENTS)
    drawn.uniform_(*args, **kwargs)
    for other in others:
        other.copy_(drawn[: len(other)])
    return weight


def seed_all(seed: int = 0) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def build(case: Case, seed: int = 0) -> Workload:
    """Build the case with real weights and inputs, the same ones every time."""
    seed_all(seed)
    with replacing_uniform(_repeating_draws) if is_all_ours(case) else nullcontext():
        return _assemble(case, case.device, pixels=True)


def build_shapes(case: Case) -> Workload:
    """Build on the meta device. The user's code may read values or fill caches as it builds, so it gets weights."""
    if lookup(case.model).origin == "user":
        seed_all()
        return _assemble(case, case.device, pixels=case.mode == "stream")
    with torch.device("meta"):
        return _assemble(case, "meta", pixels=False)


def build_blank(case: Case) -> Workload:
    """Build for a caller that overwrites every trainable weight and resets the batch norms."""
    if not is_all_ours(case):
        return build(case)
    workload = build_shapes(case)
    norms = (layer for layer in workload.module.modules() if isinstance(layer, nn.modules.batchnorm._NormBase))
    statistics = {id(buffer) for norm in norms for buffer in norm.buffers()}
    if not all(tensor.requires_grad or id(tensor) in statistics for tensor in tensors_of(workload.module)):
        # A mask, an index or a fixed kernel needs its values.
        return build(case)
    workload.module.to_empty(device=case.device)
    return workload
