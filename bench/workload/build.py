"""From a case to its workload: the built module with its inputs.

A factory is the function that builds an entry's module. It may return inputs with the module, which are its "own
inputs". In shapes and layouts, B is the batch, C the channels, T the frames, H the height and W the width.

A layout is the order of a clip's axes, such as "BCTHW". An entry's `origin` is "ours", "zoo" or "user". A
"two-stream" model runs one network on the frames and another on their optical flow, and has nothing to do with a live
stream.

A case's `tensor_type` is the dtype of its weights and inputs. Its `flow` names the estimator of optical flow that the
user asked for, if any. `clip_of` makes its clip, from its `video` if it has one.
"""

import math
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial, update_wrapper
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framecost.bench.host.devices import DEVICES
from framecost.bench.records.case import Case
from framecost.bench.video.preparing import to_pictures
from framecost.bench.workload.block_layouts import set_up_blocks
from framecost.bench.workload.call import Call, tensors_in
from framecost.bench.workload.clips import DRIFT_PIXELS, LARGEST_TRIED_CLIP, clip_of, drifting_texture
from framecost.bench.workload.factories import at_case_batch, create, require_inputs_fit
from framecost.bench.workload.holdings import is_on_meta, quantised_weights, stored_tensors_of, tensors_of
from framecost.bench.workload.inputs import OwnInputs
from framecost.bench.workload.stored_weights import bitsandbytes_layers, cast_unquantised
from framecost.bench.workload.torch_patches import replacing_uniform
from framecost.errors import ContextError, UnsupportedError
from framecost.models.layouts import to_layout
from framecost.models.modes import stream
from framecost.models.outside.inserted import inserted_in
from framecost.models.outside.video_language import VideoLanguage
from framecost.models.parts.flow import NEEDS_OPENCV, FlowEstimator, FrameDifferences, TwoStream, has_opencv
from framecost.models.parts.latent import LatentNetwork
from framecost.models.registry import is_outside, lookup
from framecost.models.tuning.packed import packed_bytes

# Only this many elements of a large weight are drawn at random, and the rest repeat them. The number is a prime, so
# that the rows of a weight do not line up with the repeats and come out equal.
_DRAWN_ELEMENTS = 65_537
# A stream's state is taken to grow for ever if it still grows after this many frames, or after twice the case's frames
# if that is more.
_MOST_FILLING_FRAMES = 520


@dataclass(frozen=True)
class Workload:
    """A case's built module with its inputs."""

    # The unoptimised module's call, on the case's clip or on the inputs that its factory returned. A `Call` is a module
    # with its arguments.
    plain: Call
    # The order of the axes in which the module takes a clip, such as "BCTHW".
    layout: str
    # The inputs that the user's factory returned with the module, if it returned any.
    own_inputs: OwnInputs | None
    # A two-stream model's estimator of optical flow. It is kept apart from the module, so that the weights of a flow
    # network such as RAFT are not counted as the model's.
    estimator: nn.Module | None = None
    # The number of frames after which a stream's state has its full size.
    filling_frames: int = 0

    @property
    def module(self) -> nn.Module:
        return self.plain.module

    def feed(self, clip: Tensor) -> Call:
        """Make the call on another (B, C, T, H, W) clip."""
        if self.own_inputs:
            return self.own_inputs.with_clip(clip)
        if isinstance(self.module, VideoLanguage):
            return _prompted_call(self.module, clip, clip.device, clip.dtype)
        return _call_on_clip(self.module, clip, self.layout)

    def held_bytes(self, *, inputs: bool = True) -> int:
        """The size of the module's tensors, and with `inputs` also that of its inputs."""
        tensors = stored_tensors_of(self.module)
        if inputs:
            tensors += self.plain.tensors()
        for layer in self.module.modules():
            tensors += quantised_weights(layer)
        # An optimised layer of ours may keep a second, packed copy of its weight, which `packed_bytes` counts.
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors) + packed_bytes(self.module)

    def lacks_flow(self) -> bool:
        """Whether frame differences stand in for optical flow, because OpenCV is not installed."""
        return isinstance(self.estimator, FrameDifferences)

    def require_flow(self) -> None:
        if self.lacks_flow():
            raise UnsupportedError(NEEDS_OPENCV)

    def flow_call(self) -> Call | None:
        """Make the call that estimates the clip's optical flow, if the model takes any."""
        return Call(self.estimator, self.plain.args, {}) if self.estimator else None

    def call(self) -> Call:
        """Make the call of the networks alone. Any optical flow is estimated here, ahead of that call."""
        estimate_flow = self.flow_call()
        return Call(self.module, self.plain.args, {"flow": estimate_flow()}) if estimate_flow else self.plain


