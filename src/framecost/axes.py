"""The axes of a case. Flags, suite keys, Python arguments, resume keys, row names and captions all come from here.

It imports nothing heavy, so that --help is instant.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

# Input past these limits is refused before any work.
MOST_FRAMES = 4096
LARGEST_SIZE = 16384
MOST_PATCHES = (LARGEST_SIZE // 16) ** 2
MOST_CHANNELS = 4096
LARGEST_BATCH = 65536
MOST_CLASSES = 10**7
MOST_THREADS = 1024
MOST_CASES = 100_000
MOST_CLIPS = 1000
MOST_NEW_TOKENS = 100_000
DEFAULT_TIMEOUT_S = 600.0

# A `way` leaves the work as it is, so reports give speed-ups along it. Any other `condition` may change the work.
Role = Literal["input", "model", "way", "condition"]


@dataclass(frozen=True)
class Axis:
    """One setting that a case has. With `help` it is a flag and a key of a suite, and a sweep takes several values.

    It takes one of its `choices`, or a number from 1 to `most`, or else any text.
    """

    role: Role
    help: str = ""
    choices: tuple[str, ...] = ()
    most: int | float | None = None
    # What row names call it, if not by its own name.
    symbol: str | None = None
    # A command that is no sweep has it only if it names it.
    only_in_sweeps: bool = False
    # Whether captions name it when it is not at its default. The others they always state, or leave to the rows.
    in_captions: bool = False
    # The only value of --mode that it acts in. In any other, a case has its default.
    mode: str | None = None
    # Only a model whose entry lists it among its `own_axes` takes it. For the others, this names the kind that does.
    is_for: str | None = None


@dataclass(kw_only=True, init=False, repr=False, eq=False)
class CaseFields:
    """The fields of `Case`, with their defaults."""

    model: str
    frames: Annotated[int, Axis("input", "Frames in a clip, T. [default: the model's]", most=MOST_FRAMES, symbol="T")]
    # The frames' height. They are square unless `frame_width` is given.
    size: Annotated[
        int, Axis("input", "A frame's side in pixels, or HEIGHTxWIDTH. [default: the model's]", most=LARGEST_SIZE)
    ]
    frame_width: int | None = None
    channels: Annotated[
        int | None,
        Axis("input", "Channels of a frame, as 1 for grey or 2 for flow. [default: 3]", most=MOST_CHANNELS),
    ] = None
    batch: Annotated[int, Axis("input", "Clips in a batch. [default: 1]", most=LARGEST_BATCH)] = 1
    classes: Annotated[
        int | None, Axis("input", "Outputs of the classifier. [default: the model's]", most=MOST_CLASSES)
    ] = None
    backbone: Annotated[str | None, Axis("model", "resnet18, resnet50, vit-ti16, vit-s16, vit-b16 or timm:NAME.")] = (
        None
    )
    options: dict[str, Any] = field(default_factory=dict)
    layout: Annotated[str | None, Axis("model")] = None
    # A file, or "pretrained". Without it, they are as the model is built.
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
            "or int8 with another --runtime. [default: float32]",
            ("float32", "tf32", "bfloat16", "float16", "autocast", "int8"),
        ),
    ] = "float32"
    # The choices of these two are the files in `bench/runtimes` and `bench/optimizations`.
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


AXES: dict[str, Axis] = {
    name: axis for name, kind in CaseFields.__annotations__.items() for axis in get_args(kind) if isinstance(axis, Axis)
}
# Another way to give the size, which is no field of its own.
_PATCHES = Axis("input", "Patches per frame, N. Sets the side to 16 x sqrt(N).", most=MOST_PATCHES, symbol="N")
SWEPT = {"frames": AXES["frames"], "size": AXES["size"], "patches": _PATCHES}
SWEPT |= {name: axis for name, axis in AXES.items() if axis.help}


def axes_of(*roles: Role) -> tuple[str, ...]:
    return tuple(name for name, axis in AXES.items() if axis.role in roles)
