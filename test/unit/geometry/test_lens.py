from dataclasses import replace

import cv2
import numpy as np
import pytest

from fisheye_perception.config.camera import CameraConfig, lens_to_raw_config
from fisheye_perception.errors import InputError
from fisheye_perception.geometry.lens import Lens, convert_to_kannala_brandt

every_model = pytest.mark.parametrize(
    "model_name", ["kannala-brandt", "equidistant", "equisolid", "unified"]
)


def make_random_lens(rng, model="kannala-brandt"):
    distortion = tuple(rng.uniform(-1, 1, 4) * [0.03, 0.003, 3e-4, 3e-5])
    center, focal = tuple(rng.uniform(480, 540, 2)), tuple(rng.uniform(300, 340, 2))
    if model == "kannala-brandt":
        return Lens((1024, 1024), center, focal, distortion)
    xi = rng.uniform(0.8, 2.2) if model == "unified" else 0
    return Lens((1024, 1024), center, focal, model=model, xi=xi)


def make_random_rays(rng, low, high):
    """Unit rays between two angles from the axis, in degrees."""
    polar, azimuth = np.radians(rng.uniform([low, 0], [high, 360], (200, 2))).T
    return np.c_[np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)]


def test_kannala_brandt_projection_equals_opencv(rng):
    lens, rays = make_random_lens(rng), rng.uniform([-3, -3, 0.2], [3, 3, 3], (100, 3))
    (fx, fy), (cx, cy) = lens.focal, lens.center
    matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    expected, _ = cv2.fisheye.projectPoints(
        rays[None], np.zeros(3), np.zeros(3), matrix, np.array(lens.distortion)
    )
    assert lens.project(rays) == pytest.approx(expected.reshape(-1, 2), abs=0.01)


def test_unified_lens_is_a_pinhole_behind_the_unit_sphere(rng):
    lens, rays = make_random_lens(rng, "unified"), make_random_rays(rng, 0, 110)
    (fx, fy), (cx, cy) = np.multiply(lens.focal, 1 + lens.xi), lens.center
    matrix, translation = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), np.array([0, 0, lens.xi])
    expected, _ = cv2.projectPoints(rays, np.zeros(3), translation, matrix, None)
    assert lens.project(rays) == pytest.approx(expected.reshape(-1, 2), abs=0.01)


def test_equisolid_lens_preserves_solid_angles(rng):
    lens, rays = make_random_lens(rng, "equisolid"), make_random_rays(rng, 0, 115)
    discs = np.pi * (((lens.project(rays) - lens.center) / lens.focal) ** 2).sum(1)
    assert discs == pytest.approx(2 * np.pi * (1 - rays[:, 2]), abs=1e-5)


def test_equidistant_radius_equals_the_angle(rng):
    lens, rays = make_random_lens(rng, "equidistant"), make_random_rays(rng, 0, 115)
    radii = np.linalg.norm((lens.project(rays) - lens.center) / lens.focal, axis=1)
    assert radii == pytest.approx(np.arccos(rays[:, 2]))


@every_model
def test_unproject_inverts_project_beyond_90_degrees(rng, model_name):
    lens, rays = (
        make_random_lens(rng, model_name),
        np.r_[make_random_rays(rng, 0, 105), [[0, 0, 1]]],
    )
    assert lens.unproject(lens.project(rays)) == pytest.approx(rays, abs=1e-6)


@pytest.mark.parametrize("xi", [0.01, 0.5, 1, 5])
def test_unified_projection_is_monotonic_beyond_its_field_of_view(xi):
    lens, angles = Lens((64, 64), (0, 0), (9, 9), (), "unified", xi), np.linspace(0, 3.1, 999)
    x = lens.project(np.c_[np.sin(angles), 0 * angles, np.cos(angles)])[:, 0]
    assert np.isfinite(x).all()
    assert (np.diff(x) >= -1e-12 * x[1:]).all()


@every_model
def test_focal_is_pixels_per_radian_at_the_axis(rng, model_name):
    lens = make_random_lens(rng, model_name)
    step = lens.project(np.array([1e-3, 1e-3, 1])) - lens.center
    assert step / 1e-3 == pytest.approx(lens.focal, rel=1e-4)


@every_model
def test_conversion_to_kannala_brandt_preserves_the_projection(rng, model_name):
    lens, rays = make_random_lens(rng, model_name), make_random_rays(rng, 0, 92)
    converted = convert_to_kannala_brandt(lens)
    assert converted == replace(converted, model="kannala-brandt", xi=0)
    assert converted.project(rays) == pytest.approx(lens.project(rays), abs=0.1)


@every_model
def test_lens_round_trips_through_its_config(rng, model_name):
    lens, rays = make_random_lens(rng, model_name), make_random_rays(rng, 0, 100)
    restored = CameraConfig(topic="/a", lens=lens_to_raw_config(lens)).lens
    assert restored.project(rays) == pytest.approx(lens.project(rays), abs=0.03)


@every_model
def test_resize_scales_the_projection(rng, model_name):
    lens, ray = make_random_lens(rng, model_name), rng.uniform(0.1, 1, 3)
    assert lens.resize((2048, 2048)).project(ray) == pytest.approx(2 * lens.project(ray))


def test_resize_rejects_another_aspect_ratio(rng):
    lens = make_random_lens(rng)
    with pytest.raises(InputError, match=r"1024 x 768.*lens\.size"):
        lens.resize((1024, 768))
