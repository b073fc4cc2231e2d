"""The page of `framecost profile`: where one model's time and bytes go.

A profile is a list of parts, each of which is one operator's calls in one layer. A ceiling is the highest rate that
the machine was measured to reach: in multiply-accumulates (macs) a second for matrix products, or in bytes for copies.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from framecost.bench.records.profiles import Ceilings, Part, Profile
from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import LATENCY, MACS
from framecost.reports.data.figures import fixed, number, share
from framecost.reports.data.naming import group, row_name
from framecost.reports.data.words import distinct
from framecost.reports.formats.document import MISSING, Columns, Heading, Plot, Report, Table, section, table_of
from framecost.reports.formats.labels import label_points
from framecost.reports.formats.plots import COLOURS, is_narrow, log_log, make_room
from framecost.reports.sections import provenance
from framecost.reports.sections.advice import METHOD as FIXES_METHOD
from framecost.reports.sections.advice import advice_findings, advice_sections, advice_table, best_listing, lines_table
from framecost.reports.sections.page import page
from framecost.reports.sections.syncs import syncs_finding, syncs_table

# The title for each kind of part.
_KIND_TITLES = {
    "arithmetic": "Arithmetic",
    "elementwise": "Elementwise",
    "movement": "Movement",
    "python": "Outside operators",
}
# The slowest layers that are named in the roofline plot, and that are listed in their table.
_LAYERS_IN_PLOT = 5
_LAYERS_IN_TABLE = 10
# The table of modules goes as many levels deep as fit in so many rows, up to the deepest level.
_MOST_MODULES = 24
_DEEPEST_LEVEL = 11
# An operator without macs, or a module without calls, gets a row only if it takes more than this share of the call.
_LEAST_SHARE_FOR_A_ROW = 0.002
# A cause of lost time gets a finding only if it costs more than this share of the call.
_LEAST_SHARE_FOR_A_FINDING = 0.03
# The reader is warned if the sum of the parts differs from the latency by more than this share.
_LARGEST_TRUSTED_REMAINDER = 0.1
_TIMES_WITHHELD = (
    "The times of the operators and layers are withheld, as they do not add up to the call. Other work on the machine "
    "does that, and so does a call too short to profile. Repeat it when the machine is quiet, or on a larger input."
)
_METHOD = (
    "Times by operator come from torch's profiler, in calls that take turns with the unprofiled ones in one process. "
    "Time between operators is net of the profiler's own. The remainder is the unprofiled latency less "
    "the sum of the parts, and is negative where profiling slows the operators. "
    "Elementwise covers normalisation, pooling and reductions. Conversions inside an operator are the copies that "
    "torch's profiler shows there and the reorders that oneDNN logs; other movement inside a kernel is not seen.",
    "The tables show the macs that are performed, which for a fused shift are fewer than the "
    "model's. The share of the ceiling uses the model's.",
    "Bytes are counted at operators, as the sizes of their inputs and outputs. They are not read from hardware "
    "counters. Intensity is macs for each such byte.",
    "The lower bound is derived: each operator takes at least its macs at the matrix-product ceiling, or its bytes at "
    "the copy ceiling if that is longer. It holds for these operators, and fusing them can lower it.",
)


@dataclass(frozen=True)
class Total:
    """The parts that make one row of a table, such as all the parts of a layer."""

    name: str
    parts: Sequence[Part]

    def sum_of(self, field: str) -> float:
        return float(sum(getattr(part, field) for part in self.parts))

    @property
    def ms(self) -> float:
        return self.sum_of("ms")

    @property
    def macs(self) -> float:
        return self.sum_of("macs")

    def gmacs_per_s(self) -> float | None:
        return self.macs / self.ms / 1e6 if self.ms > 0 and self.macs else None

    def intensity(self) -> float | None:
        """The arithmetic intensity: macs for each byte that is read or written."""
        bytes_touched = self.sum_of("bytes_read") + self.sum_of("bytes_written")
        return self.macs / bytes_touched if bytes_touched else None


def _totals(parts: Iterable[Part], name_of: Callable[[Part], str]) -> list[Total]:
    """Add up the parts that have the same name."""
    return [Total(name, members) for name, members in group(parts, name_of).items()]


def _slowest_first(totals: Iterable[Total]) -> list[Total]:
    return sorted(totals, key=lambda total: -total.ms)


def _totals_by_kind(profile: Profile) -> dict[str, Total]:
    totals = {}
    for kind, title in _KIND_TITLES.items():
        totals[kind] = Total(title, [part for part in profile.parts if part.kind == kind])
    return totals


def _latency_ms(record: Record) -> float:
    """The time of a call without the profiler, which every record with a profile has."""
    assert record.latency_ms is not None
    return record.latency_ms


def _are_times_withheld(record: Record) -> bool:
    """Whether other work disturbed the profile so much that its parts do not add up to the call."""
    assert record.profile is not None
    misses_latency = abs(record.profile.remainder_ms) > _LARGEST_TRUSTED_REMAINDER * _latency_ms(record)
    # On a GPU the remainder is the wait for Python's launches, and may well be large.
    is_off = misses_latency and (record.device == "cpu" or record.profile.remainder_ms < 0)
    largest_kind_ms = max(total.ms for total in _totals_by_kind(record.profile).values())
    # A kind of work that takes clearly longer than the whole call is wrong, whether or not other work was noticed.
    return is_off and (bool(record.busy) or largest_kind_ms > (1 + _LARGEST_TRUSTED_REMAINDER) * _latency_ms(record))


def _draw_roofline(record: Record, ceilings: Ceilings, layers: Sequence[Total], figure: Figure) -> None:
    """Plot each layer's rate against its intensity, under the ceilings. The slowest layer comes first in `layers`."""
    make_room(figure, 24)
    axes = figure.subplots()
    intensities = np.array([layer.intensity() for layer in layers])
    macs = np.array([layer.macs for layer in layers])
    times_ms = np.array([layer.ms for layer in layers])
    rates = macs / times_ms / 1e6

    # A ceiling rises with the intensity while the bandwidth limits it, and is flat from its ridge point on.
    peak_rate = ceilings.gmacs_per_s[record.product_type()]
    ridges = [peak_rate / ceilings.cached_gb_per_s, peak_rate / ceilings.memory_gb_per_s]
    left_edge = min(intensities.min(), *ridges) / 2
    right_edge = max(intensities.max(), *ridges) * 2
    corners = np.unique([left_edge, *ridges, right_edge])
    lines = [("in cache", ceilings.cached_gb_per_s, "-"), ("out of cache", ceilings.memory_gb_per_s, "--")]
    for name, bandwidth, style in lines:
        ceiling = np.minimum(peak_rate, corners * bandwidth)
        axes.plot(corners, ceiling, style, color="black", lw=1, label=f"Ceiling, {name}")

    areas = 12 + 150 * times_ms / times_ms.max()
    if is_narrow(figure):
        areas /= 2
    colours = [COLOURS["blue" if index < _LAYERS_IN_PLOT else "grey"] for index in range(len(layers))]
    # The points are drawn in reverse, so that the slowest layers lie on top.
    axes.scatter(intensities[::-1], rates[::-1], areas[::-1], colours[::-1], alpha=0.7, lw=0)
    log_log(axes, "Macs for each byte read or written (counted)", "GMAC/s (measured)")
    figure.legend(loc="outside upper center", ncols=2)

    labels = []
    for index, layer in enumerate(layers[:_LAYERS_IN_PLOT]):
        short_name = ".".join(layer.name.split(".")[-3:])
        labels.append((intensities[index], rates[index], short_name))
    label_points(figure, axes, labels)


