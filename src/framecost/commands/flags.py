"""The flags that several commands share, and the groups of flags that make one argument of a command.

A flag is an `Annotated` type, which typer reads: the value's type, and then the flag's help.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from typer import Argument, Option

from framecost.axes import DEFAULT_TIMEOUT_S, SWEPT, Axis
from framecost.bench.optimizations import optimization_choices
from framecost.bench.runtimes import export_runtimes
from framecost.commands.values import model_options

if TYPE_CHECKING:
    from framecost.bench.planning.suite import Suite

# What --help shows as the value of a flag that takes a list.
SEVERAL = "A,B,..."
SAMPLER_HELP = "Nearby frames, or one from each segment."
_MODEL_HELP = (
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
# --out for a command that has no default folder.
Keep = Annotated[
    Path | None, Option("--out", metavar="DIR", help="Also keep the results, and a report, in this folder.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the results in --out.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]

# The keys of a suite that every measuring command has as flags, beside the axes.
_COMMON_KEYS: dict[str, Any] = {
    "layout": Annotated[
        list[str] | None,
        Option(
            metavar="[MODEL=]NAME",
            help="Your model's or block's input: BCTHW, BTCHW, folded, tokens, and so on. [default: found by trying]",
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
# The keys for the resources that a Slurm job asks for.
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
# The keys of a suite that a command has as flags only if it names them in its `SuiteFlags`.
_OPT_IN_KEYS: dict[str, Any] = ALLOCATION | {
    "model": Annotated[str, Option("--model", metavar="MODEL", help=_MODEL_HELP)],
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
        Option(metavar="NAME,...", help="Work out the costs on GPUs that are not here: names, all, or FILE.toml."),
    ],
    "budget_ms": BudgetMs,
    "budget_mb": BudgetMb,
    "executor": Annotated[Literal["local", "slurm"] | None, Option(help="Where the cases run. [default: local]")],
}


class Group:
    """Several flags that make one argument of a command, which is declared as `Annotated[Options, Group(Options)]`.

    The flags are the fields of the dataclass `argument_type`, except those in `without`.
    """

    def __init__(self, argument_type: Callable[..., Any], without: Collection[str] = ()) -> None:
        self._argument_type = argument_type
        fields = inspect.signature(argument_type).parameters.values()
        self.flags = [field for field in fields if field.name not in without]

    def from_flags(self, given: Mapping[str, Any]) -> Any:
        """Make the command's argument from the values of the group's flags."""
        return self._argument_type(**given)


class SuiteFlags(Group):
    """The flags that make a suite: the models, the axes, --set, the common keys, and `extra_keys`, less `without`.

    With `several`, each axis takes several values, and --suite names a file that holds a suite's keys.
    """

    def __init__(
        self, *extra_keys: str, without: Collection[str] = (), several: bool = False, fills_batch: bool = False
    ) -> None:
        # Whether the command can find the batch that `--batch fill` stands for.
        self.fills_batch = fills_batch
        self.several = several
        flag_types: dict[str, Any] = {
            "models": Annotated[list[str] | None, Argument(metavar="MODEL", help=_MODEL_HELP, show_default=False)]
        }
        if several:
            flag_types["suite"] = Annotated[
                Path | None, Option(metavar="FILE.toml", help="A file with these settings.")
            ]
        for name, axis in SWEPT.items():
            if several or not axis.only_in_sweeps or name in extra_keys:
                # Every command can compare runtimes, so that axis always takes a list.
                flag_types[name] = _axis_flag(axis, takes_a_list=several or name == "runtime")
        set_option = Option(
            metavar=f"KEY={SEVERAL if several else 'VALUE'}", help="A model's own option. Repeat it for each."
        )
        flag_types["set"] = Annotated[list[str] | None, set_option]
        flag_types |= _COMMON_KEYS
        flag_types |= {key: _OPT_IN_KEYS[key] for key in extra_keys if key not in SWEPT}

        # A flag that is not listed here defaults to None, which means that it was not given.
        defaults = {
            # This makes --model required.
            "model": inspect.Parameter.empty,
            "counts_only": False,
            # A flag overrides a suite's file. So where there may be a file, a default here would hide the file's value.
            "effort": None if several else "normal",
        }
        self.flags = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults.get(name), annotation=flag_type)
            for name, flag_type in flag_types.items()
            if name not in without
        ]

    def keys_from(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the flags' values in the form that they have as the keys of a suite's file."""
        keys = {**given, "set": model_options(given["set"], several=self.several)}
        if "model" in keys:
            keys["models"] = [keys.pop("model")]
        return keys

    def from_flags(self, given: Mapping[str, Any]) -> Any:
        return self.suite_of(self.keys_from(given), "--{}")

    def suite_of(self, keys: Mapping[str, Any], key_format: str) -> "Suite":
        """Check the keys and make the suite. An error writes a key with `key_format`: "--{}" gives a flag."""
        from framecost.bench.planning.labels import Labels
        from framecost.bench.planning.reading import make_suite

        given = {key: value for key, value in keys.items() if key != "suite"}
        # This takes the NAME= off each NAME=MODEL, and keeps those names in `suite.labels`.
        suite = make_suite(keys.get("suite"), given, key_format).without_labels(Labels())
        if not self.fills_batch:
            suite.refuse_fill("which only table, run and profile do")
        if not self.several:
            suite.require_one_value_each()
        return suite


def _axis_flag(axis: Axis, *, takes_a_list: bool) -> Any:
    """Return the flag for an axis. Its value stays text, which the suite then parses and checks."""
    if takes_a_list:
        metavar = SEVERAL
    elif axis.most is not None:
        metavar = "NUMBER"
    else:
        metavar = "NAME"
    help_text = axis.help.format(runtimes=", ".join(export_runtimes()), optimizations=optimization_choices())
    return Annotated[str | None, Option(metavar=metavar, help=help_text)]


def group_of(parameter: inspect.Parameter) -> Group | None:
    """Return the group in the `Annotated` type of a command's parameter, or None if the parameter is a single flag."""
    for metadata in get_args(parameter.annotation):
        if isinstance(metadata, Group):
            return metadata
    return None


def flags_of(command: Callable[..., None]) -> list[inspect.Parameter]:
    """Return a command's parameters, with each group replaced by its flags."""
    flags = []
    for parameter in inspect.signature(command).parameters.values():
        group = group_of(parameter)
        flags += group.flags if group else [parameter]
    return flags
