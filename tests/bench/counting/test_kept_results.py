"""Counts of a user's model that keeps results from one call to the next."""

import importlib
import sys

import torch
from torch import nn

from framecost.bench.counting.cases import counts_of

HOOKED = """
import torch
FEATURES = {}
def build():
    layer = torch.nn.Conv3d(3, 2, 1)
    layer.register_forward_hook(lambda layer, inputs, output: FEATURES.update(last=output.detach()))
    return layer
"""
PIXELS = 8 * 16 * 16


def test_a_hook_that_keeps_its_output_in_a_global_is_counted_and_keeps_nothing(own_case, tmp_path, monkeypatch):
    (tmp_path / "hooked_model.py").write_text(HOOKED)
    monkeypatch.syspath_prepend(tmp_path)
    file = importlib.import_module("hooked_model")
    try:
        counts = counts_of(own_case(file.build), identify=True)
    finally:
        del sys.modules["hooked_model"]
    assert (counts.macs, file.FEATURES) == (PIXELS * 3 * 2, {}) and counts.model_digest


def test_a_hook_that_keeps_its_output_in_a_closure_is_counted(own_case):
    def build():
        layer, outputs = nn.Conv3d(3, 2, 1), []
        layer.register_forward_hook(lambda layer, inputs, output: outputs.append(output.detach()))
        return layer

    assert counts_of(own_case(build), identify=True).macs == PIXELS * 3 * 2


class Attending(nn.Module):
    """Compares each clip with the last four, of which it starts with `filled`."""

    def __init__(self, filled):
        super().__init__()
        self.cache = torch.zeros(filled, 3 * PIXELS)

    def forward(self, clip):
        self.cache = torch.cat([self.cache, clip.flatten(1)])[-4:]
        return clip.flatten(1) @ self.cache.T


def test_macs_that_grow_with_a_cache_are_withheld_until_it_is_full(own_case):
    empty, full = (counts_of(own_case(lambda filled=filled: Attending(filled))) for filled in (0, 4))
    assert empty.macs is None and f"a later one {2 * 3 * PIXELS:,}" in empty.doubts["counts"]
    assert full.macs == 4 * 3 * PIXELS
