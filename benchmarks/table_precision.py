"""How fast, narrow and trustworthy the ratios are. Name the checks to run, or none for all.

python benchmarks/table_precision.py table jumps coverage surroundings planted slicing copies
"""

import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, chdir, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from scripted_rounds import OURS, SLICED, covers

import framecost
from framecost.bench.planning.cases import Request, cases_for
from framecost.bench.planning.presets import SMALL_BATCH, SMALL_SIZE
from framecost.bench.records.statistics import half_width, ratio_from_logs
from framecost.bench.timing import timed_case
from framecost.bench.timing.effort import EFFORTS
from framecost.bench.timing.rounds import Round
from framecost.bench.timing.turns import Runner, alternate
from framecost.bench.workers.terms import Limits
from framecost.bench.workers.worker import Worker
from framecost.models.registry import select

TABLES, WHOLE_CALLS_S, PROCESSES_PER_TABLE = 5, 600, 3
COPIES = 40
SIMULATED_ROUNDS = 2000
# It works in bursts, on more memory than a cache holds.
LOAD = """
import numpy, random, time
block = numpy.ones(8_000_000)
while True:
    for _ in range(random.randrange(1, 40)):
        block *= 1
    time.sleep(random.random() / 5)
"""
PLANTED = """
import time, framecost, torch
class Slowed(torch.nn.Module):
    def __init__(self, share, spared_calls, clock):
        super().__init__()
        self.network, self.calls = framecost.create("pool-avg"), 0
        for layer in self.network.modules():
            if not list(layer.children()):
                layer.forward = self.slowed(layer.forward, share, spared_calls, clock)
    def slowed(self, plain, share, spared_calls, clock):
        def forward(x):
            start = clock()
            result = plain(x)
            end = start + (1 + share * (self.calls % 5 >= spared_calls)) * (clock() - start)
            while clock() < end:
                pass
            return result
        return forward
    def forward(self, clip):
        self.calls += 1
        return self.network(clip)
def plain(): return Slowed(0, 0, time.{clock})
def every_layer(): return Slowed(0.05, 0, time.{clock})
def four_of_five(): return Slowed(0.05, 1, time.{clock})
"""


def command(*words):
    """The records of a new run by model, and the seconds that it took."""
    out, start = tempfile.mkdtemp(dir="."), time.perf_counter()
    subprocess.run([sys.executable, "-m", "framecost", *words, "--out", out], check=True, capture_output=True)
    return framecost.load(out).set_index("model"), time.perf_counter() - start


def describe(row):
    return f"{row.latency_ratio:.4f} ±{half_width(row.ratio_interval):.2%} by {row.ratio_method}"


@contextmanager
def warm_workers(models):
    """A fresh worker for each model, on the default table's input."""
    with ExitStack() as stack:
        workers = {}
        for case in cases_for(select(random.sample(models, len(models))), Request(device="cpu")):
            worker = workers[case.model] = stack.enter_context(Worker(case.threads, Limits()))
            worker.call(timed_case.build, case.but(size=SMALL_SIZE, batch=SMALL_BATCH))
            worker.call(timed_case.warm_up, "", False)
            worker.pause()
        yield workers


def whole_calls(baselines, seconds):
    """Each model's log ratios of uninterrupted calls on the wall clock, each between two of its baseline's.

    Each timed call directly follows an untimed one, as in a plain loop. A worker's first call after a pause is slower.
    """
    logs = defaultdict(list)
    with warm_workers([*baselines, *set(baselines.values())]) as workers:

        def log_ms(model):
            return np.log(workers[model].run_for(None, timed_case.uninterrupted_ms))

        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for baseline in set(baselines.values()):
                models, before = [model for model in baselines if baselines[model] == baseline], log_ms(baseline)
                for model in random.sample(models, len(models)):
                    own, after = log_ms(model), log_ms(baseline)
                    logs[model].append(own - (before + after) / 2)
                    before = after
    return logs


def table():
    """Five default tables, with ten minutes of whole calls between them to check their intervals against."""
    tables, logs = [], defaultdict(list)
    for _ in range(TABLES):
        rows, seconds = command("table")
        widths = rows.ratio_interval.map(half_width)
        gap = rows.latency_ratio["attention-joint"] - rows.latency_ratio["attention-no-position"]
        print(
            f"{seconds:.0f} s, pool-avg {rows.latency_ms['pool-avg']:.0f} ms, {rows.noisy.sum()} noisy, "
            f"{rows.slow_kernel.notna().sum()} on a slow kernel, widest ±{widths.max():.1%}, "
            f"{', '.join(f'{model} ±{widths[model]:.1%}' for model in ('lstm', 'conv1d', 'shift'))}, "
            f"joint attention {100 * abs(gap):.1f} points from no-position",
            flush=True,
        )
        tables.append(rows := rows[rows.index != rows.baseline])
        for _ in range(PROCESSES_PER_TABLE):
            for model, found in whole_calls(dict(rows.baseline), WHOLE_CALLS_S / TABLES / PROCESSES_PER_TABLE).items():
                logs[model] += found
    truth = pd.Series({model: np.exp(np.median(found)) for model, found in logs.items()})
    covered = 0
    for model, ratio in truth.items():
        rows = [each.loc[model] for each in tables]
        covered += sum(row.ratio_interval[0] <= ratio <= row.ratio_interval[1] for row in rows)
        each = "  ".join(f"{row.latency_ratio:.3f} ±{half_width(row.ratio_interval):.1%}" for row in rows)
        print(f"{model:22} whole calls {ratio:.3f} (n={len(logs[model])})  {each}")
    print(f"{covered} of {len(truth) * TABLES} intervals contain the ratio of whole calls")
    worst = (np.expm1(np.log(a.latency_ratio / b.latency_ratio).abs().max()) for a, b in pairwise(tables))
    print("The worst ratio of two runs in a row is apart by", ", ".join(f"{each:.1%}" for each in worst))


