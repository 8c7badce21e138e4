"""Projects a camera's image onto the floor, as seen from above."""

from dataclasses import replace

import cv2
import numpy as np

from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.types import Array, BgrImage

RADIUS_PER_HEIGHT = 2.5  # 68 degrees from the nadir; beyond it, walls and furniture hide the floor
SIDE_PIXELS = 768
_GRID_SIDE = 192  # the mapping is smooth, so it is interpolated
_FADE_FRACTION = 0.1  # of the radius


def project_to_floor(image: BgrImage, lens: Lens, pose: Pose) -> Array:
    """Return the floor around the camera's nadir as a square BGRA image; unseen parts are clear.

    Only the pitch and the roll of `pose` are applied. To place the result, rotate it by the yaw,
    center it on the position, and scale its half side to RADIUS_PER_HEIGHT times the height.
    Raises InputError if `image` has another aspect ratio than `lens`.
    """
    steps = (np.arange(_GRID_SIDE) + 0.5) / _GRID_SIDE * 2 - 1
    x, y = np.meshgrid(steps, -steps)
    points = np.dstack([x, y, np.zeros_like(x)]) * RADIUS_PER_HEIGHT
    rays = replace(pose, position=(0.0, 0.0, 1.0), yaw=0.0).to_optical(points)
    pixels = lens.resize((image.shape[1], image.shape[0])).project(rays) - 0.5  # OpenCV's origin
    opacities = ((1 - np.hypot(x, y)) / _FADE_FRACTION).clip(0, 1) * (rays[..., 2] > 0)
    grid = cv2.resize(np.dstack([pixels, opacities]).astype(np.float32), (SIDE_PIXELS, SIDE_PIXELS))
    bgra = cv2.cvtColor(image, cv2.COLOR_BGR2BGRA)
    view = cv2.remap(bgra, grid[..., 0], grid[..., 1], cv2.INTER_LINEAR)
    view[..., 3] = view[..., 3] * grid[..., 2]
    return view
