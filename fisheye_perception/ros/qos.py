"""QoS profiles, and the choice of the Fast DDS transport profile.

Both transport profiles use UDP with a large receive buffer, because shared memory of the default
size loses raw images. Both discover 120 participants per host, where ROS would stop at 32.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import rclpy
from rclpy.qos import DurabilityPolicy, QoSProfile

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
BOX_QUEUE_DEPTH = 200  # a detector with delayed output publishes many messages at once
DISCOVERY_RANGE_VARIABLE = "ROS_AUTOMATIC_DISCOVERY_RANGE"
_PROFILE_DIRECTORY = Path(__file__).with_name("profiles")
_MEMORY_MAP_PATH = Path("/proc/self/maps")


def get_transport_variables(announces_often: bool = False) -> dict[str, str]:
    """Return the environment for a process's first node, unless the user has configured DDS.

    `announces_often` lets `ros2 topic echo` discover the node before its timeout of 0.5 s.
    """
    is_user_configured = any(name.startswith(("FASTDDS_", "FASTRTPS_")) for name in os.environ)
    if is_user_configured or "fastrtps" not in rclpy.get_rmw_implementation_identifier():
        return {}
    profile = "network.xml"
    variables = {}
    has_peers = os.environ.get("ROS_STATIC_PEERS") or os.environ.get("ROS_DISCOVERY_SERVER")
    if os.environ.get(DISCOVERY_RANGE_VARIABLE) == "LOCALHOST" and not has_peers:
        # ROS's LOCALHOST would still serve any host that names this one as a static peer.
        profile = "loopback.xml"
        variables[DISCOVERY_RANGE_VARIABLE] = "SYSTEM_DEFAULT"
        variables["FISHEYE_ANNOUNCE_NANOSECONDS"] = "400000000" if announces_often else "999999999"
    # Fast DDS 3 (from Kilted) renamed the variable, and ROS logs a deprecation for the old name.
    for prefix in ("FASTDDS",) if _is_fast_dds_3() else ("FASTRTPS", "FASTDDS"):
        variables[f"{prefix}_DEFAULT_PROFILES_FILE"] = str(_PROFILE_DIRECTORY / profile)
    return variables


@contextmanager
def override_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables temporarily, since DDS reads its settings nowhere else. None unsets one."""
    previous_values = {name: os.environ.get(name) for name in variables}
    _set_variables(variables)
    try:
        yield
    finally:
        _set_variables(previous_values)


def _is_fast_dds_3() -> bool:
    """Ask the loaded middleware: a wrong ROS_DISTRO must not disable the loopback profile."""
    return _MEMORY_MAP_PATH.exists() and b"/libfastdds.so" in _MEMORY_MAP_PATH.read_bytes()


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
