"""The flags that choose cases: the axes, and the settings beside them. A sweep takes several values on each axis."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

from framecost.axes import SWEPT
from framecost.bench.runtimes import engine_names, runtime_choices
from framecost.cli import options
from framecost.cli.output import warn
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.planning.cases import Request
    from framecost.bench.planning.labels import Labels
    from framecost.bench.planning.suite import Suite
    from framecost.bench.records.case import Case
    from framecost.bench.workers.terms import Limits

SuiteFile = Annotated[Path | None, Option("--suite", metavar="FILE.toml", help="A file with these settings.")]
SEVERAL = "A,B,..."
_BESIDE_THE_AXES = {
    "layout": options.Layout,
    "weights": options.Weights,
    "temporal": options.Temporal,
    "insert": options.Insert,
    "video": options.Video,
    "flow": options.Flow,
    "timeout": options.Timeout,
}


def _flags(*, in_a_sweep: bool) -> inspect.Signature:
    flags: dict[str, Any] = {}
    for name, axis in SWEPT.items():
        if in_a_sweep or not axis.only_in_sweeps:
            metavar = SEVERAL if in_a_sweep or name == "runtime" else "NUMBER" if axis.most else "NAME"
            text = axis.help.format(engines=", ".join(engine_names()), optimizations=runtime_choices())
            flags[name] = Annotated[str | None, Option(metavar=metavar, help=text)]
    setting = f"KEY={SEVERAL if in_a_sweep else 'VALUE'}"
    flags["set"] = Annotated[
        list[str] | None, Option(metavar=setting, help="A model's own option. Repeat it for each.")
    ]
    keyword = inspect.Parameter.KEYWORD_ONLY
    kinds = (flags | _BESIDE_THE_AXES).items()
    return inspect.Signature([inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in kinds])


class Axes:
    """A sweep's flags, under the keys of a suite file. None leaves an axis to that file."""

    __signature__ = _flags(in_a_sweep=True)

    def __init__(self, **flags: Any) -> None:
        self.given = flags | {"set": options.option_axes(flags["set"])}


class Selection:
    """The flags of a command that measures one case of each model, on each runtime. They are checked as a sweep's."""

    __signature__ = _flags(in_a_sweep=False)

    def __init__(self, **flags: Any) -> None:
        self._flags = flags

    def but(self, **flags: Any) -> "Selection":
        return Selection(**self._flags | flags)

    def has_any(self, *names: str) -> bool:
        return any(map(self._flags.get, names))

    @property
    def backbones(self) -> list[str]:
        return options.split(self._flags["backbone"])

    def _suite(self) -> "Suite":
        from framecost.bench.planning.suite import Suite, from_options

        suite = from_options(Suite, self._flags | {"set": None, "temporal": None})
        for name, values in suite.shared_axes().items():
            if len(values) > 1 and name != "runtime":
                raise InputError(f"--{name} takes one value in this command. `framecost run` takes several.")
        return suite

    @property
    def limits(self) -> "Limits":
        return self._suite().limits()

    def without_labels(self, models: Sequence[str] | None, baseline: str | None = None) -> "Named":
        """Take the labels out of every NAME=MODEL. Other options may then name a model by its label."""
        from framecost.bench.planning.labels import Labels
        from framecost.bench.planning.suite import take_blocks

        labels, flag = Labels(), self._flags.get
        models, temporal = labels.take(models or ()), take_blocks(labels, flag("temporal"), flag("insert"))
        baseline = labels.take_baseline(baseline)
        by_model = {name: labels.by_model(flag(name)) for name in ("layout", "weights")}
        return Named(self.but(temporal=temporal, **by_model), models, baseline, labels)

    def names(self, models: Sequence[str] | None) -> list[str]:
        """The MODELs, and then the --temporal blocks."""
        from framecost.bench.planning.suite import block_names

        return [*(models or []), *block_names(self._flags.get("temporal"), self._flags.get("insert"))]

    def start_workers(self, names: Sequence[str]) -> None:
        """Start the workers' server before this process imports torch, so that the two imports overlap."""
        from framecost.bench.workers.worker import start_server

        start_server([*names, *self.backbones])

    def request(self) -> "Request":
        from framecost.bench.planning.expansion import first_request

        settings = options.model_options(self._flags["set"])
        return replace(first_request(self._suite()), backbones=self.backbones, options=settings)

    def cases(
        self, names: Sequence[str], default_backbones: Sequence[str] = (), baseline: str | None = None
    ) -> list["Case"]:
        suite = self._suite()
        self.start_workers(names)

        from framecost.bench.planning.cases import cases_for, require_runtimes, unreached, with_axes
        from framecost.bench.planning.resolve import resolve

        request = replace(self.request(), default_backbones=default_backbones, baseline=baseline)
        planned = cases_for(resolve(names, request, suite.limits()), request)
        for sentence in unreached(planned, request):
            warn(sentence)
        ways = {name: values[0] for name, values in suite.shared_axes().items() if not hasattr(request, name)}
        runtimes = suite.along("runtime") or ["torch"]
        cases = list(dict.fromkeys(with_axes(case, ways | {"runtime": each}) for case in planned for each in runtimes))
        if ways.get("optimize", "none") != "none" and all(case.runtime != "torch" for case in cases):
            raise InputError("--optimize is for --runtime torch. Leave one of them out.")
        require_runtimes(cases)
        return cases

    def of_one_model(self, names: Sequence[str]) -> list["Case"]:
        """The model's case on each runtime."""
        cases = self.cases(names)
        if (models := len({case.model for case in cases})) > 1:
            raise InputError(f"This command takes one model, and {' '.join(names)} names {models}. Name one.")
        return cases


class Named(NamedTuple):
    selection: Selection
    models: list[str]
    baseline: str | None
    labels: "Labels"


def check_video(cases: Sequence["Case"]) -> None:
    """Read --video once before any work, so that its errors and warnings come once too."""
    if cases[0].video is not None:
        from framecost.bench.video.reading import FrameSampler, sample

        longest = FrameSampler(max(case.frames for case in cases))
        for warning in sample(Path(cases[0].video), longest, lambda picture: picture[:1, :1].copy()).warnings:
            warn(f"{cases[0].video}: {warning}")