def _roofline(record: Record, ceilings: Ceilings, layers: Sequence[Total]) -> list[Plot]:
    """The roofline plot. Its axes are logarithmic, so it shows only layers with macs, bytes and time."""
    shown = [layer for layer in layers if layer.ms and layer.intensity()]
    if not shown or _are_times_withheld(record):
        return []
    caption = "Each point is a layer that has macs, and its area shows its time. The slowest are named."
    return [Plot("roofline", "Roofline of the layers", partial(_draw_roofline, record, ceilings, shown), caption)]


def _count_cell(field: str, unit: float, row: Total) -> str:
    """A row's macs or bytes. A row that holds only time between or inside operators has no counts."""
    has_counts = row.sum_of("calls") or row.macs
    return number(row.sum_of(field), unit) if has_counts else MISSING


def _totals_table(name: str, first_header: str, rows: Sequence[Total], record: Record, caption: str = "") -> Table:
    columns: Columns[Total] = {first_header: lambda row: row.name}
    if name == "operators":
        columns["Class"] = lambda row: distinct((part.kind for part in row.parts), "/")
    columns |= {
        "Time (ms)": lambda row: number(round(row.ms, 6)),
        "Share": lambda row: figures.share_of_call(row.ms / _latency_ms(record)),
        "GMACs": partial(_count_cell, "macs", 1e9),
        "Read (MB)": partial(_count_cell, "bytes_read", 1e6),
        "Written (MB)": partial(_count_cell, "bytes_written", 1e6),
        "Macs/byte": lambda row: number(row.intensity()),
        "GMAC/s": lambda row: number(row.gmacs_per_s()),
    }
    if _are_times_withheld(record):
        columns |= dict.fromkeys(["Time (ms)", "Share", "GMAC/s"], lambda row: cells.WITHHELD)
    return table_of(name, rows, columns, caption)


