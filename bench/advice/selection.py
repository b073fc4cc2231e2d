"""Which fixes are offered. One process makes a shortlist, and the times of several decide on each fix in it.

An `Advice` has the FILE:LINE to edit in `where`. Its `ratio` is the call's time with the fix over its time without.
"""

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
TOGETHER = AdviceId(fix="all together", key="", what="")


def rejection_note(fix: str, location: str | None, reason: str) -> str:
    """The report's sentence on a fix that was tried and is not offered."""
    subject = f"{fix.capitalize()} at {location}" if location else fix.capitalize()
    return f"{subject}: {reason}."


def saves_enough(advice: Advice) -> bool:
    return advice.ratio <= 1 - _MIN_GAIN


def shortlist(timed: Mapping[AdviceId, Advice]) -> tuple[list[AdviceId], list[str]]:
    """Choose the advice that is worth timing in other processes. Of several alternatives, that is the fastest.

    Returns the chosen ids with the largest gain first, and a note on each fix that saves too little.
    """
    fastest: dict[tuple[str, str], AdviceId] = {}
    for advice_id in sorted(timed, key=lambda advice_id: timed[advice_id].ratio):
        fastest.setdefault((advice_id.fix, advice_id.key), advice_id)
    chosen = [advice_id for advice_id in fastest.values() if saves_enough(timed[advice_id])]
    others = [timed[advice_id] for advice_id in fastest.values() if advice_id not in chosen]
    return chosen, [rejection_note(advice.fix, advice.where, "no sure gain") for advice in others]


def keep_sure_gains(timed: Mapping[AdviceId, Advice]) -> tuple[dict[AdviceId, Advice], list[str]]:
    """Keep the advice that saves enough time, and whose ratio of times has an interval wholly below 1.

    Returns the kept advice in its given order, and a note on each piece that failed.
    """
    kept = {}
    notes = []
    for advice_id, advice in timed.items():
        _, upper_bound = advice.interval
        if upper_bound < 1 and saves_enough(advice):
            kept[advice_id] = advice
        else:
            notes.append(rejection_note(advice.fix, advice.where, "no sure gain in other processes"))
    return kept, notes
