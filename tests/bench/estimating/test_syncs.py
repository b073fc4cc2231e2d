"""Syncs and kernels. The expected syncs are from torch's CUDA sources and its own tests of set_sync_debug_mode."""

import functools
import importlib.util
import inspect
import runpy
import warnings
from collections import deque

import numpy as np
import pytest
import torch
from helpers import Apply, case_of, write
from torch import nn
from torch.nn import functional as F

from framecost.bench.estimating.estimate import estimate_case
from framecost.bench.estimating.gpu_work import by_line, find_syncs, replay_by_site
from framecost.bench.estimating.replay import ReplayOptions, replay_call
from framecost.bench.planning.gpus import gpus_named
from framecost.bench.records.case import Case
from framecost.bench.workload.build import build
from framecost.bench.workload.call import Call

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs CUDA.")


def assign(x, index, value):
    x[index] = value


def positions(x):
    return torch.arange(2, device=x.device)


# Each gets a tensor of 4 x 4.
SYNCS = {
    "item": (1, lambda x: x.sum().item()),
    "bool": (1, lambda x: x if x.any() else -x),
    "int and float": (2, lambda x: (int(x.max()), float(x.min()))),
    "a tensor as a bound": (1, lambda x: x[: x.argmax()]),
    "a tensor as a position": (1, lambda x: x[x[0].argmax()]),
    "tolist": (1, lambda x: x.tolist()),
    "numpy": (1, lambda x: x.cpu().numpy().sum()),
    "forced numpy": (1, lambda x: x.numpy(force=True)),
    "a formatted number": (1, lambda x: f"{x.mean():.2f}"),
    "to the host and back": (2, lambda x: x.to("cpu").exp().to(x.device)),
    "read after a copy": (1, lambda x: [value.item() for value in x[0].cpu()]),
    "equal and allclose": (2, lambda x: (torch.equal(x, x + 1), torch.allclose(x, x + 1))),
    "nonzero": (1, lambda x: x.nonzero()),
    "where with one argument": (1, lambda x: torch.where(x > 0)),
    "a mask as an index": (1, lambda x: x[x > 0]),
    "a constant mask as an index": (1, lambda x: x[torch.ones(4, dtype=torch.bool, device=x.device)]),
    "masked_select": (1, lambda x: x.masked_select(x > 0)),
    "unique": (1, lambda x: x.unique()),
    "repeats in a tensor": (2, lambda x: x[:2].repeat_interleave(positions(x), 0)),
    "one_hot without classes": (1, lambda x: F.one_hot(x.argmax(0))),
    "bincount": (2, lambda x: x.argmax(0).bincount()),
    "a tensor from a list": (1, lambda x: x * torch.tensor([1.0, 2, 3, 4], device=x.device)),
    "a tensor from a number": (1, lambda x: x * torch.tensor(2.0, device=x.device)),
    "new_tensor": (1, lambda x: x * x.new_tensor([1.0, 2, 3, 4])),
    "new": (1, lambda x: x * x.new([1.0, 2, 3, 4])),
    "the type of another tensor": (1, lambda x: x + torch.ones(4).type(x.type())),
    "a type of CUDA's": (1, lambda x: x + torch.ones(4).type(torch.cuda.FloatTensor)),
    "the name of a type of the host's": (1, lambda x: x.type("torch.FloatTensor")),
    "its own type": (0, lambda x: x.type(x.type()).type(torch.float64).type(dtype=x.dtype)),
    "made on the host": (1, lambda x: x + torch.arange(4).to(x)),
    "from NumPy": (1, lambda x: x + torch.from_numpy(np.ones(4)).to(x.device)),
    "a list of tensors": (2, lambda x: torch.tensor([x.min(), x.max()])),
    "a list as an index": (1, lambda x: x[:, [0, 2]]),
    "positions on the host": (1, lambda x: x[torch.arange(2)]),
    "a number into one element": (1, lambda x: assign(x, (0, 0), 1.0)),
    "a number into positions": (1, lambda x: assign(x, positions(x), 1.0)),
    "a tensor under a mask": (1, lambda x: assign(x, x > 0, x.mean())),
    "a tensor as a fill": (1, lambda x: x.masked_fill(x > 0, x.min())),
    "a checked inverse": (1, lambda x: torch.linalg.inv(x)),
    "shapes": (0, lambda x: x.view(len(x) * x.shape[1]) / x.numel() if x.size(0) > 1 else x),
    "values on the host": (0, lambda x: x * int(torch.tensor(x.shape).prod()) * torch.arange(3).tolist()[1]),
    "a number on the host": (0, lambda x: x * torch.tensor(2.0)),
    "a branch on the host": (0, lambda x: x if torch.ones(1) > 0.5 else -x),
    "made on the GPU": (0, lambda x: x + torch.arange(4, device=x.device) + x.new_ones(4) + torch.zeros_like(x)),
    "to its own device": (0, lambda x: x.to(x.device).to(torch.float64).type_as(x)),
    "non-blocking": (0, lambda x: x + torch.ones(4).pin_memory().to(x.device, non_blocking=True)),
    "where and masked_fill": (0, lambda x: torch.where(x > 0, x, 0).masked_fill(x > 1, 0)),
    "a number under a mask": (0, lambda x: assign(x, x > 0, 0.0)),
    "a number into a slice": (0, lambda x: assign(x, (slice(None), 0), 0.0)),
    "positions on the GPU": (0, lambda x: x[x.topk(2, 0).indices]),
    "repeats as a number": (0, lambda x: x.repeat_interleave(2, 0)),
    "repeats with a size": (0, lambda x: x[:2].repeat_interleave(positions(x), 0, output_size=1)),
    "one_hot with classes": (0, lambda x: F.one_hot(x.argmax(0), 4) + F.one_hot(positions(x), 4)[0]),
    "quantile": (0, lambda x: x.quantile(0.5)),
    "an unchecked inverse": (0, lambda x: torch.linalg.inv_ex(x)),
}
# torch's debug mode does not report these, or reports several syncs for one.
OTHER_SYNCS = {
    "synchronize": (1, lambda x: torch.cuda.synchronize()),
    "a stream and an event": (
        2,
        lambda x: (torch.cuda.current_stream().synchronize(), torch.cuda.Event().synchronize()),
    ),
    "printing": (1, lambda x: str(x)),
}


