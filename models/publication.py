"""What has been printed: the article's table, and each paper's figures. Nothing here is measured."""

from collections.abc import Mapping
from dataclasses import dataclass, field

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


@dataclass(frozen=True)
class Publication:
    """What a paper says about its model. Printed figures are text, since their digits show how they were rounded.

    `checked_against` is an independent implementation with the same counts; without one the network is a reconstruction
    from the paper. `views` are clips and crops at test time. `note` explains a known difference.
    """

    source: str
    params_m: str | None = None
    gmacs: str | None = None
    views: tuple[int, int] | None = None
    checked_against: str | None = None
    note: str = ""
    accuracies: Mapping[str, float] = field(default_factory=dict)
