"""Put any module in a mode: training, eval, or streaming from one frame to the next."""

from typing import Any

import torch
from torch import Tensor, nn

from framecost.errors import InputError
from framecost.models.layouts import layout_named, to_layout


def set_training(module: nn.Module, training: bool) -> None:
    """Like `module.train(training)`, which in research code often returns nothing, and which an export refuses."""
    try:
        module.train() if training else module.eval()
    except NotImplementedError:
        # An export's mode is fixed, but it may have siblings that the call did not reach.
        module.training = training
        for child in module.children():
            set_training(child, training)


def carries_state(module: nn.Module) -> bool:
    """Whether a module has a usable `step`. Ours set `carries_state` to False where their settings rule it out."""
    return callable(getattr(module, "step", None)) and bool(getattr(module, "carries_state", True))


class Stream(nn.Module):
    """`output, state = stream(frame, state)`, for a (B, C, H, W) frame. The first state is None.

    `method` is "state" if the model has its own step, and "window" if it is run again on the latest `frames` frames.
    `look_ahead` is the number of frames by which an output lags the moment that it describes.
    """

    def __init__(self, module: nn.Module, frames: int, layout: str) -> None:
        super().__init__()
        self.model, self.frames, self.layout = module, frames, layout
        self.method = "state" if carries_state(module) else "window"
        # A window's answer is about its middle.
        self.look_ahead = float(getattr(module, "look_ahead", 0) if self.method == "state" else (frames - 1) / 2)

    def forward(self, frame: Tensor, state: Any = None) -> tuple[Any, Any]:
        if frame.dim() != 4:
            raise InputError(f"A stream takes one (B, C, H, W) frame, not a tensor of shape {tuple(frame.shape)}.")
        if self.method == "state":
            result = self.model.step(frame, state)  # type: ignore[operator]
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise InputError(f"step(frame, state) returned {type(result).__name__}. Return (output, state).")
            return result[0], result[1]
        newest = frame.unsqueeze(2)
        # Until the window has filled, the first frame stands for the earlier ones.
        earlier = newest.expand(-1, -1, self.frames - 1, -1, -1) if state is None else state[:, :, 1:]
        clip = torch.cat([earlier, newest], 2)
        return self.model(to_layout(clip, self.layout).contiguous()), clip

    def step(self, frame: Tensor, state: Any = None) -> tuple[Any, Any]:
        result: tuple[Any, Any] = self(frame, state)
        return result


def steps_with_state(module: nn.Module) -> bool:
    """Whether it is a stream that runs the model's own step, and not a window."""
    return isinstance(module, Stream) and module.method == "state"


def stream(module: nn.Module, /, *, frames: int = 8, layout: str = "BCTHW") -> Stream:
    """The module that `--mode stream` times. It shares `module`, and puts it in eval mode.

    `frames` and `layout` matter only to a model that has no step of its own.
    """
    if not isinstance(module, nn.Module) or not isinstance(frames, int) or frames < 1:
        raise InputError("framecost.stream takes an nn.Module, and a whole number of frames.")
    live = Stream(module, frames, layout_named(layout))
    set_training(live, False)
    return live
