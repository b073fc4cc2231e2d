"""Check the estimates for GPUs against measurements, and fit their constants.

python benchmarks/gpu_estimates.py here         # memory by the CPU's rules against torch's own peak, over the registry
python benchmarks/gpu_estimates.py memory DIR   # memory against the figures in DIR/video.csv
python benchmarks/gpu_estimates.py time DIR     # fit the constants of time, and test them on what was left out
python benchmarks/gpu_estimates.py measure FILE # measure some video models on this GPU, with torch's own instruments
python benchmarks/gpu_estimates.py against FILE # compare the estimates with such a file, as benchmarks/h100.csv is
python benchmarks/gpu_estimates.py fits GPU     # cut this GPU's memory to that one's, and run the largest batches

DIR holds timm's results/benchmark-*-amp-nchw-*.csv, renamed to start with timm-, and a video.csv with the columns
model, mode, batch, frames, size, gpu, memory_mib, clips_per_s and note. docs/gpus.md names the sources.
"""

import gc
import math
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import pairwise, product
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.optimize import least_squares

from framecost.bench.counting.cases import counts_of
from framecost.bench.estimating.estimate import estimate_case
from framecost.bench.estimating.latency import SLOWDOWNS, kernel_ms, latency_of, trains_3d_convolutions
from framecost.bench.estimating.limits import CONTEXT_BYTES
from framecost.bench.estimating.replay import replay_call, replay_case
from framecost.bench.host.devices import DEVICES
from framecost.bench.planning.cases import Request, cases_for
from framecost.bench.planning.gpus import Gpu, gpus_named
from framecost.bench.records.case import Case
from framecost.bench.timing import timed_case
from framecost.bench.workers.terms import Limits
from framecost.bench.workers.worker import Worker
from framecost.bench.workload.build import build
from framecost.bench.workload.call import Call, training_step
from framecost.models.registry import select

TIMM_GPUS = {"rtx3090": "rtx3090", "4090": "rtx4090", "5090": "rtx5090", "pro6000maxq": "rtxpro6000-maxq"}
FOLDS, TRACED_BATCH = 5, 256
VIDEO_MODELS = [
    "tsm-r50",
    "lrcn",
    "c3d",
    "i3d-r50",
    "slowfast-4x16",
    "x3d-m",
    "timesformer-divided",
    "swin3d-t",
    "attention-joint",
]
WAYS = ("inference", 1), ("inference", 16), ("train", 8)


def case_of(model, mode="inference", **request):
    return cases_for(select([model]), Request(device="cpu", **request))[0].but(mode=mode)


def here(patterns):
    for mode, optimizer in (("inference", "sgd"), ("train", "adamw")):
        errors = []
        for entry in select(patterns or ["*"]):
            # A batch norm over features needs two clips to train.
            batch = 2 if mode == "train" and entry.name == "c3d-bn" else None
            case = case_of(entry.name, mode, batch=batch).but(optimizer=optimizer)
            estimate = counts_of(case).estimated_memory_mb
            if estimate > 5000:
                print(f"{mode:10} {entry.name:26} left out, as it needs {estimate:.0f} MB")
                continue
            with Worker(case.threads, Limits()) as worker:
                worker.call(timed_case.build, case)
                measured = worker.call(timed_case.warm_up, None, True).peak_memory_mb
            errors.append(estimate / measured - 1)
            print(f"{mode:10} {entry.name:26} {estimate:8.1f} {measured:8.1f} MB {errors[-1]:+.1%}", flush=True)
        print(f"{mode}: {sum(abs(error) <= 0.05 for error in errors)} of {len(errors)} within 5%")


def measured_with_torch(case, calls=8):
    """The median of several calls between CUDA events, and the allocator's peaks."""
    DEVICES["cuda"].set_precision(case.dtype)
    torch.cuda.empty_cache()
    before, call = torch.cuda.memory_allocated(), build(case).call()
    step = training_step(call, case.optimizer) if case.mode == "train" else call
    events = [torch.cuda.Event(enable_timing=True) for _ in range(calls)]
    with torch.no_grad():
        step(), step()
        torch.cuda.reset_peak_memory_stats()
        for event in events:
            step()
            event.record()
            torch.cuda.synchronize()
    return {
        "ms": round(np.median([start.elapsed_time(end) for start, end in pairwise(events)]), 2),
        "allocated_mb": round((torch.cuda.max_memory_allocated() - before) / 1e6),
        "reserved_mb": round(torch.cuda.max_memory_reserved() / 1e6),
    }


