"""Exported models, timed in alternation.

python benchmarks/runtime_speed.py shift     # tsm-r50 over tsn-r50 on each runtime
python benchmarks/runtime_speed.py fastest   # six models on each runtime, over plain torch
python benchmarks/runtime_speed.py bare      # our figure over a bare loop's, on the same file
"""

import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory

import numpy as np

from framecost.bench.planning.cases import Request, cases_for
from framecost.bench.records.statistics import ratio_from_logs
from framecost.bench.runtimes import export_runtimes
from framecost.bench.studies.exporting import check_export
from framecost.bench.timing import timed_case
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.rounds import Round
from framecost.bench.workers.terms import Limits
from framecost.bench.workers.worker import Worker
from framecost.bench.workload.export import export_case
from framecost.bench.workload.footage import Footage
from framecost.models.registry import select

SIX = {"tsm-r50": None, "x3d-m": None, "slowfast-4x16": 224, "conv3d": None, "attention-divided": None, "lstm": None}
# It times a few calls for each line that it reads.
BARE_LOOP = """
import os, sys, time, numpy
os.environ["ORT_DISABLE_TELEMETRY"], sys.modules["openvino_telemetry"] = "1", None
runtime, file, threads = sys.argv[1], sys.argv[2], int(sys.argv[3])
clip = numpy.random.randn(*map(int, sys.argv[4:])).astype("float32")
if runtime == "openvino":
    import openvino
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_HYPER_THREADING": True}
    model = openvino.compile_model(file, "CPU", settings)
    call = lambda: model(clip)
else:
    import onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    call = lambda: session.run(None, {"input_0": clip})
for _ in sys.stdin:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    time.sleep(0.1)
    print(sorted(times)[1], flush=True)
"""


def fail(case, failure):
    sys.exit(f"{case.model}: {failure.cause}")


def exported(name, folder, size=None):
    """The model's case on torch, and then on each other runtime, with the file that each loads."""
    (plain,) = cases_for(select([name]), Request(device="cpu", size=size))
    others = [plain.but(runtime=runtime) for runtime in export_runtimes()]
    with Worker(plain.threads, Limits()) as worker:
        worker.call(export_case, plain, folder)
        return plain, {case: worker.call(check_export, case, folder, Footage()).exported_file for case in others}


def race(baselines, effort, folder):
    timed = Round(baselines, effort, exports=folder).run(on_failure=fail)
    for case, baseline in baselines.items():
        row = timed[case]
        print(
            f"{case.model:18} {case.runtime:12} {timed[baseline].latency_ms:6.1f} -> {row.latency_ms:6.1f} ms   "
            f"{row.latency_ratio:.3f} ({row.ratio_interval[0]:.3f}-{row.ratio_interval[1]:.3f})",
            flush=True,
        )
    return {case.runtime: timed[case].latency_ratio for case in baselines}


def shift(folder):
    tsm, tsn = (exported(name, folder)[1] for name in ("tsm-r50", "tsn-r50"))
    race(dict(zip(tsm, tsn, strict=True)), Effort(5, 1, 0.02, 18, max_processes=16), folder)


def fastest(folder):
    ratios = []
    for name, size in SIX.items():
        plain, others = exported(name, folder, size)
        ratios.append(race(dict.fromkeys(others, plain), Effort(3, 0.5, 0.05, 5), folder))
    for runtime in export_runtimes():
        print(f"Geometric mean on {runtime}: {geometric_mean(each[runtime] for each in ratios):.3f}")
    print(f"Of the fastest for each model: {geometric_mean(min(each.values()) for each in ratios):.3f}")


def against_a_bare_loop(case, folder, file):
    """The log of our time over the bare loop's, in one pair of processes."""
    command = [sys.executable, "-c", BARE_LOOP, case.runtime, folder / file, case.threads, *case.clip_shape()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with Worker(case.threads, Limits()) as worker, subprocess.Popen(list(map(str, command)), **pipes) as loop:
        worker.call(timed_case.build, case)
        worker.call(timed_case.warm_up, "", False, folder)
        ratios = []
        for _ in range(10):
            ours = median(sample for _ in range(3) for sample in worker.call(timed_case.take_turn).samples_ms)
            worker.pause()
            print(file=loop.stdin, flush=True)
            ratios.append(ours / float(loop.stdout.readline()))
    return np.log(median(ratios[1:]))


def bare(folder):
    for case, file in exported("shift", folder)[1].items():
        ratio, (low, high) = ratio_from_logs([against_a_bare_loop(case, folder, file) for _ in range(6)])
        print(f"{case.runtime:12} {ratio:.3f} ({low:.3f}-{high:.3f})", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        for name in sys.argv[1:]:
            {"shift": shift, "fastest": fastest, "bare": bare}[name](Path(scratch))
