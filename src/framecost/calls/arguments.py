"""Turn the arguments of a Python call, such as `framecost.table(...)`, into those of its command.

Most values are first written as the text that their flag would be given, and then checked as that flag is.
"""

import inspect
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from framecost.bench.planning.option_values import typed_value
from framecost.bench.planning.reading import bad_value, validated
from framecost.bench.planning.suite import Suite
from framecost.calls.objects import Objects
from framecost.commands.destination import Destination
from framecost.commands.flags import SuiteFlags, flags_of, group_of
from framecost.commands.run import run
from framecost.commands.table import table
from framecost.errors import InputError, did_you_mean, refuse_if_empty, suggest
from framecost.home import expand_home

# In these options, a tuple of two is one value: a height and a width, or clips and crops.
_PAIR_OPTIONS = ("size", "views")
_PATH_OPTIONS = ("out", "export", "suite")


def _as_list(value: Any) -> list[Any]:
    """Turn a list, a range or an array into a list, and any other value into a list of one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    is_many = isinstance(value, Iterable) and not isinstance(value, str | Mapping) and not callable(value)
    return list(value) if is_many else [value]


def _model_names(models: Sequence[Any], objects: Objects) -> Iterator[str]:
    """Yield each model as the command line names it. Factories and modules are added to `objects` on the way."""
    # `framecost.count` and `framecost.measure` take a clip after the model, so a user may well give one here too.
    if any(hasattr(given, "__torch_function__") or getattr(given, "ndim", 0) > 1 for given in models):
        raise InputError("A tensor is no model, and framecost makes the clip. Give its shape with frames= and size=.")
    for model in (item for given in models for item in _as_list(given)):
        if isinstance(model, Mapping):
            yield from (objects.labelled(labelled, str(label)) for label, labelled in model.items())
        else:
            yield objects.labelled(model)


def _as_json(key: str, value: Any) -> str:
    """Write one value of the model's option `key` as JSON, which is how --set takes it."""

    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        raise InputError(
            f"set[{key!r}] cannot be {value!r}. Give numbers, text or lists, and choose anything else in a factory."
        )

    return json.dumps(value, default=plain, ensure_ascii=False)


def _model_options(given: Any, *, in_a_sweep: bool) -> dict[str, list[str]]:
    """The values of each of a model's options, as JSON. In a sweep a list is an axis, and a tuple is one value."""
    if not isinstance(given, Mapping):
        raise InputError(f'set cannot be {given!r}. Give a dict, as in set={{"hidden": 64}}.')
    settings = {}
    for key, value in given.items():
        values = _as_list(value) if in_a_sweep and not isinstance(value, tuple) else [value]
        if not values:
            raise InputError(f"set[{key!r}] is empty. Give it a value.")
        settings[key] = [_as_json(key, item) for item in values]
    return settings


def _plain_texts(name: str, value: Any) -> list[str]:
    """Write each value of the option `name` as the text that its flag would take."""

    def is_pair(value: Any) -> bool:
        return name in _PAIR_OPTIONS and isinstance(value, tuple) and len(value) == 2

    values = [value] if is_pair(value) else _as_list(value)
    if name == "views" and len(values) > 1 and not all("=" in str(item) for item in values[1:]):
        raise InputError(f'views cannot be {value!r}. Write views=(10, 3) or views="10x3", or give a dict by model.')
    if not values:
        raise InputError(f"{name} is empty. Give it a value, or leave it out.")
    values = [str(item).removeprefix("torch.") for item in values] if name == "dtype" else values
    return ["{}x{}".format(*item) if is_pair(item) else str(item) for item in values]


def _takes_a_list(flag: inspect.Parameter) -> bool:
    """Whether the flag is repeated for several values. Any other flag takes them joined by commas."""
    flag_type = get_args(flag.annotation)[0]
    return any(get_origin(member) is list for member in get_args(flag_type))


def _checked(flag: inspect.Parameter, value: Any) -> Any:
    """Check a value against its flag's type and range, and return it as that type."""
    # The last part of a flag's `Annotated` type is typer's description of it.
    description = get_args(flag.annotation)[-1]
    try:
        typed = TypeAdapter(flag.annotation).validate_python(value)
    except ValidationError as error:
        raise bad_value(flag.name, error) from None
    if description.min is not None and typed < description.min:
        raise InputError(f"{flag.name} cannot be {typed}. Give at least {description.min}.")
    if description.max is not None and typed > description.max:
        raise InputError(f"{flag.name} cannot be {typed}. Give at most {description.max}.")
    return typed


def _options_of(command: Callable[..., None]) -> dict[str, inspect.Parameter]:
    """Return the keyword arguments of a command's call. Models and folders are positional, and JSON is always on."""
    return {flag.name: flag for flag in flags_of(command) if flag.name not in ("models", "folders", "as_json")}


