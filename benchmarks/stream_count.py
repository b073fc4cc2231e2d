"""The stated count of streams and their memory, against copies of the exported script on the same 720p file.

python benchmarks/stream_count.py                        # a small model, for which decoding is most of the work
python benchmarks/stream_count.py lstm --runtime openvino
python benchmarks/stream_count.py --video FILE           # a file of 720p and 20 s is made without this

The copies run as fast as they can. Their frames a second, over the frame rate, are the most streams that the cores
could serve. The stated count should be a little lower, as it also answers 99% of the frames before the next arrives.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import psutil

FPS = 30
# The copies are watched from when each has answered this many frames, and for at most this long.
WARM_UP_FRAMES = 10
WATCHED_S = 8
SMALL_MODEL = """
import torch

class Small(torch.nn.Conv2d):
    def step(self, frame, state):
        state = self(frame).relu() + (0 if state is None else state / 2)
        return state.mean((2, 3)), state

def build():
    return Small(3, 32, 7, 2)
"""


def make_video(file):
    """Write a texture that pans, as H.264 at 4 Mbit/s with a keyframe every 2 s, as a camera might send it."""
    texture = np.random.default_rng(0).integers(0, 255, (90, 160, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(file, "w") as container:
        options = {"preset": "veryfast", "g": str(2 * FPS), "b": "4M"}
        stream = container.add_stream("libx264", FPS, options, width=1280, height=720)
        for index in range(20 * FPS):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(texture, (index, 3 * index), (0, 1)))))
        container.mux(stream.encode())


def run_copies(command, count, folder):
    """Run copies of the script at once. Returns their frames a second together, and the largest use of resources."""
    outputs = [folder / f"{number}.jsonl" for number in range(count)]
    copies = []
    for output in outputs:
        with output.open("w") as file:
            copies.append(psutil.Popen(command, stdout=file))

    def answered():
        return [output.read_bytes().count(b"\n") for output in outputs]

    def all_run():
        return all(copy.poll() is None for copy in copies)

    try:
        while all_run() and min(answered()) < WARM_UP_FRAMES:
            time.sleep(0.05)
        start = time.perf_counter()
        before = sum(answered())
        readings = []
        while all_run() and time.perf_counter() < start + WATCHED_S:
            for copy in copies:
                memory = copy.memory_info()
                readings.append(((memory.rss - memory.shared) / 1e6, memory.shared / 1e6, copy.num_threads()))
            time.sleep(0.1)
        if not readings:
            sys.exit("A copy ended before all had warmed up. Give a longer --video.")
        return (sum(answered()) - before) / (time.perf_counter() - start), np.max(readings, axis=0)
    finally:
        for copy in copies:
            subprocess.Popen.kill(copy)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--runtime", default="onnxruntime", choices=["onnxruntime", "openvino"])
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--video", type=Path)
    args = parser.parse_args()
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "small.py").write_text(SMALL_MODEL)
        video = args.video
        if video is None:
            video = folder / "720p.mp4"
            make_video(video)
        command = [sys.executable, "-m", "framecost", "run", args.model or f"{folder}/small.py:build"]
        command += ["--mode", "stream", "--fps", str(FPS), "--size", "112", "--video", video, "--runtime", args.runtime]
        command += ["--effort", args.effort, "--export", folder / "exported", "--out", folder / "out", "--json"]
        rows = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        stated = rows[0]["capacity"]
        script = [sys.executable, folder / "exported" / rows[0]["stream_files"][0], video]
        script += ["--threads", str(stated["threads"])]
        copies = max(1, stated["streams"])
        rate, (own_mb, shared_mb, threads) = run_copies(script, copies, folder)
    limit = "the machine was busy" if stated["busy"] else f"limited by {stated['limit']}"
    print(f"stated: {stated['streams']} streams ({limit}), {stated['memory_mb']:.0f} MB each")
    print(f"script: {rate / FPS:.1f} streams, {own_mb:.0f} MB each")
    print(f"{copies} at once ran at {rate / copies:.1f} frames a second each, with {threads:.0f} threads each.")
    print(f"They share {shared_mb:.0f} MB of libraries' code.")


if __name__ == "__main__":
    main()
