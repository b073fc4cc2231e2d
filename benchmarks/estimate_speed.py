"""How long does `framecost count MODEL --gpu` take, from start to exit, for each registered model?

Run it on a quiet machine: python benchmarks/estimate_speed.py [--mode train] [--gpu rtx4090] [PATTERN ...]
It exits with 1 if a model fails, or takes longer than the target.
"""

import argparse
import json
import subprocess
import sys
import time

import psutil

from framecost.models.registry import select

TARGET_S = 15
MODES = {"inference": [], "train": ["--mode", "train", "--optimizer", "adamw", "--dtype", "bfloat16"]}
# This model has a batch norm after a linear layer, which torch cannot train on one clip.
NEEDS_TWO_CLIPS = {("c3d-bn", "train")}


def busy_seconds() -> float:
    """The processor time that the whole machine has used, which includes the command's workers."""
    times = psutil.cpu_times()
    return times.user + times.system


def limits_in(record: dict) -> str:
    estimate = record["estimates"][0]
    return ", ".join(f"{name} {estimate[name]} ({cause})" for name, cause in estimate["limited_by"].items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--mode", choices=MODES, help="[default: both]")
    parser.add_argument("--gpu", default="rtx4090")
    arguments = parser.parse_args()
    seconds = {}
    failures = 0
    for entry in select(arguments.patterns):
        for mode in [arguments.mode] if arguments.mode else MODES:
            command = [sys.executable, "-m", "framecost", "count", entry.name, "--gpu", arguments.gpu, "--json"]
            if (entry.name, mode) in NEEDS_TWO_CLIPS:
                command += ["--batch", "2"]
            start = time.perf_counter()
            busy_before = busy_seconds()
            done = subprocess.run([*command, *MODES[mode]], capture_output=True, text=True, check=False)
            wall_s = seconds[entry.name, mode] = time.perf_counter() - start
            cpu_s = busy_seconds() - busy_before
            failures += done.returncode != 0
            outcome = done.stderr.strip().splitlines()[-1] if done.returncode else limits_in(json.loads(done.stdout))
            print(f"{entry.name:26} {mode:9} {wall_s:5.1f} s, {cpu_s:5.1f} s of CPU  {outcome}", flush=True)
    slowest = max(seconds, key=seconds.get)
    too_slow = sum(wall_s > TARGET_S for wall_s in seconds.values())
    print(f"slowest: {' in '.join(slowest)}, {seconds[slowest]:.1f} s. Over {TARGET_S} s: {too_slow} of {len(seconds)}")
    return int(too_slow + failures > 0)


if __name__ == "__main__":
    sys.exit(main())
