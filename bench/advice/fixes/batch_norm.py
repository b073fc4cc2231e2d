"""Fold a batch norm into the convolution before it, as `--optimize tuned` does.

A `Value` stands for one tensor of the trace. A tensor that is neither an input nor computed by the call, such as a
weight, is held in its value's `captured`. `trace.producer` has the step that outputs each value. An `Edit` takes the
advice, its code, the step whose line the advice points to, and a map from old steps to their replacements.

`trace.readers` has the steps that take each value as an input. `trace.only_reader` gives the step that reads a value,
or None if the value has any other use. `step.argument` finds an argument by its position or its name, with a default.
`step.with_call(f, *args)` copies a step, so that it calls `f(*args)` instead.
"""

from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from framecost.bench.advice.fixes import Convolution, Edit, convolution_in
from framecost.bench.advice.snippets import changing_model, indented
from framecost.bench.advice.trace import Step, Trace, Value
from framecost.models.tuning.tune import folded_weights

# When fixes are combined, they are applied from the lowest `ORDER` to the highest. The default is 0.
# This fix is applied before those that replace convolutions with other functions, which it would not recognise.
ORDER = -2
_ADVICE = "In a copy of the model for inference, fold each batch norm into the convolution before it."
# Each norm is replaced by its child layers. torch's own norms have none, but those of the timm library have a dropout
# and an activation, which must stay.
_LINES = """for conv_name, norm_name in [
{pairs}
]:
    conv, norm = model.get_submodule(conv_name), model.get_submodule(norm_name)
    model.set_submodule(conv_name, torch.nn.utils.fuse_conv_bn_eval(conv, norm))
    model.set_submodule(norm_name, nn.Sequential(*norm.children()))"""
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


def _is_replaceable_norm(layer: nn.Module) -> bool:
    """Whether a layer does nothing but normalise, and then call its children."""
    return type(layer).forward is nn.BatchNorm2d.forward or list(dict(layer.named_children())) == ["drop", "act"]


def _layer_names(trace: Trace) -> dict[int, list[str]]:
    """All the names of each convolution by the id of its weight, and of each norm by the id of its running mean."""
    names = defaultdict(list)
    assert trace.model is not None
    for name, layer in trace.model.named_modules(remove_duplicate=False):
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            names[id(layer.weight)].append(name)
        elif _is_replaceable_norm(layer):
            names[id(getattr(layer, "running_mean", None))].append(name)
    return names


def edits(trace: Trace) -> Iterator[Edit]:
    # A layer in a loop runs several times. All its steps get the same folded weight, because the fix in frame_loop.py
    # batches only steps that share their weights.
    by_weights = defaultdict(list)
    for conv_step, norm_step, conv, weights in _foldable_pairs(trace):
        by_weights[weights].append((conv_step, norm_step, conv))
    names = _layer_names(trace)
    name_pairs: list[tuple[str, str]] = []
    replacements: dict[Step, dict[Step, list[Step]]] = {}
    for weights, uses in by_weights.items():
        # When the user folds a norm, the weights change for every use of the two layers. So nothing is folded if
        # a step outside these pairs also reads one of the weights.
        paired_steps = {step for conv_step, norm_step, _ in uses for step in (conv_step, norm_step)}
        if not all(paired_steps.issuperset(trace.readers[weight]) for weight in weights if weight is not None):
            continue
        tensors = [None if weight is None else weight.captured for weight in weights]
        conv_weight, _, running_mean, *_ = tensors
        conv_names = names[id(conv_weight)]
        norm_names = names[id(running_mean)]
        # The printed code replaces each layer by its name. A layer with a second name would stay in use under that one.
        if running_mean is None or len(conv_names) != 1 or len(norm_names) != 1:
            continue
        name_pairs.append((conv_names[0], norm_names[0]))
        _, first_norm, _ = uses[0]
        eps = first_norm.argument(7, "eps", default=1e-5)
        weight, bias = (Value(captured=tensor) for tensor in folded_weights(tensors, eps))
        for conv_step, norm_step, conv in uses:
            arguments = conv._replace(weight=weight, bias=bias)
            folded = conv_step.with_call(conv_step.function, *arguments, outputs=norm_step.outputs)
            replacements[norm_step] = {conv_step: [folded], norm_step: []}
    pairs = indented("\n".join(f"{pair!r}," for pair in name_pairs))
    # This is the code that the user pastes, under a comment that explains its names.
    code = changing_model(legend="model is your model.", lines=_LINES.format(pairs=pairs), suits_training=False)
    for norm_step, replaced in replacements.items():
        yield Edit(_ADVICE, code, norm_step, replaced)
