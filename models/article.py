"""The comparison table of the article "Temporal Modeling": its rows, and the model that stands for each."""

ARTICLE_ROWS = {
    "pool-avg": "Frame pooling",
    "lstm": "Recurrence",
    "fusion-early": "Early fusion",
    "conv1d": "1D convolution",
    "conv3d": "3D convolution",
    "two-stream": "Optical flow",
    "attention-divided": "Space-time attention",
    "shift": "Temporal shift",
}
