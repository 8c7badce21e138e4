import numpy as np
import pytest

from fisheye_perception.detection.change_detector import ImagePyramid


@pytest.mark.parametrize(("min_side", "expected_factor"), [(150, 4), (170, 2), (700, 1)])
def test_thumbnail_keeps_min_side_whatever_was_requested_before(rng, min_side, expected_factor):
    image = rng.integers(0, 256, (640, 800, 3), np.uint8)
    pyramid = ImagePyramid(image)
    pyramid.get_thumbnail(40)

    thumbnail, factor = pyramid.get_thumbnail(min_side)

    assert factor == expected_factor
    assert thumbnail.shape == (640 // factor, 800 // factor)
    assert (thumbnail == ImagePyramid(image).get_thumbnail(min_side)[0]).all()
