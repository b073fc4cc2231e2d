"""framecost video"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from framecost.cli import options
from framecost.cli.options import spread
from framecost.cli.presenting import Destination, describe_run
from framecost.cli.selection import Selection
from framecost.errors import InputError
from framecost.limits import MOST_CLIPS


@spread("destination")
@spread("selection", without=("batch", "temporal", "insert", "video"))
def video(
    *,
    file: Annotated[Path, Argument(help="A video, a folder of numbered frames, or a folder of videos.")],
    model: Annotated[str, Option("--model", metavar="MODEL", help=options.FORMS)],
    sampler: Annotated[Literal["dense", "segments"], Option(help="Nearby frames, or one from each segment.")] = "dense",
    stride: Annotated[
        int | None, Option(min=1, max=10**6, metavar="NUMBER", help="Between a dense clip's frames. [default: 1]")
    ] = None,
    views: Annotated[str, Option(metavar="CLIPSxCROPS", help="Views of a video at test time.")] = "1x1",
    selection: Selection,
    effort: options.Effort = "normal",
    destination: Destination,
) -> None:
    """Time a real video from file to answer, stage by stage."""
    from framecost.bench.video.folders import videos_in
    from framecost.bench.video.reading import FrameSampler, require_local
    from framecost.sampling import CROP_COUNTS

    clips, crops = options.views(views)
    if crops not in CROP_COUNTS or clips > MOST_CLIPS:
        raise InputError(f"--views takes up to {MOST_CLIPS} clips and 1, 3, 5 or 10 crops, as in --views 10x3.")
    if stride and sampler == "segments":
        raise InputError("Segments divide the whole video, so they have no stride. Leave out --stride.")
    require_local(file)
    files = videos_in(file)
    if not files:
        raise InputError(f"{file} holds no video and no numbered frames. Name a file, or another folder.")
    run, alone = describe_run("video", effort), files == [file]
    with destination.journal("video", run) as journal:
        case = replace(selection, batch="1").only_case([model])

        from framecost.bench.runs.video import Views, video_study

        chosen = Views(FrameSampler(case.frames, sampler, stride or 1, clips), crops)
        study = video_study(case, files, chosen, run, selection.limits, alone=alone)
        records = list(destination.measure(study, journal).values())
        printer = destination.json_printer(records[0].model_dump()) if alone else None
        destination.deliver(records, journal, printer=printer)
