from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.common import DEMO_DIRECTORY, make_boxes, parse_csv, read_demo_config, read_demo_labels
from support.synthetic_rig import make_random_cameras, make_room_config, remove_ids

from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.errors import InputError
from fisheye_perception.fusion.fusion import MultiCameraFusion
from fisheye_perception.simulation.synthetic_tracks import (
    generate_trajectories,
    observe_trajectories,
    project_people,
)
from fisheye_perception.types import APPEARANCE_BINS, NO_ID, Boxes, CameraObservation

NO_PEOPLE = CameraObservation(0, make_boxes([]))


def observe_people(room, camera_name, positions, timestamp=0.0, score=0.8):
    """Return ideal boxes for people at these floor positions."""
    camera = room.cameras[camera_name]
    centers = np.c_[np.reshape(positions, (-1, 2)), np.full(len(positions), 0.85)]
    rays = camera.pose.to_optical(centers)
    sizes = np.outer(camera.lens.focal[0] / np.linalg.norm(rays, axis=1), [0.6, 1.1])
    xywha = np.c_[camera.lens.project(rays), sizes, np.zeros(len(rays))]
    return CameraObservation(timestamp, make_boxes(xywha, score))


def fuse_all(cameras, frame_sets):
    fusion = MultiCameraFusion(make_room_config(cameras))
    return [fusion.update(s.timestamp, s.observations) for s in remove_ids(frame_sets)]


def collect_ids(frame_sets, results):
    """Return the ids that each true person's boxes were given, in order."""
    ids = defaultdict(list)
    for frame_set, result in zip(frame_sets, results, strict=True):
        for name, observation in frame_set.observations.items():
            for true_id, id_ in zip(observation.boxes.ids, result.boxes[name].ids, strict=True):
                ids[true_id].append(id_)
    return ids


def count_boxes(frame_set):
    return sum(len(observation.boxes) for observation in frame_set.observations.values())


def test_demo_labels_give_the_true_people_at_their_positions(demo_room):
    fusion = MultiCameraFusion(demo_room)
    clips = {name: read_demo_labels(name) for name in demo_room.cameras}
    true_positions = {
        (float(row["time"]), int(row["person_id"])): (float(row["x"]), float(row["y"]))
        for row in parse_csv((DEMO_DIRECTORY / "truth/positions.csv").read_text())
    }
    is_correct = []
    errors = []
    for index in range(0, 240, 2):
        labels = {name: clip[index].boxes for name, clip in clips.items()}
        observations = {
            name: CameraObservation(index / 4, replace(boxes, ids=np.full(len(boxes), NO_ID)))
            for name, boxes in labels.items()
        }
        result = fusion.update(index / 4, observations)
        pairs = {p for n in labels for p in zip(result.boxes[n].ids, labels[n].ids, strict=True)}
        true_ids = dict(pairs)
        is_correct.append(len(pairs) == len(result.people) == len(set(true_ids.values())))
        for person in result.people:
            if person.track_ids and (index / 4, true_ids[person.id]) in true_positions:
                expected = true_positions[index / 4, true_ids[person.id]]
                errors.append(np.linalg.norm(person.position - expected))
    assert np.mean(is_correct) > 0.9
    assert np.median(errors) < 0.25


def test_person_never_gets_two_boxes_of_one_camera(demo_room, rng):
    observations = {
        name: observe_people(demo_room, name, rng.uniform(4, 6, (15, 2)))
        for name in demo_room.cameras
    }
    for boxes in MultiCameraFusion(demo_room).update(0, observations).boxes.values():
        assert len(set(boxes.ids)) == len(boxes) == 15


