"""Check the scores of the synthetic tasks against their controls.

In a synthetic task, a small model is trained to classify generated clips, for example by the direction of motion.

A control here is a model that cannot solve a task by design, and not the case that shows a sweep's drift. If a control
scores well all the same, the task can be solved by a shortcut, and no model's score on it means anything.
"""

from collections.abc import Sequence

from framecost.bench.records.record import Record

# A seed solves a task, or bridges a gap, if it reaches this accuracy.
SOLVED = 0.9
# The most dark frames between the two flashes of the memory task.
LONGEST_GAP = 10
_AVERAGING = ("pool-avg", "attention-space")
# For each task: its controls, and the highest accuracy that is allowed for them.
# The models pool-avg and attention-space average the frames' features, in a ResNet and in a ViT. The model conv1d
# first convolves them over a few neighbouring frames.
# In the first three tasks, the clips come in pairs that have the same frames in another order, and different labels.
# An average is the same for both clips, so pool-avg gets half right. The limit is 0.6 and not 0.5, since rounding
# errors can make its two answers differ.
# A clip of "memory" shows two flashes far apart in time, and its label says whether their colours match. A model that
# only adds up the evidence of each flash can get three of the four combinations right.
CONTROLS = {
    "direction": (_AVERAGING, 0.6),
    "speed": (_AVERAGING, 0.6),
    "order": (_AVERAGING, 0.6),
    "memory": ((*_AVERAGING, "conv1d"), 0.75),
}


def control_failures(records: Sequence[Record]) -> dict[str, str]:
    """For each task whose controls did not fail it as they must, the reason why its scores are withheld."""
    causes = {}
    for task, (models, highest_allowed) in CONTROLS.items():
        # Only a model with its default options serves as a control.
        for control in (record for record in records if record.model in models and not record.options):
            # A score has an accuracy for each seed that was trained. Its `withheld` is a reason for having none.
            score = control.tasks.get(task)
            opening = f"The scores on {task} are withheld, as the control {control.model}"
            if score is None:
                causes[task] = f"{opening} gave no result. Mend its error, and repeat the run with --overwrite."
            elif score.withheld:
                causes[task] = score.withheld
            elif max(score.accuracies) > highest_allowed:
                best = max(score.accuracies)
                causes[task] = (
                    f"{opening} must fail it and scored {best:.0%}. The task has a shortcut: report this bug."
                )
            elif control.model in _AVERAGING and any(gap is not None for gap in score.longest_gaps):
                causes[task] = f"{opening} must bridge no gap and did. The task has a shortcut: report this bug."
    return causes


def with_controls_checked(records: Sequence[Record]) -> list[Record]:
    """Withhold every score of a task whose control did not fail as it must."""
    causes = control_failures(records)

    def checked(record: Record) -> Record:
        withheld = {
            task: score.but(accuracy=None, accuracies=[], longest_gaps=[], withheld=causes[task])
            for task, score in record.tasks.items()
            if task in causes
        }
        return record.but(tasks=record.tasks | withheld)

    return list(map(checked, records))