def _call_on_clip(module: nn.Module, clip: Tensor, layout: str) -> Call:
    return Call(module, (to_layout(clip, layout).contiguous(),), {})


def _to_device(call: Call, device: torch.device | str, dtype: torch.dtype | None) -> Call:
    """Move the call's inputs to the device. With a `dtype`, those of a floating-point type are converted to it."""
    return call.mapped(lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None))


def _prompted_call(module: VideoLanguage, clips: Tensor, device: torch.device | str, dtype: torch.dtype) -> Call:
    """Make a video-language model's call on the prompt and the pixels that its own processor makes of the clips."""
    with torch.device("cpu"):
        inputs = module.inputs_for([to_pictures(clip) for clip in clips])
    return _to_device(Call(module, (), inputs), device, dtype)


def _cast(module: nn.Module, dtype: torch.dtype) -> bool:
    """Convert the module's unquantised tensors to `dtype`. Returns False if the module was left as it is.

    A model that mixes float32 with other types is taken to do so on purpose, and keeps them in a float32 case.
    """
    # bitsandbytes' layers cast their own biases, so the types of those say nothing about the model's.
    ignored = {id(weight) for layer in bitsandbytes_layers(module) for weight in layer.parameters()}
    weights = (weight for weight in module.parameters() if id(weight) not in ignored)
    dtypes = {weight.dtype for weight in weights if weight.is_floating_point()}
    if dtype == torch.float32 and dtype in dtypes and len(dtypes) > 1:
        return False
    cast_unquantised(module, dtype)
    return True


