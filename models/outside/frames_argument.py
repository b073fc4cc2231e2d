"""Pass the number of frames to a user's function under the name that it uses, such as `n_segment`."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from inspect import Parameter
from typing import Any

# If a function has several of these arguments, the earliest in this list gets the frames. Segments come last, because
# beside a clip's length they are the number of clips, or of groups of frames.
FRAMES_NAMES = (
    *("frames", "num_frames", "n_frames", "num_frame", "n_frame", "nframes", "all_frames", "frames_per_clip"),
    *("clip_len", "clip_length", "sample_duration", "video_length", "temporal_length"),
    *("n_segment", "n_segments", "num_segments", "num_segment", "n_seg", "num_seg", "T"),
)


def named_parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    """A function's parameters, without *args and **kwargs."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # an annotation that only type checkers can resolve
        signature = inspect.signature(function)
    return {name: p for name, p in signature.parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def frames_parameter(parameters: Mapping[str, Parameter]) -> Parameter | None:
    """Find the parameter that takes the number of frames. One whose default is no whole number means something else."""
    if "frames" in parameters:
        return parameters["frames"]
    for name in FRAMES_NAMES:
        parameter = parameters.get(name)
        if parameter and (parameter.default in (None, Parameter.empty) or type(parameter.default) is int):
            return parameter
    return None


def taking_frames(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a function a `frames` argument, if it has one under another name. Otherwise return it as it is.

    The other name stays an option, which is the frames unless it is set.
    """
    parameters = named_parameters(function)
    own = frames_parameter(parameters)
    if own is None or own.name == "frames":
        return function

    @wraps(function, updated=())
    def with_frames(*, frames: int, **arguments: Any) -> Any:
        if arguments.get(own.name) is None:
            arguments[own.name] = frames
        return function(**arguments)

    parameters["frames"] = own.replace(name="frames")
    parameters[own.name] = own.replace(default=None, annotation=Parameter.empty)
    by_keyword = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters.values()]
    with_frames.__signature__ = inspect.Signature(by_keyword)  # type: ignore[attr-defined]
    return with_frames
