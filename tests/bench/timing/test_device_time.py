"""Device time, a GPU's clock and the batch that fills it. No GPU is needed: traces and devices are scripted."""

import json
import random
import time

import pytest
import torch
from helpers import ROOT, record, write
from hypothesis import given
from hypothesis import strategies as st
from in_process import InThisProcess

from framecost.bench.gate.pairs import PairedTimings, Question
from framecost.bench.host import devices
from framecost.bench.host.clock import Clock, clock_from
from framecost.bench.planning import presets
from framecost.bench.planning.suite import Suite
from framecost.bench.records.case import Case
from framecost.bench.timing import filling, kernels, ready, timed_case
from framecost.bench.timing.effort import EFFORTS, Effort
from framecost.bench.timing.kernels import KernelTimes, NoKernels, kernel_times
from framecost.bench.timing.methods import Method
from framecost.bench.timing.rounds import Round
from framecost.bench.timing.stopwatch import Sampler
from framecost.reports.data.joining import join
from framecost.reports.pages.kinds import report_of


def launched(operator, at, kernel_at, kernel_us, number, tid=1):
    """An operator, the launch inside it, and its kernel."""
    return [
        {"cat": "cpu_op", "name": operator, "tid": tid, "ts": at, "dur": 8},
        {"cat": "cuda_runtime", "name": "launch", "tid": tid, "ts": at + 2, "dur": 3, "args": {"correlation": number}},
        {"cat": "kernel", "name": "k", "tid": 7, "ts": kernel_at, "dur": kernel_us, "args": {"correlation": number}},
    ]


def test_a_real_trace_is_read():
    events = json.loads((ROOT / "tests/data/kernel-trace.json").read_text())["traceEvents"]
    assert kernel_times(events) == KernelTimes(0.045, 0)
    as_a_copy = [event | {"name": "aten::copy_"} if event["cat"] == "cpu_op" else event for event in events]
    assert kernel_times(as_a_copy) == KernelTimes(0.045, 0.045)


def test_only_kernels_launched_inside_a_mover_on_its_thread_are_movement():
    events = [
        *launched("aten::cat", 0, 100, 30, 1),
        *launched("aten::mm", 1, 130, 200, 2, tid=2),
        *launched("aten::relu", 10, 400, 50, 3),
        {"cat": "gpu_memset", "name": "Memset", "tid": 7, "ts": 500, "dur": 5, "args": {"correlation": 4}},
        # The profiler also draws annotations on the GPU's timeline, and they span its idle time.
        {"cat": "gpu_user_annotation", "name": "call", "tid": 7, "ts": 0, "dur": 1000},
    ]
    assert kernel_times(events) == KernelTimes(0.285, 0.035)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 20)), min_size=1, max_size=8))
def test_overlapping_kernels_count_once(spans):
    events = [event for number, span in enumerate(spans) for event in launched("aten::mm", 0, *span, number)]
    busy_us = len({moment for start, length in spans for moment in range(start, start + length)})
    assert kernel_times(events).device_ms == pytest.approx(busy_us / 1000)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_without_kernels_gives_no_time(monkeypatch):
    on_the_cpu = kernels.quiet_profile
    monkeypatch.setattr(kernels, "quiet_profile", lambda cuda: on_the_cpu())
    with pytest.raises(NoKernels):
        kernels.read_kernel_times(Sampler(lambda: torch.ones(4).clone(), lambda: None))


@pytest.mark.parametrize(
    ("mhz", "reasons", "throttled"),
    [
        (1980, 0, False),
        (1700, 0x4, False),
        (1000, 0x4, True),
        (1900, 0x40, True),
        (345, 0x1, False),
        (900, None, False),
    ],
)
def test_a_power_cap_near_the_default_clock_and_idling_are_no_throttling(mhz, reasons, throttled):
    assert clock_from(mhz, 1980, reasons) == (mhz, throttled)


class Gpu(devices.Device):
    is_accelerator = True
    traces_kernels = True
    is_throttled = False

    def clock(self):
        return Clock(1500, self.is_throttled)


class Waits(torch.nn.Module):
    def __init__(self, call_ms, kernel_us):
        super().__init__()
        self.call_ms, self.kernel_us = call_ms, kernel_us

    def forward(self, clip):
        time.sleep(self.call_ms / 1000)
        return clip


