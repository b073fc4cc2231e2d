"""A registry entry: how to build a model, which options it takes, and what to compare it with."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Any, Literal, get_args

import torch
from pydantic import AfterValidator, BeforeValidator, Field, PydanticSchemaGenerationError, TypeAdapter, ValidationError
from torch import nn

from framecost.errors import InputError, UnknownOptionError, UnsupportedError, suggest
from framecost.models.claims import Claim, Growth
from framecost.models.layouts import is_pair, sides
from framecost.models.outside.frames_argument import named_parameters
from framecost.models.parts.framewise import Stacked
from framecost.models.protocol import Protocol


@dataclass(frozen=True)
class Publication:
    """What a paper says about its model. Printed figures are text, since their digits show how they were rounded.

    `checked_against` is an independent implementation with the same counts; without one the network is a reconstruction
    from the paper. `views` are clips and crops at test time. `note` explains a known difference.
    """

    source: str
    params_m: str | None = None
    gmacs: str | None = None
    views: tuple[int, int] | None = None
    checked_against: str | None = None
    note: str = ""
    accuracies: Mapping[str, float] = field(default_factory=dict)


def _odd(kernel: int) -> int:
    if kernel % 2 == 0:
        raise ValueError("a kernel must be odd, so that both ends of the clip are padded alike")
    return kernel


def _divided(value: Any) -> Any:
    try:
        return float(Fraction(value)) if isinstance(value, str) else value
    except (ValueError, ZeroDivisionError):
        raise ValueError("write a share such as 0.25 or 1/4") from None


# Types for a builder's options. `Entry.check_options` checks values against them.
Share = Annotated[float, Field(gt=0, le=1), BeforeValidator(_divided)]
Count = Annotated[int, Field(ge=1, le=4096)]
OddKernel = Annotated[Count, AfterValidator(_odd)]


SHARED_SETTINGS = ("frames", "size", "classes", "backbone")


@dataclass(frozen=True)
class Entry:
    name: str
    builder: Callable[..., Any]
    summary: str = ""
    baseline: str | None = None
    claims: Sequence[Claim] = ()
    time_layer: tuple[str, int] | None = None
    frames: int = 8
    size: int = 112
    # None for an encoder, which has a classifier only if it is told the classes.
    classes: int | None = 400
    min_frames: int = 1
    batch: int = 1
    # What a factory's defaults or own inputs fix. Another model can be fed the same only if the case describes them.
    frame_width: int | None = None
    channels: int | None = None
    case_describes_inputs: bool = True
    # The network around any code of the user's is ours or a zoo's, so its first layer can be changed.
    has_our_backbone: bool = False
    # For a user's temporal block: whether its constructor has an argument for the number of frames.
    block_takes_frames: bool = False
    origin: Literal["ours", "zoo", "user"] = "ours"
    layout: str | None = None
    # For the user's model: the layout that was asked for, or else any unusual one that it was found to need.
    own_layout: str | None = None
    growth: Growth | None = None
    # For an outside model: a digest of the files that it is made from.
    code: str | None = None
    publication: Publication | None = None
    # An approach that came after the article, so that its formulas are framecost's.
    is_modern: bool = False
    # A library that builds it, and may not be installed.
    needs: str | None = None
    is_video_language: bool = False
    # A network of a video generator. It reads a latent and no clip, and its frames and size are those of the video.
    is_generator: bool = False
    # The axes that act on few models, and on this one.
    own_axes: tuple[str, ...] = ()
    # For a module that a test has built with its inputs: their device. Such a call is measured as the test made it.
    built_on: str | None = None
    # An ONNX file, which torch cannot run.
    is_graph: bool = False
    # A graph whose weights are stored in int8.
    is_quantised: bool = False
    # Gives the entry that builds the model with the trained weights of a hub's name or a saved folder.
    pretrained: "Callable[[str], Entry] | None" = None
    protocol: Protocol = field(default_factory=Protocol)

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return named_parameters(self.builder)

    @cached_property
    def options(self) -> dict[str, Any]:
        """The model's own options, with their defaults."""
        return {name: p.default for name, p in self.parameters.items() if name not in SHARED_SETTINGS}

    @property
    def backbone(self) -> str | None:
        """The default backbone, if the model has a choice of them."""
        parameter = self.parameters.get("backbone")
        return parameter.default if parameter and isinstance(parameter.default, str) else None

    @property
    def reconstructed(self) -> bool:
        return self.publication is not None and not self.publication.checked_against

    @property
    def _adapts_channels(self) -> bool:
        return self.origin != "user" or self.has_our_backbone

    @property
    def channels_argument(self) -> str | None:
        """The setting by which `build` is told the clip's channels, if there is one."""
        names = (name for name in ("in_channels", "in_chans", "channels") if name in self.options)
        return "channels" if self._adapts_channels else next(names, None)

    def takes_backbone(self, name: str) -> bool:
        parameter = self.parameters.get("backbone")
        choices = [c for c in get_args(parameter.annotation) if isinstance(c, str)] if parameter else []
        return parameter is not None and (not choices or name in choices)

    def check_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options, converted to the types that the builder declares."""
        checked = {}
        for key, value in options.items():
            if key not in self.options:
                raise UnknownOptionError(
                    f"{self.name} has no option {key!r}. {suggest(key, [*self.options, *SHARED_SETTINGS])}"
                )
            annotation, default = self.parameters[key].annotation, self.options[key]
            if annotation is inspect.Parameter.empty and isinstance(value, str):
                # The default shows the type, and "no" must not count as true.
                annotation = type(default) if isinstance(default, int | float | tuple | list) else annotation
            if annotation is inspect.Parameter.empty or isinstance(annotation, str):
                checked[key] = value
                continue
            if annotation is str and isinstance(value, int | float):
                value = str(value)
            try:
                checked[key] = TypeAdapter(annotation).validate_python(value)
            except PydanticSchemaGenerationError:  # a type of the user's own
                checked[key] = value
            except ValidationError as error:
                problem = error.errors()[0]["msg"]
                hint = " Only `framecost run` takes several values." if isinstance(value, str) and "," in value else ""
                hint = f" Write a list in brackets, as in {key}=[1,2]." if isinstance(default, tuple | list) else hint
                raise InputError(f"{self.name} cannot take {key}={value}. {problem}.{hint}") from None
        return checked

    def require_arguments(self, given: Collection[str]) -> None:
        if missing := [name for name, p in self.parameters.items() if p.default is p.empty and name not in given]:
            flags = " ".join("--backbone NAME" if name == "backbone" else f"--set {name}=VALUE" for name in missing)
            raise InputError(
                f"{self.name} needs a value for {' and '.join(missing)}. "
                f"Add `{flags}`, or name a function that builds it."
            )

    def build(self, **settings: Any) -> Any:
        """Call the builder with its options and those shared settings that it names."""
        size = self.size if self.frame_width is None else (self.size, self.frame_width)
        shared: dict[str, Any] = {"frames": self.frames, "size": size, "classes": self.classes}
        shared |= {key: settings[key] for key in SHARED_SETTINGS if settings.get(key) is not None}
        # A builder whose own default is a height and a width may not understand one number.
        if "size" in self.parameters and is_pair(self.parameters["size"].default):
            shared["size"] = sides(shared["size"])
        if shared["frames"] < self.min_frames:
            raise UnsupportedError(
                f"{self.name} needs at least {self.min_frames} frames, not {shared['frames']}. "
                f"Use `--frames {self.min_frames}` or more."
            )
        channels = settings.pop("channels", 3) if self._adapts_channels and "channels" not in self.options else 3
        if channels != 3 and self.is_generator:
            raise UnsupportedError(f"{self.name} reads the latent of an RGB video. Leave out --channels.")
        of_a_graph = {"layout": settings.pop("layout", None)} if self.is_graph else {}
        options = self.check_options({k: v for k, v in settings.items() if k not in SHARED_SETTINGS})
        arguments = {k: v for k, v in shared.items() if k in self.parameters} | options
        self.require_arguments(arguments)
        built = self.builder(**arguments, **of_a_graph)
        if channels != 3:
            take_channels(built, channels)
        return built


# A user's block and a network on optical flow never see the clip.
_NOT_ON_THE_CLIP = {"temporal", "motion"}


def take_channels(module: nn.Module, channels: int) -> None:
    """Widen or narrow, in place, the convolutions that read the clip."""
    stacks = {name: layer.frames for name, layer in module.named_modules() if isinstance(layer, Stacked)}
    changed = False
    for name, conv in module.named_modules():
        frames = next((frames for stack, frames in stacks.items() if name.startswith(stack)), 1)
        if isinstance(conv, nn.modules.conv._ConvNd) and conv.in_channels == 3 * frames and conv.groups == 1:
            if not _NOT_ON_THE_CLIP.isdisjoint(name.split(".")) or (stacks.get("") and changed):
                continue
            conv.in_channels, changed = channels * frames, True
            weight = conv.weight.detach()
            reused = torch.arange(conv.in_channels, device=weight.device) % weight.shape[1]
            conv.weight = nn.Parameter(weight.index_select(1, reused) * (3 / channels))
            # transformers' patch embeddings check this.
            if hasattr(parent := module.get_submodule(name.rpartition(".")[0]), "num_channels"):
                vars(parent)["num_channels"] = channels
    if not changed:
        raise UnsupportedError("No convolution of this model reads the three colours. Leave out --channels.")