def replayed(module, *inputs, on_values, **settings):
    case = Case(model="", frames=1, size=1, **settings)
    return replay_call(Call(module, inputs, {}), case, ReplayOptions(by_site=True, on_values=on_values))


def line_of(function, offset=0):
    return f"test_syncs.py:{inspect.getsourcelines(function)[1] + offset}"


def lines_in(amounts):
    return {where.rpartition("/")[2]: amount for where, amount in amounts.items()}


@pytest.mark.parametrize("name", SYNCS | OTHER_SYNCS)
def test_syncs_are_those_of_cuda_on_values_and_on_shapes(name):
    expected, function = (SYNCS | OTHER_SYNCS)[name]
    on_values = replayed(Apply(function), torch.randn(4, 4), on_values=True)
    assert on_values.syncs.total() == expected
    try:
        on_shapes = replayed(Apply(function), torch.randn(4, 4), on_values=False)
    except Exception:
        assert expected > 0
        return
    assert on_shapes.syncs == on_values.syncs
    assert on_shapes.kernels.total() == on_values.kernels.total()


def test_a_table_that_is_moved_once_is_no_sync_and_one_that_is_moved_each_time_is():
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.once = torch.ones(4)
            self.always = torch.ones(4)

        def forward(self, x):
            self.once = self.once.to(x.device)
            return x * self.once * self.always.to(x.device)

    replay = replayed(Tables(), torch.ones(4), on_values=False)
    assert lines_in(by_line(replay.syncs)) == {line_of(Tables.forward, 2): 1}


