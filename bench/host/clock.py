"""A GPU's clock frequency, and whether it is throttled, which means lowered by heat or a lack of power."""

from typing import NamedTuple

# These are bits of the reasons that NVIDIA's management library gives for a lowered clock.
_POWER_CAP = 0x4
# The hardware's own slowdown, two kinds of overheating, and the power supply's brake.
_FAULTS = 0x8 | 0x20 | 0x40 | 0x80
# A GPU under full load usually runs at its power cap, a little below its top clock. That is its normal speed. So the
# cap counts as throttling only below this share of the default clock. NVIDIA's nvbench uses the same limit.
_LOWEST_NORMAL_SHARE = 0.75


class Clock(NamedTuple):
    mhz: float
    is_throttled: bool


def clock_from(mhz: float, default_mhz: float | None, reasons: int | None) -> Clock:
    """Judge a reading of the clock. The default clock and the reasons are None where the GPU does not tell them."""
    if reasons is None:
        return Clock(mhz, False)
    is_low = default_mhz is not None and mhz < _LOWEST_NORMAL_SHARE * default_mhz
    return Clock(mhz, bool(reasons & _FAULTS) or (is_low and bool(reasons & _POWER_CAP)))
