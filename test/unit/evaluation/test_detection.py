import json

import cv2
import numpy as np
import pytest
from support.common import make_boxes, run_cli, save_frames

from fisheye_perception.datasets.box_file import BoxFrame, write_box_file
from fisheye_perception.evaluation.detection import evaluate_detections, match_detections

LEFT = [100, 500, 40, 90, 0]
RIGHT = [900, 500, 40, 90, 0]
BACKGROUND = [700, 500, 40, 90, 0]
CLIP_NAME = "$hall_$"  # invalid as TeX


def make_frame(xywha, scores=1.0, size=(1024, 1024), image_id="1"):
    return BoxFrame(image_id, f"{image_id}.jpg", make_boxes(xywha, scores, size))


def evaluate_mean_ap50(*arguments):
    return json.loads(run_cli("eval", "detect", *arguments, "--json"))["mean"]["AP50"]


@pytest.fixture
def box_files(tmp_path):
    paths = [tmp_path / f"{CLIP_NAME}.json", tmp_path / "detections.json"]
    write_box_file(paths[0], [make_frame([LEFT, RIGHT])])
    write_box_file(paths[1], [make_frame([BACKGROUND, LEFT], [0.9, 0.8])])
    return paths


def test_duplicate_detection_is_false_positive():
    detections = make_boxes([LEFT, LEFT, RIGHT], [0.9, 0.8, 0.7])
    matches = match_detections([(make_frame([LEFT, RIGHT]), detections)])
    assert matches.compute_ap50() == pytest.approx(100 * (51 + 50 * 2 / 3) / 101)
    metrics = matches.compute_threshold_metrics(np.array([0.85, 0.7]))
    np.testing.assert_allclose(metrics.T, [[1, 0.5, 2 / 3], [2 / 3, 1, 0.8]])


def test_area_ranges_are_scaled_to_1024_and_need_100_labels():
    small, large = [100, 100, 40, 100, 0], [900, 900, 200, 200, 0]
    pair = (make_frame([small, large], size=(2048, 2048)), make_boxes([large], size=(2048, 2048)))
    clips = {"long": match_detections([pair] * 100), "short": match_detections([pair] * 99)}
    rows = evaluate_detections(clips, 0.5)["clips"]
    assert [rows["long"][name] for name in ("small", "medium", "large")] == [0, None, 100]
    assert rows["short"]["large"] is None


def test_fold_is_scored_at_best_threshold_of_other_fold():
    clips = {
        name: match_detections([(make_frame([LEFT]), make_boxes([LEFT, BACKGROUND], scores))])
        for name, scores in (("a", [0.9, 0.7]), ("b", [0.5, 0.2]))
    }
    clips["empty"] = match_detections([(make_frame([]), make_boxes([LEFT]))])
    rows = evaluate_detections(clips, None)["clips"]
    assert (rows["a"]["threshold"], rows["b"]["threshold"]) == (0.21, 0.71)
    assert (rows["a"]["F-score"], rows["b"]["F-score"]) == (pytest.approx(2 / 3), 0)
    assert (rows["empty"]["AP50"], rows["empty"]["false"]) == (None, 1)


def test_mask_excludes_labels_and_detections(tmp_path, box_files):
    cv2.imwrite(str(tmp_path / f"{CLIP_NAME}.png"), np.array([[255, 0]], np.uint8))
    assert evaluate_mean_ap50(*box_files) == pytest.approx(25, abs=0.5)
    assert evaluate_mean_ap50(*box_files, "--masks", tmp_path) == 100


def test_table_and_plot_show_clip_name_as_text(tmp_path, box_files):
    table = run_cli("eval", "detect", *box_files, "--plot", tmp_path / "curves.svg")
    assert table.splitlines()[1].split()[:2] == [CLIP_NAME, "25.2"]
    assert f"{CLIP_NAME}: 25.2" in (tmp_path / "curves.svg").read_text()


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (make_frame([], image_id="2"), "none of"),
        (make_frame([LEFT], size=(512, 512)), "must agree"),
    ],
)
def test_detections_of_other_images_are_rejected(box_files, frame, message):
    write_box_file(box_files[1], [frame])
    assert message in run_cli("eval", "detect", *box_files, fails=True)


def test_model_runs_when_detections_are_omitted(tmp_path):
    assert evaluate_mean_ap50(save_frames(tmp_path / "hall", "camera_1", 2)) > 80