def test_positions_in_a_global_stay_on_the_gpu_when_the_model_is_run_after_failing_on_shapes(own_case, tmp_path):
    source = """
import torch
CACHE = {}
class Net(torch.nn.Module):
    def forward(self, x):
        if not CACHE:
            CACHE["order"] = torch.tensor([1, 0], device=x.device)
        return x[:, CACHE["order"]].sum().item()
"""
    write({tmp_path / "cached.py": source})
    spec = importlib.util.spec_from_file_location("cached", tmp_path / "cached.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    replay = replay_by_site(own_case(lambda: module.Net()))
    assert [site.operator for site in replay.syncs.elements()] == ["item"]


def test_the_globals_of_another_file_are_on_the_host(tmp_path):
    source = """
import torch
SIZES = torch.tensor([2, 2])
TABLE = torch.ones(2)
def scale(x):
    parts = x.split(SIZES.tolist())
    return [part * TABLE.to(x.device) for part in parts]
"""
    write({tmp_path / "utils.py": source, tmp_path / "net.py": "def forward(x):\n    return utils.scale(x)"})
    spec = importlib.util.spec_from_file_location("utils", tmp_path / "utils.py")
    utils = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(utils)
    forward = runpy.run_path(str(tmp_path / "net.py"))["forward"]
    forward.__globals__["utils"] = utils
    replay = replayed(Apply(forward), torch.ones(4), on_values=True)
    assert [site.operator for site in replay.syncs.elements()] == 2 * ["copy to the GPU"]


def test_the_backward_pass_counts_at_the_lines_of_the_forward_pass():
    def forward(x, linear):
        y = linear(x)
        return y[y > 0]

    replay = replayed(Apply(forward, nn.Linear(4, 4)), torch.randn(4, 4), on_values=True, mode="train")
    # The gradient is scattered back under the same mask.
    assert lines_in(by_line(replay.syncs)) == {line_of(forward, 2): 2}
    # The layer has a product forward, one for its weight's gradient, and a sum for its bias's.
    assert lines_in(by_line(replay.kernels_by_site))[line_of(forward, 1)] == 3


@pytest.mark.parametrize(
    ("expected", "function"),
    [
        (0, lambda y: assign(y, y > 0, 0.0)),
        (0, lambda y: assign(y[0], y[0] > 0, 0.0)),
        (2, lambda y: assign(y, positions(y), 0.0)),
        (2, lambda y: assign(y[0], positions(y), 0.0)),
        (1, lambda y: y.add_(y.exp().prod())),
        (1, lambda y: y.add_(y.exp().prod(0))),
        (1, lambda y: y.add_(y.exp().cumprod(0))),
    ],
)
def test_syncs_of_a_training_step(expected, function):
    def forward(x, linear):
        y = linear(x)
        function(y)
        return y.exp()

    replay = replayed(Apply(forward, nn.Linear(4, 4)), torch.randn(4, 4), on_values=False, mode="train")
    assert replay.syncs.total() == expected
    assert all(line_of(function) in " ".join(map(str, site.lines)) for site in replay.syncs)


def test_lengths_that_are_fetched_to_pack_sequences_are_one_sync():
    def forward(x):
        lengths = (x > 0).sum(1)
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu())
        return packed.data * int(packed.batch_sizes[0])

    replay = replayed(Apply(forward), torch.ones(4, 4), on_values=True)
    assert lines_in(by_line(replay.syncs)) == {line_of(forward, 2): 1}


def test_a_value_that_is_read_in_every_tenth_call_is_a_sync():
    class Logging(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x.sum().item() if self.calls % 10 == 0 else x

    replay = replayed(Logging(), torch.ones(4), on_values=True)
    assert lines_in(by_line(replay.syncs)) == {line_of(Logging.forward, 2): 1}


def attend(x):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, torch.ones(6, 6, device=x.device).tril().bool())


STAND_INS = {
    "attention": lambda: Apply(attend),
    "encoder": lambda: nn.TransformerEncoderLayer(16, 2, 8, dropout=0, batch_first=True),
    "multi-head": lambda: Apply(lambda x, layer: layer(x, x, x)[0], nn.MultiheadAttention(16, 2, batch_first=True)),
    "lstm": lambda: Apply(lambda x, layer: layer(x)[0], nn.LSTM(16, 4, 2, batch_first=True, bidirectional=True)),
    "gru": lambda: Apply(lambda x, layer: layer(x)[1], nn.GRU(16, 4)),
}


