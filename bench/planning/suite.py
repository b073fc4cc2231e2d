"""The values asked for on each axis, with their checks. Needs no torch, so mistakes are refused at once.

A key here is the name of one of a suite's settings. A MODEL is a command's argument that names a model.
"""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, create_model

from framecost.axes import LARGEST_SIZE, MOST_CASES, MOST_THREADS, SWEPT
from framecost.bench.optimizations import optimization_choices, optimization_names
from framecost.bench.planning.labels import Labels, split_label
from framecost.bench.records.case import Size
from framecost.bench.runtimes import export_runtimes
from framecost.bench.workers.terms import Limits
from framecost.errors import InputError

Item = TypeVar("Item")
# The value of --batch that asks for as many clips as keep the device busy.
FILL = "fill"
# The axes that every model takes. As a sweep goes through their combinations, the first axis changes least often. SWEPT
# holds the axes that have flags. An axis's role is "input" for the clip's shape, "way" for how a computation is
# executed, such as its threads, and "condition" for other circumstances, such as the device.
_SHARED_AXES = [
    *(name for name, axis in SWEPT.items() if axis.role in ("way", "condition")),
    *(name for name, axis in reversed(SWEPT.items()) if axis.role == "input"),
]
# The keys that say what a Slurm job asks for.
JOB_KEYS = ("partition", "constraint", "account", "gpus", "cpus", "memory", "time_limit", "exclusive")
# The keys that only a sweep applies. Other commands refuse them with `refuse_keys_of_sweeps`. All are fields below but
# the axis `new_tokens`, which is the number of tokens that a video-language model generates.
_FOR_SWEEPS = ("budget_ms", "budget_mb", "baseline", "gpu", "new_tokens", "executor", "nodes", *JOB_KEYS)
# The megabytes in each unit that an amount of memory may have.
_MEGABYTES = {"": 1, "mb": 1, "m": 1, "gb": 1000, "g": 1000, "mib": 1.048576, "gib": 1073.741824}


def _as_list(value: Any) -> Any:
    values = [part.strip() for part in value.split(",") if part.strip()] if type(value) is str else value
    return values if isinstance(values, list) else [values]


