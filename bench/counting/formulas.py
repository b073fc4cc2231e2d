"""What each operator costs, from shapes: its macs, forward and backward, or the bytes that it moves."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any

from torch import Tag, Tensor, nn

from framecost.bench.workload.call import tensors_in
from framecost.errors import InputError

# A formula gets the operator's arguments by their schema names, and its result. None means that it cannot tell.
Formula = Callable[[dict[str, Any], Any], int | None]


def _product(left: str) -> Formula:
    """The formula of a matrix product: a dot product along the `left` factor's last axis for each result."""
    return lambda given, result: int(result.numel() * given[left].shape[-1])


def _convolution(*, transposed: bool | None = False) -> Formula:
    def formula(given: dict[str, Any], result: Tensor) -> int:
        backwards = given["transposed"] if transposed is None else transposed
        positions = _first(given) if backwards else result
        return int(positions.numel() * prod(given["weight"].shape[1:]))

    return formula


def attention(given: dict[str, Any], result: Any) -> int:
    """Scores and weighted sums, for inputs shaped (..., tokens, width)."""
    query, key, value = given["query"], given["key"], given["value"]
    return int(prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))


def _multi_head_products(given: dict[str, Any], result: Any) -> int:
    query, key = (given["src"],) * 2 if "src" in given else (given["query"], given["key"])
    return int(2 * query.numel() * key.shape[-2])


def _multi_head_attention(given: dict[str, Any], result: Any) -> int:
    projected = 2 * given["query"].numel() + given["key"].numel() + given["value"].numel()
    return int(projected * given["embed_dim"] + _multi_head_products(given, result))


def _encoder_layer(given: dict[str, Any], result: Any) -> int:
    weights = [given[name] for name in ("qkv_weight", "proj_weight", "ffn_weight_1", "ffn_weight_2")]
    return once_per_row(given["src"], weights) + _multi_head_products(given, result)


def once_per_row(rows: Tensor, weights: Sequence[Tensor]) -> int:
    """The macs of applying every weight matrix once to every step or token. Vectors are biases."""
    return prod(rows.shape[:-1]) * sum(weight.numel() for weight in weights if weight.dim() == 2)


def _trilinear(given: dict[str, Any], result: Tensor) -> int | None:
    """The macs of nn.Bilinear as torch runs it: x1 times each matrix, then a dot product with x2."""
    if (given["expand1"], given["expand2"], given["expand3"]) != ([1, 3], [0], [1, 2]):
        return None
    _, left, right = given["i2"].shape
    return int(result.numel() * (left + 1) * right)


def _first(given: dict[str, Any]) -> Any:
    return next(iter(given.values()))


def _quantised_convolution(given: dict[str, Any], result: Tensor) -> int:
    packed = given["packed_weight"]
    positions = _first(given) if packed.transpose() else result
    return int(positions.numel() * prod(packed.unpack()[0].shape[1:]))


def _quantised_recurrence(gates: int) -> Formula:
    """The formula of a quantised recurrent layer or cell, whose packed weights' sizes follow from its state's."""

    def formula(given: dict[str, Any], result: Any) -> int:
        rows, state = _first(given), given["hx"] if isinstance(given["hx"], Tensor) else given["hx"][0]
        hidden, directions = state.shape[-1], 2 if given.get("bidirectional") else 1
        inputs = [rows.shape[-1], *[directions * hidden] * (given.get("num_layers", 1) - 1)]
        return int(prod(rows.shape[:-1]) * directions * gates * hidden * sum(width + hidden for width in inputs))

    return formula


def each(names: str, formula: Formula, namespace: str = "aten") -> dict[str, Formula]:
    return {f"{namespace}::{name}": formula for name in names.split()}


_QUANTISED_FORMULAS = {
    **each("_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu", _product("self")),
    **each(
        """linear linear_relu linear_leaky_relu linear_tanh linear_dynamic linear_relu_dynamic linear_dynamic_fp16
        linear_relu_dynamic_fp16 matmul""",
        lambda given, result: result.numel() * _first(given).shape[-1],
        "quantized",
    ),
    **each(
        """conv1d conv2d conv3d conv1d_relu conv2d_relu conv3d_relu conv2d_add conv2d_add_relu conv1d_dynamic
        conv2d_dynamic conv3d_dynamic conv_transpose1d conv_transpose2d conv_transpose3d conv_transpose1d_dynamic
        conv_transpose2d_dynamic conv_transpose3d_dynamic""",
        _quantised_convolution,
        "quantized",
    ),
    **each("quantized_lstm", _quantised_recurrence(4)),
    **each("quantized_gru", _quantised_recurrence(3)),
    **each("quantized_lstm_cell_dynamic", _quantised_recurrence(4), "quantized"),
    **each("quantized_gru_cell_dynamic", _quantised_recurrence(3), "quantized"),
    **each("quantized_rnn_relu_cell_dynamic quantized_rnn_tanh_cell_dynamic", _quantised_recurrence(1), "quantized"),
}


