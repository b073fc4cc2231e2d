"""The Python code that a piece of advice prints, for the user to paste into the model.

Where a fix can, it runs those same lines in the edited trace, so that what is printed is what was checked and timed.
The code holds none of the user's source. It reads names such as `x`, which a comment explains, and assigns to `y`.
"""

import math
import textwrap
from collections.abc import Sequence
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# A model in eval mode may still be differentiated, as when it is fine-tuned with its batch norms frozen.
MAY_BE_TRAINING = "self.training or torch.is_grad_enabled()"
# A comment of this width fits a terminal of 80 columns, where code is indented.
_COMMENT_WIDTH = 76


class Code(NamedTuple):
    """The two forms in which an edit can be printed."""

    # This form acts in training too, so it must be checked there. It is None if the edit can never suit training.
    always: str | None
    # This form leaves training as it was.
    inference_only: str


def comment(text: str) -> str:
    return textwrap.fill(text, _COMMENT_WIDTH, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False)


def indented(lines: str, levels: int = 1) -> str:
    return textwrap.indent(lines, "    " * levels)


def literal(value: object) -> str:
    """Write a value as Python. An infinite number has no literal of its own."""
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)


def shared_literal(values: Sequence[object], otherwise: str) -> str:
    """Write a setting that has one of `values` in each call of a line. If they differ, write `otherwise`."""
    return literal(values[0]) if all(value == values[0] for value in values) else otherwise


def replacing_lines(legend: str, lines: str, unedited: str = "y = ...  # Keep your own code here.") -> Code:
    """Code that takes the place of some lines of a forward pass. `legend` explains the names in it.

    `unedited` is what training runs, if the edit is for inference only.
    """
    guarded = f"if {MAY_BE_TRAINING}:\n{indented(unedited)}\nelse:\n{indented(lines)}"
    return Code(always=f"{comment(legend)}\n{lines}", inference_only=f"{comment(legend)}\n{guarded}")


def replacing_layer(name: str, base: str, unsuited: str, lines: str, setup: str = "") -> Code:
    """A subclass of the layer `base`, whose forward pass runs `setup` and then `lines`.

    One line of a model often builds many layers. So the class acts as its base where the condition `unsuited` holds.
    """
    legend = comment(f"Use this class in place of {base}. It takes the same arguments and checkpoints.")

    def with_conditions(*conditions: str) -> str:
        fallbacks = [f"if {condition}:\n    return super().forward(x)" for condition in conditions]
        body = "\n".join(filter(None, [*fallbacks, setup, lines, "return y"]))
        return f"{legend}\nclass {name}({base}):\n    def forward(self, x):\n{indented(body, levels=2)}"

    return Code(always=with_conditions(unsuited), inference_only=with_conditions(MAY_BE_TRAINING, unsuited))


def changing_model(legend: str, lines: str, *, suits_training: bool) -> Code:
    """Code that changes the layers of a finished `model`. For inference only, it changes a copy."""
    copying = "import copy\n\nmodel = copy.deepcopy(model).eval()"
    on_a_copy = f"{comment(f'{legend} Run this on the trained model. Train and save only the original.')}\n{copying}"
    return Code(
        always=f"{comment(legend)}\n{lines}" if suits_training else None, inference_only=f"{on_a_copy}\n{lines}"
    )


@cache
def _compiled(lines: str) -> CodeType:
    return compile(lines, "<advice>", "exec")


def run_lines(lines: str, **names: Any) -> Tensor:
    """Run printed lines with some names bound, and return their `y`."""
    namespace = {"torch": torch, "F": nn.functional, **names}
    exec(_compiled(lines), namespace)
    result: Tensor = namespace["y"]
    return result
