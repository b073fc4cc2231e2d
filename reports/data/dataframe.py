"""Records as a DataFrame, and back."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from pydantic import ValidationError

from framecost.bench.records.record import Record
from framecost.bench.records.store import read_records
from framecost.errors import InputError


def frame_of(records: Sequence[Record]) -> pd.DataFrame:
    """A row for each record, and a column for each field. After `model` come the options that any record has set."""
    frame = pd.DataFrame([record.model_dump() for record in records])
    for position, key in enumerate(dict.fromkeys(key for record in records for key in record.options), 1):
        values = [(record.default_options | record.options).get(key) for record in records]
        # In a column of numbers, None would turn 4 into 4.0.
        column = pd.Series(values, dtype=object if None in values else None)
        frame.insert(position, f"set.{key}" if key in frame else key, column)
    return frame


def load(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """A results folder as a DataFrame: a row for each record, and a column for each field and each option."""
    return frame_of(read_records(Path(folder), lambda message: warnings.warn(message, stacklevel=4)))


def records_in(frame: pd.DataFrame) -> list[Record]:
    """The records of a DataFrame that `frame_of` made, whichever rows are left of it."""
    stored = [name for name, field in Record.model_fields.items() if not field.exclude]
    if missing := [name for name in stored if name not in frame]:
        raise InputError(f"The DataFrame has no column {missing[0]!r}. Choose rows, and keep all the columns.")
    cells = frame[stored].astype(object)
    try:
        return [Record.model_validate(row) for row in cells.where(cells.notna(), None).to_dict("records")]
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"The column {first['loc'][0]!r} was changed, and cannot be read: {first['msg']}.") from None
