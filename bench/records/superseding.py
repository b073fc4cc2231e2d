"""When a newer row takes the place of an older one."""

from framecost.bench.records.record import Record

# The efforts, from the least to the most.
EFFORT_NAMES = ("quick", "normal", "careful")


def scope_at_effort(name: str, effort: str) -> dict[str, str]:
    """The scope of a measurement at some effort, such as "time quick" and "time normal" for a normal timing.

    It includes every lower effort, so that a careful row also answers a request for a quick one. These items of a scope
    have no settings, so their values are empty.
    """
    efforts = EFFORT_NAMES[: EFFORT_NAMES.index(effort) + 1]
    return {f"{name} {included}": "" for included in efforts}


def _measurements(record: Record) -> set[str]:
    """The names in a row's scope. A row of an earlier release has no scope, so they are inferred from its figures."""
    if record.scope:
        return set(record.scope)
    # `estimates` are the row's estimates for GPUs that it did not run on.
    names = {f"estimate {estimate.gpu}" for estimate in record.estimates}
    if record.latency_ms is not None and record.run.effort in EFFORT_NAMES:
        names |= scope_at_effort("time", record.run.effort).keys()
    # `order` is a probe's finding on whether the model's output depends on the order of the frames.
    if record.order is not None:
        names.add("order")
    return names


def _same_hardware(new: Record, old: Record) -> bool:
    # On a cluster, the user's name for a kind of node identifies the hardware.
    if new.node or old.node:
        return new.node == old.node
    # Rows from framecost's first release lack `cpu_model`, the processor's family and model numbers. So the machines
    # are also compared without it.
    return old.machine in (new.machine, new.machine.but(cpu_model=None))


def supersedes(new: Record, old: Record) -> bool:
    """Whether `new` is of the same case on the same hardware, and holds every kind of figure that `old` does."""
    # A row's `run` describes the command that made it.
    is_same_case = new.run.kind == old.run.kind == "sweep" and new.case() == old.case() and _same_hardware(new, old)
    # A row's key is a digest of its case, its code and its machine. Rows with different keys are normally unrelated.
    # The exception is a sweep, where a row also replaces one that was measured with older code.
    if not (is_same_case or new.key == old.key):
        return False
    # A failed row has no figures to lose.
    if old.status != "ok":
        return True
    # An old row that was compared with another baseline has a ratio that the new one lacks.
    return new.status == "ok" and old.baseline in (None, new.baseline) and _measurements(old) <= _measurements(new)
