"""Find the batch that fills a device, for --batch fill."""

from statistics import median

from framecost.axes import LARGEST_BATCH
from framecost.bench.host.user_code import is_out_of_memory
from framecost.bench.records.case import Case
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.timing.stopwatch import Sampler

# A batch fills the device if doubling it gains less than this factor in clips a second.
_LEAST_GAIN = 1.05
# The two batches are timed in alternation, so many times and for at least so long each.
_COMPARISONS = 5
_COMPARISON_S = 0.03


def _warm_sampler(case: Case) -> Sampler:
    """Build the case and warm it up. The sampler's `samples_ms(seconds)` then times its calls for that long."""
    ready = ReadyWorkload.built(case)
    # This hands the model to its runtime, and makes the sampler.
    ready.prepare()
    ready.warm_up()
    return ready.sampler


def _gain(smaller: Sampler, doubled: Sampler) -> float:
    """The clips a second of a doubled batch over those of the smaller one."""
    gains = []
    for _ in range(_COMPARISONS):
        smaller_ms = median(smaller.samples_ms(_COMPARISON_S))
        gains.append(2 * smaller_ms / median(doubled.samples_ms(_COMPARISON_S)))
    return median(gains)


def filling_batch(case: Case, largest: int = LARGEST_BATCH) -> int:
    """The smallest power of two, up to `largest`, that doubling makes hardly faster per clip. This runs in a worker."""
    batch = 1
    sampler = _warm_sampler(case.but(batch=batch))
    while 2 * batch <= largest:
        try:
            doubled = _warm_sampler(case.but(batch=2 * batch))
            if _gain(sampler, doubled) < _LEAST_GAIN:
                break
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            break
        batch *= 2
        sampler = doubled
    return batch
