"""What a sweep asks for. Needs no torch, so mistakes are refused at once."""

import math
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from framecost.bench.workers.worker import Limits
from framecost.errors import InputError
from framecost.limits import (
    LARGEST_BATCH,
    LARGEST_SIZE,
    MOST_CASES,
    MOST_CLASSES,
    MOST_FRAMES,
    MOST_PATCHES,
    MOST_THREADS,
)

Item = TypeVar("Item")
_MEGABYTES = {"": 1, "mb": 1, "m": 1, "gb": 1000, "g": 1000, "mib": 1.048576, "gib": 1073.741824}


def _as_list(value: Any) -> Any:
    values = [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value
    return values if isinstance(values, list) else [values]


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Write a number")
    return value


def _megabytes(value: Any) -> Any:
    if not isinstance(value, str):
        return _not_a_flag(value)
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", value.lower())
    if not match or match[2] not in _MEGABYTES:
        raise ValueError("Write an amount such as 500MB or 4GB")
    return float(match[1]) * _MEGABYTES[match[2]]


Axis = Annotated[list[Item], BeforeValidator(_as_list), Field(min_length=1)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_flag)]
Amount = Annotated[float, Field(gt=0, le=10**9), BeforeValidator(_not_a_flag)]
Megabytes = Annotated[Amount, BeforeValidator(_megabytes)]


def _time_limit(value: Any) -> str:
    text = str(_not_a_flag(value)).strip()
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        raise ValueError("Write minutes, as in 90, or hours:minutes:seconds, as in 1:30:00")
    return text


Word = Annotated[str, Field(pattern=r"^\S+$")]


class Node(BaseModel):
    """What a Slurm job asks for, and what it runs on."""

    model_config = ConfigDict(
        extra="forbid", alias_generator=lambda name: name.replace("_", "-"), populate_by_name=True
    )

    device: Axis[Literal["cpu", "cuda", "mps"]] | None = None
    threads: Axis[Annotated[Count, Field(le=MOST_THREADS)]] | None = None
    partition: Word | None = None
    constraint: Word | None = None
    account: Word | None = None
    gpus: Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)] | None = None
    cpus: Annotated[Count, Field(le=MOST_THREADS)] | None = None
    memory: Megabytes | None = None
    time_limit: Annotated[str, BeforeValidator(_time_limit)] | None = None
    exclusive: bool = False

    def settled(self) -> "Node":
        cpus = self.cpus or max(self.threads or [1])
        if max(self.threads or [1]) > cpus:
            raise InputError(f"A job with {cpus} CPUs cannot time more threads than that. Raise cpus.")
        device = self.device or ["cuda" if self.gpus else "cpu"]
        return self.model_copy(update={"cpus": cpus, "threads": self.threads or [cpus], "device": device})


class Suite(Node):
    """An axis that is None leaves each model its default. Its own settings for a node are every kind's defaults."""

    models: Axis[str] | None = None
    frames: Axis[Annotated[Count, Field(le=MOST_FRAMES)]] | None = None
    size: Axis[Annotated[Count, Field(le=LARGEST_SIZE)]] | None = None
    patches: Axis[Annotated[Count, Field(le=MOST_PATCHES)]] | None = None
    batch: Axis[Annotated[Count, Field(le=LARGEST_BATCH)]] | None = None
    classes: Axis[Annotated[Count, Field(le=MOST_CLASSES)]] | None = None
    backbone: Axis[str] | None = None
    dtype: Axis[Literal["float32", "bfloat16", "float16"]] | None = None
    optimize: Axis[Literal["none", "channels-last", "tuned", "compile"]] | None = None
    mode: Axis[Literal["inference", "train", "stream"]] | None = None
    fps: Axis[Annotated[Amount, Field(ge=1, le=1000)]] | None = None
    set: dict[str, Axis[Any]] = {}

    layout: str | None = None
    video: str | None = None
    flow: Literal["farneback", "dis", "raft"] | None = None
    temporal: Axis[str] | None = None
    insert: Literal["residual", "features"] | None = None
    baseline: str | None = None
    counts_only: bool = False
    effort: Literal["quick", "normal", "careful"] = "normal"
    timeout: Annotated[Amount, Field(le=10**6)] | None = None
    max_memory: Megabytes | None = None
    budget_ms: Amount | None = None
    budget_mb: Megabytes | None = None
    executor: Literal["local", "slurm"] = "local"
    nodes: dict[str, Node] = {}

    def manner(self) -> str:
        return "counts" if self.counts_only else self.effort

    def limits(self) -> Limits:
        return Limits(self.timeout or Limits.timeout_s, self.max_memory)

    def kinds_of_node(self) -> dict[str, Node]:
        shared = Node(**{name: getattr(self, name) for name in Node.model_fields})
        kinds = {
            name: shared.model_copy(update=node.model_dump(exclude_unset=True)) for name, node in self.nodes.items()
        }
        return {name: node.settled() for name, node in (kinds or {self.partition or "slurm": shared}).items()}

    def shared_axes(self) -> dict[str, list[Any]]:
        """The axes that every model takes, the slowest-changing first."""
        names = (
            "device",
            "threads",
            "dtype",
            "optimize",
            "mode",
            "fps",
            "classes",
            "batch",
            "size",
            "patches",
            "frames",
        )
        return {name: list(dict.fromkeys(values)) for name in names if (values := getattr(self, name))}

    def cases_per_model(self) -> int:
        return math.prod(map(len, self.shared_axes().values()))


def refuse_if_huge(cases: int, *, exact: bool) -> None:
    if cases > MOST_CASES:
        raise InputError(
            f"This sweep has {'' if exact else 'at least '}{cases:,} cases, and the limit is {MOST_CASES:,}. "
            "Shorten an axis, or split it into several sweeps."
        )


def block_references(temporal: list[str] | None, insert: str | None) -> list[str]:
    """--temporal blocks as MODEL references."""
    if insert and not temporal:
        raise InputError("--insert says where a block goes. Add --temporal FILE.py:BLOCK.")
    for block in temporal or []:
        if ":" not in block:
            raise InputError(f"--temporal {block} names no class. Write --temporal {block}:NAME.")
    return [f"{insert or 'residual'}:{block}" for block in temporal or []]
