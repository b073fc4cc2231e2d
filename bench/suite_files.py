"""Read a suite from options and TOML files, and name what is wrong with it."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from framecost.bench.suite import Node, Suite
from framecost.errors import InputError, suggest

Kind = TypeVar("Kind", bound=Suite)
_LARGEST_FILE_BYTES = 1_000_000


def make_suite(path: Path | None, given: Mapping[str, Any]) -> Suite:
    return overlaid(from_file(path, path) if path else Suite(), from_options(Suite, given))


def from_file(path: Path, shown_as: Path) -> Suite:
    return validated(Suite, snake_keys(read_toml(path), shown_as), f"{shown_as}: {{}}")


def from_options(kind: type[Kind], given: Mapping[str, Any]) -> Kind:
    return validated(kind, {key: value for key, value in given.items() if value not in (None, [], {})}, "--{}")


def overlaid(under: Kind, over: Suite) -> Kind:
    """What `over` was given takes the place of what `under` has."""
    changes = {name: getattr(over, name) for name in over.model_fields_set}
    if over.size or over.patches:
        changes |= {"size": over.size, "patches": over.patches}
    return under.model_copy(update=changes | {"set": under.set | over.set})


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _LARGEST_FILE_BYTES:
            raise InputError(f"{path} is over 1 MB, which is too large for a suite file. Name a TOML file.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the suite {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, which TOML requires. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f'{path} is not valid TOML: {error}. Lines read like: models = ["shift", "lstm"]') from None


def snake_keys(table: Mapping[str, Any], path: Path) -> dict[str, Any]:
    keys = {key.replace("-", "_"): value for key, value in table.items()}
    if len(keys) < len(table):
        raise InputError(f"{path} gives a key twice, once with - and once with _. Keep one.")
    return keys


def validated(kind: type[Kind], values: dict[str, Any], where: str) -> Kind:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
    key = str(first["loc"][0]).replace("-", "_")
    if key == "nodes" and len(first["loc"]) > 2:
        key, known = ".".join(map(str, first["loc"][:3])), Node.model_fields
    else:
        known = kind.model_fields
    place = where.replace("{}", key.replace("_", "-") if where.startswith("--") else key)
    if key in ("out", "format", "json", "dry_run"):
        raise InputError(f"{place} is not a key of a suite. Give --{key.replace('_', '-')} on the command line.")
    if first["type"] == "extra_forbidden":
        raise InputError(f"{place} is not a key of a suite. {suggest(key.rpartition('.')[2], known)}")
    if first["type"] == "literal_error":
        advice = "Choose from {}.".format(first["ctx"]["expected"].replace("'", ""))
    elif first["type"] == "dict_type":
        advice = f"Write a table, as in {key} = {{ NAME = VALUE }}."
    elif first["type"] == "string_pattern_mismatch":
        advice = "Write it as one word, without spaces."
    else:
        advice = f"{first['msg'].removeprefix('Value error, ')}."
    raise InputError(f"{place} cannot be {first['input']!r}. {advice}")
