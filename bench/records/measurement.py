"""What every measurement has in common."""

from typing import Any, Literal, Self

from framecost.bench.records.case import Strict

Interval = tuple[float, float]
# The figures that can be withheld. `input` means everything that is probed, and stands only in stored results.
Doubted = Literal["input", "counts", "latency", "order", "field", "flow", "accuracy", "estimates", "advice"]


class Measurement(Strict):
    """What a stage adds to a record. `doubts` say why a figure is withheld."""

    notes: list[str] = []
    doubts: dict[Doubted, str] = {}

    def adding(self, *others: "Measurement") -> Self:
        """A copy with the fields that the others were given. Notes and doubts add up, and the rest is replaced."""
        changes = {name: getattr(each, name) for each in others for name in each.model_fields_set}
        every: list[Measurement] = [self, *others]
        changes["notes"] = list(dict.fromkeys(note for each in every for note in each.notes))
        changes["doubts"] = {figure: why for each in every for figure, why in each.doubts.items()}
        return self.but(**changes)

    def call_times_scaled(self, factor: float) -> dict[str, Any]:
        """The fields that come from the timed calls, as they would be if each call took `factor` times as long."""
        return {}

    def call_times_withheld(self) -> dict[str, Any]:
        """Those fields as they are when the time of the calls is withheld."""
        return {}
