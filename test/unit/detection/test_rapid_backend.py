import cv2
import numpy as np
import pytest

from fisheye_perception.detection.backends.rapid import Letterbox


@pytest.mark.parametrize("size", [(1920, 1080), (300, 500)])
def test_letterbox_maps_boxes_there_and_back(size):
    image = np.zeros((size[1], size[0], 3), np.uint8)
    image[200:280, 100:140] = 255
    letterbox, xywha = Letterbox(image, 608), np.array([[120, 240, 40, 80, 0.0]])
    inside = letterbox.to_square(xywha)
    x, y, width, height = cv2.boundingRect((letterbox.square[..., 0] > 127).astype(np.uint8))
    assert inside[0, :4] == pytest.approx([x + width / 2, y + height / 2, width, height], abs=1)
    assert letterbox.decode_detections(np.c_[inside, 0.9], 0.3)[:, :5] == pytest.approx(xywha)
