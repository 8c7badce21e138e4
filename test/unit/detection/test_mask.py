import cv2
import numpy as np
import pytest
from support.common import detect_people

from fisheye_perception.detection.mask import Mask
from fisheye_perception.errors import InputError


@pytest.mark.parametrize("white", [1, 255])
def test_mask_of_any_size_drops_boxes_under_black(model, demo_image, tmp_path, white):
    cv2.imwrite(str(tmp_path / "mask.png"), np.repeat([[white, 0]], 50, 1).astype(np.uint8))
    unmasked = detect_people(model, demo_image, 0.3).xywha
    masked = detect_people(model, demo_image, 0.3, Mask(tmp_path / "mask.png")).xywha
    assert 0 < len(masked) < len(unmasked)
    assert masked.tolist() == unmasked[unmasked[:, 0] < 512].tolist()


def test_black_mask_is_rejected(tmp_path):
    cv2.imwrite(str(tmp_path / "mask.png"), np.zeros((8, 8), np.uint8))
    with pytest.raises(InputError, match="hides everything"):
        Mask(tmp_path / "mask.png")


def test_excluded_polygon_is_in_normalized_coordinates():
    mask = Mask(None, [((0, 0), (0.5, 0), (0.5, 1), (0, 1))])
    points = np.array([[90.0, 50], [110, 50]])
    assert mask.contains(points, (200, 100)).tolist() == [False, True]
