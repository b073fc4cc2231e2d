"""The fields of a video-language model."""

from typing import Any, Self

from framecost.bench.records.case import Strict
from framecost.bench.records.measurement import Interval, Measurement


class StageCost(Strict):
    macs: int | None = None
    latency_ms: float | None = None


class Staged(Measurement):
    """For a video-language model: `vision`, `connector` and `language`. Counting and timing each add their part."""

    stages: dict[str, StageCost] | None = None

    def adding(self, *others: Measurement) -> Self:
        merged: dict[str, StageCost] = {}
        for each in (self, *others):
            for name, cost in (getattr(each, "stages", None) or {}).items():
                merged[name] = merged.get(name, cost).but(**cost.model_dump(exclude_none=True))
        return super().adding(*others).but(**{"stages": merged} if merged else {})

    def call_times_scaled(self, factor: float) -> dict[str, Any]:
        stages = self.stages and {
            name: cost.but(latency_ms=cost.latency_ms and factor * cost.latency_ms)
            for name, cost in self.stages.items()
        }
        return super().call_times_scaled(factor) | {"stages": stages}

    def call_times_withheld(self) -> dict[str, Any]:
        stages = self.stages and {name: cost.but(latency_ms=None) for name, cost in self.stages.items()}
        return super().call_times_withheld() | {"stages": stages}


class PromptCounts(Staged):
    """The tokens of the whole prompt, and the size of their keys and values."""

    tokens: int | None = None
    cache_bytes: int | None = None
    cache_bytes_per_token: int | None = None


class Generated(Measurement):
    """The mean time of a token after the first, and the peak memory while the last is generated."""

    token_ms: float | None = None
    token_interval_ms: Interval | None = None
    token_memory_mb: float | None = None
