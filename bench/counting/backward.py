"""Macs of the fused backward operators. Matrix products need none: autograd runs them as products."""

from math import prod
from typing import Any

from framecost.bench.counting.arithmetic import Formula, attention, each, once_per_row


def _convolution(given: dict[str, Any], result: Any) -> int:
    """The input's gradient and the weight's each repeat every product of the forward pass, groups included."""
    positions = given["input"] if given["transposed"] else given["grad_output"]
    return int(positions.numel() * prod(given["weight"].shape[1:]) * sum(given["output_mask"][:2]))


def _recurrent(weights: str) -> Formula:
    return lambda given, result: 2 * once_per_row(given["input"], given[weights])


BACKWARD_FORMULAS: dict[str, Formula] = {
    **each("convolution_backward convolution_backward_overrideable", _convolution),
    # Two gradients for each of the two products. Scores that a fused kernel recomputes are not counted.
    **each(
        """_scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_flash_attention_backward
        _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward""",
        lambda given, result: 2 * attention(given, result),
    ),
    **each("mkldnn_rnn_layer_backward", lambda g, _: 2 * once_per_row(g["input"], [g["weight1"], g["weight2"]])),
    **each("_cudnn_rnn_backward miopen_rnn_backward", _recurrent("weight")),
    **each("lstm_mps_backward", _recurrent("params")),
}
