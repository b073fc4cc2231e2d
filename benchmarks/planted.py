"""Small video models, each with one slow habit on the line that is marked, and with the edit that cures it.

`--set style=NAME` picks the habit, and the factory `by_hand` has the edit.
"""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


class Planted(nn.Module):
    """`fix` names the fix that should find the habit."""

    fix: str

    def __init__(self, cured):
        super().__init__()
        self.cured = cured
        self.build()


def small_layers(width=32):
    blocks = (each for _ in range(10) for each in (nn.Conv2d(width, width, 3, 1, 1), nn.GELU()))
    return nn.Sequential(nn.Conv2d(3, width, 7, 8, 3), nn.MaxPool2d(2), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class LoopWithAppend(Planted):
    fix = "frame loop"

    def build(self):
        self.frame = small_layers(128)

    def forward(self, x):
        if self.cured:
            return self.frame(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(x), -1)).mean(1)
        features = []
        for t in range(x.shape[2]):
            features.append(self.frame(x[:, :, t]))  # slow
        return torch.stack(features, 1).mean(1)


class LoopWithRecurrence(Planted):
    fix = "frame loop"

    def build(self):
        self.frame, self.cell = small_layers(128), nn.GRUCell(128, 64)

    def forward(self, x):
        state = None
        if self.cured:
            for features in self.frame(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(x), -1)).unbind(1):
                state = self.cell(features, state)
            return state
        for frame in x.unbind(2):
            features = self.frame(frame)  # slow
            state = self.cell(features, state)
        return state


class LoopOverTokens(Planted):
    fix = "frame loop"

    def build(self):
        self.wide, self.narrow = nn.Linear(588, 4096), nn.Linear(4096, 588)

    def encode(self, frame):
        tokens = F.adaptive_avg_pool2d(frame, 28).reshape(len(frame), 4, 588)
        return tokens + self.narrow(F.gelu(self.wide(tokens)))

    def forward(self, x):
        if self.cured:
            return self.encode(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(x), -1))
        return torch.stack([self.encode(x[:, :, t]) for t in range(x.size(2))], dim=1)  # slow


class OnTokens(Planted):
    """Has 196 tokens of width 192 for each frame of 112 pixels."""

    def build(self):
        self.qkv, self.out = nn.Linear(192, 576), nn.Linear(192, 192)

    def forward(self, x):
        tokens = F.pixel_unshuffle(x.transpose(1, 2), 8).flatten(3).transpose(2, 3).flatten(1, 2)
        return self.out(self.mix(tokens))

    def heads(self, tokens):
        return self.qkv(tokens).unflatten(-1, (3, 6, 32)).permute(2, 0, 3, 1, 4)

    def fused(self, tokens, mask=None):
        return F.scaled_dot_product_attention(*self.heads(tokens), mask).transpose(1, 2).flatten(2)


class AttentionByMatmul(OnTokens):
    fix = "attention"

    def mix(self, tokens):
        if self.cured:
            return self.fused(tokens)
        q, k, v = self.heads(tokens)
        scores = (q @ k.transpose(-2, -1)) * 32**-0.5
        weights = F.dropout(scores.softmax(dim=-1), 0.1, self.training)  # slow
        return (weights @ v).transpose(1, 2).flatten(2)


class AttentionByEinsumWithMask(OnTokens):
    fix = "attention"

    def build(self):
        super().build()
        self.register_buffer("seen", torch.ones(4096, 4096, dtype=torch.bool).tril())

    def mix(self, tokens):
        seen = self.seen[: tokens.shape[1], : tokens.shape[1]]
        if self.cured:
            return self.fused(tokens, seen)
        q, k, v = self.qkv(tokens).unflatten(-1, (3, 6, 32)).unbind(2)
        scores = torch.einsum("b i h d, b j h d -> b h i j", q, k) / math.sqrt(32)
        weights = torch.softmax(scores.masked_fill(~seen, -1e9), -1)  # slow
        return torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2)


