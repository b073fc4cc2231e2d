"""The logic for GPUs, driven by scripted devices and by torch's settings. None of this runs on a GPU."""

import json
import pickle
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pynvml
import pytest
import torch
from helpers import record
from in_process import InThisProcess
from torch import nn

from framecost import InputError
from framecost.bench.host import devices, system
from framecost.bench.host.devices import DEVICES, Cuda, Device, resolve_device
from framecost.bench.optimizations import tuned
from framecost.bench.planning import cases
from framecost.bench.planning.plan import expand
from framecost.bench.planning.suite import Suite
from framecost.bench.records.case import Case
from framecost.bench.timing import ready, timed_case
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.rounds import Round
from framecost.bench.timing.splitting import Splitter
from framecost.bench.timing.stopwatch import Sampler
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.bench.workers.worker import Worker
from framecost.bench.workload.build import build
from framecost.bench.workload.call import Call
from framecost.bench.workload.inputs import OwnInputs
from framecost.models.registry import select
from framecost.reports.sections import provenance

MB = 10**6


class Scripted(Device):
    """An accelerator whose memory is what its models say that they take."""

    is_accelerator, worker_mb, scratch_factor, product_sides = True, (1500, 700), 1.5, (8,)

    def __init__(self, exclusive=False, free_mb=10**6):
        self.exclusive, self.free_mb, self.allocated, self.peak = exclusive, free_mb, 0, 0

    def take(self, megabytes):
        self.allocated += megabytes * MB
        self.peak = max(self.peak, self.allocated)

    def is_exclusive(self):
        return self.exclusive

    def free_bytes(self):
        return self.free_mb * MB

    def allocated_bytes(self):
        return self.allocated

    def peak_bytes(self):
        return self.peak

    def reset_peak(self):
        self.peak = self.allocated


class Taking(nn.Module):
    def __init__(self, device, weights_mb, activations_mb):
        super().__init__()
        self.device, self.activations_mb = device, activations_mb
        device.take(weights_mb)

    def forward(self, x):
        self.device.take(self.activations_mb)
        self.device.take(-self.activations_mb)
        return x + 1


def test_on_an_exclusive_device_cases_share_a_worker_and_keep_their_own_memory(own_case, monkeypatch):
    device, started = Scripted(exclusive=True), []
    monkeypatch.setitem(DEVICES, "cpu", device)
    monkeypatch.setattr(ready, "settle_allocator", lambda: "")
    monkeypatch.setattr(timed_case, "_shared_cases", {})
    # Nor is any row charged for what a library keeps for itself.
    monkeypatch.setattr(device, "take_workspaces", lambda: 0 if device.allocated else device.take(32) or 32 * MB)
    # The scripted device does not see the copies of the clip.
    monkeypatch.setattr(ready.ReadyWorkload, "spare_bytes", lambda _: 0)

    def start_worker(case, environment):
        assert all(worker.closed for worker in started)
        started.append(InThisProcess(case, environment))
        device.allocated = 0
        return started[-1]

    small, large = (
        own_case(lambda size=16, mb=mb: Taking(device, *mb), threads=torch.get_num_threads()).but(allocator="system")
        for mb in ((10, 5), (200, 70))
    )
    timed = Round({large: small}, Effort(2, 0, 1, 0.001), start_worker).run()
    assert (len(started), timed[small].peak_memory_mb, timed[large].peak_memory_mb) == (2, 15, 270)
    assert "one worker" in timed[large].notes[0] and timed[large].resident_mb is None


@pytest.mark.parametrize(
    ("host_mb", "device_mb", "limit_mb", "exclusive", "sizes"),
    [
        (10**6, 10**6, None, False, [6]),
        (6500, 10**6, None, False, [2, 2, 2]),  # 80% of it holds two workers of 1,500 MB with 1,000 MB each
        (10**6, 8500, None, False, [3, 3]),  # and of this, three of 700 MB with 1,500 MB each
        (10**6, 10**6, 4400, False, [2, 2, 2]),
        (10**6, 8500, None, True, [4, 2]),
    ],
)
def test_a_round_fits_the_host_the_device_and_the_limit(monkeypatch, host_mb, device_mb, limit_mb, exclusive, sizes):
    monkeypatch.setitem(DEVICES, "cuda", Scripted(exclusive, device_mb))
    monkeypatch.setattr(devices, "memory_bytes", lambda: (host_mb * MB, host_mb * MB))
    cases = [Case(model="any", frames=frames, size=1, device="cuda") for frames in range(1, 7)]
    assert [
        len(each) for each in Splitter(dict.fromkeys(cases), dict.fromkeys(cases, 1000), limit_mb).rounds(32)
    ] == sizes


