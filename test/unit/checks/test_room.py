import pytest
from support.checks import assert_single_problem, make_probe, make_room, select_problems
from support.common import save_room

from fisheye_perception.checks.cameras import ProbeResult
from fisheye_perception.checks.results import FAILURE, OK, SKIPPED, WARNING
from fisheye_perception.checks.room import (
    DetectorRun,
    check_floor_plan,
    check_outputs,
    check_room_file,
    check_speed,
)
from fisheye_perception.errors import InputError

PASSWORD = "hunter2"


def test_every_invalid_key_is_reported_with_advice_and_without_a_password(tmp_path):
    misplaced_url = f"rtsp://admin:{PASSWORD}@camera.example"
    cameras = {"a": {"sorce": "a"}, "b": {"source": "b", misplaced_url: None}}
    raw_config = {"rate": 500, "cameras": cameras, "history": {"dais": 3}}

    room, results = check_room_file(save_room(tmp_path, raw_config))

    advice = {result.message.partition(": ")[0]: result.advice for result in results}
    assert room is None
    assert len(select_problems(results)) == 4
    assert "0.01 to 120" in advice["rate"]
    assert advice["cameras.a.sorce"] == "Did you mean `source`?"
    assert advice["history.dais"] == "Did you mean `days`?"
    assert PASSWORD not in repr(results)


def test_missing_room_file_fails(tmp_path):
    assert_single_problem(check_room_file(tmp_path / "absent.yaml")[1], FAILURE, "No such file")


@pytest.mark.parametrize(
    ("password", "mode", "expected"),
    [(PASSWORD, 0o644, [OK, WARNING]), (PASSWORD, 0o600, [OK]), ("${SECRET}", 0o644, [OK])],
)
def test_only_a_world_readable_literal_password_warns(tmp_path, password, mode, expected):
    camera = {"source": f"rtsp://me:{password}@camera.example"}
    path = save_room(tmp_path, {"cameras": {"a": camera}})
    path.chmod(mode)

    assert [result.status for result in check_room_file(path)[1]] == expected


def test_missing_drawing_warns():
    room = make_room(floor_plan={"image": "absent.png", "width": 10})

    assert_single_problem(check_floor_plan(room), WARNING, "absent.png")


@pytest.fixture
def check_rate(monkeypatch):
    monkeypatch.setattr("fisheye_perception.checks.room.get_available_cores", lambda: 2)

    def check_rate(rate, fps=25):
        probes = dict.fromkeys("ab", make_probe(fps=fps, decode_seconds=0.002, encode_seconds=0.01))
        return check_speed(make_room(2, rate=rate), probes, {"a": DetectorRun([], 0.04, 0.09)})

    return check_rate


@pytest.mark.parametrize(
    ("rate", "fps", "expected"), [(7.1, 25, OK), (10, 25, WARNING), (20, 25, FAILURE), (20, 4, OK)]
)
def test_speed_status_follows_the_load(check_rate, rate, fps, expected):
    assert check_rate(rate, fps).status is expected


def test_speed_advice_names_a_rate_that_passes(check_rate):
    assert "`rate` to 7.1," in check_rate(20).advice


def test_speed_check_is_skipped_without_a_working_camera():
    probes = {"a": ProbeResult(InputError("unreachable"))}

    assert check_speed(make_room(), probes, {}).status is SKIPPED


def test_history_check_creates_no_file(tmp_path):
    room = make_room(history={"path": f"{tmp_path}/new/history.sqlite"}, dashboard=False)

    assert [result.status for result in check_outputs(room)] == [OK]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("suffix", "text"), [("", "not a database"), ("/history.sqlite", "not a directory")]
)
def test_unusable_history_path_fails(tmp_path, suffix, text):
    (path := tmp_path / "notes.txt").write_text("notes\n" * 50)
    room = make_room(history={"path": f"{path}{suffix}"}, dashboard=False)

    assert_single_problem(check_outputs(room), FAILURE, text)


@pytest.mark.parametrize(
    ("token", "text"), [("${NO_TOKEN}", "NO_TOKEN is not set"), ("short", "8 characters")]
)
def test_unusable_dashboard_token_fails(token, text):
    room = make_room(history=False, dashboard={"token": token})

    assert_single_problem(check_outputs(room), FAILURE, text)


def test_loopback_bacnet_and_dashboard_addresses_pass():
    room = make_room(history=False, bacnet={"address": "127.0.0.1/8"})

    assert [result.status for result in check_outputs(room)] == [OK, OK]