class AttentionAsNonLocal(OnTokens):
    fix = "attention"

    def mix(self, tokens):
        q, k, v = (each.flatten(0, 1) for each in self.heads(tokens))
        if self.cured:
            mixed = F.scaled_dot_product_attention(q[None], k[None], v[None], scale=1)[0]
        else:
            weights = F.softmax(torch.bmm(q, k.transpose(1, 2)), dim=2)  # slow
            mixed = torch.bmm(v.transpose(1, 2), weights.permute(0, 2, 1)).transpose(1, 2)
        return mixed.unflatten(0, (len(tokens), -1)).transpose(1, 2).flatten(2)


class MaskInALoop(OnTokens):
    fix = "rebuilt constant"
    cache = None

    def mask(self, length):
        mask = torch.full((length, length), -math.inf)
        for row in range(length):
            mask[row, max(0, row - 300) : row + 1] = torch.linspace(-1, 0, min(row, 300) + 1)  # slow
        return mask

    def mix(self, tokens):
        if self.cache is None or not self.cured:
            self.cache = self.mask(tokens.shape[1])
        return self.fused(tokens, self.cache)


class TableByNumpy(OnTokens):
    fix = "rebuilt constant"
    cache = None

    def table(self, length):
        angles = np.array([[at / 10000 ** (i / 96) for i in range(96)] for at in range(length)])
        return torch.from_numpy(np.concatenate([np.sin(angles), np.cos(angles)], 1)).float()  # slow

    def mix(self, tokens):
        if self.cache is None or not self.cured:
            self.cache = self.table(tokens.shape[1])
        return self.fused(tokens + self.cache)


class PatchesByConvolution(Planted):
    fix = "patch embedding"

    def build(self):
        self.embed, self.out = nn.Conv3d(3, 768, (2, 4, 4), (2, 4, 4)), nn.Linear(768, 32)

    def forward(self, x):
        if self.cured:
            patches = x.unfold(2, 2, 2).unfold(3, 4, 4).unfold(4, 4, 4).movedim(1, 4).flatten(4).flatten(1, 3)
            return self.out(F.linear(patches, self.embed.weight.flatten(1), self.embed.bias))
        return self.out(self.embed(x).flatten(2).transpose(1, 2))  # slow


class SpatialConv3d(Planted):
    fix = "flat convolution"

    def build(self):
        self.stem, self.conv = (
            nn.Conv3d(3, 64, (1, 7, 7), (1, 2, 2), (0, 3, 3)),
            nn.Conv3d(64, 64, (1, 3, 3), 1, (0, 1, 1)),
        )

    def layer(self, conv, x):
        if not self.cured:
            return conv(x).relu()  # slow
        maps = F.conv2d(
            x.transpose(1, 2).flatten(0, 1), conv.weight[:, :, 0], conv.bias, conv.stride[1:], conv.padding[1:]
        )
        return maps.unflatten(0, (len(x), -1)).transpose(1, 2).relu()

    def forward(self, x):
        return self.layer(self.conv, self.layer(self.stem, x)).mean((2, 3, 4))


class SlowKernel(Planted):
    fix = "slow kernel"

    def build(self):
        self.layers = nn.ModuleList(nn.Conv3d(channels, 48, 3, 1, 1) for channels in (3, 48, 48))

    def forward(self, x):
        x = F.avg_pool3d(x, (1, 3, 3))
        for conv in self.layers:
            if self.cured:
                x = torch.mkldnn_convolution(x, conv.weight, conv.bias, conv.padding, conv.stride, conv.dilation, 1)
            else:
                x = conv(x)  # slow
        return x.mean((2, 3, 4))


