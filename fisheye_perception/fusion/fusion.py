"""Fuses every camera's boxes, so that each person is counted once."""

from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from fisheye_perception.config.camera import CameraConfig
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.tracker import MAX_ID_TIMEOUT_SECONDS
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.fusion.association import compute_prior_log_odds, group_measurements
from fisheye_perception.fusion.baseline import CameraDetections, PaperMatcher
from fisheye_perception.fusion.camera_view import NOMINAL_IMAGE_SIZE, UNCALIBRATED_POSE, CameraView
from fisheye_perception.fusion.disagreement import (
    MIN_MISSED_SECONDS,
    MIN_VISIBILITY,
    DisagreementMonitor,
)
from fisheye_perception.fusion.existence import ExistenceFilter
from fisheye_perception.fusion.localization import (
    PRIOR_INFORMATION,
    FloorMeasurements,
    compute_frame_set_bearings,
    sum_by_label,
)
from fisheye_perception.fusion.person_tracks import MAX_SPEED, SEARCH_TIMEOUT_SECONDS, PersonTracks
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.types import (
    NO_ID,
    Array,
    Boxes,
    CameraObservation,
    FusionResult,
    ImageSize,
    Person,
)

UNCALIBRATED_SCALE_STDDEV = 0.4
MIN_POSITION_STDDEV_METERS = 0.12  # people lean, however well they are seen
TRACK_TIMEOUT_SECONDS = MAX_ID_TIMEOUT_SECONDS  # a camera's tracker may recover its track
STDDEV_PER_SECOND_OF_AGE = 0.3  # meters, for an observation that is older than its frame set
MANUAL_POSE_STDDEV_METERS = 0.15  # added to each box's noise; more would merge neighbors
_MIN_POSITION_COVARIANCE = MIN_POSITION_STDDEV_METERS**2 * np.eye(2)
_DISAGREEMENT_MESSAGE = (
    "it keeps missing people whom other cameras see; uncover it, or draw an exclusion over what "
    "blocks its view"
)


