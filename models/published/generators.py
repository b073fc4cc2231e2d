"""Networks of video generators, which diffusers builds from their configs. They download nothing.

Frames and size are those of the video. A setting that is not given here has its published value as diffusers' default.
"""

from typing import Any

import torch
from torch import Tensor, nn

from framecost.errors import UnsupportedError
from framecost.models.entry import Publication
from framecost.models.layouts import Size
from framecost.models.outside.zoos import library
from framecost.models.parts.latent import FRAME_STRIDE, LATENT_CHANNELS, PIXEL_STRIDE, LatentNetwork, latent_grid
from framecost.models.registry import published

WAN = Publication("Wan Team, 2025", checked_against="diffusers' WanTransformer3DModel")
WAN_VAE = Publication("Wan Team, 2025", checked_against="diffusers' AutoencoderKLWan")
COGVIDEOX = Publication("Yang et al., 2025", checked_against="diffusers' CogVideoXTransformer3DModel")

_GENERATOR: dict[str, Any] = {"needs": "diffusers", "is_generator": True, "classes": None}
_WAN_VIDEO: dict[str, Any] = {"frames": 81, "size": 480, "frame_width": 832}
# Both transformers make one token of each square of this many latent positions a side.
_PATCH = 2
# Both text encoders, umT5-XXL and T5-XXL, give this many values for each token. A prompt is padded to a fixed length.
_TEXT_WIDTH = 4096
_WAN_TEXT_TOKENS = 512
_COGVIDEOX_TEXT_TOKENS = 226
# Wan's rotary embedding has this many positions along each axis.
_WAN_POSITIONS = 1024
# The noise level is one of 1,000 timesteps, and does not change the cost.
_TIMESTEP = 500


class DenoisingStep(LatentNetwork):
    """One call of a diffusion transformer, on a noisy latent, its noise level and an encoded prompt."""

    def __init__(self, model: nn.Module, latent_shape: tuple[int, ...], text_tokens: int) -> None:
        super().__init__(model, latent_shape)
        self.text_tokens = text_tokens

    def inputs(self, batch: int = 1) -> tuple[Tensor, ...]:
        timestep = torch.full((batch,), _TIMESTEP)
        text = torch.randn(batch, self.text_tokens, _TEXT_WIDTH)
        return *super().inputs(batch), timestep, text

    def forward(self, latent: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        prediction: Tensor = self.model(latent, timestep=timestep, encoder_hidden_states=text, return_dict=False)[0]
        return prediction


class Decoding(LatentNetwork):
    """An autoencoder's decoding of a latent to a (B, C, T, H, W) video."""

    model: Any

    def forward(self, latent: Tensor) -> Tensor:
        video: Tensor = self.model.decode(latent, return_dict=False)[0]
        return video


@published("wan-1.3b", WAN, **_GENERATOR, **_WAN_VIDEO)
def wan_1_3b(*, frames: int, size: Size) -> DenoisingStep:
    """One denoising step of Wan2.1-T2V-1.3B, without guidance: joint attention over a video's latent."""
    latent_frames, height, width = latent_grid(frames, size, patch=_PATCH)
    if max(latent_frames, height // _PATCH, width // _PATCH) > _WAN_POSITIONS:
        raise UnsupportedError(
            f"Wan has positions for at most {(_WAN_POSITIONS - 1) * FRAME_STRIDE + 1} frames, and sides of "
            f"{_WAN_POSITIONS * _PATCH * PIXEL_STRIDE} pixels. Lower --frames or --size."
        )
    model = library("diffusers").WanTransformer3DModel(num_layers=30, num_attention_heads=12, ffn_dim=8960)
    return DenoisingStep(model, (LATENT_CHANNELS, latent_frames, height, width), _WAN_TEXT_TOKENS)


@published("cogvideox-2b", COGVIDEOX, **_GENERATOR, frames=49, size=480, frame_width=720)
def cogvideox_2b(*, frames: int, size: Size) -> DenoisingStep:
    """One denoising step of CogVideoX-2B, without guidance: joint attention over a video's latent and the prompt."""
    latent_frames, height, width = latent_grid(frames, size, patch=_PATCH)
    # The position embedding is made for this video. For any other, diffusers would compute it again in every call.
    model = library("diffusers").CogVideoXTransformer3DModel(
        num_layers=30, num_attention_heads=30, sample_frames=frames, sample_height=height, sample_width=width
    )
    return DenoisingStep(model, (latent_frames, LATENT_CHANNELS, height, width), _COGVIDEOX_TEXT_TOKENS)


@published("wan-vae", WAN_VAE, **_GENERATOR, **_WAN_VIDEO)
def wan_vae(*, frames: int, size: Size) -> Decoding:
    """One decoding of a video by Wan2.1's causal 3D autoencoder. Its parameters include the encoder's."""
    latent_shape = (LATENT_CHANNELS, *latent_grid(frames, size))
    model = library("diffusers").AutoencoderKLWan()
    # This creates the counters that a first call would create, so that an estimate need not replay a second call.
    model.clear_cache()
    return Decoding(model, latent_shape)
