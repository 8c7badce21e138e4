import cv2
import numpy as np
import pytest
import shapely
from support.common import make_random_xywha

from fisheye_perception.geometry.boxes import (
    align_boxes,
    compute_corners,
    compute_iou,
    compute_paired_iou,
    compute_self_iou,
)


def make_polygons(xywha):
    return shapely.polygons([cv2.boxPoints(((x, y), (w, h), a)) for x, y, w, h, a in xywha])


def test_iou_agrees_with_opencv_and_shapely(rng):
    first, second = make_random_xywha(rng, 40), make_random_xywha(rng, 30)
    first_polygons, second_polygons = make_polygons(first)[:, None], make_polygons(second)
    expected = shapely.area(shapely.intersection(first_polygons, second_polygons))
    expected /= shapely.area(shapely.union(first_polygons, second_polygons))
    assert compute_iou(first, second) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ((0, 0, 10, 20, 0), 1),
        ((0, 0, 20, 10, 90), 1),
        ((5, 0, 10, 20, 180), 1 / 3),
        ((0, 5, 10, 10, 0), 1 / 2),
        ((10, 0, 10, 20, 0), 0),
    ],
)
def test_iou_counts_a_common_edge_once(other, expected):
    overlap = compute_iou(np.array([(0, 0, 10, 20, 0.0)]), np.array([other], float))
    assert overlap[0, 0] == pytest.approx(expected, abs=1e-6)


def test_corners_rotate_clockwise_on_screen():
    top_left, top_right, *_ = compute_corners(np.array([(0, 0, 10, 2, 30.0)]))[0]
    assert top_right[1] > top_left[1]


def test_align_boxes_preserves_the_rectangles(rng):
    xywha, degrees = make_random_xywha(rng, 50), rng.uniform(-400, 400, 50)
    aligned = align_boxes(xywha, degrees)
    assert compute_paired_iou(xywha, aligned) == pytest.approx(1, abs=1e-5)
    assert np.abs(aligned[:, 4] - degrees).max() <= 45


def test_self_iou_is_exact_above_min_iou(rng):
    xywha = make_random_xywha(rng, 80)
    exact, pruned = compute_iou(xywha, xywha), compute_self_iou(xywha, 0.3)
    assert (exact > 0.3).sum() > 100
    assert np.where(exact > 0.3, pruned, 0) == pytest.approx(np.where(exact > 0.3, exact, 0))
    assert (pruned <= exact + 1e-6).all()


def test_paired_iou_is_symmetric_across_batches(rng):
    first, second = make_random_xywha(rng, 10_500), make_random_xywha(rng, 10_500)
    ious = compute_paired_iou(first, second)
    assert ious == pytest.approx(compute_paired_iou(second, first), abs=1e-6)
    assert ious[-50:] == pytest.approx(compute_iou(first[-50:], second[-50:]).diagonal())
