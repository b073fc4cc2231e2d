import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from framecost import InputError
from framecost.sampling import Crop, crops, dense, segments, slowfast

lengths, small = st.integers(1, 400), st.integers(1, 12)
generators = st.none() | st.integers(0, 99).map(np.random.default_rng)


def test_worked_examples():
    assert dense(20, 4, 3) == [[5, 8, 11, 14]]
    assert dense(10, 2, 3, clips=3) == [[0, 3], [3, 6], [6, 9]]
    assert segments(30, 3) == [[5, 15, 25]]
    assert segments(24, 2, 2, clips=2) == [[2, 3, 14, 15], [8, 9, 20, 21]]
    assert segments(2, 4) == dense(2, 4) == [[0, 1, 1, 1]]
    assert slowfast(8, 2, 4, 2) == [([0, 4], [0, 2, 4, 6])]


@given(lengths, small, small, small, generators)
def test_a_dense_clip_spans_its_strides_or_ends_on_the_last_frame(length, frames, stride, clips, rng):
    found = dense(length, frames, stride, clips=clips, rng=rng)
    assert np.shape(found) == (clips, frames)
    for clip in found:
        assert 0 <= clip[0] <= clip[-1] < length
        assert clip[-1] - clip[0] == min((frames - 1) * stride, length - 1)


@given(small, small, st.integers(0, 30), small, generators)
def test_each_snippet_lies_in_its_own_segment(count, snippet, spare, clips, rng):
    each = snippet + spare
    found = np.reshape(segments(count * each, count, snippet, clips=clips, rng=rng), (clips, count, snippet))
    assert (found // each == np.arange(count)[:, None]).all()
    assert (np.diff(found) == 1).all()


def test_random_samplers_reach_every_start():
    rng = np.random.default_rng(0)
    assert {clip[0] for clip in dense(12, 8, clips=200, rng=rng)} == set(range(5))
    assert {clip[2] for clip in segments(10, 2, 2, clips=200, rng=rng)} == {5, 6, 7, 8}


def test_crops():
    assert crops(4, 10, 4, 3) == [Crop(0, 0), Crop(0, 3), Crop(0, 6)]
    assert crops(10, 4, 4, 3) == [Crop(0, 0), Crop(3, 0), Crop(6, 0)]
    corners_and_centre = [(0, 0), (0, 6), (2, 0), (2, 6), (1, 3)]
    assert crops(6, 10, 4, 10) == [(*corner, flip) for flip in (False, True) for corner in corners_and_centre]


@pytest.mark.parametrize(
    "call", [lambda: dense(0, 8), lambda: segments(9, 1.5), lambda: slowfast(99, 4, 6), lambda: crops(9, 9, 4, 2)]
)
def test_nonsense_is_refused(call):
    with pytest.raises(InputError):
        call()
