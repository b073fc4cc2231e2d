"""Options that mean the same in every command."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from framecost.errors import InputError, suggest
from framecost.limits import LARGEST_BATCH, LARGEST_SIZE, MOST_CLASSES, MOST_FRAMES, MOST_THREADS

FORMS = "A registered name or glob, torchvision:NAME, timm:NAME, hf:NAME, file.py:factory or package.module:factory."
Model = Annotated[str | None, typer.Argument(help=FORMS, show_default=False)]
Models = Annotated[list[str] | None, typer.Argument(help=FORMS, show_default=False)]
Frames = Annotated[int | None, Option(min=1, max=MOST_FRAMES, help="Frames in a clip, T.")]
Size = Annotated[int | None, Option(min=1, max=LARGEST_SIZE, help="A frame's side in pixels.")]
Patches = Annotated[
    int | None,
    Option(min=1, max=(LARGEST_SIZE // 16) ** 2, help="Patches per frame, N. Sets the side to 16 x sqrt(N)."),
]
Batch = Annotated[int | None, Option(min=1, max=LARGEST_BATCH, help="Clips in a batch. [default: 1]")]
Classes = Annotated[int | None, Option(min=1, max=MOST_CLASSES, help="Outputs of the classifier.")]
Backbone = Annotated[str | None, Option(help="resnet18, resnet50, vit-s16, vit-b16 or timm:NAME.")]
Device = Annotated[str | None, Option(help="cpu, cuda or mps. [default: the best present]")]
Threads = Annotated[int | None, Option(min=1, max=MOST_THREADS, help="CPU threads. [default: one for each core]")]
Dtype = Annotated[Literal["float32", "bfloat16", "float16"], Option(help="Of the weights and the input.")]
Optimize = Annotated[Literal["none", "channels-last", "tuned", "compile"], Option(help="How the model is run.")]
Views = Annotated[str | None, Option(metavar="CLIPSxCROPS", help="Views of a video at test time.")]
Video = Annotated[str | None, Option(metavar="FILE", help="Time on the middle of this video, not on a synthetic clip.")]
Flow = Annotated[
    Literal["farneback", "dis", "raft"] | None, Option(help="For models that read optical flow. [default: farneback]")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the results in --out.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A model's own option.")]
Layout = Annotated[str | None, Option(help="Your model's input: BCTHW, BTCHW, BTHWC or folded. [default: BCTHW]")]
Temporal = Annotated[
    list[str] | None, Option(metavar="FILE.py:BLOCK", help="Your own temporal block, to put into our backbone.")
]
Insert = Annotated[Literal["residual", "features"] | None, Option(help="Where --temporal goes. [default: residual]")]
Baseline = Annotated[str | None, Option(metavar="MODEL", help="Compare with this model. [default: each model's own]")]
Effort = Annotated[Literal["quick", "normal", "careful"], Option(help="How long to keep sampling.")]
TIMEOUT = Option(min=0.001, max=10**6, metavar="SECONDS", help="The longest that one step of a case may take.")
Timeout = Annotated[float, TIMEOUT]
BudgetMs = Annotated[float | None, Option(min=0.001, help="Show the largest T within this latency.")]
BudgetMb = Annotated[float | None, Option(min=0.001, help="Show the largest T within this peak memory.")]
Format = Annotated[
    Literal["markdown", "csv", "latex"] | None,
    Option("--format", help="Print the main table in this format, and write every table to tables/."),
]
Out = Annotated[Path | None, Option(metavar="DIR", help="The folder for results.jsonl and report.md.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]


def split(values: str | None) -> list[str]:
    return [value.strip() for value in (values or "").split(",") if value.strip()]


def assignments(option: str, pairs: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in pairs or []:
        key, equals, value = (part.strip() for part in pair.partition("="))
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


def option_axes(pairs: list[str] | None) -> dict[str, list[Any]]:
    """Commas separate values, except inside brackets."""
    commas = re.compile(r",(?![^\[]*\])")
    texts = assignments("--set", pairs).items()
    return {key: [literal(part.strip()) for part in commas.split(text) if part.strip()] for key, text in texts}


def inserted(temporal: list[str] | None, insert: str | None) -> list[str]:
    from framecost.bench.suite import block_references

    return block_references(temporal, insert)


def required(models: list[str]) -> list[str]:
    if not models:
        raise InputError("Name a MODEL, or give --temporal. `framecost list` shows the registered models.")
    return models


def views(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*([1-9]\d{0,5})\s*(?:[x×*]\s*([1-9]\d{0,5}))?\s*", text, re.IGNORECASE)
    if not match:
        raise InputError(f"--views {text} is not CLIPSxCROPS. Write, for example, --views 10x3.")
    return int(match[1]), int(match[2] or 1)


def accuracies(pairs: list[str] | None, models: Sequence[str]) -> dict[str, float]:
    found = {}
    for name, text in assignments("--accuracy", pairs).items():
        if name not in models:
            raise InputError(f"--accuracy names {name!r}, which is not in the table. {suggest(name, models)}")
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%?", text):
            raise InputError(f"--accuracy {name}={text} is not a number. Write, for example, {name}=74.1.")
        found[name] = float(text.rstrip("% "))
    return found
