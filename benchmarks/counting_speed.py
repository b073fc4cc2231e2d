"""How fast is the shape-only count: for every entry, as frames grow, and beside plain fvcore?"""

import resource
import statistics
import time

import torch
from fvcore.nn import FlopCountAnalysis

import framecost
from framecost.bench.counting.cases import count_case
from framecost.bench.planning.cases import Request, cases_for
from framecost.models.registry import select


def seconds(call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def count_seconds(name: str, **request) -> float:
    (case,) = cases_for(select([name]), Request(device="cpu", **request))
    return seconds(lambda: count_case(case))


def main() -> None:
    count_seconds("fusion-early")  # finishes torch's lazy imports
    slowest = max((count_seconds(entry.name), entry.name) for entry in select(["*"]))
    print(f"slowest entry: {slowest[1]}, {slowest[0]:.2f} s")
    for size in (112, 448, 1792):
        elapsed = count_seconds("timesformer-divided", frames=96, size=size)
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
        print(f"timesformer-divided at 96 x {size}: {elapsed:.2f} s, process peak {peak_mb:.0f} MB")

    network, clip = framecost.create("tsn-r50").eval(), torch.zeros(1, 3, 32, 224, 224)
    pairs = []
    for _ in range(3):
        ours = seconds(lambda: framecost.count(network, clip))
        pairs.append((ours, seconds(FlopCountAnalysis(network, clip).unsupported_ops_warnings(False).total)))
    ours, theirs = (statistics.median(column) for column in zip(*pairs, strict=True))
    print(f"ResNet-50 at T=32: {ours:.2f} s, fvcore {theirs:.1f} s, {theirs / ours:.0f} times faster")


if __name__ == "__main__":
    main()
