"""framecost video"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from framecost.cli import options
from framecost.errors import InputError
from framecost.limits import DEFAULT_TIMEOUT_S, MOST_CLIPS


def video(
    file: Annotated[Path, Argument(help="A video, a folder of numbered frames, or a folder of videos.")],
    model: Annotated[str, Option(metavar="MODEL", help=options.FORMS)],
    sampler: Annotated[Literal["dense", "segments"], Option(help="Nearby frames, or one from each segment.")] = "dense",
    frames: options.Frames = None,
    stride: Annotated[int | None, Option(min=1, max=10**6, help="Between a dense clip's frames. [default: 1]")] = None,
    views: options.Views = "1x1",
    flow: options.Flow = None,
    size: options.Size = None,
    patches: options.Patches = None,
    classes: options.Classes = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    threads: options.Threads = None,
    dtype: options.Dtype = "float32",
    optimize: options.Optimize = "none",
    settings: options.Settings = None,
    layout: options.Layout = None,
    effort: options.Effort = "normal",
    timeout: options.Timeout = DEFAULT_TIMEOUT_S,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    format_name: options.Format = None,
    as_json: options.Json = False,
) -> None:
    """Time a real video from its file to the model's answer, stage by stage."""
    from framecost.bench.store import require_empty, write_records
    from framecost.bench.video.folders import videos_in
    from framecost.bench.video.reading import Sampler, require_local
    from framecost.bench.workers.worker import Limits, start_server
    from framecost.cli.running import describe_run, exit_if_failed, in_worker, new_folder, only_case, present
    from framecost.sampling import CROP_COUNTS

    clips, crops = options.views(views) or (1, 1)
    if crops not in CROP_COUNTS or clips > MOST_CLIPS:
        raise InputError(f"--views takes up to {MOST_CLIPS} clips and 1, 3, 5 or 10 crops, as in --views 10x3.")
    if stride and sampler == "segments":
        raise InputError("Segments divide the whole video, so they have no stride. Leave out --stride.")
    require_local(file)
    files, folder = videos_in(file), out or new_folder("video")
    if not files:
        raise InputError(f"{file} holds no video and no numbered frames. Name a file, or another folder.")
    require_empty(folder, overwrite)
    start_server([model, *options.split(backbone)])
    limits = Limits(timeout)

    from framecost.bench.counting.cases import count_fields
    from framecost.bench.planning import Request
    from framecost.bench.recording import make_record
    from framecost.bench.timing.effort import EFFORTS
    from framecost.bench.video.costing import cost_of_videos
    from framecost.bench.video.pipeline import Views
    from framecost.cli.output import print_json, progress_bar
    from framecost.reports.sweep import View
    from framecost.reports.video import findings

    request = Request(
        frames=frames,
        size=size,
        patches=patches,
        batch=1,
        classes=classes,
        backbones=options.split(backbone),
        device=device,
        threads=threads,
        options=options.model_options(settings),
        layout=layout,
        flow=flow,
    )
    case = only_case([model], request, limits).but(dtype=dtype, optimize=optimize)
    shared = in_worker(count_fields, case, limits)
    shared |= {"views": (clips, crops), "sampler": sampler, "stride": (stride or 1) if sampler == "dense" else None}
    chosen, run = Views(Sampler(case.frames, sampler, stride or 1, clips), crops), describe_run("video", effort)
    records = []
    try:
        with progress_bar() as progress:
            progress("Timing", 0)
            for path, fields in cost_of_videos(
                case, files, chosen, EFFORTS[effort], limits, folder, alone=files == [file]
            ):
                records.append(make_record(case.but(video=str(path)), shared | fields, run))
                progress("Timing", len(records) / len(files))
    finally:
        if records:
            write_records(folder, records)
    if as_json and files == [file]:
        print_json(records[0].model_dump())
    elif not (as_json or format_name):
        print(*findings(records), "", sep="\n")
    present({"": records}, folder, View(), format_name, as_json=as_json, quiet=as_json and files == [file])
    exit_if_failed(records)
