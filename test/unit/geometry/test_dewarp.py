import numpy as np
import pytest

from fisheye_perception.detection.backends.compact import create_projections
from fisheye_perception.geometry.boxes import compute_paired_iou
from fisheye_perception.geometry.dewarp import CenterPatch, Strip, warp_boxes
from fisheye_perception.geometry.image_circle import Circle

CIRCLE = Circle((500.0, 380.0), (450.0, 350.0))


@pytest.mark.parametrize("projection", [Strip(CIRCLE, 2048, 93, 17), CenterPatch(CIRCLE, 352)])
def test_projection_renders_the_pixel_that_it_maps_back_to(rng, projection):
    x, y = np.meshgrid(np.arange(1000, dtype="f4") + 0.5, np.arange(760, dtype="f4") + 0.5)
    rendered = projection.render(np.dstack([x, y]))
    cells = rng.integers([130, 30], np.subtract(projection.size, [130, 0]), (200, 2))
    pixels = projection.to_image(cells + 0.5)
    assert rendered[cells[:, 1], cells[:, 0]] == pytest.approx(pixels, abs=0.1)
    assert projection.from_image(pixels) == pytest.approx(cells + 0.5)


@pytest.mark.parametrize("high_detail", [False, True])
def test_every_point_of_the_circle_belongs_to_a_projection(rng, high_detail):
    disc = rng.uniform(-1, 1, (3000, 2))
    pixels = disc[np.hypot(*disc.T) < 1] * CIRCLE.radii + CIRCLE.center
    is_covered = np.zeros(len(pixels), bool)
    for projection, region in create_projections(CIRCLE, high_detail):
        points = projection.from_image(pixels)
        is_inside = ((points > 0) & (points < projection.size)).all(1)
        tiny_boxes = np.c_[points, np.ones((len(points), 3))]
        is_covered |= region.contains(projection, tiny_boxes) & is_inside
    assert is_covered.all()


def test_upright_box_in_a_strip_lies_along_a_radius(rng):
    strip = Strip(Circle((512, 512), (500, 500)), 2048, 93, 17)
    xywha = rng.uniform([200, 100, 20, 40, 0], [2100, 500, 50, 120, 0], (50, 5))
    warped = warp_boxes(xywha, strip.to_image)
    x, y = (warped[:, :2] - 512).T
    assert np.cos(np.radians(warped[:, 4]) - np.arctan2(x, -y)) == pytest.approx(1)
    assert compute_paired_iou(warp_boxes(warped, strip.from_image), xywha).min() > 0.9
