"""The axes of a case. Flags, suite keys, Python arguments, resume keys, row names and captions all come from here.

This module imports nothing heavy, so that --help is instant.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

# A request for more than these limits is refused before any work.
MOST_FRAMES = 4096
LARGEST_SIZE = 16384
# A patch is 16 pixels square.
MOST_PATCHES = (LARGEST_SIZE // 16) ** 2
MOST_CHANNELS = 4096
LARGEST_BATCH = 65536
MOST_CLASSES = 10**7
MOST_THREADS = 1024
MOST_CASES = 100_000
MOST_CLIPS = 1000
MOST_NEW_TOKENS = 100_000

# How long one step of a case may take, unless --timeout is given.
DEFAULT_TIMEOUT_S = 600.0

# What an axis describes:
# - "input": the shape of the clip, or of the classifier's output.
# - "model": which network is built.
# - "way": how the same computation is executed, as with more threads. Reports give speed-ups along such an axis.
# - "condition": any other circumstance, such as the device or training. It may change what is computed.
Role = Literal["input", "model", "way", "condition"]


@dataclass(frozen=True)
class Axis:
    """One setting that a case has. An axis that has `help` is also a flag and a key of a suite, and can be swept.

    Its value is one of its `choices` if it has any, a positive number up to `most` if that is set, or else any text.
    """

    role: Role
    help: str = ""
    choices: tuple[str, ...] = ()
    most: int | float | None = None
    # The letter that stands for the axis in the names of rows, as T does for frames.
    symbol: str | None = None
    # Whether only sweeps have its flag. Another command can still ask for the flag in its `SuiteFlags`.
    only_in_sweeps: bool = False
    # Whether a caption mentions the axis when its value is not the default. Any other axis is either in every
    # caption or in the names of rows.
    in_captions: bool = False
    # The only value of --mode in which the axis has an effect. In any other mode, a case keeps the axis's default.
    mode: str | None = None
    # If this is set, the axis applies only to a model whose entry lists it in `own_axes`. The text describes such
    # models, for the error that is raised when a command names none.
    is_for: str | None = None


@dataclass(kw_only=True, init=False, repr=False, eq=False)
class CaseFields:
    """The fields of `Case`, with their defaults. A field that is annotated with an `Axis` is an axis."""

    model: str
    frames: Annotated[int, Axis("input", "Frames in a clip, T. [default: the model's]", most=MOST_FRAMES, symbol="T")]
    # The height of a frame. Frames are square unless `frame_width` is given.
    size: Annotated[
        int, Axis("input", "A frame's side in pixels, or HEIGHTxWIDTH. [default: the model's]", most=LARGEST_SIZE)
    ]
    frame_width: int | None = None
    channels: Annotated[
        int | None,
        Axis("input", "Channels of a frame, as 1 for grey or 2 for flow. [default: 3]", most=MOST_CHANNELS),
    ] = None
    batch: Annotated[
        int,
        Axis(
            "input", "Clips in a batch, or fill for as many as keep the device busy. [default: 1]", most=LARGEST_BATCH
        ),
    ] = 1
    classes: Annotated[
        int | None, Axis("input", "Outputs of the classifier. [default: the model's]", most=MOST_CLASSES)
    ] = None
    backbone: Annotated[str | None, Axis("model", "resnet18, resnet50, vit-ti16, vit-s16, vit-b16 or timm:NAME.")] = (
        None
    )
    # The model's own options, from --set.
    options: dict[str, Any] = field(default_factory=dict)
    layout: Annotated[str | None, Axis("model")] = None
    # A checkpoint file, or "pretrained". With None, the model keeps the weights that its builder gives it.
    weights: Annotated[str | None, Axis("model")] = None
    device: Annotated[
        str, Axis("condition", "cpu, cuda or mps. [default: the best present]", ("cpu", "cuda", "mps"))
    ] = "cpu"
    threads: Annotated[int, Axis("way", "CPU threads. [default: one for each core]", most=MOST_THREADS)] = 1
    dtype: Annotated[
        str,
        Axis(
            "way",
            "float32, tf32 (on CUDA), bfloat16, float16, autocast (float32 weights, half-precision products), "
            "autocast-bf16 (the same, in bfloat16 on a GPU too), or int8 with another --runtime. [default: float32]",
            ("float32", "tf32", "bfloat16", "float16", "autocast", "autocast-bf16", "int8"),
        ),
    ] = "float32"
    cudnn: Annotated[
        str,
        Axis(
            "way",
            "On CUDA, tuned has cuDNN try its algorithms for each convolution. [default: untuned]",
            ("untuned", "tuned"),
            in_captions=True,
        ),
    ] = "untuned"
    # The choices of the next two axes are the files in `bench/runtimes` and `bench/optimizations`. Their names are
    # put into the help's braces when the flags are made.
    runtime: Annotated[str, Axis("way", "torch, {runtimes}, or several. [default: torch]", in_captions=True)] = "torch"
    optimize: Annotated[str, Axis("way", "{optimizations}. [default: none]", in_captions=True)] = "none"
    allocator: Annotated[
        str,
        Axis(
            "way",
            "keep reuses freed pages, as a GPU's allocator does; system pays page faults. [default: keep]",
            ("keep", "system"),
        ),
    ] = "keep"
    mode: Annotated[
        str,
        Axis(
            "condition",
            "inference, train or stream. [default: inference]",
            ("inference", "train", "stream"),
            only_in_sweeps=True,
            in_captions=True,
        ),
    ] = "inference"
    optimizer: Annotated[
        str,
        Axis(
            "condition",
            "With --mode train: sgd (with momentum) or adamw. [default: sgd]",
            ("sgd", "adamw"),
            mode="train",
            only_in_sweeps=True,
            in_captions=True,
        ),
    ] = "sgd"
    new_tokens: Annotated[
        int | None,
        Axis(
            "condition",
            "For a video-language model: the tokens to generate after the first.",
            most=MOST_NEW_TOKENS,
            is_for="a video-language model, named as hf:NAME",
            only_in_sweeps=True,
            in_captions=True,
        ),
    ] = None
    fps: Annotated[
        float | None,
        Axis(
            "condition",
            "With --mode stream: frames arrive at this rate, and streams are counted.",
            most=1000.0,
            mode="stream",
            only_in_sweeps=True,
        ),
    ] = None
    video: Annotated[str | None, Axis("condition")] = None
    flow: Annotated[str | None, Axis("condition")] = None


def _declared_axes() -> dict[str, Axis]:
    axes = {}
    for name, annotation in CaseFields.__annotations__.items():
        for metadata in get_args(annotation):
            if isinstance(metadata, Axis):
                axes[name] = metadata
    return axes


AXES = _declared_axes()
# --patches is another way to give the size, so a case has no field for it.
_PATCHES = Axis("input", "Patches per frame, N. Sets the side to 16 x sqrt(N).", most=MOST_PATCHES, symbol="N")
# The axes that are flags and keys of a suite, in the order of --help.
SWEPT = {"frames": AXES["frames"], "size": AXES["size"], "patches": _PATCHES}
SWEPT |= {name: axis for name, axis in AXES.items() if axis.help}


def axes_of(*roles: Role) -> tuple[str, ...]:
    """Return the names of the axes that have one of these roles."""
    return tuple(name for name, axis in AXES.items() if axis.role in roles)
