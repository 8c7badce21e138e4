"""The data of a calibration (`Samples`), and its unknowns with their prior (`Rig`)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from fisheye_perception.fusion.localization import FloorMeasurements, compute_bearings
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.types import Array, Boxes, ComplexPoints, ImageSize, SynchronizedFrameSet

MIN_SCORE = 0.3
MAX_FRAME_COUNT = 1500
MAX_BOXES_PER_CAMERA = 4000  # on average
MOTION_INTERVAL_SECONDS = 1.0
MIN_MOTION_BOX_SIZES = 0.3

# Columns of `Rig.parameters`. The pose is in meters and degrees. LOG_RADIUS is the log of the image
# radius at 90 degrees over the circle's. CENTER_X and CENTER_Y are offsets in circle radii.
# BOX_MARGIN is the meters by which the detector's boxes exceed a body at either end.
X, Y, HEIGHT, YAW, PITCH, ROLL, LOG_RADIUS, K1, CENTER_X, CENTER_Y, BOX_MARGIN = range(11)
INTRINSICS = slice(LOG_RADIUS, BOX_MARGIN)
PRIOR_MEANS = np.array([0, 0, 0, 0, 0, 0, -0.02, -0.01, 0, 0, 0])
PRIOR_STDDEVS = np.array([100, 100, 0.5, 1000, 6, 6, 0.04, 0.01, 0.02, 0.02, 0.08])
FIXED_STDDEV = 1e-6
MEASURED_CENTER_STDDEV = 0.004
UNMEASURED_LOG_RADIUS_STDDEV = 0.15


@dataclass(frozen=True)
class Samples:
    """Boxes, sorted by camera. Each array is (N,)."""

    camera_indices: Array
    frame_indices: Array
    boxes: Boxes
    is_moving: Array

    def __getitem__(self, indices: Array) -> "Samples":
        return Samples(*(column[indices] for column in vars(self).values()))

    def get_xywha(self, camera_index: int) -> Array:
        """Return the boxes of one camera."""
        return self.boxes.xywha[self.camera_indices == camera_index]

    def select_cameras(self, camera_indices: Sequence[int]) -> "Samples":
        """Return the boxes of these cameras, which are renumbered from 0 in ascending order."""
        samples = self[np.isin(self.camera_indices, camera_indices)]
        new_indices = np.searchsorted(camera_indices, samples.camera_indices)
        return replace(samples, camera_indices=new_indices)

    def subsample_frames(self, max_box_count: float) -> "Samples":
        """Return the boxes of evenly spaced frames: about `max_box_count` of them, or all."""
        frames = np.unique(self.frame_indices)
        frame_count = int(min(max_box_count / max(len(self.boxes), 1), 1) * len(frames))
        return self[np.isin(self.frame_indices, _subsample(frames, max(frame_count, 1)))]


def select_samples(frame_sets: list[SynchronizedFrameSet], camera_names: list[str]) -> Samples:
    """Return a bounded number of confident boxes, from frame sets in which someone moves."""
    selected_frames = _subsample(np.arange(len(frame_sets)), MAX_FRAME_COUNT)
    rows = []
    for camera_index, name in enumerate(camera_names):
        # The synchronizer repeats an observation to bridge a dropped frame; use only the first.
        frames: dict[float, tuple[int, Boxes]] = {}
        for frame_index, frame_set in enumerate(frame_sets):
            if observation := frame_set.observations.get(name):
                frames.setdefault(observation.timestamp, (frame_index, observation.boxes))
        frame_indices, sequence = zip(*frames.values(), strict=True)
        times = np.array(list(frames))
        before = (np.searchsorted(times, times - MOTION_INTERVAL_SECONDS, "right") - 1).clip(0)
        after = np.searchsorted(times, times + MOTION_INTERVAL_SECONDS).clip(0, len(times) - 1)
        for index in np.flatnonzero(np.isin(frame_indices, selected_frames)):
            window = sequence[index], sequence[before[index]], sequence[after[index]]
            boxes, *neighbors = (boxes[boxes.scores >= MIN_SCORE] for boxes in window)
            is_moving = _detect_motion(boxes.xywha, Boxes.concatenate(*neighbors).xywha)
            rows.append((camera_index, frame_indices[index], boxes, is_moving))
    camera_column, frame_column, box_column, motion_column = zip(*rows, strict=True)
    box_counts = list(map(len, box_column))
    samples = Samples(
        np.repeat(camera_column, box_counts),
        np.repeat(frame_column, box_counts),
        Boxes.concatenate(*box_column),
        np.concatenate(motion_column),
    )
    motion_frames = np.unique(samples.frame_indices[samples.is_moving])
    samples = samples[np.isin(samples.frame_indices, motion_frames)]
    samples = samples.subsample_frames(MAX_BOXES_PER_CAMERA * len(camera_names))
    return replace(samples, frame_indices=np.unique(samples.frame_indices, return_inverse=True)[1])


def _subsample(values: Array, max_count: int) -> Array:
    return values[np.linspace(0, len(values) - 1, min(max_count, len(values))).astype(int)]


def _detect_motion(xywha: Array, neighbor_xywha: Array) -> Array:
    """Return which boxes have no box at their position shortly before or after."""
    distances = np.linalg.norm(xywha[:, None, :2] - neighbor_xywha[:, :2], axis=2)
    displacements = distances.min(1, initial=np.inf) / np.sqrt(xywha[:, 2] * xywha[:, 3])
    return (displacements > MIN_MOTION_BOX_SIZES) & np.isfinite(displacements)


@dataclass(frozen=True)
class Rig:
    """A room's cameras. The arrays are (cameras, 11). A `Lens` in `optics` stays fixed."""

    image_sizes: list[ImageSize]
    optics: list[Circle | Lens]
    parameters: Array
    prior_means: Array
    prior_stddevs: Array

    @classmethod
    def from_prior(
        cls, sizes: list[ImageSize], optics: list[Circle | Lens | None], samples: Samples, z: float
    ) -> "Rig":
        """Return level cameras `z` meters above the origin. The first fixes frame and scale."""
        means = np.tile(PRIOR_MEANS, (len(sizes), 1))
        means[:, HEIGHT] = z
        stddevs = np.tile(PRIOR_STDDEVS, (len(sizes), 1))
        stddevs[0, [X, Y, HEIGHT, YAW]] = FIXED_STDDEV
        initial_optics = []
        for index, (size, optic) in enumerate(zip(sizes, optics, strict=True)):
            initial_optics.append(optic or _estimate_circle(size, samples.get_xywha(index)))
            if isinstance(optic, Lens):
                stddevs[index, INTRINSICS] = FIXED_STDDEV
            elif optic:
                stddevs[index, [CENTER_X, CENTER_Y]] = MEASURED_CENTER_STDDEV
            elif size[0] != size[1]:
                stddevs[index, LOG_RADIUS] = UNMEASURED_LOG_RADIUS_STDDEV
        return cls(sizes, initial_optics, means, means, stddevs)

    def select_cameras(self, camera_indices: Sequence[int]) -> "Rig":
        """Return a rig of these cameras, with copies of their arrays."""
        rows = list(camera_indices)
        return Rig(
            [self.image_sizes[row] for row in rows],
            [self.optics[row] for row in rows],
            self.parameters[rows],
            self.prior_means[rows],
            self.prior_stddevs[rows],
        )

    def with_offset(self, offset: Array) -> "Rig":
        """Return the rig with `offset` added to its parameters."""
        return replace(self, parameters=self.parameters + offset)

    @cached_property
    def poses(self) -> list[Pose]:
        """The pose of each camera."""
        return [Pose(tuple(row[:YAW]), *row[YAW:LOG_RADIUS]) for row in self.parameters.tolist()]

    @cached_property
    def lenses(self) -> list[Lens]:
        """The lens of each camera."""
        intrinsics = map(tuple, self.parameters[:, INTRINSICS].tolist())
        return list(map(_build_lens, self.image_sizes, self.optics, intrinsics))

    def differentiate_intrinsics(self, index: int, rays: Array, pixels: ComplexPoints) -> Array:
        """Return (4, ...) derivatives of one camera's `pixels`, of unit `rays` in its own frame."""
        derivatives = np.zeros((4, *pixels.shape), complex)
        if isinstance(circle := self.optics[index], Circle):
            k1 = self.parameters[index, K1]
            squares = np.arccos(rays[..., 2].clip(-1, 1)) ** 2
            derivatives[:2] = pixels - complex(*self.lenses[index].center)
            derivatives[1] *= squares / (1 + k1 * squares) - 1 / ((2 / np.pi) ** 2 + k1)
            derivatives[2] = circle.radii[0]
            derivatives[3] = 1j * circle.radii[1]
        return derivatives

    def localize_samples(
        self, samples: Samples, extra_stddev: float = 0.0, offsets: Array | float = 0
    ) -> FloorMeasurements:
        """Project boxes onto the floor, each translated by its entry of `offsets` (x + iy)."""
        xywha = map(samples.get_xywha, range(len(self.poses)))
        bearings = map(compute_bearings, xywha, self.lenses, (pose.matrix for pose in self.poses))
        x, y, heights = self.parameters[samples.camera_indices, :YAW].T
        origins = x + 1j * y + offsets
        return FloorMeasurements.from_boxes(
            samples.boxes, samples.camera_indices, bearings, origins, heights, extra_stddev
        )


@lru_cache  # a lens builds a lookup table, and most rigs share their lenses with another
def _build_lens(size: ImageSize, optic: Circle | Lens, intrinsics: tuple[float, ...]) -> Lens:
    if isinstance(optic, Lens):
        return optic
    log_radius, k1, offset_x, offset_y = intrinsics
    radius_x, radius_y = optic.radii
    center = optic.center[0] + offset_x * radius_x, optic.center[1] + offset_y * radius_y
    slope = float(np.exp(log_radius) / (np.pi / 2 * (1 + k1 * (np.pi / 2) ** 2)))
    return Lens(size, center, (slope * radius_x, slope * radius_y), (k1,))


def _estimate_circle(size: ImageSize, xywha: Array) -> Circle:
    """Return the circle that fits the image's shorter side, unless boxes lie outside it."""
    center = size[0] / 2, size[1] / 2
    max_distance = np.quantile(np.linalg.norm(xywha[:, :2] - center, axis=1), 0.99)
    radius = min(center) if max_distance < min(center) else max(*center, max_distance / 0.95)
    return Circle(center, (radius, radius))
