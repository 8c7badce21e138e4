"""`fisheye detect`, `track`, `fuse` and `count`, on the demo."""

import json
import re
import signal
import subprocess
import sys

import cv2
import numpy as np
import pytest
from rosbags.rosbag2 import StoragePlugin
from support.bags import read_bag_messages, write_box_bag, write_demo_bag, write_single_camera_room
from support.common import (
    DEMO_DIRECTORY,
    DEMO_FPS,
    ROOT_DIRECTORY,
    get_true_count,
    parse_csv,
    read_demo_config,
    read_demo_images,
    read_demo_labels,
    run_cli,
    save_room,
    save_video,
)
from support.images import convert_from_bgr

from fisheye_perception.datasets.box_file import read_box_file
from fisheye_perception.io.video import VideoFile

COMMAND = [sys.executable, ROOT_DIRECTORY / "scripts/fisheye"]
FRAME_COUNT = 8  # at 2 fps
FIRST_FRAME_INDEX = 20 * DEMO_FPS

pytestmark = pytest.mark.timeout(300)  # `demo_rows` runs the detector on 180 images


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """A directory with a room file, an excerpt of each demo video, and its detections."""
    directory = tmp_path_factory.mktemp("clips")
    raw_config = read_demo_config()
    for name, camera in raw_config["cameras"].items():
        images = read_demo_images(name, FRAME_COUNT, FIRST_FRAME_INDEX, 2)
        video = save_video(directory / f"{name}.mp4", images, 2)
        camera["source"] = video.name
        run_cli("detect", video, "-o", directory / f"{name}.json")
    save_room(directory, raw_config)
    return directory


@pytest.fixture(scope="module")
def demo_rows(tmp_path_factory):
    raw_config = read_demo_config()
    raw_config["zones"]["=1+1"] = raw_config["zones"].pop("middle")
    room = save_room(tmp_path_factory.mktemp("demo"), raw_config)
    return parse_csv(run_cli("count", room, "--seconds", 30))


def test_demo_has_ok_row_for_each_period(demo_rows):
    assert [float(row["time"]) for row in demo_rows] == list(np.arange(0, 30, 0.5))
    assert {(row["status"], row["live_cameras"]) for row in demo_rows} == {("OK", "3")}


def test_demo_count_matches_labels(demo_rows):
    errors = [abs(int(row["count"]) - get_true_count(float(row["time"]))) for row in demo_rows]
    assert np.mean(errors) <= 0.2


def test_demo_zone_and_line_counts_match_labels(demo_rows):
    [row] = [row for row in demo_rows if row["time"] == "24.500"]
    positions = parse_csv((DEMO_DIRECTORY / "truth/positions.csv").read_text())
    people = [person for person in positions if float(person["time"]) == 24.5]
    zone_count = sum(1.5 < float(p["x"]) < 9.6 and 4 < float(p["y"]) < 6 for p in people)
    entry_count = len(people) - sum(float(person["time"]) == 0 for person in positions)
    assert int(row["zone:=1+1"]) == pytest.approx(zone_count, abs=1)
    assert int(row["in:door"]) - int(row["out:door"]) == pytest.approx(entry_count, abs=1)


def test_detect_track_fuse_equals_count(clips, tmp_path):
    files = {name: tmp_path / f"{name}.json" for name in read_demo_config()["cameras"]}
    for file in files.values():
        run_cli("track", clips / file.name, "--fps", 2, "-o", file)
    arguments = [f"{name}={file}" for name, file in files.items()]
    arguments += ["--fps", 2, "-o", tmp_path / "fused", "--annotated", tmp_path / "room.png"]
    run_cli("fuse", clips / "room.yaml", *arguments)
    for file in files.values():
        tracked, fused = read_box_file(file), read_box_file(tmp_path / "fused" / file.name)
        assert [f.boxes.xywha.tolist() for f in fused] == [f.boxes.xywha.tolist() for f in tracked]
    assert (tmp_path / "fused/counts.csv").read_text() == run_cli("count", clips / "room.yaml")
    assert cv2.imread(str(tmp_path / "room.png")).shape[1] == 3 * 768


