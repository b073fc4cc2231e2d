"""Does sparse attention take at most twice the time that its share of the blocks predicts?

Run it on a quiet machine: python benchmarks/sparse_attention.py [--frames 64] [--size 224] [--device cuda] [MODEL ...]
It times the attention of one ViT block, with every copy that it makes but without its two projections. The prediction
is the time of fused dense attention, multiplied by the sparse one's share of its macs. It exits with 1 on a miss.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import framecost
from framecost.bench.host.memory import keep_pages

TARGET = 2
DENSE = "attention-joint"
SPARSE = ["attention-tile", "attention-radial", "attention-chunk-causal"]


class Projected(nn.Module):
    """Stands in for the projection to queries, keys and values, with a result that was made beforehand."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.result = result

    def forward(self, x: Tensor) -> Tensor:
        return self.result.view(*x.shape[:-1], -1)


def bare_attention(name: str, arguments: argparse.Namespace) -> tuple[nn.Module, Tensor]:
    """The attention of a model's first block without its projections, and tokens of the shape that it takes."""
    network = framecost.create(name, frames=arguments.frames, size=arguments.size, backbone=arguments.backbone)
    frames = arguments.frames
    tokens = (1 + frames * network.patches,) if name == DENSE else (frames, 1 + network.patches)
    x = torch.randn(1, *tokens, network.num_features)
    attention = network.blocks[0].attn
    dtype = getattr(torch, arguments.dtype)
    attention.qkv = Projected(attention.qkv(x).to(arguments.device, dtype))
    attention.proj = nn.Identity()
    return attention.to(arguments.device), x.to(arguments.device, dtype)


def milliseconds(attention: nn.Module, x: Tensor, clock: Callable[[], float]) -> float:
    start = clock()
    attention(x)
    if x.is_cuda:
        torch.cuda.synchronize()
    return 1000 * (clock() - start)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=SPARSE)
    parser.add_argument("--frames", type=int, default=64)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--backbone", default="vit-s16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; set OMP_NUM_THREADS=1 with it")
    arguments = parser.parse_args()
    # As when framecost times a model, freed memory is used again, so that page faults are no part of a time.
    keep_pages()
    clock = time.process_time if arguments.cpu_time else time.perf_counter

    calls = {name: bare_attention(name, arguments) for name in [DENSE, *arguments.models]}
    macs = {name: framecost.count(*call).macs for name, call in calls.items()}
    # The models take turns, so that the machine's drift reaches all alike. The first round only warms them up.
    rounds = [{name: milliseconds(*call, clock) for name, call in calls.items()} for _ in range(1 + arguments.repeats)]
    times = {name: statistics.median(each[name] for each in rounds[1:]) for name in calls}

    print(f"{arguments.frames} frames of {arguments.size} on {arguments.device}, {torch.get_num_threads()} threads")
    print(f"{DENSE:24} {times[DENSE]:8.1f} ms")
    misses = 0
    for name in arguments.models:
        share = macs[name] / macs[DENSE]
        excess = times[name] / (share * times[DENSE])
        misses += excess > TARGET
        print(f"{name:24} {times[name]:8.1f} ms for {share:5.1%} of the macs: {excess:.2f} times the prediction")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
