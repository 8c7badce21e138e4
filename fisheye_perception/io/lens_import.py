"""Imports lenses from CameraInfo messages, and from the files of OpenCV, ROS and Kalibr."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from fisheye_perception.config.loader import parse_yaml, read_text
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.geometry.lens import (
    PIXEL_CENTER_OFFSET,
    Lens,
    fit_kannala_brandt,
    sample_visible_angles,
)
from fisheye_perception.io.image_codec import check_image_size
from fisheye_perception.types import Array, ImageSize

MAX_FILE_BYTES = 4 * 2**20  # OpenCV's samples also save every corner of every chessboard
MAX_CONVERSION_ERROR_DEGREES = 1.0
MIN_MONOTONIC_DEGREES = 70  # from the axis; most of a room lies beyond that
MAX_CENTER_OFFSET_FRACTION = 0.12  # for a file without a size, which only its center can confirm
# The valid range of each shape parameter. omni: xi; eucm: alpha, beta; ds: xi, alpha.
SHAPE_RANGES = {"omni": [(1e-3, 100)], "eucm": [(0, 1), (1e-3, 100)], "ds": [(-0.99, 1), (0, 1)]}
KALIBR_MODELS = ("pinhole-equidistant", "omni-none", "omni-radtan", "eucm-none", "ds-none")
FISHEYE_MODEL_NAMES = ("equidistant", "equi", "fisheye", "kannala_brandt")
COEFFICIENT_COUNTS = {"equidistant": 4, "omni": 5, "eucm": 2, "ds": 2}  # of a CameraInfo's D
# OpenCV does not prescribe the names of the fields.
MATRIX_FIELDS = ("camera_matrix", "k", "mtx", "intrinsic_matrix")
DISTORTION_FIELDS = ("distortion_coefficients", "d", "dist_coeffs", "dist", "distortion_coeffs")
WIDTH_FIELDS = ("image_width", "width")
HEIGHT_FIELDS = ("image_height", "height")
SIZE_FIELDS = ("resolution", "image_size", "camera_resolution", "dim")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImportedLens:
    """A lens in its file's own terms. `model` is `equidistant`, or a key of `SHAPE_RANGES`."""

    path: Path | str
    model: str
    size: ImageSize | None
    focal: tuple[float, float]
    center: tuple[float, float]
    shape: list[float]
    distortion: list[float]  # omni: two radial and two tangential; otherwise all radial
    skew: float = 0.0

    def __post_init__(self) -> None:
        if min(self.focal) < 1:
            raise InputError(f"its focal length is {min(self.focal):g}; expected pixels, above 1")
        for value, (low, high) in zip(self.shape, SHAPE_RANGES.get(self.model, []), strict=True):
            if not low <= value <= high:
                raise InputError(f"{self.model} parameter {value:g} is outside {low:g} to {high:g}")

    def to_lens(self, default_size: ImageSize) -> Lens:
        """Return the closest `Lens`. `default_size` applies if the file states no size."""
        size = self.size or default_size
        x, y = np.add(self.center, PIXEL_CENTER_OFFSET).tolist()
        max_offset = 0.5 if self.size else MAX_CENTER_OFFSET_FRACTION
        if max(abs(x / size[0] - 0.5), abs(y / size[1] - 0.5)) > max_offset:
            raise InputError(
                f"{self.path}: its center, {x:.0f}, {y:.0f}, does not match images of {size[0]} x "
                f"{size[1]}; add the calibrated size as image_width and image_height"
            )
        slope = 1 / (1 + self.shape[0]) if self.model in ("omni", "ds") else 1.0
        focal = self.focal[0] * slope, self.focal[1] * slope
        lens = Lens(size, (x, y), focal, tuple(self.distortion))
        if self.model == "omni":
            radial = tuple(k * slope ** (2 * n) for n, k in enumerate(self.distortion[:2], 1))
            lens = replace(lens, distortion=radial, model="unified", xi=self.shape[0])
        elif self.model != "equidistant":
            lens = fit_kannala_brandt(lens, lambda angles: self._compute_radii(angles) / slope)
        self._check_conversion(lens)
        return lens

    def _compute_radii(self, angles: Array) -> Array:
        """Return undistorted image radii, in units of the file's focal length."""
        sin, cos = np.sin(angles), np.cos(angles)
        match self.model, self.shape:
            case "omni", [xi]:
                return sin / (cos + xi)
            case "eucm", [alpha, beta]:
                return sin / (alpha * np.sqrt(beta * sin**2 + cos**2) + (1 - alpha) * cos)
            case "ds", [xi, alpha]:
                return sin / (alpha * np.hypot(sin, xi + cos) + (1 - alpha) * (xi + cos))
        return angles

    def _project(self, angles: Array, azimuths: Array) -> Array:
        """Return the file's exact pixels, with the terms that `Lens` lacks."""
        is_radtan = self.model == "omni" and self.distortion
        *radial, p1, p2 = self.distortion if is_radtan else [*self.distortion, 0, 0]
        radii = self._compute_radii(angles)
        x, y = radii * np.cos(azimuths), radii * np.sin(azimuths)
        gain = np.polyval([*radial[::-1], 1], radii**2)
        u = x * gain + 2 * p1 * x * y + p2 * (radii**2 + 2 * x * x)
        v = y * gain + 2 * p2 * x * y + p1 * (radii**2 + 2 * y * y)
        pixels = np.stack([self.focal[0] * u + self.skew * v, self.focal[1] * v], -1)
        return pixels + self.center + PIXEL_CENTER_OFFSET

    def _check_conversion(self, lens: Lens) -> None:
        angles = sample_visible_angles(lens, lens.compute_radii)
        inner_radius, outer_radius = lens.compute_radii(angles[-1] + np.array([0.01, 0.02]))
        if np.degrees(angles[-1]) < MIN_MONOTONIC_DEGREES and not outer_radius > inner_radius:
            raise InputError(
                f"{self.path}: its distortion is not monotonic beyond {np.degrees(angles[-1]):.0f} "
                "degrees from the axis; recalibrate with the target near the rim"
            )
        angles, azimuths = np.meshgrid(angles[angles <= np.pi / 2], np.radians(range(0, 360, 10)))
        sin = np.sin(angles)
        rays = np.stack([sin * np.cos(azimuths), sin * np.sin(azimuths), np.cos(angles)], -1)
        pixels = self._project(angles, azimuths)
        is_visible = ((pixels >= 0) & (pixels <= lens.size)).all(-1)
        error = np.linalg.norm(lens.project(rays) - pixels, axis=-1)[is_visible].max(initial=0)
        cause = "radial curve" if self.model in ("eucm", "ds") else "skew and tangential distortion"
        message = f"{self.path}: approximating its {cause} gives errors of up to {error:.1f} pixels"
        if not np.degrees(error / min(lens.focal)) <= MAX_CONVERSION_ERROR_DEGREES:
            raise InputError(f"{message}; recalibrate it as Kannala-Brandt (`equidistant`)")
        if error > 1:
            log.warning("%s", message)


