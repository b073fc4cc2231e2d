"""Say which layout a case's model expects, and refuse a case that gives it another.

A layout is the order of a clip's axes, such as "BCTHW": batch, channels, frames, height and width. "Own inputs" are
inputs that the user's factory returned with its module. An entry's `origin` is "ours", "zoo" or "user".
"""

import math

import torch
from torch import nn

from framecost.bench.records.case import Case
from framecost.bench.workload.build import Workload
from framecost.bench.workload.clips import LARGEST_TRIED_CLIP
from framecost.bench.workload.holdings import has_torchscript_kernels
from framecost.bench.workload.inputs import OwnInputs
from framecost.bench.workload.layout_detection import detect_layout, detect_layout_of_inputs
from framecost.bench.workload.stored_weights import is_ordinary
from framecost.errors import UnsupportedError
from framecost.models.modes import Stream, steps_with_state
from framecost.models.registry import lookup


def expected_layout(case: Case, module: nn.Module, own_inputs: OwnInputs | None) -> str | None:
    """Return the layout that a user's model needs, or None if it needs no other than the one that is assumed.

    The assumed layout is BCTHW, or for a factory's own inputs the one that their shape suggests.
    """
    entry = lookup(case.model)
    # There is nothing to detect if the layout is stated, or if the first layer is not the user's. Detection tries wrong
    # layouts, on which TorchScript's own kernels would crash.
    if case.layout or entry.origin != "user" or entry.has_our_backbone or has_torchscript_kernels(module):
        return None
    # A test's inputs are never replaced, so their layout does not matter.
    if entry.built_on is not None:
        return None
    if own_inputs:
        guessed = own_inputs.guessed_layout()
        if guessed is None:
            return None
        detected = detect_layout_of_inputs(own_inputs)
        if detected is None:
            raise UnsupportedError(
                f"Neither the shape of {case.model}'s input nor its first layer shows which axis is time. "
                "Give --layout BCTHW, BTCHW or BTHWC."
            )
        return None if detected == guessed else detected
    if math.prod(case.clip_shape()[1:]) > LARGEST_TRIED_CLIP:
        return None
    # The trial clip gets the device and the type of this weight.
    weight = next(filter(is_ordinary, module.parameters()), torch.empty(0, dtype=getattr(torch, case.tensor_type())))
    detected = detect_layout(module, case.but(batch=1).clip_shape(), like=weight)
    return None if detected == "BCTHW" else detected


def require_expected_layout(case: Case, workload: Workload) -> None:
    """Refuse a model that expects its clip's axes in another order.

    Planning checks this only for the first case of a user's factory, so the other cases are checked here.
    """
    module = workload.module
    # A stream that runs the model's own `step` method gets single frames, so there is no clip to check.
    if steps_with_state(module):
        return
    # Any other `Stream` wraps a model, which it runs on a clip of the latest frames.
    network = module.model if isinstance(module, Stream) else module
    if layout := expected_layout(case, network, workload.own_inputs):
        raise UnsupportedError(f"{case.model} expects its clip's axes in another order. Give `--layout {layout}`.")
