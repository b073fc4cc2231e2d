"""Learn about an outside model in a worker, so that its code never runs in the command's own process.

An outside model is one that is not registered: a user's factory, a zoo's model or an ONNX file. Its entry is made in
the worker, sent back, and registered in the command's process with `remember`. An entry's `parameters` are those of
its builder, the function that makes its model. A `Request` holds the settings that the user asked for.
"""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from framecost.bench.host.user_code import as_input_error
from framecost.bench.planning.cases import Request, cases_for, vary
from framecost.bench.planning.option_values import text_annotation
from framecost.bench.planning.sources import files_used, with_code_digest
from framecost.bench.records.case import Case
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.bench.workers.worker import Worker
from framecost.bench.workload.block_layouts import detect_block_layout
from framecost.bench.workload.expected_layout import expected_layout
from framecost.bench.workload.factories import create
from framecost.errors import InputError
from framecost.models.backbones.catalog import ResNetName, ViTName
from framecost.models.entry import Entry
from framecost.models.protocol import stated_by
from framecost.models.registry import is_outside, lookup, outside_entry, remember, select

# Importing a zoo can take longer than a --timeout that suits the cases.
_IMPORT_TIMEOUT_S = 60
_TRIED_FRAMES = range(3, 65)


@dataclass(frozen=True)
class _LazyBuilder:
    """A builder with its signature at hand, and its code imported only when it is called."""

    model: str
    __signature__: inspect.Signature

    def __call__(self, **settings: Any) -> Any:
        return outside_entry(self.model).build(**settings)


class _DefaultAsText(str):
    """The repr of a parameter's default, in place of an object that may need the user's code to be unpickled."""


def _without_users_objects(parameter: inspect.Parameter) -> inspect.Parameter:
    """The parameter without any object whose unpickling would import the user's code."""
    # A default that is not plain becomes its repr, without any memory address. An annotation is kept if it is a plain
    # type or our list of ResNets or ViTs. Otherwise it only says whether the option takes text.
    plain = parameter.default is parameter.empty or type(parameter.default) in (bool, int, float, str, type(None))
    return parameter.replace(
        default=parameter.default if plain else _DefaultAsText(repr(parameter.default).partition(" at 0x")[0]),
        annotation=parameter.annotation
        if parameter.annotation in (bool, int, float, str, ResNetName, ViTName)
        else text_annotation(parameter) or parameter.empty,
    )


def _load(model: str) -> tuple[Entry, set[Path]]:
    """Import an outside model. Return an entry that can be sent to another process, and the files that were used."""
    with files_used() as files, as_input_error(f"{model} could not be imported"):
        entry = lookup(model)
    signature = inspect.Signature([_without_users_objects(parameter) for parameter in entry.parameters.values()])
    return replace(entry, builder=_LazyBuilder(model, signature)), files


def _settings_from_clip(shape: Sequence[int] | None, case: Case) -> dict[str, Any]:
    """Derive an entry's fields from the shape of the clip that a user's factory returns with its model.

    The clip decides each setting for which the factory has no argument. `shape` is None if its inputs hold no clip.

    The field `case_describes_inputs` says whether the case's settings describe that clip, so that another model can be
    fed the same. `frame_width` is None for square frames.
    """
    if shape is None:
        return {"case_describes_inputs": False}
    entry = lookup(case.model)
    batch, channels, frames, height, width = shape
    fields: dict[str, Any] = {k: v for k, v in {"batch": batch, "frames": frames}.items() if k not in entry.parameters}
    if "size" not in entry.parameters:
        fields |= {"size": height, "frame_width": None if width == height else width}
    # Three channels are the default. `channels_argument` is the factory's argument for their number, if it has one.
    if channels != 3 and not entry.channels_argument:
        fields["channels"] = channels
    _, case_width = case.sides()
    same_width = width == ((fields["frame_width"] or height) if "size" in fields else case_width)
    return fields | {"case_describes_inputs": same_width and channels == fields.get("channels", case.channels or 3)}