def _under_autocast(case: Case, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # None stands for the device's default, which a replay under CUDA's rules changes to float16.
    with torch.autocast(case.device, torch.bfloat16 if case.dtype == "autocast-bf16" else None):
        return forward(*args, **kwargs)


def _assemble(case: Case, device: str, *, real_pixels: bool) -> Workload:
    """Build the workload on `device`. Without `real_pixels`, the clip need only have the right shape."""
    if case.dtype == "tf32" and "tf32" not in DEVICES[case.device].dtypes():
        raise UnsupportedError("Only NVIDIA's GPUs since Ampere multiply in TF32. Use --dtype float32.")
    if lookup(case.model).is_generator:
        _require_generator_runs(case, device)
    module, own_inputs = create(case)
    built_on = lookup(case.model).built_on
    if built_on is not None:
        assert own_inputs is not None
        # A test's call keeps its types and shapes. Only a replay moves it, from a GPU to the CPU.
        if device != built_on:
            module.to(device)
            own_inputs = replace(own_inputs, call=_to_device(own_inputs.call, device, dtype=None))
        return Workload(own_inputs.call, _stated_layout(case), own_inputs)
    if is_on_meta(module):
        if real_pixels:
            raise UnsupportedError(
                f"{case.model} is built on the meta device, so it has no values to run on. "
                "Use `framecost count`, which also takes --gpu, or build it with real weights."
            )
        device = "meta"
    if isinstance(module, VideoLanguage):
        workload = _language_workload(case, module, device, real_pixels=real_pixels)
    elif isinstance(module, LatentNetwork):
        workload = _latent_workload(case, module, device)
    else:
        workload = _clip_workload(case, module, own_inputs, device, real_pixels=real_pixels)
    if case.is_autocast():
        # `forward` is replaced on the module itself, so that every call of it is covered. A wrapper module would change
        # the layers' names. `VideoLanguage` is our wrapper around Hugging Face's `model`, which it also calls directly
        # to generate tokens, so that model is the one that is changed.
        outermost = module.model if isinstance(module, VideoLanguage) else workload.module
        wrapped = partial(_under_autocast, case, outermost.forward)
        vars(outermost)["forward"] = update_wrapper(wrapped, outermost.forward, assigned=(), updated=())
    return workload


def _stated_layout(case: Case) -> str:
    """The layout that --layout gives, or else the one in the model's entry, or else BCTHW."""
    if case.layout:
        return case.layout
    return lookup(case.model).layout or "BCTHW"


def _for_equal_videos(case: Case, dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """Turn a processor's tensor for one black video into that for the case's batch, joined on the first axis."""
    shape = (case.batch * len(tensor), *tensor.shape[1:]) if case.batch > 1 else tensor.shape
    if tensor.is_floating_point() and case.batch > 1 and math.prod(shape) > LARGEST_TRIED_CLIP:
        # One value stands for all these pixels, so that they take no memory. Some models would take 0 for padding.
        return torch.ones((), dtype=dtype, device=case.device).expand(shape)
    if tensor.is_meta:
        # Memory that is never written costs nothing.
        return torch.empty(shape, dtype=dtype, device=case.device)
    joined = tensor if case.batch == 1 else torch.cat([tensor] * case.batch)
    return joined.to(case.device, dtype if joined.is_floating_point() else None)


def _blank_call(module: VideoLanguage, case: Case, dtype: torch.dtype) -> Call:
    """Make a video-language model's call on black videos."""
    _, channels, frames, height, width = case.clip_shape()
    with torch.device("cpu"):
        inputs = module.blank_inputs((frames, height, width, channels))
    return Call(module, (), inputs).mapped(partial(_for_equal_videos, case, dtype))


def _language_workload(case: Case, module: VideoLanguage, device: str, *, real_pixels: bool) -> Workload:
    if case.mode != "inference":
        raise UnsupportedError("A video-language model is timed to its first token. Use --mode inference.")
    dtype = getattr(torch, case.tensor_type())
    _cast(module.to(device), dtype)
    # The model's control flow depends on its prompt's values, so even a count needs inputs that have values.
    if real_pixels:
        call = _prompted_call(module, clip_of(case), case.device, dtype)
    else:
        call = _blank_call(module, case, dtype)
    # This is the share of the model's context window that the prompt and the new tokens would fill.
    if case.new_tokens and module.context_share(call.kwargs, case.new_tokens) > 1:
        raise ContextError(
            f"The prompt and {case.new_tokens:,} new tokens are longer than the model's context of {module.context:,} "
            "tokens. Lower --new-tokens or --frames."
        )
    return Workload(call, _stated_layout(case), own_inputs=None)


def require_reads_clips(case: Case) -> None:
    """Refuse a generator, for a job that feeds the model clips."""
    if lookup(case.model).is_generator:
        raise UnsupportedError(
            f"{case.model} is a part of a video generator, and cannot be fed frames. "
            "Count, time or profile it, with no --video and no `--mode stream`."
        )


def _require_generator_runs(case: Case, device: str) -> None:
    """Refuse a case that a generator cannot run, before its gigabytes of weights are built."""
    if case.video or not case.takes_whole_clips():
        require_reads_clips(case)
    entry = lookup(case.model)
    default = case.but(frames=entry.frames, size=entry.size, frame_width=entry.frame_width, batch=1)
    if device == "cpu" and math.prod(case.but(batch=1).clip_shape()) >= math.prod(default.clip_shape()):
        raise UnsupportedError(
            f"{case.model} is too large to run on a CPU at its paper's video or a larger one. Lower --frames or "
            f"--size, as in `--frames 5 --size 64`, or estimate it with `framecost count {case.model} --gpu h100`."
        )


def _latent_workload(case: Case, module: LatentNetwork, device: str) -> Workload:
    dtype = getattr(torch, case.tensor_type())
    cast_unquantised(module.to(device), dtype)
    call = Call(module, module.inputs(case.batch), {})
    return Workload(_to_device(call, device, dtype), _stated_layout(case), own_inputs=None)


def _clip_workload(
    case: Case, module: nn.Module, own_inputs: OwnInputs | None, device: str, *, real_pixels: bool
) -> Workload:
    """Give the module its inputs, and put both on the device in the case's type."""
    layout = _stated_layout(case)
    # If a user's block sits inside one of framecost's networks, --layout describes the block's input. The network as a
    # whole then takes the default layout.
    if inserted_in(module):
        set_up_blocks(module, layout, case)
        layout = "BCTHW"
    # Lazy layers make their weights in their first call, so they need a real input.
    has_lazy_layers = any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))
    if own_inputs:
        require_inputs_fit(own_inputs, case)
        own_inputs = at_case_batch(own_inputs, case, needs_values=real_pixels or has_lazy_layers)
        call = own_inputs.with_clip(clip_of(case)) if case.video and real_pixels else own_inputs.call
    elif real_pixels or has_lazy_layers:
        call = _call_on_clip(module, clip_of(case), layout)
    else:
        call = _call_on_clip(module, torch.empty(case.clip_shape(), device="meta"), layout)
    dtype = getattr(torch, case.tensor_type())
    module.to(device)
    was_cast = _cast(module, dtype)
    input_device = "meta" if any(tensor.is_meta for tensor in call.tensors()) else device
    call = _to_device(call, input_device, dtype if was_cast else None)
    if has_lazy_layers:
        # This first call runs on copies of the inputs, which a model might change.
        with torch.no_grad():
            call.on_copies()()
    estimator: nn.Module | None = None
    if isinstance(module, TwoStream) and not own_inputs:
        # Farnebäck's method is OpenCV's classical algorithm for optical flow.
        estimator = FlowEstimator(case.flow or "farneback").eval().to(device, dtype)
        if case.mode == "stream":
            # A stream's step estimates its own flow.
            module.estimate_flow = estimator
        elif not (case.flow or has_opencv()):
            # The default estimator needs OpenCV. Without it, the networks can still be counted and timed.
            estimator = FrameDifferences()
            module.estimate_flow = estimator
    if case.mode == "stream":
        return _stream_workload(case, call, layout, own_inputs)
    return Workload(call, layout, own_inputs, estimator)