def test_moving_person_keeps_one_id_from_camera_to_camera(demo_room):
    fusion = MultiCameraFusion(demo_room, first_id=7)
    for time in np.arange(0, 6, 0.5):
        is_visible = {"camera_1": time < 4, "camera_2": time > 2}
        names = list(filter(is_visible.get, is_visible))
        observations = {n: observe_people(demo_room, n, [(2 + time, 5)], time) for n in names}
        (person,) = fusion.update(time, observations).people
        assert (person.id, list(person.track_ids)) == (7, names)
    assert person.position == pytest.approx([7.5, 5], abs=0.05)
    assert person.velocity == pytest.approx([1, 0], abs=0.15)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_hue_decides_matches_that_position_cannot(demo_room, order):
    histograms = np.eye(APPEARANCE_BINS)[:2]
    observations = {}
    for name, positions, appearance in [
        ("camera_1", [(5.5, 5.9), (5.5, 6.1)], histograms),
        ("camera_2", [(5.5, 6.0), (5.5, 6.0)], histograms[order]),
    ]:
        boxes = observe_people(demo_room, name, positions).boxes
        observations[name] = CameraObservation(0, replace(boxes, appearance=appearance))
    boxes = MultiCameraFusion(demo_room).update(0, observations).boxes
    assert boxes["camera_2"].ids.tolist() == boxes["camera_1"].ids[order].tolist()


@pytest.mark.parametrize(
    ("score", "others", "count"),
    [
        (0.3, "empty", 0),
        (0.8, "empty", 1),
        (0.3, "down", 1),
        (0.3, "mask unreadable", 1),
        (0.3, "far", 1),
    ],
)
def test_low_score_is_not_counted_where_other_cameras_should_confirm_it(score, others, count):
    raw_config = read_demo_config()
    for name in ("camera_2", "camera_3"):
        raw_config["cameras"][name]["mask"] = "mask.png" if others == "mask unreadable" else None
        raw_config["cameras"][name]["pose"]["position"][0] += 30 if others == "far" else 0
    room = parse_room_config(raw_config, Path())
    observations = {} if others == "down" else dict.fromkeys(room.cameras, NO_PEOPLE)
    observations["camera_1"] = observe_people(room, "camera_1", [(5, 5)], 0, score)
    result = MultiCameraFusion(room).update(0, observations)
    assert len(result.people) == len(result.get_counted_boxes()["camera_1"]) == count
    assert result.boxes["camera_1"].ids.tolist() == [1]


def test_single_camera_needs_no_calibration(demo_room):
    fusion = MultiCameraFusion(parse_room_config({"cameras": {"a": {"source": "a.mp4"}}}, Path()))
    two_people = observe_people(demo_room, "camera_1", [(3, 5), (4, 5)])
    assert len(fusion.update(0, {"a": two_people}).people) == 2
    assert fusion.update(1, {"a": replace(NO_PEOPLE, timestamp=1)}).people == []


def test_other_aspect_ratio_than_the_calibration_is_refused(demo_room):
    observation = CameraObservation(0, make_boxes([], size=(1280, 720)))
    with pytest.raises(InputError, match=r"cameras\.camera_1: .*1280 x 720"):
        MultiCameraFusion(demo_room).update(0, {"camera_1": observation})


@pytest.mark.parametrize(("spacing", "max_distance"), [(2, 12), (6, 5)], ids=["full", "partial"])
def test_people_are_counted_once_at_any_camera_overlap(rng, spacing, max_distance):
    cameras = make_random_cameras(rng, [(spacing * (index + 0.5), 3) for index in range(3)])
    trajectories = generate_trajectories(rng, 6, (3 * spacing, 6), 30)
    frame_sets = observe_trajectories(rng, cameras, trajectories, max_distance)
    results = fuse_all(cameras, frame_sets)
    assert np.mean([len(result.people) == 6 for result in results]) > 0.95
    id_changes = [np.diff(ids) != 0 for ids in collect_ids(frame_sets, results).values()]
    assert np.mean(np.concatenate(id_changes)) < 0.015
    errors = [
        np.linalg.norm(positions - person.position, axis=1).min()
        for positions, result in zip(trajectories, results, strict=True)
        for person in result.people
    ]
    assert np.median(errors) < 0.15


