"""What is on the GPU: all that a model holds, without what it parks on the host. Sizes are derived from shapes."""

import functools
import importlib
import itertools
import sys
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, Apply
from manual import blocks
from rich.console import Console
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from framecost.bench.counting.cases import counts_of
from framecost.bench.estimating.estimate import estimate_case
from framecost.bench.estimating.model_state import GrowingState, NoEstimate
from framecost.bench.estimating.replay import replay_call, replay_case
from framecost.bench.planning.gpus import gpus_named
from framecost.bench.records.case import Case
from framecost.bench.timing.first_calls import inspect_first_calls
from framecost.bench.workload.build import build
from framecost.bench.workload.call import Call, training_step

ROWS, WIDTH = 4096, 64
TENSOR, WEIGHT = 4 * ROWS * WIDTH, 4 * WIDTH * WIDTH


def replayed(module, **settings):
    call = Call(module, (torch.empty(ROWS, WIDTH, device="meta"),), {})
    return replay_call(call, Case(model="", frames=1, size=1, **settings))


def tensors_at_peak(module, **settings):
    return replayed(module, **settings).peak.total() / TENSOR


@dataclass(slots=True)
class Slotted:
    bank: list


class Reader:
    def __init__(self, bank):
        self.bank = bank

    def read(self):
        return self.bank


def holding(function, held):
    module = Apply(lambda x: function(x, module.held))
    module.held = held
    return module


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (list, list),
        (lambda bank: {"a": {"b": tuple(bank)}}, lambda held: held["a"]["b"]),
        (lambda bank: SimpleNamespace(bank=deque(bank)), lambda held: held.bank),
        (lambda bank: [bank, [each[:9] for each in bank]], lambda held: held[0]),
        (Slotted, lambda held: held.bank),
        (set, list),
        (lambda bank: Reader(bank).read, lambda held: held()),
        (lambda bank: {0: [{1: [{2: [{3: bank}]}]}]}, lambda held: []),
        (list, lambda held: []),
    ],
)
def test_a_bank_counts_once_wherever_it_is_held(pack, unpack, device):
    bank = [torch.zeros(ROWS, WIDTH, device=device) for _ in range(5)]
    module = holding(lambda x, held: [(x @ each[:WIDTH].T).sum() for each in unpack(held)], pack(bank))
    assert replayed(module).bytes_of("state") == 5 * TENSOR


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_weights_that_a_list_also_holds_are_no_state(device):
    assert replayed(nn.LSTM(WIDTH, WIDTH, device=device)).bytes_of("state") == 0


def test_the_cpus_estimate_counts_the_bank_too(own_case):
    def with_bank(length):
        return counts_of(own_case(lambda: holding(lambda x, _: x + 1, [torch.zeros(length)]))).estimated_memory_mb

    assert with_bank(10**6) - with_bank(0) == pytest.approx(4)


@pytest.mark.parametrize("as_attribute", [False, True])
@pytest.mark.parametrize(("device", "tensors"), [("cpu", 2), ("cuda", 6)])
def test_a_bank_that_is_fetched_in_parts_is_where_the_factory_put_it(own_case, as_attribute, device, tensors):
    def factory():
        bank = torch.zeros(5, ROWS, WIDTH, device=device) + 1
        module = holding(
            lambda x, held: [x.add_(each.to(x.device)) for each in held], bank if as_attribute else [*bank]
        )
        return module, (torch.zeros(ROWS, WIDTH),)

    assert replay_case(own_case(factory)).peak.total() == tensors * TENSOR


@pytest.mark.parametrize(
    "park",
    [
        lambda x: x.cpu(),
        lambda x: x.type(torch.FloatTensor),
        lambda x: x.to("cpu", non_blocking=True),
        lambda x: x.to(device=torch.device("cpu")),
        lambda x: torch.empty(x.shape).copy_(x),
        lambda x: torch.empty_like(x, device="cpu", pin_memory=x.is_cuda).copy_(x),
    ],
)
@pytest.mark.parametrize(
    "fetch", [lambda each, x: each.to(x.device), torch.Tensor.type_as, lambda each, x: each.cuda()]
)
def test_parked_tensors_take_no_memory_until_they_are_fetched(park, fetch):
    def forward(x):
        parked = torch.stack([park(x + step) for step in range(20)]) * 2
        for each in parked:
            x.add_(fetch(each, x))

    replay = replayed(Apply(forward))
    assert replay.peak.total() == 2 * TENSOR
    assert replay.transfers == [(True, TENSOR)] * 20 + [(False, TENSOR)] * 20
    # The GPU runs each step's sum, fetch and addition. The host's work has no cost, so the time is unknown.
    assert replay.kernels.total() == 60 and replay.unknown