@pytest.mark.parametrize(
    ("capability", "builds", "usable"),
    [
        ((8, 9), "sm_75 sm_86 sm_90", True),
        ((6, 1), "sm_75 sm_86 compute_120", False),
        ((12, 0), "sm_75 sm_90a", False),
        ((12, 0), "sm_75 compute_90", True),
        ((8, 0), "sm_86", False),
        ((10, 3), "sm_100", True),
    ],
)
def test_a_gpu_that_the_build_has_no_kernels_for(monkeypatch, capsys, capability, builds, usable):
    answers = {"is_available": True, "get_device_capability": capability, "get_arch_list": builds.split()}
    for name, answer in (answers | {"get_device_name": builds}).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert [resolve_device(None), resolve_device(None)] == ["cuda" if usable else "cpu"] * 2
    assert capsys.readouterr().err.count("--device cpu") == (not usable)
    if not usable:
        with pytest.raises(InputError, match=r"no kernels.*--device cpu"):
            resolve_device("cuda")


def test_free_memory_and_the_compute_mode_need_no_context(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(uuid="ab", total_memory=80))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", {"GPU-ab": SimpleNamespace(free=50)}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeMode", lambda _: pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)
    assert (Cuda().free_bytes(), Cuda().is_exclusive()) == (50, True)

    def missing():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", missing)
    assert (Cuda().free_bytes(), Cuda().is_exclusive()) == (80, False)


@pytest.mark.parametrize(("percents", "share"), [([0], 0), ([100, 100, 3], 0), ([80] * 6, 0.8)])
def test_another_job_on_the_gpu_is_told_from_our_own_last_one(monkeypatch, percents, share):
    readings = iter(percents)
    monkeypatch.setattr(Cuda, "_query_nvml", lambda self, name: SimpleNamespace(gpu=next(readings)))
    monkeypatch.setattr(devices, "_LOAD_PAUSE_S", 0)
    assert Cuda().share_in_other_use() == share


@pytest.mark.parametrize(
    ("words", "devices_used"),
    [([], {"cuda"}), (["--runtime", "onnxruntime"], {"cpu"}), (["--runtime", "torch,onnxruntime"], {"cpu"})],
)
def test_a_runtime_for_the_cpu_needs_no_option_beside_a_gpu(monkeypatch, words, devices_used):
    monkeypatch.setattr(cases, "resolve_device", lambda asked: asked or "cuda")
    suite = Suite(runtime=words[1].split(",")) if words else Suite()
    assert {case.device for group in expand(select(["lstm"]), suite) for case in group} == devices_used


def test_own_inputs_are_filled_on_the_clips_device(monkeypatch):
    def on_one_device(tensor, axis, index, select=torch.Tensor.index_select):
        assert tensor.device == index.device
        return select(tensor, axis, index)

    monkeypatch.setattr(torch.Tensor, "index_select", on_one_device)
    own = OwnInputs(Call(nn.ReLU(), (torch.ones(1, 3, 2, 8, 8),), {}), "BCTHW", 2)
    assert own.with_clip(torch.ones(1, 3, 2, 8, 8, device="meta")).args[0].is_meta


@pytest.fixture
def a_mac(monkeypatch):
    monkeypatch.setattr(DEVICES["cuda"], "is_present", lambda: False)
    monkeypatch.setattr(DEVICES["mps"], "is_present", lambda: True)
    assert resolve_device(None) == "mps"


@pytest.mark.slow
def test_a_profile_on_a_mac_is_of_the_cpu_and_says_so(cli, a_mac):
    done = cli("profile", "pool-avg", "--frames", 1, "--size", 16, "--effort", "quick", "--no-advice", "--json")
    (row,) = json.loads(done.out)
    assert (done.status, row["status"], row["device"]) == (0, "ok", "cpu")
    assert "MPS" in done.err


def test_a_profile_of_mps_is_refused(cli, a_mac):
    done = cli("profile", "pool-avg", "--device", "mps")
    assert (done.status, done.out, "--device cpu" in done.err) == (2, "", True)


@pytest.mark.slow
def test_workers_can_be_spawned_as_on_macos(cli, monkeypatch):
    monkeypatch.setattr(system, "START_METHOD", "spawn")
    done = cli("run", "pool-avg", "--frames", 1, "--size", 16, "--effort", "quick", "--json")
    assert done.status == 0 and json.loads(done.out)[0]["latency_ms"] > 0


