"""The reports, through `fisheye report`."""

import shutil
from pathlib import Path

import pytest
from support.common import parse_csv, run_cli
from support.histories import (
    CENTRAL_EUROPEAN_TIME,
    LINE_NAME,
    VERSION_1_SQL,
    ZONE_NAMES,
    execute_sql,
    get_office_count,
    make_occupancy,
    to_timestamp,
    use_time_zone,
    write_counts,
    write_weekend_room,
)

from fisheye_perception.history.database import DESKS_ZONE_NAME
from fisheye_perception.history.hand_counts import HAND_COUNTS_SUFFIX, add_hand_count

ROOM_PATH = Path("room.yaml")
HISTORY_PATH = Path("room.history.sqlite")


@pytest.fixture(scope="module")
def room_directory(tmp_path_factory):
    with use_time_zone(CENTRAL_EUROPEAN_TIME):
        yield write_weekend_room(tmp_path_factory.mktemp("room")).parent


@pytest.fixture(autouse=True)
def working_directory(room_directory, tmp_path, monkeypatch):
    shutil.copytree(room_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def export_rows(*arguments, source=ROOM_PATH):
    return parse_csv(run_cli("report", source, "--csv", "-", *arguments))


def is_duration(column):
    return "known_seconds" in column or column == "working_seconds"


def test_csv_days_follow_local_time_across_dst():
    days = export_rows("--step", "1d", source=HISTORY_PATH)

    assert [day["start"][10:] for day in days] == ["T00:00:00+02:00"] * 2 + ["T00:00:00+01:00"]
    assert [float(day["known_seconds"]) / 3600 for day in days] == [18, 25, 24]
    assert [day["mean"] for day in days] == ["0.667", "0.48", "0.5"]


def test_csv_has_prefixed_columns_for_zones_and_lines():
    days = export_rows("--step", "1d", source=HISTORY_PATH)

    assert [day[f"in:{LINE_NAME}"] for day in days] == ["0", "7", "0"]
    assert (days[2]["occupied:=1+1"], days[2]["mean_stay_seconds:<b>"]) == ("0.125", "30.0")
    assert all(column[0].isalpha() for column in days[0])


def test_csv_cells_are_empty_when_unknown():
    hours = export_rows("--since", "2025-10-25 17:00", "--until", "2025-10-26", "--step", "1h")

    assert [row["mean"] for row in hours[:8]] == ["0.0", *[""] * 6, "0.0"]
    values = [value for column, value in hours[1].items() if not is_duration(column)]
    assert set(values[2:]) == {""}
    assert {row[f"mean:{ZONE_NAMES[3]}"] for row in hours} == {""}


def test_csv_has_two_rows_for_the_repeated_hour():
    hours = export_rows("--since", "2025-10-26", "--until", "2025-10-26", "--step", "1h")

    assert [row["start"][11:] for row in hours[2:4]] == ["02:00:00+02:00", "02:00:00+01:00"]
    assert hours[-1]["end"] == "2025-10-27T00:00:00+01:00"


def test_default_range_excludes_rows_years_in_the_future():
    execute_sql(HISTORY_PATH, "INSERT INTO counts VALUES (6000000000, '', 60, 0, 0, 0, 0, 0, 0)")

    assert len(export_rows("--step", "1d")) == 3


def test_output_with_csv_suffix_receives_the_table():
    assert run_cli("report", ROOM_PATH, "-o", "days.csv", "--step", "1d") == "Wrote days.csv.\n"
    assert len(parse_csv(Path("days.csv").read_text(encoding="utf-8"))) == 3


def test_html_is_rendered_without_a_room_file_for_a_very_long_range():
    run_cli("report", HISTORY_PATH, "--since", "0001-01-02", "--step", "1m")

    html = Path("room-report.html").read_text(encoding="utf-8")
    assert "<td>=1+1</td>" in html
    assert "Mean of each 2 weeks" in html


def test_html_escapes_names():
    run_cli("report", ROOM_PATH)

    html = Path("lab-report.html").read_text(encoding="utf-8")
    assert "<td>&lt;/svg&gt;+1</td>" in html
    assert ">&lt;/svg&gt;+1</text>" in html
    assert LINE_NAME not in html


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["--since", "yesterday"], "--since: 'yesterday' is not a valid time"),
        (["--until", "9999-12-31"], "--until: '9999-12-31' is not a valid time"),
        (["--since", "2025-10-27", "--until", "2025-10-25"], "must be later than --since"),
        (["--since", "2025-10-25 19:00", "--until", "2025-10-25 23:00"], "covers 2025-10-25"),
        (["--step", "7m"], "--step: '7m' must divide a day"),
        (["--since", "1971-01-01", "--step", "1m", "--csv", "table.csv"], "1,000,000 rows"),
        (["--working-hours", "Mon-Fri 9-5"], "--working-hours: '9-5' is ambiguous"),
        (["-o", "report.png"], "must end in .html"),
        (["--csv", HISTORY_PATH], f"{HISTORY_PATH}: "),
    ],
)
def test_invalid_option_is_reported_and_writes_nothing(arguments, expected_error):
    history_content = HISTORY_PATH.read_bytes()

    assert expected_error in run_cli("report", ROOM_PATH, *arguments, fails=True)
    assert set(Path().iterdir()) == {ROOM_PATH, HISTORY_PATH}
    assert HISTORY_PATH.read_bytes() == history_content


def render_report(*arguments):
    run_cli("report", ROOM_PATH, "-o", "report.html", *arguments)
    return Path("report.html").read_text(encoding="utf-8")


