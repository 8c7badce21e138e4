import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.common import (
    SHARED_DIRECTORY,
    needs_real_data,
    run_cli,
)

from fisheye_perception.datasets.box_file import read_box_file, write_box_file
from fisheye_perception.tracking.tracker import Tracker

pytest.importorskip("trackeval", reason="scoring tracks needs the `trackeval` extra")
pytestmark = [needs_real_data, pytest.mark.timeout(400)]  # each runs a full data set


def evaluate_tracks(*arguments):
    return json.loads(run_cli("eval", "track", *arguments, "--json"))


@pytest.mark.parametrize(
    ("name", "min_scores", "max_count_error"),
    [
        ("wepdtof", (46, 59, 37), 4.7),
        ("cepdof", (51, 67, 80), 0.5),
        ("cepdof_dark", (33, 42, 42), 2),
    ],
)
def test_tracker_meets_its_targets_by_both_scorers(tmp_path, name, min_scores, max_count_error):
    for file in (SHARED_DIRECTORY / "data" / name / "detections").glob("*.json"):
        tracker = Tracker()
        fps = 1 if "Lunch" in file.name else 10
        frames = enumerate(read_box_file(file))
        tracked = [replace(f, boxes=tracker.update(index / fps, f.boxes)) for index, f in frames]
        write_box_file(tmp_path / file.name, tracked)
    labels = SHARED_DIRECTORY / "data" / name / "annotations"
    metrics = evaluate_tracks(labels, tmp_path)["all"]
    assert (np.array([metrics[key] for key in ("HOTA", "IDF1", "MOTA")]) >= min_scores).all()
    assert metrics["count_MAE"] <= max_count_error
    output = subprocess.check_output(
        [sys.executable, SHARED_DIRECTORY / "score.py", "track", labels, tmp_path]
    )
    expected = json.loads(output.splitlines()[-1])
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=0.02)
