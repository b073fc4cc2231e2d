"""Options that take several values, for the commands that measure a grid of cases."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option


def _axis(text: str) -> Any:
    return Option(metavar="A,B,...", help=text)


SuiteFile = Annotated[Path | None, Option("--suite", help="A TOML file with these settings.")]
Frames = Annotated[str | None, _axis("Frames in a clip, T.")]
Size = Annotated[str | None, _axis("A frame's side in pixels.")]
Patches = Annotated[str | None, _axis("Patches per frame, N. Sets the side to 16 x sqrt(N).")]
Batch = Annotated[str | None, _axis("Clips in a batch.")]
Classes = Annotated[str | None, _axis("Outputs of the classifier.")]
Backbone = Annotated[str | None, _axis("resnet18, resnet50, vit-s16, vit-b16 or timm:NAME.")]
Device = Annotated[str | None, _axis("cpu, cuda or mps.")]
Threads = Annotated[str | None, _axis("CPU threads.")]
Dtype = Annotated[str | None, _axis("float32, bfloat16 or float16.")]
Optimize = Annotated[str | None, _axis("none, channels-last, tuned or compile.")]
Mode = Annotated[str | None, _axis("inference, train or stream.")]
Fps = Annotated[str | None, _axis("With --mode stream: frames arrive at this rate.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=A,B,...", help="A model's option.")]
