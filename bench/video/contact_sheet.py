"""The sampled frames as one picture."""

from io import BytesIO

from PIL import Image, ImageDraw

from framecost.bench.video.reading import Sampled

_TILE, _COLUMNS, _MOST_TILES = 160, 8, 80


def contact_sheet(sampled: Sampled) -> bytes:
    """A JPEG of the frames clip after clip, each with its index. Of very many, an even selection."""
    indices = [index for clip in sampled.indices for index in clip]
    indices = indices[:: -(-len(indices) // _MOST_TILES)]
    scale = _TILE / max(sampled.width, sampled.height)
    width, height = (max(20, round(side * scale)) for side in (sampled.width, sampled.height))
    columns = min(_COLUMNS, len(indices))
    sheet = Image.new("RGB", (columns * (width + 4), -(-len(indices) // columns) * (height + 4)), "white")
    for place, index in enumerate(indices):
        tile = Image.fromarray(sampled.pictures[index]).resize((width, height), Image.Resampling.BOX)
        pen = ImageDraw.Draw(tile)
        pen.rectangle((0, 0, 7 * len(str(index)) + 5, 16), "black")
        pen.text((3, 1), str(index), "white", font_size=12)
        sheet.paste(tile, (place % columns * (width + 4) + 2, place // columns * (height + 4) + 2))
    sheet.save(file := BytesIO(), "JPEG", quality=90)
    return file.getvalue()