@pytest.mark.parametrize(("mode", "autocast"), [("inference", False), ("train", True)])
@pytest.mark.parametrize("name", STAND_INS)
def test_a_replay_on_values_has_the_true_values_and_the_costs_of_one_on_shapes(name, mode, autocast):
    outputs = deque(maxlen=1)

    def forward(x, linear, layer):
        with torch.autocast("cpu", enabled=autocast):
            outputs.append(layer(linear(x)).softmax(-1))
        return outputs[-1]

    model = Apply(forward, nn.Linear(16, 16), STAND_INS[name]()).eval()
    tokens = torch.randn(2, 6, 16)
    with torch.no_grad():
        expected = model.parts[1](model.parts[0](tokens)).softmax(-1)
    on_values = replayed(model, tokens, on_values=True, mode=mode)
    torch.testing.assert_close(outputs.pop().float(), expected, atol=3e-3 if autocast else 1e-5, rtol=0)
    on_shapes = replayed(model, tokens, on_values=False, mode=mode)
    assert on_values.kernels == on_shapes.kernels
    assert on_values.peak.total() == on_shapes.peak.total()


def test_a_model_that_needs_values_is_counted_by_running_it(own_case):
    def forward(x):
        return x.exp() / x.max().item()

    case = own_case(lambda: Apply(forward))
    (estimate,) = estimate_case(case, gpus_named(["h100"])).estimates
    assert (estimate.syncs, estimate.kernels, estimate.memory_mb) == (1, 3, None)
    assert lines_in(estimate.kernels_by_line) == {line_of(forward, 1): 3}
    assert lines_in(estimate.syncs_by_line) == lines_in(find_syncs(case).syncs_by_line) == {line_of(forward, 1): 1}


def test_torchs_own_layers_are_named_in_place_of_lines(own_case):
    case = own_case(lambda: nn.Sequential(nn.ReLU(), nn.Flatten(), nn.Sigmoid()))
    assert by_line(replay_by_site(case).kernels_by_site) == {"layer 0": 1, "layer 2": 1}


def syncs_on_cuda(call):
    call()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@needs_cuda
@pytest.mark.parametrize("name", SYNCS)
def test_each_sync_is_one_that_cuda_reports(name):
    expected, function = SYNCS[name]
    x = torch.randn(4, 4, device="cuda")
    assert syncs_on_cuda(lambda: function(x.clone())) == expected


NINE_MODELS = "tsm-r50 lrcn c3d i3d-r50 slowfast-4x16 x3d-m timesformer-divided swin3d-t attention-joint"


@needs_cuda
@pytest.mark.parametrize("model", NINE_MODELS.split())
def test_syncs_and_kernels_are_those_of_a_call_on_cuda(model):
    case = case_of(model)
    replay = replay_by_site(case, has_flash=torch.cuda.get_device_capability() >= (8, 0))
    call = build(case.but(device="cuda")).call()
    with torch.no_grad():
        assert replay.syncs.total() == syncs_on_cuda(call)
        with torch.profiler.profile() as profiler:
            call()
            torch.cuda.synchronize()
    launching_operators = [event for event in profiler.events() if event.name.startswith("aten::") and event.kernels]
    assert replay.kernels.total() == pytest.approx(len(launching_operators), rel=0.2)


@functools.cache
def cached_table(length):
    return torch.ones(length, device="cuda").cumsum(0).sin()


class SetsItselfUp(nn.Module):
    is_ready = False

    def forward(self, x):
        if not self.is_ready:
            x.sin().cos()
            self.is_ready = True
        return x.exp()


@pytest.mark.parametrize("module", [Apply(lambda x: x + cached_table(x.shape[-1])), SetsItselfUp()])
def test_the_kernels_of_a_first_call_alone_are_left_out(module):
    cached_table.cache_clear()
    call = Call(module, (torch.ones(2, 3),), {})
    replay = replay_call(call, Case(model="", frames=1, size=1), ReplayOptions(by_site=True, may_start_late=False))
    assert replay.kernels.total() == 1
