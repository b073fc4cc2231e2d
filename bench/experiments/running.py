"""Run an experiment of the article, or score whole networks on the reversal task, and give the scores as records.

The reversal task asks whether a clip of a growing square is played forwards or backwards. A network is not trained for
it. A readout, which is a linear classifier, is fitted to the outputs that the network gives with random weights.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from framecost.bench.experiments import brief_event, reversal, squares
from framecost.bench.experiments.squares import readout_accuracy, reversal_gap, reversed_pairs
from framecost.bench.host.machine import describe_machine, on_one_thread
from framecost.bench.planning.plan import Plan
from framecost.bench.probing.random_weights import with_random_weights
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Score, Scored
from framecost.bench.records.record import Record, Run
from framecost.bench.runs.stages import Untimed
from framecost.bench.runs.study import Study
from framecost.bench.studies.studies import table_stages
from framecost.bench.workers.terms import Limits
from framecost.bench.workload.build import Workload, build, require_reads_clips
from framecost.bench.workload.call import tensors_in
from framecost.errors import InputError, UnsupportedError

# The training set and the test set each have this many clips, and their reversals.
PAIRS = 100
# A network is run on this many clips at a time, unless it brings its own example inputs. It then gets one.
_BATCH = 20
# A readout with more features than training clips would fit noise, so longer outputs are thinned to this many values.
_MOST_FEATURES = 128
# A (1, tokens, width) parameter is taken for a position embedding if it is at least this wide.
_NARROWEST_EMBEDDING = 16
# The task's pixels go from 0 to 1, and those of a normalised clip from about -2 to 2. So the task's pixels are centred
# and multiplied by this.
_CONTRAST = 3.0
# The function of each experiment, and the frames of its clips.
_ARTICLE_EXPERIMENTS = {
    "reversal": (reversal.reversal, reversal.FRAMES),
    "sampling": (brief_event.brief_event, brief_event.FRAMES),
    "position": (reversal.position, reversal.FRAMES),
}


def _output_features(workload: Workload, clips: Tensor, case: Case) -> Tensor:
    """Run the model on the clips, and return a row of its output values for each clip.

    A clip's reversal comes PAIRS clips after it, and the batch size divides PAIRS. So both have the same place in
    batches of the same size. They then go through the same kernels, and are rounded alike.
    """
    _, channels, _, height, width = case.clip_shape()
    # The task's frames have equal sides and a black background, so padding with black fits them to the case's size.
    clips = torch.nn.functional.pad(clips, (0, width - clips.shape[-1], 0, height - clips.shape[-2]))
    rows = []
    for batch in clips.split(1 if workload.own_inputs else _BATCH):
        normalised = _CONTRAST * (batch.expand(-1, channels, -1, -1, -1) - 0.5)
        # This is the model's call with these clips as its input.
        call = workload.feed(normalised)
        outputs = tensors_in(call())
        if not outputs or outputs[0].numel() % len(batch):
            raise InputError("The model returns no tensor with a row for each clip, so nothing can be read out.")
        features = outputs[0].reshape(len(batch), -1)
        step = math.ceil(features.shape[1] / _MOST_FEATURES)
        rows.append(features[:, ::step].cpu())
    return torch.cat(rows)


@torch.no_grad()
def score_network(case: Case, seed: int) -> Scored:
    """Score how well a readout on the network's outputs tells clips from their reversals."""
    require_reads_clips(case)
    workload = build(case.but(device="cpu"))
    if workload.own_inputs and not workload.own_inputs.clip_shape():
        raise UnsupportedError(f"{case.model} brings inputs with no clip, so it cannot be shown the task.")
    # Some initial weights ignore order where trained ones would not: embeddings of zeros, and 2D kernels that are
    # repeated along time. So all weights are drawn at random.
    with with_random_weights(workload.module, seed):
        workload.module.float()
        torch.set_default_dtype(torch.float32)
        torch.manual_seed(seed)
        for parameter in workload.module.parameters():
            # A position embedding is added to the tokens. It has little effect unless it is as large as they are.
            if parameter.dim() == 3 and parameter.shape[0] == 1 and parameter.shape[2] >= _NARROWEST_EMBEDDING:
                parameter.normal_()
        # The task's frames are square, so they take the shorter of the case's height and width.
        train_clips, labels = reversed_pairs(PAIRS, case.frames, min(case.sides()))
        test_clips, _ = reversed_pairs(PAIRS, case.frames, min(case.sides()))
        train = _output_features(workload, train_clips, case)
        test = _output_features(workload, test_clips, case)
    if not (train.isfinite().all() and test.isfinite().all()):
        raise UnsupportedError(f"With random weights, the outputs of {case.model} are not finite.")
    accuracy = readout_accuracy(train, labels, test, labels)
    # The reversal gap is the largest relative difference between the output for a clip and that for its reversal.
    return Scored(score=Score(name=case.model, accuracy=accuracy, reversal_gap=reversal_gap(test), seeds=[seed]))


def article_records(name: str, seed: int, run: Run) -> list[Record]:
    """Run the article's experiment of that name, and return a record for each of its scores.

    `run` describes the command that is running, and is stored in every record.
    """
    experiment, frames = _ARTICLE_EXPERIMENTS[name]
    # The rounding of a sum depends on the number of threads, and a seed should give the same figures on any machine.
    with on_one_thread():
        scores = experiment(seed)
    template = Record(model=name, frames=frames, size=squares.SIZE, machine=describe_machine("cpu"), run=run)
    # `shareable` removes private details, such as paths, from a record.
    return [template.but(model=score.name, score=score).shareable() for score in scores]


def networks_study(cases: Sequence[Case], seed: int, run: Run, limits: Limits) -> Study:
    """Make the study that times whole networks as `framecost table` does, and scores them on the reversal task.

    `limits` bound each worker's time and memory.
    """
    if any(case.frames < 2 for case in cases):
        raise InputError("A clip of one frame is its own reversal. Use --frames 2 or more.")
    job = partial(score_network, seed=seed)
    # A network that cannot be scored fails only its own row, and does not end the command.
    scoring = Untimed(name="score", title="Showing the task", job=job, ends_command=lambda *_: False)
    stages = [*table_stages(run.effort, claims=False), scoring]
    # `Plan.alone` gives the cases no baselines. A stored row is reused only if it has the same `settings`.
    return Study(Plan.alone(cases), stages, run, limits, settings=f"{run.effort} {seed}")
