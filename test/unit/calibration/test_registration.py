from unittest.mock import Mock

import numpy as np
from support.synthetic_rig import CAMERA_HEIGHT, IMAGE_SIZE, make_random_cameras

from fisheye_perception.calibration import registration
from fisheye_perception.calibration.rig import LOG_RADIUS, Rig, select_samples
from fisheye_perception.calibration.voting import PoseHypothesis, compute_affinities
from fisheye_perception.simulation.synthetic_tracks import (
    generate_trajectories,
    observe_trajectories,
)


def make_corridor(camera_count, duration):
    """Return the true rig, and samples with true ids, for a row of cameras 6 m apart."""
    rng = np.random.default_rng(0)
    cameras = make_random_cameras(rng, [(3 + 6 * index, 3) for index in range(camera_count)])
    trajectories = generate_trajectories(rng, 2 * camera_count, (6 * camera_count, 6), duration)
    samples = select_samples(observe_trajectories(rng, cameras, trajectories, 5.5), list(cameras))
    lenses, poses = zip(*cameras.values(), strict=True)
    rig = Rig.from_prior([IMAGE_SIZE] * camera_count, list(lenses), samples, CAMERA_HEIGHT)
    parameters = rig.parameters.copy()
    parameters[:, :LOG_RADIUS] = [[*p.position, p.yaw, p.pitch, p.roll] for p in poses]
    return rig.with_offset(parameters - rig.parameters), samples


def test_neighbors_have_the_highest_affinities():
    rig, samples = make_corridor(6, 90)

    affinities = compute_affinities(samples, rig.localize_samples(samples).estimates)

    assert set(sorted(affinities, key=affinities.get)[-5:]) == {(i, i + 1) for i in range(5)}


def test_vote_count_is_linear_in_the_camera_count(monkeypatch):
    rig, samples = make_corridor(16, 10)
    vote_by_motion = Mock(return_value=[PoseHypothesis(1, 0j, 0)])
    monkeypatch.setattr(registration, "vote_by_motion", vote_by_motion)
    monkeypatch.setattr(registration, "vote_by_ids", lambda *_: [])
    monkeypatch.setattr(registration, "_register_pair", lambda pair_rig, *_: pair_rig)

    registration.register_cameras(rig, samples, list("abcdefghijklmnop"))

    assert 15 <= vote_by_motion.call_count <= 15 * registration.SHORTLIST_PAIR_COUNT


def test_association_in_a_long_corridor_keeps_frames_and_batches_apart(monkeypatch):
    monkeypatch.setattr(registration, "BATCH_BOXES_PER_CAMERA", 20)
    rig, samples = make_corridor(30, 8)

    labels = registration.associate_samples(rig, samples)

    body_count = len(np.unique(np.c_[samples.frame_indices, samples.boxes.ids], axis=0))
    label_count = len(np.unique(labels))
    assert len(np.unique(np.c_[labels, samples.frame_indices], axis=0)) == label_count
    assert body_count * 0.95 < label_count < body_count * 1.05


def test_pair_is_registered_from_all_boxes_if_the_subsample_fails(monkeypatch):
    monkeypatch.setattr(registration, "COARSE_BOX_COUNT", 1)
    rig, samples = make_corridor(2, 40)
    prior_rig = Rig.from_prior(rig.image_sizes, rig.optics, samples, CAMERA_HEIGHT)

    result = registration.register_cameras(prior_rig, samples, ["a", "b"])

    assert abs(np.hypot(*result.parameters[1, :2]) - 6) < 0.3
