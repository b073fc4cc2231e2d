"""What each operator costs, from shapes: its macs, forward and backward, or the bytes that it moves.

Operators are named "namespace::name", as torch's dispatcher names them, and "aten" is torch's own namespace. Keys such
as "self", "mat1" and "hx" are the names of arguments in an operator's schema. "mkldnn" is torch's name for oneDNN, its
library of CPU kernels, and "miopen" is AMD's counterpart of cuDNN.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any

from torch import Tag, Tensor, nn

from framecost.bench.counting.flex_attention import (
    FLEX_ATTENTION,
    FLEX_ATTENTION_BACKWARD,
    flex_backward_macs,
    flex_macs,
)
from framecost.bench.counting.quantised import QUANTISED_PRODUCTS, only_converts, product_macs
from framecost.bench.workload.call import tensors_in
from framecost.errors import InputError

# A formula is given an operator's arguments, under the names in torch's schema for that operator, and its result.
# It returns the macs, or None if it does not cover those arguments.
Formula = Callable[[dict[str, Any], Any], int | None]


def _product(left: str) -> Formula:
    """Make the formula of a matrix product whose left factor is the argument named `left`.

    Each element of the result is a dot product along that factor's last axis.
    """
    return lambda arguments, result: int(result.numel() * arguments[left].shape[-1])


def _convolution(*, transposed: bool | None = False) -> Formula:
    """Make the formula of a convolution. With `transposed=None`, the operator's argument of that name decides."""

    def formula(arguments: dict[str, Any], result: Tensor) -> int:
        is_transposed = arguments["transposed"] if transposed is None else transposed
        # A convolution applies one filter for each element of its result. A transposed convolution applies one for each
        # element of its input.
        filtered = _first_argument(arguments) if is_transposed else result
        return int(filtered.numel() * prod(arguments["weight"].shape[1:]))

    return formula


def attention(arguments: dict[str, Any], result: Any) -> int:
    """The macs of attention's scores and weighted sums, for inputs shaped (..., tokens, width)."""
    query = arguments["query"]
    key = arguments["key"]
    value = arguments["value"]
    return int(prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))


def _multi_head_products(arguments: dict[str, Any], result: Any) -> int:
    """The macs of the scores and weighted sums in a fused layer. An encoder layer's `src` is its query and its key."""
    query = arguments["src" if "src" in arguments else "query"]
    key = arguments["src" if "src" in arguments else "key"]
    # Each of the two products has one mac for each element of the query and each token of the key.
    return int(2 * query.numel() * key.shape[-2])


def _multi_head_attention(arguments: dict[str, Any], result: Any) -> int:
    """The macs of fused nn.MultiheadAttention.

    Beside attention itself, it projects the query, the key, the value, and an output of the query's size.
    """
    projected = 2 * arguments["query"].numel() + arguments["key"].numel() + arguments["value"].numel()
    return int(projected * arguments["embed_dim"] + _multi_head_products(arguments, result))


def _encoder_layer(arguments: dict[str, Any], result: Any) -> int:
    """The macs of a fused nn.TransformerEncoderLayer: its projections, its feed-forward layers and its attention."""
    weights = [arguments[name] for name in ("qkv_weight", "proj_weight", "ffn_weight_1", "ffn_weight_2")]
    return _dense_layer_macs(arguments["src"], weights) + _multi_head_products(arguments, result)


def macs_of_parts(layer: nn.Module, result: Any, own_macs: int) -> dict[nn.Module, int]:
    """Split the macs of torch's attention or fused encoder layer among the layers inside it that it never calls."""
    if isinstance(layer, nn.MultiheadAttention):
        return {layer.out_proj: _dense_layer_macs(result[0], [layer.out_proj.weight])}
    if not isinstance(layer, nn.TransformerEncoderLayer):
        return {}
    dense = (layer.self_attn.out_proj, layer.linear1, layer.linear2)
    parts: dict[nn.Module, int] = {part: _dense_layer_macs(result, [part.weight]) for part in dense}
    parts[layer.self_attn] = own_macs - sum(parts.values())
    return parts


