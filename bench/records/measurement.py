"""What every measurement has in common."""

from typing import Any, Literal, Self

from framecost.bench.records.case import Strict

# The lower and the upper end of a range.
Interval = tuple[float, float]
# The kinds of figures that can be withheld. "device" is the device time, "order" the sensitivity to the order of
# frames, and "field" the receptive field. "flow" is the cost of computing optical flow, which is the motion between
# frames that some models read. "estimates" are those for GPUs that the case did not run on, and "advice" is a profile's
# fixes. "input" means everything that is probed, and appears only in the results of earlier releases.
Doubted = Literal["input", "counts", "latency", "device", "order", "field", "flow", "accuracy", "estimates", "advice"]


class Measurement(Strict):
    """What a stage adds to a record. `doubts` say why a figure is withheld."""

    # Warnings about the case, such as that a side measurement failed.
    notes: list[str] = []
    doubts: dict[Doubted, str] = {}

    def adding(self, *others: "Measurement") -> Self:
        """A copy with the fields that were set in the others. Notes and doubts accumulate, and the rest is replaced."""
        changes = {}
        notes = list(self.notes)
        doubts = dict(self.doubts)
        for other in others:
            for name in other.model_fields_set:
                changes[name] = getattr(other, name)
            notes += other.notes
            doubts |= other.doubts
        changes["notes"] = list(dict.fromkeys(notes))
        changes["doubts"] = doubts
        return self.but(**changes)

    def call_times_scaled(self, factor: float) -> dict[str, Any]:
        """New values for the fields that come from the timed calls, as if each call took `factor` times as long.

        A subclass that has such fields adds them here, and in `call_times_withheld`.
        """
        return {}

    def call_times_withheld(self) -> dict[str, Any]:
        """New values for the fields that come from the timed calls, for when the calls' time is withheld."""
        return {}
