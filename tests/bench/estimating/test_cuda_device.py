"""A replay follows what a model does only on a GPU: its branches, its devices and its autocast."""

import sys

import pytest
import torch
from helpers import Apply, case_of
from torch import nn
from torch.utils.checkpoint import checkpoint

from framecost.bench.counting.cases import counts_of
from framecost.bench.estimating.estimate import estimate_case
from framecost.bench.estimating.replay import ReplayOptions, replay_case
from framecost.bench.planning.gpus import gpus_named

pytestmark = pytest.mark.filterwarnings("ignore:There is no GPU")
# The branch for the CPU allocates this many floats, and the one for CUDA none.
LARGE = 10**9


def branching(is_on_gpu, x):
    return x.sum() if is_on_gpu else x.sum().expand(LARGE).clone()


@pytest.mark.parametrize(
    "asks",
    [
        lambda x: x.is_cuda,
        lambda x: not x.is_cpu,
        lambda x: (x + 1).device.type == "cuda",
        lambda x: str(x.device).startswith("cuda") and x.device != torch.device("cpu"),
        lambda x: torch.cuda.is_available(),
        lambda x: torch.zeros(3, device=x.device).is_cuda and x.cuda().to("cuda:0").is_cuda,
        lambda x: isinstance(torch.Generator(device=x.device), torch.Generator) and not torch.cuda.synchronize(),
    ],
)
def test_a_branch_for_cuda_is_taken(own_case, asks):
    was_available = torch.cuda.is_available()
    assert replay_case(own_case(lambda: Apply(lambda x: branching(asks(x), x)))).peak.total() < LARGE
    assert (torch.zeros(1).device.type, torch.cuda.is_available()) == ("cpu", was_available)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_takes_the_same_branch_again(own_case, reentrant):
    def part(x):
        return branching(x.is_cuda, (x * torch.ones(1, device=x.device)).sin())

    module = Apply(lambda x, layer: checkpoint(part, layer(x), use_reentrant=reentrant), nn.Conv3d(3, 2, 1))
    assert replay_case(own_case(lambda: module).but(mode="train")).peak.total() < LARGE


def test_a_branch_on_the_gpus_generation_gives_each_its_own_estimate(own_case):
    case = own_case(lambda: Apply(lambda x: branching(torch.cuda.get_device_capability()[0] >= 8, x)))
    older, later = estimate_case(case, gpus_named(["t4", "l4"])).estimates
    assert later.memory_mb < 1 < 4 * LARGE / 1e6 < older.memory_mb


def test_a_branch_that_cannot_be_replayed_withholds_the_estimate(own_case):
    def forward(x):
        return __import__("a_library_of_cuda_kernels").run(x) if x.is_cuda else x

    assert estimate_case(own_case(lambda: Apply(forward)), gpus_named(["t4"])).estimates[0].fits is None


MODEL_FILE = f"""
import torch
from torch import nn
from device_settings import DEVICE

FUSED = DEVICE == "cuda"
WIDTH = 1

class Model(nn.Module):
    def __init__(self, fused=FUSED):
        super().__init__()
        self.fused = fused and torch.cuda.is_available()
        self.weight = nn.Parameter(torch.load(__file__ + ".pt", map_location=DEVICE).repeat(WIDTH))

    def forward(self, clip):
        return clip.sum() if self.fused and FUSED else clip.sum().expand({LARGE}).clone()

def build(size=8):
    return Model().to(DEVICE)
"""


def test_what_a_file_learns_on_import_is_followed_and_then_undone(tmp_path, monkeypatch, scratch_registry):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    settings = 'import torch\nDEVICE = "cuda" if torch.cuda.is_available() else "cpu"\n'
    (tmp_path / "device_settings.py").write_text(settings)
    (tmp_path / "asking_model.py").write_text(MODEL_FILE)
    torch.save(torch.zeros(1), tmp_path / "asking_model.py.pt")
    case = case_of("asking_model.py:build")
    try:
        # A calling program may change the globals of a file that it has imported.
        sys.modules["asking_model"].WIDTH = 1000
        replay = replay_case(case)
        assert replay.bytes_of("weights") == 4000 and replay.peak.total() < LARGE
        assert torch.cuda.is_available() == sys.modules["asking_model"].FUSED
    finally:
        del sys.modules["asking_model"], sys.modules["device_settings"]


def test_autocast_as_a_decorator_gives_the_types_that_it_would_on_cuda(own_case):
    found = []
    layer = nn.Linear(16, 16)

    class InFloat32(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(context, x):
            return x

    in_bfloat16 = torch.autocast("cuda", torch.bfloat16)(nn.Linear(16, 16).forward)
    in_float32 = torch.autocast("cuda", torch.float32)(nn.Linear(16, 16).forward)

    @torch.autocast("cuda")
    def forward(x, layer):
        half = layer(x)
        results = [half, in_bfloat16(half), in_float32(half), InFloat32.apply(half), torch.dot(*[half.flatten()] * 2)]
        found.extend([result.dtype for result in results])
        found.extend([torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")])

    # The log changes with each call, and would have the replay wait for late state.
    replay_case(own_case(lambda: Apply(forward, layer)), ReplayOptions(may_start_late=False))
    half, full = torch.float16, torch.float32
    assert found == [half, torch.bfloat16, full, full, half, True, half]
    assert torch.get_autocast_dtype("cpu") == torch.bfloat16 and not torch.is_autocast_enabled("cpu")


def test_a_model_that_needs_its_float32_part_is_counted_and_estimated(own_case):
    def forward(x, first, gate):
        x = first(x)
        with torch.autocast("cuda", torch.float32):
            x = gate(x)
        assert x.dtype == torch.float32
        return x

    case = own_case(lambda: Apply(forward, nn.Conv3d(3, 4, 1), nn.Conv3d(4, 5, 1)), frames=2).but(dtype="autocast")
    positions = 2 * 16**2
    assert counts_of(case).macs == positions * (3 * 4 + 4 * 5)
    assert [kernel.precision for kernel in replay_case(case).kernels if kernel.macs] == ["half", "float32"]


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_layer_with_autocast_can_still_be_scripted():
    class Layer(nn.Module):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return x + 1

    assert torch.jit.script(Layer())(torch.ones(1)) == 2