def test_a_parked_tensor_says_that_it_is_on_the_host():
    def forward(x):
        parked = x.cpu()
        assert (x.device.type, parked.device.type, parked.is_cuda) == ("cuda", "cpu", False)
        return parked + torch.zeros(parked.shape, device=parked.device)

    assert tensors_at_peak(Apply(forward)) == 1


def test_a_model_whose_own_device_is_the_cpu_still_runs_on_the_gpu():
    def forward(x, layer):
        parked = [(x + step).cpu() for step in range(9)]
        copies = [each.to("cpu") for each in parked]
        return [layer(each).sum() for each in copies]

    # The input, its nine copies and one result.
    assert tensors_at_peak(Apply(forward, nn.Linear(WIDTH, WIDTH, False))) == pytest.approx(11, abs=0.01)


class OffloadedSine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.to("cpu"))
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].to(gradient.device).cos()


@pytest.mark.parametrize(
    ("context", "step", "kept"),
    [
        (nullcontext, torch.sin, 1),
        (save_on_cpu, torch.sin, 0),
        (lambda: save_on_cpu(pin_memory=True), torch.sin, 0),
        (save_on_cpu, lambda x: checkpoint(lambda y: y.sin().sin(), x, use_reentrant=False), 0),
        (nullcontext, OffloadedSine.apply, 0),
        (nullcontext, lambda x: x.cpu().sin().to(x.device), 0),
    ],
)
def test_activations_that_are_saved_on_the_host(context, step, kept):
    def peak(depth):
        def forward(x, layer):
            x = layer(x)
            with context():
                for _ in range(depth):
                    x = step(x)
            return x

        return tensors_at_peak(Apply(forward, nn.Linear(WIDTH, WIDTH)), mode="train")

    assert peak(7) - peak(3) == 4 * kept


def test_a_model_that_swaps_its_layers_has_no_estimate():
    def forward(x, layer):
        output = layer.to(x.device)(x)
        layer.cpu()
        return output

    with pytest.raises(NoEstimate):
        replayed(Apply(forward, nn.Linear(WIDTH, WIDTH)))


@pytest.mark.parametrize(("mode", "length"), [("inference", 1), ("inference", 30), ("train", 4)])
def test_a_bounded_bank_counts_at_its_full_size(mode, length):
    def peak(length):
        bank = deque(maxlen=length)

        def forward(x, layer):
            output = layer(x)
            bank.append(output.detach().clone())
            return output.sum().expand(10**7).clone()

        return tensors_at_peak(Apply(forward, nn.Linear(WIDTH, WIDTH)), mode=mode)

    assert peak(length) - peak(0) == length


class Remembering(nn.Module):
    def __init__(self, keep, every=1):
        super().__init__()
        self.keep, self.every, self.calls, self.bank = keep, every, 0, []

    def forward(self, x):
        if self.calls % self.every == 0:
            self.bank.append(self.keep(x))
        self.calls += 1
        return x + 1


@pytest.mark.parametrize(
    ("keep", "every", "fits"),
    [(torch.sin, 1, False), (torch.sin, 5, False), (lambda x: x.sin().cpu(), 1, True), (torch.sum, 1, True)],
)
def test_a_model_that_grows_on_the_gpu_with_its_calls_does_not_fit(own_case, keep, every, fits):
    (estimate,) = estimate_case(own_case(lambda: Remembering(keep, every)), gpus_named(["h100"])).estimates
    assert estimate.fits is fits and (estimate.memory_mb is not None) == fits


class TwoMemories(nn.Module):
    """A short-term memory that is averaged into a long-term one whenever it holds `period` tensors."""

    def __init__(self, period, longest=None):
        super().__init__()
        self.period, self.longest, self.short, self.long = period, longest, [], []

    def forward(self, x):
        self.short.append(x.sin())
        if len(self.short) == self.period:
            self.long = [*self.long, sum(self.short)][-(self.longest or 10**6) :]
            self.short = []


@pytest.mark.parametrize("period", [2, 4, 18])
def test_a_long_term_memory_is_followed_past_the_emptying_of_the_short_one(period):
    assert replayed(TwoMemories(period, longest=5)).bytes_of("state") == (5 + period - 1) * TENSOR
    with pytest.raises(GrowingState):
        replayed(TwoMemories(period))