@pytest.fixture
def on_gpu(own_case, monkeypatch):
    """Times some `Waits` in a round in this process. The first is the baseline, and a tenth of its kernels copy."""
    gpu = Gpu()
    monkeypatch.setitem(devices.DEVICES, "cpu", gpu)
    monkeypatch.setattr(gpu, "is_exclusive", lambda: True)
    monkeypatch.setattr(ready, "settle_allocator", lambda: "")
    monkeypatch.setattr(timed_case, "_shared_cases", {})

    def trace(sampler):
        kernel_us = sampler.call.module.kernel_us
        both = [*launched("aten::mm", 0, 0, 0.9 * kernel_us, 1), *launched("aten::cat", 10, 1e6, 0.1 * kernel_us, 2)]
        return both if kernel_us else []

    def run(*models):
        settings = {"threads": torch.get_num_threads()}
        cases = [own_case(lambda size=16, m=m: Waits(*m), **settings).but(allocator="system") for m in models]
        timed = Round(dict.fromkeys(cases, cases[0]), Effort(2, 0, 10, 0.001), InThisProcess).run()
        return [timed[case] for case in cases]

    monkeypatch.setattr(kernels, "events_of_a_call", trace)
    run.gpu = gpu
    return run


def test_a_round_gives_device_time_its_ratio_and_movement_and_withholds_only_a_failed_reading(on_gpu):
    # The first model's kernels are scripted to outlast its call, so that no load of the machine makes it wait.
    baseline, waiting, unread = on_gpu((2, 90_000), (2, 900), (2, 0))
    assert (baseline.device_ms, baseline.movement_ms, baseline.launch_bound) == (90, 9, False)
    assert (waiting.device_ratio, waiting.extra_movement_ms) == pytest.approx((0.01, -8.91))
    assert (waiting.launch_bound, waiting.gpu_clock_mhz, waiting.throttled_share) == (True, 1500, 0)
    assert (unread.device_ms, unread.device_ratio, unread.launch_bound, unread.movement_ms) == (None,) * 4
    # Its call takes 2 ms, and is scaled to its baseline's, so it may read a little less.
    assert list(unread.doubts) == ["device"] and unread.latency_ms > 1


@pytest.mark.parametrize(
    ("second", "has_foreign", "shares"),
    [
        ({}, False, True),
        ({}, True, False),
        ({"cudnn": "tuned"}, False, False),
        ({"optimize": "compile"}, False, False),
        ({"mode": "stream"}, False, False),
    ],
)
def test_only_our_plain_models_share_a_process_on_a_gpu(monkeypatch, second, has_foreign, shares):
    monkeypatch.setitem(devices.DEVICES, "cuda", Gpu())
    baseline = Case(model="pool-avg", frames=2, size=32, device="cuda")
    timing = Round({baseline.but(model="shift", **second): baseline}, EFFORTS["quick"], has_foreign=has_foreign)
    assert (timing.method is Method.ONE_PROCESS) == shares


def test_throttled_turns_make_a_row_busy(on_gpu):
    on_gpu.gpu.is_throttled = True
    assert [(row.busy, row.throttled_share) for row in on_gpu((1, 900))] == [(True, 1)]


@pytest.mark.parametrize(("readings", "verdict"), [((10, 10.6), "up"), ((10, 10.05), "unchanged"), ((10, "No."), None)])
def test_the_gate_judges_device_time(readings, verdict):
    logs = {name: [[0, 0.001] * 2] * 2 for name in ("time_logs", "memory_logs", "resident_logs")}
    paired, noise = PairedTimings(Case(model="any", frames=1, size=1), **logs), random.Random(0)
    paired.may_have_rare_costs = lambda: False
    for _ in range(2):
        paired.device_logs.append([])
        for _ in range(4):
            paired.add_device_times(readings[0] + noise.random() / 100, readings[1])
    paired.judge(Question(0.03, 0.1), 1)
    assert (paired.time.verdict, paired.device and paired.device.verdict) == ("unchanged", verdict)


def gpu_row(model, ratio, **fields):
    interval = (ratio, ratio) if ratio == 1 else (0.99 * ratio, 1.01 * ratio)
    timing = {"latency_ms": 10 * ratio, "interval_ms": (9.9 * ratio, 10.1 * ratio), "device_ms": 9.5 * ratio}
    compared = {"baseline": "pool-avg", "latency_ratio": ratio, "ratio_interval": interval, "launch_bound": False}
    return record(model, device="cuda", macs=100, extra_macs=0, round=1, **timing | compared | fields)