def _kinds_table(record: Record, profile: Profile) -> Table:
    """A row for each kind of part, one for the time that the parts do not explain, and one for the whole call."""
    remainder = Total("Remainder", [Part(layer="", operator="", kind="python", ms=profile.remainder_ms)])
    whole = Total("Unprofiled call", [*profile.parts, *remainder.parts])
    caption = f"{row_name(record)}, measured: {provenance.conditions([record])}."
    return _totals_table("classes", "Class", [*_totals_by_kind(profile).values(), remainder, whole], record, caption)


def _operators_table(record: Record, profile: Profile) -> Table:
    """A row for each operator that has macs or takes a noticeable time, and one row for all others."""
    least_ms = _LEAST_SHARE_FOR_A_ROW * _latency_ms(record)
    rows = []
    small_parts: list[Part] = []
    for operator in _slowest_first(_totals(profile.parts, lambda part: part.operator.replace("aten::", ""))):
        if operator.ms > least_ms or operator.macs:
            rows.append(operator)
        else:
            small_parts += operator.parts
    if small_parts:
        rows.append(Total("all others", small_parts))
    return _totals_table("operators", "Operator", rows, record)


def _modules_table(record: Record, profile: Profile) -> Table:
    """The profile by module, at the deepest level that still makes a short table."""

    def modules_at(depth: int) -> list[Total]:
        return _totals(profile.parts, lambda part: ".".join(part.layer.split(".")[:depth]) or "(top level)")

    short_depths = [depth for depth in range(1, _DEEPEST_LEVEL + 1) if len(modules_at(depth)) <= _MOST_MODULES]
    modules = modules_at(max(short_depths, default=1))
    least_ms = _LEAST_SHARE_FOR_A_ROW * _latency_ms(record)
    rows = [module for module in modules if module.sum_of("calls") or module.ms > least_ms]
    caption = "A row leaves out the modules that have a row of their own."
    return _totals_table("modules", "Module", rows, record, caption)


def _latency_finding(record: Record, profile: Profile) -> str:
    """Say how long a call takes, and how that compares with the least that the ceilings allow."""
    finding = f"A call takes {LATENCY.figure(record).with_margin('ms')}{cells.flow(record)}."
    if not profile.lower_bound_ms:
        return finding
    finding += (
        f" The lower bound on this machine is {number(profile.lower_bound_ms)} ms, so it takes "
        f"{number(_latency_ms(record) / profile.lower_bound_ms, digits=2)} times that."
    )
    if record.ceiling_share:
        reached = MACS.figure(record).bound() + share(record.ceiling_share)
        finding += f" It reaches {reached} of the matrix-product ceiling."
    return finding


def _causes_of_lost_time(record: Record, profile: Profile) -> list[tuple[float, str]]:
    """The milliseconds that go to anything but macs at the ceiling's rate, each with a sentence for its cause."""
    kinds = _totals_by_kind(profile)
    arithmetic = kinds["arithmetic"]
    ceiling = record.ceiling_gmacs_per_s
    assert ceiling is not None
    ms_at_ceiling = arithmetic.macs / ceiling / 1e6
    rate = arithmetic.macs / arithmetic.ms / 1e6 if arithmetic.ms > 0 else None
    below_ceiling = f"Convolutions and matrix products run at {number(rate)} of a possible {number(ceiling)} GMAC/s"
    copying = "Data is copied or converted between layouts"
    if record.conversion_ms:
        copying += f", {number(record.conversion_ms)} ms of that inside convolutions and products"
    causes = [
        (arithmetic.ms - ms_at_ceiling, below_ceiling),
        (kinds["movement"].ms, copying),
        (kinds["elementwise"].ms, "Elementwise operators pass over memory and add no macs"),
        (kinds["python"].ms, "Python and other libraries run between the operators"),
    ]
    if record.device != "cpu":
        causes.append((profile.remainder_ms, "The GPU waits for Python to launch its kernels, as the batch is small"))
    return causes


