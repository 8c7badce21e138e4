"""Places a report's labels so that none overlap. The page has no script that could measure them."""

import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

# The least width of a plot in CSS pixels, by the class that report.css displays at that width.
PLOT_WIDTHS = {"narrow": 216, "medium": 480, "wide": 780}
FONT_PIXELS = 12
LINE_PIXELS = 16
GAP_PIXELS = 6
MAX_OVERHANG_PIXELS = 18  # beyond the sides of the plot


class Label(NamedTuple):
    """A text and its center, in CSS pixels from the top left of the plot."""

    x: float
    y: float
    text: str
    class_name: str = ""


def estimate_width(text: str) -> float:
    """Return an upper estimate of the pixels that `text` takes in a sans-serif font."""

    def get_em_width(character: str) -> float:
        if character in "MWmw@%" or unicodedata.east_asian_width(character) in "WFA":
            return 1.0
        return 0.78 if character.isupper() else 0.64

    return FONT_PIXELS * sum(map(get_em_width, text))


def place_labels(candidate_lists: Iterable[Iterable[Label]], plot_width: float) -> list[Label]:
    """Return from each list the first candidate that fits and is clear of the earlier labels.

    Labels that are clear of each other at `plot_width` remain so in a wider plot.
    """
    placed: list[tuple[Label, float]] = []  # with half of the width
    for candidates in candidate_lists:
        for label in candidates:
            half_width = estimate_width(label.text) / 2
            overhang = abs(label.x - plot_width / 2) + half_width - plot_width / 2
            if overhang <= MAX_OVERHANG_PIXELS and all(
                abs(label.y - other.y) >= LINE_PIXELS
                or abs(label.x - other.x) >= half_width + other_half_width + GAP_PIXELS
                for other, other_half_width in placed
            ):
                placed.append((label, half_width))
                break
    return [label for label, _ in placed]
