"""What every measurement has in common."""

from typing import Any, Literal, Self

from framecost.bench.records.case import Strict

# The lower and the upper end of a range.
Interval = tuple[float, float]
# The kinds of figures that a doubt can withhold. Besides the counts, the latency and the accuracy, they are:
#   "device"     the device time
#   "order"      whether the output depends on the order of the frames
#   "field"      the receptive field, which is how many frames affect one position in time
#   "flow"       the cost of computing optical flow, which is the motion between frames that some models read
#   "estimates"  the estimates for GPUs that the case did not run on
#   "largest_batch" and "most_frames"   those two figures of the estimates
#   "advice"     the fixes that may make the model faster
#   "input"      everything that a probe finds; only the results of earlier releases have this kind
Doubted = Literal[
    "input",
    "counts",
    "latency",
    "device",
    "order",
    "field",
    "flow",
    "accuracy",
    "estimates",
    "largest_batch",
    "most_frames",
    "advice",
]


class Measurement(Strict):
    """What a stage adds to a record. `doubts` say why a figure is withheld."""

    # Warnings about the case, such as that an optional measurement failed.
    notes: list[str] = []
    doubts: dict[Doubted, str] = {}

    def adding(self, *others: "Measurement") -> Self:
        """A copy with every field that was set in `others`. Notes and doubts accumulate. Other fields are replaced."""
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

        A row's times are scaled when it is levelled, for example. A subclass that has such fields overrides this method
        and `call_times_withheld`, to add its own.
        """
        return {}

    def call_times_withheld(self) -> dict[str, Any]:
        """New values for the fields that come from the timed calls, for when a doubt withholds the latency."""
        return {}