def _accuracy_warnings(record: Record, profile: Profile) -> list[str]:
    """Warn if the parts do not add up to the latency."""
    remainder_share = profile.remainder_ms / _latency_ms(record)
    warnings = []
    if round(1 - remainder_share, 2) > 1:
        warnings.append(
            "The profiled calls were slower than the plain ones, so the shares add up to more than the call."
        )
    # On a GPU the remainder is the wait for Python's launches, which has a finding of its own.
    if abs(remainder_share) > _LARGEST_TRUSTED_REMAINDER and record.device == "cpu":
        warnings.append(
            f"The parts miss the unprofiled latency by {share(abs(remainder_share))}, so read them "
            "with care. --effort careful samples for longer."
        )
    return warnings


def _findings(record: Record, profile: Profile, layers: Sequence[Total]) -> list[str]:
    latency_ms = _latency_ms(record)
    findings = [_latency_finding(record, profile)]
    if _are_times_withheld(record):
        return [*findings, _TIMES_WITHHELD]
    for position, (lost_ms, cause) in enumerate(sorted(_causes_of_lost_time(record, profile), reverse=True)):
        if lost_ms > _LEAST_SHARE_FOR_A_FINDING * latency_ms:
            opening = f"What holds it back most: {cause}" if position == 0 else cause
            lost_share = figures.share_of_call(lost_ms / latency_ms)
            # The parts and the whole are timed in different calls, so noise can put a cost a little above the call.
            cost = f"{number(lost_ms)} ms, {lost_share}" if lost_ms <= latency_ms else "about all"
            findings.append(f"{opening}. That costs {cost} of the call.")
    if layers:
        # `bound_ms` is the least time that the ceilings allow.
        worst = max(layers, key=lambda layer: layer.ms - layer.sum_of("bound_ms"))
        findings.append(
            f"The layer furthest from its bound is {worst.name}: {number(worst.ms)} ms against "
            f"{number(worst.sum_of('bound_ms'))}."
        )
    return [*findings, *_accuracy_warnings(record, profile)]


def _ceilings_table(ceilings: Ceilings) -> Table:
    rows = [[f"Matrix product, {dtype}", number(rate), "GMAC/s"] for dtype, rate in ceilings.gmacs_per_s.items()]
    rows.append(["Copy, in cache", number(ceilings.cached_gb_per_s), "GB/s"])
    rows.append(["Copy, out of cache", number(ceilings.memory_gb_per_s), "GB/s"])
    caption = (
        f"Measured with the same threads. A copy counts bytes read plus written. The cache is taken as "
        f"{fixed(ceilings.cache_bytes / 1e6, 0)} MB."
    )
    return Table("ceilings", ["Ceiling", "Rate", "Unit"], rows, caption)


def _transfers_table(profile: Profile) -> Table:
    """The time to copy a clip from the host's memory to a GPU. It has no rows for a profile on the CPU."""
    rows = []
    for transfer in profile.transfers:
        memory = "pinned" if transfer.pinned else "pageable"
        gb_per_s = number(transfer.bytes / transfer.ms, 1e6)
        rows.append([transfer.dtype, memory, number(transfer.bytes, 1e6), number(transfer.ms), gb_per_s])
    return Table("transfers", ["Clip", "Host memory", "MB", "Time (ms)", "GB/s"], rows, "No part of the latency.")


def profile_report(records: Sequence[Record]) -> Report:
    record = records[-1]
    profile = record.profile
    assert profile is not None
    layers = _slowest_first(_totals(profile.parts, lambda part: part.layer or "(top level)"))
    main = _kinds_table(record, profile)
    method = [provenance.counting_method(records), *_METHOD]
    # `lines` has the time of each line of the model's code, and `advice` has the edits that made the call faster.
    if record.lines:
        method.append(FIXES_METHOD)
    syncs = {} if record.syncs_by_line is None else record.syncs_by_line
    body = [
        *advice_sections(record),
        *section("Syncs on a GPU", syncs_table("syncs", record, syncs)),
        Heading("By class of operator"),
        main,
        *_roofline(record, profile.ceilings, layers),
        *section("By operator", _operators_table(record, profile)),
        *section("By module", _modules_table(record, profile)),
        *section("The slowest layers", _totals_table("layers", "Layer", layers[:_LAYERS_IN_TABLE], record)),
        *section("Ceilings", _ceilings_table(profile.ceilings)),
        *section("Host to device", _transfers_table(profile)),
        *provenance.closing_sections(records, method),
    ]
    findings = [*advice_findings(record), *_findings(record, profile, layers)]
    if syncs:
        findings.insert(len(advice_findings(record)), syncs_finding(record, syncs))
    if record.advice:
        screen = advice_table(record)
    elif record.lines:
        screen = lines_table(record)
    else:
        screen = main
    report = page(f"Where the time of {row_name(record)} goes", records, findings, body, main, screen)
    return replace(report, listing=best_listing(record))
