"""Paste each kind of printed edit into a model's source, and compare the result with the model, in training too."""

import math
import textwrap
from typing import NamedTuple

import pytest
import torch
from scripted_timer import Scripted

from framecost.bench.advice import adviser
from framecost.bench.advice.fixes import all_fixes
from framecost.bench.records.case import Case
from framecost.bench.workload.call import Call

SOURCE = """
import numpy as np, torch
from torch import nn
from torch.nn import functional as F
{classes}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
{layers}
    def forward(self, x):
{forward}
model = Net()
"""


class Habit(NamedTuple):
    """A model's source. In `forward`, SLOW stands for the lines `slow`, which an edit replaces.

    `names` defines what the printed code's comment asks for, where the model has no such variable.
    """

    fix: str
    shape: tuple
    layers: str
    forward: str
    slow: str = ""
    names: str = ""
    inference_only: bool = False


def indent(lines, levels=2):
    return textwrap.indent(lines, "    " * levels)


def substituted(source, line, lines):
    """Put `lines` in the place of a line, at its depth."""
    (old,) = [each for each in source.splitlines() if each.strip() == line]
    return source.replace(old, textwrap.indent(lines, old[: -len(line)]))


def built(habit, file, code=None):
    """Build the model, with the printed `code` pasted where its comment says."""
    parts = {"classes": "", "afterwards": "", "layers": habit.layers}
    slow = habit.slow
    if code is not None and "\nclass " in code:
        name, base = code.partition("\nclass ")[2].partition("):")[0].split("(")
        parts |= {"classes": code, "layers": habit.layers.replace(base, name)}
    elif code is not None and not slow:
        parts["afterwards"] = code
    elif code is not None:
        own_code = "y = ...  # Keep your own code here."
        slow = f"{habit.names}\n{substituted(code, own_code, slow) if own_code in code else code}"
    forward = substituted(habit.forward, "SLOW", slow) if slow else habit.forward
    afterwards = parts.pop("afterwards")
    source = SOURCE.format(forward=indent(forward), **parts | {"layers": indent(parts["layers"])})
    torch.manual_seed(0)
    scope = {"__name__": "net"}
    exec(compile(source, str(file), "exec"), scope)
    original = scope["model"]
    # New norms hardly change their input, which would hide a wrong edit.
    for name, buffer in original.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 2)
    exec(afterwards, scope)
    # An edit for inference may make a copy of the model, and then the original is what trains.
    return scope["model"], original


def attention(slow, *, before="", after="y", layers="", **settings):
    forward = f"q, k, v = self.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)\n{before}\nSLOW\nreturn {after}"
    return Habit("attention", (2, 6, 8), f"self.qkv = nn.Linear(8, 24)\n{layers}", forward, slow, **settings)


def frame_loop(layer, **settings):
    return Habit(
        "frame loop",
        (2, 3, 4, 6, 6),
        f"self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), {layer}, nn.ReLU())",
        "frames = x.unbind(2)\nSLOW\nreturn torch.stack(list(y), 1)",
        "y = [self.stem(frame) for frame in frames]",
        "body = self.stem",
        **settings,
    )


def shift(slow, after="y", **settings):
    """One line shifts 8 and then 16 channels, each time after a ReLU."""
    layers = "self.layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 16)])"
    body = f"x = layer(x).relu()\nfold = x.shape[2] // 4\nframes = x.shape[1]\nSLOW\nx = {after}"
    return Habit(
        "shift", (2, 5, 8), layers, f"for layer in self.layers:\n{indent(body, 1)}\nreturn x", slow, **settings
    )


def convolutions(fix, *settings):
    layers = f"self.layers = nn.Sequential(*(nn.Conv3d(3, 3, **each) for each in {settings}))"
    return Habit(fix, (1, 3, 4, 8, 8), layers, "return self.layers(x)")


def constant(build, **settings):
    forward = "x = self.layer(x)\nSLOW\nreturn x * y"
    return Habit(
        "rebuilt constant",
        (2, 5, 4),
        "self.layer = nn.Linear(4, 4)",
        forward,
        f"y = {build}",
        f"build = lambda: {build}",
        **settings,
    )


