"""framecost experiment"""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from framecost.cli import options
from framecost.errors import InputError
from framecost.limits import DEFAULT_TIMEOUT_S

if TYPE_CHECKING:
    from framecost.bench.records import Record

NETWORK_SIZE = 48


def experiment(
    name: Annotated[Literal["reversal", "sampling", "position"], Argument(help="The article's experiment.")],
    models: options.Models = None,
    seed: Annotated[int, Option(min=0, max=2**31, help="The same seed gives the same scores.")] = 0,
    frames: options.Frames = None,
    size: Annotated[int | None, Option(min=8, max=512, help=f"For MODELs. [default: {NETWORK_SIZE}]")] = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    threads: options.Threads = None,
    settings: options.Settings = None,
    layout: options.Layout = None,
    temporal: options.Temporal = None,
    insert: options.Insert = None,
    effort: options.Effort = "normal",
    timeout: options.Timeout = DEFAULT_TIMEOUT_S,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    format_name: options.Format = None,
    as_json: options.Json = False,
) -> None:
    """Show what each approach can see, on synthetic clips. `reversal` also takes whole networks."""
    from framecost.bench.store import require_empty, write_records
    from framecost.bench.workers.worker import Limits, start_server
    from framecost.cli.running import describe_run, exit_if_failed, new_folder, present

    names = [*(models or []), *options.inserted(temporal, insert)]
    if names and name != "reversal":
        raise InputError(f"The {name} experiment takes no MODEL. Use `framecost experiment reversal MODEL...`.")
    if not names and any([frames, size, backbone, device, threads, settings, layout]):
        raise InputError("The article's experiments have fixed settings. Name a MODEL, or give only --seed.")
    folder = out or new_folder(name)
    require_empty(folder, overwrite)
    if names:
        start_server([*names, *options.split(backbone)])

    from framecost.bench.describing import resolve
    from framecost.bench.experiments.running import article_records, network_records
    from framecost.bench.planning import Request, plan
    from framecost.cli.output import print_json, progress_bar
    from framecost.reports.experiments import SYNTHETIC
    from framecost.reports.sweep import View

    with progress_bar() as progress:
        if names:
            request = Request(
                frames=frames,
                size=size or NETWORK_SIZE,
                batch=1,
                backbones=options.split(backbone),
                device=device,
                threads=threads,
                options=options.model_options(settings),
                layout=layout,
            )
            cases = plan(resolve(names, request, Limits(timeout)), request)
            run = describe_run("experiment networks", effort)
            records = network_records(cases, seed, run, Limits(timeout), progress)
        else:
            progress("Running", 0)
            records = article_records(name, seed, describe_run(f"experiment {name}", ""))
    write_records(folder, records)
    if as_json:
        print_json([_row(record) for record in records])
    elif not format_name:
        print(SYNTHETIC, end="\n\n")
    present({"": records}, folder, View(), format_name, as_json=False, quiet=as_json)
    exit_if_failed(records)


def _row(record: "Record") -> dict[str, object]:
    score = record.score.model_dump(exclude={"losses"}, exclude_none=True) if record.score else {}
    timing = record.model_dump(include={"latency_ms", "interval_ms", "flow_ms", "macs", "error"}, exclude_none=True)
    return {"name": record.model, "accuracy": None} | score | timing
