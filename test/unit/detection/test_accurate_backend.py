import numpy as np

from fisheye_perception.detection.backends.accurate import combine_detections


def test_box_of_both_models_scores_higher_than_a_box_of_one():
    common, compact_only, detr_only = ([x, 100, 40, 90, 0, 0.9] for x in (100, 300, 500))
    detections = combine_detections(
        np.array([compact_only, common]),
        np.array([detr_only, common]) + np.array([6, 0, 0, 0, 0, 0]),
        250,
    )
    assert len(detections) == 3
    assert 100 < detections[0, 0] < 106
    assert detections[0, 5] > 0.85 > 0.5 > detections[1, 5]
