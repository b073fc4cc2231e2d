"""Sampling 8 frames against decoding everything, and the memory that it takes, for 1 and 10 minutes of H.264."""

import resource
import sys
import time
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import av
import numpy as np

from framecost.bench.video.reading import FrameSampler, sample

RATE, GROUP = 30, 250


def make(folder):
    """One group of pictures of x264's default length, encoded once and repeated."""
    texture = np.random.default_rng(0).integers(0, 255, (45, 80, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(folder / "group.mp4", "w") as file:
        stream = file.add_stream(
            "libx264", RATE, {"preset": "veryfast", "x264-params": "scenecut=0"}, width=640, height=360
        )
        for index in range(GROUP):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(texture, (index, 3 * index), (0, 1)))))
        file.mux(stream.encode())
    for minutes in (1, 10):
        with av.open(folder / f"{minutes}.mp4", "w") as file, av.open(folder / "group.mp4") as group:
            stream = file.add_stream_from_template(group.streams.video[0])
            for repeat in range(round(minutes * 60 * RATE / GROUP)):
                group.seek(0)
                for packet in filter(lambda packet: packet.size, group.demux()):
                    offset = int(repeat * GROUP / RATE / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + offset, packet.dts + offset, stream
                    file.mux(packet)


def some(path):
    return sample(path, FrameSampler(8, "segments"), lambda picture: picture, threads=2)


def everything(path):
    with av.open(path) as file:
        file.streams.video[0].cctx.thread_type = "AUTO"
        return sum(1 for _ in file.decode(video=0))


def peak_mb(path):
    some(path)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def seconds(job, path):
    start = time.perf_counter()
    job(path)
    return time.perf_counter() - start


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        fresh.apply(make, [Path(scratch)])
        for minutes in (1, 10):
            print(f"{minutes} min: peak {fresh.apply(peak_mb, [Path(scratch, f'{minutes}.mp4')]):.0f} MB")
        turns = [[seconds(job, Path(scratch, "10.mp4")) for job in (some, everything)] for _ in range(3)]
        sampling, decoding = map(median, zip(*turns, strict=True))
        print(
            f"10 min: 8 segments in {sampling:.2f} s, all frames in {decoding:.1f} s: {decoding / sampling:.0f} times"
        )