def measure(file):
    """The file's stem names the GPU."""
    DEVICES["cuda"].take_workspaces()
    rows = []
    for model, dtype, (mode, batch) in product(VIDEO_MODELS, ("float32", "autocast"), WAYS):
        row = {"model": model, "dtype": dtype, "mode": mode, "batch": batch}
        rows.append(row | measured_with_torch(video_case(**row).but(device="cuda")))
        gc.collect()
        pd.DataFrame(rows).to_csv(file, index=False)


def fits(name):
    """Give torch only what a smaller GPU would leave it, and run the largest batch that is said to fit."""
    (gpu,), (free, total) = gpus_named([str(name)]), torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction((gpu.memory_mib * 2**20 - CONTEXT_BYTES) / total)
    print(f"Before any model, {(total - free) / 1e6:.0f} MB of this GPU are taken.")

    def runs(case):
        gc.collect()
        with suppress(torch.OutOfMemoryError):
            return bool(measured_with_torch(case.but(device="cuda"), calls=2))
        return False

    for model, (dtype, mode) in product(VIDEO_MODELS, (("float32", "inference"), ("autocast", "train"))):
        case = video_case(model, dtype, mode, 2)
        most = estimate_case(case, [gpu]).estimates[0].largest_batch
        ran = [runs(case.but(batch=batch)) for batch in (most, math.ceil(1.3 * most))]
        print(f"{model:20} {mode:10} batch {most:4} runs: {ran[0]}. 30% more runs: {ran[1]}.", flush=True)


def video_case(model, dtype, mode, batch):
    return case_of(model, mode, batch=batch).but(dtype=dtype, optimizer="adamw" if mode == "train" else "sgd")


def against(file):
    (gpu,), rows = gpus_named([file.stem]), pd.read_csv(file)
    errors, samples = [], []
    for row in rows.itertuples():
        replayed = replay_case(video_case(row.model, row.dtype, row.mode, row.batch))
        errors.append(replayed.peak.total() / 1e6 / row.allocated_mb - 1)
        if not trains_3d_convolutions(replayed.kernels, gpu):
            samples.append(Sample(row.model, row.model, gpu, f"{row.mode} {row.batch}", replayed.kernels, row.ms))
    print(f"Memory is within 5% for {sum(abs(error) <= 0.05 for error in errors)} of {len(errors)}.")
    print(f"Its median error is {np.median(errors):+.1%}, and the worst are", np.round(sorted(errors, key=abs)[-4:], 2))
    show("By the data sheet alone", [judged(sample, SLOWDOWNS, {}) for sample in samples])

    def factor_without(model):
        plain = {at: latency_of(each.kernels, gpu.but(time_factor=None)) for at, each in enumerate(samples)}
        used = (at for at, each in enumerate(samples) if each.name != model and not plain[at].waits_for_launches)
        return {gpu.name: np.median([samples[at].ms / plain[at].ms for at in used])}

    factors = {model: factor_without(model) for model in VIDEO_MODELS}
    show("With a factor from the other models", [judged(each, SLOWDOWNS, factors[each.name]) for each in samples])
    print("time_factor:", factor_without(None))


def video_rows(folder, column):
    for row in pd.read_csv(folder / "video.csv").dropna(subset=column).itertuples():
        classes = 101 if "101 classes" in str(row.note) else None
        yield row, case_of(row.model, row.mode, batch=row.batch, frames=row.frames, size=row.size, classes=classes)