class FixedLenses:
    """The lenses that a calibration does not adjust. A lens file overrides a `configured` lens."""

    def __init__(self, configured: dict[str, Lens], files: dict[str, str]) -> None:
        """Read and convert the `files` now, so that errors appear before the capture."""
        self._imported = {name: read_lens_file(path, name) for name, path in files.items()}
        self.configured = {name: lens for name, lens in configured.items() if name not in files}
        self.paths = [lens.path for lens in self._imported.values()]
        self._lenses = self.configured | {
            name: lens.to_lens(lens.size) for name, lens in self._imported.items() if lens.size
        }

    def get_sized_lens(self, name: str) -> Lens | None:
        """Return the camera's lens, unless it has none or its file states no image size."""
        return self._lenses.get(name)

    def get_lenses(self, image_sizes: dict[str, ImageSize]) -> dict[str, Lens]:
        """Return the lenses at each camera's image size."""
        lenses = {}
        for name, size in image_sizes.items():
            with prefix_errors(name):
                if name in self._lenses:
                    lenses[name] = self._lenses[name].resize(size)
                elif name in self._imported:
                    lenses[name] = self._imported[name].to_lens(size)
        return lenses


class _Fields:
    """Looks up a field under any of its names, ignoring case and underscores."""

    def __init__(self, mapping: object) -> None:
        if not isinstance(mapping, dict):
            raise InputError("not a lens file of OpenCV, ROS or Kalibr")
        self._values = {str(key).lower().replace("_", ""): value for key, value in mapping.items()}

    def get_value(self, *names: str) -> Any:  # noqa: ANN401
        normalized_names = (name.lower().replace("_", "") for name in names)
        return next((self._values[name] for name in normalized_names if name in self._values), None)

    def get_text(self, name: str) -> str:
        value = self.get_value(name)
        return value.strip(' \r\n\t"').lower()[:40] if isinstance(value, str) else ""

    def get_numbers(self, *names: str, count: int | None = None) -> list[float]:
        value = self.get_value(*names)
        value = value.get("data") if isinstance(value, dict) else value
        rows = value.split() if isinstance(value, str) else value or []
        try:
            numbers = [float(x) for r in rows[:99] for x in (r if isinstance(r, list) else [r])]
        except (TypeError, ValueError):
            raise InputError(f"{names[0]}: contains a value that is not a number") from None
        if count not in (None, len(numbers)) or not all(abs(number) < 1e9 for number in numbers):
            raise InputError(f"{names[0]}: must contain {count or 'only'} finite numbers")
        return numbers

    def get_image_size(self) -> ImageSize | None:
        if self.get_value(*WIDTH_FIELDS, *HEIGHT_FIELDS):
            [width] = self.get_numbers(*WIDTH_FIELDS, count=1)
            [height] = self.get_numbers(*HEIGHT_FIELDS, count=1)
        elif self.get_value(*SIZE_FIELDS):
            width, height = self.get_numbers(*SIZE_FIELDS, count=2)
        else:
            return None
        return check_image_size((round(width), round(height)))


