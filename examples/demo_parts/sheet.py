"""Draws a contact sheet: a row for each photo, and a column for each layer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

BACKGROUND, TEXT, FAINT_TEXT = "#1c1f26", "#f2f4f8", "#a4adbd"
MARGIN, GAP, HEADER = 28, 18, 172


@dataclass(frozen=True)
class Column:
    title: str
    caption: str
    images: np.ndarray  # NHWC, from 0 to 1
    zoom: int = 1


def draw_sheet(title: str, subtitle: str, names: Sequence[str], columns: Sequence[Column]) -> Image.Image:
    """Draws each value as one pixel, or `zoom` by `zoom`, so that sizes can be compared."""
    widths = [column.images.shape[2] * column.zoom for column in columns]
    height = max(column.images.shape[1] * column.zoom for column in columns)
    size = (2 * MARGIN + sum(widths) + GAP * (len(columns) - 1), HEADER + len(names) * (height + GAP) + MARGIN - GAP)
    sheet = Image.new("RGB", size, BACKGROUND)
    draw = ImageDraw.Draw(sheet)

    def write(x: int, y: int, text: str, points: int, colour: str, max_width: int) -> None:
        font = ImageFont.load_default(points)
        text = text.encode("ascii", "replace").decode()  # Pillow's own font has little else
        while draw.textlength(text, font) > max_width:
            text = text[:-4] + "..."
        draw.text((x, y), text, colour, font)

    write(MARGIN, 22, title, 28, TEXT, size[0] - 2 * MARGIN)
    write(MARGIN, 60, subtitle, 16, FAINT_TEXT, size[0] - 2 * MARGIN)
    left = MARGIN
    for column, width in zip(columns, widths, strict=True):
        _, down, across, _ = column.images.shape
        shape = f"{across} x {down}" + (f", shown {column.zoom} times as large" if column.zoom > 1 else "")
        write(left, HEADER - 72, column.title, 20, TEXT, width)
        write(left, HEADER - 45, column.caption, 14, FAINT_TEXT, width)
        write(left, HEADER - 26, shape, 14, FAINT_TEXT, width)
        for row, name in enumerate(names):
            tile = _as_image(column.images[row], column.zoom)
            top = HEADER + row * (height + GAP) + (height - tile.height) // 2
            sheet.paste(tile, (left, top))
            if left == MARGIN:
                write(left, top + tile.height + 4, name, 14, FAINT_TEXT, width)
        left += width + GAP
    return sheet


def _as_image(values: np.ndarray, zoom: int) -> Image.Image:
    pixels = np.rint(values.clip(0, 1) * 255).astype(np.uint8)
    return Image.fromarray(pixels.repeat(zoom, axis=0).repeat(zoom, axis=1))
