"""Let commands share a group of options, declared once as a dataclass."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

Command = Callable[..., None]


def spread(name: str, *, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Typer sees the fields of the parameter `name` in its place. Those in `without` keep their defaults."""

    def decorate(command: Command) -> Command:
        parameters = inspect.signature(command).parameters
        group = parameters[name].annotation
        fields = [field for field in inspect.signature(group).parameters.values() if field.name not in without]

        @wraps(command)
        def gather(**given: Any) -> None:
            members = {field.name: given.pop(field.name) for field in fields}
            command(**given, **{name: group(**members)})

        shown = [
            each for parameter in parameters.values() for each in (fields if parameter.name == name else [parameter])
        ]
        gather.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in shown])  # type: ignore[attr-defined]
        gather.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
        return gather

    return decorate
