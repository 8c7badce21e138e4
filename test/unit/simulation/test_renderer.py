import numpy as np
import pytest

pytest.importorskip("numba", reason="the simulator needs the `simulate` extra")

from fisheye_perception.simulation.renderer import compute_ambient_occlusion


def test_ambient_occlusion_darkens_only_the_floor_near_an_object():
    height_map = np.zeros((100, 100), np.float32)
    height_map[45:55, 45:55] = 0.7
    x, y = np.meshgrid(*[np.linspace(0, 5, 128, dtype=np.float32)] * 2)
    floor_points = np.dstack([x, y, np.zeros_like(x)])

    brightness = compute_ambient_occlusion(height_map, floor_points, np.zeros(x.shape, bool))

    distances = np.hypot(x - 2.5, y - 2.5)
    assert brightness[distances > 1.5] == pytest.approx(1, abs=1e-3)
    assert brightness[distances < 0.2].max() < 0.9
