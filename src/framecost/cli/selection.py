"""The options of the commands that measure one case of each model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

from framecost.cli import options
from framecost.cli.output import warn
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.planning.cases import Request
    from framecost.bench.planning.labels import Labels
    from framecost.bench.planning.suite import Suite
    from framecost.bench.records.case import Case
    from framecost.bench.workers.worker import Limits


def _one(name: str, metavar: str = "NUMBER") -> Any:
    return Option(metavar=metavar, help=options.HELP[name])


@dataclass(frozen=True)
class Selection:
    """One value for each axis but the runtime. They are checked as a sweep's are, with the same messages."""

    frames: Annotated[str | None, _one("frames")] = None
    size: Annotated[str | None, _one("size")] = None
    patches: Annotated[str | None, _one("patches")] = None
    channels: Annotated[str | None, _one("channels")] = None
    batch: Annotated[str | None, _one("batch")] = None
    classes: Annotated[str | None, _one("classes")] = None
    backbone: Annotated[str | None, _one("backbone", "NAME")] = None
    device: Annotated[str | None, _one("device", "NAME")] = None
    threads: Annotated[str | None, _one("threads")] = None
    dtype: Annotated[str | None, _one("dtype", "NAME")] = None
    runtime: Annotated[str | None, _one("runtime", "A,B,...")] = None
    optimize: Annotated[str | None, _one("optimize", "NAME")] = None
    allocator: Annotated[str | None, _one("allocator", "NAME")] = None
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help=options.HELP["set"])] = None
    layout: options.Layout = None
    weights: options.Weights = None
    temporal: options.Temporal = None
    insert: options.Insert = None
    video: options.Video = None
    flow: options.Flow = None
    timeout: options.Timeout = None

    def _suite(self) -> "Suite":
        from framecost.bench.planning.suite import SHARED_AXES, Suite, from_options

        names = (*SHARED_AXES, "layout", "weights", "video", "flow", "timeout")
        suite = from_options(Suite, {name: getattr(self, name, None) for name in names})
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

        labels = Labels()
        models, temporal = labels.take(models or ()), take_blocks(labels, self.temporal, self.insert)
        baseline = labels.take_baseline(baseline)
        by_model: dict[str, Any] = {name: labels.by_model(getattr(self, name)) for name in ("layout", "weights")}
        return Named(replace(self, temporal=temporal, **by_model), models, baseline, labels)

    def names(self, models: Sequence[str] | None) -> list[str]:
        """The MODELs, and then the --temporal blocks."""
        from framecost.bench.planning.suite import block_names

        return [*(models or []), *block_names(self.temporal, self.insert)]

    def start_workers(self, names: Sequence[str]) -> None:
        """Start the workers' server before this process imports torch, so that the two imports overlap."""
        from framecost.bench.workers.worker import start_server

        start_server([*names, *options.split(self.backbone)])

    def request(self) -> "Request":
        from framecost.bench.planning.expansion import first_request

        backbones, settings = options.split(self.backbone), options.model_options(self.settings)
        return replace(first_request(self._suite()), backbones=backbones, options=settings)

    def cases(
        self, names: Sequence[str], default_backbones: Sequence[str] = (), baseline: str | None = None
    ) -> list["Case"]:
        suite = self._suite()
        self.start_workers(names)

        from framecost.bench.planning.cases import cases_for, on_its_runtime, require_runtimes, unreached
        from framecost.bench.planning.resolve import resolve

        request = replace(self.request(), default_backbones=default_backbones, baseline=baseline)
        planned = cases_for(resolve(names, request, suite.limits()), request)
        for sentence in unreached(planned, request):
            warn(sentence)
        ways = {
            name: values[0]
            for name, values in suite.shared_axes().items()
            if name in ("dtype", "optimize", "allocator")
        }
        each = (case.but(**ways, runtime=runtime) for case in planned for runtime in suite.runtime or ["torch"])
        cases = list(dict.fromkeys(map(on_its_runtime, each)))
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
