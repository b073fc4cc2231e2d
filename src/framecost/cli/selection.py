"""The options of the commands that measure one case of each model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from framecost.cli import options
from framecost.errors import InputError
from framecost.limits import (
    DEFAULT_TIMEOUT_S,
    LARGEST_BATCH,
    LARGEST_SIZE,
    MOST_CLASSES,
    MOST_FRAMES,
    MOST_PATCHES,
    MOST_THREADS,
)

if TYPE_CHECKING:
    from framecost.bench.case import Case
    from framecost.bench.planning import Request
    from framecost.bench.workers.worker import Limits


def _whole(name: str, most: int) -> Any:
    return Option(min=1, max=most, metavar="NUMBER", help=options.HELP[name])


def _choice(name: str) -> Any:
    return Option(metavar="NAME", help=options.HELP[name], show_default=False)


@dataclass(frozen=True)
class Selection:
    frames: Annotated[int | None, _whole("frames", MOST_FRAMES)] = None
    size: Annotated[int | None, _whole("size", LARGEST_SIZE)] = None
    patches: Annotated[int | None, _whole("patches", MOST_PATCHES)] = None
    batch: Annotated[int | None, _whole("batch", LARGEST_BATCH)] = None
    classes: Annotated[int | None, _whole("classes", MOST_CLASSES)] = None
    backbone: Annotated[str | None, _choice("backbone")] = None
    device: Annotated[str | None, _choice("device")] = None
    threads: Annotated[int | None, _whole("threads", MOST_THREADS)] = None
    dtype: Annotated[Literal["float32", "bfloat16", "float16"], _choice("dtype")] = "float32"
    optimize: Annotated[Literal["none", "channels-last", "tuned", "compile"], _choice("optimize")] = "none"
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help=options.HELP["set"])] = None
    layout: options.Layout = None
    temporal: options.Temporal = None
    insert: options.Insert = None
    video: options.Video = None
    flow: options.Flow = None
    timeout: Annotated[float, options.TIMEOUT] = DEFAULT_TIMEOUT_S

    @property
    def limits(self) -> "Limits":
        from framecost.bench.workers.worker import Limits

        return Limits(self.timeout)

    def names(self, models: Sequence[str] | None) -> list[str]:
        """The MODELs, and then the --temporal blocks."""
        from framecost.bench.suite import block_references

        return [*(models or []), *block_references(self.temporal, self.insert)]

    def start_workers(self, names: Sequence[str]) -> None:
        """Before this process imports torch, so that the two imports overlap."""
        from framecost.bench.workers.worker import start_server

        start_server([*names, *options.split(self.backbone)])

    def request(self) -> "Request":
        from framecost.bench.planning import Request

        return Request(
            frames=self.frames,
            size=self.size,
            patches=self.patches,
            batch=self.batch,
            classes=self.classes,
            backbones=options.split(self.backbone),
            device=self.device,
            threads=self.threads,
            options=options.model_options(self.settings),
            layout=self.layout,
            video=self.video,
            flow=self.flow,
        )

    def cases(self, names: Sequence[str], default_backbones: Sequence[str] = ()) -> list["Case"]:
        self.start_workers(names)

        from framecost.bench.describing import resolve
        from framecost.bench.planning import plan

        request = replace(self.request(), default_backbones=default_backbones)
        planned = plan(resolve(names, request, self.limits), request)
        return [case.but(dtype=self.dtype, optimize=self.optimize) for case in planned]

    def only_case(self, names: Sequence[str]) -> "Case":
        case, *others = self.cases(names)
        if others:
            raise InputError(f"This command takes one model, and {' '.join(names)} names {1 + len(others)}. Name one.")
        return case
