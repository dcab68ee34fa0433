"""Draws the previews of many jobs on one sheet: a cell for each, with its input and outputs."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from blockpredict.geometry.blocks import ceil_div
from blockpredict.tools.picture import FAINT_INK, INK, PAPER, TOO_HIGH, fitted, section_image
from blockpredict.tools.preview import Preview

_SIDE, _GAP, _LINE = 192, 12, 22  # pixels
_MOST_OUTPUT_PANELS = 3
_MOST_ACROSS = 8


def draw_contact_sheet(jobs: Sequence[tuple[str, Preview | str]]) -> Image.Image:
    """Draw each named job. One that has a text in place of a preview shows that."""
    font = ImageFont.load_default(15)
    strips = [_strip(each, font) if isinstance(each, Preview) else None for _, each in jobs]
    width = max([2 * _SIDE, *(strip.width for strip in strips if strip)])
    columns = min(len(jobs), max(1, _MOST_ACROSS * _SIDE // width))
    cell = width + _GAP, 2 * _LINE + _SIDE + _GAP
    size = _GAP + columns * cell[0], _GAP + ceil_div(len(jobs), columns) * cell[1]
    sheet = Image.new("RGB", size, PAPER)
    pen = ImageDraw.Draw(sheet)
    for number, ((name, each), strip) in enumerate(zip(jobs, strips, strict=True)):
        row, column = divmod(number, columns)
        left, top = _GAP + column * cell[0], _GAP + row * cell[1]
        pen.text((left, top), fitted(name, font, width), INK, font)
        if strip:
            sheet.paste(strip, (left, top + _LINE))
        else:
            pen.text((left, top + _LINE), fitted(str(each), font, width), TOO_HIGH, font)
    return sheet


def _strip(preview: Preview, font: ImageFont.FreeTypeFont | ImageFont.ImageFont) -> Image.Image:
    """Draw the xy section of the first input, and of the first outputs, over their titles."""
    outputs = [panel for panel in preview.panels if panel.inside]
    panels = [preview.panels[0], *outputs[:_MOST_OUTPUT_PANELS]]
    height, width = preview.extents[0]
    zoom = _SIDE / max(height, width)
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    strip = Image.new("RGB", (len(panels) * (_SIDE + 2), _SIDE + _LINE), PAPER)
    for number, panel in enumerate(panels):
        left = number * (_SIDE + 2)
        strip.paste(section_image(panel, 0, size), (left, 0))
        ImageDraw.Draw(strip).text(
            (left, _SIDE + 2), fitted(panel.title, font, _SIDE), FAINT_INK, font
        )
    return strip
