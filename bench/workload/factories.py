"""Run a case's factory, which is the function that builds its module, and fit any inputs that it returns to the case.

Such inputs are the factory's "own inputs". A layout is the order of a clip's axes, such as "BCTHW". An entry's
`parameters` are those of its factory, and `is_graph` says that the model is an ONNX file.
"""

import math
from dataclasses import replace

import torch
from torch import nn

from framecost.bench.records.case import Case
from framecost.bench.workload.block_masks import building_masks_in_parts
from framecost.bench.workload.clips import LARGEST_TRIED_CLIP
from framecost.bench.workload.inputs import OwnInputs, unpack
from framecost.errors import FixedInputsError, UnsupportedError
from framecost.models.modes import set_training
from framecost.models.outside.hub import saved_model
from framecost.models.registry import lookup
from framecost.models.weights import load_weights


def create(case: Case) -> tuple[nn.Module, OwnInputs | None]:
    """Run the case's factory and load its weights. Returns the module in eval mode, and any inputs of the factory's."""
    entry = lookup(case.model)
    # This is set if the weights are those of a model that Hugging Face's transformers has saved.
    pretrained_source = saved_model(case.model, case.weights)
    # `entry.pretrained` gives an entry that builds the model with those weights. On the meta device only shapes matter,
    # so that entry is not used, and nothing is downloaded.
    if pretrained_source and entry.pretrained and torch.get_default_device().type != "meta":
        entry = entry.pretrained(pretrained_source)
    # `given_size` is one number for a square frame, and otherwise the height and the width.
    settings = case.model_dump(include={"frames", "classes", "backbone"}) | {"size": case.given_size()}
    # This is the name under which the factory takes the number of channels, such as "in_chans".
    if case.channels and entry.channels_argument:
        settings[entry.channels_argument] = case.channels
    if entry.is_graph:
        settings["layout"] = case.layout
    # A factory returns a module, or a tuple of a module and its inputs. `own_call` is the call on those inputs, if any.
    with building_masks_in_parts():
        module, own_call = unpack(case.model, entry.build(**settings | case.options))
    if case.weights and not pretrained_source:
        load_weights(module, case.weights)
    set_training(module, False)
    if own_call is None:
        return module, None
    channels = 3 if case.channels is None else case.channels
    takes_frames = "frames" in entry.parameters
    return module, OwnInputs(own_call, case.layout, case.frames, channels, factory_takes_frames=takes_frames)


def require_inputs_fit(own_inputs: OwnInputs, case: Case) -> None:
    """Refuse a factory's own inputs unless they fit the case, because a record must show the shape that was fed."""
    entry = lookup(case.model)
    shape = own_inputs.clip_shape()
    if shape is None:
        asks_for_other_frames = case.frames != entry.frames and "frames" not in entry.parameters
        if entry.is_graph and (case.layout or asks_for_other_frames):
            raise UnsupportedError(
                f"{case.model} has no input that is a clip of {case.frames} frames. "
                "Correct --frames, --size or --layout."
            )
        if case.batch > 1:
            raise FixedInputsError(f"{case.model} brings inputs with no clip to repeat. Leave out --batch.")
        if case.video:
            raise UnsupportedError(f"{case.model} brings inputs with no clip to replace. Leave out --video.")
    remedy = "Export it at that shape" if entry.is_graph else "Have the factory take and use `{}`"
    if shape is not None:
        _, _, frames, height, width = shape
        # A case that gives only one side accepts any width.
        has_other_width = case.frame_width is not None and width != case.frame_width
        if frames != case.frames or height != case.size or has_other_width:
            raise FixedInputsError(
                f"{case.model} brings inputs with {frames} frames of {height} x {width}, not {case.frames} of "
                f"{' x '.join(map(str, case.sides()))}. Use --frames {frames} --size {height}x{width}. "
                f"For another clip: {remedy.format('frames` and `size').lower()}, or correct --layout."
            )
    if case.channels and (shape is None or shape[1] != case.channels):
        raise UnsupportedError(
            f"{case.model} brings inputs with {shape[1] if shape else 'no clip, and so no'} channels, not "
            f"{case.channels}. {remedy.format('channels')}, or correct --layout."
        )


def at_case_batch(own_inputs: OwnInputs, case: Case, *, needs_values: bool) -> OwnInputs:
    """Give a factory's own inputs the case's batch size. If only shapes matter, a large batch takes no memory."""
    shape = own_inputs.clip_shape()
    grows_large = shape is not None and case.batch > shape[0] and math.prod(case.clip_shape()) > LARGEST_TRIED_CLIP
    if grows_large and not needs_values:
        own_inputs = replace(own_inputs, call=own_inputs.call.mapped(lambda tensor: tensor.to("meta")))
    return own_inputs.with_batch(case.batch)
