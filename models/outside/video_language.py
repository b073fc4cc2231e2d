"""A video-language model up to its first token, with its own processor, and its layers sorted into parts."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from framecost.errors import ContextError, InputError, UnsupportedError, quoted
from framecost.models.layouts import Size, sides
from framecost.models.outside.zoos import library

PROMPT = "Describe this video."
PARTS = ("vision", "connector", "language")
# transformers' names for the parts. What lies between vision and language is the connector, whatever its name.
_PART_OF = {
    **dict.fromkeys(
        ["vision_model", "vision_tower", "video_tower", "vision_encoder", "vision_backbone", "visual"], "vision"
    ),
    **dict.fromkeys(["language_model", "text_model", "lm_head"], "language"),
}
# Some processors write each frame's time into the prompt.
_FRAMES_PER_S = 1.0
_FEW_FRAMES, _SURELY_FITS = 8, 0.8
# A blank video with more elements than this is processed without its pixels, where the processor allows that.
_LARGEST_BLANK_VIDEO = 20e6
Video = NDArray[np.uint8] | Tensor


@cache
def processor_for(source: str) -> Any:
    try:
        with torch.device("cpu"):
            processor = library("transformers").AutoProcessor.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        cause = quoted(str(error).strip().partition("\n")[0])
        raise InputError(
            f"Cannot load the processor of hf:{source}, which decides its tokens. A folder needs the processor's and "
            f"the tokenizer's files beside config.json, and no weights. transformers says: {cause}"
        ) from None
    if getattr(processor, "video_processor", None) is None:
        raise InputError(
            f"hf:{source} has no processor for video. Save the model's processor beside config.json, or, if it reads "
            "only pictures, load it in a factory."
        )
    return processor


def _processed(processor: Any, prompt: str, videos: Sequence[Video]) -> dict[str, Tensor]:
    """The model's inputs for (T, H, W, 3) videos. Every frame is used."""
    if processor.chat_template:
        turn = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": prompt}]}
        text = processor.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
    else:
        # A processor either expands the video's placeholder, or puts the video in front by itself.
        text = prompt if hasattr(processor, "qformer_tokenizer") else f"{processor.video_token}\n{prompt}"
    frames = len(videos[0])
    facts = {"total_num_frames": frames, "fps": _FRAMES_PER_S, "duration": frames / _FRAMES_PER_S}
    inputs = processor(
        text=[text] * len(videos),
        videos=list(videos),
        video_metadata=[facts | {"frames_indices": list(range(frames))} for _ in videos],
        do_sample_frames=False,
        input_data_format="channels_last",
        return_tensors="pt",
        verbose=False,
    )
    return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}


def _parts_in(layer: nn.Module, name: str, part: str) -> dict[str, str]:
    """Find the layers where another part begins. Qwen keeps its connector inside the vision encoder."""
    found: dict[str, str] = {}
    for own_name, child in layer.named_children():
        own = _PART_OF.get(own_name, part) if part == "connector" else part
        if part == "vision" and "merger" in own_name:
            members = [f"{own_name}.{i}" for i in range(len(child))] if isinstance(child, nn.ModuleList) else [own_name]
            found |= {f"{name}.{member}": "connector" for member in members}
        elif part != "language":
            if own != part:
                found[f"{name}.{own_name}"] = own
            found |= _parts_in(child, f"{name}.{own_name}", own)
    return found


@dataclass(frozen=True)
class Cache:
    """The size of a key-value cache. Each tensor has its tokens, its bytes for each, and any sliding window."""

    tensors: list[tuple[int, int, int | None]]

    @property
    def bytes(self) -> int:
        return sum(tokens * size for tokens, size, _ in self.tensors)

    def growth_bytes(self, more: int) -> int:
        """What `more` tokens add. A sliding window keeps one token fewer than it is long."""
        return sum(
            size * (max(0, min(more, window - 1 - tokens)) if window else more) for tokens, size, window in self.tensors
        )


def _cache_in(output: Mapping[str, Any]) -> Any:
    """transformers' cache in a model's output, or in that of its language model."""
    found = (_cache_in(value) if isinstance(value, Mapping) else value for value in output.values())
    return next((value for value in found if hasattr(value, "layers")), None)


def _keys_and_values(cache: Any) -> list[Tensor]:
    stored = (getattr(layer, name, None) for layer in getattr(cache, "layers", ()) for name in ("keys", "values"))
    return [tensor for tensor in stored if tensor is not None]


