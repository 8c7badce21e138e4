"""The static geometry of a room: its layout, walls and furniture.

Lengths are meters. Furniture is made at the origin, for a person who faces -y.
"""

from dataclasses import dataclass

import numpy as np

from fisheye_perception.geometry.pose import Pose
from fisheye_perception.simulation.mesh import MaterialSampler, Mesh, Vector, make_box
from fisheye_perception.types import Array

SEAT_PITCH_METERS = 1.15
ROW_PITCH_METERS = 2.0
AISLE_WIDTH_METERS = 1.5  # along each side wall
FIRST_ROW_Y_METERS = 3.0
DOOR_Y_METERS = 1.2  # in the wall at x = 0
WALKWAY_OFFSET_METERS = 0.65  # behind each row of chairs
DESK_HEIGHT_METERS = 0.73


@dataclass(frozen=True)
class Layout:
    """The floor extends from the origin to (width, depth). Seats face the wall at y = 0."""

    width: float
    depth: float
    height: float
    seats: Array  # (N, 2)

    @classmethod
    def from_person_count(cls, person_count: int, height: float) -> "Layout":
        """Return a room with a quarter more seats than people."""
        seat_count = max(1.25 * person_count, 6)
        row_count = max(round(np.sqrt(seat_count / 2.2)), 1)
        column_count = int(np.ceil(seat_count / row_count))
        x = AISLE_WIDTH_METERS + (np.arange(column_count) + 0.5) * SEAT_PITCH_METERS
        y = FIRST_ROW_Y_METERS + np.arange(row_count) * ROW_PITCH_METERS
        width = 2 * AISLE_WIDTH_METERS + column_count * SEAT_PITCH_METERS
        seats = np.stack(np.meshgrid(x, y), -1).reshape(-1, 2)
        return cls(width, float(y[-1]) + 1.6, height, seats)

    @property
    def walls(self) -> list[tuple[Vector, float, float]]:
        """Each wall's first corner, heading in radians and length. The last has the door."""
        corners = [(0, 0), (self.width, 0), (self.width, self.depth), (0, self.depth)]
        lengths = (self.width, self.depth) * 2
        return [((*corners[index], 0), index * np.pi / 2, lengths[index]) for index in range(4)]

    def plan_route(self, seat: Array) -> Array:
        """Return (5, 2) waypoints from outside the door, through the nearer aisle, to `seat`."""
        aisle_x = 0.95 if seat[0] < self.width * 0.55 else self.width - 0.95
        row_y = seat[1] + WALKWAY_OFFSET_METERS
        entrance = [(-0.5, DOOR_Y_METERS), (aisle_x, DOOR_Y_METERS)]
        return np.array([*entrance, (aisle_x, row_y), (seat[0] - 0.3, row_y), seat])

    def sample_camera_poses(self, camera_count: int, rng: np.random.Generator) -> list[Pose]:
        """Return poses on a grid under the ceiling, with random yaw and a small tilt."""
        row_count = max(round(np.sqrt(camera_count * self.depth / self.width)), 1)
        poses = []
        for row, indices in enumerate(np.array_split(np.arange(camera_count), row_count)):
            for column in range(len(indices)):
                x = self.width * (column + 1) / (len(indices) + 1)
                y = self.depth * (1 - (row + 0.9) / (row_count + 1))
                position = np.round([x, y, self.height - 0.08], 2).tolist()
                angles = rng.uniform([-180, -3, -3], [180, 3, 3]).round(1).tolist()
                poses.append(Pose(tuple(position), *angles))
        return poses

    def sample_placements(self, count: int, rng: np.random.Generator) -> Array:
        """Return up to `count` rows of x, y and heading in radians, at least 0.6 m apart."""
        rows = rng.uniform([0.6, 0.6, 0], [self.width - 0.6, self.depth - 0.6, 6.3], (count, 3))
        is_close = np.linalg.norm(rows[:, None, :2] - rows[:, :2], axis=2) < 0.6
        return rows[~np.tril(is_close, -1).any(1)]


def make_enclosure(layout: Layout, materials: MaterialSampler) -> list[Mesh]:
    """Return the floor, the ceiling, the door, and the walls with their fixtures."""
    rng = materials.rng
    paint = materials.sample_gray(0.6, 0.98)
    plaster = materials.sample_noise(0.012)
    is_wooden = rng.random() < 0.25
    color = materials.sample_wood_color() if is_wooden else materials.sample_gray(0.18, 0.7)
    tile_size = rng.uniform(0.5, 1.5)
    center = (layout.width / 2, layout.depth / 2)
    slab_size = (layout.width, layout.depth, 0.02)
    meshes = [
        make_box((*center, -0.01), slab_size, color, materials.sample_flooring(), 0, tile_size),
        make_box((*center, layout.height + 0.01), slab_size, paint * 1.4, plaster),
        make_box((0, DOOR_Y_METERS, 1.05), (0.1, 1.05, 2.1), np.full(3, 0.85), plaster),
        make_box((0, DOOR_Y_METERS, 1.02), (0.12, 0.9, 2.04), np.full(3, 0.16), plaster),
    ]
    for index, (corner, heading, length) in enumerate(layout.walls):
        size = (length, 0.04, layout.height)
        wall = make_box((length / 2, -0.02, layout.height / 2), size, paint, plaster)
        fixtures = _make_fixtures(materials, length - (DOOR_Y_METERS + 0.8 if index == 3 else 0))
        meshes += [mesh.transform(corner, heading) for mesh in (wall, *fixtures)]
    return meshes


