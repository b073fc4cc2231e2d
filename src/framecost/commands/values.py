"""Read the values of flags that hold more than a word or a number."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framecost.axes import MOST_CLIPS
from framecost.bench.planning.option_values import typed_value
from framecost.bench.runtimes import export_runtimes
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.records.annotations import Annotations
    from framecost.bench.records.case import Case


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


def model_options(pairs: list[str] | None, *, several: bool) -> dict[str, list[Any]]:
    """Read --set. Where a flag takes `several` values, commas separate them."""
    texts = assignments("--set", pairs, str.partition).items()
    return {key: list(map(typed_value, _values(text) if several else [text])) for key, text in texts}


def views(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([1-9]\d{0,5})\s*(?:[x×*]\s*([1-9]\d{0,5}))?\s*", text, re.IGNORECASE)
    if not match:
        raise InputError(f"`--views {text}` is not CLIPSxCROPS. Write, for example, `--views 10x3`.")
    return int(match[1]), int(match[2] or 1)


def views_to_cut(text: str) -> tuple[int, int]:
    """Views that can be cut from a video."""
    from framecost.sampling import CROP_COUNTS

    clips, crops = views(text)
    if crops not in CROP_COUNTS or clips > MOST_CLIPS:
        raise InputError(f"--views takes up to {MOST_CLIPS} clips and 1, 3, 5 or 10 crops, as in `--views 10x3`.")
    return clips, crops


def stride(sampler: str, given: int | None) -> int:
    if given and sampler == "segments":
        raise InputError("Segments divide the whole video, so they have no stride. Leave out --stride.")
    return given or 1


def export_folder(folder: Path | None, cases: Iterable["Case"]) -> Path | None:
    from framecost.bench.records.store import require_writable

    if folder and all(case.runtime == "torch" for case in cases):
        raise InputError(
            f"torch runs the model as it is, so --export has no file to keep. Add `--runtime {export_runtimes()[0]}`."
        )
    if folder:
        require_writable(folder, "--export")
    return folder


def _accuracy(text: str) -> str:
    if not re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*%?", text):
        raise InputError(f"`--accuracy {text}` is not a number. Write, for example, `--accuracy MODEL=74.1`.")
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
