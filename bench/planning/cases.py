"""Turn the settings that were asked for into cases, and refuse wrong ones before any work starts.

An entry's `parameters` are all the arguments of the function that builds its model. Its `options` are those other than
frames, size, classes and backbone, which are the `SHARED_SETTINGS`. Its `origin` is "ours", "zoo" or "user". An entry
that `is_graph` is an ONNX file, and one that `is_quantised` is in int8 already. `lookup` finds an entry by its name.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

from framecost.axes import AXES
from framecost.bench.host.devices import resolve_device
from framecost.bench.host.machine import default_threads
from framecost.bench.planning.option_values import value_for
from framecost.bench.records.case import PATCH_SIDE, PRETRAINED, Case, Size
from framecost.errors import InputError, missing_extra, suggest
from framecost.home import expand_home
from framecost.models.backbones.catalog import family
from framecost.models.entry import SHARED_SETTINGS, Entry
from framecost.models.layouts import layout_named
from framecost.models.registry import is_outside, lookup

# The names that count as axes. --patches is another way to give the size, so a case has no field for it.
_AXIS_NAMES = {*Case.model_fields, "patches"}
# In a dictionary by model, this is the key for a value of --layout or --weights that names no model.
_ALL_MODELS = ""


@dataclass(frozen=True)
class Request:
    """The settings that were asked for. None leaves each model its default."""

    frames: int | None = None
    size: Size | None = None
    channels: int | None = None
    # The number of patches in a frame, which is another way to give the size.
    patches: int | None = None
    batch: int | None = None
    classes: int | None = None
    backbones: Sequence[str] = ()
    # A preset's backbones, for the families that `backbones` does not name. A backbone's family is convolutional,
    # attention, or other if framecost does not know it.
    default_backbones: Sequence[str] = ()
    device: str | None = None
    threads: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    # A layout is the order of an input's axes. Each is LAYOUT or MODEL=LAYOUT, where MODEL may name the baseline too.
    layouts: Sequence[str] = ()
    # Each is FILE, `pretrained`, MODEL=FILE or MODEL=pretrained.
    weights: Sequence[str] = ()
    baseline: str | None = None
    # The path of a video from which the clips are cut.
    video: str | None = None
    # The method that computes optical flow, for a model that takes flow as an input.
    flow: str | None = None

    def applicable_to(self, entry: Entry) -> "Request":
        """The request without the settings that this entry does not take."""
        return replace(
            self,
            options={key: value for key, value in self.options.items() if key in entry.options},
            backbones=self.backbones if "backbone" in entry.parameters else (),
            classes=self.classes if "classes" in entry.parameters else None,
            layouts=[layout] if (layout := self.layout_of(entry)) else (),
            weights=(),
        )

    def layout_of(self, entry: Entry) -> str | None:
        """The layout that was asked for this model by name, or else for all of the user's models."""
        layouts = {}
        for text in self.layouts:
            model, _, layout = text.rpartition("=")
            layouts[model.strip()] = layout.strip()
        name = layouts.get(entry.name, layouts.get(_ALL_MODELS))
        # `layout_named` checks the name, and gives its standard spelling.
        return layout_named(name) if name is not None and entry.origin == "user" else None


def _weights_as_given(models: Sequence[str], texts: Sequence[str]) -> dict[str, str]:
    """Read the values of --weights, each of which is FILE or MODEL=FILE."""
    files: dict[str, str] = {}
    for text in texts:
        # Training tools put = into file names, as in epoch=9.ckpt, so the text is split only after a model's name.
        model = next((model for model in models if text.startswith(f"{model}=")), _ALL_MODELS)
        file = text.removeprefix(f"{model}=") if model else text
        if file != PRETRAINED and not expand_home(file).exists():
            advice = "Name a checkpoint."
            if not model and (prefix := text.rpartition("=")[0]):
                advice = f"If {prefix!r} is a model, it is none of these. {suggest(prefix, models)}"
            raise InputError(f"--weights: there is no file {file}. {advice}")
        if files.setdefault(model, file) != file:
            raise InputError(
                f"--weights gives {model or 'all models'} two files. Write `--weights MODEL=FILE` for each."
            )
    return files


def _weights(entries: Sequence[Entry], texts: Sequence[str]) -> dict[str, str]:
    """Each model's weights: those that were given for it by name, or else those that were given for all."""
    given = _weights_as_given([entry.name for entry in entries], texts)
    chosen = {}
    for entry in entries:
        file = given.get(entry.name)
        if file is None and not entry.is_graph:
            file = given.get(_ALL_MODELS)
        if not file:
            continue
        # Only a Hugging Face model, whose name starts with hf:, can load trained weights without being given a file.
        if file == PRETRAINED and not entry.pretrained:
            raise InputError(
                f"{entry.name} has no weights of its own; only hf: models do. Give `--weights {entry.name}=FILE`."
            )
        if entry.is_graph:
            raise InputError(f"{entry.name} holds its weights. Leave out --weights for it.")
        chosen[entry.name] = file
    return chosen