def test_id_survives_a_gap_in_coverage(rng):
    cameras = make_random_cameras(rng, [(0, 0), (9, 0)])
    frame_sets = observe_trajectories(rng, cameras, np.linspace([[1, 0.5]], [[8, 0.5]], 15), 4)
    assert count_boxes(frame_sets[7]) == 0
    assert set(collect_ids(frame_sets, fuse_all(cameras, frame_sets))[0]) == {1}


def test_ids_do_not_depend_on_the_distance_to_the_origin(rng):
    near = make_random_cameras(rng, [(2, 3), (6, 3)])
    far = {
        name: (lens, replace(pose, position=tuple(np.add(pose.position, [5e5, 4e6, 0]).tolist())))
        for name, (lens, pose) in near.items()
    }
    frame_sets = observe_trajectories(rng, near, generate_trajectories(rng, 10, (8, 6), 5))
    expected = collect_ids(frame_sets, fuse_all(near, frame_sets))
    assert collect_ids(frame_sets, fuse_all(far, frame_sets)) == expected


def test_frequent_detection_errors_are_filtered_from_the_count(rng):
    cameras = make_random_cameras(rng, [(2, 3), (6, 3)])
    frame_sets = observe_trajectories(rng, cameras, generate_trajectories(rng, 6, (8, 6), 60))
    for index, frame_set in enumerate(frame_sets):
        missed_id = index // 3 % 12 if index % 3 == 0 else NO_ID
        for name, observation in frame_set.observations.items():
            boxes = observation.boxes[observation.boxes.ids != missed_id]
            clutter = project_people(*cameras[name], rng.uniform(-6, 0, (1, 2)), np.array([1.7]))
            if index % 7 == 0 and name == "camera_1":
                boxes = Boxes.concatenate(boxes, make_boxes(clutter))
            frame_set.observations[name] = replace(observation, boxes=boxes)
    results = fuse_all(cameras, frame_sets)[60:]
    id_counts = [len(set().union(*(b.ids for b in result.boxes.values()))) for result in results]
    assert np.mean(np.not_equal(id_counts, 6)) > 0.2
    assert np.mean([len(result.people) != 6 for result in results]) < 0.1
    assert any(not person.track_ids for result in results for person in result.people)


def test_exact_boxes_are_counted_without_delay(rng):
    cameras = make_random_cameras(rng, [(2, 3), (12, 3)])
    frame_sets = observe_trajectories(rng, cameras, np.linspace([[-4, 3]], [[18, 3]], 44), 5.5)
    expected = [min(count_boxes(frame_set), 1) for frame_set in frame_sets]
    assert [len(result.people) for result in fuse_all(cameras, frame_sets)] == expected


def test_positions_stay_bounded_when_boxes_are_always_old(rng):
    cameras = make_random_cameras(rng, [(2, 3), (12, 3)])
    fusion = MultiCameraFusion(make_room_config(cameras))
    for frame_set in observe_trajectories(rng, cameras, generate_trajectories(rng, 6, (14, 6), 20)):
        people = fusion.update(frame_set.timestamp + 1.5, frame_set.observations).people
    assert np.abs([person.position for person in people]).max() < 20


def test_extreme_boxes_get_unique_ids_with_finite_positions(demo_room, rng):
    fusion = MultiCameraFusion(demo_room)
    for time in [0, 0, 0.5, 1, 1e6, 3]:
        boxes = {
            name: make_boxes(10 ** rng.uniform(-2, 5, (rng.integers(30), 5)))
            for name in demo_room.cameras
        }
        result = fusion.update(time, {n: CameraObservation(time, b) for n, b in boxes.items()})
        assert all(len(set(result.boxes[name].ids)) == len(boxes[name]) for name in boxes)
        assert all(np.isfinite([*p.position, *p.covariance.flat]).all() for p in result.people)