def _dense_layer_macs(rows: Tensor, weights: Sequence[Tensor]) -> int:
    """The macs of applying each weight matrix to each step or token in `rows`. Weights with one axis are biases."""
    return prod(rows.shape[:-1]) * sum(weight.numel() for weight in weights if weight.dim() == 2)


def _trilinear(arguments: dict[str, Any], result: Tensor) -> int | None:
    """The macs of nn.Bilinear as torch runs it: one input times each matrix, then a dot product with the other."""
    # The `expand` arguments list the axes that are inserted into each of the three factors. nn.Bilinear passes these
    # values, and any other use of the operator has no formula.
    if (arguments["expand1"], arguments["expand2"], arguments["expand3"]) != ([1, 3], [0], [1, 2]):
        return None
    # The second factor, "i2", is the layer's weight.
    _, first_width, second_width = arguments["i2"].shape
    return int(result.numel() * (first_width + 1) * second_width)


def _first_argument(arguments: dict[str, Any]) -> Any:
    return next(iter(arguments.values()))


def _quantised_convolution(arguments: dict[str, Any], result: Tensor) -> int:
    """The macs of a quantised convolution, whose packed weight also says whether it is transposed."""
    packed = arguments["packed_weight"]
    filtered = _first_argument(arguments) if packed.transpose() else result
    # Unpacking gives the weight and then the bias.
    weight = packed.unpack()[0]
    return int(filtered.numel() * prod(weight.shape[1:]))


def _quantised_recurrence(gates: int) -> Formula:
    """Make the formula of a quantised recurrent layer or cell. `gates` is 4 for an LSTM, 3 for a GRU, and otherwise 1.

    The weights are packed and show no shape, so their size is worked out from the input and the hidden state.
    """

    def formula(arguments: dict[str, Any], result: Any) -> int:
        sequence = _first_argument(arguments)
        # An LSTM's state is a pair, whose first member is the hidden state.
        state = arguments["hx"] if isinstance(arguments["hx"], Tensor) else arguments["hx"][0]
        hidden = state.shape[-1]
        directions = 2 if arguments.get("bidirectional") else 1
        later_layers = arguments.get("num_layers", 1) - 1
        input_widths = [sequence.shape[-1]] + [directions * hidden] * later_layers
        macs_per_step = directions * gates * hidden * sum(width + hidden for width in input_widths)
        return int(prod(sequence.shape[:-1]) * macs_per_step)

    return formula


def _same_formula(names: str, formula: Formula, namespace: str = "aten") -> dict[str, Formula]:
    """Map each operator in `names`, which are separated by white space, to one formula."""
    return {f"{namespace}::{name}": formula for name in names.split()}


_QUANTISED_FORMULAS = {
    **dict.fromkeys(QUANTISED_PRODUCTS, product_macs),
    **_same_formula(
        """linear linear_relu linear_leaky_relu linear_tanh linear_dynamic linear_relu_dynamic linear_dynamic_fp16
        linear_relu_dynamic_fp16 matmul""",
        lambda arguments, result: result.numel() * _first_argument(arguments).shape[-1],
        "quantized",
    ),
    **_same_formula(
        """conv1d conv2d conv3d conv1d_relu conv2d_relu conv3d_relu conv2d_add conv2d_add_relu conv1d_dynamic
        conv2d_dynamic conv3d_dynamic conv_transpose1d conv_transpose2d conv_transpose3d conv_transpose1d_dynamic
        conv_transpose2d_dynamic conv_transpose3d_dynamic""",
        _quantised_convolution,
        "quantized",
    ),
    **_same_formula("quantized_lstm", _quantised_recurrence(4)),
    **_same_formula("quantized_gru", _quantised_recurrence(3)),
    **_same_formula("quantized_lstm_cell_dynamic", _quantised_recurrence(4), "quantized"),
    **_same_formula("quantized_gru_cell_dynamic", _quantised_recurrence(3), "quantized"),
    **_same_formula(
        "quantized_rnn_relu_cell_dynamic quantized_rnn_tanh_cell_dynamic", _quantised_recurrence(1), "quantized"
    ),
}


