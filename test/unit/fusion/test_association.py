from unittest.mock import patch

import numpy as np
import pytest
from support.synthetic_rig import make_random_cameras, make_room_config

from fisheye_perception.fusion import association, localization
from fisheye_perception.fusion.fusion import MultiCameraFusion
from fisheye_perception.simulation.synthetic_tracks import (
    generate_trajectories,
    observe_trajectories,
)


@pytest.fixture
def cameras(rng):
    return make_random_cameras(rng, [(2, 3), (6, 3), (10, 3)])


@pytest.fixture
def frame_sets(rng, cameras):
    return observe_trajectories(rng, cameras, generate_trajectories(rng, 8, (12, 6), 10))


def fuse_ids(cameras, frame_sets):
    fusion = MultiCameraFusion(make_room_config(cameras))
    results = [fusion.update(item.timestamp, item.observations) for item in frame_sets]
    return [[boxes.ids.tolist() for boxes in result.boxes.values()] for result in results]


def test_stable_labels_equal_those_of_the_camera_passes(cameras, frame_sets, monkeypatch):
    for frame_set in frame_sets[10:]:  # one camera's tracker exchanges its ids
        track_ids = frame_set.observations["camera_2"].boxes.ids
        track_ids ^= 1
    ids = fuse_ids(cameras, frame_sets)
    monkeypatch.setattr(association, "MAX_STABLE_BOX_COUNT", 0)
    assert fuse_ids(cameras, frame_sets) == ids


def test_tracked_people_seldom_need_the_camera_passes(cameras, frame_sets):
    with patch.object(association, "_Groups", wraps=association._Groups) as create_groups:
        fuse_ids(cameras, frame_sets)
    assert 1 <= create_groups.call_count <= len(frame_sets) / 4


def test_ids_do_not_depend_on_the_gate_batch_size(cameras, frame_sets, monkeypatch):
    ids = fuse_ids(cameras, frame_sets[:4])
    monkeypatch.setattr(localization, "GATE_BATCH_SIZE", 3)
    assert fuse_ids(cameras, frame_sets[:4]) == ids


def test_frame_set_bearings_equal_those_of_each_camera(cameras, frame_sets):
    parts = [item.boxes.xywha for item in frame_sets[0].observations.values()]
    parts[1] = parts[1][:0]
    expected = [
        localization.compute_bearings(xywha, lens, pose.matrix)
        for xywha, (lens, pose) in zip(parts, cameras.values(), strict=True)
    ]
    bearings = localization.compute_frame_set_bearings(
        np.concatenate(parts), list(map(len, parts)), list(cameras.values())
    )
    np.testing.assert_allclose(bearings, np.concatenate(expected, 1))
