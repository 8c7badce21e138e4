"""The geometry of a report's heatmap."""

import math
from collections.abc import Iterator

import numpy as np

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.history.charts import choose_tick_step
from fisheye_perception.history.database import HEATMAP_CELL_METERS
from fisheye_perception.history.labels import (
    GAP_PIXELS,
    LINE_PIXELS,
    Label,
    estimate_width,
    place_labels,
)
from fisheye_perception.io.drawing import embed_drawing
from fisheye_perception.types import Array

FLOOR_SIDE_PIXELS = 720
MIN_ASPECT_RATIO = 0.4  # of either side to the longer one, which leaves space for labels
OUTLIER_FRACTION = 0.002  # of the person time, ignored at each side when framing the floor map
COLORMAP = [(254, 240, 200), (252, 190, 100), (240, 120, 60), (200, 50, 60), (120, 20, 70)]
MAX_LABEL_FRACTION = 0.6  # of the map's width; a longer name is truncated
LABEL_LINE_OFFSETS = (0, 1, -1, 2, -2)  # the positions that a name tries, in order


class FloorMap:
    """The heatmap's extent, and the transform from floor meters (y up) to SVG pixels."""

    cell_meters = HEATMAP_CELL_METERS

    def __init__(self, cells: Array, room: RoomConfig | None) -> None:
        zones, lines, cameras = (room.zones, room.lines, room.cameras) if room else ({}, {}, {})
        self.zones = {name: zone.floor for name, zone in zones.items() if zone.floor}
        self.lines = {name: line.floor for name, line in lines.items() if line.floor}
        self.cameras = {
            name: camera.pose.position[:2] for name, camera in cameras.items() if camera.pose
        }
        inlier_corners = np.transpose([_find_inlier_range(cells, axis) for axis in (0, 1)])
        shapes = [*self.zones.values(), *self.lines.values(), *self.cameras.values()]
        points = np.vstack([inlier_corners, *map(np.array, shapes)])
        self.drawing = embed_drawing(room.floor_plan) if room else None
        if self.drawing:
            points = np.vstack([points, self.drawing.clamp_corners(points)])
        lower, upper = points.min(0) - 0.25, points.max(0) + 0.25
        padding = np.maximum(0, MIN_ASPECT_RATIO * (upper - lower).max() - (upper - lower)) / 2
        self.lower, self.upper = np.floor(lower - padding), np.ceil(upper + padding)
        self.scale = FLOOR_SIDE_PIXELS / (self.upper - self.lower).max()
        self.size = (self.upper - self.lower) * self.scale
        self.max_person_seconds = cells[:, 2].max()
        self.cells = cells[((cells[:, :2] >= self.lower) & (cells[:, :2] < self.upper)).all(1)]

    def to_pixel(self, x: float, y: float) -> list[float]:
        """Return the SVG coordinates of a floor point."""
        offsets = np.array([x - self.lower[0], self.upper[1] - y])
        return (offsets * self.scale).round(1).tolist()

    def list_ticks(self, axis: int) -> range:
        """Return the grid coordinates in meters."""
        step = choose_tick_step((self.upper - self.lower).max() / 16)
        return range(math.ceil(self.lower[axis] / step) * step, int(self.upper[axis]) + 1, step)

    def list_labels(self, plot_width: float) -> list[Label]:
        """Return the names that have space near their shapes, on a map of that width."""
        zoom = plot_width / self.size[0]
        anchors = [
            (name, np.mean(points, 0), offset)
            for shapes, offset in ((self.zones, 0), (self.lines, -LINE_PIXELS))
            for name, points in shapes.items()
        ]
        anchors += [(name, np.array(point), LINE_PIXELS) for name, point in self.cameras.items()]

        def generate_candidates(name: str, point: Array, offset: int) -> Iterator[Label]:
            text = name
            while estimate_width(text) > MAX_LABEL_FRACTION * plot_width:
                text = text[:-2] + "…"
            x, y = np.multiply(self.to_pixel(*point), zoom)
            half_width = estimate_width(text) / 2
            x = max(half_width, min(x, plot_width - half_width))
            for line_offset in LABEL_LINE_OFFSETS:
                label_y = round(y) + offset + line_offset * LINE_PIXELS
                if LINE_PIXELS / 2 <= label_y <= self.size[1] * zoom - LINE_PIXELS / 2:
                    yield Label(x, label_y, text, "name")

        return place_labels((generate_candidates(*anchor) for anchor in anchors), plot_width)

    def list_axis_ticks(self, axis: int, plot_width: float) -> list[tuple[float, int]]:
        """Return the position, from 0 to 1, and the value of each tick that is labeled."""
        ticks = self.list_ticks(axis)
        label_width = max(estimate_width(str(tick)) for tick in ticks)
        pitch = (LINE_PIXELS if axis else label_width) + GAP_PIXELS
        stride = choose_tick_step(pitch / (ticks.step * self.scale * plot_width / self.size[0]))
        return [
            (self.to_pixel(tick, tick)[axis] / self.size[axis], tick)
            for tick in ticks
            if tick // ticks.step % stride == 0
        ]

    def get_color(self, fraction: float) -> str:
        """Return the CSS color at `fraction`, from 0 (light) to 1 (dark)."""
        stops = np.linspace(0, 1, len(COLORMAP))
        channels = [np.interp(fraction, stops, channel) for channel in np.transpose(COLORMAP)]
        return "#" + bytes(map(round, channels)).hex()


def _find_inlier_range(cells: Array, axis: int) -> Array:
    sorted_cells = cells[cells[:, axis].argsort()]
    cumulative_fractions = sorted_cells[:, 2].cumsum() / sorted_cells[:, 2].sum()
    indices = cumulative_fractions.searchsorted([OUTLIER_FRACTION, 1 - OUTLIER_FRACTION])
    return sorted_cells[indices, axis] + [0, HEATMAP_CELL_METERS]