def _stream_workload(case: Case, clip_call: Call, layout: str, own_inputs: OwnInputs | None) -> Workload:
    """Make a stream's workload: one step, on a frame and the state that earlier frames have filled.

    Frames are fed until the shapes in the state stop changing. If they never do, the workload is the third step, with
    the state that the first two frames leave.
    """
    step = stream(clip_call.module, frames=case.frames, layout=layout)
    # A stream's method is "state" if the model has a `step` method of its own. It is "window" if the model is run again
    # on the latest frames.
    if own_inputs and step.method == "window":
        raise UnsupportedError(
            f"{case.model} brings its own inputs. To stream it, give it a step(frame, state) method."
        )
    clip = clip_call.tensors()[0]
    shape = case.but(frames=1).clip_shape()
    # The picture is smooth noise. Each frame shifts it by another DRIFT_PIXELS, down and to the right.
    picture = (torch.empty(shape, device="meta") if clip.is_meta else drifting_texture(*shape))[:, :, 0]

    def frame(number: int) -> Tensor:
        moved = picture.roll([number * pixels for pixels in DRIFT_PIXELS], (2, 3))
        # Moving a picture keeps its sum, which a model may use as a cache key. So each frame is also a little brighter.
        return (moved + number / 100).to(clip.device, getattr(torch, case.tensor_type())).contiguous()

    # Only a user's model is watched until its state stops growing. Any other gets two frames.
    may_grow = lookup(case.model).origin == "user"
    state = None
    previous_shapes = None
    with torch.no_grad():
        for frames_fed in range(1, max(_MOST_FILLING_FRAMES, 2 * case.frames)):
            _, state = step(frame(frames_fed - 1), state)
            shapes = [tensor.shape for tensor in tensors_in(state)]
            if frames_fed >= 2 and (shapes == previous_shapes or not may_grow):
                next_step = Call(step, (frame(frames_fed), state), {})
                return Workload(next_step, layout, own_inputs=None, filling_frames=frames_fed)
            if frames_fed == 2:
                third_step = Call(step, (frame(frames_fed), state), {}).on_copies()
            previous_shapes = shapes
    return Workload(third_step, layout, own_inputs=None, filling_frames=2)


