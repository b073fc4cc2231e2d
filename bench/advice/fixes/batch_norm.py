"""Fold a batch norm into the convolution before it, as the tuned path does."""

from collections.abc import Iterator

from framecost.bench.advice.fixes import Edit, convolution_in
from framecost.bench.advice.trace import Trace, Value
from framecost.models.tuning.tune import folded_weights

# First, while the convolutions are still plain ones.
ORDER = -2
_WHAT = (
    "For inference, fold each batch norm into the convolution before it: conv = torch.nn.utils.fuse_conv_bn_eval(conv, "
    "norm), with nn.Identity() in the norm's place. Keep any activation that the norm holds."
)
_ARGUMENTS = ("running_mean", "running_var", "weight", "bias")


def edits(trace: Trace) -> Iterator[Edit]:
    # A layer in a loop keeps one weight, so that the loop can still be batched.
    folded: dict[tuple[Value | None, ...], tuple[Value, Value]] = {}
    for norm in trace.steps:
        if norm.name != "batch_norm" or norm.function.__module__ != "torch.nn.functional" or norm.given(5, "training"):
            continue
        step = trace.maker.get(norm.inputs[0])
        if not (step and (given := convolution_in(step, trace)) and trace.only_reader(norm.inputs[0])):
            continue
        values = (given.weight, given.bias, *(norm.given(at, name) for at, name in enumerate(_ARGUMENTS, 1)))
        if all(value is None or value.held is not None for value in values):
            if values not in folded:
                weight, bias = folded_weights(
                    [each.held if each else None for each in values], norm.given(7, "eps", 1e-5)
                )
                folded[values] = Value(weight), Value(bias)
            both = step.instead(step.function, given.input, *folded[values], *given[3:], outputs=norm.outputs)
            yield Edit(_WHAT, norm, {step: [both], norm: []})
