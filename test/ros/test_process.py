import os

import pytest

from fisheye_perception.ros import process
from fisheye_perception.ros.qos import (
    DISCOVERY_RANGE_VARIABLE,
    get_transport_variables,
    override_environment,
)

PROFILE_VARIABLE = "FASTDDS_DEFAULT_PROFILES_FILE"


@pytest.fixture
def state_path(monkeypatch, tmp_path):
    monkeypatch.setenv(process.STATE_FILE_VARIABLE, str(tmp_path / "state.json"))
    return tmp_path / "state.json"


def test_restart_delay_grows_in_a_crash_loop_and_resets_after_uptime(state_path):
    now = 100.0
    delays = []
    for uptime in [1] * 8 + [60, 1]:
        delays.append(process.register_start(now))
        now += delays[-1] + uptime

    assert delays == [0, 0, 1, 4, 9, 16, 25, 30, 30, 0]
    assert process.read_restart_state()["restart_count"] == 9


def test_restart_state_is_empty_if_its_directory_was_deleted(state_path):
    state_path.parent.rmdir()

    process.update_restart_state(is_paused=True)

    assert process.read_restart_state() == {}


@pytest.mark.parametrize(
    ("variables", "expected_profile"),
    [
        ({}, "loopback.xml"),
        ({DISCOVERY_RANGE_VARIABLE: "SUBNET"}, "network.xml"),
        ({"ROS_STATIC_PEERS": "127.0.0.1"}, "network.xml"),
        ({"FASTDDS_BUILTIN_TRANSPORTS": "UDPv4"}, ""),
    ],
)
def test_transport_profile_follows_the_environment(variables, expected_profile):
    with override_environment(variables):
        path = get_transport_variables().get(PROFILE_VARIABLE, "")

    assert path.rpartition("/")[2] == expected_profile


def test_override_environment_restores_set_and_unset_variables():
    expected = dict(os.environ)

    with override_environment({"ROS_DOMAIN_ID": None, "FISHEYE_TEST": "1"}):
        assert (os.environ.get("ROS_DOMAIN_ID"), os.environ["FISHEYE_TEST"]) == (None, "1")

    assert dict(os.environ) == expected
