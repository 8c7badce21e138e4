import json
import subprocess
import sys

import cv2
import pytest
from support.common import (
    ROOT_DIRECTORY,
    parse_csv,
    read_demo_images,
    run_cli,
    save_room,
    save_video,
)

from fisheye_perception.datasets.box_file import read_box_file


def test_default_model_does_not_import_pytorch(demo_image, tmp_path):
    cv2.imwrite(str(tmp_path / "room.jpg"), demo_image)
    arguments = ["detect", tmp_path / "room.jpg", "-o", tmp_path / "boxes.json"]
    command = [sys.executable, "-X", "importtime", ROOT_DIRECTORY / "scripts/fisheye", *arguments]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " onnxruntime\n" in import_log
    assert " torch\n" not in import_log


def test_empty_simulated_room_gives_no_box(tmp_path):
    pytest.importorskip("anny", reason="the simulator needs the `simulate` extra")
    run_cli("simulate", "-o", tmp_path, "--people", 0, "--cameras", 1, "--seconds", 1, "--seed", 22)
    run_cli("detect", tmp_path / "camera_1.mp4", "-o", tmp_path / "boxes.json")
    content = json.loads((tmp_path / "boxes.json").read_text())
    assert (len(content["images"]), content["annotations"]) == (4, [])


def test_covered_recording_is_unknown_by_count_and_by_fuse(tmp_path):
    images = read_demo_images("camera_1", 8, step=2)
    clip = save_video(tmp_path / "clip.mp4", images[:4] + [0 * images[0]] * 6 + images[4:], 2)
    expected = run_cli("count", clip)
    rows = parse_csv(expected)
    assert [row["status"] for row in rows] == ["OK"] * 4 + ["UNKNOWN"] * 4 + ["OK"] * 4
    assert "0" not in [row["count"] for row in rows]
    room = save_room(tmp_path, {"cameras": {"a": {"source": "clip.mp4"}}})
    run_cli("detect", clip, "-o", tmp_path / "boxes.json")
    run_cli("track", tmp_path / "boxes.json", "--fps", 2, "-o", tmp_path / "tracks.json")
    for name in ("boxes", "tracks"):
        run_cli("fuse", room, f"a={tmp_path / name}.json", "--fps", 2, "-o", tmp_path / name)
        assert (tmp_path / name / "counts.csv").read_text() == expected


@pytest.mark.torch
def test_exported_model_gives_the_boxes_of_its_checkpoint(checkpoint, demo_image, tmp_path):
    cv2.imwrite(str(tmp_path / "wide.png"), demo_image[200:800])
    run_cli("export", checkpoint, "-o", tmp_path / "rapid.onnx")
    results = []
    for model in (checkpoint, tmp_path / "rapid.onnx"):
        options = ["--model", model, "--rapid-size", 128, "--min-score", 0.55]
        run_cli("detect", tmp_path / "wide.png", "-o", tmp_path / "boxes.json", *options)
        results.append(read_box_file(tmp_path / "boxes.json")[0].boxes)
    assert len(results[0]) > 3
    assert results[0].xywha[:3] == pytest.approx(results[1].xywha[:3], rel=0.01, abs=0.5)