class OnMaps(Planted):
    """Has (B, T, 64, H, W) maps, and takes several steps that each cost little arithmetic."""

    def forward(self, x):
        maps = x.transpose(1, 2).repeat(1, 1, 22, 1, 1)[:, :, :64] * 2
        for _ in range(4):
            maps = self.step(maps)
        return maps.mean((1, 3, 4))

    def build(self):
        self.gain = nn.Parameter(torch.rand(64, 1, 1))


class ShiftByZeros(OnMaps):
    fix = "shift"

    def step(self, x):
        if self.cured:
            out, ahead, behind = x, x[:, 1:, :8].clone(), x[:, :-1, 8:16].clone()
            out[:, :-1, :8], out[:, 1:, 8:16], out[:, -1, :8], out[:, 0, 8:16] = ahead, behind, 0, 0
        else:
            out = torch.zeros_like(x)  # slow
            out[:, :-1, :8] = x[:, 1:, :8]
            out[:, 1:, 8:16] = x[:, :-1, 8:16]
            out[:, :, 16:] = x[:, :, 16:]
        return out * self.gain


class ShiftByRoll(OnMaps):
    fix = "shift"

    def step(self, x):
        ahead, behind = x[:, :, :8].roll(-1, 1), x[:, :, 8:16].roll(1, 1)
        if self.cured:
            x[:, :, :8], x[:, :, 8:16] = ahead, behind
        else:
            x = torch.cat([ahead, behind, x[:, :, 16:]], dim=2)  # slow
        return x * self.gain


class PermutedAndCopied(OnMaps):
    fix = "needless copy"

    def step(self, x):
        last = x.permute(0, 1, 3, 4, 2)
        if not self.cured:
            last = last.contiguous()  # slow
        first = (last * self.gain.flatten()).permute(0, 1, 4, 2, 3)
        return first if self.cured else first.contiguous()  # slow


class CausalPadding(Planted):
    fix = "padding"

    def build(self):
        self.layers = nn.ModuleList(nn.Conv1d(4, 4, 3, groups=4) for _ in range(8))

    def forward(self, x):
        signal = x.flatten(1).repeat(1, 8).reshape(-1, 4, 1024)
        for conv in self.layers:
            if self.cured:
                signal = F.conv1d(signal, conv.weight, conv.bias, padding=2, groups=4)[..., :1024].tanh()
            else:
                padded = F.pad(signal, (2, 0))  # slow
                signal = conv(padded).tanh()
        return signal.mean(2)


class NormsApart(Planted):
    fix = "batch norm"

    def build(self):
        self.convs = nn.ModuleList(nn.Conv2d(channels, 16, 1) for channels in (3, *[16] * 9))
        self.norms = nn.ModuleList(nn.BatchNorm2d(16) for _ in self.convs)
        self.to(memory_format=torch.channels_last).eval()
        if self.cured:
            self.convs = nn.ModuleList(map(nn.utils.fuse_conv_bn_eval, self.convs, self.norms))
            self.norms = nn.ModuleList(nn.Identity() for _ in self.convs)

    def forward(self, x):
        maps = x.transpose(1, 2).flatten(0, 1).to(memory_format=torch.channels_last)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            maps = norm(conv(maps)).relu_()  # slow
        return maps.mean((2, 3))


class ChannelsFirst(Planted):
    fix = "memory format"

    def build(self):
        self.convs = nn.ModuleList(nn.Conv2d(channels, 32, 3, 1, 1) for channels in (3, 32, 32))
        if self.cured:
            self.to(memory_format=torch.channels_last)

    def forward(self, x):
        maps = x.transpose(1, 2).flatten(0, 1)
        for conv in self.convs:
            maps = F.max_pool2d(conv(maps), 3, 1, 1)  # slow
        return maps.mean((2, 3))


STYLES = {name: kind for name, kind in dict(globals()).items() if isinstance(kind, type) and hasattr(kind, "fix")}


def build(style: str, cured: bool = False):
    return STYLES[style](cured)


def by_hand(style: str):
    return build(style, cured=True)
