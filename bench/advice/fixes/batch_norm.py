"""Fold a batch norm into the convolution before it, as `--optimize tuned` does.

A `Value` stands for one tensor of the trace. A tensor that is neither an input nor computed by the call, such as a
weight, is held in its value's `captured`. `trace.producer` has the step that outputs each value. An `Edit` takes the
advice, the step whose line the advice points to, and a map from old steps to their replacements.
"""

from collections import defaultdict
from collections.abc import Iterator

from framecost.bench.advice.fixes import Convolution, Edit, convolution_in
from framecost.bench.advice.trace import Step, Trace, Value
from framecost.models.tuning.tune import folded_weights

# When fixes are combined, they are applied from the lowest `ORDER` to the highest. The default is 0.
# This fix is applied before those that replace convolutions with other functions, which it would not recognise.
ORDER = -2
_ADVICE = (
    "For inference, fold each batch norm into the convolution before it: conv = torch.nn.utils.fuse_conv_bn_eval(conv, "
    "norm), with nn.Identity() in the norm's place. Keep any activation that the norm holds."
)
# The arguments of F.batch_norm that follow its input.
_NORM_WEIGHTS = ("running_mean", "running_var", "weight", "bias")
# A convolution's weight and bias, and then its norm's `_NORM_WEIGHTS`.
_Weights = tuple[Value | None, ...]


def _is_inference_batch_norm(step: Step) -> bool:
    # torch.batch_norm has the same name as F.batch_norm, but takes its arguments in another order.
    is_functional = step.name == "batch_norm" and step.function.__module__ == "torch.nn.functional"
    return is_functional and not step.argument(5, "training")


def _foldable_pairs(trace: Trace) -> Iterator[tuple[Step, Step, Convolution, _Weights]]:
    """Find each convolution that only a batch norm reads, where the weights of both layers are stored tensors.

    Yields the convolution's step, the norm's step, the convolution's arguments, and the weights of both.
    """
    for norm_step in filter(_is_inference_batch_norm, trace.steps):
        conv_output = norm_step.inputs[0]
        conv_step = trace.producer.get(conv_output)
        conv = convolution_in(conv_step, trace)
        if conv_step is None or conv is None or trace.only_reader(conv_output) is None:
            continue
        norm_weights = [norm_step.argument(position, name) for position, name in enumerate(_NORM_WEIGHTS, 1)]
        weights = (conv.weight, conv.bias, *norm_weights)
        if all(weight is None or weight.captured is not None for weight in weights):
            yield conv_step, norm_step, conv, weights


def edits(trace: Trace) -> Iterator[Edit]:
    # A layer in a loop runs several times. All its steps get the same folded weight, because the fix in frame_loop.py
    # batches only steps that share their weights.
    by_weights = defaultdict(list)
    for conv_step, norm_step, conv, weights in _foldable_pairs(trace):
        by_weights[weights].append((conv_step, norm_step, conv))
    for weights, uses in by_weights.items():
        # When the user folds a norm, the weights change for every use of the two layers. So nothing is folded if
        # a step outside these pairs also reads one of the weights.
        paired_steps = {step for conv_step, norm_step, _ in uses for step in (conv_step, norm_step)}
        if not all(paired_steps.issuperset(trace.readers[weight]) for weight in weights if weight is not None):
            continue
        _, first_norm, _ = uses[0]
        tensors = [None if weight is None else weight.captured for weight in weights]
        weight, bias = map(Value, folded_weights(tensors, first_norm.argument(7, "eps", 1e-5)))
        for conv_step, norm_step, conv in uses:
            arguments = conv._replace(weight=weight, bias=bias)
            folded = conv_step.with_call(conv_step.function, *arguments, outputs=norm_step.outputs)
            yield Edit(_ADVICE, norm_step, {conv_step: [folded], norm_step: []})