def lens_from_camera_info(info: Any) -> Lens:  # noqa: ANN401
    """Return the lens of the images that a CameraInfo accompanies, after its ROI and binning.

    For a model of `SHAPE_RANGES`, D starts with the shape parameters. Raises InputError for an
    uncalibrated camera, a pinhole model or invalid numbers.
    """
    with prefix_errors("CameraInfo"):
        fields = _Fields({"K": list(info.k), "D": list(info.d)})
        fx, skew, cx, _, fy, cy, *_ = fields.get_numbers("K", count=9)
        if not fx:
            raise InputError("K is zero: the camera has not been calibrated")
        name = info.distortion_model.lower()
        model = "equidistant" if name in FISHEYE_MODEL_NAMES else name
        if model not in COEFFICIENT_COUNTS:
            expected = ", ".join(COEFFICIENT_COUNTS)
            raise InputError(f"distortion_model is {name[:40]!r}; expected one of {expected}")
        count = COEFFICIENT_COUNTS[model]
        coefficients = fields.get_numbers("D")
        if any(coefficients[count:]):
            raise InputError(f"D has {len(coefficients)} values; expected {count} for {model}")
        coefficients = (coefficients + [0.0] * count)[:count]
        shape_count = len(SHAPE_RANGES.get(model, []))
        shape, distortion = coefficients[:shape_count], coefficients[shape_count:]
        if not (info.width and info.height):
            raise InputError("width and height are 0; expected the calibrated image size")
        size = check_image_size((info.width, info.height))
        imported = ImportedLens(
            "CameraInfo", model, size, (fx, fy), (cx, cy), shape, distortion, skew
        )
    return _apply_roi_and_binning(imported.to_lens(size), info)


