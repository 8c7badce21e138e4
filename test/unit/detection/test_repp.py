import math
import pickle

import numpy as np
import pytest
from support.common import make_boxes, make_random_xywha

from fisheye_perception.detection.repp import PUBLISHED_CONFIG, Repp


def make_moving_box(index, score=0.8):
    return make_boxes([[100 + 3 * index, 200, 40, 90, 10]], score)


def run_repp(repp, frames, fps=10):
    results = [result for n, boxes in enumerate(frames) for result in repp.update(n / fps, boxes)]
    return results + repp.flush()


def test_published_config_gives_the_mean_score_and_drops_weak_and_unlinked_boxes():
    frames = [
        make_moving_box(0, 0.9),
        make_moving_box(1, 0.3),
        make_moving_box(2, 0.6),
        make_moving_box(3, 0.05),
        make_moving_box(4, 0.9),
    ]
    results = run_repp(Repp(math.inf, PUBLISHED_CONFIG), frames)
    assert [result.scores.round(6).tolist() for result in results] == [[0.6]] * 3 + [[], []]
    assert results[0].xywha.tolist() == frames[0].xywha.tolist()


def test_high_score_in_a_low_scoring_tubelet_stays_high():
    frames = [make_moving_box(0, 0.9 if n == 20 else 0.05) for n in range(40)]
    assert run_repp(Repp(math.inf), frames, 2)[20].scores > 0.6


def test_gap_is_interpolated():
    frames = [make_boxes([]) if 10 <= n < 13 else make_moving_box(n) for n in range(30)]
    results = run_repp(Repp(math.inf), frames)
    assert [len(result) for result in results] == [1] * 30
    assert results[11].xywha == pytest.approx(make_moving_box(11).xywha)
    assert results[11].scores == pytest.approx(0.8 * 27 / 30)


def test_jitter_is_smoothed_for_any_box_notation(rng):
    expected = np.array([300, 300, 40, 90, 89.0])
    noisy = expected + rng.normal(0, 2, (60, 5))
    noisy[::2] = noisy[::2, [0, 1, 3, 2, 4]] - [0, 0, 0, 0, 90]
    noisy[::3, 4] -= 180
    xywha = np.concatenate(
        [result.xywha for result in run_repp(Repp(1), map(make_boxes, noisy[:, None]))]
    )
    assert np.std(xywha[:, :2] - expected[:2]) < 1.2
    assert np.sort(xywha[:, 2:4]) == pytest.approx(np.tile([40, 90], (60, 1)), abs=4)


@pytest.mark.parametrize("delay", [0, 0.5, 2])
def test_results_are_returned_after_the_delay(delay):
    repp = Repp(delay)
    counts = [len(repp.update(n / 10, make_moving_box(n))) for n in range(40)]
    pending_count = round(10 * delay)
    assert (counts, len(repp.flush())) == (
        [0] * pending_count + [1] * (40 - pending_count),
        pending_count,
    )


def test_long_low_scoring_tubelet_uses_bounded_memory_and_follows_a_new_score():
    repp, sizes = Repp(1), []
    for second in range(600):
        results = repp.update(second, make_moving_box(0, 0.05 if second < 585 else 0.9))
        if second in (100, 500):
            sizes.append(len(pickle.dumps(repp)))
    assert results[0].scores > 0.7
    assert sizes[1] < 1.1 * sizes[0]


def test_every_frame_gets_a_result_despite_clock_jumps(rng):
    repp, results = Repp(1), []
    for timestamp in np.cumsum(
        rng.choice([0, 0.1, 0.5, 40, -3], 80, p=[0.1, 0.5, 0.3, 0.05, 0.05])
    ):
        results += repp.update(timestamp, make_boxes(make_random_xywha(rng, rng.integers(12))))
    results += repp.flush()
    assert len(results) == 80
    assert all(result.get_valid_mask().all() for result in results)
