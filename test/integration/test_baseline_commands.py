"""`fisheye fuse --method paper` and `fisheye eval match`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support.common import (
    DEMO_DIRECTORY,
    read_demo_config,
    read_demo_images,
    read_demo_labels,
    run_cli,
    save_room,
)

from fisheye_perception.datasets.box_file import read_box_file, write_box_file
from fisheye_perception.io.image_codec import encode_jpeg

ROOM_PATH = DEMO_DIRECTORY / "room.yaml"
CAMERA_NAMES = ("camera_1", "camera_2", "camera_3")
FRAME_COUNT = 6


@pytest.fixture(scope="module")
def labels():
    return {name: read_demo_labels(name)[:FRAME_COUNT] for name in CAMERA_NAMES}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory, labels):
    """The first frames of the demo, in FRIDA's layout."""
    root = tmp_path_factory.mktemp("frida")
    for name, frames in labels.items():
        (label_directory := root / "Annotations/Segment_1" / name).mkdir(parents=True)
        (image_directory := root / "Frames/Segment_1" / name).mkdir(parents=True)
        write_box_file(label_directory / "data2.json", frames)
        for frame, image in zip(frames, read_demo_images(name, FRAME_COUNT), strict=True):
            (image_directory / frame.file_name).write_bytes(encode_jpeg(image))
    return root


@pytest.fixture(scope="module")
def report(dataset):
    return evaluate_matching(dataset)


@pytest.fixture
def run_fuse(dataset, tmp_path):
    def run_with_config(raw_config, *options, fails=False):
        files = [f"{n}={dataset}/Annotations/Segment_1/{n}/data2.json" for n in CAMERA_NAMES]
        room_path = save_room(tmp_path, raw_config)
        return run_cli("fuse", room_path, *files, "--fps", 4, "-o", tmp_path, *options, fails=fails)

    return run_with_config


def evaluate_matching(dataset, *options):
    return json.loads(run_cli("eval", "match", dataset, "--room", ROOM_PATH, "--json", *options))


def make_config_without_sources():
    raw_config = read_demo_config()
    for name, camera in raw_config["cameras"].items():
        camera |= {"source": None, "topic": f"/{name}"}
    return raw_config


def make_hue_config():
    return read_demo_config() | {"fusion": {"method": "paper", "features": "ch"}}


def compute_match_recall(labels, directory):
    """Return the fraction of the true matches between the first two cameras that were made."""

    def list_same_id_flags(first_frames, second_frames):
        pairs = zip(first_frames, second_frames, strict=True)
        return np.concatenate([np.equal.outer(a.boxes.ids, b.boxes.ids).ravel() for a, b in pairs])

    expected = list_same_id_flags(labels["camera_1"], labels["camera_2"])
    actual = list_same_id_flags(*(read_box_file(directory / f"{n}.json") for n in CAMERA_NAMES[:2]))
    return actual[expected].mean()


def test_fuse_by_location_needs_no_images(run_fuse, labels, tmp_path):
    run_fuse(make_config_without_sources(), "--method", "paper")
    assert compute_match_recall(labels, tmp_path) > 0.95


def test_fuse_by_hue_without_images_is_rejected(run_fuse):
    options = ["--method", "paper", "--features", "ch"]
    error = run_fuse(make_config_without_sources(), *options, fails=True)
    assert "camera_1: its boxes lack ch" in error


def test_fuse_extracts_hue_from_recordings_without_saving_it(run_fuse, labels, tmp_path):
    run_fuse(make_hue_config())
    assert compute_match_recall(labels, tmp_path) > 0.4
    assert not read_box_file(tmp_path / "camera_1.json")[0].boxes.features


def test_fuse_option_overrides_room_config(run_fuse, labels, tmp_path):
    run_fuse(make_hue_config(), "--threshold", 0.9)
    assert compute_match_recall(labels, tmp_path) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--method default --threshold 0.9", "--threshold needs --method paper"),
        ("--ctl ctl.ckpt", "--ctl needs dl among the --features"),
    ],
)
def test_fuse_rejects_option_without_effect(run_fuse, options, message):
    assert message in run_fuse(make_hue_config(), *options.split(), fails=True)


def test_fuse_reads_hue_from_box_files(dataset, tmp_path):
    raw_config = read_demo_config()
    files = {name: tmp_path / f"{name}.json" for name in CAMERA_NAMES[:2]}
    for name, file in files.items():
        image_path = dataset / "Frames/Segment_1" / name / "000001.jpg"
        run_cli("detect", image_path, "-o", file, "--features", "ch")
        raw_config["cameras"][name]["source"] = "absent.mp4"
    arguments = [f"{name}={file}" for name, file in files.items()]
    arguments += ["--fps", 4, "-o", tmp_path / "fused", "--method", "paper", "--features", "ch+ppd"]
    run_cli("fuse", save_room(tmp_path, raw_config), *arguments)
    first, second = (read_box_file(tmp_path / f"fused/{name}.json")[0].boxes for name in files)
    assert len(set(first.ids) & set(second.ids)) == min(len(first), len(second)) > 5


def test_eval_match_scores_hue_when_images_exist(report):
    rows = report["matching"]
    assert list(rows) == ["CH", "PPD", "CH+PPD", "CBD", "CH+CBD", "default"]
    assert rows["CBD"]["camera_1-camera_3"]["QMS"] > 95
    assert rows["CH"]["all"]["mAP"] > 60
    assert rows["default"]["all"] == {"QMS": pytest.approx(100, abs=5), "mAP": None}


def test_eval_match_in_single_fold_lowers_map_but_not_counts(dataset, report):
    single_fold = evaluate_matching(dataset, "--everyone")
    assert single_fold["matching"]["CH"]["all"]["mAP"] < report["matching"]["CH"]["all"]["mAP"]
    assert single_fold["counting"] == report["counting"]


def test_eval_match_table_shows_metrics_and_threshold(dataset, report):
    table = run_cli("eval", "match", dataset, "--room", ROOM_PATH, "--threshold", 0.99)
    assert f"{report['matching']['CH']['all']['mAP']:.2f}" in table
    assert table.splitlines()[-2].split()[::3] == ["CH+CBD", "0.99"]


def test_threshold_search_lowers_error_when_each_camera_misses_a_person(dataset, labels, tmp_path):
    for missed_id, (name, frames) in enumerate(labels.items(), 1):
        tracks = [replace(f, boxes=f.boxes[f.boxes.ids != missed_id]) for f in frames]
        write_box_file(tmp_path / f"Segment_1_{name}.json", tracks)
    row = evaluate_matching(dataset, "--found", tmp_path)["counting"]["PPD"]
    assert row["threshold"] > 0
    assert row["pair_MAE"] < row["grid"]["0.0"] - 0.3


def test_eval_match_rejects_room_without_labeled_camera(dataset, tmp_path):
    raw_config = read_demo_config()
    del raw_config["cameras"]["camera_2"]
    error = run_cli("eval", "match", dataset, "--room", save_room(tmp_path, raw_config), fails=True)
    assert "has no camera named camera_2" in error


def test_eval_match_rejects_single_camera():
    error = run_cli("eval", "match", DEMO_DIRECTORY / "truth/camera_1.json", fails=True)
    assert "give FRIDA's directory" in error


def test_eval_match_rejects_ctl_without_images(dataset, tmp_path):
    (tmp_path / "Annotations").symlink_to(dataset / "Annotations")
    error = run_cli("eval", "match", tmp_path, "--ctl", tmp_path / "ctl.ckpt", fails=True)
    assert "lacks the images that --ctl needs" in error
