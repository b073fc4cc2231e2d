"""Make a suite from a TOML file and from a command's flags, and explain any key that is wrong."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from framecost.bench.planning.option_values import spelled
from framecost.bench.planning.suite import JOB_KEYS, Node, Suite
from framecost.errors import InputError, refuse_if_empty, suggest

SuiteType = TypeVar("SuiteType", bound=Suite)
_LARGEST_FILE_BYTES = 1_000_000


def make_suite(path: Path | None, given: Mapping[str, Any], key_format: str = "--{}") -> Suite:
    """Make the suite of a file, if there is one, with the `given` keys in place of the file's.

    `key_format` is how an error names one of the given keys, with {} for the key.
    """
    flags = from_options(Suite, given, key_format)
    suite = (from_file(path, shown_as=path) if path else Suite()).overlaid_with(flags)
    # The suite remembers its file, so that later errors can name it.
    suite._file = path
    # JOB_KEYS say what a Slurm job asks for, so they mean nothing on this machine.
    if suite.executor == "local" and (asked := [key for key in JOB_KEYS if key in flags.model_fields_set]):
        raise InputError(f"--{asked[0].replace('_', '-')} is for a cluster. Leave it out, or add `--executor slurm`.")
    return suite


def from_file(path: Path, shown_as: Path) -> Suite:
    """Read the suite in a TOML file. Errors about its keys call the file `shown_as`."""
    return validated(Suite, settings_in(read_toml(path), shown_as), f"{shown_as}: {{}}")


def from_options(kind: type[SuiteType], given: Mapping[str, Any], key_format: str = "--{}") -> SuiteType:
    """Make a suite of class `kind` from the keys that were given. A flag that is off counts as not given."""
    keys = {key: value for key, value in given.items() if value is not False and value not in (None, [], {})}
    return validated(kind, keys, key_format)


class _TomlFloat(float):
    """A number from a TOML file that remembers its text, since an option may want 1.10 and not 1.1."""

    def __init__(self, text: str) -> None:
        self.text = text


def _with_typed_text(values: Any) -> Any:
    """Keep each number or bool of a model's option together with its text, in case the option takes text.

    `spelled` makes a string that also carries the value.
    """

    def keep(value: Any) -> Any:
        if isinstance(value, _TomlFloat):
            return spelled(value.text, float(value))
        return spelled(str(value).lower(), value) if isinstance(value, int) else value

    return list(map(keep, values)) if isinstance(values, list) else keep(values)


def read_toml(path: Path, example: str = 'models = ["shift", "lstm"]') -> dict[str, Any]:
    """Read a file of settings. `example` is a valid line, which the error for invalid TOML shows."""
    try:
        if path.stat().st_size > _LARGEST_FILE_BYTES:
            raise InputError(f"{path} is over 1 MB, which is too large for settings. Name a TOML file.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=_TomlFloat)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, which TOML requires. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Lines read like: {example}") from None


def settings_in(table: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """The keys of a TOML table as a suite names them, with _ for -."""
    keys = {key.replace("-", "_"): value for key, value in table.items()}
    if len(keys) < len(table):
        raise InputError(f"{path} gives a key twice, once with - and once with _. Keep one.")
    for key, value in table.items():
        refuse_if_empty(f"{path}: {key}", value)
    # The table `set` holds the values of the models' options, as --set does.
    if isinstance(keys.get("set"), dict):
        keys["set"] = {name: _with_typed_text(values) for name, values in keys["set"].items()}
    return keys


def validated(kind: type[SuiteType], values: dict[str, Any], key_format: str) -> SuiteType:
    """Check the values as a suite. An error names a key by putting it in place of the {} in `key_format`."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        cause = error
    key = str(first["loc"][0]).replace("-", "_")
    # A suite's `nodes` are kinds of cluster node, each a table with its own name and the keys of `Node`. pydantic gives
    # an error in one of them the location ("nodes", NAME, KEY).
    if key == "nodes" and len(first["loc"]) > 2:
        key = ".".join(map(str, first["loc"][:3]))
        known = Node.model_fields
    else:
        known = kind.model_fields
    place = key_format.replace("{}", key.replace("_", "-") if key_format.startswith("--") else key)
    # These are flags of the commands, which a suite does not have.
    if key in ("out", "format", "figures", "export", "json", "dry_run"):
        raise InputError(f"{place} is not a key of a suite. Give --{key.replace('_', '-')} on the command line.")
    if key == "gpus" and first["type"] == "int_parsing":
        name = first["input"]
        gpu = key_format.replace("{}", "gpu")
        raise InputError(f"{place} counts a Slurm job's GPUs. For estimates on {name}, use {gpu} in its place.")
    if first["type"] == "extra_forbidden":
        raise InputError(f"{place} is not a key of a suite. {suggest(key.rpartition('.')[2], known)}")
    raise bad_value(place, cause)


def bad_value(place: str, error: ValidationError) -> InputError:
    """The error for a value that its key cannot take."""
    first = error.errors()[0]
    if first["type"] == "literal_error":
        remedy = "Choose from {}.".format(first["ctx"]["expected"].replace("'", ""))
    elif first["type"] == "dict_type":
        remedy = f"Write a table, as in {first['loc'][0]} = {{ NAME = VALUE }}."
    elif first["type"] == "string_pattern_mismatch":
        remedy = "Write it as one word, without spaces."
    else:
        remedy = f"{first['msg'].removeprefix('Value error, ')}."
    return InputError(f"{place} cannot be {first['input']!r}. {remedy}")