BLOCKED = "mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)"
INTO_ZEROS = """y = torch.zeros_like(x)
y[:, : frames - 1, :fold] = x[:, 1:, :fold]
y[:, 1:, fold : 2 * fold] = x[:, :-1, fold : 2 * fold]
y[:, :, 2 * fold :] = x[:, :, 2 * fold :]"""
ROLLED = "x[:, :, :fold].roll(1, 1), x[:, :, fold : 2 * fold].roll(-1, 1)"
HABITS = {
    "attention with a mask and dropout": attention(
        "y = self.drop((q @ k.mT * 0.3).masked_fill(mask, float('-inf')).softmax(-1)) @ v",
        before=BLOCKED,
        layers="self.drop = nn.Dropout(0.4)",
    ),
    "attention with scaled queries and a learned bias": attention(
        "y = torch.where(mask, q * 0.7 @ k.transpose(2, 3) + bias, -1e9).softmax(-1) @ v",
        before=f"{BLOCKED}.logical_not()\nbias = self.bias[:, : x.shape[1], : x.shape[1]]",
        layers="self.bias = nn.Parameter(torch.randn(2, 9, 9))",
    ),
    "attention by einsum": attention(
        "y = torch.einsum('bhij,bjhd->bihd', (torch.einsum('bihd,bjhd->bhij', q, k) / 3).softmax(3), v)",
        before="q, k, v = (each.transpose(1, 2) for each in (q, k, v))",
    ),
    "attention on five axes": attention(
        "y = (q @ k.mT).masked_fill(mask, -1e9).softmax(-1) @ v",
        before=f"{BLOCKED}\nq, k, v = (each.unflatten(3, (2, 2)).movedim(3, 1) for each in (q, k, v))",
    ),
    "attention whose dropout only training calls": attention(
        "w = (q @ k.mT).softmax(-1)\ny = (F.dropout(w, 0.4) if self.training else w) @ v", inference_only=True
    ),
    "unused weights": Habit(
        "unused weights",
        (5, 2, 8),
        "self.attention = nn.MultiheadAttention(8, 2, dropout=0.3)",
        "SLOW\nreturn y[0]",
        "y = self.attention(x, x, x)",
        "attention, q, k, v = self.attention, x, x, x",
    ),
    "weights that only training uses": Habit(
        "unused weights",
        (5, 2, 8),
        "self.attention = nn.MultiheadAttention(8, 2)",
        "SLOW\nreturn y[0] + y[1].square().sum() if self.training else y[0]",
        "y = self.attention(x, x, x)",
        "attention, q, k, v = self.attention, x, x, x",
        inference_only=True,
    ),
    "frame loop": frame_loop("nn.GroupNorm(2, 4)"),
    "frame loop through batch norm": frame_loop("nn.BatchNorm2d(4)", inference_only=True),
    "shift after a ReLU": shift(INTO_ZEROS),
    "shift beside a shortcut": shift(INTO_ZEROS, after="x + y"),
    "shift by cat": shift(f"y = torch.cat([{ROLLED}, x[:, :, 2 * fold :]], 2)", names=f"parts = [{ROLLED}]"),
    "flat convolution": convolutions(
        "flat convolution",
        {"kernel_size": (1, 3, 3), "padding": "same"},
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": (1, 3, 3), "padding": (0, 1, 1), "padding_mode": "reflect", "stride": 2},
    ),
    "patch embedding": convolutions("patch embedding", {"kernel_size": 3}, {"kernel_size": 2, "stride": 2}),
    "slow kernel": convolutions(
        "slow kernel",
        {"kernel_size": (1, 3, 5), "padding": "same"},
        {"kernel_size": 3, "padding": 1, "padding_mode": "replicate"},
    ),
    "memory format": convolutions("memory format", {"kernel_size": 3}),
    "padding": Habit(
        "padding",
        (2, 3, 9, 6),
        "self.conv = nn.Conv2d(3, 4, 3, stride=2)",
        "SLOW\nreturn y",
        "y = self.conv(F.pad(x, (0, 2, 1, 0)))",
        "conv = self.conv",
    ),
    "needless copy": Habit(
        "needless copy",
        (2, 5, 4),
        "self.layer = nn.Linear(4, 4)",
        "x = self.layer(x).mT\nSLOW\nreturn y.exp()",
        "y = x.contiguous()",
    ),
    "table from NumPy": constant("torch.FloatTensor(np.sin(np.arange(x.shape[1] * 4)).reshape(-1, 4))"),
    "constant from weights": constant("self.layer.weight.exp().sum(0)", inference_only=True),
    "batch norm": Habit(
        "batch norm",
        (2, 3, 5, 5),
        "self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())",
        "return self.stem(x)",
        inference_only=True,
    ),
}


def advice_on(model, habit, monkeypatch):
    monkeypatch.setattr(adviser, "all_fixes", lambda: {habit.fix: all_fixes()[habit.fix]})
    monkeypatch.setattr(adviser, "_MIN_SHARE_TO_TRY", -math.inf)
    call = Call(model.eval(), (torch.randn(habit.shape),), {})
    with torch.no_grad():
        (advice,), _ = adviser.Adviser(call, Case(model="", frames=1, size=1), Scripted(call, 1, 0.5, 0.6)).advise(1)
    return advice


def inferred(model, clip):
    with torch.inference_mode():
        return model.eval()(clip.clone())


def after_a_training_step(model, clip):
    """The output, the gradients and the state after a step of SGD, with real dropout from a fixed seed."""
    torch.manual_seed(1)
    output = model.train()(clip.clone())
    output.sin().sum().backward()
    gradients = [weight.grad for weight in model.parameters()]
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.01 * weight.grad
    return output, gradients, model.state_dict()


@pytest.mark.parametrize("name", HABITS)
def test_the_printed_edit_infers_and_trains_as_the_model_does(name, tmp_path, monkeypatch):
    habit = HABITS[name]
    file = tmp_path / "net.py"
    model, _ = built(habit, file)
    advice = advice_on(model, habit, monkeypatch)
    assert advice.inference_only == habit.inference_only, advice.code
    edited, trainable = built(habit, file, advice.code)
    # The edit must hold beyond the input that it was found on, so this one is longer along an axis of time or tokens.
    longer = list(habit.shape)
    longer[1 if len(longer) == 3 else 2] += 1
    clip = torch.randn(longer)
    close = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(inferred(edited, clip), inferred(model, clip), **close)
    torch.testing.assert_close(after_a_training_step(trainable, clip), after_a_training_step(model, clip), **close)
    torch.testing.assert_close(inferred(trainable, clip), inferred(model, clip), **close)


def test_every_kind_of_fix_is_pasted():
    assert {habit.fix for habit in HABITS.values()} == set(all_fixes())
