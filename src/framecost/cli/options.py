"""Options that mean the same in every command."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from framecost.errors import InputError

MOST_FRAMES = 4096
LARGEST_SIZE = 16384
DEFAULT_TIMEOUT_S = 600.0

Model = Annotated[str, typer.Argument(help="A name that `framecost list` shows.", show_default=False)]
Frames = Annotated[int | None, Option(min=1, max=MOST_FRAMES, help="Frames in a clip, T.")]
Size = Annotated[int | None, Option(min=1, max=LARGEST_SIZE, help="A frame's side in pixels.")]
Patches = Annotated[
    int | None,
    Option(min=1, max=(LARGEST_SIZE // 16) ** 2, help="Patches per frame, N. Sets the side to 16 x sqrt(N)."),
]
Batch = Annotated[int, Option(min=1, max=65536, help="Clips in a batch.")]
Classes = Annotated[int | None, Option(min=1, max=10**7, help="Outputs of the classifier.")]
Backbone = Annotated[str | None, Option(help="resnet18, resnet50, vit-s16 or vit-b16.")]
Device = Annotated[str | None, Option(help="cpu, cuda or mps. [default: the best present]")]
Threads = Annotated[int | None, Option(min=1, max=1024, help="CPU threads. [default: one for each core]")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A model's own option.")]
Effort = Annotated[Literal["quick", "normal", "careful"], Option(help="How long to keep sampling.")]
Timeout = Annotated[
    float, Option(min=0.001, max=10**6, metavar="SECONDS", help="The longest that one step of a case may take.")
]
Out = Annotated[Path | None, Option(metavar="DIR", help="The folder for results.jsonl and report.md.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]


def split(values: str | None) -> list[str]:
    return [value.strip() for value in (values or "").split(",") if value.strip()]


def assignments(option: str, pairs: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in pairs or []:
        key, equals, value = (part.strip() for part in pair.rpartition("="))
        if not (key and equals and value):
            raise InputError(f"{option} {pair} lacks a name or a value. Write {option} NAME=VALUE.")
        if key in found:
            raise InputError(f"{option} gives {key} twice. Give it once.")
        found[key] = value
    return found


def literal(text: str) -> Any:
    """A number, true, false, none or a list as such, and anything else as text."""
    spelled = {"true": "true", "false": "false", "none": "null"}.get(text.lower(), text)
    try:
        return json.loads(spelled)
    except ValueError:
        return text


def model_options(pairs: list[str] | None) -> dict[str, Any]:
    return {key: literal(value) for key, value in assignments("--set", pairs).items()}