def test_a_deque_that_is_not_full_yet_is_not_said_to_grow_for_ever(own_case):
    (estimate,) = estimate_case(own_case(lambda: keeping_every(1, deque(maxlen=256))), gpus_named(["t4"])).estimates
    assert estimate.fits is None and estimate.memory_mb is None


@pytest.mark.parametrize("update", [lambda bank, x: bank[0].copy_(x.cpu()), lambda bank, x: bank.lerp_(x.cpu(), 0.1)])
def test_a_bank_that_is_only_written_on_the_host_stays_there(own_case, update):
    def factory():
        return holding(lambda x, held: update(held, x), torch.zeros(5, ROWS, WIDTH)), (torch.zeros(ROWS, WIDTH),)

    assert replay_case(own_case(factory)).peak.total() == TENSOR


def test_a_layer_that_is_moved_to_the_host_for_good_gets_no_estimate():
    with pytest.raises(NoEstimate):
        replayed(Apply(lambda x, layer: (layer(x), layer.to("cpu")), nn.Linear(WIDTH, WIDTH)))


def test_a_layer_that_is_moved_to_the_models_own_device_keeps_its_estimate():
    assert tensors_at_peak(Apply(lambda x, layer: layer.to("cpu")(x), nn.Linear(WIDTH, WIDTH))) == 2