def _refuse_bool(value: Any) -> Any:
    """Refuse true and false, which pydantic would take for 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("Write a number")
    return value


def _megabytes(value: Any) -> Any:
    if not isinstance(value, str):
        return _refuse_bool(value)
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", value.lower())
    if not match or match[2] not in _MEGABYTES:
        raise ValueError("Write an amount such as 500MB or 4GB")
    return float(match[1]) * _MEGABYTES[match[2]]


# One value or more, as a list or as a text with commas.
Several = Annotated[list[Item], BeforeValidator(_as_list), Field(min_length=1)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_refuse_bool)]
Amount = Annotated[float, Field(gt=0, le=10**9), BeforeValidator(_refuse_bool)]
Megabytes = Annotated[Amount, BeforeValidator(_megabytes)]


def _size(value: Any) -> Any:
    """Read a side, or HEIGHTxWIDTH. A square is one number, however it was written."""
    text = "x".join(map(str, value)) if isinstance(value, tuple) else str(value).strip()
    if not (match := re.fullmatch(r"\+?(\d{1,9})(?:\.0*)?(?:\s*[xX×*]\s*(\d{1,9}))?", text)):
        raise ValueError("Write a side, as in 224, or the height and width, as in 224x398")
    height = int(match[1])
    width = int(match[2] or match[1])
    if not (min(height, width) >= 1 and max(height, width) <= LARGEST_SIZE):
        raise ValueError(f"A side is from 1 to {LARGEST_SIZE} pixels")
    return height if height == width else (height, width)


def _batch(value: Any) -> Any:
    if isinstance(value, str) and value.strip().isalpha():
        if value.strip().lower() != FILL:
            raise ValueError(f"Write a number, or {FILL}")
        return FILL
    return value


def _as_assignments(value: Any) -> Any:
    """Make a list from one text, or from a TOML table whose items each become MODEL=VALUE."""
    if isinstance(value, dict):
        return [f"{model}={setting}" for model, setting in value.items()]
    return [value] if isinstance(value, str) else value


def _time_limit(value: Any) -> str:
    text = str(_refuse_bool(value)).strip()
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        raise ValueError("Write minutes, as in 90, or hours:minutes:seconds, as in 1:30:00")
    return text


def _optimization(name: Any) -> Any:
    if name not in optimization_names():
        raise ValueError(f"Choose from {optimization_choices()}")
    return name


def _runtime(name: Any) -> Any:
    if name not in ("torch", *export_runtimes()):
        raise ValueError(f"Choose from torch, {', '.join(export_runtimes())}")
    return name


Word = Annotated[str, Field(pattern=r"^\S+$")]


class Node(BaseModel):
    """What a Slurm job asks for, and what it runs on."""

    model_config = ConfigDict(
        extra="forbid", alias_generator=lambda name: name.replace("_", "-"), populate_by_name=True
    )

    device: Several[Literal["cpu", "cuda", "mps"]] | None = None
    threads: Several[Annotated[Count, Field(le=MOST_THREADS)]] | None = None
    # The remaining fields are Slurm's own options, such as --partition and --constraint.
    partition: Word | None = None
    constraint: Word | None = None
    account: Word | None = None
    gpus: Annotated[int, Field(ge=0), BeforeValidator(_refuse_bool)] | None = None
    cpus: Annotated[Count, Field(le=MOST_THREADS)] | None = None
    memory: Megabytes | None = None
    time_limit: Annotated[str, BeforeValidator(_time_limit)] | None = None
    exclusive: bool = False

    def with_defaults(self) -> "Node":
        """The node with its CPUs, threads and device filled in from each other."""
        cpus = self.cpus or max(self.threads or [1])
        if max(self.threads or [1]) > cpus:
            raise InputError(f"A job with {cpus} CPUs cannot time more threads than that. Raise --cpus.")
        device = self.device or ["cuda" if self.gpus else "cpu"]
        return self.model_copy(update={"cpus": cpus, "threads": self.threads or [cpus], "device": device})


def _value_type(name: str) -> Any:
    """The type of one value on an axis, with its checks."""
    axis = SWEPT[name]
    readers = {"size": (Size, _size), "runtime": (str, _runtime), "optimize": (str, _optimization)}
    if name in readers:
        kind, read = readers[name]
        return Annotated[kind, BeforeValidator(read)]
    if name == "batch":
        return Annotated[Annotated[Count, Field(le=axis.most)] | Literal["fill"], BeforeValidator(_batch)]
    # `most` is the largest value of a numeric axis, and its type says whether the values are whole numbers.
    if axis.most:
        return Annotated[Count if isinstance(axis.most, int) else Amount, Field(ge=1, le=axis.most)]
    return Literal[axis.choices] if axis.choices else str


# A suite has a field for each axis. They are made from the table of axes, which a type checker cannot follow.
if TYPE_CHECKING:
    _WithAxes = Node
else:
    _WithAxes = create_model(
        "Axes", __base__=Node, **{name: (Several[_value_type(name)] | None, None) for name in SWEPT}
    )


class Suite(_WithAxes):
    """The values asked for on each axis. None leaves each model its default.

    A suite inherits the fields of `Node`. Its values for them are the defaults of each kind of node in `nodes`.
    """

    models: Several[str] | None = None
    # The values of each of the models' own options, from --set.
    set: dict[str, Several[Any]] = {}

    # The order of the axes in a model's input. Each is NAME or MODEL=NAME.
    layout: Annotated[list[str], BeforeValidator(_as_assignments)] | None = None
    # Each is FILE, `pretrained`, or MODEL= one of those.
    weights: Annotated[list[str], BeforeValidator(_as_assignments)] | None = None
    video: str | None = None
    # The method of estimating optical flow, for the models that read it.
    flow: Literal["farneback", "dis", "raft"] | None = None
    # The user's modules that mix frames, called temporal blocks, and where they go in one of framecost's backbones.
    temporal: Several[str] | None = None
    # A block goes into every residual branch, after the pooled features, or before each of a transformer's blocks.
    insert: Literal["residual", "features", "blocks"] | None = None
    # The model that the others are compared with.
    baseline: str | None = None
    # The GPUs to estimate costs for. The field `gpus`, by contrast, is the number that a Slurm job asks for.
    gpu: Several[str] | None = None
    # Whether to count the cases without timing them.
    counts_only: bool = False
    effort: Literal["quick", "normal", "careful"] = "normal"
    # The limits on a worker: the seconds for each job, and its memory.
    timeout: Annotated[Amount, Field(le=10**6)] | None = None
    max_memory: Megabytes | None = None
    # The latency and the memory that a model must stay within to be recommended.
    budget_ms: Amount | None = None
    budget_mb: Megabytes | None = None
    # Whether the cases run on this machine or as Slurm jobs.
    executor: Literal["local", "slurm"] = "local"
    # The kinds of cluster node to run on, by the names that the user gave them.
    nodes: dict[str, Node] = {}

    _labels: Labels = PrivateAttr(default_factory=Labels)
    _file: Path | None = None

    @property
    def labels(self) -> Labels:
        """The labels that `without_labels` took out of the suite."""
        return self._labels

    @property
    def file(self) -> Path | None:
        """The file that it was read from, for errors to name."""
        return self._file

    def but(self, **keys: Any) -> Self:
        """A copy with these keys checked and changed."""
        return self.overlaid_with(Suite.model_validate(keys))

    def overlaid_with(self, overrides: "Suite") -> Self:
        """Merge two suites. What `overrides` was given takes the place of what this one has."""
        changes = {name: getattr(overrides, name) for name in overrides.model_fields_set}
        # --size and --patches are two ways to give one setting, so either replaces both.
        if overrides.has_any("size", "patches"):
            changes |= {name: getattr(overrides, name) for name in ("size", "patches")}
        return self.model_copy(update=changes | {"set": self.set | overrides.set})

    def has_any(self, *keys: str) -> bool:
        return any(getattr(self, key) for key in keys)

    def values_on(self, axis: str) -> list[Any]:
        """The values that were asked for on an axis, each once. `--batch fill` counts as 1 until its batch is found."""
        if axis == "batch" and self.fills_batch():
            return [1]
        return list(dict.fromkeys(getattr(self, axis) or ()))

    def fills_batch(self) -> bool:
        """Whether --batch fill was given."""
        batches = getattr(self, "batch") or ()  # noqa: B009  (a type checker does not see the axes' fields)
        if FILL in batches and len(set(batches)) > 1:
            raise InputError("`--batch fill` may choose any of the other batches. Give it alone.")
        return FILL in batches

    def refuse_fill(self, cause: str) -> None:
        """Refuse `--batch fill`. `cause` is the clause of the error that says why it cannot be used."""
        if self.fills_batch():
            raise InputError(f"`--batch fill` is found by timing on this machine, {cause}. Give --batch a number.")

    def without_labels(self, labels: Labels) -> Self:
        """The suite with each NAME=MODEL reduced to its model, and noted in `labels`."""
        # `take` notes the labels and returns the bare models. `by_model` rewrites each LABEL=VALUE as MODEL=VALUE.
        changes: dict[str, Any] = {"models": labels.take(self.models or ()) or None}
        changes["temporal"] = take_blocks(labels, self.temporal, self.insert)
        changes["baseline"] = labels.take_baseline(self.baseline)
        changes |= {"layout": labels.by_model(self.layout), "weights": labels.by_model(self.weights)}
        suite = self.model_copy(update={name: value for name, value in changes.items() if value})
        suite._labels = labels
        return suite

    def require_models(self) -> None:
        if not self.models_and_blocks():
            remedy = "Name"
            if self.file:
                remedy = f'{self.file} lists no models. Add a line such as models = ["shift"], or name'
            raise InputError(f"{remedy} a MODEL, or give --temporal. `framecost list` shows the registered models.")

    def require_one_value_each(self) -> None:
        """Refuse several values on an axis. Only the runtime may have several, to compare a model on each."""
        for name, values in self.shared_axes().items():
            if len(values) > 1 and (flag := name.replace("_", "-")) != "runtime":
                raise InputError(f"--{flag} takes one value in this command. `framecost run` takes several.")

    def refuse_keys_of_sweeps(self, command: str, *more: str, apart_from: Sequence[str] = ()) -> None:
        """Refuse the keys that the command would silently ignore: those that only a sweep applies, and `more`."""
        self.refuse_fill("which only table, run and profile do")
        keys = [key for key in (*_FOR_SWEEPS, *more) if key not in apart_from]
        if unusable := [key.replace("_", "-") for key in keys if getattr(self, key) != Suite.model_fields[key].default]:
            raise InputError(
                f"`framecost {command}` cannot apply {', '.join(unusable)}. Leave that out of its settings."
            )

    def models_and_blocks(self) -> list[str]:
        """The MODELs, and then the --temporal blocks."""
        return [*(self.models or []), *block_names(self.temporal, self.insert)]

    def limits(self) -> Limits:
        return Limits(timeout_s=self.timeout or Limits.timeout_s, memory_mb=self.max_memory)

    def kinds_of_node(self) -> dict[str, Node]:
        """Each kind of cluster node by its name, with the suite's own settings as its defaults."""
        shared = Node(**{name: getattr(self, name) for name in Node.model_fields})
        kinds = {
            name: shared.model_copy(update=node.model_dump(exclude_unset=True)) for name, node in self.nodes.items()
        }
        return {name: node.with_defaults() for name, node in (kinds or {self.partition or "slurm": shared}).items()}

    def shared_axes(self) -> dict[str, list[Any]]:
        """The values on each axis that was given and that every model takes."""
        return {name: values for name in _SHARED_AXES if (values := self.values_on(name))}

    def cases_per_model(self) -> int:
        return math.prod(map(len, self.shared_axes().values()))


