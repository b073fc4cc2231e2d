"""Run an exported stream on a video file or a camera, and print its answer to each frame.

It needs numpy, opencv-python-headless, and the runtime that its settings name. Start it once for each camera.
"""

import argparse
import ctypes
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).parent
# The file of settings beside this script. framecost fills in its name when it writes a copy of the script.
SETTINGS = "stream.json"
Arrays = dict[str, np.ndarray]


def load(file: Path, settings: dict[str, Any], threads: int) -> Callable[[Arrays], Any]:
    """Load an ONNX graph with the settings that framecost timed, and telemetry off. Returns a function that runs it.

    That function takes the inputs by name, and returns the outputs in order.
    """
    if settings["runtime"] == "onnxruntime":
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])
        return lambda inputs: session.run(None, inputs)
    # This makes importing OpenVINO's telemetry package fail, so OpenVINO runs without it.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    properties = settings["openvino"] | {"INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(str(file), "CPU", properties).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True).to_tuple()


class Stream:
    """Answers one camera's frames in turn. Set `state` to None to start afresh.

    In `settings`, "model" is the ONNX graph of one step, which turns a frame and a state into outputs and a new state.
    "states" and "outputs" name that graph's tensors. The stream starts from the arrays in the file "first_state", or
    else by running the graph "first_step", which takes no state.
    """

    def __init__(self, settings: dict[str, Any], threads: int = 1) -> None:
        self.settings = settings
        self.threads = threads
        self.state: Arrays | None = None

    @cached_property
    def step(self) -> Callable[[Arrays], Any]:
        graph = load(HERE / self.settings["model"], self.settings, self.threads)
        # Loading takes up to twice the model's size for a moment, and glibc would keep that memory.
        # malloc_trim gives it back to the system.
        with suppress(OSError, AttributeError):
            ctypes.CDLL("libc.so.6").malloc_trim(0)
        return graph

    def __call__(self, frame: np.ndarray) -> Arrays:
        if self.state is None and "first_step" in self.settings:
            # This model treats its first frame apart, so that frame has a graph of its own.
            return self._advance(load(HERE / self.settings["first_step"], self.settings, self.threads), frame)
        if self.state is None:
            self.state = dict(np.load(HERE / self.settings["first_state"]))
            # If the state is a window of the latest frames, it is first filled with copies of this frame.
            for _ in range(self.settings["first_frame_repeats"]):
                self._advance(self.step, frame)
        return self._advance(self.step, frame)

    def _advance(self, graph: Callable[[Arrays], Any], frame: np.ndarray) -> Arrays:
        results = dict(zip(self.settings["outputs"], graph({"frame": frame, **(self.state or {})}), strict=True))
        self.state = {name: results.pop(f"next_{name}") for name in self.settings["states"]}
        return results


def resized(picture: np.ndarray, preprocessing: dict[str, Any]) -> np.ndarray:
    """Scale a picture as the model expects, but never to less than the crop that is then cut from it.

    The setting "resize" holds the shorter side, or both sides, or nothing if the picture need only cover the crop.
    "antialiased_by" names one of Pillow's filters, if the model expects that instead of OpenCV's bilinear resizing.
    """
    import cv2

    sides = picture.shape[:2]
    height, width = preprocessing["crop"]
    rounded = int if preprocessing["resize_rounds_down"] else round
    wanted = preprocessing["resize"] or [0, 0]
    new_height, new_width = wanted if len(wanted) == 2 else (rounded(wanted[0] * side / min(sides)) for side in sides)
    if new_height < height or new_width < width:
        scale = max(height / sides[0], width / sides[1])
        new_height, new_width = (round(side * scale) for side in sides)
    elif preprocessing["antialiased_by"]:
        from PIL import Image

        return np.asarray(
            Image.fromarray(picture).resize((new_width, new_height), Image.Resampling[preprocessing["antialiased_by"]])
        )
    return cv2.resize(picture, (new_width, new_height), interpolation=cv2.INTER_LINEAR)


def prepared(picture: np.ndarray, preprocessing: dict[str, Any]) -> np.ndarray:
    """Resize, crop and normalise an RGB picture, to a frame of shape (batch, channels, height, width)."""
    picture = resized(picture, preprocessing)
    height, width = preprocessing["crop"]
    rounded = int if preprocessing["crop_rounds_down"] else round
    top = rounded((picture.shape[0] - height) / 2)
    left = rounded((picture.shape[1] - width) / 2)
    planes = picture[top : top + height, left : left + width].transpose(2, 0, 1)
    # A model with one channel gets grey, by the usual luma weights. Any other number cycles through red, green, blue.
    planes = np.tensordot([[0.299, 0.587, 0.114]], planes, 1) if preprocessing["channels"] == 1 else planes
    mean, std = (np.array(preprocessing[name], np.float32)[:, None, None] for name in ("mean", "std"))
    frame = (planes[np.arange(preprocessing["channels"]) % 3].astype(np.float32, order="C") / 255 - mean) / std
    # The graph has a fixed batch size, so the one frame is repeated to fill it.
    return np.stack([frame] * preprocessing["batch"])


def opened(source: str) -> Any:
    """Open a video file, or a camera by its number or address."""
    import cv2

    cv2.setNumThreads(1)
    if source.isdigit():
        return cv2.VideoCapture(int(source))
    # FFmpeg would otherwise decode with a thread for each core, up to 16, and each thread holds frames of its own.
    return cv2.VideoCapture(source, cv2.CAP_ANY, [cv2.CAP_PROP_N_THREADS, 1])


def pictures(capture: Any) -> Iterator[np.ndarray]:
    """Decode the RGB pictures of a video that is open."""
    import cv2

    has_picture, picture = capture.read()
    while has_picture:
        yield cv2.cvtColor(picture, cv2.COLOR_BGR2RGB)
        has_picture, picture = capture.read()


def answer_lines(
    settings: dict[str, Any], threads: int, video: Iterator[np.ndarray], in_full: bool = False
) -> Iterator[str]:
    """Yield a line of JSON for each picture, with the top class or with every output in full."""
    stream = Stream(settings, threads)
    for number, picture in enumerate(video):
        outputs = stream(prepared(picture, settings["preprocessing"]))
        # "output_0" is the model's first output, which is read as a score for each class.
        answer = outputs if in_full else {"top": outputs["output_0"].argmax(), "score": outputs["output_0"].max()}
        yield json.dumps({"frame": number} | {name: value.tolist() for name, value in answer.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", help="a video file, or a camera's number or address")
    parser.add_argument("--threads", type=int, default=1, help="for the runtime (default: 1)")
    parser.add_argument("--all", action="store_true", help="print every output in full, and not the top class")
    args = parser.parse_args()
    settings = json.loads((HERE / SETTINGS).read_text())
    line = None
    for line in answer_lines(settings, args.threads, pictures(opened(args.video)), args.all):
        print(line, flush=True)
    if line is None:
        sys.exit(f"No frame could be read from {args.video}. Name a video file, or a camera's number or address.")


if __name__ == "__main__":
    try:
        main()
    except ModuleNotFoundError as error:
        package = {"cv2": "opencv-python-headless", "PIL": "pillow"}.get(error.name or "", error.name)
        sys.exit(f"{error}. Run: pip install {package}")
    except (KeyboardInterrupt, BrokenPipeError):
        sys.exit(1)
