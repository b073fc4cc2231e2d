"""Options that mean the same in every command."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from framecost.bench.planning.option_values import typed_value
from framecost.bench.runtimes import engine_names
from framecost.errors import InputError
from framecost.limits import DEFAULT_TIMEOUT_S, MOST_CLIPS

if TYPE_CHECKING:
    from framecost.bench.records.annotations import Annotations
    from framecost.bench.records.case import Case

FORMS = (
    "A registered name or glob, torchvision:NAME, timm:NAME, hf:NAME, FILE.onnx, file.py:factory or module:factory. "
    "NAME=MODEL labels its rows."
)
EFFORT_HELP = "How long to keep sampling."
SAMPLER_HELP = "Nearby frames, or one from each segment."

Models = Annotated[list[str] | None, Argument(metavar="MODEL", help=FORMS, show_default=False)]
Video = Annotated[str | None, Option(metavar="FILE", help="Time on the middle of this video, not on a synthetic clip.")]
Flow = Annotated[
    Literal["farneback", "dis", "raft"] | None, Option(help="For models that read optical flow. [default: farneback]")
]
Layout = Annotated[
    list[str] | None,
    Option(
        metavar="[MODEL=]NAME", help="Your model's input: BCTHW, BTCHW, BTHWC or folded. [default: found by trying]"
    ),
]
Weights = Annotated[
    list[str] | None,
    Option(metavar="[MODEL=]FILE", help="A checkpoint or its folder, or `pretrained` for an hf: model's own."),
]
Export = Annotated[Path | None, Option(metavar="DIR", help="Keep the exported files that were timed in this folder.")]
Sampler = Annotated[Literal["dense", "segments"], Option(help=SAMPLER_HELP)]
Stride = Annotated[
    int | None,
    Option(
        min=1,
        max=10**6,
        metavar="NUMBER",
        help="Between a dense clip's frames. [default: 1, or in evaluate the model's]",
    ),
]
Temporal = Annotated[
    list[str] | None, Option(metavar="FILE.py:BLOCK", help="Your own temporal block, to put into our backbone.")
]
Insert = Annotated[
    Literal["residual", "features", "blocks"] | None, Option(help="Where --temporal goes. [default: residual]")
]
Baseline = Annotated[str | None, Option(metavar="MODEL", help="Compare with this model. [default: each model's own]")]
Effort = Annotated[Literal["quick", "normal", "careful"], Option(help=EFFORT_HELP)]
Timeout = Annotated[
    float | None, Option(metavar="SECONDS", help=f"For one step of a case. [default: {DEFAULT_TIMEOUT_S:g}]")
]
BudgetMs = Annotated[float | None, Option(min=0.001, metavar="MS", help="Show the largest T within this latency.")]
BudgetMb = Annotated[float | None, Option(min=0.001, metavar="MB", help="Show the largest T within this peak memory.")]
Format = Annotated[
    Literal["markdown", "csv", "latex"] | None,
    Option("--format", help="Print the main table in this format, and write every table to tables/."),
]
Figures = Annotated[
    Literal["png", "pdf", "svg"] | None, Option(help="Also write each plot in this format, one column wide.")
]
Views = Annotated[
    list[str] | None,
    Option(
        metavar="[MODEL=]CLIPSxCROPS", help="Views of a video at test time, as in 10x3: for all models, or for one."
    ),
]
Accuracy = Annotated[
    list[str] | None, Option(metavar="MODEL=VALUE", help="A model's accuracy, shown as supplied. Repeat it for each.")
]
CountsOnly = Annotated[bool, Option("--counts-only", help="Count parameters, operations and bytes, and time nothing.")]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="The folder for the report and its results. [default: under results/]")
]
Keep = Annotated[
    Path | None, Option("--out", metavar="DIR", help="Also keep the results, and a report, in this folder.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the results in --out.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]


def split(values: str | None) -> list[str]:
    return [value.strip() for value in (values or "").split(",") if value.strip()]


def assignments(option: str, pairs: list[str] | None, split: Callable[[str, str], Sequence[str]]) -> dict[str, str]:
    """Read NAME=VALUE pairs. `split` picks the = that divides them, by which side may hold one too."""
    found: dict[str, str] = {}
    for pair in pairs or []:
        key, equals, value = (part.strip() for part in split(pair, "="))
        if not (key and equals and value):
            raise InputError(f"{option} {pair} lacks a name or a value. Write {option} NAME=VALUE.")
        if key in found:
            raise InputError(f"{option} gives {key} twice. Give it once.")
        found[key] = value
    return found


def model_options(pairs: list[str] | None) -> dict[str, Any]:
    return {key: typed_value(value) for key, value in assignments("--set", pairs, str.partition).items()}


def _values(text: str) -> list[str]:
    """Split at the commas that are outside brackets and double quotes."""
    values, depth = [""], 0
    for token in re.findall(r'"(?:[^"\\]|\\.)*"|.', text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values if value.strip()]


def option_axes(pairs: list[str] | None) -> dict[str, list[Any]]:
    """Read --set for a sweep, where commas separate values."""
    texts = assignments("--set", pairs, str.partition).items()
    return {key: list(map(typed_value, _values(text))) for key, text in texts}


def required(models: list[str], suite_file: Path | None = None) -> list[str]:
    if not models:
        fix = f'{suite_file} lists no models. Add a line such as models = ["shift"], or name' if suite_file else "Name"
        raise InputError(f"{fix} a MODEL, or give --temporal. `framecost list` shows the registered models.")
    return models


def views(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([1-9]\d{0,5})\s*(?:[x×*]\s*([1-9]\d{0,5}))?\s*", text, re.IGNORECASE)
    if not match:
        raise InputError(f"--views {text} is not CLIPSxCROPS. Write, for example, --views 10x3.")
    return int(match[1]), int(match[2] or 1)


def views_to_cut(text: str) -> tuple[int, int]:
    """Views that can be cut from a video."""
    from framecost.sampling import CROP_COUNTS

    clips, crops = views(text)
    if crops not in CROP_COUNTS or clips > MOST_CLIPS:
        raise InputError(f"--views takes up to {MOST_CLIPS} clips and 1, 3, 5 or 10 crops, as in --views 10x3.")
    return clips, crops


def stride(sampler: str, given: int | None) -> int:
    if given and sampler == "segments":
        raise InputError("Segments divide the whole video, so they have no stride. Leave out --stride.")
    return given or 1


def export_folder(folder: Path | None, cases: Iterable["Case"]) -> Path | None:
    from framecost.bench.records.store import require_writable

    if folder and all(case.runtime == "torch" for case in cases):
        raise InputError(
            f"torch runs the model as it is, so --export has no file to keep. Add --runtime {engine_names()[0]}."
        )
    if folder:
        require_writable(folder, "--export")
    return folder


def _accuracy(text: str) -> str:
    if not re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*%?", text):
        raise InputError(f"--accuracy {text} is not a number. Write, for example, --accuracy MODEL=74.1.")
    return text.rstrip("% ")


def annotations(labels: Mapping[str, str], accuracies: list[str] | None, given: list[str] | None) -> "Annotations":
    """Read --accuracy and --views, which is `given`. Either takes `none`, to remove what was stored."""
    from framecost.bench.records.annotations import Annotations

    def read(texts: Mapping[str, str], convert: Callable[[str], Any]) -> dict[str, Any]:
        return {name: None if text.lower() == "none" else convert(text) for name, text in texts.items()}

    usual = dict([("", text) for text in given or [] if "=" not in text][-1:])
    own = assignments("--views", [text for text in given or [] if "=" in text], str.rpartition)
    typed = assignments("--accuracy", accuracies, str.rpartition)
    return Annotations(labels, read(typed, _accuracy), read(usual | own, views))


Command = Callable[..., None]


def spread(name: str, *, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command the fields of its dataclass parameter `name` as options, except those in `without`."""

    def decorate(command: Command) -> Command:
        parameters = inspect.signature(command).parameters
        group = parameters[name].annotation
        fields = [field for field in inspect.signature(group).parameters.values() if field.name not in without]

        @wraps(command)
        def gather(**given: Any) -> None:
            members = {field.name: given.pop(field.name) for field in fields}
            command(**given, **{name: group(**members)})

        shown = [
            each for parameter in parameters.values() for each in (fields if parameter.name == name else [parameter])
        ]
        gather.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in shown])  # type: ignore[attr-defined]
        gather.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
        return gather

    return decorate
