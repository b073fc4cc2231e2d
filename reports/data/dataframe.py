"""Records as a DataFrame, and back."""

import os
import warnings
from collections.abc import Iterable, Sequence

import pandas as pd
from pydantic import ValidationError

from framecost.bench.pytest_run.saved import read_results
from framecost.bench.records.record import Record
from framecost.bench.records.store import NotFinite, require_finite
from framecost.errors import InputError
from framecost.home import expand_home

# pandas prints the first ten columns of a wide frame.
_FIRST = ["model", "label", "frames", "size", "params", "macs", "latency_ms", "peak_memory_mb", "status"]


def frame_of(records: Sequence[Record], asked: Iterable[str] = ()) -> pd.DataFrame:
    """A row for each record, and a column for each field. After `model` come the options that are set or `asked`."""
    frame = pd.DataFrame([record.model_dump() for record in records])
    frame = frame[sorted(frame, key=lambda name: [*_FIRST, name].index(name))]
    for position, key in enumerate(dict.fromkeys([*asked, *(key for r in records for key in r.options)]), 1):
        values = [(record.default_options | record.options).get(key) for record in records]
        values = [tuple(value) if isinstance(value, list) else value for value in values]
        # In a column of numbers, None would turn 4 into 4.0.
        column = pd.Series(values, dtype=object if None in values else None)
        # An option such as `width` takes the name of a field that nothing here fills.
        if key in frame and frame[key].isna().all():
            frame = frame.rename(columns={key: f"record.{key}"})
        frame.insert(position, f"set.{key}" if key in frame else key, column)
    return frame


def load(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """A results folder as a DataFrame: a row for each record, and a column for each field and each option."""
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"framecost.load takes the path of a results folder, and not {folder!r}.")
    return frame_of(read_results(expand_home(folder), lambda message: warnings.warn(message, stacklevel=4)))


def records_in(frame: pd.DataFrame) -> list[Record]:
    """The records of a DataFrame that `frame_of` made, whichever rows are left of it."""
    stored = [name for name, field in Record.model_fields.items() if not field.exclude]
    if missing := [name for name in stored if name not in frame]:
        raise InputError(f"The DataFrame has no column {missing[0]!r}. Choose rows, and keep all the columns.")
    columns = [f"record.{name}" if f"record.{name}" in frame else name for name in stored]
    cells = frame[columns].set_axis(stored, axis="columns").astype(object)
    try:
        rows = cells.where(cells.notna(), None).to_dict("records")
        return [require_finite(Record.model_validate(row)) for row in rows]
    except NotFinite as error:
        raise InputError(f"The DataFrame was changed, and cannot be read: {error}.") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"The column {first['loc'][0]!r} was changed, and cannot be read: {first['msg']}.") from None
