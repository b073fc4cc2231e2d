"""Formulas that users give for their own operators and modules."""

from collections.abc import Callable
from typing import Any

from torch import nn

from framecost.errors import InputError

OPERATOR_FORMULAS: dict[str, Callable[..., int]] = {}
MODULE_FORMULAS: dict[type[nn.Module], Callable[..., int]] = {}


def register_formula(target: str | type[nn.Module], macs: Callable[..., int]) -> None:
    """Give the macs of an operator, named "namespace::name", or of a module class.

    `macs` gets the operator's arguments, or the module and then its arguments. It may read shapes only.
    A module's formula replaces the macs of everything that runs inside it.
    """
    if isinstance(target, str) and "::" in target:
        OPERATOR_FORMULAS[target] = macs
    elif isinstance(target, type) and issubclass(target, nn.Module):
        MODULE_FORMULAS[target] = macs
    else:
        raise InputError(f'Cannot give {target!r} a formula. Name an operator as "namespace::name", or a module class.')


def apply(formula: Callable[..., int], name: str, *args: Any, **kwargs: Any) -> int:
    macs = formula(*args, **kwargs)
    if not isinstance(macs, int | float) or macs < 0 or macs != int(macs):
        raise InputError(f"The formula for {name} returned {macs!r}. Return a whole number of macs.")
    return int(macs)
