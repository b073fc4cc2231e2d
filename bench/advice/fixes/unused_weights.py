"""Tell nn.MultiheadAttention not to return its attention weights, where nothing reads them.

By default the layer computes and stores every score for those weights, and so cannot use fused attention. An
`AttentionLayer` is a whole layer of torch's that was recorded as one step.

An `Edit` takes the advice, its code, the step whose line the advice points to, and a map from old steps to their
replacements. Edits with the same advice and `key` are offered as one. `trace.readers` has the steps that read each
tensor, and `trace.used_outside` the tensors that the model keeps after the call, or hands to NumPy.
"""

from collections.abc import Iterator

from torch import nn

from framecost.bench.advice.fixes import Edit, by_line
from framecost.bench.advice.snippets import MAY_BE_TRAINING, Code, comment
from framecost.bench.advice.trace import AttentionLayer, Step, Trace

# When fixes are combined, they are applied from the lowest `ORDER` to the highest. The default is 0.
# This fix is applied before the one in frame_loop.py, after which it would not recognise the layer.
ORDER = -1.5
_ADVICE = "This nn.MultiheadAttention stores every score, for weights that nothing reads. Pass it need_weights=False."
_LEGEND = comment("Add the last argument to the layer's call, and keep your others. y[0] is the output, as before.")
_CALL = "y = attention(q, k, v, need_weights={})"
# The second form still asks for the weights whenever the model may be training, and so leaves training as it was.
_CODE = Code(always=f"{_LEGEND}\n{_CALL.format(False)}", inference_only=f"{_LEGEND}\n{_CALL.format(MAY_BE_TRAINING)}")
# The position of `need_weights` among the arguments of the layer's forward pass.
_NEED_WEIGHTS = 4


def _returns_weights(step: Step) -> bool:
    is_attention = isinstance(step.function, AttentionLayer) and isinstance(step.function.layer, nn.MultiheadAttention)
    return is_attention and len(step.outputs) == 2


def _are_weights_used(step: Step, trace: Trace) -> bool:
    _, weights = step.outputs
    return bool(trace.readers[weights]) or weights in trace.outputs or weights in trace.used_outside


def _without_weights(step: Step) -> Step:
    outputs = step.outputs[:1]
    if len(step.args) > _NEED_WEIGHTS:
        return step.but(args=(*step.args[:_NEED_WEIGHTS], False, *step.args[_NEED_WEIGHTS + 1 :]), outputs=outputs)
    return step.but(kwargs=step.kwargs | {"need_weights": False}, outputs=outputs)


def edits(trace: Trace) -> Iterator[Edit]:
    for location, steps in by_line(filter(_returns_weights, trace.steps)).items():
        # The user's edit reaches every call of the line.
        if not any(_are_weights_used(step, trace) for step in steps):
            for step in steps:
                yield Edit(_ADVICE, _CODE, step, {step: [_without_weights(step)]}, key=location)