def test_a_moving_average_through_data_takes_only_its_temporaries():
    @torch.no_grad()
    def forward(x, teacher, student):
        teacher.weight.data = teacher.weight.data * 0.99 + student.weight.data * 0.01

    module = Apply(forward, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    assert replayed(module).peak.total() == TENSOR + 3 * WEIGHT


def keeping_every(period, bank):
    """A model that keeps a tensor in every `period`th call, and none in its first."""
    calls = itertools.count(1)
    return Apply(lambda x: bank.append(x.sin()) if next(calls) % period == 0 else None)


@pytest.mark.parametrize("period", [2, 16])
def test_a_bank_that_starts_in_a_later_call_counts(period):
    # The new tensor is made before the oldest of the three is dropped.
    assert replayed(keeping_every(period, deque(maxlen=3))).peak.total() == (1 + 3 + 1) * TENSOR
    with pytest.raises(NoEstimate):
        replayed(keeping_every(period, []))


def test_the_largest_batch_allows_for_a_bank_that_starts_late(own_case):
    (estimate,) = estimate_case(
        own_case(lambda: keeping_every(2, deque(maxlen=3)), size=512), gpus_named(["t4"])
    ).estimates
    batch = (15360 * 2**20 - 1e9) / 1.2 / (5 * 3 * 8 * 512**2 * 4)
    assert batch / 1.03 <= estimate.largest_batch <= batch


@pytest.mark.parametrize("view", [lambda bank: bank[0], lambda bank: bank.expand(9, -1, -1, -1)])
def test_an_attribute_takes_the_bytes_of_its_storage(own_case, view):
    case = own_case(lambda: holding(lambda x, held: x + held.sum(), view(torch.zeros(3, ROWS, WIDTH))))
    assert replay_case(case).bytes_of("weights", "state") == 3 * TENSOR


def test_the_manuals_fine_tuning_is_estimated_as_torch_allocates_it(own_case):
    manual = {}
    exec("\n".join(blocks(ROOT / "docs/gpus.md", "python")), manual)
    width, depth, rank = 192, 12, 8
    case = own_case(lambda: manual["lora"](frames=4, size=64, backbone="vit-ti16"), frames=4, size=64, batch=2)
    case = case.but(mode="train", optimizer="adamw")
    trainable = depth * rank * (width + 3 * width)
    assert counts_of(case).trainable_params == trainable
    replay = replay_case(case)
    assert replay.bytes_of("optimiser") == 2 * 4 * trainable

    workload = build(case)
    held_bytes = workload.held_bytes()
    measured = inspect_first_calls(training_step(workload.call(), "adamw"), workload.module, held_bytes, 2)
    # The weights would hide an error in the rest, so they are left out.
    assert replay.peak.total() - held_bytes == pytest.approx(measured.peak_memory_mb * 1e6 - held_bytes, rel=0.1)


CACHING_MODEL = """
import functools
import torch

def table(frames):
    return torch.ones(frames, 5_000_000, device="{device}")

TABLES = {{}}
LONGEST = None
memoised = functools.lru_cache(table)

def in_a_global(frames):
    if frames not in TABLES:
        TABLES[frames] = table(frames)
    return TABLES[frames]

def in_a_default(frames, tables={{}}):
    if frames not in tables:
        tables[frames] = table(frames)
    return tables[frames]

def longest(frames):
    global LONGEST
    if LONGEST is None or len(LONGEST) < frames:
        LONGEST = table(frames)
    return LONGEST

def remembering(function):
    results = {{}}
    return lambda frames: results[frames] if frames in results else results.setdefault(frames, function(frames))

in_a_closure = remembering(table)

def on_the_function(frames):
    if frames not in on_the_function.tables:
        on_the_function.tables[frames] = table(frames)
    return on_the_function.tables[frames]

on_the_function.tables = {{}}

class Net(torch.nn.Module):
    tables = {{}}

    @classmethod
    def longest(cls, frames):
        if len(getattr(cls, "table", ())) < frames:
            cls.table = table(frames)
        return cls.table

    @staticmethod
    @functools.cache
    def static(frames):
        return table(frames)

    def in_the_class(self, frames):
        if frames not in self.tables:
            self.tables[frames] = table(frames)
        return self.tables[frames]

    def forward(self, clip):
        return clip.sum() + {source}(clip.shape[2]).to(clip.device)[0, 0]
"""
TABLE_FRAME, CLIP_FRAME = 4 * 5_000_000, 4 * 3 * 16**2


@pytest.fixture
def caching_case(own_case, tmp_path, monkeypatch):
    def make(source, device="cuda"):
        (tmp_path / "caching_model.py").write_text(CACHING_MODEL.format(source=source, device=device))
        return own_case(lambda: importlib.import_module("caching_model").Net())

    monkeypatch.syspath_prepend(tmp_path)
    yield make
    del sys.modules["caching_model"]


@pytest.mark.parametrize(
    ("source", "device"),
    [
        *((source, "cuda") for source in ("memoised", "in_a_global", "in_a_default", "longest")),
        *((source, "cuda") for source in ("in_a_closure", "on_the_function")),
        *((f"self.{method}", "cuda") for method in ("static", "in_the_class", "longest")),
        ("in_a_global", "cpu"),
    ],
)
def test_a_cache_holds_the_table_of_this_size_and_of_no_size_replayed_before(caching_case, source, device):
    case = caching_case(source, device)
    for frames in (4, 9, 9, 2):
        peak = replay_case(case.but(frames=frames)).peak.total()
        assert peak == pytest.approx(frames * (TABLE_FRAME + CLIP_FRAME), abs=4096)


def test_the_most_frames_do_not_depend_on_the_lengths_that_the_search_tried(caching_case):
    (estimate,) = estimate_case(caching_case("in_a_global"), gpus_named(["t4"])).estimates
    frames = (15360 * 2**20 - 1e9) / 1.2 / (TABLE_FRAME + CLIP_FRAME)
    assert frames / 1.03 <= estimate.most_frames <= frames


def test_a_cache_that_the_factory_fills_holds_no_earlier_size(own_case, caching_case):
    caching_case("in_a_global")
    model_file = importlib.import_module("caching_model")

    def factory(frames):
        model_file.in_a_global(frames)
        return model_file.Net()

    case = own_case(factory)
    peaks = [replay_case(case.but(frames=frames)).peak.total() for frames in (9, 2)]
    assert peaks[1] == pytest.approx(2 * (TABLE_FRAME + CLIP_FRAME), abs=4096)


def test_a_notebooks_cache_holds_no_earlier_size(own_case, tmp_path):
    cell = {"__name__": "__main__"}
    exec(compile(CACHING_MODEL.format(source="in_a_global", device="cuda"), str(tmp_path / "cell.py"), "exec"), cell)
    case = own_case(lambda: cell["Net"]())
    peaks = [replay_case(case.but(frames=frames)).peak.total() for frames in (9, 2)]
    assert peaks[1] == pytest.approx(2 * (TABLE_FRAME + CLIP_FRAME), abs=4096)


def test_a_table_that_the_factory_has_put_in_an_lru_cache_counts(own_case):
    table = functools.cache(lambda: torch.zeros(ROWS, WIDTH, device="cuda"))
    case = own_case(lambda: (table(), Apply(lambda x: x + table().sum()))[1])
    assert replay_case(case).bytes_of("state") == TENSOR


def test_a_librarys_object_among_the_globals_is_not_rolled_back(caching_case):
    case = caching_case("(CONSOLE.__setattr__('quiet', True) or in_a_global)")
    model_file = importlib.import_module("caching_model")
    model_file.CONSOLE = Console()
    replay_case(case)
    assert model_file.CONSOLE.quiet and not model_file.TABLES
