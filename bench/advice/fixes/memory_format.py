"""Store the convolutions' weights channels-last. torch then gives their outputs the same memory format.

A `Value` stands for one tensor of the trace. A tensor that is neither an input nor computed by the call, such as a
weight, is held in its value's `captured`. An `Edit` takes the advice, its code, the step whose line the advice points
to, and a map from old steps to their replacements. `also_affects` lists further steps whose time the edit may save.

`step.with_call(f, *args)` copies a step, so that it calls `f(*args)` instead.
"""

from collections.abc import Iterator

import torch

from framecost.bench.advice.fixes import Edit, convolutions
from framecost.bench.advice.snippets import changing_model
from framecost.bench.advice.trace import Trace, Value
from framecost.models.tuning.tune import CHANNELS_LAST

# When fixes are combined, they are applied from the lowest `ORDER` to the highest. The default is 0.
# This fix is applied last, to the convolutions that the other fixes have left.
ORDER = 2
_ADVICE = "Store the convolutions' weights channels-last. --optimize channels-last measures that."
# This is the code that the user pastes, with its legend as a comment above it. It may be used in training too.
_CODE = changing_model(
    legend="model is your model, once it is built.",
    lines="""for layer in model.modules():
    if isinstance(layer, nn.Conv2d):
        layer.to(memory_format=torch.channels_last)
    elif isinstance(layer, nn.Conv3d):
        layer.to(memory_format=torch.channels_last_3d)""",
    suits_training=True,
)


def edits(trace: Trace) -> Iterator[Edit]:
    for step, conv in convolutions(trace):
        weight = conv.weight.captured
        # CHANNELS_LAST has torch's memory format for each number of axes that has one.
        if weight is None or weight.dim() not in CHANNELS_LAST:
            continue
        # An edit is also checked by comparing gradients, which must reach the model's weight through this copy.
        with torch.enable_grad():
            converted = weight.to(memory_format=CHANNELS_LAST[weight.dim()])
        if converted.stride() != weight.stride():
            new_step = step.with_call(step.function, *conv._replace(weight=Value(captured=converted)))
            # The memory format spreads through the activations, so any step's time may change.
            yield Edit(_ADVICE, _CODE, step, {step: [new_step]}, also_affects=trace.steps)
