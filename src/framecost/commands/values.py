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
    """Split a list at its commas, and drop empty items."""
    return [value.strip() for value in (values or "").split(",") if value.strip()]


def assignments(option: str, pairs: list[str] | None, partition: Callable[[str, str], Sequence[str]]) -> dict[str, str]:
    """Read the NAME=VALUE pairs that were given to the flag `option`.

    `partition` is `str.partition` if a value may itself hold an "=", and `str.rpartition` if a name may.
    """
    by_name: dict[str, str] = {}
    for pair in pairs or []:
        key, equals, value = (part.strip() for part in partition(pair, "="))
        if not (key and equals and value):
            raise InputError(f"{option} {pair} lacks a name or a value. Write {option} NAME=VALUE.")
        if key in by_name:
            raise InputError(f"{option} gives {key} twice. Give it once.")
        by_name[key] = value
    return by_name


def _split_outside_brackets(text: str) -> list[str]:
    """Split at the commas that are outside brackets and double quotes."""
    values = [""]
    depth = 0
    # A token is a whole string in double quotes, or else one character.
    for token in re.findall(r'"(?:[^"\\]|\\.)*"|.', text, re.DOTALL):
        if token in ("[", "{"):
            depth += 1
        elif token in ("]", "}"):
            depth -= 1
        if token == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values if value.strip()]


def model_options(pairs: list[str] | None, *, several: bool) -> dict[str, list[Any]]:
    """Read --set. Where a flag takes `several` values, commas separate them."""
    options = {}
    for key, text in assignments("--set", pairs, str.partition).items():
        texts = _split_outside_brackets(text) if several else [text]
        options[key] = list(map(typed_value, texts))
    return options


def views(text: str) -> tuple[int, int]:
    """Read CLIPSxCROPS, or CLIPS alone for one crop."""
    match = re.fullmatch(r"\s*([1-9]\d{0,5})\s*(?:[x×*]\s*([1-9]\d{0,5}))?\s*", text, re.IGNORECASE)
    if not match:
        raise InputError(f"`--views {text}` is not CLIPSxCROPS. Write, for example, `--views 10x3`.")
    crops = 1 if match[2] is None else int(match[2])
    return int(match[1]), crops


def views_to_cut(text: str) -> tuple[int, int]:
    """Read --views for a command that really cuts the views from a video, which allows only some numbers."""
    from framecost.sampling import CROP_COUNTS

    clips, crops = views(text)
    if crops not in CROP_COUNTS or clips > MOST_CLIPS:
        raise InputError(f"--views takes up to {MOST_CLIPS} clips and 1, 3, 5 or 10 crops, as in `--views 10x3`.")
    return clips, crops


def stride(sampler: str, given: int | None) -> int:
    """Return --stride or its default. A stride is refused with the sampler that has none."""
    if given is not None and sampler == "segments":
        raise InputError("Segments divide the whole video, so they have no stride. Leave out --stride.")
    return 1 if given is None else given


def export_folder(folder: Path | None, cases: Iterable["Case"]) -> Path | None:
    """Return the folder of --export, after checking that some case has an export and that it can be written."""
    from framecost.bench.records.store import require_writable

    if folder and all(case.runtime == "torch" for case in cases):
        raise InputError(
            f"torch runs the model as it is, so --export has no file to keep. Add `--runtime {export_runtimes()[0]}`."
        )
    if folder:
        require_writable(folder, "--export")
    return folder


def _accuracy(text: str) -> str:
    """Check an accuracy, and drop its percent sign. It stays text, so that 75.20 is printed with its last zero."""
    if not re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*%?", text):
        raise InputError(f"`--accuracy {text}` is not a number. Write, for example, `--accuracy MODEL=74.1`.")
    return text.rstrip("% ")


def annotations(labels: Mapping[str, str], accuracies: list[str] | None, view_texts: list[str] | None) -> "Annotations":
    """Read --accuracy and --views, and join them with the labels. The value `none` removes what a row has stored."""
    from framecost.bench.records.annotations import Annotations

    def read(texts: Mapping[str, str], convert: Callable[[str], Any]) -> dict[str, Any]:
        return {name: None if text.lower() == "none" else convert(text) for name, text in texts.items()}

    unnamed = [text for text in view_texts or [] if "=" not in text]
    named = [text for text in view_texts or [] if "=" in text]
    # Views without a model's name are for all rows, and go under the name "". The last such value counts.
    views_by_name = {"": unnamed[-1]} if unnamed else {}
    views_by_name |= assignments("--views", named, str.rpartition)
    accuracy_by_name = assignments("--accuracy", accuracies, str.rpartition)
    return Annotations(labels, read(accuracy_by_name, _accuracy), read(views_by_name, views))
