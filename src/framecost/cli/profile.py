"""framecost profile"""

import sys
from typing import Annotated, Literal

from typer import Option

from framecost.cli import options
from framecost.errors import InputError
from framecost.limits import DEFAULT_TIMEOUT_S

TRACE = "trace.json"


def profile(
    model: options.Model = None,
    frames: options.Frames = None,
    size: options.Size = None,
    patches: options.Patches = None,
    batch: options.Batch = None,
    classes: options.Classes = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    threads: options.Threads = None,
    dtype: options.Dtype = "float32",
    optimize: options.Optimize = "none",
    mode: Annotated[Literal["inference", "stream"], Option(help="A whole clip, or one new frame.")] = "inference",
    settings: options.Settings = None,
    layout: options.Layout = None,
    temporal: options.Temporal = None,
    insert: options.Insert = None,
    trace: Annotated[bool, Option("--trace", help=f"Also write {TRACE} beside the report, for Perfetto.")] = False,
    effort: options.Effort = "normal",
    timeout: options.Timeout = DEFAULT_TIMEOUT_S,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    format_name: options.Format = None,
    as_json: options.Json = False,
) -> None:
    """Show where one model's time and bytes go, and how far it is from the machine's ceilings."""
    from framecost.bench.store import require_empty, write_records
    from framecost.bench.workers.worker import Limits, start_server
    from framecost.cli.running import describe_run, in_worker, new_folder, only_case, present

    if optimize == "compile":
        raise InputError("Compiling fuses the layers, so they cannot be timed apart. Profile --optimize none or tuned.")
    names = options.required([*filter(None, [model]), *options.inserted(temporal, insert)])
    folder = out or new_folder("profile")
    require_empty(folder, overwrite)
    start_server([*names, *options.split(backbone)])
    limits = Limits(timeout)

    from framecost.bench.counting.cases import count_fields
    from framecost.bench.planning import Request
    from framecost.bench.profiling.profiler import profile_fields
    from framecost.bench.recording import make_record
    from framecost.bench.timing.effort import EFFORTS
    from framecost.reports.profile import findings
    from framecost.reports.sweep import View

    request = Request(
        frames=frames,
        size=size,
        patches=patches,
        batch=batch,
        classes=classes,
        backbones=options.split(backbone),
        device=device,
        threads=threads,
        options=options.model_options(settings),
        layout=layout,
    )
    case = only_case(names, request, limits).but(dtype=dtype, optimize=optimize, mode=mode)
    if case.device == "mps":
        raise InputError("torch's profiler does not time MPS kernels. Use --device cpu.")
    fields = in_worker(count_fields, case, limits)
    print("Profiling...", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    fields |= in_worker(profile_fields, case, limits, EFFORTS[effort], folder.absolute() / TRACE if trace else None)
    record = make_record(case, fields, describe_run("profile", effort))
    write_records(folder, [record])
    if record.profile and not (as_json or format_name):
        print(*findings(record, record.profile), "", sep="\n")
    present({"": [record]}, folder, View(), format_name, as_json=as_json)
    if trace:
        print(f"Trace, for ui.perfetto.dev: {folder / TRACE}", file=sys.stderr)
