"""Does framecost.measure agree with torch.utils.benchmark? Runs the two in alternation."""

import math
import statistics

import torch
from torch.utils.benchmark import Timer

import framecost

ROUNDS = 10


def torch_ms(module: torch.nn.Module, clip: torch.Tensor) -> float:
    timer = Timer("module(clip)", globals={"module": module, "clip": clip}, num_threads=torch.get_num_threads())
    with torch.no_grad():
        return 1000 * timer.blocked_autorange(min_run_time=1.2).median


def main() -> None:
    clip = torch.randn(1, 3, 8, 112, 112)
    modules = {name: framecost.create(name) for name in ("fusion-early", "shift", "attention-joint")}
    for name, module in (modules | {"one pooling layer": torch.nn.AvgPool3d(2)}).items():
        module.eval()
        logs = []
        for _ in range(ROUNDS):
            first = framecost.measure(module, clip).latency_ms
            theirs = torch_ms(module, clip) * torch_ms(module, clip)
            logs.append(math.log(first * framecost.measure(module, clip).latency_ms / theirs) / 2)
        margin = 2 * statistics.stdev(logs) / math.sqrt(ROUNDS)
        print(f"{name}: {math.expm1(statistics.mean(logs)):+.1%} ± {margin:.1%}")


if __name__ == "__main__":
    main()
