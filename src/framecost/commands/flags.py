"""The flags that several commands share, and the groups of flags that make one argument of a command."""

import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from typer import Argument, Option

from framecost.axes import DEFAULT_TIMEOUT_S, SWEPT
from framecost.bench.optimizations import optimization_choices
from framecost.bench.runtimes import export_runtimes
from framecost.commands.values import model_options

if TYPE_CHECKING:
    from framecost.bench.planning.suite import Suite

SEVERAL = "A,B,..."
SAMPLER_HELP = "Nearby frames, or one from each segment."
_FORMS = (
    "A registered name or glob, torchvision:NAME, timm:NAME, hf:NAME, FILE.onnx, file.py:factory or module:factory. "
    "NAME=MODEL labels its rows."
)

Export = Annotated[Path | None, Option(metavar="DIR", help="Keep the exported files that were timed in this folder.")]
Stride = Annotated[
    int | None,
    Option(
        min=1,
        max=10**6,
        metavar="NUMBER",
        help="Between a dense clip's frames. [default: 1, or in evaluate the model's]",
    ),
]
BudgetMs = Annotated[
    float | None,
    Option(min=0.001, metavar="MS", help="Show the largest T within this latency, or with --fps the streams."),
]
BudgetMb = Annotated[
    float | None,
    Option(
        min=0.001,
        metavar="MB",
        help="Show the largest T within this peak memory, or with --fps the streams that fit in it together.",
    ),
]
Format = Annotated[
    Literal["markdown", "csv", "latex"] | None,
    Option("--format", help="Print the main table in this format, and write every table to tables/."),
]
Figures = Annotated[
    Literal["png", "pdf", "svg"] | None, Option(help="Also write each plot in this format, one column wide.")
]
Views = Annotated[
    list[str] | None,
    Option(
        metavar="[MODEL=]CLIPSxCROPS", help="Views of a video at test time, as in 10x3: for all models, or for one."
    ),
]
Accuracy = Annotated[
    list[str] | None, Option(metavar="MODEL=VALUE", help="A model's accuracy, shown as supplied. Repeat it for each.")
]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="The folder for the report and its results. [default: under results/]")
]
Keep = Annotated[
    Path | None, Option("--out", metavar="DIR", help="Also keep the results, and a report, in this folder.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the results in --out.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]

# The keys of a suite that every measuring command has as flags, beside the axes.
_USUAL_KEYS: dict[str, Any] = {
    "layout": Annotated[
        list[str] | None,
        Option(
            metavar="[MODEL=]NAME", help="Your model's input: BCTHW, BTCHW, BTHWC or folded. [default: found by trying]"
        ),
    ],
    "weights": Annotated[
        list[str] | None,
        Option(metavar="[MODEL=]FILE", help="A checkpoint or its folder, or `pretrained` for an hf: model's own."),
    ],
    "temporal": Annotated[
        list[str] | None, Option(metavar="FILE.py:BLOCK", help="Your own temporal block, to put into our backbone.")
    ],
    "insert": Annotated[
        Literal["residual", "features", "blocks"] | None, Option(help="Where --temporal goes. [default: residual]")
    ],
    "video": Annotated[
        str | None, Option(metavar="FILE", help="Time on the middle of this video, not on a synthetic clip.")
    ],
    "flow": Annotated[
        Literal["farneback", "dis", "raft"] | None,
        Option(help="For models that read optical flow. [default: farneback]"),
    ],
    "timeout": Annotated[
        float | None, Option(metavar="SECONDS", help=f"For one step of a case. [default: {DEFAULT_TIMEOUT_S:g}]")
    ],
}
# What a Slurm job asks for.
ALLOCATION: dict[str, Any] = {
    "partition": Annotated[str | None, Option(metavar="NAME", help="Slurm: the partition.")],
    "gpus": Annotated[
        str | None, Option(metavar="NUMBER", help="Slurm: GPUs for each job. With any, the device is cuda.")
    ],
    "cpus": Annotated[
        int | None, Option(metavar="NUMBER", help="Slurm: CPUs for each job. [default: the most --threads, or 1]")
    ],
    "memory": Annotated[str | None, Option(metavar="AMOUNT", help="Slurm: memory for each job, as in 32GB.")],
    "constraint": Annotated[str | None, Option(metavar="FEATURES", help="Slurm: what a node must have.")],
    "account": Annotated[str | None, Option(metavar="NAME", help="Slurm: the account to charge.")],
    "time_limit": Annotated[
        str | None, Option(metavar="TIME", help="Slurm: for each job, in minutes or as 2:00:00. [default: 60]")
    ],
    "exclusive": Annotated[bool | None, Option("--exclusive", help="Slurm: share no node with another job.")],
}
# The keys that a command has as flags only if it names them.
_OTHER_KEYS: dict[str, Any] = ALLOCATION | {
    "model": Annotated[str, Option("--model", metavar="MODEL", help=_FORMS)],
    "baseline": Annotated[
        str | None, Option(metavar="MODEL", help="Compare with this model. [default: each model's own]")
    ],
    "effort": Annotated[
        Literal["quick", "normal", "careful"] | None,
        Option(help="How long to keep sampling. [default: normal]", show_default=False),
    ],
    "max_memory": Annotated[
        str | None, Option(metavar="AMOUNT", help="For one case, as in 4GB. [default: 80% of what is free]")
    ],
    "counts_only": Annotated[
        bool, Option("--counts-only", help="Count parameters, operations and bytes, and time nothing.")
    ],
    "gpu": Annotated[
        list[str] | None,
        Option(
            metavar="NAME,...", help="Estimate memory and time on GPUs that are not here: names, all, or FILE.toml."
        ),
    ],
    "budget_ms": BudgetMs,
    "budget_mb": BudgetMb,
    "executor": Annotated[Literal["local", "slurm"] | None, Option(help="Where the cases run. [default: local]")],
}


class Group:
    """Several flags that make one argument of a command. It stands in that argument's `Annotated` type.

    By default the flags are the fields of a dataclass, except those in `without`.
    """

    def __init__(self, kind: Callable[..., Any], without: Collection[str] = ()) -> None:
        self._kind = kind
        self.flags = [flag for flag in inspect.signature(kind).parameters.values() if flag.name not in without]

    def from_flags(self, given: Mapping[str, Any]) -> Any:
        return self._kind(**given)


class SuiteFlags(Group):
    """The flags that make a suite: the models, the axes, the usual keys, and the other `keys` that are named.

    With `several`, each axis takes several values, and --suite names a file of them.
    """

    def __init__(self, *keys: str, without: Collection[str] = (), several: bool = False) -> None:
        self.several = several
        kinds: dict[str, Any] = {
            "models": Annotated[list[str] | None, Argument(metavar="MODEL", help=_FORMS, show_default=False)]
        }
        if several:
            kinds["suite"] = Annotated[Path | None, Option(metavar="FILE.toml", help="A file with these settings.")]
        for name, axis in SWEPT.items():
            if several or not axis.only_in_sweeps or name in keys:
                metavar = SEVERAL if several or name == "runtime" else "NUMBER" if axis.most else "NAME"
                text = axis.help.format(runtimes=", ".join(export_runtimes()), optimizations=optimization_choices())
                kinds[name] = Annotated[str | None, Option(metavar=metavar, help=text)]
        setting = Option(
            metavar=f"KEY={SEVERAL if several else 'VALUE'}", help="A model's own option. Repeat it for each."
        )
        kinds["set"] = Annotated[list[str] | None, setting]
        kinds |= _USUAL_KEYS | {key: _OTHER_KEYS[key] for key in keys if key not in SWEPT}
        # Where there may be a file, a flag that is not given leaves its key to that file.
        defaults = {"model": inspect.Parameter.empty, "counts_only": False, "effort": None if several else "normal"}
        self.flags = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults.get(name), annotation=kind)
            for name, kind in kinds.items()
            if name not in without
        ]

    def keys_from(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The flags' values as the keys of a suite file."""
        keys = {**given, "set": model_options(given["set"], several=self.several)}
        if "model" in keys:
            keys["models"] = [keys.pop("model")]
        return keys

    def from_flags(self, given: Mapping[str, Any]) -> Any:
        return self.suite_of(self.keys_from(given), "--{}")

    def suite_of(self, keys: Mapping[str, Any], spelling: str) -> "Suite":
        """Check the keys and make the suite. `spelling` is how an error writes a key."""
        from framecost.bench.planning.labels import Labels
        from framecost.bench.planning.reading import make_suite

        given = {key: value for key, value in keys.items() if key != "suite"}
        suite = make_suite(keys.get("suite"), given, spelling).without_labels(Labels())
        if not self.several:
            suite.require_one_value_each()
        return suite


def group_of(parameter: inspect.Parameter) -> Group | None:
    return next((each for each in get_args(parameter.annotation) if isinstance(each, Group)), None)


def flags_of(command: Callable[..., None]) -> list[inspect.Parameter]:
    """A command's parameters, with each group replaced by its flags."""
    flags = []
    for parameter in inspect.signature(command).parameters.values():
        group = group_of(parameter)
        flags += group.flags if group else [parameter]
    return flags
