"""From a Python call's arguments to those of its command, with the suite among them."""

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
from framecost.commands.flags import SuiteFlags, flags_of, group_of
from framecost.commands.run import run
from framecost.commands.table import table
from framecost.errors import InputError, did_you_mean, refuse_if_empty, suggest
from framecost.home import expand_home

_PAIRS = ("size", "views")
_PATHS = ("out", "export", "suite")


def _each(value: Any) -> list[Any]:
    """A list, a range or an array as a list, and anything else as a list of one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    is_many = isinstance(value, Iterable) and not isinstance(value, str | Mapping) and not callable(value)
    return list(value) if is_many else [value]


def _model_names(models: Sequence[Any], objects: Objects) -> Iterator[str]:
    # `count` and `measure` take a clip, so it is natural to give one here.
    if any(hasattr(given, "__torch_function__") or getattr(given, "ndim", 0) > 1 for given in models):
        raise InputError("A tensor is no model, and framecost makes the clip. Give its shape with frames= and size=.")
    for model in (each for given in models for each in _each(given)):
        if isinstance(model, Mapping):
            yield from (objects.labelled(each, str(label)) for label, each in model.items())
        else:
            yield objects.labelled(model)


def _as_json(key: str, value: Any) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike) or hasattr(value, "tolist"):
            return os.fspath(value) if isinstance(value, os.PathLike) else value.tolist()
        raise InputError(
            f"set[{key!r}] cannot be {value!r}. Give numbers, text or lists, and choose anything else in a factory."
        )

    return json.dumps(value, default=plain, ensure_ascii=False)


def _settings(given: Any, *, in_a_sweep: bool) -> dict[str, list[str]]:
    """The values of each of a model's options, as JSON. In a sweep a list is an axis, and a tuple is one value."""
    if not isinstance(given, Mapping):
        raise InputError(f'set cannot be {given!r}. Give a dict, as in set={{"hidden": 64}}.')
    settings = {}
    for key, value in given.items():
        values = _each(value) if in_a_sweep and not isinstance(value, tuple) else [value]
        if not values:
            raise InputError(f"set[{key!r}] is empty. Give it a value.")
        settings[key] = [_as_json(key, each) for each in values]
    return settings


def _texts(name: str, value: Any) -> list[str]:
    """A tuple of two is a height and a width, or clips and crops."""

    def is_pair(value: Any) -> bool:
        return name in _PAIRS and isinstance(value, tuple) and len(value) == 2

    values = [value] if is_pair(value) else _each(value)
    if name == "views" and len(values) > 1 and not all("=" in str(each) for each in values[1:]):
        raise InputError(f'views cannot be {value!r}. Write views=(10, 3) or views="10x3", or give a dict by model.')
    if not values:
        raise InputError(f"{name} is empty. Give it a value, or leave it out.")
    values = [str(each).removeprefix("torch.") for each in values] if name == "dtype" else values
    return ["{}x{}".format(*each) if is_pair(each) else str(each) for each in values]


def _takes_a_list(flag: inspect.Parameter) -> bool:
    kind = get_args(flag.annotation)[0]
    return any(get_origin(each) is list for each in get_args(kind))


def _options_of(command: Callable[..., None]) -> dict[str, inspect.Parameter]:
    # A call sets these itself.
    return {flag.name: flag for flag in flags_of(command) if flag.name not in ("models", "folders", "as_json")}


class Call:
    """A call of a command. `words` is the command line that does the same, which records show."""

    def __init__(self, command: Callable[..., None], models: Sequence[Any], options: Mapping[str, Any]) -> None:
        self.command, self.objects = command, Objects()
        names = list(_model_names(models, self.objects))
        if models and not names:
            raise InputError("The list of models is empty. Give at least one.")
        self._given: dict[str, Any] = {"models": names, "as_json": True}
        self._flag_words: list[str] = []
        self.options = known = _options_of(command)
        for name, value in options.items():
            if name not in known:
                others = (f"framecost.{each.__name__} has it." for each in (run, table) if name in _options_of(each))
                own = f"A model's own option goes in set={{{name!r}: ...}}." if "set" in known else ""
                advice = did_you_mean(name, known, 0.85) or next(others, f"{did_you_mean(name, known, 0.65)} {own}")
                advice = advice.strip() or suggest(name, known)
                raise InputError(f"framecost.{command.__name__} has no option {name!r}. {advice}")
            if value is not None:
                self._given[name] = self._read(known[name], value)
        if not options.get("out") and (writing := [name for name in ("format", "figures") if options.get(name)]):
            raise InputError(f"{writing[0]} writes files. Give out=FOLDER too.")
        self._given["out"] = self._given.get("out") or Path(os.devnull)
        # A label may start with a dash.
        has_a_dash = any(name.startswith("-") for name in names)
        words = [*self._flag_words, "--", *names] if has_a_dash else [*names, *self._flag_words]
        self.words = ["framecost", command.__name__, *words]

    def _read(self, flag: inspect.Parameter, value: Any) -> Any:
        """Check one option, and return it as the type that its flag has."""
        name, word = flag.name, "--" + flag.name.replace("_", "-")
        refuse_if_empty(name, value)
        if get_args(flag.annotation)[0] in (bool, bool | None):
            self._flag_words += [word] if value else []
            return bool(value)
        if name == "set":
            settings = _settings(value, in_a_sweep=self.command.__name__ == "run")
            for key, texts in settings.items():
                self._flag_words += [word, f"{key}={','.join(texts)}"]
            return {key: list(map(typed_value, texts)) for key, texts in settings.items()}
        texts = self._texts(name, value)
        for text in texts if _takes_a_list(flag) else [",".join(texts)]:
            self._flag_words += [word, text]
        try:
            return TypeAdapter(flag.annotation).validate_python(texts if _takes_a_list(flag) else ",".join(texts))
        except ValidationError as error:
            raise bad_value(name, error) from None

    def _texts(self, name: str, value: Any) -> list[str]:
        if name in ("baseline", "temporal"):
            return list(_model_names([value], self.objects))
        if not isinstance(value, Mapping):
            if name in _PATHS and not isinstance(value, str | os.PathLike):
                raise InputError(f"{name} cannot be {value!r}. Give a path.")
            return _texts(name, expand_home(value) if name in _PATHS else value)
        if self.command.__name__ == "report" and any(map(callable, [*value, *value.values()])):
            raise InputError(f"{name} cannot tell which row an object had. Name the row by its label or its model.")
        return [f"{self.objects.reference(model)}={','.join(_texts(name, each))}" for model, each in value.items()]

    def arguments(self) -> dict[str, Any]:
        """The command's arguments. Making its suite checks the axes, so bad input is refused in this process."""
        validated(Suite, {name: value for name, value in self._given.items() if name.startswith("budget_")}, "{}")
        found = {}
        for name, parameter in inspect.signature(self.command).parameters.items():
            if group := group_of(parameter):
                given = {flag.name: self._given[flag.name] for flag in group.flags if flag.name in self._given}
                found[name] = group.suite_of(given, "{}") if isinstance(group, SuiteFlags) else group.from_flags(given)
            elif name in self._given:
                found[name] = self._given[name]
        return found
