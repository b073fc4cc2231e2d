"""The fields that a video-language model adds to a record. Such a model reads a clip and a prompt, and writes text.

A `Measurement` is a group of a record's fields, and `Strict` is a pydantic model that refuses unknown fields.
"""

from typing import Any, Self

from framecost.bench.records.case import Strict
from framecost.bench.records.measurement import Interval, Measurement


class StageCost(Strict):
    """The cost of one part of a video-language model."""

    macs: int | None = None
    latency_ms: float | None = None


class PartCosts(Measurement):
    """The costs of a video-language model's parts: "vision", "connector" and "language".

    The connector turns the vision encoder's features into tokens for the language model.

    `stages` holds each part's cost under the part's name.
    """

    stages: dict[str, StageCost] | None = None

    def adding(self, *others: Measurement) -> Self:
        """A copy that also has the other measurements' fields.

        Counting gives each part's macs and timing gives its latency. Both must survive, so the parts are merged field
        by field.
        """
        merged: dict[str, StageCost] = {}
        for measurement in (self, *others):
            stages = getattr(measurement, "stages", None)
            if stages is None:
                continue
            for name, cost in stages.items():
                merged[name] = merged.get(name, cost).but(**cost.model_dump(exclude_none=True))
        combined = super().adding(*others)
        return combined.but(stages=merged) if merged else combined

    def call_times_scaled(self, factor: float) -> dict[str, Any]:
        """The new values of a record's fields if every call took `factor` times as long. Each part's time scales."""
        if self.stages is None:
            return super().call_times_scaled(factor) | {"stages": None}
        stages = {}
        for name, cost in self.stages.items():
            stages[name] = cost if cost.latency_ms is None else cost.but(latency_ms=factor * cost.latency_ms)
        return super().call_times_scaled(factor) | {"stages": stages}

    def call_times_withheld(self) -> dict[str, Any]:
        """The new values of a record's fields when a doubt withholds its latency. Each part keeps only its macs."""
        stages = None
        if self.stages is not None:
            stages = {name: cost.but(latency_ms=None) for name, cost in self.stages.items()}
        return super().call_times_withheld() | {"stages": stages}


class PromptCounts(PartCosts):
    """The number of tokens in the whole prompt, the size of their key-value cache, and its growth per new token."""

    tokens: int | None = None
    cache_bytes: int | None = None
    cache_bytes_per_token: int | None = None


class TokenCosts(Measurement):
    """The mean time to generate each token after the first, its 95% interval, and the peak memory at the last token."""

    token_ms: float | None = None
    token_interval_ms: Interval | None = None
    token_memory_mb: float | None = None
