"""The projection of an image onto the floor."""

import numpy as np
import pytest
from support.drawings import find_marker, make_camera_jpeg

from fisheye_perception.geometry.floor_view import RADIUS_PER_HEIGHT, SIDE_PIXELS, project_to_floor
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.io.image_codec import decode_image


def test_floor_point_is_at_its_offset_in_the_rotated_frame_of_a_tilted_camera():
    lens = Lens((1280, 960), (650.0, 470.0), (300.0, 300.0), (-0.02,))
    pose = Pose((10.0, 20.0, 2.8), yaw=90, pitch=8, roll=-5)
    image = decode_image(make_camera_jpeg(lens.resize((640, 480)), pose, (11.0, 22.0)))

    view = project_to_floor(image, lens, pose)

    fractions = find_marker(view[..., 2::-1]) / SIDE_PIXELS * 2 - 1
    assert fractions * [1, -1] * RADIUS_PER_HEIGHT * 2.8 == pytest.approx([2, -1], abs=0.04)


def test_floor_outside_a_cropped_image_is_transparent():
    lens = Lens((640, 200), (320.0, 100.0), (200.0, 200.0))

    view = project_to_floor(np.zeros((200, 640, 3), np.uint8), lens, Pose((0.0, 0.0, 3.0)))

    center = SIDE_PIXELS // 2
    assert view[center, center // 2, 3] > 250
    assert view[center // 2, center, 3] == 0
