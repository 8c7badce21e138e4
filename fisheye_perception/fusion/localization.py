"""Locates people from boxes, as Gaussians over the floor position and the height of the head.

Each edge of a box is a plane through the camera that the body touches. A box's information matrix
is the 4 x 4 matrix Q such that p Q p is the squared residual of p = (x, y, head height, 1), so
combining boxes is adding matrices. Arrays of them are (4, 4, N). Distances are meters. The noise
model was fitted on FRIDA's labels and on simulated rooms.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.types import Array, Boxes, ComplexPoints

# The top of the head is by far the best landmark, as furniture hides the feet.
HEAD_RADIUS_METERS = 0.1  # a head's height is that of the center of this sphere
SEATED_HEAD_HEIGHT_METERS = 1.26
STANDING_HEAD_HEIGHT_METERS = 1.7
POSTURE_STDDEV_METERS = 0.12  # around either of those
MEAN_HEAD_HEIGHT_METERS = 1.4
HEAD_HEIGHT_STDDEV_METERS = 0.5
BODY_WIDTH_METERS = 0.56
# On average, a box's bottom edge touches this sphere.
LAP_HEIGHT_METERS = 0.7
LAP_RADIUS_METERS = 0.38
# Rows: the center, top, bottom and width planes. Columns: constant, per meter, seen from above.
PLANE_STDDEVS_METERS = np.array(
    [[0.045, 0.002, 0.022], [0.015, 0.006, 0.055], [0.2, 0.017, 0], [0.19, 0, 0]]
)
# Residuals follow Student's t distribution, as some boxes are outliers.
STUDENT_T_SCALE = 3.0
STUDENT_T_EXPONENT = 4.5
POSTURE_WEIGHT = 2.0
PRECISION_WEIGHT = 0.75
# Pairs are compared within this distance plus so many standard deviations.
GATE_RADIUS_METERS = 0.7
LATERAL_GATE_STDDEVS = 2.5
RANGE_GATE_STDDEVS = 5.0
MAX_GATE_STDDEV_METERS = 4.0  # or else one outlier would be compared with everyone
GATE_BATCH_SIZE = 128  # boxes; their offsets to all bodies fit in a processor's cache
# Boxes that are denser than people can be must not cost minutes and gigabytes.
MAX_CANDIDATES_PER_BOX = 60

_PRIOR_ROW = np.array([0, 0, 1, -MEAN_HEAD_HEIGHT_METERS]) / HEAD_HEIGHT_STDDEV_METERS
PRIOR_INFORMATION = np.outer(_PRIOR_ROW, _PRIOR_ROW) + np.diag([1e-11, 1e-11, 0, 0])
_POSTURE_HEIGHTS_METERS = np.array([[SEATED_HEAD_HEIGHT_METERS], [STANDING_HEAD_HEIGHT_METERS]])
_POSTURE_PROBABILITIES = np.array([0.4, 0.6])


class Outlines(NamedTuple):
    """Boxes measured along and across an upright body, in pixels."""

    centers: ComplexPoints
    up_directions: ComplexPoints  # from the feet to the head, which is away from the nadir
    lengths: Array
    widths: Array


class Bearings(NamedTuple):
    """Outlines as angles in the room's frame: radians from straight down, and across the body."""

    headings: ComplexPoints  # unit vectors on the floor
    center_angles: Array
    top_angles: Array
    bottom_angles: Array
    angular_widths: Array


class PositionEstimate(NamedTuple):
    """The body that best explains each information matrix."""

    positions: ComplexPoints
    position_stddevs: Array
    head_heights: Array
    head_height_variances: Array
    log_precisions: Array  # of one over the Gaussian's volume
    squared_residuals: Array


def compute_outlines(xywha: Array, lens: Lens, rotations: Array) -> Outlines:
    """Return the outlines of (N, 5) boxes in any notation. `rotations` are as `Pose.matrix`."""
    return _measure_outlines(xywha, _project_nadirs(lens, rotations))


def compute_bearings(xywha: Array, lens: Lens, rotations: Array) -> Bearings:
    """Return (N,) bearings for one (3, 3) camera rotation, or (R, N) for (R, 3, 3) rotations."""
    landmarks = _locate_landmarks(compute_outlines(xywha, lens, rotations))
    return _measure_bearings(lens.unproject(landmarks) @ rotations.swapaxes(-1, -2))


