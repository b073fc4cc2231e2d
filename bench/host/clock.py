"""A GPU's clock frequency, and whether it is throttled, which means lowered by heat or a lack of power."""

from typing import NamedTuple

# NVIDIA's management library gives the reasons for a lowered clock as a bit mask. This bit means that the GPU has
# reached its power cap, the most power that it is allowed to draw.
_POWER_CAP = 0x4
# These bits always count as throttling. They are a slowdown by the hardware, overheating as found by the driver,
# overheating as found by the hardware, and an emergency signal from the power supply.
_FAULTS = 0x8 | 0x20 | 0x40 | 0x80
# A GPU under full load usually runs at its power cap, a little below its top clock. That is its normal speed. So the
# cap counts as throttling only below this share of the default clock. NVIDIA's benchmarking library, nvbench,
# uses the same limit.
_LOWEST_NORMAL_SHARE = 0.75


class Clock(NamedTuple):
    mhz: float
    is_throttled: bool


def clock_from(mhz: float, default_mhz: float | None, reasons: int | None) -> Clock:
    """Decide whether a clock of `mhz` is throttled. The other arguments are None if the GPU does not report them."""
    if reasons is None:
        return Clock(mhz, False)
    is_low = default_mhz is not None and mhz < _LOWEST_NORMAL_SHARE * default_mhz
    return Clock(mhz, bool(reasons & _FAULTS) or (is_low and bool(reasons & _POWER_CAP)))