def with_applicable_settings(case: Case) -> Case:
    """The case as it can run, without the settings that cannot act on it.

    An ONNX file runs in ONNX Runtime and in its own precision, and only torch has optimizations. An axis goes back to
    its default if it applies only to another --mode, or only to models of another kind.
    """
    if case.runtime == "torch" and lookup(case.model).is_graph:
        case = case.but(runtime="onnxruntime")
    if case.dtype == "float32" and lookup(case.model).is_quantised:
        case = case.but(dtype="int8")
    for name, axis in AXES.items():
        # An axis with a `mode` acts only in that mode. One with `is_for` acts only on the few models whose entries list
        # it in `own_axes`.
        if axis.mode not in (None, case.mode) or (axis.is_for and name not in lookup(case.model).own_axes):
            case = case.but(**{name: Case.model_fields[name].default})
    return case if case.runtime == "torch" else case.but(optimize="none")


def require_runtimes(cases: Iterable[Case]) -> None:
    """Refuse a runtime whose libraries are not installed, as every one of its cases would fail."""
    for runtime in {case.runtime for case in cases} - {"torch"}:
        # A runtime has the name of its library and of the pip extra that installs it. torch's export needs onnxscript.
        for library in (runtime, "onnxscript"):
            if not find_spec(library):
                raise missing_extra(f"`--runtime {runtime}`", library, extra=runtime)


def size_for(patches: int) -> int:
    """The side of a square frame that has so many patches."""
    side = math.isqrt(patches)
    if side * side != patches:
        raise InputError(f"--patches must be a square number. Use {side**2} or {(side + 1) ** 2}.")
    return PATCH_SIDE * side


def vary(case: Case, settings: Mapping[str, Any]) -> Case:
    """The case with other axes or options. A name that is both an option and an axis means the option."""
    entry = lookup(case.model)
    options = {key: value for key, value in settings.items() if key in entry.options or key not in _AXIS_NAMES}
    return with_options(with_axes(case, {k: v for k, v in settings.items() if k not in options}), options)


def with_axes(case: Case, axes: Mapping[str, Any]) -> Case:
    """The case with other values on some axes."""
    changes = {key: value for key, value in axes.items() if key not in ("patches", "size")}
    if "classes" in changes:
        changes["classes"] = classes_for(lookup(case.model), changes["classes"])
    size = size_for(axes["patches"]) if "patches" in axes else axes.get("size")
    return with_applicable_settings(_at_size(case, size).but(**changes))


def _at_size(case: Case, size: Size | None) -> Case:
    """The case at another size, if one is given."""
    entry = lookup(case.model)
    # A factory without a `size` argument may return an input that is not square. Its entry then has a `frame_width`,
    # and its `size` is the height. A size equal to that height keeps that shape. Any other single number is a square.
    if entry.frame_width and size == entry.size and "size" not in entry.parameters:
        return case.resized((entry.size, entry.frame_width))
    return case if size is None else case.resized(size)


def with_options(case: Case, options: Mapping[str, Any]) -> Case:
    """The case with other options. Those at their default are left out, so that equal cases compare equal."""
    entry = lookup(case.model)
    # A value from --set is read as a text or as a number, according to the type of its option.
    given = {k: value_for(entry.parameters[k], v) if k in entry.options else v for k, v in options.items()}
    # `check_options` converts each value to its declared type. `entry.options` maps each option to its default.
    checked = case.options | entry.check_options(given)
    return case.but(options={key: value for key, value in checked.items() if value != entry.options[key]})


def classes_for(entry: Entry, asked: int | None) -> int | None:
    """The number of classes, or None for a model whose builder does not take it."""
    return (asked or entry.classes) if "classes" in entry.parameters else None


