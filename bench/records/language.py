"""The fields that a video-language model adds to a record."""

from typing import Any, Self

from framecost.bench.records.case import Strict
from framecost.bench.records.measurement import Interval, Measurement


class StageCost(Strict):
    """The cost of one part of a video-language model."""

    macs: int | None = None
    latency_ms: float | None = None


class Staged(Measurement):
    """The costs of a video-language model's parts: "vision", "connector" and "language".

    The connector turns the vision encoder's features into tokens for the language model.

    Counting gives each part's macs and timing gives its latency, so `adding` merges the parts field by field.
    """

    stages: dict[str, StageCost] | None = None

    def adding(self, *others: Measurement) -> Self:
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
        if self.stages is None:
            return super().call_times_scaled(factor) | {"stages": None}
        stages = {}
        for name, cost in self.stages.items():
            stages[name] = cost if cost.latency_ms is None else cost.but(latency_ms=factor * cost.latency_ms)
        return super().call_times_scaled(factor) | {"stages": stages}

    def call_times_withheld(self) -> dict[str, Any]:
        stages = None
        if self.stages is not None:
            stages = {name: cost.but(latency_ms=None) for name, cost in self.stages.items()}
        return super().call_times_withheld() | {"stages": stages}


class PromptCounts(Staged):
    """The number of tokens in the whole prompt, the size of their key-value cache, and its growth per new token."""

    tokens: int | None = None
    cache_bytes: int | None = None
    cache_bytes_per_token: int | None = None


class Generated(Measurement):
    """The mean time to generate each token after the first, its interval, and the peak memory at the last token."""

    token_ms: float | None = None
    token_interval_ms: Interval | None = None
    token_memory_mb: float | None = None
