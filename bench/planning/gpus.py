"""The GPUs that --gpu names: ours in gpus.toml, and the user's in files of the same form. It needs no torch."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict, Field, ValidationError

from framecost.bench.planning.reading import bad_value, read_toml
from framecost.bench.records.case import Strict
from framecost.errors import InputError, suggest
from framecost.home import expand_home

_OUR_DATA_SHEETS = Path(__file__).with_name("gpus.toml")
_MOST_GPUS = 100
# The error for a file that is not valid TOML shows this.
_SYNTAX_EXAMPLE = "[my-gpu], with no space or dot in the name, and memory_mib = 12288, with no unit."


class Gpu(Strict):
    """A GPU's data sheet. The bounds on its fields catch a figure in the wrong unit.

    `Strict` is a pydantic model that refuses unknown fields.
    """

    model_config = ConfigDict(frozen=True, strict=True)

    name: str
    memory_mib: Annotated[float, Field(ge=1024, le=10**7)]
    # The memory's bandwidth.
    gb_per_s: Annotated[float, Field(ge=10, le=10**6)]
    # The peak rates of arithmetic in float32, in TF32 if the GPU has it, and in half precision.
    float32_tflops: Annotated[float, Field(ge=0.01, le=1000)]
    tf32_tflops: Annotated[float, Field(ge=0.01, le=10**5)] | None = None
    half_tflops: Annotated[float, Field(ge=0.01, le=10**5)]
    watts: Annotated[float, Field(ge=5, le=10**4)]
    # framecost estimates a model's time on a GPU from this sheet. Where real times were measured, this is their ratio
    # to those estimates. Other GPUs have None.
    time_factor: Annotated[float, Field(ge=0.1, le=10)] | None = None
    # An estimated time is shown as a range, which is narrower for a GPU with a `time_factor`. This keeps the range
    # wide, for a GPU on which too few models were measured.
    keeps_wide_range: bool = False
    # The document that the figures come from.
    source: str = ""

    @property
    def is_ampere_or_later(self) -> bool:
        """Whether it has TF32, bfloat16 and flash attention, which all came with Ampere."""
        return self.tf32_tflops is not None


def _read_data_sheets(file: Path) -> list[Gpu]:
    found = []
    for name, sheet in read_toml(file, example=_SYNTAX_EXAMPLE).items():
        if not isinstance(sheet, dict):
            raise InputError(f"{file}: {name} belongs to no GPU. Put a line such as [my-gpu] above it.")
        sheet = {key.replace("-", "_"): value for key, value in sheet.items()}
        if nested_tables := [key for key, value in sheet.items() if isinstance(value, dict)]:
            raise InputError(f'{file}: a dot divides a name in TOML. Write ["{name}.{nested_tables[0]}"].')
        keys = [key for key in Gpu.model_fields if key != "name"]
        if unknown := [key for key in sheet if key not in keys]:
            advice = "The name goes in the brackets." if unknown[0] == "name" else suggest(unknown[0], keys)
            raise InputError(f"{file}: {unknown[0]} is not a key of a GPU. {advice}")
        try:
            found.append(Gpu(name=name, **sheet))
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            if key not in sheet:
                raise InputError(f"{file}: [{name}] lacks {key}. Add it from the GPU's data sheet.") from None
            raise bad_value(place=f"{file}: {key} of [{name}]", error=error) from None
    if not found:
        raise InputError(f"{file} holds no GPU. Start each with a line such as [my-gpu].")
    return found


def _normalised(name: str) -> str:
    """A GPU's name in lower case, without its brand, spaces and hyphens."""
    return re.sub(r"nvidia|geforce|tesla|[\s_-]", "", name.lower())


def names_a_file(name: str) -> bool:
    return name.lower().endswith(".toml")


def _gpus_for_name(name: str) -> list[Gpu]:
    if names_a_file(name):
        return _read_data_sheets(expand_home(name))
    ours = _read_data_sheets(_OUR_DATA_SHEETS)
    wanted = _normalised(name)
    if wanted == "all":
        return ours
    # An RTX card may be named by its number alone.
    if found := [gpu for gpu in ours if _normalised(gpu.name) in (wanted, f"rtx{wanted}")]:
        return found
    names = [gpu.name for gpu in ours]
    # Look for a GPU to suggest. A longer name, as nvidia-smi prints it, starts with the first word of one of ours. The
    # lookahead refuses a match that a 0 or one last digit follows, so that a10 does not match a100.
    similar = [each for each in names if re.match(rf"{each.partition('-')[0]}(?!\d$|0)", wanted)]
    similar = similar or get_close_matches(wanted, names, cutoff=0.7)
    advice = f"Did you mean {' or '.join(similar)}?" if similar else f"Choose from {', '.join(names)}."
    raise InputError(
        f"`--gpu {name}` is not a known GPU. {advice} For any other, name a FILE.toml with its data sheet."
    )


def gpus_named(names: Iterable[str]) -> list[Gpu]:
    """The GPUs that the values of --gpu ask for. Each is a name in any letter case, `all`, or a TOML file."""
    single_names = (name.strip() for text in names for name in text.split(","))
    gpus = list(dict.fromkeys(gpu for name in single_names if name for gpu in _gpus_for_name(name)))
    if len(gpus) > _MOST_GPUS:
        raise InputError(f"--gpu names {len(gpus):,} GPUs, and the limit is {_MOST_GPUS}. Name fewer.")
    shown = [gpu.name for gpu in gpus]
    if twice := [name for name in shown if shown.count(name) > 1]:
        raise InputError(f"--gpu has two data sheets for {twice[0]}. Give yours another name.")
    return gpus
