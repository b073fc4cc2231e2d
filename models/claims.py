"""Claims about a model, written as formulas that the harness can check."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from torch import nn

Value = int | float | str | bool | None


class Trial(Protocol):
    """One model at one setting. Each quantity is measured when a claim first asks for it."""

    @property
    def model(self) -> str: ...
    @property
    def frames(self) -> int: ...
    @property
    def patches(self) -> int: ...
    @property
    def options(self) -> Mapping[str, Any]: ...
    @property
    def module(self) -> nn.Module:
        """The network, with shapes but no weights."""

    @property
    def baseline(self) -> "Trial": ...
    @property
    def extra_params(self) -> int: ...
    @property
    def extra_macs(self) -> int: ...
    @property
    def extra_bytes_moved(self) -> int: ...
    @property
    def macs(self) -> int: ...
    @property
    def attention_macs(self) -> int: ...
    @property
    def order(self) -> str | None: ...
    @property
    def causal(self) -> bool | None: ...
    @property
    def receptive_field(self) -> int | str: ...

    def receptive_field_at(self, layer: str | None) -> int | str:
        """The field at a layer, or at the output for None."""

    def params_in(self, layer: str) -> int: ...
    def macs_in(self, layer: str) -> int: ...
    def other(self, model: str, **settings: Any) -> "Trial":
        """Another model on the same input and backbone, but for `settings`."""


Formula = Callable[[Trial], Value]


@dataclass(frozen=True)
class Claim:
    """`measured` stands in `relation` to `expected` at every combination of the values in `at`.

    `measured` is a formula, or the name of a quantity of `Trial`. `at` maps `frames`, `size`,
    `patches` or a model option to the values to try. `reason` explains a gap. If `gap` predicts
    measured minus expected, the reason is given only where that prediction is right.
    """

    says: str
    measured: str | Formula
    expected: Value | Formula
    at: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    relation: Literal["=", "<", ">"] = "="
    reason: str = ""
    gap: Formula | None = None


@dataclass(frozen=True)
class Growth:
    """How cost should grow. `amount(T, N)` is right up to a constant factor."""

    says: str
    amount: Callable[[float, float], float]


# The approaches in the article's table, with its names for them.
ARTICLE_ROWS = {
    "pool-avg": "Frame pooling",
    "lstm": "Recurrence",
    "fusion-early": "Early fusion",
    "conv1d": "1D convolution",
    "conv3d": "3D convolution",
    "two-stream": "Optical flow",
    "attention-divided": "Space-time attention",
    "shift": "Temporal shift",
}
LINEAR = Growth("Tc", lambda frames, patches: frames * patches)
LINEAR_IN_TOKENS = Growth("NT", LINEAR.amount)
WINDOW_GROWTH = Growth("products: window × TN²", lambda frames, patches: frames * patches**2)
JOINT_GROWTH = Growth("products: (NT)²", lambda frames, patches: (frames * patches) ** 2)
SEVERAL_LENGTHS = {"frames": (4, 8, 16)}
_PROBED_LENGTHS = {"frames": (4, 8)}


def body_macs(trial: Trial) -> int:
    """Macs without the classifier, which the article's formulas leave out."""
    return trial.macs - trial.macs_in("head")


def one_frame(trial: Trial) -> Trial:
    """The image classifier that the approach is built on."""
    return trial.other("pool-avg", frames=1)


def feature_width(trial: Trial) -> int:
    """The article's d."""
    return one_frame(trial).module.get_parameter("head.weight").shape[1]


def frame_macs(trial: Trial) -> int:
    """The article's c: the cost of the image network on one frame."""
    return body_macs(one_frame(trial))


def token_width(trial: Trial) -> int:
    """A ViT's D."""
    return trial.module.get_parameter("cls_token").shape[-1]


def vit_depth(trial: Trial) -> int:
    return len(list(trial.module.get_submodule("blocks").children()))


def altered_depth(trial: Trial) -> int:
    """How many of a ViT's blocks the approach alters."""
    return trial.options["blocks"] or vit_depth(trial)


def first_products(trial: Trial) -> int:
    """The macs of attention in a ViT's first block, without its projections."""
    return trial.macs_in("blocks.0.attn") - sum(trial.macs_in(f"blocks.0.attn.{name}") for name in ("qkv", "proj"))


def order_is(order: str) -> Claim:
    return Claim(f"order: {order}", "order", order, at=_PROBED_LENGTHS)


def field_is(says: str, frames: int | str = "whole clip") -> Claim:
    """Claim the receptive field of the last layer that has a time axis."""
    return Claim(says, "receptive_field", frames, at=_PROBED_LENGTHS)


def sees_whole_clip(says: str, layer: str | None = None) -> Claim:
    """Claim that a layer, or else the output, depends on the whole clip."""
    return Claim(says, lambda trial: trial.receptive_field_at(layer), "whole clip", at=_PROBED_LENGTHS)


CAUSAL = Claim("causal", "causal", True, at=_PROBED_LENGTHS)
NO_EXTRA_PARAMETERS = Claim("no extra parameters", "extra_params", 0, at=SEVERAL_LENGTHS)
COSTS_T_FRAMES = Claim(
    "computation is Tc", body_macs, lambda trial: trial.frames * frame_macs(trial), at=SEVERAL_LENGTHS
)
