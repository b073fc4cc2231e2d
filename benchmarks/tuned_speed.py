"""The tuned path, timed in alternation with the plain model.

python benchmarks/tuned_speed.py tsm          # tsm-r50: plain, tuned and compiled
python benchmarks/tuned_speed.py entries      # every entry, or those that globs after it name
"""

import sys
from statistics import geometric_mean

from framecost.bench.counting.cases import count_case
from framecost.bench.planning.cases import Request, cases_for
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.rounds import Round
from framecost.models.registry import select


def fail(case, failure):
    sys.exit(f"{case.model}: {failure.cause}")


def race(baseline, variants, effort):
    """Yields each variant's ratio to the baseline."""
    timed = Round(dict.fromkeys(variants, baseline), effort).run(on_failure=fail)
    macs = count_case(baseline).macs
    for case in variants:
        row = timed[case]
        low, high = row.ratio_interval
        ceiling = macs / row.latency_ms / 1e6 / row.ceiling_gmacs_per_s
        name = f"{case.model} {case.optimize}"
        print(
            f"{name:30} {timed[baseline].latency_ms:7.1f} -> {row.latency_ms:7.1f} ms   "
            f"{row.latency_ratio:.3f} ({low:.3f}-{high:.3f})   "
            f"{ceiling:.0%} of {row.ceiling_gmacs_per_s:.0f} GMAC/s",
            flush=True,
        )
        yield row.latency_ratio


def cases(*patterns):
    return cases_for(select(patterns), Request(device="cpu"))


if __name__ == "__main__":
    if sys.argv[1] == "tsm":
        (tsm,) = cases("tsm-r50")
        list(
            race(tsm, [tsm.but(optimize=way) for way in ("tuned", "compile")], Effort(5, 2, 0.01, 75, max_processes=16))
        )
    else:
        ratios = {}
        for case in cases(*sys.argv[2:] or "*"):
            (ratios[case.model],) = race(case, [case.but(optimize="tuned")], Effort(3, 0.5, 0.05, 3))
        convolutional = [ratio for name, ratio in ratios.items() if not name.startswith(("attention", "timesformer"))]
        print(
            f"Slowest: {max(ratios.values()):.3f}. Geometric mean, convolutional: {geometric_mean(convolutional):.3f}"
        )
