"""The command `framecost evaluate`: accuracy on labelled videos, beside its cost."""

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

# The axes that `evaluate` has no flags for, and refuses in the file of a suite.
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
    from framecost.bench.records.store import require_writable

    suite.require_models()
    suite.refuse_keys_of_sweeps("evaluate", *_NOT_EVALUATED, "counts_only")
    distinct_views = dict.fromkeys(map(values.views_to_cut, values.split(views) or ["1x1"]))
    # This refuses --stride with --sampler segments. The default stride is each model's own, so the result is unused.
    values.stride(sampler or "dense", stride)
    means = _channel_values("--mean", mean)
    stds = _channel_values("--std", std)
    classes = read_class_map(class_map) if class_map else None
    dataset = read_dataset(folder, labels)
    if not dataset.labels:
        say(f"{folder} has no folder for each class, and no list gives labels. Only agreement is measured.")
    if destination.out and destination.out != Path(os.devnull):
        require_writable(destination.out)
    model_cases = sweep_of(suite).cases
    run = describe_run("evaluation", suite.effort)

    from framecost.bench.evaluation.accuracy import Accuracy, ViewedCase, evaluation_study
    from framecost.bench.workload.footage import Footage
    from framecost.models.protocol import Protocol

    has_only_one = (means is None) != (stds is None)
    if has_only_one and any(case.model.startswith("hf:") for case in model_cases):
        raise InputError("--mean and --std take the place of the model's own processor. Give both, or neither.")
    if resize is not None:
        side = max(min(case.sides()) for case in model_cases)
        if side > resize:
            raise InputError(f"A crop of {side} does not fit in --resize {resize}. Use --resize {side} or more.")
    model_cases = [_with_hub_weights(case) for case in model_cases]
    cases: list[Case] = [ViewedCase(**dict(case), views=view) for case in model_cases for view in distinct_views]
    # A protocol says how frames are sampled and prepared. Where this one has None, each model's own applies.
    protocol = Protocol(sampler, stride, None, means, stds, resize=(resize,) if resize else None)
    accuracy = Accuracy(dataset, Footage.of(dataset.files(), model_cases, protocol), classes)
    accuracy.has_one_model = len({case.model for case in cases}) == 1
    study = evaluation_study(cases, accuracy, run, suite.limits(), values.export_folder(export, cases))
    if classes and not (destination.out or destination.overwrite):
        destination = replace(destination, out=default_folders.with_predictions(study, accuracy))
    with destination.journal("evaluate", run) as journal:
        accuracy.folder = journal.folder
        stored = list(destination.measure(study, journal).values())
        # Reused rows may have been scored with another class map. A finished row never changes, so new rows replace
        # them if the scores differ.
        records = [accuracy.rescored(record) for record in stored]
        if records != stored:
            records = [record.but(run=run) for record in records]
            journal.add(records)
            journal.retire(stored)
        destination.deliver(records, journal, suite.labels)


def _with_hub_weights(case: "Case") -> "Case":
    """Give an hf: model its trained weights unless --weights names others, since random ones have no accuracy."""
    from framecost.bench.records.case import PRETRAINED
    from framecost.models.outside.hub import has_weights

    if case.model.startswith("hf:") and not case.weights and has_weights(case.model):
        return case.but(weights=PRETRAINED)
    return case


def _channel_values(flag: str, text: str | None) -> tuple[float, ...] | None:
    """Read --mean or --std: a number for each channel, on the scale where pixels run from 0 to 1."""
    if not text:
        return None
    try:
        numbers = tuple(map(float, values.split(text.strip("[]() "))))
    except ValueError:
        numbers = ()
    divides_by_zero = flag == "--std" and 0 in numbers
    if numbers and all(0 <= number <= 1 for number in numbers) and not divides_by_zero:
        return numbers
    # Many configs give these values for pixels from 0 to 255.
    if numbers and min(numbers) > 0 and 1 < max(numbers) <= 255:
        advice = "Divide by 255:"
        example = ",".join(f"{number / 255:.4g}" for number in numbers)
    else:
        advice = "Write, for example,"
        example = "0.485,0.456,0.406"
    raise InputError(f"{flag} {text} is not for pixels from 0 to 1. {advice} {flag} {example}.")
