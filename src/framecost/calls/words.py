"""A Python call's arguments as the words of its command."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

from framecost.calls.objects import Objects
from framecost.cli import app
from framecost.errors import InputError, suggest

_NAME_MODELS = ("baseline", "temporal")
_PAIRS = ("size", "views")


def _each(value: Any) -> list[Any]:
    """A list, a range or an array as a list, and anything else as a list of one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    is_many = isinstance(value, Iterable) and not isinstance(value, str | Mapping) and not callable(value)
    return list(value) if is_many else [value]


def _model_words(models: Sequence[Any], objects: Objects) -> Iterator[str]:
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


def _setting(command: str, key: str, value: Any) -> str:
    """In a sweep a list is an axis, and a tuple is one value."""
    values = _each(value) if command == "run" and not isinstance(value, tuple) else [value]
    if not values:
        raise InputError(f"set[{key!r}] is empty. Give it a value.")
    return f"{key}={','.join(_as_json(key, each) for each in values)}"


def _texts(name: str, value: Any) -> list[str]:
    """A tuple of two is a height and a width, or clips and crops."""

    def is_pair(value: Any) -> bool:
        return name in _PAIRS and isinstance(value, tuple) and len(value) == 2

    values = [value] if is_pair(value) else _each(value)
    if name == "views" and len(values) > 1 and not all("=" in str(each) for each in values[1:]):
        raise InputError(f'views cannot be {value!r}. Write views=(10, 3) or views="10x3", or give a dict by model.')
    if not values:
        raise InputError(f"{name} is empty. Give it a value, or leave it out.")
    return ["{}x{}".format(*each) if is_pair(each) else str(each) for each in values]


def option_words(command: str, options: Mapping[str, Any], objects: Objects) -> list[str]:
    group: Any = typer.main.get_command(app)
    flags = {flag[2:].replace("-", "_"): each for each in group.commands[command].params for flag in each.opts}
    known = {name: each for name, each in flags.items() if each.opts[0].startswith("--") and name != "json"}
    words = []
    for name, value in options.items():
        if name not in known:
            own = f" A model's own option goes in set={{{name!r}: ...}}." if "set" in known else ""
            raise InputError(f"framecost.{command} has no option {name!r}. {suggest(name, known)}{own}")
        flag = known[name].opts[0]
        if value is None or known[name].is_flag:
            words += [flag] if value else []
            continue
        if name == "set":
            if not isinstance(value, Mapping):
                raise InputError(f'set cannot be {value!r}. Give a dict, as in set={{"hidden": 64}}.')
            texts = [_setting(command, key, each) for key, each in value.items()]
        elif name in _NAME_MODELS:
            texts = list(_model_words([value], objects))
        elif isinstance(value, Mapping):
            texts = [f"{objects.reference(model)}={','.join(_texts(name, each))}" for model, each in value.items()]
            if command == "report" and any(map(callable, [*value, *value.values()])):
                raise InputError(f"{name} cannot tell which row an object had. Name the row by its label or its model.")
        else:
            texts = _texts(name, Path(value).expanduser() if name in ("out", "export", "suite") else value)
        words += [word for text in (texts if known[name].multiple else [",".join(texts)]) for word in (flag, text)]
    return words


def words_of(command: str, models: Sequence[Any], options: Mapping[str, Any], objects: Objects) -> list[str]:
    names = list(_model_words(models, objects))
    if models and not names:
        raise InputError("The list of models is empty. Give at least one.")
    flags = [*option_words(command, options, objects), "--json"]
    # A label may start with a dash.
    words = [*flags, "--", *names] if any(name.startswith("-") for name in names) else [*names, *flags]
    group: Any = typer.main.get_command(app)
    try:
        group.commands[command].make_context(command, list(words))
    except typer.BadParameter as error:
        raise InputError(error.format_message()) from None
    return [command, *words]
