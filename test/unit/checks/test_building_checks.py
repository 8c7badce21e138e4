from functools import partial

import pytest
from support.buildings import save_building
from support.common import make_still_camera_config

from fisheye_perception.checks import building
from fisheye_perception.checks.results import FAILURE, OK, SKIPPED, WARNING, CheckResult
from fisheye_perception.cli.check import check
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.detection import registry


def check_fake_room(values_by_room, path, _get_model, image_path):
    return [CheckResult(OK, "people", "", values=values_by_room.get(path.stem, {}))]


def run_checks(path, host="east", **values_by_room):
    results = building.check_building(path, host, partial(check_fake_room, values_by_room))
    return {result.name: result for result in results}


@pytest.mark.parametrize(
    ("hall", "status", "message"),
    [
        ({"count": 4}, OK, "7 people in 2 of 2 rooms"),
        ({}, WARNING, "at least 3 people in 1 of 2 rooms; it lacks hall"),
        ({"count": 0, "is_lower_bound": 1}, WARNING, "; it lacks part of hall"),
    ],
)
def test_total_names_what_it_lacks(tmp_path, hall, status, message):
    path = save_building(tmp_path, {"lab": {}, "hall": {}})

    total = run_checks(path, lab={"count": 3}, hall=hall)["total"]

    assert (total.status, total.message.endswith(message)) == (status, True)


def test_total_without_any_count_is_unknown(tmp_path):
    total = run_checks(save_building(tmp_path, {"lab": {}}))["total"]

    assert (total.status, total.message.split(",")[0]) == (SKIPPED, "unknown")


def test_rooms_that_each_fit_can_overload_the_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(building, "get_available_cores", lambda: 2)
    load = {"mean_load": 1, "peak_load": 1.5}

    results = run_checks(save_building(tmp_path, {"lab": {}, "hall": {}}), lab=load, hall=load)

    assert results["speed"].status is FAILURE


@pytest.mark.parametrize(
    ("hall", "expected"),
    [
        ({"dashboard": {"port": 8484}}, "lab and hall both have the `dashboard.port` 8484"),
        ({"name": "lab"}, "must not have the same `name`"),
    ],
)
def test_conflict_fails_and_the_rooms_are_still_checked(tmp_path, hall, expected):
    path = save_building(tmp_path, {"lab": {}, "hall": hall})

    results = run_checks(path, lab={"count": 1}, hall={"count": 2})

    assert (results["conflict"].status, expected in results["conflict"].message) == (FAILURE, True)
    assert results["total"].message.startswith("3 people")


def test_room_on_another_host_is_skipped_and_may_share_a_port(tmp_path):
    rooms = {"lab": {}, "hall": {"host": "west", "dashboard": {"port": 8484}}}

    results = run_checks(save_building(tmp_path, rooms, host="east"), lab={"count": 1})

    assert (results["hall"].status, results["hall"].message) == (SKIPPED, "on west")
    assert "conflict" not in results


def test_equal_models_are_loaded_once(tmp_path, monkeypatch):
    loaded_names = []
    monkeypatch.setattr(registry, "load_model", lambda room, _: loaded_names.append(room.name))
    path = save_building(tmp_path, {"a": {}, "b": {}, "c": {"model": "compact-float"}})

    def load_room_model(room_path, get_model, image_path):
        get_model(load_room_config(room_path), thread_count=1)
        return []

    list(building.check_building(path, "east", load_room_model))

    assert loaded_names == ["a", "c"]


def test_invalid_room_fails_the_command_and_the_other_is_counted(tmp_path, capsys):
    lab = {"cameras": {"a": make_still_camera_config(tmp_path)}}
    path = save_building(tmp_path, {"attic": None, "lab": lab})

    with pytest.raises(SystemExit, match="1"):
        check(str(path), duration=1, annotated=tmp_path / "seen.jpg")

    output = capsys.readouterr().out
    assert "FAILED       attic.yaml/file: cameras: is required" in output
    assert "in 1 of 2 rooms; it lacks attic.yaml" in output
    assert "lab/clocks" not in output
    assert (tmp_path / "seen-lab.jpg").is_file()
