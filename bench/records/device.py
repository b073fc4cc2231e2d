"""The fields that only a case on a GPU has."""

from typing import Any

from framecost.bench.records.measurement import Interval, Measurement

# A call is launch-bound if the GPU is idle for more than this share of the call.
_MOST_IDLE_SHARE = 0.2


def is_launch_bound(device_ms: float, latency_ms: float) -> bool:
    return device_ms < (1 - _MOST_IDLE_SHARE) * latency_ms


class DeviceTime(Measurement):
    """The time in which a GPU is at work during one call, and the GPU's state while the calls were timed."""

    device_ms: float | None = None
    # The device time divided by the baseline's, and that ratio's 95% interval.
    device_ratio: float | None = None
    device_interval: Interval | None = None
    launch_bound: bool | None = None
    # The median of the GPU's clock rate, which is read after each turn.
    gpu_clock_mhz: float | None = None
    # The share of the turns after which the GPU was slowed down by heat or for lack of power.
    throttled_share: float | None = None

    def call_times_withheld(self) -> dict[str, Any]:
        """The new values of a record's fields when a doubt withholds its latency. The device time is withheld too."""
        withheld = dict.fromkeys(("device_ms", "device_ratio", "device_interval", "launch_bound"))
        return super().call_times_withheld() | withheld
