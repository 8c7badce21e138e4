from collections import defaultdict

import numpy as np
import pytest
from support.common import DEMO_DIRECTORY, DEMO_DURATION_SECONDS, DEMO_FPS, parse_csv, run_cli

pytest.importorskip("anny", reason="the simulator needs the `simulate` extra")

from fisheye_perception.config.loader import load_room_config
from fisheye_perception.datasets.box_file import read_box_file
from fisheye_perception.io.sources import open_camera
from fisheye_perception.simulation.scene import ClassroomScene

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recording")
    options = ["--cameras", 2, "--people", 4, "--seconds", 30, "--fps", 0.25, "--size", 256]
    run_cli("simulate", "-o", directory, *options)
    return directory


def read_positions(directory):
    """Return (x, y) by time and person id."""
    positions = defaultdict(dict)
    for row in parse_csv((directory / "truth/positions.csv").read_text()):
        positions[float(row["time"])][int(row["person_id"])] = float(row["x"]), float(row["y"])
    return positions


def test_counts_agree_with_positions_and_rise_from_half_to_all_people(recording):
    counts = [int(row["count"]) for row in parse_csv((recording / "truth/counts.csv").read_text())]

    assert counts == [len(people) for people in read_positions(recording).values()]
    assert (counts[0], max(counts)) == (2, 4)


def test_videos_have_a_frame_for_each_label_and_are_black_outside_the_image_circle(recording):
    room = load_room_config(recording / "room.yaml")

    for name in room.cameras:
        frames = list(open_camera(room, name).read_frames())
        labels = read_box_file(recording / f"truth/{name}.json")
        assert [frame.image_id for frame in frames] == [label.image_id for label in labels]
        assert max(frame.decode_image()[:20, :20].max() for frame in frames) < 10


def test_boxes_are_where_the_calibration_projects_the_true_positions(recording):
    room = load_room_config(recording / "room.yaml")
    positions = read_positions(recording)
    errors = []
    for name, camera in room.cameras.items():
        labels = read_box_file(recording / f"truth/{name}.json")
        for people, label in zip(positions.values(), labels, strict=True):
            for xywha, person_id in zip(label.boxes.xywha, label.boxes.ids, strict=True):
                if person_id in people:
                    point = camera.pose.to_optical(np.array([*people[person_id], 0.9]))
                    error = np.linalg.norm(camera.lens.project(point) - xywha[:2])
                    errors.append(error / xywha[2:4].max())

    assert len(errors) > 1.5 * sum(map(len, positions.values()))
    assert np.quantile(errors, 0.9) < 0.5


def test_simulate_rejects_a_directory_that_is_not_empty(recording):
    assert "is not an empty directory" in run_cli("simulate", "-o", recording, fails=True)


def test_seed_7_reproduces_the_demo_whose_count_crosses_12(tmp_path, demo_room):
    scene = ClassroomScene(3, 16, DEMO_DURATION_SECONDS, image_side=128, seed=7)

    scene.write_recording(tmp_path, DEMO_FPS, [0, 90])
    scene.write_config(tmp_path / "room.yaml", "classroom", DEMO_FPS)

    actual, expected = read_positions(tmp_path), read_positions(DEMO_DIRECTORY)
    assert actual == {timestamp: expected[timestamp] for timestamp in (0, 22.5)}
    assert len(actual[0]) < 12 <= len(actual[22.5])
    assert load_room_config(tmp_path / "room.yaml").poses == demo_room.poses


def test_demo_is_under_10_megabytes():
    assert sum(path.stat().st_size for path in DEMO_DIRECTORY.rglob("*")) < 10e6
