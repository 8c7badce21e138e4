"""Corrections on a real sequence that had no part in choosing `MIN_SIMILARITY`."""

import runpy
from types import SimpleNamespace

from support.common import ROOT_DIRECTORY, SHARED_DIRECTORY, needs_real_data

from fisheye_perception.detection.corrections import MIN_SIMILARITY

pytestmark = needs_real_data

FRAME_COUNT = 9


def test_corrections_remove_false_people_and_no_real_one(model):
    bench = SimpleNamespace(**runpy.run_path(str(ROOT_DIRECTORY / "bench/corrections.py")))
    frames = bench.detect_frames(model, SHARED_DIRECTORY / "data/frames/lab_2.json", FRAME_COUNT)
    baseline = bench.score_sequence(model, frames, 1.35)
    corrected = bench.score_sequence(model, frames, 1.35, "counted")
    assert (corrected.is_found >= baseline.is_found).all()
    assert corrected.false_count <= baseline.false_count / 2
    assert bench.compute_person_similarities(frames).max() < MIN_SIMILARITY
    assert (bench.compute_object_similarities(frames) >= MIN_SIMILARITY).mean() > 0.8