def refuse_if_huge(cases: int, *, exact: bool) -> None:
    """Refuse a sweep of too many cases. Unless the number is `exact`, it is a lower bound."""
    if cases > MOST_CASES:
        raise InputError(
            f"This sweep has {'' if exact else 'at least '}{cases:,} cases, and the limit is {MOST_CASES:,}. "
            "Shorten an axis, or split it into several sweeps."
        )


def block_names(temporal: list[str] | None, insert: str | None) -> list[str]:
    """The MODEL that each --temporal block stands for."""
    if insert and not temporal:
        raise InputError("--insert says where a block goes. Add `--temporal FILE.py:BLOCK`.")
    for block in temporal or []:
        if ":" not in block:
            raise InputError(f"`--temporal {block}` names no class. Write `--temporal {block}:NAME`.")
    return [f"{insert or 'residual'}:{block}" for block in temporal or []]


def take_blocks(labels: Labels, temporal: list[str] | None, insert: str | None) -> list[str] | None:
    """Return the --temporal blocks without their labels. Each label is noted in `labels`, under its block's MODEL.

    A label is the NAME in NAME=BLOCK, which reports show in the model's place.
    """
    pairs = [split_label(word) for word in temporal or ()]
    labels.take(f"{label}={block_names([block], insert)[0]}" for label, block in pairs if label)
    return [block for _, block in pairs] or None
