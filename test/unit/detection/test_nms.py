import numpy as np
import pytest
from support.common import make_random_xywha

from fisheye_perception.detection.nms import (
    MAX_IOU,
    merge_detections,
    select_nms_indices,
    suppress_duplicates,
)
from fisheye_perception.geometry.boxes import compute_iou


def test_nms_drops_only_boxes_that_a_better_selected_box_overlaps(rng):
    xywha = make_random_xywha(rng, 120)
    ious = compute_iou(xywha, xywha)
    indices = select_nms_indices(ious)
    is_suppressed = ((ious[:, indices] > MAX_IOU) & (indices < np.arange(120)[:, None])).any(1)
    assert is_suppressed.any()
    assert indices.tolist() == np.flatnonzero(~is_suppressed).tolist()


def test_merge_averages_duplicates_by_squared_score():
    detections = np.array([[x, 50, 40, 80, 0, score] for x, score in [(105, 0.4), (100, 0.8)]])
    assert merge_detections(detections) == pytest.approx(np.array([[101, 50, 40, 80, 0, 0.8]]))


def test_suppress_duplicates_keeps_weak_people_behind_many_candidates():
    person_count = 120
    people = np.array(
        [[100 * index, 0, 40, 80, 0, 0.9 - index / 200] for index in range(person_count)]
    )
    duplicates = np.repeat(people - [2, 0, 0, 0, 0, 0.001], 9, axis=0)

    assert (suppress_duplicates(np.r_[duplicates, people]) == people).all()
