import time
from contextlib import suppress
from datetime import timedelta

import numpy as np
import pytest
from support.histories import CENTRAL_EUROPEAN_TIME, to_timestamp, use_time_zone

from fisheye_perception.errors import InputError
from fisheye_perception.history.database import DAY_SECONDS, HOUR_SECONDS
from fisheye_perception.history.local_time import (
    MAX_TIMESTAMP,
    WEEK_SECONDS,
    choose_step,
    generate_boundaries,
    parse_step,
    parse_time,
    to_local_datetime,
)


@pytest.mark.parametrize("step", [HOUR_SECONDS, 5400, 7200, DAY_SECONDS, WEEK_SECONDS])
@pytest.mark.parametrize(
    "rule",
    [
        CENTRAL_EUROPEAN_TIME,
        "NPT-5:45",
        "LHST-10:30LHDT-11,M10.1.0,M4.1.0",  # DST of half an hour
        "CST5CDT,M3.2.0/0,M11.1.0/1",  # DST changes at midnight
    ],
)
def test_boundaries_cover_the_range_at_round_local_times(rule, step, rng):
    with use_time_zone(rule):
        start = to_timestamp("2025-02-20") + 60 * int(rng.integers(10_000))
        end = start + 270 * DAY_SECONDS
        boundaries = list(generate_boundaries(start, end, step))
        offsets = [
            to_local_datetime(time).utcoffset() / timedelta(seconds=1) for time in boundaries
        ]

    assert (boundaries[0], boundaries[-1]) == (start, end)
    assert 0 < min(np.diff(boundaries)) <= max(np.diff(boundaries)) <= step + HOUR_SECONDS
    first_monday = 4 * DAY_SECONDS
    remainders = (np.add(boundaries, offsets)[1:-1] - first_monday) % step
    assert np.count_nonzero(remainders) <= 2  # at the two DST changes


@pytest.mark.parametrize(
    ("text", "is_range_end", "expected"),
    [
        ("2025-10-26T08:00Z", True, "2025-10-26 09:00"),
        ("2025-10-26", False, "2025-10-26 00:00"),
        ("2025-10-26", True, "2025-10-27 00:00"),
        (" 2025-10-26 14:30:20 ", False, "2025-10-26 14:30"),
        ("2025-10-26 14:30:20", True, "2025-10-26 14:31"),
        ("7d", False, "2025-03-03 12:00"),
    ],
)
def test_parse_time_rounds_outward_to_a_minute(text, is_range_end, expected, monkeypatch):
    with use_time_zone(CENTRAL_EUROPEAN_TIME):
        monkeypatch.setattr(time, "time", lambda: to_timestamp("2025-03-10 12:00:30"))
        assert parse_time(text, is_range_end=is_range_end) == to_timestamp(expected)


def test_parse_time_returns_a_valid_minute_or_raises_for_mutated_input(rng):
    timestamps = []
    for _ in range(500):
        characters = list(rng.choice(["2025-10-26T08:00+01:00", "0001-01-01", "9999-12-31", "99w"]))
        characters[rng.integers(len(characters))] = rng.choice(list("0199-:Z d٣"))
        with suppress(InputError):
            timestamps.append(parse_time("".join(characters), is_range_end=rng.random() < 0.5))

    assert 50 < len(timestamps) < 450
    assert all(0 <= value <= MAX_TIMESTAMP + 60 and value % 60 == 0 for value in timestamps)


@pytest.mark.parametrize(("text", "expected"), [("15m", 900), ("90 min", 5400), ("2d", 172800)])
def test_parse_step_returns_seconds(text, expected):
    assert parse_step(text) == expected


@pytest.mark.parametrize("text", ["7m", "0h", "25h", "1.5h", "-1d", ""])
def test_parse_step_rejects_a_step_that_does_not_fit_days(text):
    with pytest.raises(InputError, match="must divide a day"):
        parse_step(text)


@pytest.mark.parametrize(
    ("duration", "expected"),
    [
        (600, 60),
        (601, 120),
        (11 * DAY_SECONDS, WEEK_SECONDS),
        (25 * WEEK_SECONDS, 3 * WEEK_SECONDS),
    ],
)
def test_choose_step_returns_the_shortest_round_step(duration, expected):
    assert choose_step(duration, max_step_count=10) == expected