_FUSED_ATTENTION = each(
    """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps""",
    attention,
) | {"higher_order::flex_attention": attention}
# The query-key and weight-value products alone, without projections.
ATTENTION_FORMULAS = _FUSED_ATTENTION | each(
    "_native_multi_head_attention _transformer_encoder_layer_fwd", _multi_head_products
)
FORWARD_FORMULAS: dict[str, Formula] = {
    **each("mm bmm mv dot vdot _int_mm _scaled_mm mkldnn_linear", _product("self")),
    **each("addmm addmm_ _addmm_activation", _product("mat1")),
    **each("addmv addmv_", _product("mat")),
    **each("baddbmm baddbmm_", _product("batch1")),
    **each("addbmm addbmm_", lambda given, _: given["batch1"].numel() * given["batch2"].shape[-1]),
    **each("addr addr_", lambda given, result: result.numel()),
    **each("linear", _product("input")),
    **each("_trilinear", _trilinear),
    **each("convolution _convolution convolution_overrideable", _convolution(transposed=None)),
    **each(
        """mkldnn_convolution cudnn_convolution cudnn_convolution_relu cudnn_convolution_add_relu
        miopen_convolution _mps_convolution _slow_conv2d_forward slow_conv3d_forward""",
        _convolution(),
    ),
    **each("cudnn_convolution_transpose miopen_convolution_transpose", _convolution(transposed=True)),
    **each("conv_tbc", lambda given, result: result.numel() * prod(given["weight"].shape[:2])),
    **each("mkldnn_rnn_layer", lambda g, _: once_per_row(g["input"], [g["weight0"], g["weight1"]])),
    **each("_cudnn_rnn miopen_rnn", lambda given, _: once_per_row(given["input"], given["weight"])),
    **each("_lstm_mps", lambda given, _: once_per_row(given["input"], given["params"])),
    **each("_native_multi_head_attention", _multi_head_attention),
    **each("_transformer_encoder_layer_fwd", _encoder_layer),
    **_FUSED_ATTENTION,
    **_QUANTISED_FORMULAS,
    # Sampling at the offsets is interpolation, which has no macs.
    "torchvision::deform_conv2d": _convolution(),
    **dict.fromkeys(
        ["mkldnn::_convolution_pointwise", "mkldnn::_convolution_pointwise_", "mkldnn::_linear_pointwise"],
        lambda given, result: result.numel() * prod(given["W"].shape[1:]),
    ),
}

_MAY_MULTIPLY = re.compile(
    r"conv(?!ert)|mm(_|$)|matmul|(?<![a-z])(tri)?linear(?!\dd)|attention|rnn|lstm|gru|fft_[cr]2|dot|mv_?$"
    r"|[cp]dist|euclidean|linalg_(?!vector_norm|cross|check|_powsum)|(?<!re)solve|cholesky|(?<!s)qr|affine_grid"
)
_ONLY_SOUNDS_LIKE_IT = re.compile(r"_thnn_fused_|flatten_weight|mkldnn_reorder")
BOOKKEEPING_NAMESPACES = ("prim", "profiler", "c10d", "_c10d_functional")
# Their operators' names say what they do.
_TORCHS_NAMESPACES = ("aten", "quantized", "quantized_decomposed", "torchvision")


@cache
def may_multiply(operator: str) -> bool:
    """Whether an operator without a formula could hide a convolution or a matrix product."""
    namespace, _, name = operator.partition("::")
    if namespace in _TORCHS_NAMESPACES:
        return bool(_MAY_MULTIPLY.search(name)) and not _ONLY_SOUNDS_LIKE_IT.search(name)
    return not operator.startswith("mkldnn::_reorder") and namespace not in BOOKKEEPING_NAMESPACES


_TOUCH_NOTHING = ("aten::empty", "aten::new_empty", "aten::_unsafe_view", "aten::_reshape_alias", "aten::unsafe_")


def touches_nothing(name: str, operator: Any) -> bool:
    """Whether an operator only describes or reserves memory."""
    is_view = getattr(operator, "is_view", False) or Tag.inplace_view in getattr(operator, "tags", ())
    return is_view or name.startswith(_TOUCH_NOTHING) or name.partition("::")[0] in BOOKKEEPING_NAMESPACES


def elementwise_ops(given: dict[str, Any], result: Any) -> int:
    """One operation for each element of an operator's largest operand or result, if it gives a tensor at all."""
    results = tensors_in(result)
    return max(tensor.numel() for tensor in (*tensors_in(given), *results)) if results else 0


