"""A factory's defaults, its frozen weights, and one that builds on the meta device."""

import pytest
import torch
from helpers import Apply, write
from torch import nn

import framecost
from framecost.bench.counting.cases import counts_of
from framecost.bench.estimating.replay import replay_case
from framecost.bench.planning.cases import Request, cases_for
from framecost.bench.planning.resolve import resolve_here
from framecost.bench.studies.studies import count_with_failed_rows
from framecost.bench.workers.terms import Limits
from framecost.bench.workload.build import build
from framecost.bench.workload.expected_layout import expected_layout
from framecost.bench.workload.factories import create
from framecost.errors import InputError, UnsupportedError

WIDE = """
import torch

def wide(frames=4, size=(60, 104)):
    height, width = size
    return torch.nn.Conv3d(16, 64, (1, 2, 2), (1, 2, 2)), (torch.randn(1, 16, frames, height, width),)

def square(size=[12, 12]):
    return wide(4, size)
"""


@pytest.mark.parametrize(
    ("factory", "size", "sides"), [("wide", None, (60, 104)), ("wide", 60, (60, 60)), ("square", None, (12, 12))]
)
def test_a_default_size_that_is_a_pair(scratch_registry, tmp_path, monkeypatch, factory, size, sides):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write({"wide.py": WIDE})
    request = Request(device="cpu", size=size)
    (case,) = cases_for(resolve_here(f"wide.py:{factory}", request, ()), request)
    assert case.clip_shape() == (1, 16, 4, *sides)
    assert counts_of(case).macs == 64 * 16 * 4 * sides[0] * sides[1]


def test_frozen_weights_are_not_trainable(own_case):
    counts = counts_of(own_case(lambda: nn.Sequential(nn.Conv3d(3, 4, 1).requires_grad_(False), nn.Conv3d(4, 2, 1))))
    assert (counts.params, counts.trainable_params) == (16 + 10, 10)


def on_meta(make):
    def factory():
        with torch.device("meta"):
            return make()

    return factory


def test_a_model_of_a_terabyte_is_counted_and_estimated(own_case):
    width = 2**19
    case = own_case(on_meta(lambda: nn.Sequential(nn.Conv3d(3, 1, 1), nn.Linear(16, width), nn.Linear(width, width))))
    params = 4 + 17 * width + (width + 1) * width
    counts = counts_of(case)
    assert (counts.params, counts.macs) == (params, 8 * 16 * (16 * 3 + 16 * width + width**2))
    assert count_with_failed_rows(Limits()).to_add(case, None, counts) == [counts]
    assert replay_case(case.but(dtype="bfloat16")).bytes_of("weights") == 2 * params


@pytest.mark.parametrize("own_inputs", [False, True])
def test_the_meta_device_changes_no_figure(own_case, own_inputs):
    def make():
        first, second = nn.Linear(16, 16), nn.Linear(16, 16)
        second.weight = first.weight
        module = nn.Sequential(nn.Conv3d(3, 4, 1), nn.BatchNorm3d(4), first, second)
        return (module, (torch.zeros(1, 3, 8, 16, 16),)) if own_inputs else module

    real, meta = (own_case(factory).but(mode="train", batch=2) for factory in (make, on_meta(make)))
    assert counts_of(meta) == counts_of(real).but(built_on_meta=True)
    assert replay_case(meta).peak == replay_case(real).peak


def test_a_model_on_the_meta_device_shows_its_layout(own_case):
    case = own_case(on_meta(lambda: Apply(lambda x, conv: conv(x.reshape(-1, 3, 16, 16)), nn.Conv2d(3, 4, 1))))
    assert expected_layout(case, *create(case)) == "BTCHW"


@pytest.mark.slow
def test_a_run_on_the_meta_device_is_refused_once(cli):
    write({"net.py": "import torch\ndef build(): return torch.nn.Conv3d(3, 4, 1, device='meta')"})
    done = cli("run", "net.py:build", "--effort", "quick", "--threads", "1", "--size", "16")
    assert done.status == 1 and done.err.count("meta device") == 1


def test_whatever_needs_values_refuses_the_meta_device(own_case):
    make = on_meta(lambda: nn.Conv3d(3, 4, 1))
    with pytest.raises(UnsupportedError, match="meta device"):
        build(own_case(make))
    with pytest.raises(InputError, match="meta device"):
        framecost.measure(make(), torch.zeros(1, 3, 2, 4, 4, device="meta"))
    pruning = on_meta(lambda: (Apply(lambda x, layer: x[layer(x) > 0], nn.Linear(4, 4)), (torch.zeros(2, 4),)))
    with pytest.raises(InputError, match="real weights"):
        counts_of(own_case(pruning))
