"""Any transformers model that reads video: a classifier, an encoder, a video-text or a video-language model."""

import copy
import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor, nn

from framecost.errors import InputError, UnsupportedError, quoted
from framecost.home import expand_home
from framecost.models.entry import Count, Entry
from framecost.models.layouts import Size
from framecost.models.outside.quantised_config import apply_stored_sizes, quantisation_settings
from framecost.models.outside.video_language import PROMPT, VideoLanguage, processor_for
from framecost.models.outside.zoos import library
from framecost.models.protocol import Protocol

_FRAMES, _SIDE = ("num_frames", "frames_per_clip"), ("crop_size", "image_size", "max_img_size")
_USUAL_FRAMES, _USUAL_SIDE = 8, 224


def source_of(name: str) -> str:
    """Return the folder of that name if there is one, and otherwise the name, for the hub."""
    local = expand_home(name)
    return str(local) if local.exists() else name


def _settings(config: Any, keys: tuple[str, ...]) -> list[tuple[Any, str]]:
    """Find each place where a config, or that of its vision or video tower, holds one of these keys."""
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


def _without_position_values(config: Any) -> AbstractContextManager[Any]:
    """Keep VideoMAE from computing its table of positions on the meta device, where only the table's shape matters.

    transformers computes each element in Python, which takes minutes for a long clip, and has no setting against it.
    """
    if config.model_type != "videomae" or torch.get_default_device().type != "meta":
        return nullcontext()
    table_maker = "transformers.models.videomae.modeling_videomae.get_sinusoid_encoding_table"
    return mock.patch(table_maker, lambda positions, width: torch.empty(1, positions, width), create=True)


def _from_config(auto_class: Any, config: Any) -> Any:
    """Build a model with random weights. A quantised one can be built only on the meta device, to be counted."""
    settings = quantisation_settings(config)
    if settings is not None and torch.get_default_device().type != "meta":
        raise UnsupportedError(
            "Its config has a quantization_config, and random weights would run at their full width. Give "
            "`--weights pretrained` with that method's library installed, or use `framecost count`."
        )
    with _without_position_values(config):
        model = auto_class.from_config(config, dtype=torch.float32)
    if settings is not None:
        apply_stored_sizes(model, settings)
    return model


def _model(kind: str, config: Any, source: str | None = None) -> Any:
    """The model of an Auto class, with random weights, or with all of its weights from `source`."""
    transformers = library("transformers")
    if source is None:
        return _from_config(getattr(transformers, kind), config)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    settings = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        model, loaded = getattr(transformers, kind).from_pretrained(
            source, config=config, trust_remote_code=False, **settings
        )
    # A quantised checkpoint raises ImportError if its method's library is missing.
    except (OSError, SafetensorError, ImportError) as error:
        cause = quoted(str(error).partition("\n")[0])
        raise InputError(f"Cannot get the weights of hf:{source}: {cause}.") from None
    reshaped = (each if isinstance(each, str) else each[0] for each in loaded["mismatched_keys"])
    if left_random := sorted({*loaded["missing_keys"], *reshaped}):
        raise UnsupportedError(
            f"The weights of hf:{source} would leave these random: {', '.join(left_random[:8])}. "
            "Use the --frames, --size and --classes that it was trained with."
        )
    return model


def classifier(config: Any, frames: int, size: Size, classes: int, source: str | None = None) -> Any:
    changed = resized(config, frames, size)
    changed.num_labels = classes
    return _model("AutoModelForVideoClassification", changed, source)


def class_names(module: nn.Module) -> list[str] | None:
    """A module's own `class_names`, or the labels in a transformers config, unless those are placeholders."""
    if names := getattr(module, "class_names", None):
        return list(map(str, names))
    labels = getattr(getattr(module, "config", None), "id2label", None) or {}
    names = [str(labels[at]) for at in sorted(labels)]
    return None if all(name.startswith("LABEL_") for name in names) else names


def saved_model(model: str, weights: str | None) -> str | None:
    """The hub's name or the folder from which transformers loads the weights of an hf: MODEL, if it does."""
    if not (model.startswith("hf:") and weights):
        return None
    if weights == "pretrained":
        return source_of(model.removeprefix("hf:"))
    path = expand_home(weights)
    folder = path if path.is_dir() else path.parent
    is_its_own = path == folder or path.name.startswith(("model.safetensors", "model-0", "pytorch_model"))
    return str(folder) if is_its_own and (folder / "config.json").is_file() else None


def has_weights(model: str) -> bool:
    """Whether an hf: MODEL is the hub's, or a folder with more than a config."""
    folder = Path(source_of(model.removeprefix("hf:")))
    return not folder.is_dir() or any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir())


@cache
def _frame_processor(source: str) -> Any:
    transformers = library("transformers")
    # Older video models have only a processor for pictures.
    for kind in (transformers.AutoVideoProcessor, transformers.AutoImageProcessor):
        with suppress(OSError, ValueError):
            return kind.from_pretrained(source, trust_remote_code=False)
    return None


