"""The geometry of a report's charts over time."""

import math
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import groupby, pairwise
from typing import NamedTuple

from fisheye_perception.history.database import DAY_SECONDS, HOUR_SECONDS, CountRow
from fisheye_perception.history.labels import (
    GAP_PIXELS,
    LINE_PIXELS,
    Label,
    estimate_width,
    place_labels,
)
from fisheye_perception.history.local_time import (
    choose_step,
    generate_boundaries,
    get_overlap_seconds,
    to_local_datetime,
)
from fisheye_perception.history.steps import summarize_step

CHART_WIDTH = 10_000  # in SVG units, which are rounded to integers
CHART_HEIGHT = 1000
MAX_DAY_LABEL_SECONDS = 100 * DAY_SECONDS  # a longer range is labeled by month
MAX_TIME_STEP_SECONDS = 6 * HOUR_SECONDS  # between labeled times; above it, only dates
MAX_SEPARATORS = 31
_WIDEST_DATE = datetime(2026, 5, 20)


class _CalendarUnit(NamedTuple):
    """Of the units whose index is a multiple of a stride, each gets a label."""

    seconds: int
    get_index: Callable[[datetime], int]
    patterns: tuple[str, ...]
    strides: tuple[int, ...]


# A day whose index is a multiple of 7 is a Monday.
_DAY = _CalendarUnit(
    DAY_SECONDS, lambda date: date.toordinal() - 1, ("%a %-d %b", "%-d %b"), (1, 2, 3, 7, 14, 28)
)
_MONTH = _CalendarUnit(
    30 * DAY_SECONDS,
    lambda date: 12 * date.year + date.month - 1,
    ("%b %Y",),
    (1, 2, 3, 4, 6, 12, 24, 60, 120),
)


class TimeAxis:
    """Converts one value per step to SVG geometry. The methods are called by the template."""

    size = CHART_WIDTH, CHART_HEIGHT

    def __init__(self, boundaries: list[int], expected_range: tuple[float, float]) -> None:
        self.start, self.end = boundaries[0], boundaries[-1]
        self._boundaries = boundaries
        self._expected_range = expected_range
        self._xs = [round(self._normalize_time(boundary) * CHART_WIDTH) for boundary in boundaries]
        self._unit = _DAY if self.end - self.start <= MAX_DAY_LABEL_SECONDS else _MONTH
        days = list(generate_boundaries(self.start, self.end, DAY_SECONDS))[:-1]
        units = groupby(days, lambda day: self._unit.get_index(to_local_datetime(day)))
        self._unit_boundaries = [*(next(unit_days) for _, unit_days in units), self.end]

    def build_step_path(self, values: Iterable[float], max_value: float, is_filled: bool) -> str:
        """Return the path data of a step function, which is interrupted at each NaN."""
        ys = [
            None if math.isnan(value) else round(CHART_HEIGHT * (1 - value / max_value))
            for value in values
        ]
        commands = []
        for is_gap, group in groupby(self._group_runs(ys), key=lambda run: run[0] is None):
            if not is_gap:
                runs = list(group)
                first_y, first_x, _ = runs[0]
                commands.append(f"M{first_x} {CHART_HEIGHT if is_filled else first_y}")
                commands += [f"V{y}H{end_x}" for y, _, end_x in runs]
                commands.append(f"V{CHART_HEIGHT}Z" if is_filled else "")
        return "".join(commands)

    def find_marks(self, rows: list[CountRow], field: str) -> list[tuple[float, int, int]]:
        """Return the fraction, start x and end x of each run of steps with `field` above zero.

        `field` is `unknown_seconds` or `degraded_seconds`. Fractions are rounded up to quarters.
        """
        levels = []
        for row, (start, end) in zip(rows, pairwise(self._boundaries), strict=True):
            duration = get_overlap_seconds([(start, end)], *self._expected_range)
            step = summarize_step(row, start, duration)
            fraction = getattr(step, field) / (end - start)
            levels.append(min(math.ceil(fraction * 4) / 4, 1))
        return [run for run in self._group_runs(levels) if run[0]]

    def list_labels(self, plot_width: int) -> list[Label]:
        """Return times at their ticks and, in a row below, dates centered on their days."""
        duration = self.end - self.start
        time_step = choose_step(duration, int(plot_width // (_get_pitch("00:00") + GAP_PIXELS)))
        ticks = generate_boundaries(self.start, self.end, time_step)
        labels = [
            Label(self._normalize_time(tick) * plot_width, 0, f"{to_local_datetime(tick):%H:%M}")
            for tick in list(ticks)[1:-1]
            if time_step <= MAX_TIME_STEP_SECONDS
        ]
        date_y = LINE_PIXELS if labels else 0
        unit_width = plot_width * self._unit.seconds / duration
        # The first pattern is used only if every unit has space for it.
        options = [(self._unit.patterns[0], 1)]
        options += [(self._unit.patterns[-1], stride) for stride in self._unit.strides]
        pattern, stride = next(
            (o for o in options if o[1] * unit_width >= _get_pitch(_WIDEST_DATE.strftime(o[0]))),
            options[-1],
        )
        # Whole units come first, so that a partial one at either end yields to its neighbor.
        for start, end in sorted(pairwise(self._unit_boundaries), key=lambda s: s[0] - s[1]):
            local_time = to_local_datetime(start)
            if self._unit.get_index(local_time) % stride == 0:
                x = self._normalize_time((start + end) / 2) * plot_width
                labels.append(Label(x, date_y, local_time.strftime(pattern), "date"))
        return place_labels(([label] for label in labels), plot_width)

    def list_separators(self) -> list[float]:
        """Return where each day or month starts, from 0 to 1, unless there are too many."""
        starts = self._unit_boundaries[1:-1]
        return list(map(self._normalize_time, starts)) if len(starts) <= MAX_SEPARATORS else []

    def _normalize_time(self, timestamp: float) -> float:
        return (timestamp - self.start) / (self.end - self.start)

    def _group_runs[Value](self, values: list[Value]) -> Iterator[tuple[Value, int, int]]:
        for value, group in groupby(range(len(values)), key=values.__getitem__):
            indices = list(group)
            yield value, self._xs[indices[0]], self._xs[indices[-1] + 1]


def choose_tick_step(min_step: float) -> int:
    """Return the smallest of 1, 2, 5, 10, 20 and so on that is at least `min_step`."""
    steps = (factor * 10**exponent for exponent in range(20) for factor in (1, 2, 5))
    return next(step for step in steps if step >= min_step)


def _get_pitch(text: str) -> float:
    return estimate_width(text) + GAP_PIXELS