def test_reports_are_private_also_when_they_replace_a_readable_file():
    Path("report.html").touch()
    Path("report.html").chmod(0o644)

    render_report("--csv", "table.csv")

    assert {Path(name).stat().st_mode & 0o777 for name in ("report.html", "table.csv")} == {0o600}


def test_room_that_is_unknown_whenever_empty_is_not_always_occupied():
    execute_sql(HISTORY_PATH, "DELETE FROM counts WHERE occupied_seconds = 0")

    html = render_report("--working-hours", "always")

    assert "<b>17\N{EN DASH}100%</b>of the time occupied" in html
    assert "<td>100%" not in html


@pytest.mark.parametrize(
    ("assignment", "class_name", "cell_class_name"),
    [("known_seconds = 50", "gap", "partial"), ("degraded_seconds = 10", "degraded", "degraded")],
)
def test_fault_of_ten_seconds_is_marked_in_a_step_of_one_day(
    assignment, class_name, cell_class_name
):
    minute = to_timestamp("2025-10-27 10:30")
    execute_sql(HISTORY_PATH, f"UPDATE counts SET {assignment} WHERE minute = {minute}")

    html = render_report("--since", "2025-10-26", "--step", "1d")

    assert f'<path class="{class_name}-strip" d="M5102 1000H10000"/>' in html.partition("<table")[0]
    assert html.count(f'<td class="{cell_class_name} ') == 1


def test_room_that_starts_and_stops_within_a_minute_has_no_marks():
    first, last = to_timestamp("2025-10-26"), to_timestamp("2025-10-27 23:59")
    execute_sql(
        HISTORY_PATH,
        f"DELETE FROM counts WHERE minute < {first};"
        f"UPDATE counts SET known_seconds = 20 WHERE minute IN ({first}, {last})",
    )

    html = render_report()

    assert "<b>100%</b>of the time is known" in html
    assert '-strip"' not in html.partition("<table")[0]
    assert '<td class="partial' not in html


def test_office_that_is_full_from_nine_to_five_is_headlined_as_fully_occupied():
    HISTORY_PATH.unlink()
    write_counts(HISTORY_PATH, "2025-10-20", "2025-10-27", get_office_count)

    html = render_report()

    assert "<b>100%</b>of working hours occupied" in html
    assert "<b>100%</b>of the capacity on average in working hours" in html
    assert "<b>0%</b>of other hours occupied" in html
    assert "the period before lacks them" in html


def test_option_overrides_the_working_hours_of_the_room_file():
    ROOM_PATH.write_text(ROOM_PATH.read_text() + "working_hours: Sun-Mon 9:00-12:00\n")

    assert "<b>100%</b>of working hours" in render_report()
    assert "<b>50%</b>of working hours" in render_report("--working-hours", "Mon 9-15")


def test_period_without_working_hours_covers_all_hours():
    html = render_report("--since", "2025-10-26", "--until", "2025-10-26")

    assert "<b>12%</b>of the time occupied" in html
    assert "the figures cover all hours" in html


def test_comparison_shows_the_change_from_the_period_before():
    hours = "Sun 10:30-13:30, Mon 9-12"

    html = render_report("--since", "2025-10-27", "--working-hours", hours)

    assert "<td>Occupied</td><td>50%</td><td>100%</td>" in html
    assert "<td>+50 points</td>" in html
    assert "<td>+2.0</td>" in html


def test_csv_appends_working_hours_after_the_other_columns():
    sunday, monday = export_rows("--step", "1d")[1:]

    assert list(monday)[-6] == f"out:{LINE_NAME}"
    assert list(monday.values())[-5:] == ["28800", "28800.0", "1.5", "4", "0.375"]
    assert list(sunday.values())[-5:] == ["0", "0", "", "", ""]


@pytest.mark.parametrize("source", [ROOM_PATH, HISTORY_PATH])
def test_occupied_desks_are_reported_apart_from_zones(source):
    write_counts(HISTORY_PATH, "2025-10-27", "2025-10-28", get_office_count, [DESKS_ZONE_NAME])

    days = export_rows("--step", "1d", "-o", "report.html", source=source)

    assert [day["desks_peak"] for day in days] == ["", "", "10"]
    html = Path("report.html").read_text(encoding="utf-8")
    assert "10.0 on average in working hours" in html
    assert DESKS_ZONE_NAME not in html + ",".join(days[0])


def test_accuracy_covers_the_known_hand_counts_of_the_period():
    for time_text, hand_count, system_count in [
        ("2025-10-25 10:00", 90, 4),
        ("2025-10-27 10:00", 5, 4),
        ("2025-10-27 11:00", 7, None),
    ]:
        occupancy = make_occupancy(system_count)
        add_hand_count(HISTORY_PATH, hand_count, occupancy, to_timestamp(time_text))

    html = render_report("--since", "2025-10-26")

    assert "<b>1.0</b>people of mean absolute error" in html
    assert "<b>\N{MINUS SIGN}1.0</b>people of bias" in html
    assert "<b>20%</b>relative error" in html
    assert "Excluded: 1 entered" in html


def test_damaged_hand_counts_do_not_prevent_the_report():
    Path(f"{HISTORY_PATH}{HAND_COUNTS_SUFFIX}").write_text("[{")

    assert "room.history.sqlite-hand-counts is damaged" in render_report()


def test_version_1_history_is_reported_unchanged():
    HISTORY_PATH.unlink()
    execute_sql(HISTORY_PATH, VERSION_1_SQL)
    content = HISTORY_PATH.read_bytes()

    assert "<b>4</b>people at the peak, first on Wed 15 Nov 2023, 00:00" in render_report()
    assert HISTORY_PATH.read_bytes() == content
