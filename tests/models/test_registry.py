"""The contract that every registered model keeps."""

import pytest
import torch
from helpers import slow_if_published

import framecost
from framecost.bench.counting.cases import count_case
from framecost.bench.counting.counter import count_running
from framecost.bench.counting.fvcore_count import count_with_fvcore
from framecost.bench.planning.cases import Request, cases_for
from framecost.bench.planning.plan import baseline_of
from framecost.bench.workload.build import build
from framecost.bench.workload.call import Call, full_layer_name
from framecost.models.claims import ARTICLE_ROWS
from framecost.models.registry import entries, select

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
SMALL = {"frames": 5, "size": 32, "batch": 2, "classes": 7}
# Networks whose pooling leaves nothing of the small clip.
LEAST = {"c3d": {"frames": 8}, "c3d-bn": {"frames": 16}, "lrcn": {"size": 67}, "cnn-m-two-stream": {"size": 67}}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", slow_if_published(entries()))
def test_contract(name, device):
    entry = entries()[name]
    (case,) = cases_for([entry], Request(**SMALL | LEAST.get(name, {}), device=device))
    workload = build(case)
    call, module, (clip,) = workload.call(), workload.module, workload.plain.args

    from_shapes, from_running = count_case(case), count_running(call)
    # cuDNN's recurrent layers do not run on shapes alone.
    uses_cudnn_rnn = device == "cuda" and any(isinstance(layer, torch.nn.RNNBase) for layer in module.modules())
    assert from_shapes.counted_by == "shapes" or uses_cudnn_rnn
    assert from_shapes.uncounted == ()
    assert from_shapes.macs == from_running.macs == count_with_fvcore(call).fvcore_macs
    assert from_shapes.bytes_moved == from_running.bytes_moved
    assert from_shapes.params == sum(p.numel() for p in module.parameters())

    with torch.no_grad():
        together, alone = module(clip), module(clip[1:])
    assert together.shape == (2, 7)
    torch.testing.assert_close(together[1:], alone, rtol=1e-3, atol=1e-4)

    module.train()
    torch.nn.functional.cross_entropy(module(clip), torch.tensor([0, 3], device=device)).backward()
    # VideoMamba reads its first token, at which the last forward scan has no state to decay.
    idle = ["blocks.23.forwards.log_rates"] if name == "videomamba-ti" else []
    assert [name for name, p in module.named_parameters() if p.grad is None or not p.grad.any()] == idle

    assert entry.summary
    if not entry.publication:
        assert entry.claims
        assert baseline_of(case).backbone == case.backbone
    if entry.time_layer:
        assert full_layer_name(entry.time_layer[0], dict(module.named_modules()))


def test_the_article_has_eight_registered_rows():
    assert len(select(list(ARTICLE_ROWS))) == 8


def test_stock_fvcore_misses_recurrence_and_attention():
    clip = torch.zeros(1, 3, 4, 32, 32)
    lstm = count_with_fvcore(Call(framecost.create("lstm"), (clip,), {}))
    assert lstm.stock_fvcore_misses == ["aten::lstm"]
    assert lstm.fvcore_macs - lstm.stock_fvcore_macs == 4 * 4 * 256 * (512 + 256)

    joint = count_with_fvcore(Call(framecost.create("attention-joint", frames=4, size=32), (clip,), {}))
    tokens = 4 * 4 + 1
    assert joint.fvcore_macs - joint.stock_fvcore_macs == 12 * 2 * tokens**2 * 384
    # Five operations an element for each of 24 layer norms, and for the last on the class token.
    assert joint.fvcore_total - joint.fvcore_macs == 5 * 384 * (24 * tokens + 1)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("shfit", {}, "Did you mean shift"),
        ("conv1d", {"kernal": 3}, "Did you mean kernel"),
        ("conv1d", {"kernel": 4}, "must be odd"),
        ("conv1d", {"layers": "many"}, "valid integer"),
        ("pool-avg", {"over": "time"}, "'features' or 'predictions'"),
        ("shift", {"backbone": "vit-s16"}, '"resnet18" or backbone="resnet50"'),
        ("shift", {"backbone": "resnet-50"}, "Did you mean resnet50"),
        ("two-stream", {"frames": 1}, "at least 2 frames"),
        ("attention-joint", {"size": 100}, "size=96"),
        ("conv3d", {"depth": 18}, "has 17 convolutions"),
    ],
)
def test_bad_settings_name_the_fix(name, settings, message):
    with pytest.raises(framecost.InputError, match=message), torch.device("meta"):
        framecost.create(name, **settings)


def test_a_taken_name_is_refused(scratch_registry):
    with pytest.raises(framecost.InputError, match="another name"):
        framecost.register("shift")(lambda: None)
