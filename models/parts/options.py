"""Types for model options. The registry checks values against them."""

from fractions import Fraction
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field


def _odd(kernel: int) -> int:
    if kernel % 2 == 0:
        raise ValueError("a kernel must be odd, so that both ends of the clip are padded alike")
    return kernel


def _divided(value: Any) -> Any:
    try:
        return float(Fraction(value)) if isinstance(value, str) else value
    except (ValueError, ZeroDivisionError):
        raise ValueError("write a share such as 0.25 or 1/4") from None


Share = Annotated[float, Field(gt=0, le=1), BeforeValidator(_divided)]
Count = Annotated[int, Field(ge=1, le=4096)]
OddKernel = Annotated[Count, AfterValidator(_odd)]