def make_desk_rows(layout: Layout, materials: MaterialSampler, chair: list[Mesh]) -> list[Mesh]:
    """Return a desk and `chair` for every seat, and some bags on the floor."""
    rng = materials.rng
    color = materials.sample_wood_color()
    grain = materials.sample_noise(0.05, anisotropy=10)
    meshes = []
    for x, y in layout.seats:
        heading = rng.normal(0, 0.12)
        desk = _make_desk(materials, SEAT_PITCH_METERS - 0.02, color, grain)
        meshes += [mesh.transform((x, y, 0)) for mesh in desk]
        meshes += [mesh.transform((x, y, 0), heading) for mesh in chair]
        if rng.random() < 0.25:
            bag = _make_prop(materials, (0.34, 0.22, 0.42), roundness=0.6)
            meshes.append(bag.transform((x + 0.5, y - 0.1, 0), rng.uniform(0, 3)))
    return meshes


def make_scattered_furniture(seats: Array, props: Array, materials: MaterialSampler) -> list[Mesh]:
    """Return chairs, some with desks, and other objects at two arrays of placements."""
    rng = materials.rng
    color = materials.sample_wood_color()
    grain = materials.sample_noise(0.06, anisotropy=10)
    meshes = []
    for x, y, heading in seats:
        parts = sample_chair(materials)
        if rng.random() < 0.6:
            parts += _make_desk(materials, rng.uniform(0.8, 1.8), color, grain)
        meshes += [mesh.transform((x, y, 0), heading) for mesh in parts]
    for x, y, heading in props:
        size = tuple(rng.uniform([0.25, 0.25, 0.15], [1.1, 0.6, 1.6]))
        prop = _make_prop(materials, size, roundness=max(rng.uniform(-1, 1), 0))
        meshes.append(prop.transform((x, y, 0), heading))
    return meshes


def make_clutter(layout: Layout, materials: MaterialSampler) -> list[Mesh]:
    """Return printed panels on the floor and the walls, to imitate the clutter of real rooms."""
    rng = materials.rng
    meshes = []
    for x, y, heading in layout.sample_placements(int(rng.integers(5, 40)), rng):
        size = tuple(rng.uniform([0.4, 0.4, 0.01], [2, 2, 0.05]))
        meshes.append(_make_prop(materials, size, is_printed=True).transform((x, y, 0), heading))
    for corner, heading, length in layout.walls:
        for x in np.arange(1.0, length - 1, 2):
            shelf = _make_prop(materials, (2, 0.2, rng.uniform(1, 2.4)), is_printed=True)
            if rng.random() < 0.6:
                meshes.append(shelf.transform((float(x), 0, 0)).transform(corner, heading))
    return meshes


def _make_fixtures(materials: MaterialSampler, length: float) -> list[Mesh]:
    """Return windows, posters and cupboards for a wall along +x."""
    rng = materials.rng
    meshes = []
    left = 0.4
    while left + (width := rng.uniform(0.5, 2.2)) < length:
        category = rng.random()
        x = left + width / 2
        if category < 0.3:
            pane_color = np.full(3, rng.uniform(0.9, 1.5, 3).mean())
            texture = materials.sample_noise(0.02)
            meshes += [
                make_box((x, 0, 1.5), (width, 0.04, 1.2), materials.sample_color(), texture),
                make_box((x, 0, 1.5), (width - 0.1, 0.06, 1.1), pane_color, texture),
            ]
        elif category < 0.55:
            poster = _make_prop(materials, (width / 2, 0.03, rng.uniform(0.4, 1)))
            meshes.append(poster.transform((x, 0, 1.1)))
        elif category < 0.85:
            cupboard = _make_prop(materials, (width, 0.4, rng.uniform(0.6, 2)))
            meshes.append(cupboard.transform((x, 0.2, 0)))
        left += width + rng.uniform(0.1, 0.6)
    return meshes