def jumps():
    """Three default tables beside a process that takes a part of the machine in bursts."""
    with subprocess.Popen([sys.executable, "-c", LOAD]) as load:
        try:
            for _ in range(3):
                rows, seconds = command("table")
                close = ", ".join(f"{model} {describe(rows.loc[model])}" for model in ("lstm", "conv1d", "shift"))
                widest = rows.ratio_interval.map(half_width).max()
                print(f"{seconds:.0f} s, {rows.busy.sum()} busy, widest ±{widest:.1%}, {close}", flush=True)
        finally:
            load.kill()


def coverage():
    """How often an interval holds the true ratio, in simulated rounds that follow the real rule."""
    for name, traits in (("one process", OURS), ("slices", SLICED)):
        for effort in ("quick", "normal"):
            share = np.mean([covers(seed, EFFORTS[effort], traits) for seed in range(SIMULATED_ROUNDS)])
            print(f"{name}, {effort} effort: {share:.1%} of {SIMULATED_ROUNDS:,} intervals", flush=True)


def surroundings():
    """Models that a harness can misjudge, each against a loop in a plain process."""
    Path("awkward.py").write_text(Path(__file__).with_name("awkward_models.py").read_text())
    for name in ("overlapped", "collects", "housekeeping", "locked", "waits_for_a_tick", "sets_threads"):
        model, threads = f"awkward.py:{name}", "2" if name == "sets_threads" else "1"
        row = command("run", model, "--baseline", "awkward.py:plain", "--threads", threads)[0].loc[model]
        loop = subprocess.run([sys.executable, "awkward.py", name, threads], check=True, capture_output=True)
        median_ms, mean_ms = map(float, loop.stdout.split())
        print(
            f"{name}: {row.latency_ms:.1f} ms for {median_ms:.1f} in a plain loop, and {row.clips_per_s:.1f} clips "
            f"a second for {1000 / mean_ms:.1f}, in {row.ratio_method}",
            flush=True,
        )


def slicing():
    """What being stopped and continued does to a call's time: slices against whole calls, in alternation."""
    logs = defaultdict(list)
    for _ in range(4):
        with warm_workers(["pool-avg", "fusion-late", "attention-space"]) as workers:
            for number in range(8):
                times = {}
                for in_slices in random.sample([True, False], 2):
                    runners = {
                        model: Runner(
                            partial(worker.run_for, job=timed_case.take_turn),
                            *worker.call(timed_case.start_turns, in_slices, number),
                            0.25,
                        )
                        for model, worker in workers.items()
                    }
                    alternate(list(runners.values()), in_slices)
                    times[in_slices] = {m: np.median([t.samples_ms[0] for t in r.turns]) for m, r in runners.items()}
                for model in workers:
                    logs[model].append(np.log(times[True][model] / times[False][model]))
    for model, found in logs.items():
        ratio, interval = ratio_from_logs(found)
        print(f"{model:16} takes {ratio:.3f} ±{half_width(interval):.1%} times as long in slices")


def copies():
    """A model against a copy of itself, every other time beside two busy processes."""
    (plain,) = cases_for(select(["pool-avg"]), Request(device="cpu"))
    # Only a case that reads optical flow is changed by this, so it is another case of the same model.
    copy, covered = plain.but(flow="dis"), {"quiet": [], "busy": []}
    for machine in ["quiet", "busy"] * (COPIES // 2):
        with ExitStack() as stack:
            for _ in range(2 * (machine == "busy")):
                stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", LOAD])).kill)
            row = Round({copy: plain}, EFFORTS["normal"]).run()[copy]
        covered[machine].append(row.ratio_interval[0] <= 1 <= row.ratio_interval[1])
        print(f"{machine}: {describe(row)}", flush=True)
    for machine, runs in covered.items():
        print(f"{machine}: {sum(runs)} of {len(runs)} intervals contain 1")


def planted():
    """5% more in every layer, in all calls or in four of five, spent by the processor's clock or the wall's."""
    for clock in ("thread_time", "perf_counter"):
        Path(f"{clock}.py").write_text(PLANTED.format(clock=clock))
        *slowed, plain = (f"{clock}.py:{name}" for name in ("every_layer", "four_of_five", "plain"))
        rows, seconds = command("run", *slowed, "--baseline", plain, "--frames", "8", "--size", "112")
        for model in slowed:
            print(f"{model}: {describe(rows.loc[model])}, in {seconds:.0f} s", flush=True)


CHECKS = {check.__name__: check for check in (table, jumps, coverage, surroundings, planted, slicing, copies)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for name in sys.argv[1:] or CHECKS:
            CHECKS[name]()
