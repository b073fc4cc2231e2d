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

# pandas prints only the first and the last ten columns of a wide DataFrame, so the most useful fields come first.
_FIRST_COLUMNS = ["model", "label", "frames", "size", "params", "macs", "latency_ms", "peak_memory_mb", "status"]


def _option_column(records: Sequence[Record], option: str) -> pd.Series:
    """The value of a model's option in each record. It is None for a model that has no such option."""
    values = []
    for record in records:
        value = (record.default_options | record.options).get(option)
        # A tuple can be hashed, so the DataFrame can be grouped by this column.
        values.append(tuple(value) if isinstance(value, list) else value)
    # If a column of integers holds a None, pandas would make floats of them, and turn 4 into 4.0.
    return pd.Series(values, dtype=object if None in values else None)


def frame_of(records: Sequence[Record], asked: Iterable[str] = ()) -> pd.DataFrame:
    """Make a DataFrame with a row for each record, and a column for each field.

    After `model` come columns for the models' options: those named in `asked`, and those that any record sets.
    """
    frame = pd.DataFrame([record.model_dump() for record in records])
    other_columns = [name for name in frame if name not in _FIRST_COLUMNS]
    frame = frame[[name for name in _FIRST_COLUMNS if name in frame] + other_columns]
    # An experiment's scores are nested, so each part also gets a column, such as `score.accuracy`.
    for field in ("score", "tasks"):
        if field in frame:
            frame = frame.join(pd.json_normalize([{field: nested} if nested else {} for nested in frame[field]]))
    set_options = [option for record in records for option in record.options]
    for position, option in enumerate(dict.fromkeys([*asked, *set_options]), 1):
        # An option may have the name of a field, as `width` does. If the field is empty in every record, the field's
        # column becomes `record.width`. Otherwise the option's column becomes `set.width`.
        if option in frame and frame[option].isna().all():
            frame = frame.rename(columns={option: f"record.{option}"})
        name = f"set.{option}" if option in frame else option
        frame.insert(position, name, _option_column(records, option))
    return frame


def load(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """A results folder as a DataFrame: a row for each record, and a column for each field and each option."""
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"framecost.load takes the path of a results folder, and not {folder!r}.")
    return frame_of(read_results(expand_home(folder), lambda message: warnings.warn(message, stacklevel=4)))


def records_in(frame: pd.DataFrame) -> list[Record]:
    """Rebuild the records of a DataFrame that `frame_of` made. The user may have removed some of its rows."""
    stored_fields = [name for name, field in Record.model_fields.items() if not field.exclude]
    missing = [name for name in stored_fields if name not in frame]
    if missing:
        raise InputError(f"The DataFrame has no column {missing[0]!r}. Choose rows, and keep all the columns.")
    columns = [f"record.{name}" if f"record.{name}" in frame else name for name in stored_fields]
    values = frame[columns].set_axis(stored_fields, axis="columns").astype(object)
    # pandas holds a missing number as NaN, where a record has None.
    rows = values.where(values.notna(), None).to_dict("records")
    try:
        return [require_finite(Record.model_validate(row)) for row in rows]
    except NotFinite as error:
        raise InputError(f"The DataFrame was changed, and cannot be read: {error}.") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"The column {first['loc'][0]!r} was changed, and cannot be read: {first['msg']}.") from None
