"""A z-buffer renderer that produces fisheye images and their ground-truth boxes. Needs Numba."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numba
import numpy as np

from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.simulation.human import Actor
from fisheye_perception.simulation.mesh import Mesh
from fisheye_perception.types import Array, BgrImage, Boxes

FAR_PLANE_METERS = 1e6
MIN_VISIBLE_SQUARE_METERS = 0.035  # about a head; a person who shows less gets no box
HEIGHT_MAP_CELLS_PER_METER = 20
TONE_CURVE = (290 * np.linspace(0, 1, 256) ** 0.85).clip(0, 255).astype(np.uint8)


class Renderer:
    """One camera. It rasterizes the static meshes once, and the people for every image."""

    def __init__(self, lens: Lens, pose: Pose, static_meshes: Sequence[Mesh], light: Array) -> None:
        """`light` points toward the lamps. A length of 1 gives the hardest shading."""
        self.lens = lens
        self.pose = pose
        self._light = light
        width, height = lens.size
        self._g_buffer = np.zeros((height, width, 7), np.float32)
        self._g_buffer[..., 0] = FAR_PLANE_METERS
        for mesh in static_meshes:
            self._draw_mesh(mesh, 0, self._g_buffer, np.empty((height, width), np.int32))
        extent = np.max([mesh.vertices.max(0) for mesh in static_meshes], 0)
        shape = (extent[1::-1] * HEIGHT_MAP_CELLS_PER_METER).astype(int) + 1
        self._height_map = _add_to_height_map(np.zeros(shape, np.float32), static_meshes)
        pixels = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1) + 0.5
        cosines = lens.unproject(pixels)[..., 2]
        self._vignette = ((cosines * 80).clip(0, 1) * (0.82 + 0.18 * cosines)).astype(np.float32)

    def render(self, actors: Sequence[Actor]) -> tuple[BgrImage, Boxes]:
        """Return the image, and a box with the person id around each actor's visible pixels."""
        g_buffer = self._g_buffer.copy()
        id_buffer = np.zeros(g_buffer.shape[:2], np.int32)
        for actor in actors:
            self._draw_mesh(actor.mesh, actor.person_id, g_buffer, id_buffer)
        height_map = _add_to_height_map(self._height_map, [actor.mesh for actor in actors])
        shading = compute_ambient_occlusion(height_map, g_buffer[..., 4:], id_buffer > 0)
        exposure = 255 * self._vignette * shading
        image = cv2.LUT(cv2.convertScaleAbs(g_buffer[..., 1:4] * exposure[..., None]), TONE_CURVE)
        rows, columns = np.nonzero((id_buffer > 0) & (self._vignette > 0))
        pixels = np.c_[columns, rows] + 0.5
        pixel_ids = id_buffer[rows, columns]
        xywha_by_id = {
            actor.person_id: xywha
            for actor in actors
            if (xywha := self._fit_box(actor, pixels[pixel_ids == actor.person_id])) is not None
        }
        ids = np.array([*xywha_by_id], int)
        xywha = np.array([*xywha_by_id.values()])
        boxes = Boxes.from_arrays(xywha, np.ones(len(ids)), self.lens.size)
        return cv2.GaussianBlur(image, (0, 0), 0.6), replace(boxes, ids=ids)

    def _draw_mesh(self, mesh: Mesh, mesh_id: int, g_buffer: Array, id_buffer: Array) -> None:
        rays = self.pose.to_optical(mesh.vertices)
        depths = np.linalg.norm(rays, axis=1)
        ambient = 1.05 - 0.8 * np.linalg.norm(self._light)
        colors = mesh.colors * (ambient + 0.8 * (mesh.normals @ self._light).clip(0))[:, None]
        vertices = np.c_[self.lens.project(rays), depths, colors, mesh.vertices, mesh.uv]
        # Behind the lens, a small triangle can span the entire image.
        faces = mesh.faces[(rays[:, 2] > -0.3 * depths)[mesh.faces].all(1)]
        _rasterize(vertices, faces, mesh.texture, mesh_id, g_buffer, id_buffer)

    def _fit_box(self, actor: Actor, pixels: Array) -> Array | None:
        vertices = actor.mesh.vertices
        centroid = vertices.mean(0)
        meters_per_pixel = np.linalg.norm(centroid - self.pose.position) / self.lens.focal[0]
        if len(pixels) * meters_per_pixel**2 < MIN_VISIBLE_SQUARE_METERS:
            return None
        # As in the public datasets, a box follows the vertical, except under the camera.
        top, bottom = vertices[vertices[:, 2].argmax()].copy(), centroid * [1, 1, 0]
        top[:2] = bottom[:2] + 0.25 * (top[:2] - bottom[:2])
        head, feet = self.lens.project(self.pose.to_optical(np.stack([top, bottom])))
        angle = np.arctan2(head[0] - feet[0], feet[1] - head[1])
        axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        low, high = np.quantile(pixels @ axes.T, [0.002, 0.998], axis=0)
        return np.r_[(low + high) / 2 @ axes, high - low + 2, np.degrees(angle)]


