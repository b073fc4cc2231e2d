"""Switch any module between training and eval mode."""

from torch import nn


def set_training(module: nn.Module, training: bool) -> None:
    """Like `module.train(training)`, which in research code often returns nothing, and which an export refuses."""
    try:
        module.train() if training else module.eval()
    except NotImplementedError:
        # An export's mode is fixed, but it may have siblings that the call did not reach.
        module.training = training
        for child in module.children():
            set_training(child, training)
