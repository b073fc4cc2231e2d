"""Choose the models and the inputs of each preset, which is a table that --preset names.

The presets "default", "small" and "paper" hold the article's approaches, on different inputs. "modern" holds later
approaches, "published" holds architectures from papers, and "movement" shows the cost of moving data.

A suite's `has_any` says whether the user gave any of the named settings. "patches" is the one that gives the size of a
frame as N, in place of "size".
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from importlib.util import find_spec

from framecost.bench.host.devices import resolve_device
from framecost.bench.optimizations import optimization_named
from framecost.bench.planning.cases import with_options
from framecost.bench.planning.plan import first_request
from framecost.bench.planning.suite import FILL, Suite
from framecost.bench.records.case import Case
from framecost.errors import InputError, how_to_install
from framecost.models.backbones.catalog import family
from framecost.models.claims import ARTICLE_ROWS
from framecost.models.registry import lookup, select

# The side of a frame, in pixels, that papers usually use.
PAPER_SIZE = 224
# torch picks a slow convolution kernel for a batch of one small clip, but not for a batch of two. The frames are made
# smaller to offset the second clip's time.
SMALL_BATCH = 2
SMALL_SIZE = 96
_PAPER_BACKBONES = ["resnet50", "vit-b16"]
# The article's attention models, which the modern preset shows beside the later approaches.
_ARTICLES_ATTENTION = ["attention-space", "attention-joint", "attention-divided"]
_MOVEMENT_MODELS = ["shift", "attention-divided", "conv3d", "fusion-early"]
# The movement preset compares these implementations of the temporal shift, and these shares of shifted channels.
_SHIFT_OPTIONS: dict[str, tuple[object, ...]] = {
    "shift": ("copy", "inplace", "fused"),
    "fraction": (0.125, 0.25, 0.5, 1.0),
}


def backbones_of(preset: str, suite: Suite) -> list[str]:
    """The backbones that a preset uses in place of the models' defaults."""
    if preset in ("default", "modern") and _is_gpu_preset(suite):
        return _PAPER_BACKBONES
    return {"paper": _PAPER_BACKBONES, "movement": ["resnet50"]}.get(preset, [])


def _is_gpu_preset(suite: Suite) -> bool:
    """Whether the table is of a preset's own models, on an NVIDIA GPU."""
    # `first_request` holds the first value of each of the suite's axes.
    return not suite.has_any("models") and resolve_device(first_request(suite).device) == "cuda"


def _with_gpu_defaults(suite: Suite, preset: str) -> Suite:
    """Give the suite the settings at which a GPU is used in practice, where it has none of its own.

    On one small clip in float32, a GPU mostly waits for Python, and its times say little about the models.
    """
    # With "tuned", cuDNN tries its algorithms for each convolution and keeps the fastest.
    defaults: dict[str, object] = {"cudnn": "tuned"}
    if not suite.counts_only:
        # The batch is then found by timing, as one that keeps the device busy.
        defaults["batch"] = FILL
    # An optimization that does not support training does not support autocast either.
    if all(optimization_named(name).trains for name in suite.values_on("optimize")):
        defaults["dtype"] = "autocast"
    if preset in ("default", "modern") and not suite.has_any("patches"):
        defaults["size"] = PAPER_SIZE
    return suite.but(**{key: value for key, value in defaults.items() if not suite.has_any(key)})


def with_preset(suite: Suite, preset: str, warn: Callable[[str], None]) -> Suite:
    """The suite with the preset's input and models, where it names none of its own."""
    if preset == "paper" and not suite.has_any("size", "patches"):
        suite = suite.but(size=PAPER_SIZE)
    if preset in ("default", "small", "modern") and not suite.has_any("size", "patches", "batch", "models"):
        if not _is_gpu_preset(suite):
            suite = suite.but(size=SMALL_SIZE, batch=SMALL_BATCH)
        elif preset == "small":
            suite = suite.but(size=SMALL_SIZE)
    if _is_gpu_preset(suite):
        suite = _with_gpu_defaults(suite, preset)
    return suite if suite.models else suite.but(models=preset_models(preset, suite.values_on("backbone"), warn))


def preset_models(preset: str, backbones: Sequence[str], warn: Callable[[str], None]) -> list[str]:
    """The names of a preset's models, without those that cannot be built here or on these backbones."""
    if preset == "movement":
        return _MOVEMENT_MODELS
    # `select` finds registered entries by name, and "*" gives all of them. ARTICLE_ROWS names the article's approaches,
    # which go first. An entry has a `publication` if it is an architecture from a paper.
    if preset == "modern":
        entries = select(_ARTICLES_ATTENTION) + [entry for entry in select(["*"]) if entry.is_modern]
    else:
        entries = [
            entry
            for entry in select([*ARTICLE_ROWS, "*"])
            if bool(entry.publication) == (preset == "published") and not entry.is_modern
        ]
    # `needs` names a library that the model is built with.
    if missing := [entry for entry in entries if entry.needs and not find_spec(entry.needs)]:
        names = ", ".join(entry.name for entry in missing)
        warn(f"Left out, as their libraries are not installed: {names}. {how_to_install(extra='zoo')}")
        entries = [entry for entry in entries if entry not in missing]
    for backbone in backbones:
        unfit = [
            entry
            for entry in entries
            # A backbone replaces only those of its own family, convolutional or attention. The family of an unknown
            # backbone is "other".
            if family(entry.backbone) == family(backbone) != "other" and not entry.takes_backbone(backbone)
        ]
        if unfit:
            warn(f"Left out, as they cannot take {backbone}: {', '.join(entry.name for entry in unfit)}.")
            entries = [entry for entry in entries if entry not in unfit]
    return [entry.name for entry in entries]


def _variants(case: Case, fixed: Collection[str]) -> list[Case]:
    """The case at every combination of those `_SHIFT_OPTIONS` that its model has, and that are not in `fixed`."""
    axes = {
        key: values for key, values in _SHIFT_OPTIONS.items() if key in lookup(case.model).options and key not in fixed
    }
    return [with_options(case, dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]


def shift_variants(cases: Sequence[Case], fixed: Collection[str]) -> tuple[list[Case], list[Case]]:
    """Vary each case that has a temporal shift over `_SHIFT_OPTIONS`, except the options named in `fixed`.

    Return two lists: all the cases, and those among them to which the fused shift was given here. Not every backbone
    supports the fused shift, so the caller lets those cases be unsupported.
    """
    if any(case.runtime != "torch" for case in cases):
        raise InputError("An export has one form of the shift, and this preset compares three. Leave out --runtime.")
    # An optimization that hides the bytes moved also replaces the shifts with code of its own.
    if not optimization_named(cases[0].optimize).shows_bytes:
        raise InputError(
            f"The {cases[0].optimize} path replaces the shifts that this preset compares. Leave out --optimize."
        )
    variants = [variant for case in cases for variant in _variants(case, fixed)]
    return variants, [case for case in variants if case.options.get("shift") == "fused" and "shift" not in fixed]
