"""Advise on a model that has rejected its input: say what it was given, and look for flags under which it runs.

An entry's `origin` is "ours", "zoo" or "user". A user's "block" is a temporal layer that is inserted into a backbone of
ours. A workload's `own_inputs` are inputs that the user's factory returned with its module, and its `plain` call is
that of the unoptimised module. A "layout" is the order of a clip's axes, such as "BCTHW".
"""

import time
from contextlib import suppress
from typing import Any

from framecost.bench.counting.counter import count_shapes
from framecost.bench.records.case import Case
from framecost.bench.workload.build import Workload, build_shapes
from framecost.bench.workload.expected_layout import require_expected_layout
from framecost.models.layouts import FIVE_AXES, FOLDED, TOKEN_LAYOUTS
from framecost.models.registry import lookup

# When a model rejects its clip, other clips are tried for this many seconds. They have the frame sizes and the
# numbers of frames below, where None keeps the case's own.
_CLIP_SEARCH_S = 5
_USUAL_SIZES = (None, 224, 256, 160, 128, 64, 32)
_USUAL_FRAMES = (None, 16, 32)


def describe_inputs(case: Case, workload: Workload) -> tuple[str, str]:
    """For an error message: say what the model was given, and how the user can change that."""
    entry = lookup(case.model)
    shapes = " and ".join(" x ".join(map(str, tensor.shape)) for tensor in workload.plain.tensors())
    if workload.own_inputs:
        return f"its own inputs, {shapes}", "Change them in the factory."
    if entry.origin != "user":
        hint = "Change the clip with --frames or --size."
    elif entry.has_our_backbone:
        hint = "A block is told its width in an argument named `channels`, and --layout orders its axes."
    else:
        hint = "Change the clip with --frames, --size, --channels or --layout."
    return f"a {shapes} clip ({workload.layout})", hint


def _flags_to_try(case: Case) -> list[dict[str, Any]]:
    """List the settings under which a model may take the clip that it rejected, in the order in which to try them."""
    # FIVE_AXES lists the layouts of a clip with five axes. FOLDED has four, with the frames folded into the batch.
    layouts: list[dict[str, Any]] = [{"layout": layout} for layout in (*FIVE_AXES, FOLDED)]
    if lookup(case.model).has_our_backbone:
        # The user's block sits in a backbone of ours. It may be meant for tokens or pooled features, and not for
        # feature maps. In the layouts of such features, B is the batch, C the channels and T the frames.
        on_features = [{"insert": "features", "layout": layout} for layout in ("BCT", "BTC")]
        on_tokens = [{"insert": "blocks", "layout": layout} for layout in TOKEN_LAYOUTS]
        return [*layouts, *on_tokens, *on_features]
    shapes = [{"size": size, "frames": frames} for size in _USUAL_SIZES for frames in _USUAL_FRAMES]
    # The first shape is the case's own, which was rejected. The next two change only its frames, and the three after
    # those have the commonest size, 224.
    likely_shapes = shapes[1:6]
    other_shapes = shapes[6:]
    # Grey frames have one channel, and optical flow has two.
    channels = [{"channels": 1}, {"channels": 2}]
    return [*likely_shapes, *channels, *(layouts if case.layout else ()), *other_shapes]


def _with_flags(case: Case, flags: dict[str, Any]) -> Case:
    """Return the case that the command would have made with these flags. The caller must apply `size` itself."""
    changed = case.but(**{name: value for name, value in flags.items() if name not in ("size", "insert")})
    if "insert" in flags:
        # A block's model is named "PLACE:BLOCK", after the place at which it is inserted.
        _, _, block = case.model.partition(":")
        changed = changed.but(model=f"{flags['insert']}:{block}")
        entry = lookup(changed.model)
        if case.backbone is None or not entry.takes_backbone(case.backbone):
            changed = changed.but(backbone=entry.backbone)
    return changed


def find_working_flags(case: Case) -> str | None:
    """Try the usual inputs on shapes alone, for a few seconds, and name the first that the model takes."""
    deadline = time.monotonic() + _CLIP_SEARCH_S
    for settings in _flags_to_try(case):
        if time.monotonic() >= deadline:
            break
        flags = {name: value for name, value in settings.items() if value is not None}
        candidate = _with_flags(case, flags)
        with suppress(Exception, SystemExit):
            candidate = candidate.resized(flags.get("size", case.given_size()))
            workload = build_shapes(candidate)
            count_shapes(workload.call(), case.device, train=case.mode == "train")
            require_expected_layout(candidate, workload)
            command_line = " ".join(f"--{name} {value}" for name, value in flags.items())
            return f"It runs with `{command_line}`."
    return None
