"""Gating by distance, and one-to-one assignment in which anything may stay unmatched.

SciPy is imported on first use, which spares the commands that assign nothing half a second.
"""

import math

import numpy as np

from fisheye_perception.types import Array

MAX_BRUTE_FORCE_PAIR_COUNT = 40_000  # up to this, dense matrices are faster than sparse methods
MAX_PAIR_COUNT = 500_000  # more than any crowd of boxes has, unless they are stacked
MIN_DENSE_FRACTION = 0.1  # of all pairs; with more candidates, the dense solver is faster
# A hall of 2,000 people has fewer. The near ties of stacked boxes take the solvers many seconds.
MAX_OPTIMAL_CANDIDATE_COUNT = 80_000


def solve_assignment(gains: Array) -> tuple[Array, Array]:
    """Return the rows and columns of `gains` (M x N) with the greatest sum, all of them above 0."""
    from scipy.optimize import linear_sum_assignment

    rows, columns = linear_sum_assignment(np.fmax(gains, 0), maximize=True)
    is_match = gains[rows, columns] > 0
    return rows[is_match], columns[is_match]


def solve_sparse_assignment(rows: Array, columns: Array, gains: Array) -> Array:
    """Solve the assignment for a list of distinct candidates, and return the matches' indices.

    With more than `MAX_OPTIMAL_CANDIDATE_COUNT` positive gains, the assignment is greedy.
    """
    indices = (gains > 0).nonzero()[0]
    if not len(indices):
        return indices
    if len(indices) > MAX_OPTIMAL_CANDIDATE_COUNT:
        indices = indices[np.argsort(-gains[indices], kind="stable")]
        return np.sort(indices[assign_greedily(rows[indices], columns[indices])])
    rows, columns, gains = rows[indices], columns[indices], gains[indices]
    shape = (int(rows.max()) + 1, int(columns.max()) + 1)
    if math.prod(shape) > MAX_BRUTE_FORCE_PAIR_COUNT:
        # Both solvers' cost grows with the shape, including indices without a candidate.
        rows, columns = (((np.bincount(i) > 0).cumsum() - 1)[i] for i in (rows, columns))
        shape = (int(rows.max()) + 1, int(columns.max()) + 1)
    if math.prod(shape) > max(MAX_BRUTE_FORCE_PAIR_COUNT, len(gains) / MIN_DENSE_FRACTION):
        return indices[_match_sparse_rows(rows, columns, gains, shape)[rows] == columns]
    matrix = np.zeros(shape)
    matrix[rows, columns] = gains
    column_by_row = np.full(shape[0], -1)
    matched_rows, column_by_row[matched_rows] = solve_assignment(matrix)
    return indices[column_by_row[rows] == columns]


def assign_greedily(rows: Array, columns: Array) -> Array:
    """Return the indices of the candidates whose row and column no earlier match has used."""
    indices, used_rows, used_columns = [], set(), set()
    for index, (row, column) in enumerate(zip(rows.tolist(), columns.tolist(), strict=True)):
        if row not in used_rows and column not in used_columns:
            indices.append(index)
            used_rows.add(row)
            used_columns.add(column)
    return np.array(indices, int)


def _match_sparse_rows(rows: Array, columns: Array, gains: Array, shape: tuple[int, int]) -> Array:
    """Return each row's column, which lies beyond `shape` if the row is unmatched."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    # The solver must match every row, so each has a dummy column. A weight of 0 would be no edge.
    row_count, column_count = shape
    all_rows = np.arange(row_count)
    weights = np.concatenate([gains + 1, np.ones(row_count)])
    edges = np.concatenate([[rows, columns], [all_rows, column_count + all_rows]], 1)
    graph = csr_array((weights, edges.astype(np.int32)), (row_count, column_count + row_count))
    return min_weight_full_bipartite_matching(graph, maximize=True)[1]


def find_pairs_within(
    centers: Array, radii: Array, points: Array, max_pair_count: float = math.inf
) -> tuple[Array, Array]:
    """Return the indices of circles, ascending, and of the points inside each.

    `centers` and `points` are complex, x + iy. Beyond about `max_pair_count` pairs, the fullest
    circles get a regular sample of their points. SciPy's k-d tree is slower in dense crowds.
    """
    if len(centers) * len(points) <= MAX_BRUTE_FORCE_PAIR_COUNT:
        is_inside = np.abs(centers[:, None] - points) < radii[:, None]
        return np.divmod(is_inside.ravel().nonzero()[0], len(points))
    # Points are sorted into horizontal bands, and along each. A circle covers one run per band.
    top, span = points.imag.min(), np.ptp(points.imag)
    band_height = max(np.median(radii), span / np.sqrt(len(points)), 1e-9)
    sort_keys = (points.imag - top) // band_height + 1j * points.real
    order = np.argsort(sort_keys)
    first_bands = ((centers.imag - radii - top) // band_height).clip(0, span // band_height + 1)
    last_bands = ((centers.imag + radii - top) // band_height).clip(-1, span // band_height)
    circles, bands = _expand_ranges(first_bands.astype(int), last_bands.astype(int) + 1)
    bounds = [bands + 1j * (centers.real + sign * radii)[circles] for sign in (-1, 1)]
    starts, stops = np.searchsorted(sort_keys[order], bounds)
    if (stops - starts).sum() <= max_pair_count:
        runs, ranks = _expand_ranges(starts, stops)
    else:
        excess_ratios = np.bincount(circles, stops - starts) * len(centers) / max_pair_count
        strides = np.ceil(excess_ratios).astype(int).clip(1)[circles]
        starts = starts + circles % strides  # so that circles sample different points
        runs, steps = _expand_ranges(np.zeros_like(starts), -((starts - stops) // strides))
        ranks = starts[runs] + steps * strides[runs]
    circles, point_indices = circles[runs], order[ranks]
    is_inside = np.abs(centers[circles] - points[point_indices]) < radii[circles]
    return circles[is_inside], point_indices[is_inside]


def _expand_ranges(starts: Array, stops: Array) -> tuple[Array, Array]:
    """Return, for every member of every range, the index of its range and its value."""
    lengths = stops - starts
    range_indices = np.repeat(np.arange(len(starts)), lengths)
    return range_indices, np.arange(len(range_indices)) + (stops - lengths.cumsum())[range_indices]
