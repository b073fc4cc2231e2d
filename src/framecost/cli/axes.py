"""The options of the commands that measure a grid of cases. Each axis takes several values."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from framecost.cli import options

SuiteFile = Annotated[Path | None, Option("--suite", metavar="FILE.toml", help="A file with these settings.")]


def axis(text: str) -> Any:
    return Option(metavar="A,B,...", help=text)


@dataclass(frozen=True)
class Axes:
    """A sweep's axes as flags. None leaves an axis to the suite file."""

    frames: Annotated[str | None, axis(options.HELP["frames"])] = None
    size: Annotated[str | None, axis(options.HELP["size"])] = None
    patches: Annotated[str | None, axis(options.HELP["patches"])] = None
    channels: Annotated[str | None, axis(options.HELP["channels"])] = None
    batch: Annotated[str | None, axis(options.HELP["batch"])] = None
    classes: Annotated[str | None, axis(options.HELP["classes"])] = None
    backbone: Annotated[str | None, axis(options.HELP["backbone"])] = None
    device: Annotated[str | None, axis(options.HELP["device"])] = None
    threads: Annotated[str | None, axis(options.HELP["threads"])] = None
    dtype: Annotated[str | None, axis(options.HELP["dtype"])] = None
    runtime: Annotated[str | None, axis(options.HELP["runtime"])] = None
    optimize: Annotated[str | None, axis(options.HELP["optimize"])] = None
    allocator: Annotated[str | None, axis(options.HELP["allocator"])] = None
    mode: Annotated[str | None, axis("inference, train or stream. [default: inference]")] = None
    fps: Annotated[str | None, axis("With --mode stream: frames arrive at this rate.")] = None
    set: Annotated[list[str] | None, Option(metavar="KEY=A,B,...", help=options.HELP["set"])] = None
    layout: options.Layout = None
    weights: options.Weights = None
    temporal: options.Temporal = None
    insert: options.Insert = None
    video: options.Video = None
    flow: options.Flow = None
    timeout: options.Timeout = None

    def given(self) -> dict[str, Any]:
        """The flags' values, under the keys of a suite file."""
        return asdict(self) | {"set": options.option_axes(self.set)}
