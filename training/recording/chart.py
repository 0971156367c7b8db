"""Loss curves as a PNG. Pillow draws them in less time than a plotting library takes to import."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from plait.training.recording.folder import Line

WIDTH, HEIGHT = 1200, 800  # of one panel
LEFT, TOP, RIGHT, BOTTOM = 110, 60, 1150, 700  # of its plotting area
KEY_WIDTH, KEY_ROWS, KEY_CHARACTERS = 600, 24, 40  # of one column of the legend, which stands beside the panels
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]  # Okabe and Ito's
FAINT, BAND = "55", "28"  # opacities
FEW = 4  # settings; with more, only the held-out curves are drawn
POINTS = 400  # at most, on a curve; more are averaged
EARLY = 0.03  # the share of the training curve, at its steep start, that may leave the picture


class Unit(NamedTuple):
    title: str
    held_out: str  # the metrics that have it
    training: str = ""


PER_TOKEN = Unit(
    "loss, in nats per token: held-out (solid, with a ring at its best) and training (faint)", "val_loss", "loss"
)
PER_BYTE = Unit("held-out loss, in bits per byte, with a ring at its best", "val_bits_per_byte")


class Curve(NamedTuple):
    number: int  # in the legend, from 1
    held_out: bool
    points: np.ndarray  # [count, 4]: the place, the mean and standard deviation over the seeds, and the step


def loss_chart(settings: Mapping[str, Sequence[Sequence[Line]]], axes: Sequence[str], unit: Unit = PER_TOKEN) -> bytes:
    """For each named setting, the metrics of its seeds. One panel for each of `axes` (`step` or `seconds`)."""
    columns = math.ceil(len(settings) / KEY_ROWS) * (len(settings) > 1)
    picture = Image.new("RGB", (WIDTH * len(axes) + KEY_WIDTH * columns, HEIGHT), "white")
    for place, axis in enumerate(axes):
        curves = []
        for number, seeds in enumerate(settings.values(), 1):
            training, held_out = (averaged(seeds, axis, key) for key in (unit.training, unit.held_out))
            curves += [Curve(number, False, training)] * (len(settings) <= FEW or not len(held_out))
            curves += [Curve(number, True, held_out)]
        drawn = panel([curve for curve in curves if len(curve.points)], axis, unit.title, numbered=len(settings) > 1)
        picture.paste(drawn, (place * WIDTH, 0))
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(22)
    for index, name in enumerate(settings if columns else ()):
        x, y = WIDTH * len(axes) + KEY_WIDTH * (index // KEY_ROWS), TOP + 28 * (index % KEY_ROWS)
        draw.line([(x, y), (x + 40, y)], colour(index + 1), width=5)
        shortened = "..." * (len(name) > KEY_CHARACTERS) + name[-KEY_CHARACTERS:]
        draw.text((x + 52, y), f"{index + 1}  {shortened}", "black", font, anchor="lm")
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()


def colour(number: int) -> str:
    """Past the palette, hues a golden angle apart, by turns dark and light."""
    if number <= len(COLOURS):
        return COLOURS[number - 1]
    return "#" + bytes(ImageColor.getrgb(f"hsl({number * 137.5 % 360}, 70%, {30 + 12 * (number % 3)}%)")).hex()


def averaged(seeds: Sequence[Sequence[Line]], axis: str, key: str) -> np.ndarray:
    """A curve's points, as far as all the seeds that have any reach."""
    found = [[(line[axis], line[key], line["step"]) for line in lines if key in line] for lines in seeds]
    each: list[np.ndarray] = [np.array(points) for points in found if points]
    if not each:
        return np.empty((0, 4))
    places, _, steps = min(each, key=lambda points: points[-1, 0]).T
    values = np.array([np.interp(places, *points.T[:2]) for points in each])
    points = np.stack([places, values.mean(0), values.std(0, ddof=int(len(each) > 1)), steps], axis=1)
    return np.array([part.mean(0) for part in np.array_split(points, min(POINTS, len(points)))])


def ticks(low: float, high: float) -> np.ndarray:
    """Up to about nine round numbers that span the range."""
    rough = (high - low or abs(high) or 1) / 8
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / gap)
    return np.arange(first, max(math.ceil(high / gap), first + 1) + 1) * gap


def panel(curves: Sequence[Curve], axis: str, title: str, numbered: bool) -> Image.Image:
    picture = Image.new("RGB", (WIDTH, HEIGHT), "white")
    draw, font = ImageDraw.Draw(picture, "RGBA"), ImageFont.load_default(22)
    shown = np.concatenate([curve.points[int(EARLY * len(curve.points)) :] for curve in curves] or [np.zeros((1, 3))])
    xs, ys = ticks(0, shown[:, 0].max()), ticks((shown[:, 1] - shown[:, 2]).min(), shown[:, 1].max())

    def pixel(x: float, y: float) -> tuple[float, float]:
        return LEFT + (RIGHT - LEFT) * x / xs[-1], BOTTOM - (BOTTOM - TOP) * (y - ys[0]) / (ys[-1] - ys[0])

    def square_round(point: np.ndarray, radius: int) -> tuple[float, float, float, float]:
        x, y = pixel(*point[:2])
        return x - radius, y - radius, x + radius, y + radius

    for x in xs:
        draw.line([pixel(x, ys[0]), pixel(x, ys[-1])], "#e4e4e4")
        draw.text((pixel(x, 0)[0], BOTTOM + 12), f"{x:,.10g}", "black", font, anchor="ma")
    for y in ys:
        draw.line([pixel(0, y), pixel(xs[-1], y)], "#e4e4e4")
        draw.text((LEFT - 12, pixel(0, y)[1]), f"{y:.6g}", "black", font, anchor="rm")
    for number, held_out, points in curves:
        if held_out and len(points) > 1 and points[:, 2].any():
            edges = [pixel(x, y + sign * spread) for sign in (1, -1) for x, y, spread, _ in points[::sign]]
            draw.polygon(edges, colour(number) + BAND)
    for number, held_out, points in curves:
        ink = colour(number) + FAINT * (not held_out)
        draw.line([pixel(x, y) for x, y, *_ in points], ink, width=3)
        for point in points if len(points) == 1 or (held_out and len(curves) <= 2 * FEW) else ():
            draw.ellipse(square_round(point, 5), ink)
    for number, held_out, points in curves:
        if held_out and len(trained := points[points[:, 3] > 0]):  # the starting model is never the best
            best = trained[trained[:, 1].argmin()]
            draw.ellipse(square_round(best, 13), "white" if numbered else None, colour(number), width=3)
            draw.text(pixel(*best[:2]), str(number) * numbered, "black", ImageFont.load_default(15), anchor="mm")
    draw.rectangle((LEFT - 3, 0, WIDTH, TOP - 14), "white")  # hides the steep start
    draw.text((LEFT, TOP - 24), title, "black", font, anchor="ls")
    draw.text(((LEFT + RIGHT) / 2, BOTTOM + 52), axis, "black", font, anchor="ma")
    return picture
