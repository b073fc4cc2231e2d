"""The rule for which fixes are offered. It is applied to one process's times, and later to all processes' times."""

from collections.abc import Mapping
from typing import NamedTuple

from framecost.bench.records.profiles import Advice

# A fix is offered only if it saves at least this share of the call's time.
_MIN_GAIN = 0.02


class AdviceId(NamedTuple):
    """Identifies a piece of advice, so that another process can find the same edits again.

    Pieces with the same `fix` and `key` are alternative edits of the same code.
    """

    # The kind of fix, such as "frame loop".
    fix: str
    # Tells apart the uses of one kind of fix, usually by FILE:LINE. For another runtime, it is the runtime's name.
    key: str
    # The sentence that tells the user what to change.
    what: str


# Stands for all the offered edits, made at once.
TOGETHER = AdviceId("all together", "", "")


def rejection_note(fix: str, location: str | None, reason: str) -> str:
    """The report's sentence on a fix that was tried and is not offered."""
    subject = f"{fix.capitalize()} at {location}" if location else fix.capitalize()
    return f"{subject}: {reason}."


def keep_sure_gains(timed: Mapping[AdviceId, Advice], reason: str) -> tuple[dict[AdviceId, Advice], list[str]]:
    """Keep the advice that saves enough time, and whose ratio of times has an interval wholly below 1.

    Of several alternatives, only the first that passes is kept, and those after it get no note.
    Returns the kept advice in its given order, and a note with the `reason` for each piece that failed.
    """
    kept: dict[AdviceId, Advice] = {}
    notes = []
    for advice_id, advice in timed.items():
        if any((other.fix, other.key) == (advice_id.fix, advice_id.key) for other in kept):
            continue
        _, upper_bound = advice.interval
        if upper_bound < 1 and advice.ratio <= 1 - _MIN_GAIN:
            kept[advice_id] = advice
        else:
            notes.append(rejection_note(advice.fix, advice.where, reason))
    return kept, notes