def _convolution_backward(given: dict[str, Any], result: Any) -> int:
    """The macs of the gradients. The input's and the weight's each repeat every product of the forward pass."""
    positions = given["input"] if given["transposed"] else given["grad_output"]
    return int(positions.numel() * prod(given["weight"].shape[1:]) * sum(given["output_mask"][:2]))


def _recurrent(weights: str) -> Formula:
    return lambda given, result: 2 * once_per_row(given["input"], given[weights])


# Matrix products need none: autograd runs their gradients as products.
BACKWARD_FORMULAS: dict[str, Formula] = {
    **each("convolution_backward convolution_backward_overrideable", _convolution_backward),
    # Two gradients for each of the two products. Scores that a fused kernel recomputes are not counted.
    **each(
        """_scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_flash_attention_backward
        _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward""",
        lambda given, result: 2 * attention(given, result),
    ),
    **each("mkldnn_rnn_layer_backward", lambda g, _: 2 * once_per_row(g["input"], [g["weight1"], g["weight2"]])),
    **each("_cudnn_rnn_backward miopen_rnn_backward", _recurrent("weight")),
    **each("lstm_mps_backward", _recurrent("params")),
    "torchvision::_deform_conv2d_backward": lambda g, _: 2 * g["grad"].numel() * prod(g["weight"].shape[1:]),
}


OPERATOR_FORMULAS: dict[str, Callable[..., int]] = {}
MODULE_FORMULAS: dict[type[nn.Module], Callable[..., int]] = {}


def register_formula(target: str | type[nn.Module], macs: Callable[..., int]) -> None:
    """Give the macs of an operator, named "namespace::name", or of a module class.

    `macs` gets the operator's arguments, or the module and then its arguments. It may read shapes only.
    A module's formula replaces the macs of everything that runs inside it.
    """
    if isinstance(target, str) and "::" in target:
        OPERATOR_FORMULAS[target] = macs
    elif isinstance(target, type) and issubclass(target, nn.Module):
        MODULE_FORMULAS[target] = macs
    else:
        raise InputError(f'Cannot give {target!r} a formula. Name an operator as "namespace::name", or a module class.')


def apply_formula(formula: Callable[..., int], name: str, *args: Any, **kwargs: Any) -> int:
    macs = formula(*args, **kwargs)
    if not isinstance(macs, int | float) or macs < 0 or macs != int(macs):
        raise InputError(f"The formula for {name} returned {macs!r}. Return a whole number of macs.")
    return int(macs)


def bytes_written(value: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(value))


def bytes_read(value: Any) -> int:
    """The size of a value's tensors. A broadcast one is read once, however often it is repeated."""

    def elements(tensor: Tensor) -> int:
        strides = (1,) * tensor.dim() if tensor.is_mkldnn else tensor.stride()
        return prod(size for size, stride in zip(tensor.shape, strides, strict=True) if stride or not size)

    return sum(elements(tensor) * tensor.element_size() for tensor in tensors_in(value))


def _fills(given: dict[str, Any], result: Any) -> int:
    return bytes_written(result)


def _reads_everything(given: dict[str, Any], result: Any) -> int:
    return bytes_read([value for name, value in given.items() if name != "out"]) + bytes_written(result)


def _overwrites(given: dict[str, Any], result: Any) -> int:
    return bytes_read(given["src"]) + bytes_written(result)


def _gathers(given: dict[str, Any], result: Any) -> int:
    """The bytes that indexing moves: only the chosen elements are read, beside their indices."""
    return bytes_read([given.get("index"), given.get("indices")]) + 2 * bytes_written(result)


def _scatters(given: dict[str, Any], result: Any) -> int:
    values = [given.get(name) for name in ("source", "src", "values")]
    return bytes_read([given.get("index"), given.get("indices"), values]) + bytes_written(values)


_OPERATORS: dict[Callable[[dict[str, Any], Any], int], str] = {
    _fills: "zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full zero_ fill_ fill",
    _reads_everything: """clone _to_copy cat stack roll flip rot90 repeat constant_pad_nd
        reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d pixel_shuffle pixel_unshuffle channel_shuffle im2col
        slice_scatter select_scatter index_put index_copy slice_backward select_backward""",
    _overwrites: "copy_ copy",
    _gathers: """index _unsafe_index index_select gather take embedding narrow_copy slice_copy select_copy
        permute_copy transpose_copy""",
    _scatters: "index_put_ _index_put_impl_ index_copy_ scatter_",
}
MOVEMENT_FORMULAS = {f"aten::{name}": formula for formula, names in _OPERATORS.items() for name in names.split()}


def is_dense(tensor: Tensor) -> bool:
    """Whether it has plain shapes and strides to count from, as sparse and nested tensors do not."""
    return not tensor.is_nested and str(tensor.layout) in ("torch.strided", "torch._mkldnn")
