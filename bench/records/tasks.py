"""The scores of the trained tasks, and the check of the controls that must fail them."""

from collections.abc import Sequence

from framecost.bench.records.record import Record

# For each task, the models that cannot solve it, and the most that they can score. Pooling gets one clip of a pair
# right, apart from rounding. Adding up the evidence of two flashes gets at most three clips of four right.
CONTROLS = {
    "direction": (("pool-avg",), 0.6),
    "speed": (("pool-avg",), 0.6),
    "order": (("pool-avg",), 0.6),
    "memory": (("pool-avg", "conv1d"), 0.75),
}


def control_failures(records: Sequence[Record]) -> dict[str, str]:
    """Say for each task why its controls give no reason to trust it, if they do not."""
    causes = {}
    for task, (models, ceiling) in CONTROLS.items():
        for control in (record for record in records if record.model in models and not record.options):
            score = control.tasks.get(task)
            start = f"The scores on {task} are withheld, as the control {control.model}"
            if score is None:
                causes[task] = f"{start} gave no result. Mend its error, and repeat the run with --overwrite."
            elif score.withheld:
                causes[task] = score.withheld
            elif (best := max(score.accuracies)) > ceiling:
                causes[task] = f"{start} must fail it and scored {best:.0%}. The task has a shortcut: report this bug."
    return causes


def with_controls_checked(records: Sequence[Record]) -> list[Record]:
    """Withhold every score of a task whose control did not fail as it must."""
    causes = control_failures(records)

    def checked(record: Record) -> Record:
        withheld = {
            task: score.but(accuracy=None, accuracies=[], withheld=causes[task])
            for task, score in record.tasks.items()
            if task in causes
        }
        return record.but(tasks=record.tasks | withheld)

    return list(map(checked, records))