def _apply_roi_and_binning(lens: Lens, info: Any) -> Lens:  # noqa: ANN401
    """By REP 104, the ROI is in unbinned pixels, and zeros mean the whole image and no binning."""
    roi = info.roi
    offset = np.array([roi.x_offset, roi.y_offset])
    roi_size = np.array([roi.width or lens.size[0], roi.height or lens.size[1]])
    binning = np.maximum([info.binning_x, info.binning_y], 1)
    if (offset + roi_size > lens.size).any():
        raise InputError(f"CameraInfo: roi exceeds the image of {lens.size[0]} x {lens.size[1]}")
    if (binning > np.minimum(roi_size, lens.focal)).any():
        raise InputError(f"CameraInfo: a binning of {binning.max()} leaves no image")
    return replace(
        lens,
        size=tuple((roi_size // binning).tolist()),
        center=tuple(((lens.center - offset) / binning).tolist()),
        focal=tuple((lens.focal / binning).tolist()),
    )


def read_lens_file(argument: str, camera_name: str) -> ImportedLens:
    """Read FILE, or FILE:camN. In a camchain of several, `camera_name` is the default."""
    selector = re.fullmatch(r"(.+):(cam\d+)", argument)
    path = Path(selector[1] if selector else argument).expanduser()
    text, _ = read_text(path, MAX_FILE_BYTES)
    with prefix_errors(str(path)):
        document = _parse_document("\n".join(text.lstrip("\ufeff").splitlines()))
        fields = _Fields(document)
        chain = [key for key in document if re.fullmatch(r"cam\d+", str(key))]
        if not (chain or selector):
            parse_lens = _parse_kalibr if fields.get_value("intrinsics") else _parse_opencv
            return parse_lens(fields, path)
        name = selector[2] if selector else chain[0] if len(chain) == 1 else camera_name
        if name not in chain:
            raise InputError(f"select one of its cameras as FILE:cam0; it has {chain or 'none'}")
        with prefix_errors(name):
            return _parse_kalibr(_Fields(document[name]), path)


def _parse_document(text: str) -> Any:  # noqa: ANN401
    if text.lstrip().startswith("<"):
        try:
            root = ElementTree.fromstring(text.lstrip())
        except ElementTree.ParseError as error:
            raise InputError(f"not well-formed XML: {error}") from None
        return {child.tag: child.findtext("{*}data", child.text) for child in root}
    if text.lstrip().startswith(("{", "//")):  # OpenCV's JSON has comments, and numbers as `1.`
        text = re.sub(r"(?m)(^|\s)//.*", r"\1", text.expandtabs())
    # OpenCV's directive and tags are not standard, and `ros2 topic echo` ends with a separator.
    return parse_yaml(re.sub(r"(?m)^%YAML.*|!!opencv-[\w-]+|^---\s*\Z", "", text))


def _parse_kalibr(fields: _Fields, path: Path) -> ImportedLens:
    if not (model := fields.get_text("camera_model")):
        raise InputError("camera_model: is required")
    distortion_model = fields.get_text("distortion_model") or "none"
    full_name = f"{model}-{distortion_model}"
    if full_name not in (*KALIBR_MODELS, "pinhole-equi"):
        raise InputError(f"{full_name!r} is none of the fisheye models {', '.join(KALIBR_MODELS)}")
    model = "equidistant" if model == "pinhole" else model
    intrinsics = fields.get_numbers("intrinsics", count=len(SHAPE_RANGES.get(model, [])) + 4)
    *shape, fx, fy, cx, cy = intrinsics
    coefficient_count = 0 if distortion_model == "none" else 4
    distortion = fields.get_numbers("distortion_coeffs", count=coefficient_count)
    return ImportedLens(path, model, fields.get_image_size(), (fx, fy), (cx, cy), shape, distortion)


def _parse_opencv(fields: _Fields, path: Path) -> ImportedLens:
    if fields.get_value(*MATRIX_FIELDS) is None:
        raise InputError("has no `camera_matrix`, `K` or `cam0`, as OpenCV, ROS or Kalibr write")
    fx, skew, cx, lower_left, fy, cy, *last_row = fields.get_numbers(*MATRIX_FIELDS, count=9)
    if not fx:
        raise InputError("its camera matrix is zero: the camera has not been calibrated")
    if [lower_left, *last_row] != [0, 0, 0, 1]:
        raise InputError("camera_matrix: must be fx, skew, cx, 0, fy, cy, 0, 0, 1, row by row")
    size = fields.get_image_size()
    roi = fields.get_value("roi")
    roi_width = _Fields(roi).get_numbers(*WIDTH_FIELDS) if isinstance(roi, dict) else []
    if any(roi_width) and roi_width != fields.get_numbers(*WIDTH_FIELDS):
        raise InputError("roi: the images are a crop of the calibrated image")
    xi = fields.get_numbers("xi")
    distortion = fields.get_numbers(*DISTORTION_FIELDS)
    model_name = fields.get_text("distortion_model")
    is_pinhole = fields.get_text("fisheye_model") in ("0", "false")
    if not xi and model_name not in ("", *FISHEYE_MODEL_NAMES):
        raise InputError(f"distortion_model: is {model_name!r}; expected `equidistant`")
    if not xi and (is_pinhole or (not model_name and distortion[4:])):
        raise InputError("is a pinhole calibration; a fisheye one has 4 distortion coefficients")
    if len(distortion) < 4 or any(distortion[4:]) or len(xi) > 1:
        raise InputError("needs 4 `distortion_coefficients`, and one `xi` if it is omnidir")
    model = "omni" if xi else "equidistant"
    return ImportedLens(path, model, size, (fx, fy), (cx, cy), xi, distortion[:4], skew)
