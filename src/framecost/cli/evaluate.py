"""framecost evaluate"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from framecost.cli import options
from framecost.cli.axes import Axes, SuiteFile, axis
from framecost.cli.options import spread
from framecost.cli.output import say
from framecost.cli.presenting import Destination, describe_run
from framecost.cli.run import planned
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.records.case import Case


@spread("destination")
@spread("axes", without=("batch", "mode", "fps", "video"))
def evaluate(
    *,
    folder: Annotated[Path, Argument(help="The videos: a folder for each class, or as --labels lists them.")],
    models: options.Models = None,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="A list in the form of Kinetics', UCF101's or Something-Something's.")
    ] = None,
    sampler: options.Sampler = "dense",
    stride: options.Stride = None,
    views: Annotated[str, axis("Views of a video, each as CLIPSxCROPS.")] = "1x1",
    mean: Annotated[str | None, Option(metavar="R,G,B", help="Taken from pixels of 0 to 1. [default: 0.45]")] = None,
    std: Annotated[str | None, Option(metavar="R,G,B", help="What they are then divided by. [default: 0.225]")] = None,
    suite_file: SuiteFile = None,
    axes: Axes,
    export: options.Export = None,
    effort: options.Effort = "normal",
    destination: Destination,
) -> None:
    """Measure accuracy on labelled videos, beside its cost."""
    from framecost.bench.evaluation.dataset import read_dataset
    from framecost.bench.planning.labels import Labels
    from framecost.bench.planning.suite import make_suite
    from framecost.bench.video.reading import FrameSampler

    row_labels = Labels()
    suite = make_suite(suite_file, axes.given() | {"models": models}).without_labels(row_labels)
    names = options.required(suite.model_names(), suite_file)
    if unfit := [key for key in ("batch", "mode", "fps", "video", "baseline", "nodes") if getattr(suite, key)]:
        raise InputError(f"{suite_file} sets {unfit[0]}, which an evaluation does not take. Remove it.")
    each_view = dict.fromkeys(map(options.views_to_cut, options.split(views) or ["1x1"]))
    sampling = FrameSampler(1, sampler, options.stride(sampler, stride))
    normalising = {
        name: _numbers(flag, text)
        for name, flag, text in (("mean", "--mean", mean), ("deviation", "--std", std))
        if text
    }
    dataset, run = read_dataset(folder, labels), describe_run("evaluation", effort)
    if all(video.label is None for video in dataset.videos):
        say(f"{folder} has no folder for each class, and no list gives labels. Only agreement is measured.")
    with destination.journal("evaluate", run) as journal:
        plain = planned(names, suite_file, suite).cases
        from framecost.bench.evaluation.accuracy import Accuracy, ViewedCase, evaluation_study
        from framecost.bench.workload.footage import Footage, spread_over

        if normalising and all(case.weights == "pretrained" for case in plain):
            raise InputError("--weights pretrained brings the model's own preprocessing. Leave out --mean and --std.")
        cases: list[Case] = [ViewedCase(**dict(case), views=each) for case in plain for each in each_view]
        accuracy = Accuracy(dataset, Footage(spread_over(dataset.files()), sampling, **normalising))
        study = evaluation_study(cases, accuracy, run, suite.limits(), options.export_folder(export, cases))
        destination.deliver(list(destination.measure(study, journal).values()), journal, row_labels)


def _numbers(flag: str, text: str) -> tuple[float, ...]:
    try:
        values = tuple(map(float, options.split(text.strip("[]() "))))
    except ValueError:
        values = ()
    if not values or not all(math.isfinite(v) and (0 < v <= 1 if flag == "--std" else 0 <= v <= 1) for v in values):
        raise InputError(f"{flag} {text} is not for pixels from 0 to 1. Write, for example, {flag} 0.485,0.456,0.406.")
    return values
