from datetime import date

import pytest
from support.common import parse_csv
from support.dashboards import SINGLE_CAMERA_YAML, DashboardHarness
from support.histories import get_office_count, write_counts

from fisheye_perception.dashboard.routes import reports

URLS = ["/report.html", "/report.csv", "/api/report-range"]


@pytest.fixture
def dashboard(tmp_path):
    history_path = tmp_path / "room.history.sqlite"
    write_counts(history_path, "2025-10-06", "2025-10-08", get_office_count, ["", "=é"])
    return DashboardHarness(tmp_path)


@pytest.mark.parametrize(
    ("period", "expected"),
    [
        ("yesterday", ("2024-03-04", "2024-03-04")),
        ("week", ("2024-02-28", "2024-03-05")),
        ("last-month", ("2024-02-01", "2024-02-29")),
    ],
)
def test_named_period_has_whole_days(period, expected):
    assert tuple(map(str, reports.get_period_dates(period, date(2024, 3, 5)))) == expected


def test_csv_has_hourly_rows_from_the_first_count(dashboard):
    response = dashboard.client.get("/report.csv?since=2025-01-01&until=2025-10-06")

    rows = parse_csv(response.data.decode("utf-8-sig"))
    assert [row["peak:=é (deleted)"] for row in rows] == ["0"] * 9 + ["10"] * 8 + ["0"] * 7
    assert "room-2025-10-06-to-2025-10-06.csv" in response.headers["Content-Disposition"]


def test_report_follows_an_edit_of_the_working_hours(dashboard):
    dashboard.path.write_text(SINGLE_CAMERA_YAML + "working_hours: Mon 13-21\n")

    response = dashboard.client.get("/report.html")

    assert "<b>50%</b>of working hours occupied" in response.text
    assert "unsafe" not in response.headers["Content-Security-Policy"]


@pytest.mark.parametrize("url", URLS)
def test_configured_token_is_required(dashboard, tmp_path, url):
    protected = DashboardHarness(tmp_path, SINGLE_CAMERA_YAML + "dashboard: {token: 12345678}")
    client = protected.app.test_client()

    assert client.get(url).status_code == 401
    assert client.get(url, auth=("manager", "12345678")).status_code == 200


@pytest.mark.parametrize(
    ("query", "expected_error"),
    [
        ("period=ever", "`period` must be one of"),
        ("since=soon", "since: 'soon' is not a valid time"),
        ("since=2025-10-07&until=2025-10-06", "must be later than since"),
        ("period=today", "the history has no counts in that time range"),
    ],
)
def test_invalid_range_is_explained_without_a_path(dashboard, tmp_path, query, expected_error):
    for url in URLS:
        response = dashboard.client.get(f"{url}?{query}")

        assert response.status_code == 422
        assert expected_error in response.text
        assert str(tmp_path) not in response.text


@pytest.mark.parametrize(
    ("room_yaml", "expected_error"),
    [
        (SINGLE_CAMERA_YAML, "no history yet"),
        (SINGLE_CAMERA_YAML + "history: false", "disables the history"),
        ("cameras: {door: {source: a.mp4}}", "recordings_as_live"),
    ],
)
def test_room_without_a_history_has_no_report(tmp_path, room_yaml, expected_error):
    assert expected_error in DashboardHarness(tmp_path, room_yaml).client.get("/report.html").text


def test_report_in_progress_blocks_only_other_reports(dashboard, monkeypatch):
    monkeypatch.setattr(reports, "REPORT_LOCK_TIMEOUT_SECONDS", 0)

    with reports.guard_report():
        assert dashboard.client.get("/report.csv").status_code == 503
        assert dashboard.client.get("/api/state").status_code == 200
        assert dashboard.client.get("/api/history").status_code == 200


def test_occupied_range_has_no_inequality_sign(tmp_path):
    def get_count(time):
        return None if time.hour == 10 else int(f"{time:%H:%M}" != "12:00")

    write_counts(tmp_path / "room.history.sqlite", "2025-10-06", "2025-10-07", get_count)

    html = DashboardHarness(tmp_path).client.get("/report.html").text

    assert "<b>87\N{EN DASH}100%</b>" in html
