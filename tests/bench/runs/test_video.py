import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from videos import every_frame, make_video

from framecost.bench.counting.cases import counts_of
from framecost.bench.records.case import Case
from framecost.bench.video.preparing import centred, cropped, ready_to_crop
from framecost.bench.workload.build import build
from framecost.bench.workload.clips import DRIFT_PIXELS, drifting_texture
from framecost.models.parts.flow import optical_flow

SMALL = ["--frames", 4, "--size", 32, "--effort", "quick", "--json"]


def test_one_video_stage_by_stage(cli):
    make_video("a.mp4", rotation=90)
    options = ["--model", "two-stream", "--stride", 3, "--views", "2x3", "--flow", "dis", "--out", "out"]
    row = json.loads(cli("video", "a.mp4", *options, *SMALL).out)
    assert (row["frame_count"], row["width"], row["height"], row["duration_s"]) == (50, 64, 96, pytest.approx(2))
    assert row["indices"] == [[0, 3, 6, 9], [40, 43, 46, 49]]
    assert list(row["stages_ms"]) == ["decode", "resize", "flow", "transfer", "forward"]
    assert min(row["stages_ms"].values()) > 0
    assert row["real_time_factor"] == pytest.approx(2000 / sum(row["stages_ms"].values()))
    report = Path("out/report.md").read_text()
    assert f"{6 * row['macs'] / 1e9:.3f}" in report and "other estimators" in report and "frames-1.jpg" in report
    assert cv2.imread("out/frames-1.jpg").shape[0] > 100


def test_one_bad_file_does_not_stop_a_folder(cli):
    Path("clips").mkdir()
    Path("clips/a.mp4").write_text("not a video")
    make_video("clips/b|*.mkv")
    done = cli("video", "clips", "--model", "pool-avg", "--sampler", "segments", "--out", "out", *SMALL)
    bad, good = json.loads(done.out)
    assert (done.status, bad["status"], good["indices"]) == (1, "error", [[6, 18, 31, 43]])
    assert r"b\|\*.mkv" in Path("out/report.md").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["video", "none.mp4", "--model", "shift"], "no file or folder"),
        (["video", ".", "--model", "shift", "--views", "2x2"], "1, 3, 5 or 10"),
        (["video", ".", "--model", "shift"], "holds no video"),
        (["run", "shift", "--video", "none.mp4"], "no file or folder"),
        (["table", "shift", "--video", "."], "no numbered images"),
    ],
)
def test_mistakes_are_named(cli, words, message):
    done = cli(*words)
    assert done.status == 2 and message in done.err


def test_a_case_with_a_video_is_fed_its_middle_frames(tmp_path):
    path = make_video(tmp_path / "a.mp4", frames=10, size=(32, 32))
    (clip,) = build(Case(model="pool-avg", frames=4, size=32, batch=2, video=str(path))).plain.args
    expected = (torch.tensor(np.stack(every_frame(path)[3:7])).permute(3, 0, 1, 2) / 255 - 0.45) / 0.225
    torch.testing.assert_close(clip, expected.expand(2, -1, -1, -1, -1))


def test_ten_crops_are_five_different_ones_and_their_mirrors():
    case = Case(model="any", frames=1, size=28)
    frame = ready_to_crop(np.random.default_rng(0).integers(0, 255, (90, 160, 3), np.uint8), case, 10)
    views = np.stack(list(cropped([frame], case, 10)))
    assert frame.shape == (32, 57, 3) and len(np.unique(views, axis=0)) == 10
    assert np.array_equal(views[5:], views[:5, :, :, ::-1])


def test_dis_finds_the_drift():
    flow = optical_flow(drifting_texture(1, 3, 2, 96, 96), "dis")
    assert flow.flatten(2).median(2).values[0].tolist() == pytest.approx(DRIFT_PIXELS[::-1], abs=0.2)


@pytest.mark.slow
def test_rafts_operations_are_counted_apart():
    from torch.utils.flop_counter import FlopCounterMode

    raft = pytest.importorskip("torchvision.models.optical_flow").raft_large().eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        raft(*torch.zeros(2, 1, 3, 128, 128))
    case = Case(model="two-stream", frames=3, size=128)
    plain, counted = counts_of(case), counts_of(case.but(flow="raft"))
    assert counted.flow_macs == counter.get_total_flops()  # two pairs, and two flops in a mac
    assert (counted.params, counted.macs) == (plain.params, plain.macs)


@pytest.mark.parametrize("channels", [1, 2, 3, 5])
def test_frames_of_any_shape_come_from_the_middle(channels):
    rows, columns = np.mgrid[:60, :80]
    whole = np.stack([rows, columns, rows + columns], 2).astype(np.uint8)
    case, middle = Case(model="any", frames=1, size=20, frame_width=80, channels=channels), whole[20:40]
    # ITU-R BT.601's grey.
    expected = middle @ [[0.299], [0.587], [0.114]] if channels == 1 else middle[..., [0, 1, 2, 0, 1][:channels]]
    ((cropped_view,),) = cropped([ready_to_crop(whole, case, 1)], case, 1)
    for got in (centred(whole, case), cropped_view):
        np.testing.assert_allclose(got, expected, atol=0.6)