PRECISION = """
import torch
from framecost.bench.host.devices import DEVICES
from framecost.bench.timing.ceilings import product_gmacs_per_s
backends = torch.backends
for dtype in ("float32", "tf32", "bfloat16"):
    torch.set_float32_matmul_precision("medium")
    backends.fp32_precision = "tf32"
    DEVICES["cuda"].set_precision(dtype)
    print(backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.cudnn.rnn.fp32_precision)
print(product_gmacs_per_s("float32", "cpu") > 0, backends.mkldnn.conv.fp32_precision)
"""


def test_one_precision_holds_whatever_a_model_has_set():
    """In another process, since torch's settings cannot be put back as they were."""
    printed = subprocess.check_output([sys.executable, "-c", PRECISION], text=True).splitlines()
    assert printed == ["False False ieee", "True True tf32", "False False ieee", "True ieee"]


def test_tf32_is_not_for_the_cpu():
    with pytest.raises(InputError, match="--dtype float32"):
        build(Case(model="pool-avg", frames=1, size=16, dtype="tf32"))


@pytest.mark.parametrize(("convolutions", "says"), [(False, "float32 (no TF32)"), (True, "float32 (with TF32)")])
def test_a_caption_names_the_precision_that_ran(convolutions, says):
    row = record(device="cuda", backend={"matmul_tf32": False, "cudnn_tf32": convolutions})
    assert says in provenance.conditions([row])


def test_a_slow_first_call_is_not_the_typical_one():
    now, costs = [0.0], iter([2.0, 0.02] + [1e-4] * 10**4)
    sampler = Sampler(lambda: now.append(now.pop() + next(costs)), lambda: None, lambda: now[0])
    sampler.warm_up(slow_start=True)
    assert sampler.typical_s == pytest.approx(1e-4)


STICKY = """
from framecost.bench.host.devices import DEVICES
def fail(): raise RuntimeError("CUDA error: an illegal memory access was encountered")
DEVICES["cpu"].synchronise = fail
fail()
"""


@pytest.mark.parametrize(("code", "ended"), [("1 / 0", False), (STICKY, True)])
def test_a_worker_whose_device_is_broken_is_not_kept(code, ended):
    with Worker(1, Limits()) as worker:
        with pytest.raises(CaseFailure):
            worker.call(exec, code, {})
        assert worker.closed is ended


@pytest.fixture
def scripted_graphs(monkeypatch):
    """Streams and captures as torch has them: a capture that fails does not put the stream back."""
    state = SimpleNamespace(stream=SimpleNamespace(wait_stream=lambda other: None), device=Scripted(), fails=False)

    @contextmanager
    def stream(chosen):
        before, state.stream = state.stream, chosen
        try:
            yield
        finally:
            state.stream = before

    @contextmanager
    def graph(_, stream):
        before, state.stream = state.stream, "capturing"
        yield
        if state.fails:
            raise RuntimeError("operation not permitted when stream is capturing")
        state.stream = before

    stand_ins = {
        "stream": stream,
        "graph": graph,
        "current_stream": lambda: state.stream,
        "CUDAGraph": lambda: lambda: None,
    }
    for name, stand_in in (stand_ins | {"Stream": lambda: SimpleNamespace(wait_stream=lambda other: None)}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setitem(DEVICES, "cuda", state.device)
    return state


def test_a_graph_knows_the_activations_that_it_keeps(scripted_graphs):
    module = Taking(scripted_graphs.device, weights_mb=10, activations_mb=70)
    assert tuned.Graphed(Call(module, (torch.ones(1),), {})).activation_bytes == 70 * MB


def test_a_failed_capture_leaves_the_stream_as_it_was(scripted_graphs):
    before, scripted_graphs.fails = scripted_graphs.stream, True
    with pytest.raises(RuntimeError, match="capturing"):
        tuned.Graphed(Call(nn.ReLU(), (torch.ones(1),), {}))
    assert scripted_graphs.stream is before


def test_a_graphed_module_is_stored_without_its_graph(scripted_graphs):
    layer, x = nn.Linear(2, 3), torch.ones(1, 2)
    graphed = tuned.Graphed(Call(layer, (x,), {}))
    graphed.optimizations = ["batch norms folded: 1", "CUDA graph"]
    stored = pickle.loads(pickle.dumps(graphed))
    assert torch.equal(stored(x), layer(x)) and stored.optimizations == ["batch norms folded: 1"]


def test_a_tuned_recurrent_layer_is_flattened_again(monkeypatch):
    flattened = []
    monkeypatch.setattr(nn.LSTM, "flatten_parameters", lambda self: flattened.append(self))
    twin, *_ = tuned._tuned_copy(Call(nn.LSTM(2, 2), (torch.ones(3, 2),), {}), channels_last=False)
    assert twin.module in flattened
