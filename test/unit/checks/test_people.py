import stat
from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.checks import LENS, make_room

from fisheye_perception.checks.people import check_people, save_snapshot, take_snapshot
from fisheye_perception.checks.results import FAILURE, SKIPPED
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.types import NO_ID, Boxes, CameraObservation
from fisheye_perception.visualization import BANNER_PIXELS, TILE_PIXELS

CAMERA = {"lens": LENS, "pose": {"position": [0, 0, 3]}}
LENSES = {"a": Lens.from_image_size((1024, 1024))}
IMAGE = np.full((1024, 1024, 3), 128, np.uint8)
DETECTIONS = Boxes.from_arrays(
    [[512, 300, 70, 120, 0], [300, 512, 70, 120, 90]], [0.9, 0.2], (1024, 1024)
)


def take_test_snapshot(room, **frame_counts):
    """Each camera has one person, and one detection that its tracker rejects."""
    detections = {
        name: [CameraObservation(index / 2, DETECTIONS, IMAGE) for index in range(frame_count)]
        for name, frame_count in frame_counts.items()
    }
    boxes = replace(DETECTIONS[:1], ids=np.array([1]))
    tracks = {
        name: [replace(item, boxes=boxes) for item in detections[name]] for name in detections
    }
    return take_snapshot(room, detections, tracks)


def list_messages(room, **frame_counts):
    return [item.message for item in check_people(room, take_test_snapshot(room, **frame_counts))]


def test_rejected_detection_is_kept_but_not_counted():
    snapshot = take_test_snapshot(make_room(), a=3)

    assert snapshot.count == 1
    assert snapshot.observations["a"].boxes.ids.tolist() == [1, NO_ID]


def test_person_in_two_cameras_counts_once_although_one_run_ends_early():
    assert list_messages(make_room(2, CAMERA), a=20, b=2) == [
        "a sees 1",
        "b sees 1",
        "1 in the room",
    ]


def test_count_is_a_lower_bound_without_one_camera():
    assert list_messages(make_room(2, CAMERA), a=3)[-1] == "at least 1 in the room, from a"


def test_count_is_skipped_without_a_working_camera():
    [result] = check_people(make_room(), take_test_snapshot(make_room()))

    assert (result.status, result.values) == (SKIPPED, {})


def test_saved_image_is_private_and_shaded_only_near_the_rim(tmp_path):
    (path := tmp_path / "check.png").touch(0o644)

    save_snapshot(path, make_room(), take_test_snapshot(make_room(), a=3), LENSES)

    row = cv2.imread(str(path))[BANNER_PIXELS + TILE_PIXELS // 2].astype(int)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert row[5, 2] > row[5, 0] + 50
    assert row[TILE_PIXELS // 2] == pytest.approx(128)


def test_unwritable_image_path_fails(tmp_path):
    (path := tmp_path / "check.png").mkdir()

    result = save_snapshot(path, make_room(), take_test_snapshot(make_room(), a=3), LENSES)

    assert result.status is FAILURE