class MultiCameraFusion:
    """Matches boxes across cameras, and tracks each person on the floor from id `first_id`."""

    def __init__(self, room: RoomConfig, first_id: int = 1) -> None:
        self._config = room.fusion
        self._camera_names = list(room.cameras)
        self._origin = np.zeros(2)
        self._is_origin_fixed = False
        self._paper_matcher = PaperMatcher(room.fusion) if room.fusion.method == "paper" else None
        self._next_id = first_id
        self._camera_configs: dict[str, CameraConfig] = {}
        self._views: dict[str, CameraView] = {}
        self._image_sizes = dict.fromkeys(room.cameras, NOMINAL_IMAGE_SIZE)
        self.reset()
        self.apply_config(room)

    def reset(self) -> None:
        """Delete all people. Their ids are not reused."""
        self._people = PersonTracks(0, len(self._camera_names))
        self._existence_filter = ExistenceFilter(self._config)
        self._timestamp = -np.inf
        self.reset_disagreements()

    def reset_disagreements(self) -> None:
        """Discard the evidence against all cameras, as when it came from a displaced one."""
        self._disagreement_monitors = {name: DisagreementMonitor() for name in self._camera_names}

    def apply_config(self, room: RoomConfig) -> None:
        """Apply the room's lenses, poses, masks and exclusions. People keep their ids."""
        cameras = room.cameras
        self._lenses = {name: camera.lens for name, camera in cameras.items()}
        self._resized_lenses: dict[str, tuple[ImageSize, Lens]] = {}
        self._poses = {name: camera.pose or UNCALIBRATED_POSE for name, camera in cameras.items()}
        self._uncalibrated_cameras = room.uncalibrated_cameras
        self._sole_camera = room.sole_camera
        self._is_calibrated = any(camera.is_calibrated for camera in cameras.values())
        if not self._is_origin_fixed and room.poses:
            # A building's origin can be kilometers away, which would cost numerical precision.
            self._origin = np.array(next(iter(room.poses.values())).position[:2])
            self._is_origin_fixed = True
        positions = np.array([pose.position for pose in self._poses.values()])
        self._camera_origins = (positions[:, :2] - self._origin) @ [1, 1j]
        self._camera_heights = positions[:, 2]
        # A camera that counts alone has no other to disagree with.
        precise_cameras = {*room.measured_poses, room.sole_camera}
        is_precise = [name in precise_cameras for name in cameras]
        self._pose_stddevs = np.where(is_precise, 0, MANUAL_POSE_STDDEV_METERS)
        for name, camera in cameras.items():
            if camera != self._camera_configs.get(name):
                self._views[name] = CameraView(camera, self._image_sizes[name])
                self._disagreement_monitors[name].reset()
        self._camera_configs = room.cameras

    def validate_boxes(self, camera_name: str, boxes: Boxes) -> None:
        """Raise InputError if `update` cannot use these boxes."""
        self.get_lens(camera_name, boxes.image_size)
        if self._paper_matcher:
            self._paper_matcher.validate_boxes(boxes)

    def get_lens(self, camera_name: str, size: ImageSize) -> Lens:
        """Return the lens at this resolution. Raises InputError for another aspect ratio."""
        if self._resized_lenses.get(camera_name, [None])[0] != size:
            is_known = all(size)
            lens = self._lenses[camera_name]
            lens = lens or Lens.from_image_size(size if is_known else NOMINAL_IMAGE_SIZE)
            with prefix_errors(f"cameras.{camera_name}"):
                self._resized_lenses[camera_name] = size, lens.resize(size) if is_known else lens
        return self._resized_lenses[camera_name][1]

    def get_faults(self) -> list[Fault]:
        """Return a CAMERA_DISAGREES fault for each camera that has lost its veto."""
        return [
            Fault(FaultCode.CAMERA_DISAGREES, _DISAGREEMENT_MESSAGE, name)
            for name, monitor in self._disagreement_monitors.items()
            if monitor.is_disagreeing
        ]

    def update(
        self,
        timestamp: float,
        observations: dict[str, CameraObservation],
        obscured_cameras: Collection[str] = (),
    ) -> FusionResult:
        """Give every box exactly one person id.

        `observations` holds at least one camera. `obscured_cameras` give no negative evidence.
        """
        if names := [name for name in self._uncalibrated_cameras if name in observations]:
            raise InputError(
                f"cameras.{names[0]}: needs its `lens` and `pose` in the room file; run "
                "`fisheye calibrate`, or place it on the dashboard"
            )
        boxes = {name: observation.boxes for name, observation in observations.items()}
        lenses = {name: self.get_lens(name, boxes[name].image_size) for name in boxes}
        for name, lens in lenses.items():
            if lens.size != self._image_sizes[name]:  # a nominal lens depends on it
                self._image_sizes[name] = lens.size
                self._views[name] = CameraView(self._camera_configs[name], lens.size)
        if timestamp < self._timestamp:
            self.reset()
        elapsed_seconds = timestamp - self._timestamp
        self._timestamp = timestamp
        people = self._people
        people.predict(elapsed_seconds)
        measurements, owners = self._measure_boxes(observations, lenses)
        candidates = people.find_candidates(measurements, owners)
        if self._paper_matcher:
            groups = self._paper_matcher.compute_labels(
                [CameraDetections(boxes[name], lenses[name], self._poses[name]) for name in boxes]
            )
        else:
            prior_log_odds = compute_prior_log_odds(measurements) + self._config.match_bias
            groups = group_measurements(measurements, candidates, len(people), prior_log_odds)
        labels = self._create_tracks(people.assign_groups(groups, candidates))
        information = sum_by_label(measurements.information, labels, len(people))
        people.correct(measurements, labels, owners, information)
        is_detected = np.zeros(people.track_ids.shape, bool)
        is_detected[labels, measurements.camera_indices] = True
        if self._paper_matcher or self._sole_camera:
            is_counted = is_detected.any(1)
        else:
            score_sums = np.bincount(labels, measurements.scores, len(people))
            visibility = self._compute_visibility(
                observations.keys() - obscured_cameras, is_detected
            )
            visibility *= self._update_disagreements(elapsed_seconds, is_detected, visibility)
            is_counted = self._existence_filter.update(
                elapsed_seconds, people, is_detected, score_sums, visibility
            )
        ids = people.ids[labels]
        bounds = pairwise(accumulate(map(len, boxes.values()), initial=0))
        result = FusionResult(
            self._build_people(is_counted.nonzero()[0], is_detected, information),
            {name: replace(boxes[name], ids=ids[slice(*next(bounds))]) for name in boxes},
        )
        self._prune_tracks()
        return result

    def _measure_boxes(
        self, observations: dict[str, CameraObservation], lenses: dict[str, Lens]
    ) -> tuple[FloorMeasurements, Array]:
        """Return the measurements, and the person whom each one's camera track last showed."""
        parts = [observation.boxes for observation in observations.values()]
        box_counts = [len(part) for part in parts]
        cameras = np.array([self._camera_names.index(name) for name in lenses]).repeat(box_counts)
        boxes = Boxes.concatenate(*parts)
        calibrations = [(lens, self._poses[name]) for name, lens in lenses.items()]
        bearings = compute_frame_set_bearings(boxes.xywha, box_counts, calibrations)
        owners = self._people.find_track_owners(cameras, boxes.ids)
        origins = self._camera_origins[cameras]
        # Free-running cameras capture at different times, so motion is extrapolated to this one.
        camera_ages = [self._timestamp - item.timestamp for item in observations.values()]
        ages = np.array(camera_ages).repeat(box_counts)
        if any(camera_ages):
            velocities = np.append(self._people.states[:, 3:] @ [1, 1j], 0)[owners]
            # That feeds back into the velocity, which would diverge for boxes that are always old.
            origins += velocities / np.maximum(np.abs(velocities) / MAX_SPEED, 1) * ages
        heights = self._camera_heights[cameras]
        stddevs = np.hypot(STDDEV_PER_SECOND_OF_AGE * ages, self._pose_stddevs[cameras])
        measurements = FloorMeasurements.from_boxes(
            boxes, cameras, [bearings], origins, heights, stddevs
        )
        return measurements, owners

    def _compute_visibility(self, camera_names: Collection[str], is_detected: Array) -> Array:
        """Return (people, cameras) visibilities: 0 for other cameras, and where `is_detected`."""
        visibility = np.zeros(is_detected.shape)
        positions = self._people.states[:, :2] + self._origin
        for index, name in enumerate(self._camera_names):
            if name in camera_names and len(self._camera_names) > 1:
                missed = (~is_detected[:, index]).nonzero()[0]
                if len(missed):
                    view = self._views[name]
                    visibility[missed, index] = view.compute_visibility(positions.take(missed, 0))
        return visibility

    def _update_disagreements(
        self, elapsed_seconds: float, is_detected: Array, visibility: Array
    ) -> Array:
        """Return which cameras have a veto. The arrays are (people, cameras)."""
        people = self._people
        is_observed = is_detected.any(1)
        # One long gap between frame sets is a single miss, not a lasting one.
        people.missed_seconds[is_observed & (people.ages > 0)] += min(elapsed_seconds, 1.0)
        people.missed_seconds[visibility == 0] = 0
        people.missed_seconds[people.times_since_update >= MIN_MISSED_SECONDS] = 0
        is_missed = (people.missed_seconds >= MIN_MISSED_SECONDS) & (visibility >= MIN_VISIBILITY)
        is_missed &= is_observed[:, None]
        monitors = self._disagreement_monitors.values()
        if is_missed.any() or any(monitor.has_blind_spots for monitor in monitors):
            positions = people.states[:, :2] @ [1, 1j]
            for monitor, missed, detected in zip(monitors, is_missed.T, is_detected.T, strict=True):
                pairs = zip(people.ids[missed].tolist(), positions[missed].tolist(), strict=True)
                monitor.update(self._timestamp, dict(pairs), positions[detected])
        return np.array([not monitor.is_disagreeing for monitor in monitors])

    def _create_tracks(self, labels: Array) -> Array:
        """Add a person for each label past the known ones, and return the labels as row indices."""
        known_count = len(self._people)
        is_new = labels >= known_count
        if is_new.any():
            new_labels, new_indices = np.unique(labels[is_new], return_inverse=True)
            labels[is_new] = known_count + new_indices
            self._people.append_rows(len(new_labels))
            self._people.ids[known_count:] = self._next_id + np.arange(len(new_labels))
            self._next_id += len(new_labels)
        return labels

    def _prune_tracks(self) -> None:
        has_camera_track = (self._people.track_ids != NO_ID).any(1)
        timeouts = np.where(has_camera_track, TRACK_TIMEOUT_SECONDS, SEARCH_TIMEOUT_SECONDS)
        keep_mask = self._people.times_since_update <= timeouts
        if not keep_mask.all():
            self._people.keep_rows(keep_mask)

    def _build_people(self, indices: Array, is_detected: Array, information: Array) -> list[Person]:
        people = self._people
        # Errors persist from frame to frame, so the filter's own covariance would be too small.
        precisions = information[:3, :3].transpose(2, 0, 1)[indices] + PRIOR_INFORMATION[:3, :3]
        covariances = _MIN_POSITION_COVARIANCE + np.where(
            people.times_since_update[indices, None, None] > 0,
            people.covariances[indices, :2, :2],
            np.linalg.inv(precisions)[:, :2, :2],
        )
        states = people.states[indices]
        if not self._is_calibrated:
            covariances += UNCALIBRATED_SCALE_STDDEV**2 * states[:, :2, None] * states[:, None, :2]
        track_ids: list[dict[str, int]] = [{} for _ in range(len(indices))]
        rows, cameras = is_detected[indices].nonzero()
        detected_ids = people.track_ids[indices[rows], cameras].tolist()
        for row, camera, track_id in zip(
            rows.tolist(), cameras.tolist(), detected_ids, strict=True
        ):
            track_ids[row][self._camera_names[camera]] = track_id
        ids = people.ids[indices].tolist()
        positions = states[:, :2] + self._origin
        return list(map(Person, ids, positions, covariances, states[:, 3:], track_ids))
