"""With the same weights, our networks give the outputs of the libraries' own."""

import re

import pytest
import timm
import torch
import torchvision
from transformers import TimesformerConfig, TimesformerForVideoClassification

import framecost
from framecost.models.backbones.resnet import RESNETS, ResNet
from framecost.models.backbones.vit import VITS, ViT, ViTConfig
from framecost.models.parts.timesformer import TimeSformer
from framecost.models.published.i3d import SamePadding


def scrambled(module):
    """Initial zeros and ones would hide a missing embedding or a swapped norm."""
    for name, tensor in module.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=0.02 if tensor.dim() > 1 else 0.1)
    return module.eval()


def assert_same(ours, theirs):
    assert (ours - theirs).abs().max() < 1e-4 * theirs.abs().max()


@pytest.mark.parametrize("name", RESNETS)
def test_resnet_is_torchvisions(name):
    theirs, ours = scrambled(torchvision.models.get_model(name)), ResNet(RESNETS[name], classes=1000).eval()
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(2, 3, 65, 65)
    assert_same(ours(images), theirs(images))


def test_vit_is_timms():
    theirs = scrambled(timm.create_model("vit_small_patch16_224", img_size=48))
    ours = ViT(VITS["vit-s16"], size=48, classes=1000).eval()
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(2, 3, 48, 48)
    assert_same(ours(images), theirs(images))


RENAMES = {
    r"^timesformer\.(embeddings\.)?": "",
    "position_embeddings": "pos_embed",
    "time_embeddings": "time_embed",
    "patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.attention.qkv": "attn.qkv",
    "attention.output.dense": "attn.proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "temporal_layernorm": "temporal_norm1",
    "temporal_dense": "temporal_fc",
    "^layernorm": "norm",
    "classifier": "head",
}


def timesformers(attention, their_name):
    shape = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 3, "intermediate_size": 128}
    config = TimesformerConfig(image_size=48, num_frames=4, num_labels=5, attention_type=their_name, **shape)
    theirs = TimesformerForVideoClassification(config).eval()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    weights = theirs.state_dict()
    for old, new in RENAMES.items():
        weights = {re.sub(old, new, name): value for name, value in weights.items()}
    ours = TimeSformer(ViTConfig(32, 4, 3), attention, frames=4, size=48, classes=5).eval()
    ours.load_state_dict(weights)
    return ours, theirs, torch.randn(2, 3, 4, 48, 48)


@pytest.mark.parametrize("attention", ["joint", "divided"])
def test_timesformer_is_transformers(attention):
    ours, theirs, clip = timesformers(attention, f"{attention}_space_time")
    assert_same(ours(clip), theirs(clip.transpose(1, 2)).logits)


def test_space_only_timesformer_has_transformers_tokens():
    ours, theirs, clip = timesformers("space", "space_only")
    tokens = []
    ours.blocks[-1].register_forward_hook(lambda _, args, result: tokens.append(result))
    ours(clip)
    assert_same(tokens[0], theirs(clip.transpose(1, 2), output_hidden_states=True).hidden_states[-1])


@pytest.mark.parametrize(("backbone", "kernel", "depth"), [("resnet18", 3, 17), ("resnet50", 5, 2)])
def test_an_inflated_network_gives_the_2d_features_on_a_still_video(backbone, kernel, depth):
    def last_map(name, clip, **options):
        torch.manual_seed(0)
        network, maps = framecost.create(name, backbone=backbone, **options).eval(), []
        (layer,) = (layer for name, layer in network.named_modules() if name.endswith(".layer4"))
        layer.register_forward_hook(lambda _, args, result: maps.append(result))
        with torch.no_grad():
            network(clip)
        return maps[0]

    reach, image = depth * (kernel // 2), torch.randn(1, 3, 1, 32, 32)
    flat = last_map("pool-avg", image)
    inflated = last_map("conv3d", image.expand(-1, -1, 2 * reach + 1, -1, -1), kernel=kernel, depth=depth)
    assert_same(inflated[:, :, reach], flat)
    assert (inflated[:, :, 0] - flat).abs().max() > 0.01 * flat.abs().max()


@pytest.mark.parametrize(("length", "before", "after"), [(8, 2, 3), (9, 3, 3)])
def test_same_padding_is_tensorflows(length, before, after):
    padded = SamePadding([7], [2])(torch.ones(1, 1, length))
    assert padded.flatten().tolist() == [0] * before + [1] * length + [0] * after
