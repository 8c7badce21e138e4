"""Textured triangle meshes, and random materials for them. Colors are BGR, from 0 to 1."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from fisheye_perception.geometry.pose import Z_AXIS, make_rotation_matrix
from fisheye_perception.types import Array, BgrImage

MAX_EDGE_METERS = 0.14  # straight edges curve in a fisheye, so large faces are subdivided
TEXTURE_SIZE_PIXELS = 128

type Vector = tuple[float, ...]


@dataclass(frozen=True)
class Mesh:
    """The color of a point is that of its vertices times the repeating texture."""

    vertices: Array  # (V, 3) meters
    faces: Array  # (F, 3) vertex indices
    colors: Array  # (V, 3)
    uv: Array  # (V, 2)
    texture: Array  # (height, width, 3)

    def transform(self, position: Vector, heading: float = 0.0) -> "Mesh":
        """Return the mesh rotated about z by `heading` radians, then translated by `position`."""
        rotation = make_rotation_matrix(Z_AXIS, heading)
        return replace(self, vertices=self.vertices @ rotation.T + position)

    @cached_property
    def normals(self) -> Array:
        """The (V, 3) unit normals."""
        a, b, c = self.vertices[self.faces.T]
        components = np.repeat(np.cross(b - a, c - a), 3, 0).T
        indices = self.faces.ravel()
        sums = np.stack([np.bincount(indices, axis, len(self.vertices)) for axis in components], 1)
        return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-12)


def make_box(
    center: Vector,
    size: Vector,
    color: Array,
    texture: Array,
    roundness: float = 0.0,
    texture_period: float = 1.0,
) -> Mesh:
    """Return a cuboid, or with a `roundness` of 1 an ellipsoid. Lengths are meters."""
    grid_sizes = [max(int(side / MAX_EDGE_METERS) + 2, 5 if roundness else 2) for side in size]
    vertices: list[Array] = []
    faces = []
    uv = []
    for axis in range(3):
        u_axis, v_axis = (axis + 1) % 3, (axis + 2) % 3
        grid = np.meshgrid(*(np.linspace(-1, 1, grid_sizes[index]) for index in (u_axis, v_axis)))
        grid_points = np.stack(grid, -1).reshape(-1, 2)
        index = np.arange(len(grid_points)).reshape(grid[0].shape)
        quads = np.stack([index[:-1, :-1], index[:-1, 1:], index[1:, 1:], index[1:, :-1]], -1)
        triangles = quads.reshape(-1, 4)[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)
        for side in (1, -1):
            points = np.full((len(grid_points), 3), float(side))
            points[:, [u_axis, v_axis]] = grid_points
            faces.append(triangles[:, ::side] + sum(map(len, vertices)))
            vertices.append(points)
            uv.append((grid_points + 1) / 2 * [size[u_axis], size[v_axis]] / texture_period)
    cube = np.concatenate(vertices)
    sphere = cube / np.linalg.norm(cube, axis=1, keepdims=True)
    shape = (cube + roundness * (sphere - cube)) * size / 2 + center
    colors = np.broadcast_to(color, shape.shape)
    return Mesh(shape, np.concatenate(faces), colors, np.concatenate(uv), texture)


class MaterialSampler:
    """Samples colors and repeating textures. `photos` serve as additional, cluttered textures."""

    def __init__(self, rng: np.random.Generator, photos: Sequence[BgrImage] = ()) -> None:
        self.rng = rng
        self._photos = photos

    def sample_color(self) -> Array:
        """Return a dark, pale, denim or muted color, as in real offices and clothes."""
        uniform = self.rng.uniform
        category = self.rng.choice(4, p=[0.3, 0.15, 0.13, 0.42])
        if category == 0:
            return uniform(0.05, 0.2) + uniform(0, 0.04, 3)
        if category == 1:
            return uniform(0.7, 0.93) + uniform(-0.04, 0.04, 3)
        if category == 2:
            return np.array([0.4, 0.25, 0.16]) * uniform(0.5, 1.8)
        gray = uniform(0.2, 0.65)
        return gray + (uniform(0, 0.9, 3) - gray) * uniform(0.2, 1)

    def sample_gray(self, min_value: float, max_value: float) -> Array:
        """Return a slightly tinted gray."""
        return self.rng.uniform(min_value, max_value) * self.rng.uniform(0.94, 1.03, 3)

    def sample_wood_color(self) -> Array:
        """Return the color of wood or laminate."""
        if self.rng.random() < 0.4:
            return self.sample_gray(0.4, 0.95)
        return np.array([0.36, 0.58, 0.78]) * self.rng.uniform(0.55, 1.15)

    def sample_noise(self, stddev: float, anisotropy: int = 1) -> Array:
        """Return a 1/f noise texture with a mean of 1, stretched along x by `anisotropy`."""
        frequencies = np.fft.fftfreq(TEXTURE_SIZE_PIXELS)
        radii = np.hypot(*np.meshgrid(frequencies * anisotropy, frequencies))
        noise = np.fft.ifft2(np.fft.fft2(self.rng.normal(size=radii.shape)) / (radii + 0.03)).real
        return np.repeat(1 + stddev * noise[..., None] / noise.std(), 3, 2).astype(np.float32)

    def sample_flooring(self) -> Array:
        """Return a texture of carpet, boards or tiles."""
        texture = self.sample_noise(self.rng.uniform(0.02, 0.09), int(self.rng.choice([1, 1, 8])))
        if self.rng.random() < 0.5:
            joint_brightness = self.rng.uniform(0.7, 0.95)
            texture[:2] *= joint_brightness
            texture[2:, :2] *= joint_brightness
        return self._substitute_photo(texture, 0.2)

    def sample_fabric(self) -> Array:
        """Return a texture of creased cloth, which may be striped or checked."""
        texture = self.sample_noise(self.rng.uniform(0.04, 0.14), int(self.rng.integers(1, 4)))
        is_stripe = np.arange(TEXTURE_SIZE_PIXELS) // self.rng.choice([4, 8, 16]) % 2 == 0
        pattern = self.rng.random()
        stripe_color = self.rng.uniform(0.4, 0.85) + self.rng.uniform(0, 0.2, 3)
        if pattern < 0.2:
            texture[is_stripe] *= stripe_color
        if pattern < 0.1:
            texture[:, is_stripe] *= stripe_color
        return self._substitute_photo(texture, 0.25)

    def sample_print(self) -> Array:
        """Return a texture of colored rectangles: a poster, a screen or a row of books."""
        shape = (TEXTURE_SIZE_PIXELS, TEXTURE_SIZE_PIXELS, 3)
        texture = np.full(shape, self.sample_color(), np.float32)
        for _ in range(self.rng.integers(8, 50)):
            x, y = self.rng.integers(TEXTURE_SIZE_PIXELS, size=2)
            width, height = np.exp(self.rng.uniform(1, 4, 2)).astype(int)
            texture[y : y + height, x : x + width] = self.sample_color()
        return self._substitute_photo(texture, 0.8)

    def _substitute_photo(self, texture: Array, probability: float) -> Array:
        if not self._photos or self.rng.random() > probability:
            return texture
        photo = self._photos[int(self.rng.integers(len(self._photos)))]
        size = (2 * TEXTURE_SIZE_PIXELS, 2 * TEXTURE_SIZE_PIXELS)
        return cv2.resize(photo, size, interpolation=cv2.INTER_AREA).astype(np.float32) / 200
