"""People as point clouds for Nav2's obstacle layer, configured by `config/nav2_costmaps.yaml`.

The layer clears only along rays from the robot to a cloud's points, and skips clouds that arrive
between two updates. So a constant cloud clears the whole layer around the robot at each update,
and the latest cloud of people marks it again. No trail remains, whichever clouds are lost.
"""

import array
from collections.abc import Sequence

import numpy as np
from sensor_msgs.msg import PointCloud2, PointField
from std_msgs.msg import Header

from fisheye_perception.types import Array, Person

BODY_RADIUS_METERS = 0.25
POINT_SPACING_METERS = 0.05  # Nav2's usual resolution
POINT_HEIGHT_METERS = 0.85  # the center of the nominal body
OUT_OF_RANGE_METERS = 10_000.0  # so far that the rays' spacing is the same anywhere on a map
# Two rays for each cell within 250 cells of the robot, since Nav2 rounds their ends to cells.
CLEARING_RAY_COUNT = 4500
_FIELDS = [
    PointField(name=name, offset=4 * index, datatype=PointField.FLOAT32, count=1)
    for index, name in enumerate("xyz")
]


def people_to_cloud(header: Header, people: Sequence[Person]) -> PointCloud2:
    """Return a horizontal disc of points for each person.

    Without people, the cloud has one point that is out of range. Nav2 rejects an empty cloud as
    malformed, and would keep marking the previous one.
    """
    if not people:
        return _make_cloud(header, np.array([[OUT_OF_RANGE_METERS, 0.0]]))
    radius = round(BODY_RADIUS_METERS / POINT_SPACING_METERS)
    grid = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1).T
    disc = grid[(grid**2).sum(1) <= radius**2] * POINT_SPACING_METERS
    return _make_cloud(header, np.concatenate([person.position + disc for person in people]))


def make_clearing_cloud(header: Header) -> PointCloud2:
    """Return a circle around the map, whose rays cover every cell near a robot."""
    angles = np.linspace(0, 2 * np.pi, CLEARING_RAY_COUNT, endpoint=False)
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    return _make_cloud(header, directions * OUT_OF_RANGE_METERS)


def _make_cloud(header: Header, positions: Array) -> PointCloud2:
    points = np.full((len(positions), 3), POINT_HEIGHT_METERS, "<f4")
    points[:, :2] = positions
    return PointCloud2(
        header=header,
        height=1,
        width=len(points),
        fields=_FIELDS,
        point_step=points.strides[0],
        row_step=points.nbytes,
        data=array.array("B", points.tobytes()),
        is_dense=True,
    )
