"""framecost evaluate"""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from framecost.axes import LARGEST_SIZE
from framecost.commands import default_folders, flags, values
from framecost.commands.destination import (
    DestinationFlags,
    describe_run,
)
from framecost.commands.flags import SEVERAL, SuiteFlags
from framecost.commands.planning import sweep_of
from framecost.commands.terminal import say
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.planning.suite import Suite
    from framecost.bench.records.case import Case

_NOT_EVALUATED = ("batch", "mode", "optimizer", "new_tokens", "fps", "video")


def evaluate(
    *,
    folder: Annotated[Path, Argument(help="The videos: a folder for each class, or as --labels lists them.")],
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="A list in the form of Kinetics', UCF101's, HMDB51's or your own.")
    ] = None,
    class_map: Annotated[
        Path | None, Option(metavar="FILE", help="The model's classes in its own order: names, INDEX NAME, or JSON.")
    ] = None,
    sampler: Annotated[
        Literal["dense", "segments"] | None,
        Option(help=flags.SAMPLER_HELP + " [default: the model's, or dense]"),
    ] = None,
    stride: flags.Stride = None,
    views: Annotated[str, Option(metavar=SEVERAL, help="Views of a video, each as CLIPSxCROPS.")] = "1x1",
    resize: Annotated[
        int | None,
        Option(min=1, max=LARGEST_SIZE, metavar="NUMBER", help="The shorter side before the crop to --size."),
    ] = None,
    mean: Annotated[
        str | None, Option(metavar="R,G,B", help="Taken from pixels of 0 to 1. [default: the model's, or 0.45]")
    ] = None,
    std: Annotated[
        str | None, Option(metavar="R,G,B", help="What they are then divided by. [default: the model's, or 0.225]")
    ] = None,
    suite: Annotated["Suite", SuiteFlags("effort", without=_NOT_EVALUATED, several=True)],
    export: flags.Export = None,
    destination: DestinationFlags,
) -> None:
    """Measure accuracy on labelled videos, beside its cost."""
    from framecost.bench.evaluation.class_map import read_class_map
    from framecost.bench.evaluation.dataset import read_dataset
    from framecost.bench.records.case import PRETRAINED
    from framecost.bench.records.store import require_writable

    suite.require_models()
    suite.refuse_keys_of_sweeps("evaluate", *_NOT_EVALUATED, "counts_only")
    each_view = dict.fromkeys(map(values.views_to_cut, values.split(views) or ["1x1"]))
    values.stride(sampler or "dense", stride)
    normalising = _numbers("--mean", mean), _numbers("--std", std)
    classes, dataset = read_class_map(class_map) if class_map else None, read_dataset(folder, labels)
    if not dataset.labels:
        say(f"{folder} has no folder for each class, and no list gives labels. Only agreement is measured.")
    if destination.out and destination.out != Path(os.devnull):
        require_writable(destination.out)
    plain, run = sweep_of(suite).cases, describe_run("evaluation", suite.effort)

    from framecost.bench.evaluation.accuracy import Accuracy, ViewedCase, evaluation_study
    from framecost.bench.workload.footage import Footage
    from framecost.models.outside.hub import has_weights
    from framecost.models.protocol import Protocol

    if any(normalising) and not all(normalising) and any(case.model.startswith("hf:") for case in plain):
        raise InputError("--mean and --std take the place of the model's own processor. Give both, or neither.")
    if resize and (too_large := [case for case in plain if min(case.sides()) > resize]):
        side = max(min(case.sides()) for case in too_large)
        raise InputError(f"A crop of {side} does not fit in --resize {resize}. Use --resize {side} or more.")
    # Random weights have no accuracy.
    is_bare = {case: case.model.startswith("hf:") and not case.weights and has_weights(case.model) for case in plain}
    plain = [case.but(weights=PRETRAINED) if is_bare[case] else case for case in plain]
    cases: list[Case] = [ViewedCase(**dict(case), views=each) for case in plain for each in each_view]
    asked = Protocol(sampler, stride, None, *normalising, resize=(resize,) if resize else None)
    accuracy = Accuracy(dataset, Footage.of(dataset.files(), plain, asked), classes)
    accuracy.has_one_model = len({case.model for case in cases}) == 1
    study = evaluation_study(cases, accuracy, run, suite.limits(), values.export_folder(export, cases))
    if classes and not (destination.out or destination.overwrite):
        destination = replace(destination, out=default_folders.with_predictions(study, accuracy))
    with destination.journal("evaluate", run) as journal:
        accuracy.folder = journal.folder
        stored = list(destination.measure(study, journal).values())
        if (records := list(map(accuracy.rescored, stored))) != stored:
            records = [record.but(run=run) for record in records]
            journal.add(records)
            journal.retire(stored)
        destination.deliver(records, journal, suite.labels)


def _numbers(flag: str, text: str | None) -> tuple[float, ...] | None:
    if not text:
        return None
    try:
        numbers = tuple(map(float, values.split(text.strip("[]() "))))
    except ValueError:
        numbers = ()
    if not numbers or not all(math.isfinite(v) and (0 < v <= 1 if flag == "--std" else 0 <= v <= 1) for v in numbers):
        is_of_bytes = numbers and 1 < max(numbers) <= 255 and min(numbers) > 0
        example = ",".join(f"{value / 255:.4g}" for value in numbers) if is_of_bytes else "0.485,0.456,0.406"
        advice = "Divide by 255:" if is_of_bytes else "Write, for example,"
        raise InputError(f"{flag} {text} is not for pixels from 0 to 1. {advice} {flag} {example}.")
    return numbers
