"""Loss curves as a PNG. Pillow draws them in less time than a plotting library takes to import."""

import io
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

WIDTH, HEIGHT = 1200, 800  # of one panel
LEFT, TOP, RIGHT, BOTTOM = 110, 60, 1150, 700  # of its plotting area
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]  # Okabe and Ito's
FAINT = "55"  # opacity
POINTS = 400  # at most, on a curve; more are averaged
EARLY = 0.03  # the share of the training curve, at its steep start, that may leave the picture


class Curve(NamedTuple):
    label: str
    colour: str
    dots: bool
    points: np.ndarray  # [count, 2]


def loss_chart(runs: Mapping[str, Sequence[Mapping[str, Any]]], axes: Sequence[str]) -> bytes:
    """Each named run's metrics, in one panel for each of `axes` (`step` or `seconds`)."""
    picture = Image.new("RGB", (WIDTH * len(axes), HEIGHT), "white")
    for place, axis in enumerate(axes):
        curves = []
        for (name, lines), colour in zip(runs.items(), itertools.cycle(COLOURS)):
            for key, kind, dots in (("loss", "training", False), ("val_loss", "held-out", True)):
                if points := [(line[axis], line[key]) for line in lines if key in line]:
                    label = f"{name}, {kind}" if len(runs) > 1 else kind
                    curves.append(Curve(label, colour if dots else colour + FAINT, dots, thinned(np.array(points))))
        picture.paste(panel(curves, axis), (place * WIDTH, 0))
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()


def thinned(points: np.ndarray) -> np.ndarray:
    if len(points) <= POINTS:
        return points
    return np.array([part.mean(0) for part in np.array_split(points, POINTS)])


def ticks(low: float, high: float) -> np.ndarray:
    """Up to about nine round numbers that span the range."""
    rough = (high - low or abs(high) or 1) / 8
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / gap)
    return np.arange(first, max(math.ceil(high / gap), first + 1) + 1) * gap


def panel(curves: Sequence[Curve], axis: str) -> Image.Image:
    picture = Image.new("RGB", (WIDTH, HEIGHT), "white")
    draw, font = ImageDraw.Draw(picture, "RGBA"), ImageFont.load_default(22)
    shown = np.concatenate([curve.points[int(EARLY * len(curve.points)) :] for curve in curves] or [np.zeros((1, 2))])
    xs, ys = ticks(0, shown[:, 0].max()), ticks(shown[:, 1].min(), shown[:, 1].max())

    def pixel(x: float, y: float) -> tuple[float, float]:
        return LEFT + (RIGHT - LEFT) * x / xs[-1], BOTTOM - (BOTTOM - TOP) * (y - ys[0]) / (ys[-1] - ys[0])

    def trace(pixels: list[tuple[float, float]], curve: Curve) -> None:
        draw.line(pixels, curve.colour, width=3)
        for centre in pixels if curve.dots or len(pixels) == 1 else []:
            draw.circle(centre, 5, curve.colour)

    for x in xs:
        draw.line([pixel(x, ys[0]), pixel(x, ys[-1])], "#e4e4e4")
        draw.text((pixel(x, 0)[0], BOTTOM + 12), f"{x:,.10g}", "black", font, anchor="ma")
    for y in ys:
        draw.line([pixel(0, y), pixel(xs[-1], y)], "#e4e4e4")
        draw.text((LEFT - 12, pixel(0, y)[1]), f"{y:.6g}", "black", font, anchor="rm")
    for row, curve in enumerate(curves):
        trace([pixel(x, y) for x, y in curve.points], curve)
        height = TOP + 25 + 30 * row
        trace([(RIGHT - 55, height), (RIGHT - 15, height)], curve)
        draw.text((RIGHT - 70, height), curve.label, "black", font, anchor="rm")
    draw.rectangle((LEFT - 3, 0, WIDTH, TOP - 6), "white")  # hides the steep start
    draw.text((LEFT, TOP - 20), "loss, in nats per token", "black", font, anchor="ls")
    draw.text(((LEFT + RIGHT) / 2, BOTTOM + 52), axis, "black", font, anchor="ma")
    return picture