def sample_chair(materials: MaterialSampler) -> list[Mesh]:
    """Return a plain or a swivel chair, some with a coat: the commonest false positives."""
    rng = materials.rng
    meshes = make_plain_chair(materials) if rng.random() < 0.5 else _make_swivel_chair(materials)
    if rng.random() < 0.25:
        color, fabric = materials.sample_color(), materials.sample_fabric()
        meshes.append(make_box((0, 0.26, 0.72), (0.62, 0.2, 0.66), color, fabric, roundness=0.55))
    return meshes


def _make_swivel_chair(materials: MaterialSampler) -> list[Mesh]:
    rng = materials.rng
    color = materials.sample_gray(0.04, 0.16) if rng.random() < 0.7 else materials.sample_color()
    cloth = materials.sample_noise(0.08)
    metal = materials.sample_gray(0.05, 0.5)
    backrest = rng.uniform(0.4, 0.75)
    roundness = rng.uniform(0.4, 0.8)
    leg = make_box((0.16, 0, 0.06), (0.32, 0.04, 0.04), metal, cloth)
    meshes = [
        make_box((0, -0.08, 0.42), (0.56, 0.54, 0.12), color, cloth, roundness=0.6),
        make_box((0, 0.24, 0.52 + backrest / 2), (0.54, 0.12, backrest), color, cloth, roundness),
        make_box((0, 0, 0.22), (0.06, 0.06, 0.36), metal, cloth),
        *(leg.transform((0, 0, 0), index * 2 * np.pi / 5) for index in range(5)),
        *(make_box((x, -0.02, 0.65), (0.07, 0.34, 0.05), color, cloth, 0.5) for x in (-0.3, 0.3)),
    ]
    if rng.random() < 0.3:  # a headrest
        meshes.append(make_box((0, 0.25, 0.62 + backrest), (0.28, 0.1, 0.17), color, cloth, 0.8))
    return meshes


def make_plain_chair(materials: MaterialSampler) -> list[Mesh]:
    """Return a chair with four legs, which faces -y."""
    rng = materials.rng
    color = materials.sample_color()
    cloth = materials.sample_noise(0.06)
    backrest = rng.uniform(0.3, 0.6)
    roundness = rng.uniform(0.1, 0.6)
    metal = materials.sample_color() / 2
    meshes = [
        make_box((0, -0.08, 0.42), (0.5, 0.48, 0.07), color, cloth, roundness),
        make_box((0, 0.2, 0.5 + backrest / 2), (0.48, 0.06, backrest), color, cloth, roundness),
    ]
    for x in (-0.2, 0.2):
        meshes.append(make_box((x, -0.27, 0.2), (0.03, 0.03, 0.4), metal, cloth))
        meshes.append(make_box((x, 0.18, 0.3), (0.03, 0.03, 0.6), metal, cloth))
    if rng.random() < 0.4:  # armrests
        for x in (-0.28, 0.28):
            meshes.append(make_box((x, -0.05, 0.64), (0.05, 0.32, 0.03), metal, cloth))
    return meshes


def _make_desk(materials: MaterialSampler, width: float, color: Array, grain: Array) -> list[Mesh]:
    rng = materials.rng
    top = DESK_HEIGHT_METERS
    meshes = [make_box((0, -0.62, top - 0.015), (width, 0.6, 0.03), color, grain)]
    for x in (0.04 - width / 2, width / 2 - 0.04):
        for y in (-0.37, -0.87):
            meshes.append(make_box((x, y, 0.35), (0.04, 0.04, 0.7), np.full(3, 0.2), grain))
    if rng.random() < 0.4:  # a laptop
        gray = materials.sample_gray(0.08, 0.7)
        height = rng.uniform(0.2, 0.4)
        screen = materials.sample_print()
        meshes += [
            make_box((0, -0.55, top + 0.01), (0.33, 0.22, 0.02), gray, grain),
            make_box((0, -0.68, top + height / 2), (1.5 * height, 0.02, height), gray, screen),
        ]
    for _ in range(rng.integers(4)):
        size = rng.uniform([0.08, 0.08, 0.005], [0.25, 0.3, 0.06 if rng.random() < 0.8 else 0.25])
        position = (rng.uniform(-0.35, 0.35) * width, rng.uniform(-0.78, -0.48), top)
        meshes.append(_make_prop(materials, tuple(size)).transform(position, rng.normal(0, 0.4)))
    return meshes


def _make_prop(
    materials: MaterialSampler, size: Vector, roundness: float = 0.0, is_printed: bool = False
) -> Mesh:
    """Return a book, a bag, a bin or a cupboard, depending on `size`."""
    is_printed = is_printed or materials.rng.random() < 0.45
    color = np.full(3, 0.9) if is_printed else materials.sample_color()
    texture = materials.sample_print() if is_printed else materials.sample_fabric()
    return make_box((0, 0, size[2] / 2), size, color, texture, roundness, max(size))
