"""A small video model, with edits that hurt it on a GPU and edits that do not, for `gate_gpu_edits.py` and the tests.

An edit is a pair of an old text and a new one. In a regression, the line that the gate should name ends in `# cause`.
"""

CASE = {"frames": 8, "size": 32}
BASE = """import torch
from torch import nn
from torch.nn import functional as F


def brightest(features):
    return features.amax()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 4, stride=4)
        self.norm = nn.BatchNorm2d(16)

    def forward(self, frames):
        features = self.conv(frames)
        return F.relu(self.norm(features))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.full((3, 1, 1, 1), 0.45))
        self.encoder = Encoder()
        self.qkv = nn.Linear(16, 48)
        self.head = nn.Linear(16, 10)

    def forward(self, clip):
        clip = clip - self.mean
        scale = clip.std().item()
        frames = clip.transpose(1, 2).flatten(0, 1)
        features = self.encoder(frames)
        features = features / brightest(features)
        tokens = features.flatten(2).mT.reshape(len(clip), -1, 16)
        steps = torch.arange(tokens.shape[1], device=clip.device)
        mask = steps[:, None] >= steps
        q, k, v = self.qkv(tokens).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, mask)
        pooled = mixed.mean(2).flatten(1)
        return self.head(pooled) * scale


def build():
    return Net()
"""
_SCALE = "scale = clip.std().item()"
_ENCODE = "features = self.encoder(frames)"
_BRIGHTEST = "features = features / brightest(features)"
_STEPS = "steps = torch.arange(tokens.shape[1], device=clip.device)"
_MASK = "mask = steps[:, None] >= steps"
_ATTEND = "mixed = F.scaled_dot_product_attention(q, k, v, mask)"
_POOL = "pooled = mixed.mean(2).flatten(1)"
_RETURN = "return self.head(pooled) * scale"
_BUFFER = 'self.register_buffer("mean", torch.full((3, 1, 1, 1), 0.45))'
_MOVE_DOWN = ("import torch\n", '"""A model."""\n\n# It is small.\nimport torch\n')


def _lines(*lines):
    """Join lines of a method's body."""
    return "\n        ".join(lines)


def _after(line, *lines):
    return line, _lines(line, *lines)


