"""Estimates for GPUs: the search for what fits, the time, the data sheets, and the commands."""

import csv
import json
import random
from collections import Counter
from pathlib import Path

import pytest
import tiny_hub
import torch
from helpers import ROOT, Apply, case_of, stored_rows, write
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import framecost
from framecost.bench.counting.cases import counts_of
from framecost.bench.estimating.estimate import estimate_case
from framecost.bench.estimating.latency import Kernel, latency_of, trains_3d_convolutions
from framecost.bench.estimating.replay import ReplayOptions, replay_case
from framecost.bench.planning.gpus import gpus_named
from framecost.bench.workload.build import build, build_shapes
from framecost.models.outside.video_language import Cache

SHEET = "[mine]\nmemory_mib = 2048\ngb_per_s = 100\nfloat32_tflops = 2\nhalf_tflops = 8\nwatts = 50\n"
NET = "import torch\ndef build(): return torch.nn.Sequential(torch.nn.Conv3d(3, 64, 3, padding=1), torch.nn.ReLU())"


@pytest.mark.parametrize("mode", ["inference", "train"])
def test_the_largest_batch_and_the_most_frames_fit_and_one_more_does_not(own_case, mode):
    case = own_case(lambda: nn.Sequential(nn.Conv3d(3, 64, 3, padding=1), nn.GELU()), size=224, batch=2).but(mode=mode)
    for gpu, found in zip(gpus := gpus_named(["t4", "a100-80gb"]), estimate_case(case, gpus).estimates, strict=True):
        for axis, most in (("batch", found.largest_batch), ("frames", found.most_frames)):
            fits = [estimate_case(case.but(**{axis: n}), [gpu]).estimates[0].fits for n in (most, most + 1)]
            assert fits == [True, False]
        for parts in (found.memory_by_kind, found.memory_by_layer):
            assert sum(parts.values()) == pytest.approx(found.memory_mb)


def test_frames_come_in_the_steps_that_the_model_takes_and_a_fixed_clip_has_no_most(own_case):
    in_fours = own_case(lambda: Apply(lambda x: x.unflatten(2, (-1, 4)).exp().exp()), size=448, batch=3)
    fixed = own_case(lambda: Apply(lambda x: x.unflatten(2, (2, 4)).exp()))
    (stepped,), (only,) = (estimate_case(case, gpus_named(["t4"])).estimates for case in (in_fours, fixed))
    assert stepped.most_frames % 4 == 0 and 400 < stepped.most_frames < 15360 * 2**20 / (3 * 3 * 3 * 448**2 * 4)
    assert only.most_frames is None and only.largest_batch > 1


def test_a_model_that_takes_4k_plus_1_frames_gets_such_a_number(own_case):
    causal = own_case(
        lambda: Apply(lambda x: x[:, :, 1:].unflatten(2, (-1, 4)).exp().exp()), frames=17, size=448, batch=3
    )
    (found,) = estimate_case(causal, gpus_named(["t4"])).estimates
    assert found.most_frames % 4 == 1 and found.most_frames > 400


@pytest.mark.parametrize("draw", [random.random, lambda: torch.rand([])], ids=["python", "torch"])
@pytest.mark.parametrize(("chance", "is_known"), [(0.5, False), (0, True)])
def test_layers_that_are_dropped_at_random_have_no_count_and_no_estimate(own_case, draw, chance, is_known):
    def forward(x, first, *layers):
        x = first(x)
        for layer in layers:
            x = x if draw() < chance else layer(x)
        return x

    case = own_case(lambda: Apply(forward, *(nn.Conv3d(3, 3, 1) for _ in range(9)))).but(mode="train")
    assert (counts_of(case).macs is not None) == is_known
    assert (estimate_case(case, gpus_named(["t4"])).estimates[0].fits is not None) == is_known


def test_rows_on_other_inputs_say_so(cli):
    write({"net.py": NET + "\ndef long(frames=16): return build()"})
    shown = cli("table", "net.py:build", "net.py:long", "--counts-only", "--gpu", "t4", "--gpu", "l4").out
    assert shown.count("16 × 112², batch 1") == shown.count(" 8 × 112², batch 1") == 2


