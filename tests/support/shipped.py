"""Keep an exported stream as --export does, and run it through the files that the user gets."""

import json
import runpy

import torch

from framecost.bench.records.files import OwnFiles
from framecost.bench.runtimes import export_runtimes
from framecost.bench.streams.shipping import keep_stream, prepare_stream
from framecost.bench.workload.build import build
from framecost.bench.workload.call import tensors_in
from framecost.bench.workload.export import export_case, keep_export, stem_of
from framecost.bench.workload.footage import Footage


def ship(case, folder):
    """Returns the names of the files in folder/kept, and the notes."""
    export_case(case, folder)
    notes, own = prepare_stream(case, folder, Footage.of([], [case])).notes, OwnFiles(folder / "kept")
    return keep_stream(case, folder, keep_export(folder / f"{stem_of(case)}.onnx", own), own), notes


def shipped_stream(case, folder):
    (script, settings, _), _ = ship(case, folder)
    return runpy.run_path(str(folder / "kept" / script))["Stream"](json.loads((folder / "kept" / settings).read_text()))


@torch.no_grad()
def error_as_shipped(case, folder, frames):
    """The worst difference from torch on either runtime, in any answer or the last state, over the largest value."""
    streams = [shipped_stream(case.but(runtime=runtime), folder) for runtime in export_runtimes()]
    plain, state, errors = build(case).module, None, []

    def compare(expected, got):
        for own, other in zip(tensors_in(expected), got.values(), strict=True):
            if own.numel():
                errors.append(
                    (own.double() - torch.tensor(other).double()).abs().max() / (own.double().abs().max() or 1)
                )

    for step in range(frames):
        # The scene brightens and darkens, so that a state which stands still is wrong.
        frame = torch.randn(case.batch, 3, *case.sides()) - 2 * torch.tensor(7 * step / frames).cos()
        answer, state = plain(frame.clone(), state)
        for stream in streams:
            compare(answer, stream(frame.numpy()))
    for stream in streams:
        compare(state, stream.state)
    return torch.stack(errors).max().item()
