"""The readers and the evaluations, on the public datasets."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
from support.common import SHARED_DIRECTORY, make_boxes, needs_real_data, run_cli

from fisheye_perception.datasets.box_file import read_box_file, write_box_file
from fisheye_perception.datasets.clips import read_clips
from fisheye_perception.datasets.coco import read_coco

DATA_DIRECTORY = SHARED_DIRECTORY / "data"
FRIDA_DIRECTORY = DATA_DIRECTORY / "frida"

pytestmark = [needs_real_data, pytest.mark.timeout(300)]


def assert_ap50_matches_reference(labels, detections):
    command = [sys.executable, SHARED_DIRECTORY / "score.py", "detect", labels, detections]
    expected = json.loads(subprocess.check_output(command))["mean"]
    report = json.loads(run_cli("eval", "detect", labels, detections, "--json"))
    assert 0 < expected < 100
    assert report["mean"]["AP50"] == pytest.approx(expected, abs=0.01)


def write_frida_subset(directory, segment_pattern, frame_slice):
    for path in FRIDA_DIRECTORY.glob(f"Annotations/{segment_pattern}/*/data2.json"):
        output = directory.joinpath(*path.parts[-4:])
        output.parent.mkdir(parents=True)
        write_box_file(output, read_box_file(path)[frame_slice])


def test_frida_box_file_loses_no_annotation():
    path = min(FRIDA_DIRECTORY.rglob("data2.json"))
    box_count = sum(len(frame.boxes) for frame in read_box_file(path))
    assert box_count == len(json.loads(path.read_text()))


@pytest.mark.parametrize(("name", "clip_count"), [("cepdof", 3), ("frida", 9), ("frames", 10)])
def test_read_clips_finds_every_clip(name, clip_count):
    assert len(read_clips(DATA_DIRECTORY / name)) == clip_count


def test_every_labeled_frame_has_image():
    assert (
        sum(len(clip.list_image_paths()) for clip in read_clips(DATA_DIRECTORY / "frames")) == 332
    )


def test_coco_subset_is_read():
    assert len(read_coco(DATA_DIRECTORY / "coco")) > 3000


def test_ap50_on_axis_aligned_labels_matches_reference_scorer(tmp_path, rng):
    labels = DATA_DIRECTORY / "frames/corridor.json"
    detections = []
    for frame in read_box_file(labels):
        xywha = rng.normal(frame.boxes.xywha, [5, 5, 1, 1, 25])
        boxes = make_boxes(xywha, rng.random(len(xywha)), frame.boxes.image_size)
        detections.append(replace(frame, boxes=boxes))
    write_box_file(tmp_path / "boxes.json", detections)
    assert_ap50_matches_reference(labels, tmp_path / "boxes.json")


def test_ap50_on_rotated_labels_matches_reference_scorer():
    root = DATA_DIRECTORY / "cepdof"
    assert_ap50_matches_reference(root / "annotations/Lunch1.json", root / "detections/Lunch1.json")


def test_self_calibrated_frida_scores_near_published_qms(tmp_path):
    # All segments, as the published figures pool them: a single one differs by up to 5 points.
    write_frida_subset(tmp_path, "*", slice(None, None, 24))
    rows = json.loads(run_cli("eval", "match", tmp_path, "--fps", 1.5 / 24, "--json"))["matching"]
    assert list(rows) == ["PPD", "CBD", "default"]
    assert rows["PPD"]["all"]["QMS"] == pytest.approx(94.4, abs=3)
    assert rows["CBD"]["all"]["QMS"] == pytest.approx(95.0, abs=3.5)


def test_calibration_without_identities_generalizes_to_other_segment(tmp_path):
    arguments = ["--fps", 1.5, "--height", 2.5, "-o", tmp_path / "room.yaml"]
    for camera in sorted((FRIDA_DIRECTORY / "Annotations/Segment_2").iterdir()):
        annotations = json.loads((camera / "data2.json").read_text())
        path = tmp_path / f"{camera.name}.json"
        path.write_text(json.dumps([row | {"person_id": None} for row in annotations]))
        arguments.append(f"{camera.name}={path}")
    run_cli("calibrate", *arguments)
    write_frida_subset(tmp_path / "test", "Segment_4", slice(180))
    options = ["--room", tmp_path / "room.yaml", "--everyone", "--json"]
    report = json.loads(run_cli("eval", "match", tmp_path / "test", *options))
    assert report["matching"]["default"]["all"]["QMS"] > 98.5
    assert report["counting"]["default"]["room_MAE"] < 0.15
