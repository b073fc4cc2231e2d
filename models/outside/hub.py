"""Any transformers model that reads video: a classifier, an encoder, a video-text or a video-language model."""

import copy
import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from framecost.errors import InputError, UnsupportedError
from framecost.models.entry import Entry
from framecost.models.outside.video_language import PROMPT, VideoLanguage, processor_for
from framecost.models.outside.zoos import library
from framecost.models.parts.clips import Size
from framecost.models.parts.options import Count

_FRAMES, _SIDE = ("num_frames", "frames_per_clip"), ("crop_size", "image_size", "max_img_size")
_USUAL_FRAMES, _USUAL_SIDE = 8, 224


def source_of(name: str) -> str:
    """The folder, or else the hub's name."""
    local = Path(name).expanduser()
    return str(local) if local.exists() else name


def _settings(config: Any, keys: tuple[str, ...]) -> list[tuple[Any, str]]:
    """Where a config, or that of its vision or video tower, holds one of these keys."""
    parts = [config, *(getattr(config, f"{tower}_config", None) for tower in ("vision", "video"))]
    return [(part, key) for part in parts for key in keys if getattr(part, key, None)]


def _first(config: Any, keys: tuple[str, ...], usual: int) -> int:
    value = next((getattr(*setting) for setting in _settings(config, keys)), usual)
    return int(value if isinstance(value, int) else value[0])


def resized(config: Any, frames: int, size: Size) -> Any:
    """A copy of the config for another clip, since position embeddings fix its shape."""
    changed = copy.deepcopy(config)
    for keys, value in ((_FRAMES, frames), (_SIDE, size)):
        for part, key in _settings(changed, keys):
            try:
                setattr(part, key, value)
            except Exception:  # the hub's validation has an error type of its own
                raise UnsupportedError(f"{config.model_type} cannot take {key}={value}. Use a square --size.") from None
    return changed


def classifier(config: Any, frames: int, size: Size, classes: int) -> Any:
    changed = resized(config, frames, size)
    changed.num_labels = classes
    return library("transformers").AutoModelForVideoClassification.from_config(changed)


class Encoder(nn.Module):
    """Gives a model its (B, T, C, H, W) clip under the name that it expects, and any texts beside it."""

    def __init__(self, model: nn.Module, texts: tuple[int, int] | None = None) -> None:
        super().__init__()
        self.model, self.texts = model, texts
        takes = inspect.signature(model.forward).parameters
        self.clip_name = "pixel_values_videos" if "pixel_values_videos" in takes else "pixel_values"
        # V-JEPA's predictor serves only its training.
        self.settings = {"skip_predictor": True} if "skip_predictor" in takes else {}

    def forward(self, clip: Tensor) -> Any:
        inputs = {self.clip_name: clip}
        if self.texts:
            inputs["input_ids"] = inputs["attention_mask"] = torch.ones(
                self.texts, dtype=torch.int64, device=clip.device
            )
        return self.model(**inputs, **self.settings)


def transformers_entry(name: str) -> Entry:
    transformers = library("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(source_of(name), trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"Cannot read a config for hf:{name}. Name a hub model, or a folder with config.json. {cause}"
        ) from None

    def entry(build: Any, kind: str, **more: Any) -> Entry:
        frames, size = _first(config, _FRAMES, _USUAL_FRAMES), _first(config, _SIDE, _USUAL_SIDE)
        summary = f"transformers' {config.model_type}, {kind}."
        return Entry(f"hf:{name}", build, summary, frames=frames, size=size, origin="zoo", layout="BTCHW", **more)

    def video_language(*, frames: int, size: Size, prompt: str = PROMPT) -> VideoLanguage:
        return VideoLanguage(config, processor_for(source_of(name)), prompt, frames, size)

    def encoder(*, frames: int, size: Size) -> Encoder:
        return Encoder(transformers.AutoModel.from_config(resized(config, frames, size)))

    def video_text(*, frames: int, size: Size, texts: Count = 1, text_tokens: Count = 16) -> Encoder:
        return Encoder(encoder(frames=frames, size=size).model, (texts, text_tokens))

    def with_any_head(*, frames: int, size: Size, classes: int | None) -> Any:
        return classifier(config, frames, size, classes) if classes else encoder(frames=frames, size=size)

    if type(config) in transformers.MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING:
        has_head = all(each.endswith("Classification") for each in config.architectures or ())
        return entry(
            with_any_head, "a classifier" if has_head else "an encoder", classes=config.num_labels if has_head else None
        )
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        processor_for(source_of(name))
        return entry(video_language, "a video-language model", is_video_language=True)
    kind = transformers.MODEL_MAPPING.get(type(config), None)
    takes = inspect.signature(kind.forward).parameters if isinstance(kind, type) and issubclass(kind, nn.Module) else {}
    if "pixel_values_videos" not in takes and not ("pixel_values" in takes and _settings(config, _FRAMES)):
        raise InputError(f"hf:{name} is a {config.model_type} model, which takes no clip. Load it in a factory.")
    return entry(video_text, "a video-text model") if "input_ids" in takes else entry(encoder, "an encoder")
