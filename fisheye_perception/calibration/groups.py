"""Calibrates a room with manual poses, in which only some cameras overlap."""

from collections.abc import Callable

import numpy as np

from fisheye_perception.calibration import alignment
from fisheye_perception.calibration.registration import CameraError
from fisheye_perception.calibration.report import Calibration
from fisheye_perception.config.room import RoomConfig

type GroupSolver = Callable[[list[str]], Calibration]  # its first camera has a pose in the room


def calibrate_groups(
    room: RoomConfig, names: list[str], solve: GroupSolver
) -> alignment.AlignedCalibration:
    """Calibrate each group of overlapping cameras, and align it with its poses in `room`.

    One of `names` must have a pose. A camera that no group includes keeps its own. Raises
    CameraError if it has none, or if no camera is calibrated.
    """
    old_poses = room.poses
    measured_poses = room.measured_poses
    merged = Calibration({}, {}, {}, np.empty(0, complex))
    manual_names = []
    errors: dict[str, CameraError] = {}
    pending = sorted(names, key=lambda name: name not in old_poses)
    # A camera alone is only calibrated on request, as nothing would check the result.
    min_size = min(len(names), 2)
    while len(pending) >= min_size and pending[0] in old_poses:
        group, calibration = pending, None
        while not calibration and len(group) >= min_size and pending[0] in group:
            try:
                calibration = solve(group)
            except CameraError as error:
                errors = dict.fromkeys(error.camera_names, error) | errors
                group = [name for name in group if name not in error.camera_names]
        if not calibration:
            pending = pending[1:]
            continue
        calibration = alignment.align_with_poses(calibration, old_poses, measured_poses)
        # Between two groups, the error of the placement remains.
        has_measured_others = measured_poses or merged.poses
        if measured_poses.keys().isdisjoint(group) and has_measured_others:
            manual_names += group
        merged = Calibration(
            merged.lenses | calibration.lenses,
            merged.poses | calibration.poses,
            merged.residuals | calibration.residuals,
            np.r_[merged.person_positions, calibration.person_positions],
        )
        pending = [name for name in pending if name not in group]
    kept_names = [name for name in names if name not in merged.poses]
    for name in kept_names:
        if name in errors and (name not in old_poses or not merged.poses):
            raise errors[name]
    notes = ["Frame: the file's."]
    if kept_names:
        notes.append(f"Not improved, so left unchanged: {', '.join(kept_names)}.")
    return alignment.AlignedCalibration(merged, notes, {}, manual_names)