@cache
def _processor_among(*sources: str) -> str | None:
    return next((source for source in sources if _frame_processor(source)), None)


def processor_source(model: str, weights: str | None) -> str | None:
    """Where the processor of an hf: MODEL is: beside its weights, or else with the model."""
    if not model.startswith("hf:"):
        return None
    own = source_of(model.removeprefix("hf:"))
    found = _processor_among(
        *(str(Path(e).absolute()) if Path(e).exists() else e for e in (saved_model(model, weights) or own, own))
    )
    if weights and not found:
        raise UnsupportedError(
            f"{model} has no processor, which says how to prepare its frames. Save one beside it, or give "
            "`framecost evaluate` --mean and --std."
        )
    return found


def preprocessed(source: str, pictures: Sequence[NDArray[np.uint8]], side: int, resize: int | None = None) -> Tensor:
    """(1, C, T, H, W) frames from a model's own processor, uncropped, and at the scale for a crop of `side`."""
    processor = _frame_processor(source)
    size = {key: value for key, value in dict(processor.size).items() if value}
    own_side = dict(processor.crop_size)["height"] if processor.do_center_crop else min(size.values())
    settings = {"size": {key: round(value * side / own_side) for key, value in size.items()}, "do_center_crop": False}
    settings |= {"size": {"shortest_edge": resize}} if resize else {}
    if hasattr(processor, "do_sample_frames"):
        settings["do_sample_frames"] = False
    processed = processor(list(pictures), return_tensors="pt", input_data_format="channels_last", **settings)
    frames: Tensor = next(value for key, value in processed.items() if key.startswith("pixel_values"))
    return frames.reshape(1, -1, *frames.shape[-3:]).transpose(1, 2).float()


def protocol_of_processor(source: str, side: int) -> Protocol:
    """Find how a processor resizes and normalises for a crop of `side`, by showing it a black and a white picture."""
    black, white = (preprocessed(source, [np.full((side, 2 * side, 3), level, np.uint8)], side) for level in (0, 255))
    low, high, (height, width) = black[0, :, 0, 0, 0], white[0, :, 0, 0, 0], black.shape[3:]
    mean, deviation = (tuple(round(n, 6) for n in each.tolist()) for each in (low / (low - high), 1 / (high - low)))
    resize = (height,) if width == 2 * height else (height, width)
    kind = Image.Resampling(_frame_processor(source).resample).name
    return Protocol(mean=mean, deviation=deviation, resize=resize, filter=kind)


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


def transformers_entry(name: str, weights: str | None = None) -> Entry:
    """Make the entry for an hf: MODEL. If `weights` names a hub model or a folder, the config comes from there."""
    transformers = library("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(weights or source_of(name), trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = quoted(str(error).partition("\n")[0])
        raise InputError(
            f"Cannot read a config for hf:{name}: {cause}. Name a hub model, or a folder with config.json."
        ) from None

    def entry(build: Any, kind: str, **more: Any) -> Entry:
        frames, size = _first(config, _FRAMES, _USUAL_FRAMES), _first(config, _SIDE, _USUAL_SIDE)
        summary = f"transformers' {config.model_type}, {kind}."
        more["pretrained"] = partial(transformers_entry, name)
        return Entry(f"hf:{name}", build, summary, frames=frames, size=size, origin="zoo", layout="BTCHW", **more)

    def video_language(*, frames: int, size: Size, prompt: str = PROMPT) -> VideoLanguage:
        make = partial(_model, "AutoModelForImageTextToText", copy.deepcopy(config), weights)
        return VideoLanguage(config, make, processor_for(source_of(name)), prompt, frames, size)

    def encoder(*, frames: int, size: Size) -> Encoder:
        return Encoder(_model("AutoModel", resized(config, frames, size), weights))

    def video_text(*, frames: int, size: Size, texts: Count = 1, text_tokens: Count = 16) -> Encoder:
        return Encoder(encoder(frames=frames, size=size).model, (texts, text_tokens))

    def with_any_head(*, frames: int, size: Size, classes: int | None) -> Any:
        return classifier(config, frames, size, classes, weights) if classes else encoder(frames=frames, size=size)

    if type(config) in transformers.MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING:
        has_head = all(each.endswith("Classification") for each in config.architectures or ())
        return entry(
            with_any_head, "a classifier" if has_head else "an encoder", classes=config.num_labels if has_head else None
        )
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        processor_for(source_of(name))
        return entry(video_language, "a video-language model", is_video_language=True, own_axes=("new_tokens",))
    kind = transformers.MODEL_MAPPING.get(type(config), None)
    takes = inspect.signature(kind.forward).parameters if isinstance(kind, type) and issubclass(kind, nn.Module) else {}
    if "pixel_values_videos" not in takes and not ("pixel_values" in takes and _settings(config, _FRAMES)):
        raise InputError(f"hf:{name} is a {config.model_type} model, which takes no clip. Load it in a factory.")
    return entry(video_text, "a video-text model") if "input_ids" in takes else entry(encoder, "an encoder")