def compute_frame_set_bearings(
    xywha: Array, box_counts: Sequence[int], cameras: Sequence[tuple[Lens, Pose]]
) -> Bearings:
    """Return the (N,) bearings of several cameras' concatenated boxes, faster than one by one."""
    nadirs = np.array([_get_nadir(*camera) for camera in cameras]).repeat(box_counts)
    landmarks = _locate_landmarks(_measure_outlines(xywha, nadirs))
    bounds = pairwise(accumulate(box_counts, initial=0))
    rays = [
        lens.unproject(landmarks[:, start:stop]) @ pose.matrix.T
        for (lens, pose), (start, stop) in zip(cameras, bounds, strict=True)
    ]
    return _measure_bearings(np.concatenate(rays, 1))


def _project_nadirs(lens: Lens, rotations: Array) -> ComplexPoints:
    pixels = lens.project(-rotations[..., 2, :])
    return pixels[..., :1] + 1j * pixels[..., 1:]


@lru_cache
def _get_nadir(lens: Lens, pose: Pose) -> complex:
    return _project_nadirs(lens, pose.matrix).item()


def _to_unit_length(points: ComplexPoints) -> ComplexPoints:
    return np.exp(1j * np.arctan2(points.imag, points.real))  # defined at zero too


def _measure_outlines(xywha: Array, nadirs: ComplexPoints) -> Outlines:
    x, y, box_widths, box_heights, degrees = xywha.T
    centers = x + 1j * y
    up_directions = _to_unit_length(centers - nadirs)
    up_in_box = up_directions * np.exp(-1j * np.pi / 180 * degrees)
    lengths = np.hypot(box_widths * up_in_box.real, box_heights * up_in_box.imag)
    widths = np.hypot(box_widths * up_in_box.imag, box_heights * up_in_box.real)
    return Outlines(centers, up_directions, lengths, widths)


def _locate_landmarks(outlines: Outlines) -> Array:
    """Return the (4, ..., 2) pixels of each outline's center, top, bottom and side."""
    centers, up_directions, lengths, widths = outlines
    offsets = np.array([0 * lengths, lengths, -lengths, 1j * widths])
    return (centers + up_directions / 2 * offsets)[..., None].view(float)


def _measure_bearings(rays: Array) -> Bearings:
    """`rays` are those of `_locate_landmarks`, in the room's frame."""
    horizontal = rays[:3, ..., :2].view(complex)[..., 0]
    headings = _to_unit_length(horizontal[0])
    center, top, bottom = np.arctan2((horizontal / headings).real, -rays[:3, ..., 2])
    width = 2 * np.sqrt(np.square(rays[3] - rays[0]).sum(-1))
    # A box outside the image circle has no angular extent.
    return Bearings(headings, center, np.maximum(top, bottom + 1e-3), bottom, width + 1e-3)


def compute_information(
    bearings: Bearings, origins: ComplexPoints, camera_heights: Array, extra_stddev: Array | float
) -> Array:
    """Return (4, 4, N) information matrices, given the position of each box's camera."""
    headings, center, top, bottom, width = bearings
    angles = np.array([center, top, bottom])
    center_cos, top_cos, bottom_cos = np.cos(angles)
    center_sin, top_sin, bottom_sin = np.sin(angles)
    # A rough range, from the solid angle of the body. It only scales the noise.
    visible_length = 1.4 * center_sin + BODY_WIDTH_METERS * np.abs(center_cos)
    solid_angle = width * (top - bottom)
    ranges = 0.9 * np.minimum(np.sqrt(BODY_WIDTH_METERS * visible_length / solid_angle), 50)
    normals = headings * np.array([1j + 0 * center, top_cos, bottom_cos, width * center_sin])
    planes = np.zeros((4, 4, len(origins)))
    planes[:, 0] = normals.real
    planes[:, 1] = normals.imag
    planes[1, 2] = top_sin
    planes[:, 3] = -(normals.conj() * origins).real
    planes[1, 3] += HEAD_RADIUS_METERS - top_sin * camera_heights
    planes[2, 3] -= LAP_RADIUS_METERS + bottom_sin * (camera_heights - LAP_HEIGHT_METERS)
    planes[3, 3] += width * center_cos * (camera_heights - 1) - BODY_WIDTH_METERS
    noise_terms = np.array([ranges, np.abs(center_cos)])
    stddevs = PLANE_STDDEVS_METERS[:, :1] + PLANE_STDDEVS_METERS[:, 1:] @ noise_terms
    planes /= np.hypot(stddevs, extra_stddev)[:, None]
    return np.einsum("pin,pjn->ijn", planes, planes)


