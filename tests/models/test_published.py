"""Counts of the published architectures, against independent implementations and reconstructions."""

from importlib.metadata import version

import pytest
import torch
from helpers import case_of, record

import framecost
from framecost.bench.counting.cases import count_case
from framecost.bench.planning import presets
from framecost.bench.runs.pipeline import blank_record
from framecost.models.registry import entries
from framecost.reports.formats.markdown import render
from framecost.reports.pages.published import published

# Frames, size, classes, parameters, macs.
REFERENCE = {
    "tsn-r50": (8, 224, 400, 24327632, 32703643648),
    "tsm-r50": (8, 224, 400, 24327632, 32703643648),
    "c3d": (16, 112, 101, 78409573, 38547378176),
    "i3d": (64, 224, 400, 12697264, 111153143808),
    "i3d-two-stream": (64, 224, 400, 25372576, 213494579200),
    "inception-lstm": (25, 224, 400, 8952880, 37517568000),
    "inception-two-stream": (11, 224, 400, 12073120, 3664269312),
    "c3d-bn": (16, 112, 400, 79645520, 19820511232),
    "i3d-r50": (8, 256, 400, 28043472, 37106089984),
    "slowfast-4x16": (32, 256, 400, 34480216, 36101963776),
    "slowfast-8x8": (32, 256, 400, 34566488, 65711652864),
    "x3d-m": (16, 224, 400, 3794322, 4732468736),
    "timesformer-space": (8, 224, 400, 86106256, 140504788992),
    "timesformer-joint": (8, 224, 400, 86112400, 179562805248),
    "timesformer-divided": (8, 224, 400, 121566352, 195830280192),
    "lrcn": (16, 227, 101, 65421285, 19110429184),
    "cnn-m-two-stream": (11, 224, 101, 181335594, 4277888928),
    "karpathy-single": (1, 170, 487, 73908071, 1271991840),
    "karpathy-early": (10, 170, 487, 74221703, 2290982208),
    "karpathy-late": (16, 170, 487, 125288295, 2525211712),
    "karpathy-slow": (10, 170, 487, 75511751, 4588786176),
    "swin3d-t": (32, 224, 400, 28158070, 87764152320),
    "mvit-v2-s": (16, 224, 400, 34537744, 64223815872),
    "videomae-b": (16, 224, 400, 86534800, 180344893440),
    "vivit-b": (32, 224, 400, 88954000, 451524753408),
    "vjepa2-l": (16, 256, 174, 375485998, 935242938368),
    "videomamba-ti": (16, 224, 400, 7035280, 20584270848),
    "videomamba-s": (16, 224, 400, 25571728, 77248960512),
    "videomamba-m": (16, 224, 400, 73880464, 226196259840),
    "torchvision:r3d_18": (16, 112, 400, 33371472, 40696553472),
    "torchvision:s3d": (16, 224, 400, 8320048, 17978771456),
}
SECOND_LSTM_BIAS = {"inception-lstm": 4 * 512, "lrcn": 4 * 256}
# At 256 pixels PySlowFast runs its classifier on 2 x 2 positions, and ours runs once after pooling.
THREE_MORE_CLASSIFIERS = {"i3d-r50": 3 * 2048 * 400, "slowfast-4x16": 3 * 2304 * 400, "slowfast-8x8": 3 * 2304 * 400}


@pytest.mark.parametrize("name", REFERENCE)
def test_counts_at_the_papers_input(name):
    frames, size, classes, params, macs = REFERENCE[name]
    case = case_of(name)
    cost = count_case(case)
    assert (case.frames, case.size, case.classes) == (frames, size, classes)
    assert cost.params == params + SECOND_LSTM_BIAS.get(name, 0)
    assert cost.macs == macs - THREE_MORE_CLASSIFIERS.get(name, 0)
    assert (cost.uncounted, cost.counted_by) == ((), "shapes")


def test_every_published_entry_has_a_reference():
    classifiers = {name for name, entry in entries().items() if entry.publication and not entry.is_generator}
    assert classifiers == {name for name in REFERENCE if ":" not in name}