def is_all_ours(case: Case) -> bool:
    """Whether every layer of the case is framecost's own, and none comes from a model zoo or from the user."""
    has_outside_backbone = case.backbone is not None and is_outside(case.backbone)
    return lookup(case.model).origin == "ours" and not has_outside_backbone


def _fast_uniform(weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A faster Tensor.uniform_, in which a large weight repeats its first values. That changes no cost of a call."""
    if weight.is_meta or weight.numel() <= _DRAWN_ELEMENTS or not weight.is_contiguous():
        return torch._C.TensorBase.uniform_(weight, *args, **kwargs)
    drawn, *repeats = weight.view(-1).split(_DRAWN_ELEMENTS)
    drawn.uniform_(*args, **kwargs)
    for repeat in repeats:
        repeat.copy_(drawn[: len(repeat)])
    return weight


def drawing_weights_quickly() -> AbstractContextManager[None]:
    """In a `with` block, large weights repeat their first random values, which makes a model quicker to build."""
    return replacing_uniform(_fast_uniform)


def seed_all(seed: int = 0) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def build(case: Case, seed: int = 0) -> Workload:
    """Build the case with real weights and inputs, the same ones every time."""
    seed_all(seed)
    with drawing_weights_quickly() if is_all_ours(case) else nullcontext():
        return _assemble(case, case.device, real_pixels=True)


def build_shapes(case: Case) -> Workload:
    """Build the case on the meta device, where tensors have shapes and no values.

    A user's model still gets real weights, because its code may read values or fill caches while it is built. Its
    factory may still choose the meta device.
    """
    if lookup(case.model).origin == "user":
        seed_all()
        # A factory may compile `create_block_mask`, which would take longer than the whole count.
        with torch.compiler.set_stance("force_eager"):
            return _assemble(case, case.device, real_pixels=case.mode == "stream")
    with torch.device("meta"):
        return _assemble(case, "meta", real_pixels=False)


def build_uninitialised(case: Case) -> Workload:
    """Build the case without initialising its weights, where that is safe.

    The caller must overwrite every trainable weight, and reset the batch norms' statistics.
    """
    if not is_all_ours(case):
        return build(case)
    workload = build_shapes(case)
    norms = (layer for layer in workload.module.modules() if isinstance(layer, nn.modules.batchnorm._NormBase))
    statistic_ids = {id(buffer) for norm in norms for buffer in norm.buffers()}
    if not all(tensor.requires_grad or id(tensor) in statistic_ids for tensor in tensors_of(workload.module)):
        # Any other tensor, such as a mask, an index or a fixed kernel, is not overwritten and needs its real values.
        return build(case)
    workload.module.to_empty(device=case.device)
    return workload