def estimate_positions(information: Array) -> PositionEstimate:
    """Return the least-squares body for each of (4, 4, N) information matrices."""
    (x_pivot, x_row), (y_pivot, y_row), fit = _eliminate_position(information)
    x_per_y, x_per_height, x_constant = x_row
    y_per_height, y_constant = y_row
    head_heights, head_variances = fit[:2]
    y = -y_per_height * head_heights - y_constant
    x = -x_per_y * y - x_per_height * head_heights - x_constant
    variances = 1 / x_pivot + (1 + x_per_y**2) / y_pivot
    variances += (y_per_height**2 + (x_per_y * y_per_height - x_per_height) ** 2) * head_variances
    return PositionEstimate(x + 1j * y, np.sqrt(variances), *fit)


def _eliminate_position(information: Array) -> tuple[tuple[Array, ...], ...]:
    """Return the pivot and row of x, those of y, and the last four fields of `PositionEstimate`."""
    # Gaussian elimination, written out: LAPACK is several times slower on matrices this small.
    full = information + PRIOR_INFORMATION[..., None]
    x_pivot = full[0, 0]
    x_row = full[0, 1:] / x_pivot
    without_x = full[1:, 1:] - full[1:, :1] * x_row
    y_pivot = without_x[0, 0]
    y_row = without_x[0, 1:] / y_pivot
    without_xy = without_x[1:, 1:] - without_x[1:, :1] * y_row
    height_pivot, height_constant = without_xy[0, 0], without_xy[0, 1]
    head_heights = -height_constant / height_pivot
    log_precisions = np.log(x_pivot * y_pivot * height_pivot) / 2
    squared_residuals = without_xy[1, 1] + head_heights * height_constant
    fit = head_heights, 1 / height_pivot, log_precisions, squared_residuals
    return (x_pivot, x_row), (y_pivot, y_row), fit


def compute_histogram_roots(histograms: Array) -> tuple[Array, Array]:
    """Return the square roots of (bins, N) histograms, normalized, and which are not empty."""
    roots = np.sqrt(np.maximum(histograms, 0) / (histograms.sum(0) + 1e-6))
    return roots, roots.sum(0) > 0.5


def sum_by_label(values: Array, labels: Array, label_count: int) -> Array:
    """Return the (..., label_count) sums of the (..., N) values that have each of (N,) labels."""
    row_count = math.prod(values.shape[:-1])
    bins = np.arange(row_count)[:, None] * label_count + labels
    totals = np.bincount(bins.ravel(), values.ravel(), row_count * label_count).astype(float)
    return totals.reshape(*values.shape[:-1], label_count)


