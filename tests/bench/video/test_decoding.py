import struct
from dataclasses import dataclass
from fractions import Fraction

import av
import cv2
import numpy as np
import psutil
import pytest
from videos import every_frame, make_video, picture

from framecost import InputError
from framecost.bench.video.folders import videos_in
from framecost.bench.video.reading import FrameSampler, sample

UNEVEN = np.cumsum(np.random.default_rng(0).integers(10, 120, 50)).tolist()
FILES = {
    "h264.mp4": ("seeking", {}),
    "h264.mov": ("seeking", {"audio": True}),
    "h264.mkv": ("seeking", {"audio": True}),
    "h264.avi": ("sequence", {}),
    "raw.h264": ("sequence", {}),
    "raw.hevc": ("sequence", {"codec": "libx265"}),
    "hevc.mp4": ("seeking", {"codec": "libx265"}),
    "vp9.webm": ("seeking", {"codec": "libvpx-vp9", "size": (97, 65)}),
    "av1.mp4": ("seeking", {"codec": "libsvtav1"}),
    "mpeg4.avi": ("sequence", {"codec": "mpeg4", "audio": True}),
    "mpeg4.mp4": ("sequence", {"codec": "mpeg4"}),
    "variable rate.mp4": ("seeking", {"times": UNEVEN}),
    "variable rate.mkv": ("seeking", {"times": UNEVEN}),
    "edit list.mp4": ("sequence", {"times": [40 * (n - 7) for n in range(50)]}),
    "no count.mp4": ("seeking", {"muxer": {"movflags": "frag_keyframe+empty_moov"}}),
    "grey.mp4": ("seeking", {"pixels": "gray"}),
    "été 100%d: 10-bit.mkv": ("seeking", {"pixels": "yuv420p10le"}),
}


@dataclass
class Some:
    seed: int
    span: int = 1

    def indices(self, length, duration_s):
        random = np.random.default_rng(self.seed)
        return [[*random.integers(0, length, 3).tolist(), length - 1]] if self.seed else [list(range(length))]


def read(path, sampler=None):
    return sample(path, sampler or Some(0), lambda picture: picture, threads=2)


def assert_same_frames(sampled, expected):
    assert sampled.source.frame_count == len(expected)
    for index in sampled.indices[0]:
        assert np.array_equal(sampled.pictures[index], expected[index]), index


@pytest.mark.parametrize("name", FILES)
def test_sampled_frames_are_those_of_a_sequential_decode(tmp_path, name):
    way, options = FILES[name]
    path = make_video(tmp_path / name, **options)
    expected = every_frame(path)
    assert len(expected) == (43 if name == "edit list.mp4" else 50)
    for seed in range(8):
        sampled = read(path, Some(seed))
        assert_same_frames(sampled, expected)
        assert (sampled.source.decoded_by, sampled.warnings) == (way, [])


@pytest.mark.parametrize("claimed", [0, 20, 500])
def test_a_wrong_count_in_the_header_is_ignored(tmp_path, claimed):
    path = make_video(tmp_path / "a.avi", "mpeg4")
    expected, data = every_frame(path), bytearray(path.read_bytes())
    for tag, offset in ((b"avih", 24), (b"strh", 40)):
        struct.pack_into("<I", data, data.index(tag) + offset, claimed)
    path.write_bytes(data)
    assert_same_frames(read(path, Some(1)), expected)


