"""framecost profile"""

from typing import Annotated, Literal

from typer import Option

from framecost.cli import options
from framecost.cli.options import spread
from framecost.cli.presenting import Destination
from framecost.cli.selection import Selection
from framecost.errors import InputError

TRACE = "trace.json"


@spread("destination")
@spread("selection", without=("video", "flow"))
def profile(
    *,
    models: options.Models = None,
    selection: Selection,
    mode: Annotated[Literal["inference", "stream"], Option(help="A whole clip, or one new frame.")] = "inference",
    trace: Annotated[bool, Option("--trace", help=f"Also write {TRACE} beside the report, for Perfetto.")] = False,
    effort: options.Effort = "normal",
    destination: Destination,
) -> None:
    """Show where one model's time and bytes go."""
    if selection.optimize == "compile":
        raise InputError("Compiling fuses the layers, so they cannot be timed apart. Profile --optimize none or tuned.")
    names, limits = options.required(selection.names(models)), selection.limits
    folder = destination.free_folder("profile")
    case = selection.only_case(names).but(mode=mode)
    if case.device == "mps":
        raise InputError("torch's profiler does not time MPS kernels. Use --device cpu.")

    from framecost.bench.counting.cases import count_fields
    from framecost.bench.profiling.profiler import profile_fields
    from framecost.bench.runs.recording import make_record
    from framecost.bench.timing.rounds import EFFORTS
    from framecost.cli.output import say
    from framecost.cli.running import describe_run, in_worker

    fields = in_worker(count_fields, case, limits)
    say("Profiling...")
    folder.mkdir(parents=True, exist_ok=True)
    fields |= in_worker(profile_fields, case, limits, EFFORTS[effort], folder.absolute() / TRACE if trace else None)
    destination.deliver([make_record(case, fields, describe_run("profile", effort))], folder)
    if trace:
        say(f"Trace, for ui.perfetto.dev: {folder / TRACE}")