def test_a_factorys_own_inputs_need_no_memory_for_a_large_batch(own_case):
    case = own_case(lambda: (nn.Conv3d(3, 3, 1), torch.zeros(1, 3, 8, 224, 224)), size=224, batch=60_000)
    assert counts_of(case).macs == 60_000 * 9 * 8 * 224**2
    assert estimate_case(case, gpus_named(["h200"])).estimates[0].fits is False


def test_what_cannot_be_estimated_is_null_with_its_cause(own_case):
    needs_values = estimate_case(own_case(lambda: Apply(lambda x: x[x > 0])), gpus_named(["t4"]))
    assert needs_values.estimates[0].memory_mb is None and "shapes alone" in needs_values.doubts["estimates"]
    fourier = estimate_case(own_case(lambda: Apply(torch.fft.rfft)), gpus_named(["t4"]))
    assert (
        fourier.estimates[0].fits and fourier.estimates[0].latency_ms is None and "fft" in fourier.doubts["estimates"]
    )
    old, new = estimate_case(own_case(nn.ReLU).but(dtype="bfloat16"), gpus_named(["t4", "l4"])).estimates
    assert old.latency_ms is None and new.latency_ms > 0


@given(
    st.sampled_from(["product", "convolution", "3D convolution", "elementwise"]),
    st.integers(0, 10**13),
    st.integers(1, 10**11),
)
def test_no_estimate_beats_the_data_sheet_and_the_range_holds_it(kind, macs, moved):
    for gpu in gpus_named(["all"]):
        found = latency_of(Counter({Kernel(kind, macs, moved, "half"): 1}), gpu.but(time_factor=None))
        low, high = found.range
        assert found.ms >= max(2 * macs / gpu.half_tflops / 1e9, moved / gpu.gb_per_s / 1e6)
        assert low < found.ms < high <= 3 * low


def test_small_kernels_wait_for_their_launches_on_any_gpu():
    small = Counter({Kernel("elementwise", 0, 1000): 500})
    slow, fast = (latency_of(small, gpu) for gpu in gpus_named(["t4", "h200"]))
    assert slow == fast and slow.waits_for_launches


def test_the_range_covers_co3ds_time_for_i3d():
    (found,) = estimate_case(case_of("i3d-r50", batch=8, frames=8), gpus_named(["RTX 2080 Ti"])).estimates
    assert found.latency_range[0] < 1000 * 8 / 77.15 < found.latency_range[1] <= 3 * found.latency_range[0]


@pytest.mark.parametrize("model", ["tsm-r50", "slowfast-4x16"])
def test_the_estimates_of_a_training_step_against_those_measured_on_an_h100(model):
    rows = csv.DictReader((ROOT / "benchmarks/h100.csv").read_text().splitlines())
    (row,) = (row for row in rows if (row["model"], row["dtype"], row["mode"]) == (model, "autocast", "train"))
    case = case_of(model, batch=int(row["batch"])).but(dtype="autocast", mode="train", optimizer="adamw")
    replay, (gpu,) = replay_case(case), gpus_named(["h100"])
    assert replay.peak.total() / 1e6 == pytest.approx(float(row["allocated_mb"]), rel=0.02)
    # A range that would miss the measurement is not given.
    low, high = latency_of(replay.kernels, gpu).range
    assert (low < float(row["ms"]) < high) == (not trains_3d_convolutions(replay.kernels, gpu)) == (model == "tsm-r50")


def test_names_take_any_letter_case_and_spacing():
    names = ["RTX 4090", "4090", "A100_80GB", "NVIDIA H100", "Tesla T4"]
    assert [gpu.name for gpu in gpus_named(names)] == ["rtx4090", "a100-80gb", "h100", "t4"]


