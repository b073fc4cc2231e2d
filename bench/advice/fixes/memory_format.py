"""Store the convolutions' weights channels-last, as the tuned path does, which the activations then follow."""

from collections.abc import Iterator

from framecost.bench.advice.fixes import Edit, convolutions
from framecost.bench.advice.trace import Trace, Value
from framecost.models.tuning.tune import CHANNELS_LAST

ORDER = 2
_WHAT = (
    "Store the convolutions' weights channels-last: layer.to(memory_format=torch.channels_last) for each Conv2d, and "
    "torch.channels_last_3d for each Conv3d. --optimize channels-last measures that."
)


def edits(trace: Trace) -> Iterator[Edit]:
    for step, given in convolutions(trace):
        weight = given.weight.held
        if weight is not None and weight.dim() in CHANNELS_LAST:
            stored = weight.detach().to(memory_format=CHANNELS_LAST[weight.dim()])
            if stored.stride() != weight.stride():
                changed = step.instead(step.function, *given._replace(weight=Value(stored)))
                yield Edit(_WHAT, step, {step: [changed]}, about=trace.steps)