# Each has the quantity that should rise, and then its edits.
REGRESSIONS = {
    "item in a helper": ("syncs", ("features.amax()", "features.amax().item()  # cause")),
    "item beside a moved and renamed one": (
        "syncs",
        _MOVE_DOWN,
        (_SCALE, _lines("self.level = clip.mean().item()  # cause", "spread = clip.std().item()")),
        ("* scale", "* spread"),
    ),
    "a copy of a line with item": ("syncs", (_MASK, _lines(_MASK, f"{_SCALE}  # cause"))),
    "branch": ("syncs", _after(_POOL, "if pooled.isnan().any():  # cause", "    pooled = pooled.nan_to_num()")),
    "assert": (
        "syncs",
        ("        return F.relu", "        assert features.isfinite().all()  # cause\n        return F.relu"),
    ),
    "NumPy": ("syncs", _after(_POOL, "self.last = pooled.detach().cpu().numpy()  # cause")),
    "tolist": ("syncs", _after(_POOL, "self.best = pooled.argmax(1).tolist()  # cause")),
    "formatting": ("syncs", _after(_POOL, 'self.status = f"{pooled.norm():.3f}"  # cause')),
    "boolean index": ("syncs", _after(_POOL, "pooled = pooled - pooled[pooled > 0].mean()  # cause")),
    "steps from the host": ("syncs", (_STEPS, "steps = torch.arange(tokens.shape[1]).to(clip.device)  # cause")),
    "a buffer turned into an attribute": (
        "syncs",
        (_BUFFER, "self.mean = torch.full((3, 1, 1, 1), 0.45)"),
        ("clip - self.mean", "clip - self.mean.to(clip.device)  # cause"),
    ),
    "synchronize": ("syncs", _after(_ENCODE, "if clip.is_cuda:", "    torch.cuda.synchronize()  # cause")),
    "loop in a comprehension": (
        "kernels",
        (_ENCODE, "features = torch.cat([self.encoder(frame[None]) for frame in frames])  # cause"),
    ),
    "loop in a statement": (
        "kernels",
        (
            _ENCODE,
            _lines("each = []", "for frame in frames.split(1):", "    each.append(self.encoder(frame))  # cause"),
        ),
        (_BRIGHTEST, _lines("features = torch.cat(each)", _BRIGHTEST)),
    ),
    "loop in place": ("kernels", _after(_ENCODE, "for t in range(len(features)):", "    features[t] *= 0.5  # cause")),
    "a mask that loses fused attention": (
        "gpu_memory",
        (_ATTEND, "mixed = F.scaled_dot_product_attention(q, k, v, (steps[:, None] <= steps).T)  # cause"),
        (_MASK, ""),
    ),
    "attention by hand": (
        "gpu_memory",
        (_ATTEND, "mixed = (q @ k.mT / 8**0.5).masked_fill(~mask, -torch.inf).softmax(-1) @ v  # cause"),
    ),
}
REFACTORINGS = {
    "comments move every line": [_MOVE_DOWN],
    "a renamed variable": [(_SCALE, "spread = clip.std().item()"), ("* scale", "* spread")],
    "a renamed layer": [("self.head =", "self.classifier ="), ("self.head(", "self.classifier(")],
    "a renamed class": [("class Net(", "class VideoNet("), ("return Net()", "return VideoNet()")],
    "a sync moves down": [(_SCALE, ""), (_RETURN, _lines(_SCALE, _RETURN))],
    "a sync moves into a function": [
        (_SCALE, "scale = spread_of(clip)"),
        ("def build", "def spread_of(x):\n    return x.std().item()\n\n\ndef build"),
    ],
    "float in place of item": [(_SCALE, "scale = float(clip.std())")],
    "a sync is removed": [(_SCALE, "scale = clip.std()")],
    "a function is inlined": [("/ brightest(features)", "/ features.amax()")],
    "a statement is split": [(_POOL, _lines("average = mixed.mean(2)", "pooled = average.flatten(1)"))],
    "a call is wrapped": [(_ATTEND, "mixed = F.scaled_dot_product_attention(\n q, k, v,\n attn_mask=mask,\n)")],
    "a layer in place of a function": [("F.relu(self.norm(features))", "nn.ReLU()(self.norm(features))")],
    "in place": [("F.relu(self.norm(features))", "self.norm(features).relu_()")],
    "permute in place of transpose": [("clip.transpose(1, 2)", "clip.permute(0, 2, 1, 3, 4)")],
    "a branch on a shape": [_after(_SCALE, "if clip.shape[2] < 2 or clip.dim() != 5:", "    raise ValueError")],
    "a size from a tensor on the host": [("len(clip), -1", "int(torch.tensor(clip.shape)[0].item()), -1")],
    "a list from a tensor on the host": [("mixed.mean(2)", "mixed.mean(torch.arange(2, 3).tolist())")],
    "a number in a tensor on the host": [(_RETURN, "return self.head(pooled) * torch.tensor(scale)")],
    "moving to the same device": [("clip - self.mean", "clip - self.mean.to(clip.device, clip.dtype)")],
    "a table that is cached on the GPU": [
        _after(_BUFFER, "self.steps = None"),
        (_STEPS, _lines("if self.steps is None:", "    self.steps = torch.arange(512).to(clip.device)")),
        (_MASK, "mask = self.steps[:, None] >= self.steps"),
    ],
    "causal attention without a mask": [(_STEPS, ""), (_MASK, ""), ("v, mask)", "v, is_causal=True)")],
    "one more small kernel": [(_RETURN, "return self.head(pooled) * scale + 0")],
}


def _with_marks(edits):
    source = BASE
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def edited(edits):
    """The model's source after the edits, without the mark, which would make the line to blame stand out."""
    return _with_marks(edits).replace("  # cause", "")


def line_to_blame(edits):
    source = _with_marks(edits)
    (number,) = (number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# cause"))
    return number
