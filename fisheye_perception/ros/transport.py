"""What the middleware can ensure: that images stay on loopback, and how many processes connect."""

import os
from pathlib import Path

import rclpy

from fisheye_perception.errors import InputError
from fisheye_perception.ros.qos import DISCOVERY_RANGE_VARIABLE

SHARE_IMAGES_VARIABLE = "FISHEYE_SHARE_PICTURES"  # "true" lifts the restriction to loopback
# With these, `get_transport_variables` selects the loopback profile, and ROS adds no transport.
LOOPBACK_VARIABLES = {
    DISCOVERY_RANGE_VARIABLE: "LOCALHOST",
    "ROS_STATIC_PEERS": None,
    "ROS_LOCALHOST_ONLY": None,
}
# Each limit leaves some participants for the user's own processes.
MAX_PROCESS_COUNT = 110  # a domain has ports for 120 participants per host
MAX_DEFAULT_PROCESS_COUNT = 90  # Fast DDS's default `mutation_tries` finds ports for 101
MAX_LOCALHOST_PROCESS_COUNT = 28  # ROS's LOCALHOST range discovers 32
_DISCOVERY_SERVER_VARIABLES = ("ROS_DISCOVERY_SERVER", "ROS2_EASY_MODE")
# Fast DDS loads these from the working directory, in addition to this package's profile.
_PROFILE_FILE_NAMES = ("DEFAULT_FASTRTPS_PROFILES.xml", "DEFAULT_FASTDDS_PROFILES.xml")


def find_custom_setting() -> str | None:
    """Return the name of a user's setting that replaces this package's transport profiles."""
    if "fastrtps" not in (middleware := rclpy.get_rmw_implementation_identifier()):
        return f"the middleware {middleware}"
    names = [name for name in os.environ if name.startswith(("FASTDDS_", "FASTRTPS_"))]
    names += filter(os.environ.get, _DISCOVERY_SERVER_VARIABLES)
    names += (name for name in _PROFILE_FILE_NAMES if Path(name).exists())
    return min(names, default=None)


def check_loopback_restriction() -> None:
    """Raise InputError unless a process can be restricted to loopback."""
    if setting := find_custom_setting():
        raise InputError(
            f"with {setting}, images cannot be kept on this machine. Use Fast DDS without that "
            "setting, or accept that they can reach other machines: launch with "
            f"share_pictures:=true, or outside a launch set {SHARE_IMAGES_VARIABLE}=true"
        )


def check_process_count(process_count: int) -> None:
    """Raise InputError if the middleware cannot connect that many processes on this host."""
    limit = MAX_PROCESS_COUNT
    middleware = rclpy.get_rmw_implementation_identifier()
    setting = find_custom_setting()
    if setting and "zenoh" not in middleware:
        is_localhost = os.environ.get(DISCOVERY_RANGE_VARIABLE) == "LOCALHOST"
        if is_localhost or os.environ.get("ROS_LOCALHOST_ONLY") == "1":
            limit = MAX_LOCALHOST_PROCESS_COUNT
            setting += " and the discovery range LOCALHOST"
        elif "fastrtps" in middleware:
            limit = MAX_DEFAULT_PROCESS_COUNT
    if process_count > limit:
        condition = f" with {setting}" if limit != MAX_PROCESS_COUNT else ""
        raise InputError(
            f"needs {process_count} processes on this host, and the limit{condition} is {limit}; "
            "set `shared_detector` or composed:=true, turn off dashboards, or add a host"
        )
