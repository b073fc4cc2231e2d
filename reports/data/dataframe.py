"""Stored results as a DataFrame."""

import os
import warnings
from pathlib import Path

import pandas as pd

from framecost.bench.records.store import read_records


def load(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """A row for each record in a results folder, and a column for each field."""
    records = read_records(Path(folder), lambda message: warnings.warn(message, stacklevel=4))
    return pd.DataFrame([record.model_dump() for record in records])
