"""Bundle adjustment of cameras and bodies: robust Gauss-Newton with the Schur complement.

Residuals are in the image: in meters, a lens that scales the room down would fit best. Moving
people fix the lens and the scale, as their head height is known and their feet are on the floor.
In shapes, N counts boxes, B bodies, C cameras and P parameters per camera.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.sparse import bsr_array

from fisheye_perception.calibration.reprojection import ReprojectionModel
from fisheye_perception.calibration.rig import BOX_MARGIN, HEIGHT, K1, PRIOR_STDDEVS, Rig, Samples
from fisheye_perception.fusion import localization
from fisheye_perception.types import Array, ComplexPoints

MOVING_HEAD_HEIGHT_METERS = 1.63
MOVING_HEAD_STDDEV_METERS = 0.09
STATIONARY_HEAD_STDDEV_METERS = 0.6
CELL_METERS = 0.5
MAX_BODIES_PER_CELL = 4  # so that one stationary person does not outweigh the room
MAX_RANGE_CAMERA_HEIGHTS = 8.0
K1_RANGE = (-0.1, 0.3)  # outside it, the projection is not monotonic
BODY_DAMPING = 0.05


class BundleAdjustmentResult(NamedTuple):
    """The optimized rig, with the subset of the samples that was used."""

    rig: Rig
    covariances: Array  # (C, P, P)
    samples: Samples
    body_indices: Array  # (N,)
    body_positions: ComplexPoints  # (B,) meters
    pixel_errors: Array  # (N,) reprojection error of each box's top end


class _NormalEquations(NamedTuple):
    camera_hessian: Array  # (C P, C P)
    camera_gradient: Array  # (C P,)
    body_hessians: Array  # (B, 3, 3)
    body_gradients: Array  # (B, 3)
    cross_hessian: bsr_array  # (C P, 3 B), with one (P, 3) block for each box


def adjust_bundle(
    rig: Rig, samples: Samples, labels: Array, step_count: int
) -> BundleAdjustmentResult:
    """Optimize from `rig`. Boxes with equal `labels` are one body in one frame set."""
    samples, body_indices, states, is_moving = _select_bodies(rig, samples, labels)
    model = ReprojectionModel(rig, samples, body_indices, is_moving)
    shape = rig.parameters.shape
    for step_index in range(step_count + 1):
        equations = _build_normal_equations(model, rig, states, is_moving)
        body_inverses = np.linalg.inv(equations.body_hessians + BODY_DAMPING * np.eye(3))
        schur_complement, reduced_gradient = _eliminate_bodies(equations, body_inverses)
        covariance = np.linalg.inv(schur_complement)
        # The first step moves only the bodies, and the others stay within a trust region.
        step = (-covariance @ reduced_gradient).reshape(shape) if step_index else np.zeros(shape)
        step /= max(1, np.abs(step / np.minimum(PRIOR_STDDEVS, 5)).max())
        states += _back_substitute(equations, body_inverses, step.ravel()).clip(-1, 1)
        parameters = rig.parameters + step
        parameters[:, K1] = parameters[:, K1].clip(*K1_RANGE)
        rig = replace(rig, parameters=parameters)
    covariances = np.einsum("cicj->cij", covariance.reshape(*shape, *shape)) * MAX_BODIES_PER_CELL
    errors = np.hypot(*(model.linearize(rig, states)[0] * model.pixel_stddevs)[:, :2].T)
    positions = states[:, :2] @ [1, 1j]
    return BundleAdjustmentResult(rig, covariances, samples, body_indices, positions, errors)


def _eliminate_bodies(equations: _NormalEquations, body_inverses: Array) -> tuple[Array, Array]:
    """Return the reduced camera system: the Schur complement, and its gradient."""
    cross = equations.cross_hessian
    gain_blocks = cross.data @ body_inverses[cross.indices]
    gains = bsr_array((gain_blocks, cross.indices, cross.indptr), cross.shape)
    return (
        equations.camera_hessian - (gains @ cross.T).toarray(),
        equations.camera_gradient - gains @ equations.body_gradients.ravel(),
    )


def _back_substitute(equations: _NormalEquations, body_inverses: Array, step: Array) -> Array:
    """Return the (B, 3) step of the bodies, given the step of the cameras."""
    gradients = equations.body_gradients + (step @ equations.cross_hessian).reshape(-1, 3)
    return -(body_inverses @ gradients[..., None])[..., 0]


def _select_bodies(
    rig: Rig, samples: Samples, labels: Array
) -> tuple[Samples, Array, Array, Array]:
    """Subsample by floor cell. Return samples, body indices, states (x, y, head) and motion."""
    _, labels, box_counts = np.unique(labels, return_inverse=True, return_counts=True)
    is_moving = 2 * np.bincount(labels, samples.is_moving) >= box_counts
    measurements = rig.localize_samples(samples)
    information = localization.sum_by_label(measurements.information, labels, len(box_counts))
    bodies = localization.estimate_positions(information)
    ranges = np.abs(bodies.positions[labels] - measurements.origins)
    is_too_far = ~(ranges < MAX_RANGE_CAMERA_HEIGHTS * rig.parameters[:, HEIGHT].max())
    is_usable = (is_moving | (box_counts > 1)) & (np.bincount(labels, is_too_far) == 0)
    candidates = np.random.default_rng(0).permutation(np.flatnonzero(is_usable))
    # Each cell has a separate quota for each set of cameras, and for moving bodies.
    bitmasks = 2 * np.bincount(labels, 2.0**samples.camera_indices) + is_moving
    cells = np.round(bodies.positions / CELL_METERS)
    strata = np.c_[cells.real, cells.imag, bitmasks][candidates]
    order = np.lexsort(strata.T)
    is_excess = (strata[order[MAX_BODIES_PER_CELL:]] == strata[order[:-MAX_BODIES_PER_CELL]]).all(1)
    order = np.delete(order, MAX_BODIES_PER_CELL + np.flatnonzero(is_excess))
    selected = np.sort(candidates[order])
    mask = np.isin(labels, selected)
    states = np.c_[bodies.positions.real, bodies.positions.imag, bodies.head_heights][selected]
    return samples[mask], np.searchsorted(selected, labels[mask]), states, is_moving[selected]


def _compute_robust_weights(residuals: Array) -> Array:
    """Return Cauchy weights, lower for a bottom edge that is too high, as with occluded feet."""
    squares = np.square(residuals)
    weights = 1 / np.sqrt(1 + squares / 3)
    weights[:, :2] = 1 / np.sqrt(1 + squares[:, :2].sum(1, keepdims=True) / 3)
    weights[:, 2] = np.where(residuals[:, 2] < 0, 1 / (1 + squares[:, 2]), weights[:, 2])
    return weights


def _build_camera_prior(rig: Rig) -> Array:
    """Return the (C P, C P) precision. One detector made all boxes, so the margins are equal."""
    precision = np.diag(rig.prior_stddevs.ravel() ** -2.0)
    camera_count, parameter_count = rig.parameters.shape
    margins = precision[BOX_MARGIN::parameter_count, BOX_MARGIN::parameter_count]
    margins[:] = margins / camera_count + 1e6 * (np.eye(camera_count) - 1 / camera_count)
    return precision * MAX_BODIES_PER_CELL


def _build_normal_equations(
    model: ReprojectionModel, rig: Rig, states: Array, is_moving: Array
) -> _NormalEquations:
    """Linearize the weighted residuals, and add the priors."""
    parameter_count = rig.parameters.shape[1]
    camera, body = slice(parameter_count), slice(parameter_count, -1)
    residuals, jacobian = model.linearize(rig, states)
    # With the residual as a last column, one product gives both Hessian and gradient.
    augmented = np.concatenate([jacobian, [residuals]]) * _compute_robust_weights(residuals)
    factors = (augmented[:, rows].reshape(len(augmented), -1) for rows in model.camera_slices)
    cameras = np.array([factor[camera] @ factor.T for factor in factors])
    products = augmented.transpose(1, 0, 2) @ augmented[body].transpose(1, 2, 0)
    bodies = localization.sum_by_label(
        products[:, parameter_count:].T, model.body_indices, len(states)
    ).transpose(2, 0, 1)
    bodies[:, 2, 2:] += _linearize_head_prior(states[:, 2], is_moving)
    cross = np.ascontiguousarray(products[:, camera]), model.body_indices, model.camera_starts
    prior = _build_camera_prior(rig)
    return _NormalEquations(
        prior + block_diag(*cameras[..., camera]),
        prior @ (rig.parameters - rig.prior_means).ravel() + cameras[..., -1].ravel(),
        bodies[..., :3],
        bodies[..., 3],
        bsr_array(cross, (len(prior), states.size)),
    )


def _linearize_head_prior(heights: Array, is_moving: Array) -> Array:
    """Return (B, 2) Hessian and gradient. The tails are heavy, as flicker resembles motion."""
    means = [MOVING_HEAD_HEIGHT_METERS, localization.MEAN_HEAD_HEIGHT_METERS]
    offsets = heights - np.where(is_moving, *means)
    stddev = np.where(is_moving, MOVING_HEAD_STDDEV_METERS, STATIONARY_HEAD_STDDEV_METERS)
    precisions = 1 / (stddev**2 + offsets**2 / 4)
    return np.c_[precisions, precisions * offsets]
