"""The room keys of the tracker and the fusion change the offline pipeline's results."""

from dataclasses import replace

import pytest
from support.common import make_boxes, read_demo_config, read_demo_labels, run_cli, save_room

from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.datasets.box_file import open_box_writer, read_box_file
from fisheye_perception.errors import InputError
from fisheye_perception.io.frame import DetectionFrame
from fisheye_perception.pipeline.pipeline import Pipeline

BOX = [300, 512, 120, 70, 0]


def run_pipeline(directory, raw_config, boxes_by_camera):
    """Return the result of each second."""
    pipeline = Pipeline(parse_room_config(raw_config | {"rate": 1}, directory), image_cameras=())
    batches = (
        [(name, DetectionFrame(second, name, lambda b=b: b)) for name, b in frame_set.items()]
        for second, frame_set in enumerate(boxes_by_camera)
    )
    return list(pipeline.run(batches))


def track_scores(directory, scores, **settings):
    """A score of 0 is a frame without a box."""
    raw_config = {"cameras": {"a": {"topic": "/camera"}}, "tracker": settings}
    frames = [{"a": make_boxes([BOX] if score else [], score)} for score in scores]
    return run_pipeline(directory, raw_config, frames)


@pytest.mark.parametrize(
    ("scores", "settings", "expected_counts"),
    [
        ([0.5], {"confirm_probability": 0.8}, (1, 0)),
        ([0.3] * 10, {"neutral_score": 0.15}, (0, 1)),
        ([0.9] * 5 + [0] * 3, {"miss_penalty": 0.1}, (0, 1)),
    ],
)
def test_tracker_key_changes_the_count(tmp_path, scores, settings, expected_counts):
    results = [track_scores(tmp_path, scores, **keys)[-1] for keys in ({}, settings)]

    assert tuple(result.occupancy.count for result in results) == expected_counts


@pytest.mark.parametrize(("id_timeout", "expected_id"), [(60, 1), (2, 2)])
def test_id_timeout_limits_the_recovery_of_an_id(tmp_path, id_timeout, expected_id):
    results = track_scores(tmp_path, [0.9] * 3 + [0] * 6 + [0.9] * 3, id_timeout=id_timeout)

    assert results[-1].fusion.people[0].track_ids == {"a": expected_id}


def test_track_command_applies_the_rooms_keys(tmp_path):
    raw_config = {"cameras": {"a": {"topic": "/camera"}}, "tracker": {"neutral_score": 0.95}}
    input_path, output_path = tmp_path / "boxes.json", tmp_path / "tracks.json"
    with open_box_writer(input_path) as write_frame:
        write_frame(replace(read_demo_labels("camera_1")[0], boxes=make_boxes([BOX], 0.6)))
    track_counts = []

    for options in ([], ["--room", save_room(tmp_path, raw_config)]):
        run_cli("track", input_path, "--fps", 1, "-o", output_path, *options)
        track_counts.append(len(read_box_file(output_path)[0].boxes))

    assert track_counts == [1, 0]


def fuse_demo_labels(directory, score, camera_names, **settings):
    """Return the count when only these of the demo's cameras detect the first frame's people."""
    raw_config = read_demo_config() | {"fusion": settings, "tracker": {"neutral_score": 0.05}}
    frame_set = {}
    for name in raw_config["cameras"]:
        boxes = read_demo_labels(name)[0].boxes
        xywha = boxes.xywha if name in camera_names else []
        frame_set[name] = make_boxes(xywha, score, boxes.image_size)
    return run_pipeline(directory, raw_config, [frame_set] * 3)[-1].occupancy.count


@pytest.mark.parametrize("settings", [{"miss_penalty": 0}, {"max_miss_penalty": 0.1}])
def test_lower_fusion_penalty_counts_people_whom_other_cameras_miss(tmp_path, settings):
    counts = [fuse_demo_labels(tmp_path, 0.2, ["camera_1"], **keys) for keys in ({}, settings)]

    assert counts[0] < counts[1]


def test_lower_match_bias_merges_fewer_boxes(tmp_path):
    names = read_demo_config()["cameras"]

    counts = [fuse_demo_labels(tmp_path, 0.9, names, match_bias=bias) for bias in (0, -10)]

    assert counts[0] < counts[1]


def test_paper_method_refuses_the_default_methods_keys(tmp_path):
    raw_config = read_demo_config() | {"fusion": {"method": "paper", "match_bias": 1}}

    with pytest.raises(InputError, match="`match_bias` has no effect with `method: paper`"):
        parse_room_config(raw_config, tmp_path)
