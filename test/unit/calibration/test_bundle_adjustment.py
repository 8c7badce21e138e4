import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.sparse import bsr_array

from fisheye_perception.calibration import bundle_adjustment


def test_schur_complement_step_equals_dense_solution(rng):
    body_factors = rng.normal(size=(5, 3, 3))
    is_visible = np.array([[1, 1, 0, 1, 0], [0, 1, 1, 1, 1]])
    cross = rng.normal(size=(22, 15)) * np.kron(is_visible, np.ones((11, 3)))
    equations = bundle_adjustment._NormalEquations(
        camera_hessian=np.diag(rng.uniform(50, 99, 22)),
        camera_gradient=rng.normal(size=22),
        body_hessians=body_factors @ body_factors.swapaxes(1, 2) + 3 * np.eye(3),
        body_gradients=rng.normal(size=(5, 3)),
        cross_hessian=bsr_array(cross, blocksize=(11, 3)),
    )
    body_hessian = block_diag(*equations.body_hessians)
    hessian = np.block([[equations.camera_hessian, cross], [cross.T, body_hessian]])
    gradient = np.r_[equations.camera_gradient, equations.body_gradients.ravel()]
    inverses = np.linalg.inv(equations.body_hessians)

    camera_step = -np.linalg.solve(*bundle_adjustment._eliminate_bodies(equations, inverses))
    body_steps = bundle_adjustment._back_substitute(equations, inverses, camera_step)

    expected = -np.linalg.solve(hessian, gradient)
    assert np.r_[camera_step, body_steps.ravel()] == pytest.approx(expected)
