"""Draws a preview: for each channel a caption, its sections, and a histogram of its colours."""

import colorsys
import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from blockpredict.geometry.blocks import ceil_div
from blockpredict.geometry.units import convert
from blockpredict.tasks.panels import Panel, format_value
from blockpredict.tools.preview import Preview

Colour = tuple[int, int, int]

TOO_HIGH, TOO_LOW, MASKED = (255, 120, 20), (215, 40, 130), (38, 52, 84)
PAPER, INK, FAINT_INK = (24, 25, 28), (238, 238, 238), (165, 168, 175)
_RAMPS: dict[str, list[Colour]] = {
    "signed": [(70, 160, 255), (0, 0, 0), (255, 225, 90)],
    "suspect": [(0, 0, 0), TOO_HIGH],
}
_GREYS = [(0, 0, 0), (255, 255, 255)]
_MARGIN, _GAP, _LINE, _HISTOGRAM, _RAMP = 16, 6, 20, 24, 6  # pixels
_TINT, _RING = 0.15, 5  # of an object inside its outline; pixels around a point
_LEAST_WIDTH, _MOST_COLUMNS, _BINS = 256, 6, 64


def draw_preview(preview: Preview) -> Image.Image:
    return _Sheet(preview).image


class _Sheet:
    """Lays out a preview's panels in a grid, and draws them on `image`."""

    def __init__(self, preview: Preview) -> None:
        self._preview, count = preview, len(preview.panels)
        longest = max(preview.extents[0]) / preview.finest
        zoom = (512 if count <= 3 else 384 if count <= _MOST_COLUMNS else _LEAST_WIDTH) / longest
        # A whole number of pixels for each voxel, where there is room.
        self._pixels_per_unit = (math.floor(zoom + 1e-6) or zoom) / preview.finest
        self._sizes = [
            (max(1, round(w * self._pixels_per_unit)), max(1, round(h * self._pixels_per_unit)))
            for h, w in preview.extents
        ]
        self._width = max(self._sizes[0][0], _LEAST_WIDTH)
        self._caption = _LINE * (2 + any(panel.alarm for panel in preview.panels)) + _GAP // 2
        sections = sum(height + _GAP for _, height in self._sizes)
        cell = self._width + _MARGIN, self._caption + sections + _HISTOGRAM + _RAMP + 2 * _LINE
        rows = ceil_div(count, 4 if count <= _MOST_COLUMNS else _MOST_COLUMNS)  # few are large
        columns = ceil_div(count, rows)
        size = _MARGIN + columns * cell[0], _MARGIN + rows * cell[1] + _LINE + _GAP
        self.image = Image.new("RGB", size, PAPER)
        self._pen, self._font = ImageDraw.Draw(self.image), ImageFont.load_default(15)
        for index, panel in enumerate(preview.panels):
            row, column = divmod(index, columns)
            self._panel(panel, _MARGIN + column * cell[0], _MARGIN + row * cell[1])
        self._footer(size[1] - _MARGIN - _LINE + _GAP)

    def _panel(self, panel: Panel, left: int, top: int) -> None:
        lines = (panel.title, INK), (panel.caption, FAINT_INK), (panel.alarm or "", TOO_HIGH)
        for number, (text, colour) in enumerate(lines):
            self._pen.text(
                (left, top + number * _LINE),
                fitted(text, self._font, self._width),
                colour,
                self._font,
            )
        top += self._caption
        for number, size in enumerate(self._sizes):
            self.image.paste(section_image(panel, number, size), (left, top))
            if len(self._sizes) > 1:
                y = top + round(self._preview.crossing[number] * size[1])
                self._pen.polygon([(left - 7, y - 4), (left - 2, y), (left - 7, y + 4)], FAINT_INK)
            top += size[1] + _GAP
        if not panel.under:
            self._legend(panel, left, top)

    def _legend(self, panel: Panel, left: int, top: int) -> None:
        inside = panel.inside or [np.isfinite(section) for section in panel.sections]
        values = np.concatenate([s[i] for s, i in zip(panel.sections, inside, strict=True)])
        (low, high), base = panel.window, top + _HISTOGRAM
        if panel.look == "classes":
            edges = np.arange(high + 2) - 0.5
        else:
            edges = np.linspace(low, high, _BINS + 1)
        counts, _ = np.histogram(values.astype(float).clip(low, high), edges)
        heights = np.ceil(np.sqrt(counts / max(counts.max(), 1)) * (_HISTOGRAM - 2))
        colours = _colours(panel, (edges[1:] + edges[:-1]) / 2).tolist()
        bars = [FAINT_INK] * len(counts)
        if panel.look == "clipped":
            bars[0] = TOO_LOW if values.min() < low else bars[0]
            bars[-1] = TOO_HIGH if values.max() > high else bars[-1]
        xs = np.linspace(left, left + self._width, len(counts) + 1).round().tolist()
        for index, (begin, end) in enumerate(itertools.pairwise(xs)):
            end = max(begin, end - 1)
            self._pen.rectangle((begin, base, end, base + _RAMP), tuple(colours[index]))
            if heights[index]:
                self._pen.rectangle((begin, base - 1 - heights[index], end, base - 2), bars[index])
        masked = panel.inside and not all(flags.all() for flags in panel.inside)
        labels = format_value(low), "slate blue is masked" if masked else "", format_value(high)
        for index, (label, anchor) in enumerate(zip(labels, ("la", "ma", "ra"), strict=True)):
            place = left + index * self._width // 2, base + _RAMP + 2
            self._pen.text(place, label, FAINT_INK, self._font, anchor)

    def _footer(self, top: int) -> None:
        preview = self._preview
        length = scale_bar_length(preview.extents[0][1])
        end = _MARGIN + max(1, round(length * self._pixels_per_unit))
        self._pen.rectangle((_MARGIN, top + 7, end - 1, top + 11), INK)
        label = _length_label(length, preview.units)
        self._pen.text((end + _GAP, top), label, INK, self._font)
        axes = ", ".join("zyx"[-len(preview.at) :])
        place = f"at {axes} = {', '.join(map(str, preview.at))}"
        text = f"xy above xz, {place}" if len(self._sizes) > 1 else place
        self._pen.text((self.image.width - _MARGIN, top), text, FAINT_INK, self._font, "ra")