def test_detect_fuse_equals_count(clips, tmp_path):
    files = [f"{name}={clips / name}.json" for name in read_demo_config()["cameras"]]
    run_cli("fuse", clips / "room.yaml", *files, "--fps", 2, "-o", tmp_path)
    assert (tmp_path / "counts.csv").read_text() == run_cli("count", clips / "room.yaml")
    detected, fused = (read_box_file(path / "camera_1.json") for path in (clips, tmp_path))
    assert [len(frame.boxes) for frame in fused] == [len(frame.boxes) for frame in detected]


def test_count_of_single_video_needs_no_room_file(clips, tmp_path):
    output, annotated = tmp_path / "new/count.csv", tmp_path / "annotated.mp4"
    run_cli("count", clips / "camera_3.mp4", "-o", output, "--annotated", annotated)
    counts = [int(row["count"]) for row in parse_csv(output.read_text())]
    labels = read_demo_labels("camera_3")[FIRST_FRAME_INDEX::2][:FRAME_COUNT]
    errors = np.abs(np.subtract(counts, [len(frame.boxes) for frame in labels]))
    assert VideoFile(annotated).frame_count == FRAME_COUNT
    assert errors.mean() <= 1
    assert errors.max() <= 3


def test_count_accepts_model_option_for_source(clips):
    output = run_cli("count", clips / "camera_3.mp4", "--model", "compact-float", "--seconds", 1)
    assert [row["status"] for row in parse_csv(output)] == ["OK", "OK"]


def test_count_rejects_model_option_for_room_file(clips):
    error = run_cli("count", clips / "room.yaml", "--model", "compact-float", fails=True)
    assert "room file" in error


def test_detect_with_repp_rescores_same_frames(clips, tmp_path):
    run_cli("detect", clips / "camera_3.mp4", "-o", tmp_path / "linked.json", "--repp")
    linked, plain = map(read_box_file, [tmp_path / "linked.json", clips / "camera_3.json"])
    assert [frame.image_id for frame in linked] == [frame.image_id for frame in plain]
    assert linked[3].boxes.scores.tolist() != plain[3].boxes.scores.tolist()


def test_track_output_is_independent_of_later_frames(clips, tmp_path):
    def select_prefix(document):
        annotations = [row for row in document["annotations"] if int(row["image_id"]) <= 4]
        return document | {"images": document["images"][:4], "annotations": annotations}

    def run_track(document):
        (tmp_path / "input.json").write_text(json.dumps(document))
        run_cli("track", tmp_path / "input.json", "--fps", 2, "-o", tmp_path / "tracks.json")
        return json.loads((tmp_path / "tracks.json").read_text())

    detections = json.loads((clips / "camera_1.json").read_text())
    assert run_track(select_prefix(detections)) == select_prefix(run_track(detections))


def test_track_annotates_each_frame_into_directory(clips, tmp_path):
    options = ["--source", clips / "camera_1.mp4", "--annotated", tmp_path / "annotated"]
    run_cli("track", clips / "camera_1.json", "--fps", 2, "-o", tmp_path / "tracks.json", *options)
    assert len(list((tmp_path / "annotated").iterdir())) == FRAME_COUNT


def test_detect_marks_blank_frame_and_skips_corrupt_frame(demo_image, tmp_path):
    (directory := tmp_path / "café 1").mkdir()
    cv2.imwrite(str(directory / "1.png"), demo_image)
    (directory / "2.jpg").write_text("corrupt")
    cv2.imwrite(str(directory / "3.jpg"), np.full((300, 400, 3), 128, np.uint8))
    run_cli("detect", directory, "-o", tmp_path / "boxes.json", "--min-score", 0.4)
    occupied, empty = read_box_file(tmp_path / "boxes.json")
    assert occupied.image_id == "1"
    assert occupied.boxes.scores.min() >= 0.4
    assert (empty.is_usable, empty.skipped_count) == (False, 1)
    assert (empty.file_name, empty.boxes.image_size, len(empty.boxes)) == ("3.jpg", (400, 300), 0)


def test_count_of_box_bag_needs_no_model(tmp_path):
    bag = write_box_bag(tmp_path / "bag", ["camera_1"], 4)
    room_path = write_single_camera_room(tmp_path, model="absent.onnx")
    rows = parse_csv(run_cli("count", room_path, "--bag", bag))
    first_message = read_bag_messages(bag)["/classroom/camera_1/detections"][0]
    assert (len(rows), int(rows[0]["count"])) == (8, len(first_message.boxes))