def compute_ambient_occlusion(height_map: Array, points: Array, is_person: Array) -> Array:
    """Return the brightness, up to 1, of (H, W, 3) room points under their surroundings."""
    blurred = cv2.GaussianBlur(cv2.dilate(height_map, np.ones((3, 3), np.uint8)), (0, 0), 3.5)
    x, y = (points[..., axis] * HEIGHT_MAP_CELLS_PER_METER - 0.5 for axis in (0, 1))
    local_heights = cv2.remap(blurred, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    depths = (local_heights - points[..., 2]).clip(0, 0.9)
    return 1 - np.where(is_person, np.float32(0.25), np.float32(0.45)) * depths


def _add_to_height_map(height_map: Array, meshes: Sequence[Mesh]) -> Array:
    height_map = height_map.copy()
    for mesh in meshes:
        x, y, z = mesh.vertices[mesh.vertices[:, 2] < 2].T
        rows, columns = (np.array([y, x]) * HEIGHT_MAP_CELLS_PER_METER).astype(int)
        cells = np.ravel_multi_index((rows, columns), height_map.shape, mode="clip")
        np.maximum.at(height_map.reshape(-1), cells, z.astype(np.float32))
    return height_map


@numba.njit(fastmath=True)
def _rasterize(
    vertices: Array, faces: Array, texture: Array, mesh_id: int, g_buffer: Array, id_buffer: Array
) -> None:
    """Draw the front faces.

    A vertex is pixel (2), depth (1), color (3), room point (3) and uv (2). A pixel of `g_buffer`
    is depth (1), textured color (3) and room point (3).
    """
    height, width = id_buffer.shape
    texel_rows, texel_columns = texture.shape[:2]
    for face in faces:
        a, b, c = vertices[face[0]], vertices[face[1]], vertices[face[2]]
        area = (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])
        if area > -1e-9:
            continue
        left, right = int(min(a[0], b[0], c[0]) + 0.5), int(max(a[0], b[0], c[0]) + 0.5)
        top, bottom = int(min(a[1], b[1], c[1]) + 0.5), int(max(a[1], b[1], c[1]) + 0.5)
        for row in range(max(top, 0), min(bottom, height)):
            for column in range(max(left, 0), min(right, width)):
                x, y = column + 0.5 - a[0], row + 0.5 - a[1]
                weight_b = (x * (c[1] - a[1]) - y * (c[0] - a[0])) / area
                weight_c = (y * (b[0] - a[0]) - x * (b[1] - a[1])) / area
                weight_a = 1 - weight_b - weight_c
                depth = weight_a * a[2] + weight_b * b[2] + weight_c * c[2]
                if min(weight_a, weight_b, weight_c) < -1e-5 or depth >= g_buffer[row, column, 0]:
                    continue
                id_buffer[row, column] = mesh_id
                for channel in range(2, 9):
                    value = weight_a * a[channel] + weight_b * b[channel] + weight_c * c[channel]
                    g_buffer[row, column, channel - 2] = value
                u = weight_a * a[9] + weight_b * b[9] + weight_c * c[9]
                v = weight_a * a[10] + weight_b * b[10] + weight_c * c[10]
                texel_row = int(v % 1 * texel_rows) % texel_rows
                texel = texture[texel_row, int(u % 1 * texel_columns) % texel_columns]
                for channel in range(3):
                    g_buffer[row, column, 1 + channel] *= texel[channel]
