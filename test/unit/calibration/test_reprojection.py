import numpy as np
import pytest
from support.synthetic_rig import CAMERA_HEIGHT, IMAGE_SIZE, make_random_cameras

from fisheye_perception.calibration.reprojection import ReprojectionModel
from fisheye_perception.calibration.rig import PRIOR_STDDEVS, Rig, select_samples
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.simulation.synthetic_tracks import (
    generate_trajectories,
    observe_trajectories,
)


def test_jacobian_equals_finite_differences(rng):
    cameras = make_random_cameras(rng, [(2, 3), (6, 3)])
    frame_sets = observe_trajectories(rng, cameras, generate_trajectories(rng, 4, (8, 6), 4))
    samples = select_samples(frame_sets, list(cameras))
    optics = [
        Circle((500, 520), (480, 510)),
        Lens(IMAGE_SIZE, (512, 512), (354, 354), model="equisolid"),
    ]
    rig = Rig.from_prior([IMAGE_SIZE] * 2, optics, samples, CAMERA_HEIGHT)
    rig = rig.with_offset(rng.uniform(-1, 1, rig.parameters.shape) * PRIOR_STDDEVS.clip(0, 40))
    rig.parameters[:, :2] = 0
    box_count = len(samples.boxes)
    states = rng.uniform([-5, -5, 1.2], [5, 5, 1.8], (box_count, 3))
    model = ReprojectionModel(rig, samples, np.arange(box_count), samples.is_moving)

    residuals, jacobian = model.linearize(rig, states)

    for derivatives, offset in zip(jacobian, 1e-7 * np.eye(len(jacobian)), strict=True):
        perturbed, _ = model.linearize(rig.with_offset(offset[:-3]), states + offset[-3:])
        expected = (perturbed - residuals) / 1e-7
        assert derivatives == pytest.approx(expected, abs=1e-3 * np.abs(expected).max())
