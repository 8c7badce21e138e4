import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.dashboards import DashboardHarness

from fisheye_perception.types import LineTotals, Occupancy, Status, ZoneState

ZONE_NAME = 'a "b" \\ {é}'
ZONES = (ZoneState(ZONE_NAME, 2, 1, True, 4.04, 6),)
OCCUPANCY = Occupancy(9.0, Status.OK, 3, ("door",), ZONES, (LineTotals("d", 5, 2),), 8)


@pytest.fixture
def dashboard(tmp_path):
    dashboard = DashboardHarness(tmp_path)
    dashboard.occupancy = OCCUPANCY
    return dashboard


def scrape_metrics(dashboard):
    """Return values by metric name and the values of the labels other than `room`."""
    values = {}
    for family in text_string_to_metric_families(dashboard.client.get("/metrics").text):
        for sample in family.samples:
            assert sample.labels.pop("room") == "room"
            values[sample.name, *sample.labels.values()] = sample.value
    return values


def test_json_has_the_documented_keys(dashboard):
    zone = {"count": 2, "capacity": 1, "over_capacity": True, "mean_dwell": 4, "longest_dwell": 6}

    assert dashboard.client.get("/api/occupancy").json == {
        "room": "room",
        "stamp": 9.0,
        "count": 3,
        "status": "OK",
        "paused": False,
        "capacity": 8,
        "over_capacity": False,
        "live_cameras": ["door"],
        "zones": {ZONE_NAME: zone},
        "lines": {"d": {"in": 5, "out": 2}},
        "free_desks": None,
        "desks": {},
    }


def test_json_values_are_null_when_unknown(dashboard):
    dashboard.occupancy = OCCUPANCY.as_unknown(10.0)

    body = dashboard.client.get("/api/occupancy").json

    assert (body["count"], body["status"], body["over_capacity"]) == (None, "UNKNOWN", None)
    unknown_values = dict.fromkeys(["count", "over_capacity", "mean_dwell", "longest_dwell"])
    assert body["zones"] == {ZONE_NAME: unknown_values | {"capacity": 1}}


def test_metrics_have_the_documented_names(dashboard):
    assert scrape_metrics(dashboard) == {
        ("fisheye_people",): 3,
        ("fisheye_status", "OK"): 1,
        ("fisheye_status", "DEGRADED"): 0,
        ("fisheye_status", "UNKNOWN"): 0,
        ("fisheye_paused",): 0,
        ("fisheye_capacity",): 8,
        ("fisheye_over_capacity",): 0,
        ("fisheye_camera_live", "door"): 1,
        ("fisheye_zone_people", ZONE_NAME): 2,
        ("fisheye_zone_capacity", ZONE_NAME): 1,
        ("fisheye_zone_over_capacity", ZONE_NAME): 1,
        ("fisheye_zone_mean_dwell_seconds", ZONE_NAME): 4,
        ("fisheye_zone_longest_dwell_seconds", ZONE_NAME): 6,
        ("fisheye_line_crossings_total", "in", "d"): 5,
        ("fisheye_line_crossings_total", "out", "d"): 2,
    }


def test_metrics_are_absent_when_unknown(dashboard):
    dashboard.occupancy = OCCUPANCY.as_unknown(10.0)

    values = scrape_metrics(dashboard)

    assert (values["fisheye_status", "UNKNOWN"], values["fisheye_camera_live", "door"]) == (1, 0)
    names = " ".join(name for name, *_ in values)
    assert not any(part in names for part in ("people", "over_capacity", "dwell"))


def test_public_routes_subscribe_to_no_topic(dashboard):
    for path in ("/api/occupancy", "/metrics"):
        assert dashboard.client.get(path).status_code == 200

    assert not dashboard.topic_cache.expire_topics()