def test_other_inputs():
    tsm = count_case(case_of("tsm-r50", frames=3, classes=174))
    assert (tsm.params, tsm.macs) == (23_508_032 + 2049 * 174, 3 * (4_087_136_256 + 2048 * 174))
    assert count_case(case_of("x3d-m", frames=13, size=160)).macs == pytest.approx(1.96e9, abs=0.005e9)
    # Twice the frames leave two steps after the last pool, so FC6 reads 2 x 8192 values.
    assert count_case(case_of("c3d", frames=32)).params == 78_409_573 + 8192 * 4096


@pytest.mark.parametrize(("name", "class_tokens"), [("videomae-b", 0), ("vivit-b", 1)])
def test_a_librarys_model_of_one_length_is_built_again_for_another(name, class_tokens):
    # The ViViT of transformers 4 takes only square frames.
    size = (96, 96) if name == "vivit-b" and version("transformers").startswith("4.") else (64, 96)
    patches = 3 * (size[0] // 16) * (size[1] // 16)
    width = 768
    tokens = patches + class_tokens
    expected = patches * 2 * width**2 + 12 * (12 * tokens * width**2 + 2 * tokens**2 * width) + 400 * width
    assert count_case(case_of(name, frames=6, size=size)).macs == expected


def test_mvit_says_what_it_takes():
    with pytest.raises(framecost.InputError, match="--frames 16 --size 224"):
        count_case(case_of("mvit-v2-s", frames=8))


def test_the_preset_leaves_out_what_cannot_be_built(monkeypatch):
    monkeypatch.setattr(presets, "find_spec", lambda library: library != "transformers")
    warnings = []
    names = presets.preset_models("published", [], warnings.append)
    assert {n for n in REFERENCE if ":" not in n} - set(names) == {"videomae-b", "vivit-b", "vjepa2-l"}
    assert "videomae-b, vivit-b, vjepa2-l. Run: pip install" in warnings[0]


def test_a_clip_too_large_to_run_is_counted():
    tokens, width = 96 * 28 * 28 + 1, 768
    cost = count_case(case_of("timesformer-joint", frames=96, size=448))
    assert cost.macs == 12 * (12 * tokens * width**2 + 2 * tokens**2 * width) + (tokens - 1 + 400 / 768) * width**2


def test_a_clip_too_small_is_refused():
    with pytest.raises(framecost.InputError, match="Raise --size or --frames"):
        count_case(case_of("c3d", frames=4))


def test_the_printed_i3d_r50_figure_includes_training_mode_batch_norm():
    with torch.device("meta"):
        network, elements = framecost.create("i3d-r50"), []
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm3d):
                layer.register_forward_hook(lambda _, args, result: elements.append(result.numel()))
        network(torch.empty(1, 3, 8, 256, 256))
    assert round((REFERENCE["i3d-r50"][4] + 5 * sum(elements)) / 1e9, 2) == 37.53


def report_on(names, **request):
    counts = {name: {"params": REFERENCE[name][3], "macs": REFERENCE[name][4]} for name in names}
    records = [blank_record(case_of(name, **request), record().run).but(**counts[name]) for name in names]
    return " ".join(render(published(records).document).split())


def test_the_report_explains_every_pair_that_differs():
    report = report_on([name for name in REFERENCE if ":" not in name])
    reasons = report.partition("## Why figures differ")[2].partition("##")[0]
    differing = [
        "i3d",
        "i3d-two-stream",
        "c3d-bn",
        "i3d-r50",
        "vivit-b",
        "videomamba-ti",
        "videomamba-s",
        "videomamba-m",
    ]
    assert [line.split()[0] for line in reasons.split(" - ")[1:]] == differing
    assert reasons.count("fvcore skips the fused operator") == 3
    assert "(macs +2.9%)" in reasons
    assert "| timesformer-divided | 1 × 3 | 587.5 |" in report
    assert "| lrcn † |" in report
    assert "| tsm-r50 | Something-Something V1 | 47.3 |" in report.partition("## Published accuracies")[2]


def test_printed_figures_are_withheld_at_another_input():
    assert "38.5 |" not in report_on(["c3d"], size=128)
