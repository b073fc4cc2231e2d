"""Read each VALUE of `--set NAME=VALUE` as the type that the model's option NAME takes.

1.10 may be a number or a version. So a value keeps its text until the option, a parameter of the factory, is known.
"""

import json
import re
from inspect import Parameter
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin


class Spelled(str):
    """A value from --set that keeps its spelling.

    The string is the text as it was typed, and `value` is the number, bool, None or collection that it may stand for.
    """

    value: Any


def spelled(text: str, value: Any) -> Spelled:
    """Keep a value together with the text that it was read from."""
    both = Spelled(text)
    both.value = value
    return both


def typed_value(text: str) -> Any:
    """Read a value from the command line. It is plain text unless it is true, false, none or valid JSON."""
    try:
        value = json.loads({"true": "true", "false": "false", "none": "null"}.get(text.lower(), text))
    except ValueError:
        return text
    return value if isinstance(value, str) else spelled(text, value)


def _types_in(annotation: Any) -> set[Any]:
    """The types that an annotation allows, as far as they matter for telling text from other values.

    A Literal gives the types of its values. Elsewhere, every type other than str, Path and None is returned as
    `object`.
    """
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Literal:
        return set(map(type, arguments))
    if origin is Annotated:
        return _types_in(arguments[0])
    if origin in (Union, UnionType):
        return {kind for member in arguments for kind in _types_in(member)}
    return {annotation if annotation in (str, Path, NoneType) else object}


def text_annotation(parameter: Parameter) -> Any:
    """Return the type `str` or `str | None` if an option takes only text or paths. Return None if it takes more."""
    types = _types_in(parameter.annotation)
    if not types - {NoneType} or not types <= {str, Path, NoneType}:
        return None
    return str | None if NoneType in types or parameter.default is None else str


def value_for(parameter: Parameter, given: Any) -> Any:
    """What an option should get for a value that may be `Spelled`."""
    if not isinstance(given, Spelled):
        return given
    if annotation := text_annotation(parameter):
        # The option takes text, so it gets the text as it was typed. But `none` means None if the option allows that.
        return None if given.value is None and annotation is not str else str(given)
    # An option with no annotation and a text as its default, such as padding="same", may also take a number. So it
    # gets the text only where the number would lose a trailing zero, as 1.10 would.
    seems_text = parameter.annotation is parameter.empty and type(parameter.default) is str
    return str(given) if seems_text and re.fullmatch(r"\d+\.\d+0", given) else given.value