def _advice_on_unknown_option(name: str, known: Mapping[str, inspect.Parameter]) -> str:
    """Offer a close spelling, or else a call that has the option, or else a looser spelling and `set`."""
    close_spelling = did_you_mean(name, known, likeness=0.85)
    if close_spelling:
        return close_spelling
    for command in (run, table):
        if name in _options_of(command):
            return f"framecost.{command.__name__} has it."
    advice = did_you_mean(name, known, likeness=0.65)
    if "set" in known:
        advice += f" A model's own option goes in set={{{name!r}: ...}}."
    return advice.strip() or suggest(name, known)


class _RecordsAsJson(Destination):
    """The destination of a call, which needs whole records even of a command whose --json prints a summary."""

    def json_printer(self, value: Callable[..., Any]) -> None:
        return None


class Call:
    """A Python call of a command.

    `words` is the equivalent command line, which records store. `options` has the keyword arguments that the call
    accepts, and `objects` the factories and modules that must be sent to the command's process.
    `leading` has the command's arguments that stand before its models, such as an experiment's name.
    """

    def __init__(
        self, command: Callable[..., None], models: Sequence[Any], options: Mapping[str, Any], **leading: Any
    ) -> None:
        self.command = command
        self.objects = Objects()
        names = list(_model_names(models, self.objects))
        if models and not names:
            raise InputError("The list of models is empty. Give at least one.")
        self._given: dict[str, Any] = {"models": names, "as_json": True}
        self._flag_words: list[str] = []
        self.options = _options_of(command)
        for name, value in leading.items():
            self._given[name] = _checked(self.options.pop(name), value)
        for name, value in options.items():
            if name not in self.options:
                advice = _advice_on_unknown_option(name, self.options)
                raise InputError(f"framecost.{command.__name__} has no option {name!r}. {advice}")
            if value is not None:
                self._given[name] = self._read(self.options[name], value)
        for name in ("format", "figures", "trace"):
            if options.get(name) and not options.get("out"):
                raise InputError(f"{name} writes files. Give out=FOLDER too.")
        # Unlike a command, a call has no default folder.
        self._given["out"] = self._given.get("out") or Path(os.devnull)
        # A label may start with a dash. It would be read as a flag, unless it comes after "--".
        has_a_dash = any(name.startswith("-") for name in names)
        words = [*self._flag_words, "--", *names] if has_a_dash else [*names, *self._flag_words]
        self.words = ["framecost", command.__name__, *leading.values(), *words]

    def _read(self, flag: inspect.Parameter, value: Any) -> Any:
        """Check one option, add it to the command line, and return its value as the type that its flag has."""
        name = flag.name
        word = "--" + name.replace("_", "-")
        refuse_if_empty(name, value)
        if get_args(flag.annotation)[0] in (bool, bool | None):
            self._flag_words += [word] if value else []
            return bool(value)
        if name == "set":
            settings = _model_options(value, in_a_sweep=self.command.__name__ == "run")
            for key, texts in settings.items():
                self._flag_words += [word, f"{key}={','.join(texts)}"]
            return {key: list(map(typed_value, texts)) for key, texts in settings.items()}
        texts = self._texts(name, value)
        for text in texts if _takes_a_list(flag) else [",".join(texts)]:
            self._flag_words += [word, text]
        return _checked(flag, texts if _takes_a_list(flag) else ",".join(texts))

    def _texts(self, name: str, value: Any) -> list[str]:
        """Write an option's values as text. They may be models, or a dictionary with a value for each model."""
        if name in ("baseline", "temporal"):
            return list(_model_names([value], self.objects))
        if not isinstance(value, Mapping):
            if name in _PATH_OPTIONS and not isinstance(value, str | os.PathLike):
                raise InputError(f"{name} cannot be {value!r}. Give a path.")
            return _plain_texts(name, expand_home(value) if name in _PATH_OPTIONS else value)
        if self.command.__name__ == "report" and any(map(callable, [*value, *value.values()])):
            raise InputError(f"{name} cannot tell which row an object had. Name the row by its label or its model.")
        return [
            f"{self.objects.reference(model)}={','.join(_plain_texts(name, setting))}"
            for model, setting in value.items()
        ]

    def arguments(self) -> dict[str, Any]:
        """The command's arguments. Making its suite checks the axes, so bad input is refused in this process."""
        # The budgets are checked as keys of a suite even for `report`, which makes no suite.
        validated(Suite, {name: value for name, value in self._given.items() if name.startswith("budget_")}, "{}")
        arguments: dict[str, Any] = {}
        for name, parameter in inspect.signature(self.command).parameters.items():
            group = group_of(parameter)
            if group and name == "destination":
                arguments[name] = _RecordsAsJson(
                    **{flag.name: self._given.get(flag.name, flag.default) for flag in group.flags}
                )
            elif group:
                given = {flag.name: self._given[flag.name] for flag in group.flags if flag.name in self._given}
                arguments[name] = (
                    group.suite_of(given, "{}") if isinstance(group, SuiteFlags) else group.from_flags(given)
                )
            elif name in self._given:
                arguments[name] = self._given[name]
        return arguments
