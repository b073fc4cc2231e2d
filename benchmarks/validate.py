"""Check framecost on this machine's best device against independent instruments, and measure the paper-size table.

python benchmarks/validate.py            # every check; the table becomes a folder of the reference results
python benchmarks/validate.py --quick    # small frames and no compiler, and nothing is kept
python benchmarks/validate.py memory     # only these
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

# Each check runs in a process of its own, so it imports only the large libraries that it needs.
import framecost
from framecost.errors import suggest

ROOT = Path(__file__).resolve().parents[1]
DEVICE_TESTS = ["tests/bench/host", "tests/bench/optimizations/test_tuned.py", "tests/models/test_registry.py"]
MODELS = """
import torch
class Chain(torch.nn.Module):
    def forward(self, clip): return clip.exp().sin()
def chain(): return Chain()
def small(): return torch.nn.Sequential(torch.nn.Conv3d(3, 8, 3), torch.nn.BatchNorm3d(8), torch.nn.ReLU())
"""


def require(holds, found):
    print(found)
    if not holds:
        sys.exit(1)


def sweep(*words):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nets.py").write_text(MODELS)
        command = [sys.executable, "-m", "framecost", "run", *words, "--effort", "quick", "--json"]
        return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE).stdout)


def agree(device, other_ms, tolerance):
    """Our timer and another in alternation. The GPU gets enough work that launches do not matter."""
    import torch

    model, batch, size = ("shift", 8, 224) if device == "cuda" else ("fusion-early", 1, 64)
    module, clip = framecost.create(model).eval().to(device), torch.randn(batch, 3, 8, size, size, device=device)
    with torch.no_grad():
        ratio = median(framecost.measure(module, clip).latency_ms / other_ms(lambda: module(clip)) for _ in range(3))
    require(1 / tolerance < ratio < tolerance, f"Ours is {ratio:.3f} of it.")


def device_tests(device, quick):
    tests = [*DEVICE_TESTS, "-k", "cuda or gpu"] if device == "cuda" else ["tests/bench/host"]
    sys.exit(subprocess.run([sys.executable, "-m", "pytest", "-q", "-n", "0", *tests], cwd=ROOT).returncode)


def timer_against_torch(device, quick):
    import torch
    from torch.utils.benchmark import Timer

    def by_torch(call):
        timer = Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
        return 1000 * timer.blocked_autorange(min_run_time=0.5).median

    # Shared cores change their speed from one second to the next.
    agree(device, by_torch, 1.1 if device == "cuda" else 3 if quick else 1.3)


def timer_against_events(device, quick):
    import torch

    def by_events(call):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(21)]
        for event in events:
            call()
            event.record()
        torch.cuda.synchronize()
        return events[0].elapsed_time(events[-1]) / 20

    agree(device, by_events, 1.1)


def timer_against_triton(device, quick):
    from triton.testing import do_bench

    agree(device, lambda call: do_bench(call, rep=500, return_mode="median"), 1.1)


def memory(device, quick):
    """A clip, its exponential and that one's sine are alive at once. A graph also holds a copy of the clip."""
    rows = sweep("nets.py:chain", "--size", "256", "--optimize", "none,tuned")
    plain, tuned = (row["peak_memory_mb"] * 1e6 / (3 * 8 * 256**2 * 4) for row in rows)
    require(
        abs(plain - 3) < 0.1 and 2.9 < tuned < 5.1,
        f"Of 3 clips' memory, plain shows {plain:.2f}, and tuned {tuned:.2f}.",
    )


def memory_against_torch(device, quick):
    import torch

    from framecost.bench.host.devices import DEVICES

    (row,) = sweep("shift", "--size", "224")
    DEVICES[device].set_precision("float32")
    workspace_bytes = DEVICES[device].take_workspaces()
    module, clip = framecost.create("shift").eval().cuda(), torch.randn(1, 3, 8, 224, 224, device="cuda")
    with torch.no_grad():
        module(clip)
    ours, theirs = row["peak_memory_mb"], (torch.cuda.max_memory_allocated() - workspace_bytes) / 1e6
    require(abs(ours / theirs - 1) < 0.05, f"Ours is {ours:.1f} MB, and torch's {theirs:.1f} MB.")


def estimates(device, quick):
    """Our estimates for this GPU against its measurements. A GPU that we do not list needs FRAMECOST_GPU=FILE.toml."""
    import torch

    from framecost.bench.planning.gpus import gpus_named

    card, total_mib = torch.cuda.get_device_name(), torch.cuda.get_device_properties().total_memory / 2**20
    words = re.sub(r"(?<=rtx) |(?<=\d) (?=ti)", "", card.lower().replace("-", " ")).split()
    listed = (gpu for gpu in gpus_named(["all"]) if gpu.name.partition("-")[0] in words)
    name = os.environ.get("FRAMECOST_GPU") or next(
        (g.name for g in listed if abs(g.memory_mib / total_mib - 1) < 0.1), None
    )
    if name is None:
        require(False, f"There is no data sheet for the {card}. Name yours with FRAMECOST_GPU=FILE.toml.")
    axes = ["--batch", "4", "--size", "224", "--mode", "inference,train", "--dtype", "float32,autocast"]
    rows = sweep(
        "shift", "conv3d", "attention-divided", *axes, "--gpu", str(Path(name).resolve()) if ".toml" in name else name
    )
    errors, covered = [], []
    for row in rows:
        estimate = row["estimates"][0]
        errors.append(estimate["memory_mb"] / row["peak_memory_mb"] - 1)
        if span := estimate["latency_range"]:
            covered.append(span[0] <= row["latency_ms"] <= span[1])
        print(
            f"{row['model']} {row['mode']} {row['dtype']}: memory {errors[-1]:+.1%}, {row['latency_ms']} ms in {span}"
        )
    require(
        median(map(abs, errors)) < 0.1 and sum(covered) >= 0.75 * len(covered),
        f"Memory is off by {min(errors):+.1%} to {max(errors):+.1%}. Ranges cover {sum(covered)} of {len(covered)}.",
    )


