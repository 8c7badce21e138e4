from dataclasses import replace

import numpy as np
import pytest
from support.synthetic_rig import (
    CAMERA_HEIGHT,
    IMAGE_SIZE,
    compute_floor_errors,
    make_random_cameras,
    remove_ids,
)

from fisheye_perception.calibration.solver import calibrate_cameras
from fisheye_perception.errors import InputError
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.simulation.synthetic_tracks import (
    generate_trajectories,
    observe_trajectories,
)
from fisheye_perception.types import SynchronizedFrameSet

CAMERA_PAIR = [(3, 3), (9, 3)]
DURATION_SECONDS = 60


def make_scene(
    seed, positions=CAMERA_PAIR, floor_size=(12, 6), max_distance=5.5, person_count=4, lenses=None
):
    """Return the true cameras, the people's positions, and frame sets with true ids."""
    rng = np.random.default_rng(seed)
    cameras = make_random_cameras(rng, positions)
    cameras |= {name: (lens, cameras[name][1]) for name, lens in (lenses or {}).items()}
    trajectories = generate_trajectories(rng, person_count, floor_size, DURATION_SECONDS)
    frame_sets = observe_trajectories(rng, cameras, trajectories, max_distance)
    return cameras, trajectories.reshape(-1, 2), frame_sets


def replace_second_camera(frame_sets, box_sequence):
    for frame_set, boxes in zip(frame_sets, box_sequence, strict=True):
        frame_set.observations["camera_2"] = replace(
            frame_set.observations["camera_2"], boxes=boxes
        )


def get_second_camera(frame_sets):
    return [frame_set.observations["camera_2"].boxes for frame_set in frame_sets]


def test_chain_of_tilted_cameras_is_calibrated_without_ids(pytestconfig):
    seed = pytestconfig.getoption("--seed")
    cameras, positions, frame_sets = make_scene(
        seed, [(3, 3), (15, 3), (9, 3)], (18, 6), person_count=6
    )

    calibration = calibrate_cameras(remove_ids(frame_sets), CAMERA_HEIGHT)

    assert compute_floor_errors(cameras, calibration, positions).mean() < 0.25
    for name, (_, pose) in cameras.items():
        assert calibration.poses[name].position[2] == pytest.approx(pose.position[2], abs=0.15)
        assert calibration.poses[name].matrix[2] == pytest.approx(pose.matrix[2], abs=0.04)
        assert 0 < calibration.residuals[name].median_degrees < 1


@pytest.mark.parametrize(("is_fixed", "max_error"), [(False, 0.25), (True, 0.15)])
def test_other_lens_models_are_approximated_unless_fixed(is_fixed, max_error):
    lenses = {
        "camera_1": Lens(IMAGE_SIZE, (512, 512), (354, 354), model="equisolid"),
        "camera_2": Lens(IMAGE_SIZE, (512, 512), (300, 300), model="unified", xi=1.5),
    }
    cameras, positions, frame_sets = make_scene(0, max_distance=7, lenses=lenses)

    calibration = calibrate_cameras(
        remove_ids(frame_sets), CAMERA_HEIGHT, lenses if is_fixed else {}
    )

    assert (calibration.lenses == lenses) == is_fixed
    assert compute_floor_errors(cameras, calibration, positions).mean() < max_error


@pytest.mark.parametrize("id_offset", [0, 1], ids=["identities", "per-camera track ids"])
def test_calibration_is_accurate_with_any_ids(id_offset):
    cameras, positions, frame_sets = make_scene(4)
    tracks = [replace(b, ids=(b.ids + id_offset) % 4) for b in get_second_camera(frame_sets)]
    replace_second_camera(frame_sets, tracks)

    calibration = calibrate_cameras(frame_sets, CAMERA_HEIGHT)

    assert compute_floor_errors(cameras, calibration, positions).mean() < 0.2


def test_single_camera_is_calibrated():
    cameras, positions, frame_sets = make_scene(5, [(3, 3)], (6, 6))

    calibration = calibrate_cameras(frame_sets, CAMERA_HEIGHT)

    assert compute_floor_errors(cameras, calibration, positions).mean() < 0.2


def test_cameras_without_overlap_are_rejected():
    *_, frame_sets = make_scene(0, [(3, 3), (15, 3)], (18, 6), max_distance=5)

    with pytest.raises(InputError, match="camera_2: shares too few moving people"):
        calibrate_cameras(remove_ids(frame_sets), CAMERA_HEIGHT)


def test_unsynchronized_recordings_are_rejected():
    frame_sets = remove_ids(make_scene(1)[2])
    box_sequence = get_second_camera(frame_sets)
    replace_second_camera(frame_sets, box_sequence[-20:] + box_sequence[:-20])

    with pytest.raises(InputError, match="not synchronized"):
        calibrate_cameras(frame_sets, CAMERA_HEIGHT)


def test_only_stationary_people_are_rejected():
    observations = make_scene(2)[2][0].observations
    frame_sets = [
        SynchronizedFrameSet(t, {name: replace(o, timestamp=t) for name, o in observations.items()})
        for t in range(99)
    ]

    with pytest.raises(InputError, match="has 0 boxes of moving people"):
        calibrate_cameras(frame_sets, CAMERA_HEIGHT)


def test_height_in_feet_is_rejected():
    with pytest.raises(InputError, match="height"):
        calibrate_cameras(remove_ids(make_scene(3)[2]), CAMERA_HEIGHT / 0.3048)