def section_image(panel: Panel, number: int, size: tuple[int, int]) -> Image.Image:
    """Draw one section of a panel."""
    section = panel.sections[number]
    colours = _resized(_colours(panel, section), size)
    if panel.under:
        labels, grey = _resized(section, size), _resized(panel.under[number], size) * 255
        around = np.pad(labels, 1, "edge")
        sides = [around[2:, 1:-1], around[:-2, 1:-1], around[1:-1, 2:], around[1:-1, :-2]]
        opacity = np.where(np.not_equal(sides, labels).any(0), 1, _TINT) * (labels > 0)
        colours = opacity[..., None] * colours + ((1 - opacity) * grey)[..., None]
    if panel.inside:
        colours[~_resized(panel.inside[number], size)] = MASKED
    image = Image.fromarray(colours.astype(np.uint8))
    for y, x in np.argwhere(section) if panel.look == "points" else ():
        centre = np.multiply((x + 0.5, y + 0.5), size) / section.shape[::-1]
        ImageDraw.Draw(image).ellipse([*centre - _RING, *centre + _RING], outline=TOO_HIGH)
    return image


def _resized(section: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    """Take the nearest voxel for each pixel of a width and a height."""
    rows, columns = (
        (2 * np.arange(n) + 1) * m // (2 * n)
        for n, m in zip(size[::-1], section.shape, strict=False)
    )
    return np.asarray(section[np.ix_(rows, columns)])


def fitted(text: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int) -> str:
    """Shorten text to a width. It cuts the middle, since names often differ at the ends."""
    text = shown = " ".join(text.split())
    for half in range(len(text) // 2, 0, -1):
        if font.getlength(shown) <= width:
            break
        shown = f"{text[:half]}...{text[-half:]}"
    return shown


def scale_bar_length(width: float) -> float:
    """Choose a scale bar: 1, 2 or 5 times a power of ten, and at most a third of the width."""
    power = 10.0 ** math.floor(math.log10(width / 3))
    return max(n * power for n in (1, 2, 5) if n == 1 or n * power <= width / 3)


def _length_label(length: float, units: str | None) -> str:
    if units not in ("nm", "um", "mm"):
        return f"{length:g} {units or 'world units'}"
    unit = next((u for u in ("mm", "um") if convert(length, units, u) >= 1), "nm")
    return f"{convert(length, units, unit):g} {unit}"


def _colours(panel: Panel, values: NDArray[Any]) -> NDArray[np.uint8]:
    low, high = panel.window
    if panel.look in ("classes", "objects", "points"):
        # Steps of the golden ratio keep any number of hues apart.
        tone = (0.85, 1.0) if panel.under else (0.55, 0.9)  # thin lines need a stronger one
        hues = [colorsys.hsv_to_rgb(0.3 + n * 0.618034, *tone) for n in range(int(high))]
        palette = (np.array([(0, 0, 0), *hues]) * 255).astype(np.uint8)
        return np.asarray(palette[np.rint(values).astype(int)])
    ramp = np.array(_RAMPS.get(panel.look, _GREYS))
    stops, finite = np.linspace(low, high, len(ramp)), np.nan_to_num(values)
    colours = np.stack([np.interp(finite, stops, part) for part in ramp.T], -1)
    if panel.look == "clipped":
        colours[values < low], colours[values > high] = TOO_LOW, TOO_HIGH
    return np.asarray(colours.round(), np.uint8)