# The kernels that run scaled_dot_product_attention or flex_attention as a single operator.
_FUSED_ATTENTION = _same_formula(
    """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps""",
    attention,
) | {FLEX_ATTENTION: flex_macs}
# These count only attention's own two products, the scores and the weighted sums, and leave out any projections.
ATTENTION_FORMULAS = _FUSED_ATTENTION | _same_formula(
    "_native_multi_head_attention _transformer_encoder_layer_fwd", _multi_head_products
)
FORWARD_FORMULAS: dict[str, Formula] = {
    **_same_formula("mm bmm mv dot vdot mkldnn_linear", _product("self")),
    **_same_formula("addmm addmm_ _addmm_activation", _product("mat1")),
    **_same_formula("addmv addmv_", _product("mat")),
    **_same_formula("baddbmm baddbmm_", _product("batch1")),
    **_same_formula("addbmm addbmm_", lambda arguments, _: arguments["batch1"].numel() * arguments["batch2"].shape[-1]),
    # This adds an outer product, which has one mac for each element.
    **_same_formula("addr addr_", lambda arguments, result: result.numel()),
    **_same_formula("linear", _product("input")),
    **_same_formula("_trilinear", _trilinear),
    **_same_formula("convolution _convolution convolution_overrideable", _convolution(transposed=None)),
    **_same_formula(
        """mkldnn_convolution cudnn_convolution cudnn_convolution_relu cudnn_convolution_add_relu
        miopen_convolution _mps_convolution _slow_conv2d_forward slow_conv3d_forward""",
        _convolution(),
    ),
    **_same_formula("cudnn_convolution_transpose miopen_convolution_transpose", _convolution(transposed=True)),
    # This is a 1D convolution on (time, batch, channels). Its weight is (kernel, input channels, output channels).
    **_same_formula("conv_tbc", lambda arguments, result: result.numel() * prod(arguments["weight"].shape[:2])),
    # "weight0" multiplies the input, and "weight1" the hidden state.
    **_same_formula(
        "mkldnn_rnn_layer",
        lambda arguments, _: _dense_layer_macs(arguments["input"], [arguments["weight0"], arguments["weight1"]]),
    ),
    **_same_formula(
        "_cudnn_rnn miopen_rnn", lambda arguments, _: _dense_layer_macs(arguments["input"], arguments["weight"])
    ),
    **_same_formula("_lstm_mps", lambda arguments, _: _dense_layer_macs(arguments["input"], arguments["params"])),
    **_same_formula("_native_multi_head_attention", _multi_head_attention),
    **_same_formula("_transformer_encoder_layer_fwd", _encoder_layer),
    **_FUSED_ATTENTION,
    **_QUANTISED_FORMULAS,
    # A deformable convolution also interpolates its input at learnt offsets, and interpolation has no macs.
    "torchvision::deform_conv2d": _convolution(),
    # oneDNN fuses these layers with a pointwise function, such as a ReLU. "W" is the weight.
    **dict.fromkeys(
        ["mkldnn::_convolution_pointwise", "mkldnn::_convolution_pointwise_", "mkldnn::_linear_pointwise"],
        lambda arguments, result: result.numel() * prod(arguments["W"].shape[1:]),
    ),
}

# The names of torch's operators that hold convolutions, matrix products, Fourier transforms or linear algebra.
# The lookarounds leave out harmless names such as convert, upsample_bilinear2d, resolve_conj and sqrt.
_NAMES_OF_PRODUCTS = re.compile(
    r"conv(?!ert)|mm(_|$)|matmul|(?<![a-z])(tri)?linear(?!\dd)|attention|rnn|lstm|gru|fft_[cr]2|dot|mv_?$"
    r"|[cp]dist|euclidean|linalg_(?!vector_norm|cross|check|_powsum)|(?<!re)solve|cholesky|(?<!s)qr|affine_grid"
)
# These match the pattern above, but only apply a recurrent cell's gates or rearrange weights.
_MISLEADING_NAMES = re.compile(r"_thnn_fused_|flatten_weight|mkldnn_reorder")
# Operators in these namespaces ask about a tensor, mark a profile or communicate between processes. None has macs.
BOOKKEEPING_NAMESPACES = ("prim", "profiler", "c10d", "_c10d_functional")
# In these namespaces, an operator's name tells whether it multiplies. An operator from elsewhere could do anything.
_KNOWN_NAMESPACES = ("aten", "quantized", "quantized_decomposed", "torchvision")