def memory(folder):
    for row, case in video_rows(folder, "memory_mib"):
        if row.model == "timesformer-joint":
            # The published network stores every score, as this form of ours does.
            case = case.but(model="attention-joint", backbone="vit-b16", options={"fused": False})
        mib = replay_case(case).peak.total() / 2**20
        print(f"{row.mode:10} {case.model:26} {mib:8.0f} {row.memory_mib:8.0f} MiB {mib / row.memory_mib - 1:+.1%}")


class Sample(NamedTuple):
    """A published time, with the kernels of the same call."""

    name: str
    family: str
    gpu: Gpu
    group: str
    kernels: Counter
    ms: float


class UnderAutocast(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        with torch.autocast("cpu"):
            return self.model(images)


def timm_kernels(name, size, mode):
    import timm

    with torch.device("meta"):
        call = Call(UnderAutocast(timm.create_model(name)), (torch.empty(TRACED_BATCH, 3, size, size),), {})
    replay = replay_call(call, Case(model=name, frames=1, size=size, mode=mode))
    return None if replay.unknown else replay.kernels, sum(weight.numel() for weight in call.module.parameters())


def timm_samples(folder, pool):
    """A few models of each family, drawn at random."""
    import timm

    for kind, mode, drawn_from, count in (("infer", "inference", "4090", 3), ("train", "train", "rtx3090", 1)):
        tables = {}
        for file in sorted(folder.glob(f"timm-{kind}-*.csv")):
            table = pd.read_csv(file).rename(columns=lambda name, kind=kind: name.removeprefix(f"{kind}_"))
            tables[file.stem.rpartition("-")[2]] = table.drop_duplicates(["model", "img_size"])
        known = tables[drawn_from].query("~model.str.startswith('test')")
        known = known[known.model.isin(timm.list_models())]
        known = known.assign(family=known.model.map(timm.models._registry._model_to_module)).dropna(subset="family")
        drawn = pd.concat(
            rows.sample(min(len(rows), count + len(rows) // 20), random_state=0) for _, rows in known.groupby("family")
        )
        traced = pool.map(partial(timm_kernels, mode=mode), drawn.model, drawn.img_size.tolist())
        for model, (kernels, params) in zip(drawn.itertuples(), traced, strict=True):
            # The training times are from a torch without fused attention.
            if kernels is None or (mode == "train" and any(kernel.kind == "attention" for kernel in kernels)):
                continue
            for gpu, table in tables.items():
                for row in table[(table.model == model.model) & (table.img_size == model.img_size)].itertuples():
                    # Some models have changed since.
                    if abs(row.param_count * 1e6 / params - 1) < 0.01:
                        scale, scaled = row.batch_size / TRACED_BATCH, Counter()
                        for k, calls in kernels.items():
                            scaled[k._replace(macs=k.macs * scale, bytes=k.bytes * scale)] += calls
                        sheet = gpus_named([TIMM_GPUS[gpu]])[0]
                        yield Sample(model.model, model.family, sheet, f"{sheet.name} {mode}", scaled, row.step_time)


class Fit:
    """Fits the constants in `names`, and a factor for each GPU in `factors`, to published times."""

    def __init__(self, samples, names, factors=()):
        self.samples, self.names, self.factors = samples, names, list(factors)
        rows = [(at, s.gpu, k, calls) for at, s in enumerate(samples) for k, calls in s.kernels.items()]
        # Kernels of one kind, precision and GPU go through `kernel_ms` together, as arrays.
        frame = pd.DataFrame(
            [(at, gpu.name, *kernel, calls) for at, gpu, kernel, calls in rows],
            columns=["at", "gpu", "kind", "macs", "bytes", "precision", "calls"],
        )
        sheets, kernel = {s.gpu.name: s.gpu for s in samples}, rows[0][2]
        self.groups = [
            (sheets[gpu], kernel._make((kind, g.macs.to_numpy(float), g.bytes.to_numpy(float), precision)), g)
            for (gpu, kind, precision), g in frame.groupby(["gpu", "kind", "precision"])
        ]

    def constants(self, logs, base):
        values = np.exp(logs).tolist()
        factors = dict(zip(self.factors, values[len(self.names) :], strict=True))
        return base | dict(zip(self.names, values, strict=False)), factors

    def solve(self, used, base=SLOWDOWNS):
        published = np.array([sample.ms for sample in self.samples])

        def residuals(logs):
            slowdowns, factors = self.constants(logs, base)
            ms = np.zeros(len(published))
            for gpu, kernel, rows in self.groups:
                sheet = gpu.but(time_factor=factors.get(gpu.name))
                ms += np.bincount(rows["at"], rows.calls * kernel_ms(kernel, sheet, slowdowns), len(ms))
            # The factors average 1, so that a GPU without one gets the typical time.
            return [*np.log(ms / published)[used], 10 * np.sum(logs[len(self.names) :])]

        start = [*(np.log(1.5) for _ in self.names), *(0 for _ in self.factors)]
        lowest = [*(-9 if name == "power" else 0 for name in self.names), *(-1 for _ in self.factors)]
        found = least_squares(residuals, start, bounds=(lowest, 9), loss="soft_l1", f_scale=0.1, ftol=1e-5)
        return self.constants(found.x, base)


def judged(sample, slowdowns, factors):
    found = latency_of(sample.kernels, sample.gpu.but(time_factor=factors.get(sample.gpu.name)), slowdowns)
    low, high = found.range
    return {
        "group": sample.group,
        "error": found.ms / sample.ms - 1,
        "covered": low <= sample.ms <= high,
        "width": high / low,
    }


def show(title, rows):
    def summary(rows):
        figures = {"count": len(rows), "median error": rows.error.abs().median(), "bias": rows.error.median()}
        return pd.Series(figures | {"covered": rows.covered.mean(), "top over bottom": rows.width.median()})

    frame = pd.DataFrame(rows)
    table = pd.concat([frame, frame.assign(group="all")]).groupby("group").apply(summary)
    print(f"\n{title}\n{table.round(3).to_string()}", flush=True)


def time(folder):
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        samples = list(timm_samples(folder, pool))
    names, gpus = [name for name in SLOWDOWNS if not name.startswith("3D")], list(TIMM_GPUS.values())
    fit, families = Fit(samples, names, gpus), sorted({sample.family for sample in samples})
    slowdowns, factors = fit.solve(np.ones(len(samples), bool))
    print(f"{len({sample.name for sample in samples})} models of {len(families)} families")
    rows = []
    for fold in range(FOLDS):
        left_out = np.array([sample.family in families[fold::FOLDS] for sample in samples])
        constants = fit.solve(~left_out)
        rows += [judged(sample, *constants) for sample, is_out in zip(samples, left_out, strict=True) if is_out]
    show("Families left out of the fit", rows)
    rows = []
    for gpu in gpus:
        left_out = np.array([sample.gpu.name == gpu for sample in samples])
        constants = Fit(samples, names, [other for other in gpus if other != gpu]).solve(~left_out)
        rows += [judged(sample, *constants) for sample, is_out in zip(samples, left_out, strict=True) if is_out]
    show("GPUs left out of the fit, by their data sheets alone", rows)

    videos = [
        Sample(
            row.model,
            "",
            *gpus_named([row.gpu]),
            row.model,
            replay_case(case).kernels,
            1000 * row.batch / row.clips_per_s,
        )
        for row, case in video_rows(folder, "clips_per_s")
    ]
    in_3d = Fit(videos, [name for name in SLOWDOWNS if name.startswith("3D")])
    others = ~np.eye(len(videos), dtype=bool)
    show("3D networks, each left out", [judged(v, *in_3d.solve(others[at], slowdowns)) for at, v in enumerate(videos)])
    slowdowns = in_3d.solve(np.ones(len(videos), bool), slowdowns)[0]
    show("3D networks, in the fit", [judged(video, slowdowns, {}) for video in videos])
    print("\nSLOWDOWNS =", {name: round(value, 2) for name, value in slowdowns.items()})
    print("time_factor:", {name: round(value, 2) for name, value in factors.items()})


if __name__ == "__main__":
    check, *rest = sys.argv[1:]
    if check == "here":
        here(rest)
    else:
        {"memory": memory, "time": time, "measure": measure, "against": against, "fits": fits}[check](Path(*rest))
