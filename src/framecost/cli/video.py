"""framecost video"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from framecost.cli import options
from framecost.cli.axes import Selection
from framecost.cli.options import spread
from framecost.cli.presenting import Destination, describe_run
from framecost.errors import InputError


@spread("destination")
@spread("selection", without=("batch", "temporal", "insert", "video"))
def video(
    *,
    file: Annotated[Path, Argument(help="A video, a folder of numbered frames, or a folder of videos.")],
    model: Annotated[str, Option("--model", metavar="MODEL", help=options.FORMS)],
    sampler: options.Sampler = "dense",
    stride: options.Stride = None,
    views: Annotated[str, Option(metavar="CLIPSxCROPS", help="Views of a video at test time.")] = "1x1",
    selection: Selection,
    export: options.Export = None,
    effort: options.Effort = "normal",
    destination: Destination,
) -> None:
    """Time a real video from file to answer, stage by stage."""
    from framecost.bench.video.folders import videos_in
    from framecost.bench.video.reading import FrameSampler, require_local

    (clips, crops), stride = options.views_to_cut(views), options.stride(sampler, stride)
    require_local(file)
    selection, (model,), _, labels = selection.without_labels([model])
    files = videos_in(file)
    if not files:
        raise InputError(f"{file} holds no video and no numbered frames. Name a file, or another folder.")
    run, alone = describe_run("video", effort), files == [file]
    with destination.journal("video", run) as journal:
        ways = selection.but(batch="1").of_one_model([model])

        from framecost.bench.runs.video import Views, video_study

        chosen = Views(FrameSampler(ways[0].frames, sampler, stride, clips), crops)
        study = video_study(
            ways, files, chosen, run, selection.limits, alone=alone, export=options.export_folder(export, ways)
        )
        records = list(destination.measure(study, journal).values())
        printer = destination.json_printer(lambda rows: rows[0].model_dump()) if alone and len(ways) == 1 else None
        destination.deliver(records, journal, labels, printer=printer)
