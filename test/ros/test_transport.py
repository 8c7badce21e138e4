import pytest
import rclpy

from fisheye_perception.errors import InputError
from fisheye_perception.ros import transport
from fisheye_perception.ros.process import initialize_ros
from fisheye_perception.ros.qos import (
    DISCOVERY_RANGE_VARIABLE,
    get_transport_variables,
    override_environment,
)

FAST_DDS = "rmw_fastrtps_cpp"
CYCLONE = "rmw_cyclonedds_cpp"
ZENOH = "rmw_zenoh_cpp"
PROFILE = {"FASTRTPS_DEFAULT_PROFILES_FILE": "custom.xml"}
SUBNET = {DISCOVERY_RANGE_VARIABLE: "SUBNET"}


@pytest.mark.parametrize(
    ("middleware", "variables", "expected"),
    [
        (CYCLONE, {}, CYCLONE),
        (ZENOH, {}, ZENOH),
        (FAST_DDS, PROFILE, "FASTRTPS_DEFAULT_PROFILES_FILE"),
        (FAST_DDS, {"ROS_DISCOVERY_SERVER": "127.0.0.1"}, "ROS_DISCOVERY_SERVER"),
    ],
)
def test_node_with_images_is_refused_if_loopback_cannot_be_ensured(
    monkeypatch, middleware, variables, expected
):
    monkeypatch.setattr(rclpy, "get_rmw_implementation_identifier", lambda: middleware)

    with (
        override_environment(variables),
        pytest.raises(InputError, match=f"{expected}.*share_pictures:=true"),
        initialize_ros(handles_images=True),
    ):
        pass


def test_profile_in_the_working_directory_is_refused(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "DEFAULT_FASTRTPS_PROFILES.xml").touch()

    with pytest.raises(InputError, match="DEFAULT_FASTRTPS_PROFILES"):
        transport.check_loopback_restriction()


def test_static_peers_do_not_lift_the_loopback_restriction():
    with (
        override_environment(SUBNET | {"ROS_STATIC_PEERS": "127.0.0.1"}),
        override_environment(transport.LOOPBACK_VARIABLES),
    ):
        assert get_transport_variables()["FASTDDS_DEFAULT_PROFILES_FILE"].endswith("loopback.xml")


@pytest.mark.parametrize(
    ("middleware", "variables", "limit"),
    [
        (FAST_DDS, {}, 110),
        (FAST_DDS, PROFILE, 28),
        (FAST_DDS, PROFILE | SUBNET, 90),
        (CYCLONE, {}, 28),
        (CYCLONE, SUBNET, 110),
        (ZENOH, {}, 110),
    ],
)
def test_process_limit_follows_the_middleware(monkeypatch, middleware, variables, limit):
    monkeypatch.setattr(rclpy, "get_rmw_implementation_identifier", lambda: middleware)

    with override_environment(variables):
        transport.check_process_count(limit)
        with pytest.raises(InputError, match=f"limit.* is {limit};"):
            transport.check_process_count(limit + 1)
