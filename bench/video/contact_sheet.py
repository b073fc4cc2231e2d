"""Show the frames that were sampled from a video as one picture."""

import math
from io import BytesIO

from PIL import Image, ImageDraw

from framecost.bench.video.reading import Sampled

# Each frame is shown as a tile. These sizes are in pixels.
_TILE_LONG_SIDE = 160
_MIN_TILE_SIDE = 20
_BORDER = 2
_COLUMNS = 8
_MOST_TILES = 80


def contact_sheet(sampled: Sampled) -> bytes:
    """Draw a JPEG of the frames, clip after clip, each with its index. If there are too many, every n-th is shown."""
    # `sampled.indices` has each clip's frame numbers in the video, and `sampled.pictures` the picture for each number.
    indices = [index for clip in sampled.indices for index in clip]
    indices = indices[:: math.ceil(len(indices) / _MOST_TILES)]
    scale = _TILE_LONG_SIDE / max(sampled.width, sampled.height)
    width = max(_MIN_TILE_SIDE, round(sampled.width * scale))
    height = max(_MIN_TILE_SIDE, round(sampled.height * scale))
    cell_width = width + 2 * _BORDER
    cell_height = height + 2 * _BORDER
    columns = min(_COLUMNS, len(indices))
    rows = math.ceil(len(indices) / columns)
    sheet = Image.new("RGB", (columns * cell_width, rows * cell_height), "white")
    for position, index in enumerate(indices):
        tile = Image.fromarray(sampled.pictures[index]).resize((width, height), Image.Resampling.BOX)
        _write_in_corner(tile, str(index))
        row, column = divmod(position, columns)
        sheet.paste(tile, (column * cell_width + _BORDER, row * cell_height + _BORDER))
    file = BytesIO()
    sheet.save(file, "JPEG", quality=90)
    return file.getvalue()


def _write_in_corner(tile: Image.Image, digits: str) -> None:
    """Write white digits on a black box. At this font size, a digit is about 7 pixels wide."""
    draw = ImageDraw.Draw(tile)
    draw.rectangle((0, 0, 7 * len(digits) + 5, 16), "black")
    draw.text((3, 1), digits, "white", font_size=12)
