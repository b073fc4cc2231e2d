"""The sampled frames as one picture."""

from pathlib import Path

import cv2
import numpy as np

from framecost.bench.video.reading import Sampled

_TILE, _COLUMNS, _MOST_TILES = 160, 8, 80


def write_contact_sheet(sampled: Sampled, path: Path) -> None:
    """Draw the frames clip after clip, each with its index. Of very many, an even selection."""
    indices = [index for clip in sampled.indices for index in clip]
    indices = indices[:: -(-len(indices) // _MOST_TILES)]
    scale = _TILE / max(sampled.width, sampled.height)
    width, height = (max(20, round(side * scale)) for side in (sampled.width, sampled.height))
    columns = min(_COLUMNS, len(indices))
    sheet = np.full((-(-len(indices) // columns) * (height + 4), columns * (width + 4), 3), 255, np.uint8)
    for place, index in enumerate(indices):
        tile = cv2.resize(sampled.pictures[index], (width, height), interpolation=cv2.INTER_AREA)
        cv2.rectangle(tile, (0, 0), (9 * len(str(index)) + 5, 16), (0, 0, 0), cv2.FILLED)
        cv2.putText(tile, str(index), (3, 13), cv2.FONT_HERSHEY_SIMPLEX, 0.42, (255, 255, 255), 1, cv2.LINE_AA)
        top, left = place // columns * (height + 4) + 2, place % columns * (width + 4) + 2
        sheet[top : top + height, left : left + width] = tile
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, sheet[..., ::-1])[1].tobytes())