@dataclass(frozen=True)
class FloorMeasurements:
    """The boxes of one frame set. Each array's last axis runs over them, camera after camera."""

    camera_indices: Array  # in the room file's order
    track_ids: Array
    scores: Array
    histograms: Array
    origins: ComplexPoints  # the camera's floor position
    bearings: Bearings
    information: Array
    estimates: PositionEstimate  # from each box alone

    @classmethod
    def from_boxes(
        cls,
        boxes: Boxes,
        camera_indices: Array,
        camera_bearings: Iterable[Bearings],
        origins: ComplexPoints,
        camera_heights: Array,
        extra_stddev: Array | float,
    ) -> "FloorMeasurements":
        """Return the measurements of `boxes`. Each array argument has one entry per box."""
        parts = zip(*camera_bearings, strict=True)
        bearings = Bearings(*(np.concatenate(part, axis=None) for part in parts))
        information = compute_information(bearings, origins, camera_heights, extra_stddev)
        columns = (camera_indices, boxes.ids, boxes.scores, boxes.appearance.T, origins)
        return cls(*columns, bearings, information, estimate_positions(information))

    @cached_property
    def has_histograms(self) -> bool:
        """Whether any box has a hue histogram."""
        return bool(self.histograms.any())

    @cached_property
    def histogram_roots(self) -> tuple[Array, Array]:
        """`compute_histogram_roots` of the boxes."""
        return compute_histogram_roots(self.histograms)

    def compute_match_log_odds(
        self, information: Array, bodies: PositionEstimate, body_indices: Array, box_indices: Array
    ) -> Array:
        """Return the log likelihood ratio of one person against two, for each body and box pair.

        `bodies` are the estimates from `information`.
        """
        joint = information.take(body_indices, 2) + self.information.take(box_indices, 2)
        *_, (heights, height_variances, log_precisions, residuals) = _eliminate_position(joint)
        residual_increase = (
            residuals
            - bodies.squared_residuals[body_indices]
            - self.estimates.squared_residuals[box_indices]
        )
        precision = bodies.log_precisions[body_indices] + self.estimates.log_precisions[box_indices]
        precision = precision - log_precisions - 2
        # People sit or stand. Two rays that cross at another height are likely two people's.
        variances = height_variances + POSTURE_STDDEV_METERS**2
        likelihoods = np.exp((heights - _POSTURE_HEIGHTS_METERS) ** 2 / (-2 * variances))
        posture = np.log(_POSTURE_PROBABILITIES @ likelihoods / np.sqrt(variances) + 0.1)
        penalty = STUDENT_T_EXPONENT * np.log1p(np.maximum(residual_increase, -1) / STUDENT_T_SCALE)
        return PRECISION_WEIGHT * precision + POSTURE_WEIGHT * posture - penalty

    def find_candidate_pairs(
        self, bodies: PositionEstimate, body_indices: Array, box_indices: Array
    ) -> tuple[Array, Array]:
        """Return the body and box indices of those pairs that pass the distance gate."""
        positions = bodies.positions[body_indices]
        stddevs = np.minimum(bodies.position_stddevs[body_indices], MAX_GATE_STDDEV_METERS)
        if len(box_indices) <= GATE_BATCH_SIZE:
            paired_bodies, paired_boxes = self._gate_batch(positions, stddevs, box_indices)
            return body_indices[paired_bodies], paired_boxes
        pairs = []
        for start in range(0, len(box_indices), GATE_BATCH_SIZE):
            batch = box_indices[start : start + GATE_BATCH_SIZE]
            near = _find_near_bounds(positions, self.estimates.positions[batch])
            paired_bodies, paired_boxes = self._gate_batch(positions[near], stddevs[near], batch)
            pairs.append([body_indices[near[paired_bodies]], paired_boxes])
        paired_bodies, paired_boxes = np.concatenate(pairs, 1)
        return paired_bodies, paired_boxes

    def _gate_batch(
        self, body_positions: ComplexPoints, body_stddevs: Array, batch: Array
    ) -> tuple[Array, Array]:
        # A box's heading is precise, and its range is not. Offsets are range + i lateral.
        box_positions = self.estimates.positions[batch]
        rotations = self.bearings.headings[batch].conj()
        body_xy = np.array([body_positions.real, body_positions.imag])
        laterals = np.array([rotations.imag, rotations.real]).T @ body_xy
        laterals -= (rotations * box_positions).imag[:, None]
        is_aligned = np.abs(laterals) < GATE_RADIUS_METERS + LATERAL_GATE_STDDEVS * body_stddevs
        aligned = is_aligned.ravel().nonzero()[0]  # several times faster than in two dimensions
        boxes = aligned // len(body_positions)
        bodies = aligned - boxes * len(body_positions)
        offsets = (body_positions[bodies] - box_positions[boxes]) * rotations[boxes]
        box_stddevs = np.minimum(self.estimates.position_stddevs[batch], MAX_GATE_STDDEV_METERS)
        stddevs = np.sqrt(body_stddevs[bodies] ** 2 + box_stddevs[boxes] ** 2)
        is_gated = np.abs(offsets.real) < GATE_RADIUS_METERS + RANGE_GATE_STDDEVS * stddevs
        gated = is_gated.nonzero()[0]
        if len(gated) > MAX_CANDIDATES_PER_BOX * len(batch):
            gated = gated[_limit_pairs(boxes[gated], bodies[gated], np.abs(offsets[gated]))]
        return bodies[gated], batch[boxes[gated]]


def _find_near_bounds(body_positions: ComplexPoints, box_positions: ComplexPoints) -> Array:
    """Return the indices of the bodies that a gate can reach from the boxes' bounding box."""
    margin = 2 * (GATE_RADIUS_METERS + RANGE_GATE_STDDEVS * MAX_GATE_STDDEV_METERS)
    is_near = np.ones(len(body_positions), bool)
    for get_axis in (np.real, np.imag):
        bodies, boxes = get_axis(body_positions), get_axis(box_positions)
        is_near &= (bodies > np.nanmin(boxes) - margin) & (bodies < np.nanmax(boxes) + margin)
    return is_near.nonzero()[0]


def _limit_pairs(boxes: Array, bodies: Array, distances: Array) -> Array:
    """Return the indices of about `MAX_CANDIDATES_PER_BOX` pairs of each of the sorted `boxes`."""
    pair_counts = np.bincount(boxes)
    is_stacked = distances < GATE_RADIUS_METERS
    stride = np.count_nonzero(is_stacked) // (MAX_CANDIDATES_PER_BOX * len(pair_counts))
    if stride:  # among stacked boxes any body will do, and the nearest would be the same for all
        return (is_stacked & ((boxes + bodies) % (stride + 1) == 0)).nonzero()[0]
    order = np.argsort(boxes + distances / (distances.max() + 1))
    ranks = np.arange(len(boxes)) - (pair_counts.cumsum() - pair_counts)[boxes]
    return order[ranks < MAX_CANDIDATES_PER_BOX]
