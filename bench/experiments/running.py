"""Run a task of the article, or show the reversal task to whole networks, and give the scores as records."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from framecost.bench.experiments import brief_event, reversal, squares
from framecost.bench.experiments.squares import readout_accuracy, reversal_gap, reversed_pairs
from framecost.bench.host.machine import describe_machine, on_one_thread
from framecost.bench.planning.plan import Plan
from framecost.bench.probing.float64 import rerandomised
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Score, Scored
from framecost.bench.records.record import Record, Run
from framecost.bench.runs.stages import Untimed
from framecost.bench.runs.study import Study
from framecost.bench.studies.studies import table_stages
from framecost.bench.workers.terms import Limits
from framecost.bench.workload.build import Workload, build
from framecost.bench.workload.call import tensors_in
from framecost.errors import InputError, UnsupportedError

PAIRS = 100
_AT_ONCE, _MOST_FEATURES, _NARROWEST_EMBEDDING = 20, 128, 16
# Black to white is about -2 to 2 in a normalised clip.
_CONTRAST = 3.0
_ARTICLE = {
    "reversal": (reversal.reversal, reversal.FRAMES),
    "sampling": (brief_event.brief_event, brief_event.FRAMES),
    "position": (reversal.position, reversal.FRAMES),
}


def _outputs(workload: Workload, clips: Tensor, case: Case) -> Tensor:
    """Run the clips. They and their reversals go in batches of the same size, and so through the same kernels."""
    rows, (_, channels, _, height, width) = [], case.clip_shape()
    # The task's frames are square, and black around the moving shape.
    clips = torch.nn.functional.pad(clips, (0, width - clips.shape[-1], 0, height - clips.shape[-2]))
    for part in clips.split(1 if workload.own_inputs else _AT_ONCE):
        outputs = tensors_in(workload.feed(_CONTRAST * (part.expand(-1, channels, -1, -1, -1) - 0.5))())
        if not outputs or outputs[0].numel() % len(part):
            raise InputError("The model returns no tensor with a row for each clip, so nothing can be read out.")
        flat = outputs[0].reshape(len(part), -1)
        # With more features than clips, a readout would fit noise.
        rows.append(flat[:, :: -(-flat.shape[1] // _MOST_FEATURES)].cpu())
    return torch.cat(rows)


@torch.no_grad()
def score_network(case: Case, seed: int) -> Scored:
    workload = build(case.but(device="cpu"))
    if workload.own_inputs and not workload.own_inputs.clip_shape():
        raise UnsupportedError(f"{case.model} brings inputs with no clip, so it cannot be shown the task.")
    # Zeroed embeddings and inflated kernels are blind to order only until they are trained.
    with rerandomised(workload.module, seed):
        workload.module.float()
        torch.set_default_dtype(torch.float32)
        torch.manual_seed(seed)
        for parameter in workload.module.parameters():
            # A (1, tokens, width) embedding is added to the tokens, and is drowned unless it has their scale.
            if parameter.dim() == 3 and parameter.shape[0] == 1 and parameter.shape[2] >= _NARROWEST_EMBEDDING:
                parameter.normal_()
        (train, labels), (test, _) = (reversed_pairs(PAIRS, case.frames, min(case.sides())) for _ in range(2))
        seen, unseen = _outputs(workload, train, case), _outputs(workload, test, case)
    if not (seen.isfinite().all() and unseen.isfinite().all()):
        raise UnsupportedError(f"With random weights, the outputs of {case.model} are not finite.")
    accuracy = readout_accuracy(seen, labels, unseen, labels)
    return Scored(score=Score(name=case.model, accuracy=accuracy, reversal_gap=reversal_gap(unseen), seeds=[seed]))


def article_records(name: str, seed: int, run: Run) -> list[Record]:
    experiment, frames = _ARTICLE[name]
    # The order of a sum depends on the threads, and a seed should give the same figures on any number of cores.
    with on_one_thread():
        scores = experiment(seed)
    blank = Record(model=name, frames=frames, size=squares.SIZE, machine=describe_machine("cpu"), run=run)
    return [blank.but(model=score.name, score=score).shareable() for score in scores]


def networks_study(cases: Sequence[Case], seed: int, run: Run, limits: Limits) -> Study:
    """Time whole networks as a table does, and then show them the reversal task."""
    if any(case.frames < 2 for case in cases):
        raise InputError("A clip of one frame is its own reversal. Use --frames 2 or more.")
    score = Untimed("score", "Showing the task", partial(score_network, seed=seed), ends_command=lambda *_: False)
    return Study(
        Plan.alone(cases), [*table_stages(run.effort, claims=False), score], run, limits, f"{run.effort} {seed}"
    )
