"""Does framecost.measure agree with torch.utils.benchmark? Runs the two in alternation."""

import statistics

import torch
from torch.utils.benchmark import Timer

import framecost

PAIRS = 10


def torch_ms(module: torch.nn.Module, clip: torch.Tensor) -> float:
    timer = Timer("module(clip)", globals={"module": module, "clip": clip}, num_threads=torch.get_num_threads())
    with torch.no_grad():
        return 1000 * timer.blocked_autorange(min_run_time=1.2).median


def main() -> None:
    clip = torch.randn(1, 3, 8, 112, 112)
    modules = {name: framecost.create(name) for name in ("fusion-early", "shift", "attention-joint")}
    for name, module in (modules | {"one pooling layer": torch.nn.AvgPool3d(2)}).items():
        module.eval()
        ratios = [framecost.measure(module, clip).latency_ms / torch_ms(module, clip) for _ in range(PAIRS)]
        print(f"{name}: {statistics.median(ratios) - 1:+.1%} (pairs from {min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    main()
