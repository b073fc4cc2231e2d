"""What a model is fed, and how its answer is read. A video's class is its colour."""

from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import Apply, case_of
from PIL import Image
from torch import nn

from framecost import InputError
from framecost.bench.evaluation import predicting
from framecost.bench.evaluation.class_map import ClassMap, Origin
from framecost.bench.evaluation.predicting import Prediction, PredictionSetup, predict, score_info_of
from framecost.bench.evaluation.scores import ScoreLocation, probabilities
from framecost.bench.timing import ready
from framecost.bench.workload.footage import Footage
from framecost.models.protocol import Protocol, stated_by


def save_video(folder, pictures):
    folder.mkdir()
    for at, picture in enumerate(pictures):
        Image.fromarray(np.ascontiguousarray(picture)).save(folder / f"{at}.png")
    return folder


@pytest.fixture
def answers(own_case, tmp_path, monkeypatch):
    """A factory's first choice for a red, a green and a blue video, found in this process."""
    monkeypatch.setattr(ready, "settle_allocator", lambda: "")
    colours = np.broadcast_to(200 * np.eye(3, dtype=np.uint8)[:, None, None, None], (3, 4, 16, 16, 3))
    videos = [save_video(tmp_path / str(at), pictures) for at, pictures in enumerate(colours)]

    def find(factory, classes=3, **request):
        case = own_case(factory, frames=4, **request).but(allocator="system")
        predicting._classifier.cache_clear()
        with torch.no_grad():
            setup = PredictionSetup(
                case, tmp_path, Footage(), (1, 1), score_info_of(case, tmp_path, [{classes}]).location
            )
            return [predict(setup, video, Prediction(video="", label=0)).top[0] for video in videos[:classes]]

    return find


@pytest.mark.parametrize(
    "output",
    [
        lambda steps: (-steps.flatten(1), steps.mean(2)),
        lambda steps: {"features": -steps.mean(2), "logits": steps.mean(2)},
        lambda steps: (steps.sum(), steps.mean(2), steps.mean(2).softmax(1)),
        lambda steps: steps[:, :, ::2],
        lambda steps: steps.mT,
        lambda steps: {"output": steps.mean(2), "scores": steps.mean(1).softmax(1)},
        lambda steps: steps.mean(2)[..., None, None, None],
        lambda steps: steps.mean(2)[0],
        lambda steps: (steps.mean(2) > 0) * 7e4 * 1e35,
    ],
)
def test_the_scores_are_found_among_the_outputs(answers, output):
    assert answers(lambda: Apply(lambda x: output(x.mean((3, 4))))) == [0, 1, 2]


@pytest.mark.parametrize(
    "last", [torch.clone, torch.sigmoid, torch.flatten, lambda score: score.expand(1, 4)[..., None]]
)
def test_a_single_score_means_two_classes(answers, last):
    assert answers(lambda: Apply(lambda x: last((x[:, 1:2] - x[:, :1]).mean((2, 3, 4)))), classes=2) == [0, 1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x.mean((2, 3, 4)), -x.mean((2, 3, 4))), "under `logits`"),
        (lambda x: x.mean((1, 3, 4)), "as many classes as frames"),
        (lambda x: x.mean((2, 3, 4)) * float("nan"), "NaN|two answers"),
    ],
)
def test_scores_that_cannot_be_read(answers, function, message):
    with pytest.raises(InputError, match=message):
        answers(lambda: Apply(function), classes=2)


def test_an_axis_of_clips(answers):
    def factory(frames):
        return Apply(lambda x: x.flatten(0, 1).mean((2, 3, 4))), (torch.randn(1, 1, 3, frames, 16, 16),)

    assert answers(factory) == [0, 1, 2]


@pytest.mark.parametrize("in_place", [False, True])
def test_no_state_passes_from_one_video_to_the_next(answers, in_place):
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1, 3))

        def forward(self, x):
            self.total = (self.total.mul_(3) if in_place else 3 * self.total).add_(x.mean((2, 3, 4)))
            return self.total

    assert answers(lambda: Remembering()) == [0, 1, 2]


def test_state_that_cannot_be_undone_is_refused(answers):
    seen = []
    with pytest.raises(InputError, match="two answers"):
        answers(lambda: Apply(lambda x: seen.append(x) or sum(seen).mean((2, 3, 4)) + len(seen)))


def test_a_checkpoint_names_the_classes(own_case, tmp_path, monkeypatch):
    def factory():
        return nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(3, 2))

    monkeypatch.setattr(ready, "settle_allocator", lambda: "")
    torch.save({"model": factory().state_dict(), "meta": {"class_to_idx": {"up": 1, "down": 0}}}, tmp_path / "net.pt")
    case = own_case(factory, frames=4).but(allocator="system", weights=str(tmp_path / "net.pt"))
    with torch.no_grad():
        assert score_info_of(case, tmp_path, []).names == [ClassMap(["down", "up"], Origin.CHECKPOINT, 0)]


def test_scores_leave_a_device_without_float64_before_they_are_cast():
    on_device = SimpleNamespace(cpu=lambda: torch.tensor([[0.0, 0.0]]))
    assert probabilities([on_device], ScoreLocation(0, 1)).tolist() == [0.5, 0.5]


PICTURES = np.asarray(
    [Image.effect_mandelbrot((171, 140), (-2 + t / 9, -1, 1, 1), 30).convert("RGB") for t in range(4)]
)
PICTURES = PICTURES // np.uint8([1, 2, 3])


def clip_for(case, folder, footage=None):
    footage = footage or Footage()
    (clip,) = footage.clips(footage.read(save_video(folder / "video", PICTURES), case, (1, 1)), case, 1)
    return clip[0]


def test_a_timm_model_gets_what_timms_own_transform_makes(tmp_path):
    transform = timm.data.create_transform(
        **timm.data.resolve_data_config(timm.get_pretrained_cfg("resnet18").to_dict())
    )
    theirs = torch.stack([transform(Image.fromarray(picture)) for picture in PICTURES], 1)
    torch.testing.assert_close(clip_for(case_of("timm:resnet18", frames=4), tmp_path), theirs)


def test_a_torchvision_model_gets_what_its_weights_preset_makes(tmp_path):
    theirs = torchvision.models.video.R3D_18_Weights.DEFAULT.transforms()(torch.from_numpy(PICTURES).movedim(3, 1))
    ours = clip_for(case_of("torchvision:r3d_18", frames=4), tmp_path, Footage(user_protocol=Protocol(stride=1)))
    # One level of 255, over the deviation.
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0)


def test_resize_and_crop_are_two_sizes(own_case, tmp_path):
    asked = Protocol(mean=(0,), deviation=(1,), resize=(140,))
    clip = clip_for(own_case(lambda: nn.ReLU(), frames=4, size=100), tmp_path, Footage(user_protocol=asked))
    assert np.array_equal((255 * clip).round().permute(1, 2, 3, 0), PICTURES[:, 20:120, 35:135])


def test_the_tsn_family_states_its_own_protocol():
    model = nn.ReLU()
    vars(model).update(
        num_segments=8, input_mean=np.array([0.4]), input_std=[0.2], scale_size=256, crop_size=(224, 224)
    )
    assert stated_by(nn.Sequential(model, nn.Softmax())) == Protocol(
        "segments", None, None, (0.4,), (0.2,), (256,), 224
    )
    said = Footage().description(case_of("tsm-r50"))
    assert "each segment" in said and "resize to 256" in said and "0.485, 0.456, 0.406" in said
