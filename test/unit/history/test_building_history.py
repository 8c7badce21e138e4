import csv
import io
import re
import time

import numpy as np
import pytest
from support.buildings import save_building, write_minutes
from support.common import run_cli
from support.histories import execute_sql, to_timestamp, use_time_zone

from fisheye_perception.config.building import load_building_config
from fisheye_perception.history.building import BuildingHistory

MONDAY = 1_699_833_600  # 2023-11-13, 00:00 UTC


@pytest.fixture(autouse=True)
def _use_utc():
    with use_time_zone("UTC0"):
        yield


def open_history(directory, start=MONDAY, **minutes_by_room):
    for name, minutes in minutes_by_room.items():
        write_minutes(directory, name, start, minutes)
    path = save_building(directory, {name: {} for name in minutes_by_room})
    return BuildingHistory(load_building_config(path))


def read_text(path):
    return " ".join(re.sub(r"(?s)<style>.*</style>|<[^>]+>", " ", path.read_text()).split())


@pytest.mark.parametrize(
    ("lab", "hall", "expected"),
    [
        ([10, 0], [0, 8], 10),
        ([10, 0], [3, 8], 13),
        ([[(30, 10), (30, 0)]], [[(30, 0), (30, 10)]], 10),
        ([[(1, 9), (59, 0)]], [1], 9),
        ([[(50, 4), (10, 5)]], [4], 9),
        ([[(20, 4)]], [[(20, 3)]], 7),
    ],
    ids=["apart", "overlap", "move within a minute", "brief", "rounded up", "partial minute"],
)
def test_peak_is_a_number_that_was_present_at_once(tmp_path, lab, hall, expected):
    [row] = open_history(tmp_path, lab=lab, hall=hall).read_counts(MONDAY, MONDAY + 120, 120)

    assert row.peak == expected


def test_missing_room_degrades_the_total_and_no_room_leaves_no_row(tmp_path):
    history = open_history(tmp_path, lab=[2, 2, None, 2], hall=[3, None, None, [(15, 4)]])

    rows = history.read_counts(MONDAY, MONDAY + 240, 60)

    assert [(row.start - MONDAY, row.mean, row.degraded_seconds) for row in rows] == [
        (0, 5, 0),
        (60, 2, 60),
        (180, 3, 45),
    ]


def test_degraded_room_degrades_the_total(tmp_path):
    history = open_history(tmp_path, lab=[2] * 60, hall=[3] * 60)
    execute_sql(history.paths["lab"], "UPDATE counts SET degraded_seconds = 10")

    [row] = history.read_counts(MONDAY, MONDAY + 3600, 3600)

    assert row.degraded_seconds == 600


def test_total_equals_the_sum_across_constant_hours_and_midnight(tmp_path):
    rng = np.random.default_rng(0)
    hourly = rng.integers(0, 3, (2, 30)).repeat(60, axis=1)
    counts = hourly + rng.integers(0, 5, hourly.shape) * (hourly == 2)
    start = MONDAY + 22 * 3600
    history = open_history(tmp_path, start, lab=counts[0].tolist(), hall=counts[1].tolist())

    rows = history.read_counts(start, start + 30 * 3600, 1800 * 3)

    expected = counts.sum(0).reshape(-1, 90)
    assert [row.mean for row in rows] == pytest.approx(expected.mean(1))
    assert [row.peak for row in rows] == expected.max(1).tolist()
    assert sum(row.degraded_seconds for row in rows) == 0


def test_minute_that_some_rooms_have_yet_to_write_is_omitted(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: MONDAY + 110)
    history = open_history(tmp_path, lab=[2, [(50, 2)]], hall=[3, [(40, 3)]])

    [row] = history.read_counts(MONDAY, MONDAY + 120, 120)

    assert (row.known_seconds, row.mean, row.degraded_seconds) == (60, 5, 0)


def test_report_names_each_room_that_the_total_lacks(tmp_path):
    rooms = {"lab": {}, "hall": {}, "new": {}, "off": {"history": False}, "bad": None, "junk": {}}
    path = save_building(tmp_path, rooms)
    write_minutes(tmp_path, "lab", to_timestamp("2023-11-13 08:00"), [0] * 60 + [4] * 120)
    write_minutes(tmp_path, "hall", to_timestamp("2023-11-13 10:00"), [1] * 30 + [5] * 30)
    (tmp_path / "junk.history.sqlite").write_text("not a database" * 20)
    page, table = tmp_path / "report.html", tmp_path / "report.csv"

    run_cli("report", path, "-o", page, "--csv", table, "--step", "1h", "--since", "2023-11-13")

    text = read_text(page)
    assert "figures are lower bounds" in text
    assert "hall (67% of the known time)" in text
    assert all(f"{name} (100% of" in text for name in ("new", "off", "bad.yaml", "junk"))
    assert "9 people at the peak, first on Mon 13 Nov 2023, 10:30" in text
    assert "5.5 people on average in working hours" in text
    assert "off No counts: it has history: false" in text
    assert str(tmp_path) not in text
    *_, unknown, _, partial, last = csv.DictReader(io.StringIO(table.read_text()))
    assert (unknown["mean"], unknown["peak"], unknown["known_seconds"]) == ("", "", "0")
    assert (partial["mean"], partial["mean:hall"]) == ("4.0", "")
    assert partial["missing_rooms"] == "hall;new;off;bad.yaml;junk"
    assert (last["mean"], last["peak"], last["mean:hall"]) == ("7.0", "9", "3.0")


def test_complete_report_compares_with_the_day_before(tmp_path):
    path = save_building(tmp_path, {"lab": {"capacity": 6}, "hall": {"capacity": 4}})
    write_minutes(tmp_path, "lab", MONDAY, [1] * 1440 + [3] * 1440)
    write_minutes(tmp_path, "hall", MONDAY, [2] * 2880)

    run_cli("report", path, "-o", tmp_path / "report.html", "--since", "2023-11-14")

    text = read_text(tmp_path / "report.html")
    assert "Mean 3.0 5.0 +2.0" in text
    assert "50% of the capacity" in text
    assert "lower bound" not in text


def test_report_without_any_history_fails(tmp_path):
    path = save_building(tmp_path, {"lab": {}})

    assert "lab: no history yet" in run_cli("report", path, "--csv", "-", fails=True)


def test_invalid_room_file_name_is_not_a_formula_in_the_csv(tmp_path):
    path = save_building(tmp_path, {"=1+1": None, "lab": {}})
    write_minutes(tmp_path, "lab", MONDAY, [1])

    assert ",./=1+1.yaml," in run_cli("report", path, "--csv", "-")
