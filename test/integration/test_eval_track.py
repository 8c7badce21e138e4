import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.common import (
    make_boxes,
    run_cli,
)

from fisheye_perception.datasets.box_file import BoxFrame, write_box_file

pytest.importorskip("trackeval", reason="scoring tracks needs the `trackeval` extra")

XYWHA = np.array([[x, 500, 40, 90, 30] for x in (100, 900, 700)])


def save_tracks(path, ids):
    """Write one frame per list of ids, whose boxes are the first rows of `XYWHA`."""
    boxes = [
        replace(make_boxes(XYWHA[: len(frame_ids)]), ids=np.array(frame_ids, int))
        for frame_ids in ids
    ]
    write_box_file(path, [BoxFrame(str(n), f"{n}.jpg", frame) for n, frame in enumerate(boxes)])
    return path


def evaluate_tracks(*arguments):
    return json.loads(run_cli("eval", "track", *arguments, "--json"))


def test_metrics_of_a_switch_a_miss_and_two_false_boxes_match_their_formulas(tmp_path):
    labels = save_tracks(tmp_path / "hall.json", [[1, 2]] * 4)
    tracks = save_tracks(tmp_path / "tracks.json", [[7, 8, 5], [7, 8, 5], [7, 9], [7]])
    metrics = evaluate_tracks(labels, tracks)["all"]
    association = (4 * 1 + 2 * 2 / 4 + 1 / 4) / 7
    assert metrics == pytest.approx(
        {
            "HOTA": 100 * (7 / 10 * association) ** 0.5,
            "MOTA": 50,
            "IDF1": 100 * 12 / 17,
            "IDP": 100 * 6 / 9,
            "IDR": 75,
            "switches": 1,
            "count_MAE": 0.75,
            "count_bias": 0.25,
        }
    )
    header, hall, _ = (
        line.split() for line in run_cli("eval", "track", labels, tracks).splitlines()
    )
    assert dict(zip(header, hall[1:], strict=True))["IDR"] == "75.0"

    mask = np.zeros((64, 64), np.uint8)
    mask[:, :32] = 255
    cv2.imwrite(str(tmp_path / "mask.png"), mask)
    assert evaluate_tracks(labels, tracks, "--masks", tmp_path / "mask.png")["all"]["HOTA"] == 100


def test_clip_without_people_has_only_a_count_error(tmp_path):
    labels, tracks = (
        save_tracks(tmp_path / "a.json", [[], []]),
        save_tracks(tmp_path / "b.json", [[1], []]),
    )
    metrics = evaluate_tracks(labels, tracks)["all"]
    assert (metrics["MOTA"], metrics["count_MAE"]) == (None, 0.5)


@pytest.mark.parametrize(
    ("labels", "tracks", "cause"),
    [
        ([1], [-1], "run `fisheye track`"),
        ([-1], [1], "the labels have no `person_id`"),
        ([1], [4, 4], "two tracks have one `person_id`"),
    ],
)
def test_missing_or_repeated_ids_are_rejected(tmp_path, labels, tracks, cause):
    files = save_tracks(tmp_path / "a.json", [labels]), save_tracks(tmp_path / "b.json", [tracks])
    assert cause in run_cli("eval", "track", *files, fails=True)


def test_trackeval_reads_the_motchallenge_output(tmp_path):
    from trackeval.datasets import MotChallenge2DBox

    boxes, text = (
        save_tracks(tmp_path / "boxes.json", [[], [-1, -1]]),
        tmp_path / "default/data/hall.txt",
    )
    options = ["--fps", 2, "--method", "association", "--mot", text]
    run_cli("track", boxes, "-o", tmp_path / "tracks.json", *options)
    directories = dict.fromkeys(("GT_FOLDER", "TRACKERS_FOLDER"), str(tmp_path))
    layout = {"GT_LOC_FORMAT": str(text), "SKIP_SPLIT_FOL": True, "TRACKERS_TO_EVAL": ["default"]}
    reader = MotChallenge2DBox(directories | layout | {"SEQ_INFO": {"hall": 2}})
    read = reader.get_raw_seq_data("default", "hall")
    assert [ids.tolist() for ids in read["tracker_ids"]] == [[], [1, 2]]
    outline = cv2.boxPoints(((100, 500), (40, 90), 30))
    upright = [*outline.min(0) + 1, *np.ptp(outline, axis=0)]
    assert read["tracker_dets"][1][0] == pytest.approx(upright, abs=0.01)
