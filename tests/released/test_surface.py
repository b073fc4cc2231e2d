"""What a release offered still works. The pins were written by support/surface.py, run on that release."""

import json
from importlib import import_module
from pathlib import Path

import pytest
import surface
import torch
from helpers import write

import framecost

PINS = [json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json")]
each_release = pytest.mark.parametrize("pin", PINS)


@each_release
def test_every_flag_takes_what_it_took(pin):
    today = surface.flags()
    for flag, released in pin["flags"].items():
        now = today[flag]
        # The default preset now depends on the device, and the changelog gives the upgrade step.
        default = None if flag == "table --preset" else released["default"]
        assert [now[key] for key in ("takes", "default")] == [released["takes"], default], flag
        assert now["repeats"] >= released["repeats"] and now["required"] <= released["required"], flag
        assert not now["choices"] or set(now["choices"]) >= set(released["choices"]) > set(), flag


@each_release
def test_every_call_takes_what_it_took(pin):
    today = surface.calls()
    for name, released in pin["calls"].items():
        now = today[name]
        positional = [parameter for parameter in released if "POSITIONAL" in parameter[1]]
        assert now[: len(positional)] == positional, name
        assert [parameter for parameter in released if parameter not in now] == [], name
        assert all(default is not None for *_, default in (each for each in now if each not in released)), name


@each_release
def test_every_model_keeps_its_name_and_its_defaults(pin):
    today = json.loads(json.dumps(surface.models()))
    assert {name: {key: today[name][key] for key in known} for name, known in pin["models"].items()} == pin["models"]


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("framecost", ["experiment", "list_models", "profile", "report", "run", "table"]),
        ("framecost.models.backbones.catalog", ["image_network"]),
        ("framecost.models.claims", ["Claim", "order_is"]),
        ("framecost.models.parts.framewise", ["Framewise"]),
        ("framecost.models.registry", ["register"]),
        ("framecost.pytest_plugin", ["benchmark_module"]),
    ],
)
def test_the_public_imports_stay_where_they_are(module, names):
    assert set(names) <= set(dir(import_module(module)))


def test_the_calls_return_what_they_returned():
    module, clip = torch.nn.Conv3d(3, 5, (3, 1, 1)), torch.randn(1, 3, 6, 2, 2)
    macs = 4 * 2 * 2 * 5 * 9

    cost = framecost.count(module, clip)
    assert (cost.params, cost.macs, cost.flops, cost.bytes_moved, cost.uncounted) == (50, macs, 2 * macs, 0, ())
    assert (cost.attention_macs, cost.counted_by) == (0, "shapes")
    assert cost.by_module[""].items() >= {"params": 50, "macs": macs, "bytes_moved": 0}.items()
    assert cost.by_operator["aten::convolution"].items() >= {"calls": 1, "macs": macs, "bytes_moved": 0}.items()

    seen = framecost.probe(module, clip)
    assert (seen.order, seen.receptive_field, seen.output_receptive_field) == ("sensitive", 3, 3)
    assert seen.causal is False

    timed = framecost.measure(module, clip)
    assert min(timed.samples_ms) <= timed.latency_ms <= max(timed.samples_ms) and len(timed.interval_ms) == 2

    live = framecost.stream(module, frames=3)
    assert (live.method, live.look_ahead, live(clip[:, :, 0], None)[0].shape) == ("window", 1, (1, 5, 1, 2, 2))
    assert issubclass(framecost.InputError, ValueError)


CASE = "model frames size batch classes backbone options layout device threads dtype optimize mode fps video flow"
COUNTS = "params macs flops attention_macs bytes_moved uncounted counted_by estimated_memory_mb"
EXTRAS = "baseline extra_params extra_macs extra_bytes_moved"
FVCORE = "fvcore_macs fvcore_total stock_fvcore_macs stock_fvcore_misses"
PROBED = "order receptive_field causal output_receptive_field probe_layer probe_frames probe_size"
ESTIMATES = "params macs uncounted status estimated_memory_mb estimated_latency_ms estimated_case_s"


@pytest.mark.parametrize(
    ("words", "is_list", "keys"),
    [
        ("count net.py:a --by module", False, f"{CASE} {COUNTS} by_module"),
        ("count net.py:a --baseline net.py:b --by operator --fvcore", False, f"{CASE} {EXTRAS} {FVCORE} by_operator"),
        ("count net.py:a net.py:b", True, f"{CASE} {COUNTS}"),
        ("probe net.py:a --size 4", False, f"{CASE} {PROBED}"),
        ("run net.py:a --dry-run", True, f"{CASE} {ESTIMATES}"),
        ("list lstm", True, "model summary baseline backbone frames size classes options"),
    ],
)
def test_json_keeps_its_keys_and_these_commands_write_nothing(cli, words, is_list, keys):
    write(
        {"net.py": "import torch\ndef a(): return torch.nn.Conv3d(3, 5, 1)\ndef b(): return torch.nn.Conv3d(3, 2, 1)"}
    )
    printed = json.loads(cli(*words.split(), "--json").out)
    assert isinstance(printed, list) == is_list
    assert set(printed[0] if is_list else printed) >= set(keys.split())
    assert {path.name for path in Path().iterdir()} <= {"net.py", "__pycache__"}