class VideoLanguage(nn.Module):
    """Takes its processor's tensors, and returns the first token's `logits` and the key-value `cache`."""

    def __init__(
        self, config: Any, make: Callable[[], Any], processor: Any, prompt: str, frames: int, size: Size
    ) -> None:
        super().__init__()
        # Not as an attribute, where a copy of the module would copy the tokenizer too.
        self._process: Callable[[Sequence[Video]], dict[str, Tensor]] = lambda videos: _processed(
            processor, prompt, videos
        )
        self.context = getattr(config.get_text_config(), "max_position_embeddings", None)
        empty_cache = library("transformers").DynamicCache(config=config)
        self._windows = [getattr(layer, "sliding_window", None) for layer in empty_cache.layers]
        with torch.device("cpu"):
            self._require_room(frames, size)
        self.model = make()
        takes = inspect.signature(self.model.forward).parameters
        self.settings = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in takes else {})
        self.part_of = {"": "connector"} | _parts_in(self.model, "model", "connector")
        if set(self.part_of.values()) != set(PARTS):
            raise UnsupportedError(
                f"The vision encoder of {config.model_type} cannot be told from its language model by their names. "
                "Load it in a factory."
            )

    def _require_room(self, frames: int, size: Size) -> None:
        """Refuse a clip past the context, without ever processing many more frames than fit."""

        @cache
        def tokens(count: int) -> int:
            return int(self.blank_inputs((count, *sides(size), 3))["input_ids"].shape[1])

        if self.context is None or (frames <= _FEW_FRAMES and tokens(frames) <= self.context):
            return
        fits, too_many, tried = 0, frames + 1, min(frames, _FEW_FRAMES)
        while too_many - fits > 1:
            fits, too_many = (tried, too_many) if tokens(tried) <= self.context else (fits, tried)
            per_frame = tokens(tried) / tried
            if too_many > frames and frames * per_frame < _SURELY_FITS * self.context:
                return
            tried = min(max(int(self.context / per_frame), fits + 1), too_many - 1)
        if fits < frames:
            fix = f"At most {fits} frames fit. Lower --frames." if fits else "No frame fits. Lower --size."
            raise ContextError(
                f"{frames} frames make a prompt longer than the model's context of {self.context:,} tokens. {fix}"
            )

    def inputs_for(self, videos: Sequence[Video]) -> dict[str, Tensor]:
        if videos[0].shape[-1] != 3:
            raise UnsupportedError("A video-language model's processor takes colour frames. Leave out --channels.")
        return self._process(videos)

    def blank_inputs(self, shape: tuple[int, ...]) -> dict[str, Tensor]:
        """The inputs for one black video of shape (T, H, W, C). A large video's pixels may be on the meta device."""
        if math.prod(shape) > _LARGEST_BLANK_VIDEO:
            # A processor that reads pixels, or that makes a mask beside them, needs the real video.
            # Any default device is switched off, since `torch.as_tensor` would copy meta tensors to it.
            with suppress(Exception), torch._C.DisableTorchFunction():
                inputs = self.inputs_for([torch.empty(shape, dtype=torch.uint8, device="meta")])
                if all(tensor.is_floating_point() for tensor in inputs.values() if tensor.is_meta):
                    return inputs
        return self.inputs_for([np.zeros(shape, np.uint8)])

    def context_share(self, inputs: Mapping[str, Tensor], new_tokens: int) -> float:
        """The share of the context that a prompt and its answer take."""
        return (inputs["input_ids"].shape[1] + new_tokens) / self.context if self.context else 0

    def forward(self, **inputs: Tensor) -> dict[str, Any]:
        output = self.model(**inputs, **self.settings)
        return {"logits": output.logits[:, -1], "cache": _keys_and_values(_cache_in(output))}

    def cache_of(self, tensors: Sequence[Tensor]) -> Cache:
        """Describe the keys and values that a call has returned."""
        windows = [window for window in self._windows for _ in ("keys", "values")] or [None] * len(tensors)
        return Cache(
            [
                (tensor.shape[-2], tensor[..., :1, :].numel() * tensor.element_size(), window)
                for tensor, window in zip(tensors, windows, strict=False)
            ]
        )

    def generating(self, **inputs: Tensor) -> Iterator[Cache]:
        """Read the prompt, and then take one step for each further token. Yields the cache after each.

        Every step is fed the prompt's last token, since no cost depends on which token was chosen.
        """
        cache = _cache_in(self.model(**inputs, **self.settings))
        token, length = inputs["input_ids"][:, -1:], inputs["input_ids"].shape[1]
        video = inspect.signature(self.model.forward).parameters.get("pixel_values")
        # Some models insist on a video, and then only their language model can go on from a cache.
        step = self.model.language_model if video and video.default is video.empty else self.model
        takes = inspect.signature(step.forward).parameters
        # transformers' releases differ in these arguments.
        settings = {"cache" if "cache" in takes else "past_key_values": cache, "use_cache": True}
        for position in itertools.count(length):
            yield self.cache_of(_keys_and_values(cache))
            if "cache_position" in takes:
                settings["cache_position"] = torch.tensor([position], device=token.device)
            step(input_ids=token, **settings).logits[:, -1].argmax(-1)

    def by_part(self, totals: Mapping[str, float]) -> dict[str, float]:
        """Split an amount among the parts, given each layer's total with its children's."""
        amounts: dict[str, float] = dict.fromkeys(PARTS, 0)
        for name, part in self.part_of.items():
            amounts[part] += totals.get(name, 0)
            if name:
                outer = max((other for other in self.part_of if not other or name.startswith(f"{other}.")), key=len)
                amounts[self.part_of[outer]] -= totals.get(name, 0)
        return amounts
