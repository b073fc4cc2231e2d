"""The reference results' exact counts, beside what the code counts today."""

from importlib.metadata import version

import torch
from reference_pages import records_in, stored_runs

from framecost.bench.counting.cases import count_case
from framecost.models.registry import lookup


def is_counted_here(record):
    """A hub model's count needs a download."""
    if not record.macs or record.model.startswith("hf:"):
        return False
    # Another version of a library may build another network.
    library = lookup(record.model).needs
    return not library or record.device == "cpu" or record.machine.versions.get(library) == version(library)


def cases_by_model():
    """Each case once, with its records. Threads change no count."""
    found = {}
    for record in (record for run in stored_runs() for record in records_in(run) if is_counted_here(record)):
        found.setdefault(record.model, {}).setdefault(
            record.case().but(device="cpu", threads=1, runtime="torch"), []
        ).append(record)
    return found


CASES_BY_MODEL = cases_by_model()


def release(text):
    return text.partition("+")[0]


def check_counts(case, records):
    cost = count_case(case)
    for record in records:
        assert (record.params, record.macs) == (cost.params, cost.macs), case
        # A run that only counts has no trace.
        assert record.fvcore_macs == cost.macs or (record.fvcore_macs, record.latency_ms) == (None, None), case
        # Bytes depend on the device and on torch.
        if (record.device, record.runtime) == ("cpu", "torch") and release(record.machine.versions["torch"]) == release(
            torch.__version__
        ):
            assert record.bytes_moved == cost.bytes_moved, case
