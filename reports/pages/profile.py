"""Where one model's time and bytes go."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from framecost.bench.records.profiles import Ceilings, Part, Profile
from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import LATENCY, MACS
from framecost.reports.data.figures import fixed, number, share
from framecost.reports.data.naming import group, row_name
from framecost.reports.data.words import distinct
from framecost.reports.formats.document import MISSING, Block, Columns, Heading, Plot, Report, Table, section, table_of
from framecost.reports.formats.labels import label_points
from framecost.reports.formats.plots import COLOURS, is_narrow, log_log, make_room
from framecost.reports.sections import provenance
from framecost.reports.sections.advice import METHOD as FIXES
from framecost.reports.sections.advice import advice_findings, advice_sections, advice_table, lines_table
from framecost.reports.sections.page import page

_NAMED = 5
KINDS = {
    "arithmetic": "Arithmetic",
    "elementwise": "Elementwise",
    "movement": "Movement",
    "python": "Outside operators",
}
_MOST_MODULES, _MOST_LAYERS, _LEAST_SHARE = 24, 10, 0.002
METHOD = (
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


def roofline(record: Record, ceilings: Ceilings, layers: Sequence[tuple[str, float, float, float]]) -> list[Plot]:
    """Plot layers against the ceilings. Each is its name, macs a byte, macs and milliseconds, the slowest first."""

    def draw(figure: Figure) -> None:
        make_room(figure, 24)
        axes, peak = figure.subplots(), ceilings.gmacs_per_s[record.product_type()]
        names, *columns = zip(*layers, strict=True)
        intensity, macs, ms = map(np.array, columns)
        rate, area = macs / ms / 1e6, (12 + 150 * ms / ms.max()) / (2 if is_narrow(figure) else 1)
        ridge = peak / ceilings.cached_gb_per_s
        ridges = [ridge, peak / ceilings.memory_gb_per_s]
        span = np.unique([min(intensity.min(), *ridges) / 2, *ridges, max(intensity.max(), *ridges) * 2])
        ceilings_at = {"in cache": (ceilings.cached_gb_per_s, "-"), "out of cache": (ceilings.memory_gb_per_s, "--")}
        for name, (bandwidth, line) in ceilings_at.items():
            axes.plot(span, np.minimum(peak, span * bandwidth), line, color="black", lw=1, label=f"Ceiling, {name}")
        shades = [COLOURS["blue" if index < _NAMED else "grey"] for index in range(len(names))]
        axes.scatter(intensity[::-1], rate[::-1], area[::-1], shades[::-1], alpha=0.7, lw=0)
        log_log(axes, "Macs for each byte read or written (counted)", "GMAC/s (measured)")
        figure.legend(loc="outside upper center", ncols=2)
        slowest = range(min(_NAMED, len(names)))
        label_points(figure, axes, [(intensity[n], rate[n], ".".join(names[n].split(".")[-3:])) for n in slowest])

    caption = "Each point is a layer that has macs, and its area shows its time. The slowest are named."
    return [Plot("roofline", "Roofline of the layers", draw, caption)] if layers else []


@dataclass(frozen=True)
class Total:
    name: str
    parts: Sequence[Part]

    def of(self, field: str) -> float:
        return float(sum(getattr(part, field) for part in self.parts))

    @property
    def ms(self) -> float:
        return self.of("ms")

    def gmacs_per_s(self) -> float | None:
        return self.of("macs") / self.ms / 1e6 if self.ms > 0 and self.of("macs") else None

    def intensity(self) -> float | None:
        touched = self.of("bytes_read") + self.of("bytes_written")
        return self.of("macs") / touched if touched else None


def totals(parts: Iterable[Part], name: Callable[[Part], str]) -> list[Total]:
    return [Total(key, members) for key, members in group(parts, name).items()]


def _longest(parts: Iterable[Part], name: Callable[[Part], str]) -> list[Total]:
    return sorted(totals(parts, name), key=lambda row: -row.ms)


def _kinds(profile: Profile) -> dict[str, Total]:
    return {kind: Total(title, [part for part in profile.parts if part.kind == kind]) for kind, title in KINDS.items()}


def _table(name: str, title: str, rows: Sequence[Total], record: Record, caption: str = "") -> Table:
    def counted(field: str, unit: float) -> Callable[[Total], str]:
        return lambda row: number(row.of(field), unit) if row.of("calls") or row.of("macs") else MISSING

    columns: Columns[Total] = {title: lambda row: row.name}
    if name == "operators":
        columns["Class"] = lambda row: distinct((part.kind for part in row.parts), "/")
    columns |= {
        "Time (ms)": lambda row: number(round(row.ms, 6)),
        "Share": lambda row: figures.share_of_call(row.ms / (record.latency_ms or 1)),
        "GMACs": counted("macs", 1e9),
        "Read (MB)": counted("bytes_read", 1e6),
        "Written (MB)": counted("bytes_written", 1e6),
        "Macs/byte": lambda row: number(row.intensity()),
        "GMAC/s": lambda row: number(row.gmacs_per_s()),
    }
    return table_of(name, rows, columns, caption)


def _by_kind(record: Record, profile: Profile) -> Table:
    rest = Total("Remainder", [Part(layer="", operator="", kind="python", ms=profile.remainder_ms)])
    whole = Total("Unprofiled call", [*profile.parts, *rest.parts])
    caption = f"{row_name(record)}, measured: {provenance.conditions([record])}."
    return _table("classes", "Class", [*_kinds(profile).values(), rest, whole], record, caption)


def _by_operator(record: Record, profile: Profile) -> Table:
    rows = _longest(profile.parts, lambda part: part.operator.replace("aten::", ""))
    large = [row for row in rows if row.ms > _LEAST_SHARE * (record.latency_ms or 0) or row.of("macs")]
    rest = [part for row in rows if row not in large for part in row.parts]
    return _table("operators", "Operator", [*large, *([Total("all others", rest)] if rest else [])], record)


def _by_module(record: Record, profile: Profile) -> Table:
    """The profile by layer, at the deepest level that still makes a short table."""

    def at(depth: int) -> list[Total]:
        return totals(profile.parts, lambda part: ".".join(part.layer.split(".")[:depth]) or "(top level)")

    depth = max(depth for depth in range(1, 12) if depth == 1 or len(at(depth)) <= _MOST_MODULES)
    rows = [row for row in at(depth) if row.of("calls") or row.ms > _LEAST_SHARE * (record.latency_ms or 0)]
    return _table("modules", "Module", rows, record, "A row leaves out the modules that have a row of their own.")


def _findings(record: Record, profile: Profile, layers: Sequence[Total]) -> list[str]:
    latency, ceiling = record.latency_ms or 1, record.ceiling_gmacs_per_s or 1
    kinds = _kinds(profile)
    arithmetic = kinds["arithmetic"]
    found = [f"A call takes {LATENCY.figure(record).with_margin('ms')}{cells.flow(record)}."]
    if profile.lower_bound_ms:
        found[0] += (
            f" The lower bound on this machine is {number(profile.lower_bound_ms)} ms, so it takes "
            f"{number(latency / profile.lower_bound_ms, digits=2)} times that."
        )
        if record.ceiling_share:
            reached = MACS.figure(record).bound() + share(record.ceiling_share)
            found[0] += f" It reaches {reached} of the matrix-product ceiling."
    rate, converting = number(arithmetic.gmacs_per_s() or 0), record.conversion_ms
    hidden = f", {number(converting)} ms of that inside convolutions and products" if converting else ""
    causes = [
        (
            arithmetic.ms - arithmetic.of("macs") / ceiling / 1e6,
            f"Convolutions and matrix products run at {rate} of a possible {number(ceiling)} GMAC/s",
        ),
        (kinds["movement"].ms, f"Data is copied or converted between layouts{hidden}"),
        (kinds["elementwise"].ms, "Elementwise operators pass over memory and add no macs"),
        (kinds["python"].ms, "Python and other libraries run between the operators"),
    ]
    is_on_gpu = record.device != "cpu"
    if is_on_gpu:
        causes.append((profile.remainder_ms, "The GPU waits for Python to launch its kernels, as the batch is small"))
    for position, (lost, cause) in enumerate(sorted(causes, reverse=True)):
        if lost > 0.03 * latency:
            lead = f"What holds it back most: {cause}" if position == 0 else cause
            found.append(f"{lead}. That costs {number(lost)} ms, {figures.share_of_call(lost / latency)} of the call.")
    for worst in sorted(layers, key=lambda row: row.of("bound_ms") - row.ms)[:1]:
        found.append(
            f"The layer furthest from its bound is {worst.name}: {number(worst.ms)} ms against "
            f"{number(worst.of('bound_ms'))}."
        )
    if round(1 - profile.remainder_ms / latency, 2) > 1:
        found.append("The profiled calls were slower than the plain ones, so the shares add up to more than the call.")
    if abs(profile.remainder_ms) > 0.1 * latency and not is_on_gpu:
        found.append(
            f"The parts miss the unprofiled latency by {share(abs(profile.remainder_ms) / latency)}, so read them "
            "with care. --effort careful samples for longer."
        )
    return found


def _ceilings(profile: Profile) -> list[Block]:
    limits = profile.ceilings
    rows = [[f"Matrix product, {dtype}", number(rate), "GMAC/s"] for dtype, rate in limits.gmacs_per_s.items()]
    rows += [["Copy, in cache", number(limits.cached_gb_per_s), "GB/s"]]
    rows += [["Copy, out of cache", number(limits.memory_gb_per_s), "GB/s"]]
    caption = (
        f"Measured with the same threads. A copy counts bytes read plus written. The cache is taken as "
        f"{fixed(limits.cache_bytes / 1e6, 0)} MB."
    )
    sent = [
        [t.dtype, "pinned" if t.pinned else "pageable", number(t.bytes, 1e6), number(t.ms), number(t.bytes / t.ms, 1e6)]
        for t in profile.transfers
    ]
    transfers = Table("transfers", ["Clip", "Host memory", "MB", "Time (ms)", "GB/s"], sent, "No part of the latency.")
    ceilings = Table("ceilings", ["Ceiling", "Rate", "Unit"], rows, caption)
    return [*section("Ceilings", ceilings), *section("Host to device", transfers)]


def profile_report(records: Sequence[Record]) -> Report:
    record = records[-1]
    profile = record.profile
    assert profile is not None
    layers = _longest(profile.parts, lambda part: part.layer or "(top level)")
    points = [(row.name, row.intensity() or 0, row.of("macs"), row.ms) for row in layers if row.of("macs") and row.ms]
    main = _by_kind(record, profile)
    body = [
        *advice_sections(record),
        Heading("By class of operator"),
        main,
        *roofline(record, profile.ceilings, [point for point in points if point[1]]),
        *section("By operator", _by_operator(record, profile)),
        *section("By module", _by_module(record, profile)),
        *section("The slowest layers", _table("layers", "Layer", layers[:_MOST_LAYERS], record)),
        *_ceilings(profile),
        *provenance.closing_sections(
            records, [provenance.counting_method(records), *METHOD, *([FIXES] if record.lines else [])]
        ),
    ]
    found = [*advice_findings(record), *_findings(record, profile, layers)]
    screen = advice_table(record) if record.advice else lines_table(record) if record.lines else main
    return page(f"Where the time of {row_name(record)} goes", records, found, body, main, screen)
