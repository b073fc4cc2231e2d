"""transformers' encoders, video-text and video-language models, from folders that hold no weights."""

import json
from pathlib import Path

import pytest
import tiny_hub
import torch
import transformers
from helpers import case_of

from framecost import InputError
from framecost.bench.counting.cases import counts_of
from framecost.bench.counting.counter import count_running
from framecost.bench.workload.build import build

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
PROMPT_TOKENS = 4


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {make.__name__: make(tmp_path_factory.mktemp("hub")) for make in (tiny_hub.qwen, tiny_hub.llava)}


def encoder_macs(sequences, tokens, width, inner, layers):
    return sequences * layers * (tokens * (4 * width**2 + 2 * width * inner) + 2 * tokens**2 * width)


def language_macs(tokens, text):
    width, head = text["hidden_size"], text["hidden_size"] // text["num_attention_heads"]
    weights = 2 * width**2 + 2 * width * head * text["num_key_value_heads"] + 3 * width * text["intermediate_size"]
    return text["num_hidden_layers"] * (tokens * weights + 2 * tokens**2 * width) + width * text["vocab_size"]


def check_stages(counts, vision, connector, tokens, text, extra_logits=0):
    macs = {stage: cost.macs for stage, cost in counts.stages.items()}
    head = text["hidden_size"] // text["num_attention_heads"]
    assert (macs["vision"], macs["connector"], counts.tokens) == (vision, connector, tokens)
    expected = language_macs(tokens, text) + extra_logits * text["hidden_size"] * text["vocab_size"]
    # The angles of the rotary embedding, on up to three axes, may be a matrix product.
    assert macs["language"] - expected in (0, tokens * head // 2, 3 * tokens * head // 2)
    assert sum(macs.values()) == counts.macs
    assert counts.cache_bytes == 2 * text["num_hidden_layers"] * tokens * text["num_key_value_heads"] * head * 4
    assert (counts.counted_by, counts.uncounted) == ("shapes", [])


def test_qwens_stages_follow_from_its_config(folders):
    # Three pairs of frames, each of 4 x 4 patches.
    vision = 3 * 16 * (3 * 2 * 14**2) * 32 + encoder_macs(3, 16, 32, 64, 2)
    tokens = 12 + PROMPT_TOKENS
    extra_logits = 0
    if transformers.__version__.startswith("4."):
        # Its rotary angles are an outer product of 4 positions and 4 frequencies, and every token gets logits.
        vision += 4 * 4
        extra_logits = tokens - 1
    counts = counts_of(case_of(folders["qwen"], frames=6, size=56))
    check_stages(counts, vision, 12 * (128 * 128 + 128 * 48), tokens, tiny_hub.TEXT, extra_logits)


def test_llavas_stages_follow_from_its_config(folders):
    vision = 5 * 16 * (3 * 8**2) * 32 + encoder_macs(5, 16, 32, 64, 2)
    # A newline token ends the video.
    counts = counts_of(case_of(folders["llava"], frames=5))
    check_stages(counts, vision, 5 * 16 * (32 * 48 + 48 * 48), 5 * 4 + 1 + PROMPT_TOKENS, tiny_hub.TEXT)


@pytest.mark.slow
def test_smolvlms_stages_follow_from_its_config():
    name = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    try:
        text = transformers.AutoConfig.from_pretrained(name).text_config.to_dict()
    except OSError:
        pytest.skip("the hub cannot be reached")
    counts = counts_of(case_of(f"hf:{name}", frames=3))
    vision = 3 * 1024 * (3 * 16**2) * 768 + encoder_macs(3, 1024, 768, 3072, 12)
    assert 3 * 64 < counts.tokens < 3 * 64 + 100
    check_stages(counts, vision, 3 * 64 * (16 * 768) * 576, counts.tokens, text)


@pytest.mark.parametrize("family", ["qwen", "llava"])
def test_a_real_run_has_the_counts_from_shapes(folders, family):
    case = case_of(folders[family], frames=4, size=56, batch=2)
    counts, real = counts_of(case), count_running(build(case).call())
    assert (real.macs, real.params, real._cache.bytes) == (counts.macs, counts.params, counts.cache_bytes)


@pytest.mark.parametrize("frames", [24, 4096])
def test_a_clip_past_the_context_names_the_most_that_fit(folders, frames):
    # 4 tokens a frame and 5 others, in a context of 100.
    assert counts_of(case_of(folders["llava"], frames=23)).tokens == 97
    with pytest.raises(InputError, match=r"context of 100 tokens\. At most 23 frames fit"):
        counts_of(case_of(folders["llava"], frames=frames))


def test_a_config_without_its_processor_is_refused(folders, tmp_path):
    (tmp_path / "config.json").write_text(Path(folders["llava"][3:], "config.json").read_text())
    with pytest.raises(InputError, match=r"processor.* beside config\.json"):
        case_of(f"hf:{tmp_path}")


@pytest.mark.slow
def test_a_budget_says_how_many_frames_are_affordable(cli, folders):
    options = ["--frames", "2,16,64", "--budget-ms", 5000, "--effort", "quick", "--out", "out", "--json"]
    done = cli("run", folders["llava"], *options)
    short, longer, refused = json.loads(done.out)
    assert (done.status, short["tokens"], longer["tokens"], refused["status"]) == (0, 13, 69, "unsupported")
    assert sum(stage["latency_ms"] for stage in longer["stages"].values()) == pytest.approx(longer["latency_ms"])
    assert all(stage["latency_ms"] > 0 and stage["macs"] > 0 for stage in longer["stages"].values())
    report = " ".join(Path("out/report.md").read_text().split())
    assert "T=64: unsupported" in report
    assert 'the prompt "Describe this video."' in report


def test_an_encoder_has_no_classifier_unless_it_is_given_classes(tmp_path):
    config = transformers.VideoMAEConfig(**SMALL, image_size=32, num_frames=4, architectures=["VideoMAEModel"])
    config.save_pretrained(tmp_path)
    bare, headed = case_of(f"hf:{tmp_path}"), case_of(f"hf:{tmp_path}", classes=7)
    expected = 8 * (3 * 2 * 16**2) * 32 + encoder_macs(1, 8, 32, 64, 2)
    assert (bare.classes, counts_of(bare).macs, counts_of(headed).macs) == (None, expected, expected + 7 * 32)


def test_a_video_text_model_is_built_for_the_clip_and_reads_its_texts(tmp_path):
    vision = SMALL | {"image_size": 32, "patch_size": 16, "mit_hidden_size": 32, "mit_num_attention_heads": 2}
    transformers.XCLIPConfig(text_config=SMALL, vision_config=vision, projection_dim=32).save_pretrained(tmp_path)
    one, three = (case_of(f"hf:{tmp_path}", frames=5, options={"texts": texts}) for texts in (1, 3))
    with torch.no_grad():
        assert build(three).call()().logits_per_video.shape == (1, 3)
    text_tower = [counts_of(case, "module").by_module["model.text_model"]["macs"] for case in (one, three)]
    assert text_tower == [encoder_macs(texts, 16, 32, 64, 2) for texts in (1, 3)]