@cache
def may_have_macs(operator: str) -> bool:
    """Whether an operator without a formula could hide a convolution or a matrix product."""
    namespace, _, name = operator.partition("::")
    if namespace in _KNOWN_NAMESPACES:
        return bool(_NAMES_OF_PRODUCTS.search(name)) and not _MISLEADING_NAMES.search(name)
    if only_converts(operator):
        return False
    # oneDNN's "reorder" operators only convert weights to its own memory layout.
    return not operator.startswith("mkldnn::_reorder") and namespace not in BOOKKEEPING_NAMESPACES


# Operators whose names start like this allocate a tensor without filling it, or make views that torch does not mark as
# views.
_NO_DATA_PREFIXES = ("aten::empty", "aten::new_empty", "aten::_unsafe_view", "aten::_reshape_alias", "aten::unsafe_")


def touches_no_values(name: str, operator: Any) -> bool:
    """Whether an operator reads and writes no values, as one that makes a view or allocates an empty tensor."""
    if getattr(operator, "is_view", False) or Tag.inplace_view in getattr(operator, "tags", ()):
        return True
    return name.startswith(_NO_DATA_PREFIXES) or name.partition("::")[0] in BOOKKEEPING_NAMESPACES


def elementwise_ops(arguments: dict[str, Any], result: Any) -> int:
    """One operation for each element of an operator's largest operand or result, if it gives a tensor at all."""
    results = tensors_in(result)
    return max(tensor.numel() for tensor in (*tensors_in(arguments), *results)) if results else 0


def _convolution_backward(arguments: dict[str, Any], result: Any) -> int:
    """The macs of the gradients. The input's and the weight's each repeat every product of the forward pass."""
    filtered = arguments["input"] if arguments["transposed"] else arguments["grad_output"]
    # The mask says which gradients are computed: the input's, the weight's and the bias's. The last has no macs.
    gradients = sum(arguments["output_mask"][:2])
    return int(filtered.numel() * prod(arguments["weight"].shape[1:]) * gradients)


def _recurrent_backward(weights: str) -> Formula:
    """Make the formula of a recurrent layer's gradients: twice its forward macs. `weights` is an argument's name."""
    return lambda arguments, result: 2 * _dense_layer_macs(arguments["input"], arguments[weights])


# Matrix products need no formula here. Autograd runs their gradients as products, which FORWARD_FORMULAS covers.
BACKWARD_FORMULAS: dict[str, Formula] = {
    **_same_formula("convolution_backward convolution_backward_overrideable", _convolution_backward),
    # Each of attention's two products has two gradients. Scores that a fused kernel recomputes are not counted.
    **_same_formula(
        """_scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_flash_attention_backward
        _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward""",
        lambda arguments, result: 2 * attention(arguments, result),
    ),
    FLEX_ATTENTION_BACKWARD: flex_backward_macs,
    # This operator numbers the two weights from 1, where the forward operator numbers them from 0.
    **_same_formula(
        "mkldnn_rnn_layer_backward",
        lambda arguments, _: 2 * _dense_layer_macs(arguments["input"], [arguments["weight1"], arguments["weight2"]]),
    ),
    **_same_formula("_cudnn_rnn_backward miopen_rnn_backward", _recurrent_backward("weight")),
    **_same_formula("lstm_mps_backward", _recurrent_backward("params")),
    "torchvision::_deform_conv2d_backward": lambda arguments, _: (
        2 * arguments["grad"].numel() * prod(arguments["weight"].shape[1:])
    ),
}


# The formulas that users have given to `register_formula`.
USER_OPERATOR_FORMULAS: dict[str, Callable[..., int]] = {}
USER_MODULE_FORMULAS: dict[type[nn.Module], Callable[..., int]] = {}


