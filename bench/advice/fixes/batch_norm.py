"""Fold a batch norm into the convolution before it, as the tuned path does."""

from collections import defaultdict
from collections.abc import Iterator

from framecost.bench.advice.fixes import Convolution, Edit, convolution_in
from framecost.bench.advice.trace import Step, Trace, Value
from framecost.models.tuning.tune import folded_weights

# First, while the convolutions are still plain ones.
ORDER = -2
_WHAT = (
    "For inference, fold each batch norm into the convolution before it: conv = torch.nn.utils.fuse_conv_bn_eval(conv, "
    "norm), with nn.Identity() in the norm's place. Keep any activation that the norm holds."
)
_ARGUMENTS = ("running_mean", "running_var", "weight", "bias")


def _pairs(trace: Trace) -> Iterator[tuple[Step, Step, Convolution, tuple[Value | None, ...]]]:
    """Each convolution that only a batch norm reads, with that norm and the weights of both."""
    for norm in trace.steps:
        if norm.name != "batch_norm" or norm.function.__module__ != "torch.nn.functional" or norm.given(5, "training"):
            continue
        step = trace.maker.get(norm.inputs[0])
        if step and (given := convolution_in(step, trace)) and trace.only_reader(norm.inputs[0]):
            values = (given.weight, given.bias, *(norm.given(at, name) for at, name in enumerate(_ARGUMENTS, 1)))
            if all(value is None or value.held is not None for value in values):
                yield step, norm, given, values


def edits(trace: Trace) -> Iterator[Edit]:
    # A layer in a loop keeps one weight, so that the loop can still be batched.
    by_weights = defaultdict(list)
    for step, norm, given, values in _pairs(trace):
        by_weights[values].append((step, norm, given))
    for values, pairs in by_weights.items():
        # Folding by hand would also change any other use of either layer.
        own = {step for pair in pairs for step in pair[:2]}
        if not all(own.issuperset(trace.readers[value]) for value in values if value):
            continue
        tensors = [value.held if value else None for value in values]
        folded = [Value(each) for each in folded_weights(tensors, pairs[0][1].given(7, "eps", 1e-5))]
        for step, norm, given in pairs:
            both = step.instead(step.function, given.input, *folded, *given[3:], outputs=norm.outputs)
            yield Edit(_WHAT, norm, {step: [both], norm: []})
