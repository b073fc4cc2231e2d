"""What an experiment adds to a record."""

from pydantic import BaseModel


class Score(BaseModel):
    """An experiment's result. What is `printed` is the article's."""

    name: str
    accuracy: float
    seeds: list[int]
    printed_accuracy: float | None = None
    accuracy_range: tuple[float, float] | None = None
    frames_read: int | None = None
    reversal_gap: float | None = None
    loss: float | None = None
    printed_loss: float | None = None
    losses: list[float] = []