def syncs_and_kernels(device, quick):
    """Our counts against torch's debug mode for syncs, and against its profiler."""
    tests = ["tests/bench/estimating/test_syncs.py", "-k", "cuda_reports or call_on_cuda"]
    sys.exit(subprocess.run([sys.executable, "-m", "pytest", "-q", "-n", "0", *tests], cwd=ROOT).returncode)


def precision(device, quick):
    rows = [row for row in sweep("conv3d", "--dtype", "float32,tf32") if row["status"] != "unsupported"]
    found = {row["dtype"]: (row["backend"]["matmul_tf32"], row["backend"]["cudnn_tf32"]) for row in rows}
    ceilings = [round(row["ceiling_gmacs_per_s"]) for row in rows]
    as_asked = all(flags == (dtype == "tf32",) * 2 for dtype, flags in found.items())
    require(
        as_asked and ceilings == sorted(ceilings), f"TF32 in products and convolutions: {found}. Ceilings: {ceilings}."
    )


def runtimes_and_modes(device, quick):
    from framecost.bench.optimizations import optimization_names

    optimizations = [name for name in optimization_names() if not (quick and name == "compile")]
    rows = sweep(
        "nets.py:small", "--size", "32", "--optimize", ",".join(optimizations), "--mode", "inference,train,stream"
    )
    refused = [row for row in rows if row["status"] != "ok" and (row["optimize"], row["mode"]) != ("tuned", "train")]
    failures = "".join(f" {row['optimize']}, {row['mode']}: {row['error']}" for row in refused)
    require(not refused and len(rows) == 3 * len(optimizations), f"{len(refused)} of {len(rows)} failed.{failures}")


def profile(device, quick):
    with tempfile.TemporaryDirectory() as folder:
        words = ["profile", "shift", "--size", "32" if quick else "224", "--effort", "quick", "--out", folder]
        subprocess.run([sys.executable, "-m", "framecost", *words], check=True)
        (row,) = framecost.load(folder).itertuples()
    counted = sum(part["macs"] for part in row.profile["parts"])
    require(counted == row.macs, f"Its parts have {counted:,} of {row.macs:,} macs.")


def paper_table(device, quick):
    import reference
    from reference_pages import write_pages

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) if quick else reference.machine_folder(device)
        small = ["pool-max", "--backbone", "resnet18", "--size", "32", "--effort", "quick"]
        reference.measure("paper", folder, device, *(small if quick else []))
        rows = framecost.load(folder / "paper")
    if not quick:
        write_pages()
    require((rows.latency_ms > 0).all(), f"{len(rows)} rows{'' if quick else f' are in {folder.relative_to(ROOT)}'}.")


CHECKS = {
    check.__name__.replace("_", "-"): check
    for check in (
        device_tests,
        timer_against_torch,
        timer_against_events,
        timer_against_triton,
        memory,
        memory_against_torch,
        estimates,
        syncs_and_kernels,
        precision,
        runtimes_and_modes,
        profile,
        paper_table,
    )
}
CUDA_ONLY = (timer_against_events, timer_against_triton, memory_against_torch, estimates, syncs_and_kernels, precision)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(CHECKS))
    parser.add_argument("--quick", action="store_true", help="small frames and no compiler, and nothing is kept")
    parser.add_argument("--here", nargs=2, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.here:
        name, device = asked.here
        return CHECKS[name](device, asked.quick)

    from framecost.bench.host.devices import resolve_device

    device, failed, quick = resolve_device(None), False, ["--quick"] if asked.quick else []
    for name in asked.checks:
        if name not in CHECKS:
            parser.error(f"No check is named {name!r}. {suggest(name, CHECKS)}")
    for name in asked.checks or CHECKS:
        # In a process of its own, so that a crash or a broken device ends only that check.
        command, start = [sys.executable, __file__, "--here", name, device, *quick], time.monotonic()
        if device != "cuda" and CHECKS[name] in CUDA_ONLY:
            print(f"skipped {name}: it needs CUDA.")
            continue
        done = subprocess.run(command, capture_output=True, text=True)
        *_, found = ["", *done.stdout.strip().splitlines()]
        print(
            f"{'FAILED ' if done.returncode else 'passed '} {name} ({time.monotonic() - start:.0f} s): {found}",
            flush=True,
        )
        if done.returncode:
            failed = True
            print(done.stdout[-2000:], done.stderr[-2000:], file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