@pytest.mark.parametrize(
    ("words", "sheet", "message"),
    [
        ("--gpu rtx409", "", "Did you mean rtx4090"),
        ("--gpu A100", "", "Did you mean a100-40gb or a100-80gb"),
        ("--gpu NVIDIA-H100-80GB-HBM3", "", "Did you mean h100?"),
        ("--gpu 0", "", "rtx5090"),
        ("--gpu my.toml", SHEET + 'name = "x"', "The name goes in the brackets"),
        ("--gpu my.toml", SHEET.replace("mine", "RTX 3060"), "no space or dot"),
        ("--gpu my.toml", SHEET.replace("mine", "orin.64"), 'Write ["orin.64"]'),
        ("--gpu none.toml", "", "Cannot read none.toml"),
        ("--gpu my.toml", SHEET.replace("watts = 50", ""), "[mine] lacks watts"),
        ("--gpu my.toml", SHEET.replace("2048", "24"), "memory_mib of [mine] cannot be 24"),
        ("--gpu my.toml", SHEET.replace("watts", "wats"), "Did you mean watts"),
        ("--gpu my.toml", SHEET.replace("[mine]", ""), "belongs to no GPU"),
        ("--gpu my.toml,t4", SHEET.replace("mine", "t4"), "two data sheets for t4"),
        ("--optimizer adamw", "", "--mode train"),
        ("--new-tokens 4", "", "is for a video-language model"),
    ],
)
def test_bad_input_names_its_cause(cli, words, sheet, message):
    write({"my.toml": sheet})
    done = cli("count", "pool-avg", *words.split())
    assert done.status == 2 and message in done.err


def test_count_prints_estimates_as_estimates_and_writes_nothing(cli):
    write({"net.py": NET})
    Path("my.toml").write_text(SHEET, encoding="utf-8-sig", newline="\r\n")
    words = ["count", "net.py:build", "--gpu", "my.toml,h100", "--mode", "train", "--dtype", "tf32", "--batch", "32"]
    mine, h100 = json.loads(cli(*words, "--json").out)["estimates"]
    assert (mine["gpu"], mine["fits"], mine["latency_ms"], h100["fits"]) == ("mine", False, None, True)
    assert h100["memory_mb"] > 3 * 32 * 64 * 8 * 112**2 * 4 / 1e6
    shown = cli(*words).out
    assert (
        "not measured" in shown
        and "fits h100 (up to batch" in shown
        and "does not fit mine (which holds batch" in shown
    )
    assert not Path("results").exists()


def test_a_tables_exports_keep_estimates_apart_and_other_gpus_are_added(cli):
    write({"net.py": NET})
    words = ["table", "net.py:build", "--counts-only", "--out", "out", "--format", "csv"]
    (row,) = csv.DictReader(cli(*words, "--gpu", "t4").out.splitlines())
    assert all(
        name.startswith("Estimated")
        for name in row.keys() - {"Model", "GPU", "Batch", "Frames", "Size", "Type", "Mode"}
    )
    assert (
        stored_rows("out")[0]["latency_ms"] is None and "Estimates for other GPUs" in Path("out/report.md").read_text()
    )
    assert "~" in repr(framecost.report(framecost.load("out")))
    added = json.loads(cli(*words[: words.index("--out") + 2], "--gpu", "h100", "--json").out)
    assert {len({estimate["gpu"] for estimate in row["estimates"]} - {"h100"}) > 0 for row in added} == {True}


def test_a_memory_budget_needs_only_counts(cli):
    write({"net.py": "import torch\ndef build(): return torch.nn.ReLU()"})
    # The clip and its copy take 0.3 MB a frame.
    done = cli("run", "net.py:build", "--frames", "4,8,16", "--counts-only", "--budget-mb", "3")
    assert "By estimate, the longest clips within the budget: net.py:build (T=8)." in done.out


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {make.__name__: make(tmp_path_factory.mktemp("hub")) for make in (tiny_hub.qwen, tiny_hub.llava)}


# Keys and values, in two layers, for two heads of 12 floats.
TOKEN_BYTES = 2 * 2 * 2 * 12 * 4


