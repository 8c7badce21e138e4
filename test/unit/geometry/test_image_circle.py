import cv2
import numpy as np
import pytest

from fisheye_perception.geometry.image_circle import Circle, find_circle
from fisheye_perception.geometry.lens import Lens


@pytest.mark.parametrize(
    ("size", "circle"),
    [
        ((1024, 1024), Circle((512, 512), (500, 500))),
        ((1280, 720), Circle((640, 360), (520, 520))),
        ((1920, 1080), Circle((760, 560), (500, 500))),
        ((640, 640), Circle((320, 320), (235, 310))),
        ((900, 900), Circle((450, 450), (520, 520))),
    ],
    ids=["plain", "cropped", "off center", "stretched", "cropped all round"],
)
def test_find_circle_ignores_dark_furniture_and_a_caption(rng, size, circle):
    scene = cv2.resize(rng.integers(50, 255, (24, 24, 3), np.uint8), size)
    for corner in rng.uniform(0, size, (6, 2)).astype(int):
        cv2.rectangle(scene, corner.tolist(), (corner + 90).tolist(), (5, 5, 5), cv2.FILLED)
    lit = cv2.ellipse(np.zeros_like(scene), circle.center, circle.radii, 0, 0, 360, (1, 1, 1), -1)
    image = scene * lit + rng.integers(0, 6, scene.shape, np.uint8)
    cv2.putText(image, "12:00:01", (10, 30), cv2.FONT_HERSHEY_PLAIN, 1.5, (255, 255, 255), 2)
    assert find_circle(image).get_distance(circle) < 0.03


@pytest.mark.parametrize("level", [0, 128])
def test_blank_image_has_no_circle(level):
    assert find_circle(np.full((480, 640, 3), level, np.uint8)) is None


def test_circle_from_lens_is_at_90_degrees(rng):
    lens = Lens((1280, 960), (650, 470), tuple(rng.uniform(250, 350, 2)), (rng.uniform(-0.04, 0),))
    circle = Circle.from_lens(lens)
    assert lens.unproject(circle.center + np.diag(circle.radii))[:, 2] == pytest.approx(0, abs=1e-3)
