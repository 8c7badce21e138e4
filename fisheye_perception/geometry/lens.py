"""Fisheye lens models: Kannala-Brandt, equidistant, equisolid and unified spherical."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from fisheye_perception.errors import InputError
from fisheye_perception.types import Array, ImageSize

MAX_ANGLE_RADIANS = np.radians(120)
MAX_FIT_ANGLE_RADIANS = np.radians(95)  # a tilted camera sees people a little beyond 90 degrees
PIXEL_CENTER_OFFSET = 0.5  # integer coordinates are pixel corners here, and centers in OpenCV

LensModel = Literal["kannala-brandt", "equidistant", "equisolid", "unified"]
DEFAULT_LENS_MODEL: LensModel = "kannala-brandt"

type RadialProfile = Callable[[Array], Array]  # as `Lens.compute_radii`


@dataclass(frozen=True)
class Lens:
    """A ray at angle t from the axis lands focal * r * (1 + k1 r^2 + ... + k4 r^8) from `center`.

    r is t for Kannala-Brandt and equidistant lenses, 2 sin(t / 2) for an equisolid one, and
    (1 + xi) sin t / (xi + cos t) for a unified one. `focal` is pixels per radian at the axis.
    Rays are in the optical frame: x to the image's right, y down it, z out of the lens.
    """

    size: ImageSize
    center: tuple[float, float]
    focal: tuple[float, float]
    distortion: tuple[float, ...] = ()
    model: LensModel = DEFAULT_LENS_MODEL
    xi: float = 0.0

    @classmethod
    def from_image_size(cls, size: ImageSize) -> "Lens":
        """Return the nominal lens: 180 degrees across the image's shorter side."""
        focal = min(size) / np.pi
        return cls(size, (size[0] / 2, size[1] / 2), (focal, focal))

    def compute_radii(self, angles: Array) -> Array:
        """Return the distance from `center`, in units of `focal`, for radians off the axis."""
        ideal = angles
        if self.model == "equisolid":
            ideal = 2 * np.sin(angles / 2)
        elif self.model == "unified":
            ideal = (1 + self.xi) * np.sin(angles) / np.maximum(self.xi + np.cos(angles), 1e-9)
        return ideal * np.polyval([*self.distortion[::-1], 1], ideal**2)

    @cached_property
    def _profile(self) -> tuple[Array, Array]:
        """Angles and their radii, as far as the radius increases."""
        angles = np.linspace(0, MAX_ANGLE_RADIANS, 2048)
        radii = self.compute_radii(angles)
        is_monotonic = np.logical_and.accumulate(np.diff(radii, prepend=-1) > 0)
        return angles[is_monotonic], radii[is_monotonic]

    def project(self, rays: Array) -> Array:
        """Return the pixels (... x 2) of rays (... x 3) of any length."""
        lateral = np.maximum(np.hypot(rays[..., 0], rays[..., 1]), 1e-12)
        radius = np.interp(np.arctan2(lateral, rays[..., 2]), *self._profile)
        return rays[..., :2] * (radius / lateral)[..., None] * self.focal + self.center

    def unproject(self, pixels: Array) -> Array:
        """Return the unit rays (... x 3) of pixels (... x 2)."""
        offset = (pixels - self.center) / self.focal
        radius = np.maximum(np.hypot(offset[..., 0], offset[..., 1]), 1e-12)[..., None]
        angles, radii = self._profile
        angle = np.interp(radius, radii, angles)
        return np.concatenate([offset / radius * np.sin(angle), np.cos(angle)], -1)

    def resize(self, size: ImageSize) -> "Lens":
        """Return the lens for another resolution. Raise InputError for another aspect ratio."""
        if size == self.size:
            return self
        x_scale, y_scale = size[0] / self.size[0], size[1] / self.size[1]
        if abs(x_scale / y_scale - 1) > 0.02:
            raise InputError(
                f"the images are {size[0]} x {size[1]}, "
                f"which is another aspect ratio than lens.size, {self.size[0]} x {self.size[1]}"
            )
        center = (self.center[0] * x_scale, self.center[1] * y_scale)
        focal = (self.focal[0] * x_scale, self.focal[1] * y_scale)
        return replace(self, size=size, center=center, focal=focal)


def sample_visible_angles(lens: Lens, profile: RadialProfile) -> Array:
    """Return radians off the axis, up to the farthest corner or the maximum of `profile`."""
    angles = np.linspace(0, MAX_FIT_ANGLE_RADIANS, 200)
    corner = np.hypot(*np.maximum(lens.center, np.subtract(lens.size, lens.center)) / lens.focal)
    with np.errstate(all="ignore"):
        radii = profile(angles)
    return angles[np.logical_and.accumulate((np.diff(radii, prepend=-1) > 0) & (radii <= corner))]


def fit_kannala_brandt(lens: Lens, profile: RadialProfile) -> Lens:
    """Return the Kannala-Brandt fit of `profile`, with the size, center and focal of `lens`."""
    angles = sample_visible_angles(lens, profile)
    terms = angles[:, None] ** np.array([3, 5, 7, 9])
    distortion = np.linalg.lstsq(terms, profile(angles) - angles, rcond=None)[0]
    return Lens(lens.size, lens.center, lens.focal, tuple(distortion.tolist()))


def convert_to_kannala_brandt(lens: Lens) -> Lens:
    """Return `lens`, or its closest fit, in the only fisheye model of OpenCV and ROS."""
    if lens.model == DEFAULT_LENS_MODEL:
        return lens
    return fit_kannala_brandt(lens, lens.compute_radii)