@pytest.mark.parametrize("family", ["qwen", "llava"])
def test_the_cache_grows_as_in_transformers_own_generation(folders, family, monkeypatch):
    # So small a model fits thousands of videos, over which it loops.
    monkeypatch.setattr("framecost.bench.estimating.limits.LARGEST_BATCH", 2)
    case = case_of(folders[family], frames=4, size=56).but(new_tokens=7)
    counts, workload = counts_of(case), build(case)
    settings = {"min_new_tokens": 8, "max_new_tokens": 8, "return_dict_in_generate": True}
    theirs = workload.module.model.generate(**workload.plain.kwargs, **settings).past_key_values
    assert counts.cache_bytes == theirs.get_seq_length() * TOKEN_BYTES == (counts.tokens + 7) * TOKEN_BYTES
    steps = workload.module.generating(**workload.plain.kwargs)
    assert [next(steps).bytes for _ in range(8)][-1] == counts.cache_bytes
    (found,) = estimate_case(case, gpus_named(["t4"])).estimates
    # Its context of 100 tokens is the limit, and not the memory.
    assert 0 < found.token_ms < found.latency_ms and counts_of(case.but(frames=found.most_frames)).tokens + 7 <= 100
    with pytest.raises(framecost.InputError, match="context"):
        counts_of(case.but(frames=found.most_frames + 2))
    assert found.limited_by["most_frames"] == "context"


@pytest.mark.parametrize("family", ["qwen", "llava"])
def test_a_replayed_batch_has_the_inputs_that_the_processor_makes(folders, family, monkeypatch):
    monkeypatch.setattr("framecost.bench.workload.build.LARGEST_TRIED_CLIP", 0)
    case = case_of(folders[family], frames=4, size=56, batch=3)
    real = build(case).plain.tensors()
    expanded = replay_case(case)
    assert expanded.bytes_of("inputs") == sum(tensor.nbytes for tensor in real)
    monkeypatch.undo()
    assert expanded.workspace_bytes == replay_case(case).workspace_bytes


@pytest.mark.parametrize("family", ["qwen", "llava"])
def test_a_long_video_is_replayed_without_its_pixels_to_the_same_peak(folders, family, monkeypatch):
    case = case_of(folders[family], frames=4, size=56)
    with_pixels = replay_case(case)
    monkeypatch.setattr("framecost.models.outside.video_language._LARGEST_BLANK_VIDEO", 0)
    without = replay_case(case)
    assert (without.peak, without.workspace_bytes) == (with_pixels.peak, with_pixels.workspace_bytes)
    inputs = build_shapes(case).module.blank_inputs((4, 56, 56, 3))
    assert inputs["pixel_values_videos"].is_meta


def test_skipping_repeated_layers_leaves_the_peak_as_it_is(tmp_path):
    vision = {"depth": 6, "embed_dim": 32, "hidden_size": 48, "num_heads": 2, "mlp_ratio": 64}
    case = case_of(tiny_hub.qwen(tmp_path, vision=vision), frames=8, size=56)
    whole = replay_case(case)
    skipping = replay_case(case, ReplayOptions(peak_only=True))
    assert skipping.peak.total() == whole.peak.total() and skipping.operators < whole.operators


def test_skipping_repeated_windows_leaves_the_peak_as_it_is(tmp_path):
    # Qwen2-VL's one vision layer attends to each pair of frames in a call of its own.
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 48, "num_heads": 2, "mlp_ratio": 64}
    case = case_of(tiny_hub.qwen(tmp_path, vision=vision), frames=8, size=56, batch=4)
    whole = replay_case(case)
    skipping = replay_case(case, ReplayOptions(peak_only=True))
    assert skipping.peak.total() == whole.peak.total() and skipping.operators < whole.operators


def test_a_sliding_window_stops_growing():
    assert Cache([(10, 8, None), (10, 8, 16), (15, 8, 16)]).growth_bytes(100) == 8 * (100 + 5)


@pytest.mark.slow
def test_new_tokens_are_timed_here(cli, folders):
    done = cli(
        "table", folders["llava"], "--new-tokens", "5", "--effort", "quick", "--dtype", "autocast", "--out", "out"
    )
    (row,) = stored_rows("out")
    low, high = row["token_interval_ms"]
    assert 0 < low <= row["token_ms"] <= high and "Each new token then takes" in done.out
    assert row["token_memory_mb"] * 1e6 > 4 * row["params"] + row["cache_bytes"] / 2