def cases_for(entries: Sequence[Entry], request: Request) -> list[Case]:
    """A case for each entry. An option or a backbone goes to the entries that it suits."""
    if request.size and request.patches:
        raise InputError("--size and --patches both set the frame's side. Give one of them.")
    known_options = sorted({key for entry in entries for key in entry.options})
    for key, value in request.options.items():
        if key not in known_options:
            advice = "Leave it out. A factory's options are its own arguments, so you can add it there."
            if key in (*SHARED_SETTINGS, "channels"):
                advice = f"Use --{key} {value} in its place."
            elif known_options and "." not in key:
                advice = suggest(key, known_options)
            raise InputError(f"--set {key} is no option of {_models_in_message(entries)}. {advice}")
    _require_layouts_apply(entries, request)
    if request.classes and not any("classes" in entry.parameters for entry in entries):
        suggestions = (f"Use `--set {key}={request.classes}` in its place." for key in known_options if "class" in key)
        advice = next(suggestions, "Leave it out, or name a factory with a `classes` argument.")
        raise InputError(f"--classes has no effect on {_models_in_message(entries)}. {advice}")
    size = size_for(request.patches) if request.patches else request.size
    has_a_graph = any(entry.is_graph for entry in entries) or (request.baseline or "").lower().endswith(".onnx")
    # An ONNX file runs only on the CPU, so that is then the default for every model.
    device = resolve_device(request.device or ("cpu" if has_a_graph else None))
    backbones: dict[str, str] = {family(name): name for name in request.default_backbones}
    backbones |= _backbone_by_family(entries, request.backbones)
    cases = []
    weights = _weights(entries, request.weights)
    for entry in entries:
        case = Case(
            model=entry.name,
            frames=request.frames or entry.frames,
            size=entry.size,
            frame_width=entry.frame_width,
            channels=request.channels or entry.channels,
            batch=request.batch or entry.batch,
            classes=classes_for(entry, request.classes),
            backbone=backbones.get(family(entry.backbone), entry.backbone) if "backbone" in entry.parameters else None,
            # `own_layout` is any layout that was already found for a user's model.
            layout=request.layout_of(entry) or entry.own_layout,
            weights=weights.get(entry.name),
            device=device,
            threads=request.threads or default_threads(),
            video=request.video,
            flow=request.flow,
        )
        cases.append(vary(_at_size(case, size), {k: v for k, v in request.options.items() if k in entry.options}))
    return cases


def _require_layouts_apply(entries: Sequence[Entry], request: Request) -> None:
    """Refuse a --layout that reaches none of the user's own models."""
    users_models = [entry.name for entry in entries if entry.origin == "user"]
    users_models += [request.baseline] if request.baseline and is_outside(request.baseline) else []
    if request.layouts and not users_models:
        raise InputError("--layout is for your own factories and blocks; other models know theirs. Leave it out.")
    for model in (text.rpartition("=")[0].strip() for text in request.layouts):
        if model and model not in users_models:
            advice = suggest(model, users_models)
            raise InputError(f"--layout names {model!r}, which is none of your models here. {advice}")


def warnings_for_unused_settings(cases: Sequence[Case], request: Request) -> list[str]:
    """A sentence for each setting that was asked for, and that some of the models cannot take."""

    def models(chosen: Iterable[Case]) -> str:
        return ", ".join(dict.fromkeys(case.model for case in chosen))

    warnings = []
    if request.classes and (ignoring := models(case for case in cases if case.classes is None)):
        warnings.append(f"--classes does not reach {ignoring}. Give the factory a `classes` argument, or use --set.")
    on_other_backbones = [case for case in cases if request.backbones and case.backbone not in request.backbones]
    for kept_backbone in dict.fromkeys(case.backbone for case in on_other_backbones):
        names = models(case for case in on_other_backbones if case.backbone == kept_backbone)
        advice = "for lack of a choice of one."
        if kept_backbone:
            advice = f"left on {kept_backbone}. Name one backbone of each family."
        # A name with "residual:" is a module of the user's that was put into a ResNet's residual blocks.
        advice += " `--insert blocks` puts a block into a ViT." if "residual:" in names else ""
        warnings.append(f"`--backbone {','.join(request.backbones)}` does not reach {names}, {advice}")
    for key in request.options:
        with_option = [case for case in cases if key in lookup(case.model).options]
        warnings += [f"--set {key} reaches only {models(with_option)}."] if len(with_option) < len(cases) else []
    return warnings


def _backbone_by_family(entries: Sequence[Entry], names: Sequence[str]) -> dict[str, str]:
    """The backbone to use in place of each family's default."""
    chosen: dict[str, str] = {family(name): name for name in names}
    if len(chosen) < len(set(names)):
        raise InputError("A table takes one backbone of each family, as in `--backbone resnet50,vit-b16`.")
    families_of_entries = {family(entry.backbone) for entry in entries if "backbone" in entry.parameters}
    if names and not families_of_entries:
        raise InputError(f"There is no choice of backbone in {_models_in_message(entries)}. Leave out --backbone.")
    if not names:
        return {}
    # A factory with a backbone of no known family gets the first of `names`. If no model is of a family that was named,
    # every model gets the first of `names`.
    return {"other": names[0]} | (
        chosen if families_of_entries & set(chosen) else dict.fromkeys(families_of_entries, names[0])
    )


def _models_in_message(entries: Sequence[Entry]) -> str:
    """What a message calls the models."""
    return entries[0].name if len(entries) == 1 else "these models"
