"""Types for model options. The registry checks values against them."""

from typing import Annotated

from pydantic import AfterValidator, Field


def _odd(kernel: int) -> int:
    if kernel % 2 == 0:
        raise ValueError("a kernel must be odd, so that both ends of the clip are padded alike")
    return kernel


Count = Annotated[int, Field(ge=1, le=4096)]
OddKernel = Annotated[Count, AfterValidator(_odd)]