def test_a_tag_that_is_not_utf_8_is_ignored(tmp_path):
    path = make_video(tmp_path / "a.avi", "mpeg4", frames=3)
    expected, data = every_frame(path), path.read_bytes()
    assert b"Lavf" in data
    path.write_bytes(data.replace(b"Lavf", "café".encode("latin-1")))
    assert_same_frames(read(path), expected)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_frames_are_turned_as_a_player_would(tmp_path, degrees, mirrored):
    """PyAV sets a counter-clockwise turn, and then the flip."""
    path = make_video(tmp_path / "phone.mov", frames=2, rotation=degrees, mirrored=mirrored)
    expected = [np.rot90(frame, degrees // 90)[:, :: -1 if mirrored else 1] for frame in every_frame(path)]
    sampled = read(path)
    assert_same_frames(sampled, expected)
    assert (sampled.width, sampled.height) == ((64, 96) if degrees % 180 else (96, 64))


def test_pixels_that_are_not_square_widen_the_picture(tmp_path):
    assert read(make_video(tmp_path / "dvd.mp4", frames=1, aspect=Fraction(4, 3))).width == 128


def test_a_short_video_repeats_its_last_frame(tmp_path):
    sampled = read(make_video(tmp_path / "a.mp4", frames=4), FrameSampler(4, stride=2))
    assert sampled.indices == [[0, 2, 3, 3]]
    assert "last frame is repeated" in sampled.warnings[0]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_truncated_file_gives_what_can_be_read(tmp_path, name):
    path = make_video(tmp_path / name, muxer={"movflags": "faststart"} if name == "a.mp4" else {})
    whole, data = every_frame(path), path.read_bytes()
    path.write_bytes(data[: len(data) * 2 // 3])
    sampled = read(path)
    assert 10 < sampled.source.frame_count < 50
    assert f"{sampled.source.frame_count} frames could be read" in sampled.warnings[0]
    assert np.array_equal(sampled.pictures[9], whole[9])


def test_what_is_no_video_is_refused(tmp_path):
    real = make_video(tmp_path / "real.mp4")
    make_video(tmp_path / "sound.mp4", None, audio=True)
    files = {"empty.mp4": b"", "cut.mp4": real.read_bytes()[:2000], "notes.txt": b"words\n" * 999}
    files["list.mp4"] = b"ffconcat version 1.0\nfile real.mp4\n"
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    causes = {"empty.mp4": "is empty", "sound.mp4": "only audio", "none.mp4": "Only local files"}
    for name in [*files, *causes]:
        with pytest.raises(InputError, match=causes.get(name, "not a video")):
            read(tmp_path / name)
    assert av.open(str(tmp_path / "list.mp4"), options={"safe": "0"}).streams.video


def test_a_folder_of_frames_is_read_in_numeric_order(tmp_path):
    folder = tmp_path / "clips/été 1"
    folder.mkdir(parents=True)
    frames = [picture(index, 9, 7) for index in range(12)]
    for number, frame in enumerate(frames, 1):
        cv2.imwrite(str(folder / f"img_{number}.png"), frame[..., ::-1])
    for litter in ("._img_1.png", "Thumbs.db", "../b.MP4"):
        (folder / litter).touch()
    assert_same_frames(read(folder), frames)
    assert videos_in(folder.parent) == [folder.parent / "b.MP4", folder]
    (tmp_path / "figure1.png").touch()
    assert videos_in(tmp_path) == videos_in(folder.parent)
    for index in (1, 2):
        for axis in "xy":
            cv2.imwrite(str(folder / f"flow_{axis}_{index}.png"), np.full((8, 8), ord(axis) + index, np.uint8))
    assert_same_frames(read(folder), frames)
    chosen = sample(folder / "flow_y_*.png", FrameSampler(2), lambda picture: picture)
    assert [int(each[0, 0, 0]) for each in chosen.pictures.values()] == [ord("y") + 1, ord("y") + 2]
    (folder / "depth_1.png").touch()
    with pytest.raises(InputError, match=r"several series.*/depth_\*.png'"):
        read(folder)


def test_the_scaler_starts_no_threads_of_its_own(tmp_path):
    file, during = make_video(tmp_path / "a.mp4", frames=2, size=(640, 480)), []
    before = psutil.Process().num_threads()
    sample(file, FrameSampler(2), lambda each: during.append(psutil.Process().num_threads()) or each, threads=1)
    assert max(during) <= before
