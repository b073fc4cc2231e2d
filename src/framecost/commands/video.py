"""The command `framecost video`: the time of each step from a video file to a prediction."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from framecost.commands import flags, values
from framecost.commands.destination import (
    DestinationFlags,
    describe_run,
)
from framecost.commands.flags import SuiteFlags
from framecost.commands.planning import cases_of_one_model
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.planning.suite import Suite


def video(
    *,
    file: Annotated[Path, Argument(help="A video, a folder of numbered frames, or a folder of videos.")],
    sampler: Annotated[Literal["dense", "segments"], Option(help=flags.SAMPLER_HELP)] = "dense",
    stride: flags.Stride = None,
    views: Annotated[str, Option(metavar="CLIPSxCROPS", help="Views of a video at test time.")] = "1x1",
    suite: Annotated[
        "Suite", SuiteFlags("model", "effort", without=("models", "batch", "temporal", "insert", "video"))
    ],
    export: flags.Export = None,
    destination: DestinationFlags,
) -> None:
    """Time a real video from file to answer, step by step."""
    from framecost.bench.video.folders import videos_in
    from framecost.bench.video.reading import FrameSampler, require_local

    clips, crops = values.views_to_cut(views)
    stride = values.stride(sampler, stride)
    require_local(file)
    files = videos_in(file)
    if not files:
        raise InputError(f"{file} holds no video and no numbered frames. Name a file, or another folder.")
    run = describe_run("video", suite.effort)
    is_one_video = files == [file]
    with destination.journal("video", run) as journal:
        cases = cases_of_one_model(suite.but(batch=1))

        from framecost.bench.studies.video import Views, video_study

        test_views = Views(FrameSampler(cases[0].frames, sampler, stride, clips), crops)
        study = video_study(
            cases,
            files,
            test_views,
            run,
            suite.limits(),
            alone=is_one_video,
            export=values.export_folder(export, cases),
        )
        records = list(destination.measure(study, journal).values())
        printer = None
        if is_one_video and len(cases) == 1:
            # There is only one record, so --json prints it without a list around it.
            printer = destination.json_printer(lambda rows: rows[0].model_dump())
        destination.deliver(records, journal, suite.labels, printer=printer)
