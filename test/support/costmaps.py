"""A model of a Nav2 costmap with one `nav2_costmap_2d::ObstacleLayer` of PointCloud2 sources.

It follows the behavior of obstacle_layer.cpp, observation_buffer.cpp and costmap_layer.cpp at
navigation2 f5947c702. Where Jazzy, Kilted and Lyrical differ, that version discards more input.
"""

import math
from dataclasses import dataclass, field

import numpy as np

FREE = 0
LETHAL = 254
NO_INFORMATION = 255
RESOLUTION = 0.05


def read_points(cloud):
    """Return the (N, 3) points of a cloud, by the offsets of its fields."""
    offsets = {entry.name: entry.offset for entry in cloud.fields}
    columns = [
        np.ndarray(cloud.width, "<f4", cloud.data, offsets[name], cloud.point_step)
        for name in "xyz"
    ]
    return np.column_stack(columns).astype(float)


@dataclass
class ObservationSource:
    """Nav2's parameters with its defaults, and the latest observation, which never expires."""

    topic: str
    data_type: str = "LaserScan"
    sensor_frame: str = ""
    marking: bool = True
    clearing: bool = False
    min_obstacle_height: float = 0.0
    max_obstacle_height: float = 0.0
    obstacle_max_range: float = 2.5
    raytrace_max_range: float = 3.0
    expected_update_rate: float = 0.0
    receive_time: float = field(default=0.0, init=False)
    observation: tuple | None = field(default=None, init=False)


class Costmap:
    """A square grid, indexed by (x, y). `base_costs` are those of the preceding layers.

    `origin` is its lower left corner, or None for a rolling window around the robot.
    """

    def __init__(self, layer_parameters, size_meters, origin=None):
        self._combination_method = layer_parameters.get("combination_method", 1)
        names = layer_parameters["observation_sources"].split()
        self.sources = [ObservationSource(**layer_parameters[name]) for name in names]
        self._size_meters = size_meters
        self._size = round(size_meters / RESOLUTION)
        self._is_rolling = origin is None
        self._origin = np.array(origin or (0.0, 0.0))
        self._layer_costs = np.full((self._size, self._size), NO_INFORMATION, np.uint8)
        self.base_costs = np.full_like(self._layer_costs, FREE)
        self.robot_position = (0.0, 0.0)
        self.room_pose = (0.0, 0.0, 0.0)  # x, y and yaw of the clouds' frame in the global frame
        self.now = 0.0
        self.is_current = True

    def receive(self, topic, cloud):
        is_valid = cloud.width and len(cloud.data) == cloud.row_step * cloud.height > 0
        for source in self.sources:
            if (source.topic, source.data_type) == (topic, "PointCloud2") and is_valid:
                x, y, z = read_points(cloud).T
                *translation, yaw = self.room_pose
                cos, sin = math.cos(yaw), math.sin(yaw)
                points = np.column_stack([cos * x - sin * y, sin * x + cos * y]) + translation
                is_kept = (source.min_obstacle_height <= z) & (z <= source.max_obstacle_height)
                origins = {"": translation, "base_link": self.robot_position}
                source.observation = np.array(origins[source.sensor_frame]), points[is_kept]
                source.receive_time = self.now

    def update(self):
        """Clear, then mark, and return the master grid."""
        if self._is_rolling:
            self._move_window()
        self.is_current = not any(
            0 < source.expected_update_rate < self.now - source.receive_time
            for source in self.sources
        )
        sources = [s for s in self.sources if s.observation and self._is_inside(s.observation[0])]
        for source in sources:
            if source.clearing and self.is_current:
                self._trace_rays(*source.observation, source.raytrace_max_range)
        for source in sources:
            if source.marking:
                origin, points = source.observation
                is_near = np.hypot(*(points - origin).T) <= source.obstacle_max_range
                cells = self.to_cells(points[is_near & self._is_inside(points)])
                self._layer_costs[tuple(cells.T)] = LETHAL
        is_higher = self._layer_costs > self.base_costs
        is_written = {0: True, 1: is_higher | (self.base_costs == NO_INFORMATION), 2: is_higher}
        mask = is_written[self._combination_method] & (self._layer_costs != NO_INFORMATION)
        return np.where(mask, self._layer_costs, self.base_costs)

    def to_cells(self, points):
        return np.floor((np.asarray(points) - self._origin) / RESOLUTION).astype(int)

    def to_positions(self, cells):
        return self._origin + (cells + 0.5) * RESOLUTION

    def _is_inside(self, points):
        cells = self.to_cells(points)
        return ((cells >= 0) & (cells < self._size)).all(-1)

    def _move_window(self):
        corner = np.subtract(self.robot_position, self._size_meters / 2)
        shift = ((corner - self._origin) / RESOLUTION).astype(int)
        self._origin = self._origin + shift * RESOLUTION
        padded = np.pad(self._layer_costs, self._size, constant_values=NO_INFORMATION)
        x, y = np.clip(shift, -self._size, self._size) + self._size
        self._layer_costs = padded[x : x + self._size, y : y + self._size]

    def _trace_rays(self, origin, points, max_range):
        """Free the cells of a Bresenham line to each point, clipped to the grid and the range."""
        directions = points - origin
        limits = np.where(directions < 0, self._origin, self._origin + self._size_meters)
        with np.errstate(divide="ignore"):
            scales = np.abs((limits - origin) / directions).min(1).clip(max=1)
        end_cells = self.to_cells(origin + directions * scales[:, None]).clip(0, self._size - 1)
        start_cell = self.to_cells(origin)
        deltas = np.unique(end_cells, axis=0) - start_cell
        lengths = np.abs(deltas).max(1, keepdims=True).clip(min=1)
        distances = np.hypot(*deltas.T)[:, None].clip(min=1)
        step_counts = (lengths * np.minimum(1, math.ceil(max_range / RESOLUTION) / distances)) // 1
        steps = np.minimum(np.arange(step_counts.max(initial=0) + 1), step_counts)
        x, y = (
            start + np.sign(delta) * ((steps * np.abs(delta) + lengths // 2) / lengths).astype(int)
            for start, delta in zip(start_cell, deltas.T[..., None], strict=True)
        )
        self._layer_costs[x, y] = FREE