def test_count_does_not_overwrite_its_bag(tmp_path):
    bag = write_box_bag(tmp_path / "bag", ["camera_1"], 1)
    arguments = [write_single_camera_room(tmp_path), "--bag", bag, "-o", bag / "bag.mcap"]
    assert "already uses" in run_cli("count", *arguments, fails=True)


def test_count_reads_mixed_encodings_and_logs_invalid_frame(tmp_path, caplog):
    def count_bag(name, encodings):
        def convert_message(index, message):
            image = message.data.reshape(message.height, message.width, 3)
            rows = convert_from_bgr(image, encodings[index]).view(np.uint8)
            message.encoding = encodings[index]
            message.data = rows.ravel()
            message.step = 3071 if index == 4 else rows.shape[1]

        topics = {"camera_1": "/classroom/camera_1/image_raw"}
        bag = write_demo_bag(tmp_path / name, StoragePlugin.MCAP, topics, 6, convert_message)
        output = run_cli("count", write_single_camera_room(tmp_path, rate=4), "--bag", bag)
        return [int(row["count"]) for row in parse_csv(output)]

    counts = count_bag("mixed", ["nv12", "yuyv", "bayer_rggb16", "bgra8", "rgb8", "mono16"])
    [warning] = caplog.messages
    assert "step of 3071" in warning
    assert len(counts) == 5
    assert counts == pytest.approx(count_bag("reference", ["rgb8"] * 6), abs=1)


def test_count_keeps_rows_after_sigint():
    command = [*COMMAND, "count", DEMO_DIRECTORY / "room.yaml"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.readline() + process.stdout.readline()
        process.send_signal(signal.SIGINT)
        rows = parse_csv(output + process.stdout.read())
    assert process.returncode == 0
    assert 1 <= len(rows) < 120


def test_track_shows_progress_on_terminal(clips, tmp_path):
    arguments = ["track", clips / "camera_1.json", "--fps", "2", "-o", tmp_path / "tracks.json"]
    terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    output = subprocess.check_output([*terminal, *COMMAND, *arguments], input="", text=True)
    assert f"{FRAME_COUNT}/{FRAME_COUNT}" in output


@pytest.mark.parametrize(
    ("arguments", "prefix"),
    [
        ("track camera_1.json --fps 2", '{"images"'),
        ("count camera_1.mp4 --seconds 1", "time,count"),
    ],
)
def test_output_to_dev_stdout_appends_to_redirected_file(clips, tmp_path, arguments, prefix):
    (log_path := tmp_path / "log").write_text("before\n")
    with log_path.open("a") as file:
        command = [*COMMAND, *arguments.split(), "-o", "/dev/stdout"]
        subprocess.run(command, cwd=clips, stdout=file, check=True)
        file.write("after\n")
    first, second, *_, last = log_path.read_text().splitlines()
    assert (first, second[: len(prefix)], last) == ("before", prefix, "after")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("detect absent.mp4 -o old.json", "absent.mp4: no such file"),
        ("detect {clips}/camera_1.mp4 -o old.json --model big.onnx", "big.onnx: no such file"),
        ("detect {clips}/camera_1.mp4 -o old.json --annotated a.gif", r"a.gif: .*directory"),
        ("track {clips}/room.yaml --fps 2 -o old.json", "room.yaml: not a JSON box file"),
        ("track old.json --fps 2 -o old.json", "old.json: this command already uses"),
        ("fuse {clips}/room.yaml door=old.json --fps 2 -o out", "camera_1, camera_2, camera_3"),
        ("count absent.yaml -o old.json", "absent.yaml: No such file"),
        ("count {clips}/room.yaml --bag absent -o old.json", "absent: no such bag"),
        ("simulate -o .", "empty directory"),
    ],
)
def test_invalid_input_gives_one_line_and_changes_no_file(
    clips, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (existing := tmp_path / "old.json").write_text("earlier result")
    error = run_cli(*(argument.format(clips=clips) for argument in arguments.split()), fails=True)
    assert re.search(message, error), error
    assert (list(tmp_path.iterdir()), existing.read_text()) == ([existing], "earlier result")
