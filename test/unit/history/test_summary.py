from contextlib import closing

import pytest
from support.histories import (
    CENTRAL_EUROPEAN_TIME,
    get_office_count,
    to_timestamp,
    use_time_zone,
    write_counts,
)

from fisheye_perception.config.working_hours import DEFAULT_WORKING_HOURS, parse_working_hours
from fisheye_perception.history.database import HistoryReader
from fisheye_perception.history.local_time import WorkingSchedule, get_previous_period
from fisheye_perception.history.summary import summarize_period


@pytest.fixture(autouse=True)
def time_zone():
    with use_time_zone(CENTRAL_EUROPEAN_TIME):
        yield


def summarize(path, since, until, hours=DEFAULT_WORKING_HOURS):
    with closing(HistoryReader(path)) as reader:
        period = to_timestamp(since), to_timestamp(until)
        return summarize_period(reader, *period, parse_working_hours(hours))


@pytest.mark.parametrize(
    ("hours", "since", "until", "expected_hours"),
    [
        ("Sat 22-06", "2025-10-25", "2025-10-27", [9]),  # DST ends
        ("Sat 22-06", "2025-03-29", "2025-03-31", [7]),  # DST starts
        ("Sun 02:15-03:00", "2025-03-30", "2025-03-31", []),
        ("Sun 22-06", "2025-10-06", "2025-10-07", [6]),
        ("Mon 9-17, Mon 12-18", "2025-10-06", "2025-10-14", [9, 9]),
        ("always", "2025-10-25", "2025-10-28", [73]),
    ],
)
def test_schedule_follows_the_wall_clock(hours, since, until, expected_hours):
    period = to_timestamp(since), to_timestamp(until)

    intervals = WorkingSchedule(parse_working_hours(hours), *period).list_intervals(*period)

    assert [(end - start) / 3600 for start, end in intervals] == expected_hours


@pytest.mark.parametrize(
    ("period", "expected"),
    [
        (("2025-10-20", "2025-10-27"), ("2025-10-13", "2025-10-20")),
        (("2025-10-07 09:00", "2025-10-07 12:00"), ("2025-10-06 09:00", "2025-10-06 12:00")),
        (("2025-03-01", "2025-04-01"), ("2025-02-01", "2025-03-01")),
        (("2025-01-01", "2025-04-01"), ("2024-10-01", "2025-01-01")),
        (("2025-11-03", "2025-11-10"), ("2025-10-27", "2025-10-29 12:00")),
    ],
)
def test_previous_period_has_the_same_local_times(period, expected):
    now = to_timestamp("2025-11-05 12:00")

    previous = get_previous_period(*map(to_timestamp, period), now)

    assert previous == tuple(map(to_timestamp, expected))


@pytest.mark.parametrize("rule", [CENTRAL_EUROPEAN_TIME, "IST-5:30"])
def test_hours_are_split_at_the_minute(path, rule):
    with use_time_zone(rule):
        write_counts(path, "2025-10-06", "2025-10-07", get_office_count)

        summary = summarize(path, "2025-10-06", "2025-10-07", "Mon 8:45-16:30")

    assert summary.working.duration == 7.75 * 3600
    assert summary.working.row.occupied_seconds == 7.5 * 3600
    assert summary.outside.row.occupied_seconds == 0.5 * 3600


def test_peak_time_is_the_first_minute_with_the_highest_count(path):
    counts = {"10:05": 3, "18:42": 7, "18:50": 7, "20:00": 7}
    write_counts(path, "2025-10-06", "2025-10-07", lambda time: counts.get(f"{time:%H:%M}", 0))

    summary = summarize(path, "2025-10-06", "2025-10-07")

    assert summary.peak_time == to_timestamp("2025-10-06 18:42")


def test_empty_room_has_no_peak_time(path):
    write_counts(path, "2025-10-06", "2025-10-06 01:00", lambda _: 0)

    assert summarize(path, "2025-10-06", "2025-10-07").peak_time is None


@pytest.mark.parametrize(
    ("outage_day", "outage_hours", "expected_mean"),
    [(6, [9], 6), (6, range(9), 6), (6, [9, 10], None), (7, [9, 10], None)],
)
def test_comparison_needs_known_working_hours_in_both_periods(
    path, outage_day, outage_hours, expected_mean
):
    def get_count(time):
        is_unknown = time.day == outage_day and time.hour in outage_hours
        return None if is_unknown else get_office_count(time, person_count=time.day)

    write_counts(path, "2025-10-06", "2025-10-08", get_count)

    previous = summarize(path, "2025-10-07", "2025-10-08").previous

    assert (previous and previous.row.mean) == expected_mean


@pytest.mark.parametrize(
    ("period", "expected_start"),
    [
        (("2025-10-13", "2025-10-14"), "2025-10-06"),
        (("2025-10-14", "2025-10-15"), "2025-10-13"),
        (("2025-10-13", "2025-10-18"), "2025-10-06"),
    ],
    ids=["Monday", "Tuesday", "Monday to Friday"],
)
def test_previous_period_has_equal_working_hours(path, period, expected_start):
    write_counts(path, "2025-10-06", "2025-10-18", get_office_count)

    summary = summarize(path, *period)

    assert summary.previous_period[0] == to_timestamp(expected_start)
    assert summary.previous.duration == summary.working.duration