@pytest.mark.parametrize(
    ("own", "baseline", "is_explained"),
    [
        ({}, {}, True),
        ({"launch_bound": True}, {}, False),
        ({}, {"launch_bound": True}, False),
        ({"stands_in_for": "a kernel"}, {}, False),
    ],
)
def test_no_finding_explains_a_time_that_is_pythons_or_a_stand_ins(own, baseline, is_explained):
    report = report_of(join({"": [gpu_row("pool-avg", 1, **baseline), gpu_row("shift", 1.3, **own)]}))
    assert any("+30" in finding for finding in report.findings) == is_explained
    (cells,) = (row for row in report.screen.rows if row[0] == "shift")
    shown = dict(zip(report.screen.headers, cells, strict=True))
    assert (shown["Device (ms)"], shown["Clips/s"]) == ("12.3", "76.9")
    assert ("(" in shown["Time (ms)"]) == bool(own)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"batch": ["fill"], "dtype": ["autocast"], "cudnn": ["tuned"], "size": [224]}),
        ({"batch": 2, "dtype": "float32"}, {"batch": [2], "dtype": ["float32"], "cudnn": ["tuned"], "size": [224]}),
        ({"models": "shift"}, {"batch": None, "dtype": None, "cudnn": None, "size": None}),
        ({"device": "cpu"}, {"batch": [2], "dtype": None, "cudnn": None, "size": [96]}),
    ],
)
def test_a_gpus_default_table_keeps_the_flags_that_are_given(monkeypatch, given, expected):
    monkeypatch.setattr(presets, "resolve_device", lambda name: name or "cuda")
    suite = Suite(**given)
    assert presets.with_preset(suite, "default", print).model_dump(include=set(expected)) == expected
    assert presets.backbones_of("default", suite) == (["resnet50", "vit-b16"] if expected["cudnn"] else [])


@pytest.mark.parametrize(("fixed_ms", "largest", "batch"), [(0, 999, 1), (1, 999, 16), (3, 999, 32), (3, 7, 4)])
def test_the_filling_batch_is_the_first_that_doubling_improves_by_under_five_percent(
    monkeypatch, fixed_ms, largest, batch
):
    # With a fixed cost f and 1 ms a clip, doubling b gains f / (f + 2b), which is under 5% from b = 9.5 f.
    def scripted(case):
        return type("Scripted", (), {"samples_ms": lambda self, seconds: [fixed_ms + case.batch]})()

    monkeypatch.setattr(filling, "_warm_sampler", scripted)
    assert filling.filling_batch(Case(model="any", frames=1, size=1), largest) == batch


NETS = """
import time, torch
class Net(torch.nn.Conv3d):
    def forward(self, x):
        time.sleep(max(4, len(x)) / 200)
        return super().forward(x)
def base(): return Net(3, 1, 1)
def other(): return torch.nn.Conv3d(3, 2, 1)
"""


@pytest.mark.slow
def test_a_row_shares_the_batch_that_fills_its_baseline_and_a_rerun_keeps_it(cli, monkeypatch):
    monkeypatch.setitem(EFFORTS, "quick", Effort(2, 0, 10, 0.01))
    write({"nets.py": NETS})
    words = [
        "run",
        "nets.py:other",
        "--baseline",
        "nets.py:base",
        "--batch",
        "fill",
        "--size",
        "4",
        "--device",
        "cpu",
        "--effort",
        "quick",
        "--json",
    ]
    rows = json.loads(cli(*words).out)
    # Up to four clips take as long as one, and eight take twice as long.
    assert [row["batch"] for row in rows] == [4, 4]
    monkeypatch.setattr("framecost.bench.studies.batches._measured_batch", None)
    assert json.loads(cli(*words).out) == rows


@pytest.mark.parametrize(
    "words",
    [
        "count shift --batch fill",
        "run shift --batch fill --counts-only",
        "run shift --batch 2,fill",
        "table --batch full",
    ],
)
def test_a_batch_that_cannot_be_filled_is_refused(cli, words):
    done = cli(*words.split())
    assert (done.status, "fill" in done.err) == (2, True)


@pytest.mark.parametrize(("dtype", "products"), [("autocast", "float16"), ("autocast-bf16", "bfloat16")])
def test_autocast_keeps_float32_weights(dtype, products):
    case = Case(model="any", frames=1, size=1, device="cuda", dtype=dtype)
    assert (case.tensor_type(), case.product_type()) == ("float32", products)