def _block_layout(case: Case) -> str | None:
    """Find the layout of a user's block, on a clip that shows its time axis and is short enough to try."""
    frames = case.frames if case.frames in _TRIED_FRAMES else Entry.frames
    network, _ = create(case.but(frames=frames))
    return detect_block_layout(network, frames)


def _build_once(case: Case, variants: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], set[Path]]:
    """Build a user's model. Return the entry's fields that this reveals, and the files that building it uses.

    The fields are its layout, which is the order of its input's axes, its protocol for preparing video, and the shape
    of any inputs of its own. Each of the `variants` is built too, only to find more files.
    """
    fields: dict[str, Any] = {"own_layout": case.layout}
    # A factory that fails here fails again when it is counted, where that is reported.
    with files_used() as files:
        with contextlib.suppress(Exception, SystemExit):
            module, own_inputs = create(case)
            # A module may state in its attributes how its clips are to be cut and normalised.
            fields["protocol"] = stated_by(module)
            with contextlib.suppress(InputError):
                # `expected_layout` gives None if the model needs no other layout than the one that is assumed.
                fields["own_layout"] = layout = case.layout or expected_layout(case, module, own_inputs)
                own_inputs = own_inputs.read_as(layout) if own_inputs and layout else own_inputs
            fields |= _settings_from_clip(own_inputs.clip_shape(), case) if own_inputs else {}
        if case.is_block() and not case.layout:
            with contextlib.suppress(Exception, SystemExit):
                fields["own_layout"] = _block_layout(case)
        # With one frame, all layouts give the same shape. So the layout is found on a longer clip.
        elif case.frames == 1 and not fields["own_layout"]:
            with contextlib.suppress(Exception, SystemExit):
                # `Entry.frames` is the default number of frames.
                longer = case.but(frames=Entry.frames)
                fields["own_layout"] = expected_layout(longer, *create(longer))
        for variant in variants:
            with contextlib.suppress(Exception, SystemExit):
                create(vary(case, variant))
    return fields, files


def resolve(
    patterns: Sequence[str], request: Request, limits: Limits, variants: Sequence[Mapping[str, Any]] = ()
) -> list[Entry]:
    """Find the entries for a command's MODEL arguments. Each of these `patterns` is a model's name or a glob.

    `variants` are other values of a model's options, with which its factory may read other files.
    """
    for model in filter(is_outside, patterns):
        with Worker(threads=1, limits=Limits(timeout_s=max(limits.timeout_s, _IMPORT_TIMEOUT_S))) as worker:
            try:
                entry, files = worker.call(_load, model)
            except CaseFailure as failure:
                # With `bad_input`, the cause is already a whole message for the user.
                raise InputError(failure.cause if failure.bad_input else f"{model}: {failure.cause}") from None
            worker.timeout_s = limits.timeout_s
            with contextlib.suppress(CaseFailure):
                _register_and_inspect(entry, files, request, lambda case: worker.call(_build_once, case, variants))
    return select(patterns)


def resolve_here(pattern: str, request: Request, variants: Sequence[Mapping[str, Any]]) -> list[Entry]:
    """The entries for one MODEL argument, imported in this process, which must be a worker."""
    if is_outside(pattern):
        _register_and_inspect(*_load(pattern), request, lambda case: _build_once(case, variants))
    return select([pattern])


def _register_and_inspect(
    entry: Entry, files: set[Path], request: Request, build_once: Callable[[Case], tuple[dict[str, Any], set[Path]]]
) -> None:
    """Register an entry with a digest of its files.

    A user's model is then built once with `build_once`, and registered again with its layout and the further files that
    it reads.
    """
    remember(with_code_digest(entry, files))
    if entry.origin == "user":
        (case,) = cases_for([entry], request.applicable_to(entry))
        fields, more_files = build_once(case)
        remember(with_code_digest(replace(entry, **fields), files | more_files))
