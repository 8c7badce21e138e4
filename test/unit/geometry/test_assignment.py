from itertools import permutations

import numpy as np
import pytest

from fisheye_perception.geometry import assignment
from fisheye_perception.geometry.assignment import (
    find_pairs_within,
    solve_assignment,
    solve_sparse_assignment,
)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (4, 4), (0, 3)])
def test_solve_assignment_agrees_with_exhaustive_search(rng, shape):
    gains = rng.normal(size=shape)
    gains[rng.random(shape) < 0.2] = -np.inf
    padded = np.zeros((5, 5))
    padded[: shape[0], : shape[1]] = gains.clip(0)
    best = max(padded[range(5), order].sum() for order in permutations(range(5)))
    assert gains[solve_assignment(gains)].sum() == pytest.approx(best)


def test_solve_assignment_leaves_nan_gains_unmatched():
    rows, columns = solve_assignment(np.array([[np.nan, np.nan], [1, 2]]))
    assert (rows.tolist(), columns.tolist()) == ([1], [1])


@pytest.mark.parametrize("count", [0, 6, 210])
@pytest.mark.parametrize("extent", [(20, 20), (20, 0), (0, 20), (0, 0), (1e9, 1e9)])
def test_find_pairs_within_agrees_with_exhaustive_search(rng, count, extent):
    centers, points = (rng.random((2, count, 2)) * extent) @ [1, 1j]
    radii = rng.exponential(2, count) * rng.choice([0, 1, 1, 1e6], count)
    pairs = sorted(zip(*find_pairs_within(centers + 1j, radii, points), strict=True))
    expected = np.nonzero(np.abs(centers[:, None] + 1j - points) < radii[:, None])
    assert pairs == list(zip(*expected, strict=True))


@pytest.mark.parametrize("shape", [(0, 3), (7, 5), (230, 270), (270, 230)])
@pytest.mark.parametrize("decimals", [0, 6])
def test_sparse_assignment_has_the_total_gain_of_the_dense_one(rng, shape, decimals):
    gains = rng.normal(1, 1, shape).round(decimals) * (rng.random(shape) < 4 / shape[1])
    rows, columns = np.nonzero(gains)
    indices = solve_sparse_assignment(rows, columns, gains[rows, columns])
    assert len(set(rows[indices])) == len(set(columns[indices])) == len(indices)
    assert gains[rows, columns][indices].sum() == pytest.approx(
        gains[solve_assignment(gains)].sum()
    )


def test_find_pairs_within_samples_stacked_points_for_every_circle(rng):
    points = rng.random((2000, 2)) @ [1, 1j]
    circles, point_indices = find_pairs_within(points, np.full(2000, 5.0), points, 100_000)
    assert len(circles) <= 110_000
    assert len(set(circles)) == len(set(point_indices)) == 2000


def test_sparse_assignment_is_greedy_above_the_candidate_limit(monkeypatch):
    candidates = np.array([0, 0, 1]), np.array([0, 1, 0]), np.array([3.0, 2, 2])
    assert solve_sparse_assignment(*candidates).tolist() == [1, 2]
    monkeypatch.setattr(assignment, "MAX_OPTIMAL_CANDIDATE_COUNT", 2)
    assert solve_sparse_assignment(*candidates).tolist() == [0]