def register_formula(target: str | type[nn.Module], macs: Callable[..., int]) -> None:
    """Give the macs of an operator, named "namespace::name", or of a module class.

    `macs` gets the operator's arguments, or the module and then its arguments. It may read shapes only.
    A module's formula replaces the macs of everything that runs inside it.
    """
    if isinstance(target, str) and "::" in target:
        USER_OPERATOR_FORMULAS[target] = macs
    elif isinstance(target, type) and issubclass(target, nn.Module):
        USER_MODULE_FORMULAS[target] = macs
    else:
        raise InputError(f'Cannot give {target!r} a formula. Name an operator as "namespace::name", or a module class.')


def apply_formula(formula: Callable[..., int], name: str, *args: Any, **kwargs: Any) -> int:
    """Call a user's or a layer's formula, and check its result. `name` names the operator or layer, for an error."""
    macs = formula(*args, **kwargs)
    if not isinstance(macs, int | float) or macs < 0 or macs != int(macs):
        raise InputError(f"The formula for {name} returned {macs!r}. Return a whole number of macs.")
    return int(macs)


def bytes_written(value: Any) -> int:
    """The size of a value's tensors, as it would be if every element were written out."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(value))


def bytes_read(value: Any) -> int:
    """The size of a value's tensors. A broadcast one is read once, however often it is repeated."""

    def elements_read(tensor: Tensor) -> int:
        # A tensor in oneDNN's layout has no strides, and is never broadcast.
        strides = (1,) * tensor.dim() if tensor.is_mkldnn else tensor.stride()
        # An axis with a stride of 0 is broadcast, and is left out unless it is empty.
        return prod(size for size, stride in zip(tensor.shape, strides, strict=True) if stride or not size)

    return sum(elements_read(tensor) * tensor.element_size() for tensor in tensors_in(value))


def _fill_bytes(arguments: dict[str, Any], result: Any) -> int:
    """The bytes of an operator that writes its result and reads nothing."""
    return bytes_written(result)


def _copy_bytes(arguments: dict[str, Any], result: Any) -> int:
    """The bytes of an operator that reads all its inputs and writes all its result."""
    return bytes_read([value for name, value in arguments.items() if name != "out"]) + bytes_written(result)


def _overwrite_bytes(arguments: dict[str, Any], result: Any) -> int:
    """The bytes of a copy into an existing tensor, whose old values are not read."""
    return bytes_read(arguments["src"]) + bytes_written(result)


def _gather_bytes(arguments: dict[str, Any], result: Any) -> int:
    """The bytes of indexing: it reads the indices, and reads and writes only the chosen elements."""
    return bytes_read([arguments.get("index"), arguments.get("indices")]) + 2 * bytes_written(result)


def _scatter_bytes(arguments: dict[str, Any], result: Any) -> int:
    """The bytes of assigning by index: it reads the indices and the new values, and writes only those values."""
    values = [arguments.get(name) for name in ("source", "src", "values")]
    return bytes_read([arguments.get("index"), arguments.get("indices"), values]) + bytes_written(values)


_OPERATORS_BY_MOVEMENT_FORMULA: dict[Callable[[dict[str, Any], Any], int], str] = {
    _fill_bytes: "zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full zero_ fill_ fill",
    _copy_bytes: """clone _to_copy cat stack roll flip rot90 repeat constant_pad_nd
        reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d pixel_shuffle pixel_unshuffle channel_shuffle im2col
        slice_scatter select_scatter index_put index_copy slice_backward select_backward""",
    _overwrite_bytes: "copy_ copy",
    _gather_bytes: """index _unsafe_index index_select gather take embedding narrow_copy slice_copy select_copy
        permute_copy transpose_copy""",
    _scatter_bytes: "index_put_ _index_put_impl_ index_copy_ scatter_",
}
# The operators that only fill, copy or rearrange data, each with the formula for the bytes that it reads and writes.
MOVEMENT_FORMULAS = {
    f"aten::{name}": formula for formula, names in _OPERATORS_BY_MOVEMENT_FORMULA.items() for name in names.split()
}


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor has a plain shape and strides to count from. Sparse and nested tensors do not."""
    return not tensor.is_nested and str(tensor.layout) in ("torch.strided", "torch._mkldnn")
