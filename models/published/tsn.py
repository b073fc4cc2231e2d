"""Temporal segment networks (Wang et al., 2016) and TSM (Lin et al., 2019), on ResNet-50."""

from framecost.models.approaches.pooling import pool_avg
from framecost.models.approaches.shift import Implementation
from framecost.models.approaches.shift import shift as shifted
from framecost.models.claims import LINEAR
from framecost.models.parts.clips import Size
from framecost.models.parts.framewise import Framewise
from framecost.models.parts.options import Share
from framecost.models.protocol import of_imagenet
from framecost.models.publication import Publication
from framecost.models.registry import published

CODE = "mit-han-lab/temporal-shift-module"
TSN = Publication(
    "Wang et al., 2016; accuracies from Lin et al., 2019, Table 1",
    params_m="24.33",
    views=(10, 1),
    checked_against=CODE,
    accuracies={"Kinetics-400": 70.6, "Something-Something V1": 20.5},
)
TSM = Publication(
    "Lin et al., 2019; accuracies from its Table 1",
    params_m="24.3",
    gmacs="33",
    views=(10, 1),
    checked_against=CODE,
    accuracies={"Kinetics-400": 74.1, "Something-Something V1": 47.3},
)
PROTOCOL = of_imagenet(sampler="segments", resize=(256,), crop=224, filter="bilinear", rounds_as_torchvision=True)


@published("tsn-r50", TSN, growth=LINEAR, size=224, baseline="tsn-r50", time_layer=("features", 1), protocol=PROTOCOL)
def tsn_r50(*, size: Size, classes: int) -> Framewise:
    """ResNet-50 on each frame, with the scores averaged."""
    return pool_avg(size=size, classes=classes, backbone="resnet50", over="predictions")


@published("tsm-r50", TSM, growth=LINEAR, size=224, baseline="tsn-r50", time_layer=("features", 1), protocol=PROTOCOL)
def tsm_r50(*, classes: int, shift: Implementation = "copy", fraction: Share = 0.25, causal: bool = False) -> Framewise:
    """TSN with a temporal shift in all 16 residual branches."""
    network = shifted(classes=classes, backbone="resnet50", shift=shift, fraction=fraction, causal=causal)
    network.over = "predictions"
    return network
