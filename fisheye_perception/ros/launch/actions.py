"""What the launch files share: their arguments, and the actions that start planned nodes."""

import atexit
import shutil
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal

from launch.actions import DeclareLaunchArgument, Shutdown
from launch.conditions import IfCondition
from launch.events.process import ProcessExited
from launch.launch_context import LaunchContext
from launch.logging import launch_config
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node

from fisheye_perception.config.snapshot import MEMORY_DIRECTORY, SNAPSHOT_VARIABLE, open_shared_file
from fisheye_perception.dashboard.session_token import (
    TOKEN_VARIABLE,
    generate_token,
    make_stream_private,
)
from fisheye_perception.errors import InputError
from fisheye_perception.ros.launch.locks import lock_nodes, lock_ports, lock_replay_topics
from fisheye_perception.ros.launch.node_spec import NodeSpec
from fisheye_perception.ros.launch.planner import run_plan
from fisheye_perception.ros.process import (
    EXIT_WITH_PARENT_PREFIX,
    PACKAGE_NAME,
    STATE_FILE_VARIABLE,
)
from fisheye_perception.ros.transport import SHARE_IMAGES_VARIABLE, check_loopback_restriction

RESPAWN_DELAY_SECONDS = 0.5
IMAGE_EXECUTABLES = {"camera_driver", "detector", "shared_detector", "pipeline", "bag_player"}
COMMON_ARGUMENTS = {
    "composed": ("false", "Run each room in one process, instead of as separate nodes."),
    "host": (socket.gethostname(), "This machine's name among the room files' hosts."),
    "share_pictures": ("false", "Allow images to travel to and from other hosts."),
    "use_sim_time": ("false", "Take the time from /clock."),
    "params_file": ("", "ROS parameters for the nodes, such as QoS overrides."),
    "port_offset": ("0", "Added to the dashboard's and BACnet's ports, and to `bacnet.device`."),
}

# Locks and shared files outlast the launch's shutdown event, after which nodes are still running.
_process_resources = ExitStack()
atexit.register(_process_resources.close)


def declare_arguments(arguments: dict[str, tuple[str, str]]) -> list[DeclareLaunchArgument]:
    """Declare launch arguments from each name's default and description."""
    return [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in arguments.items()
    ]


def create_live_actions(
    context: LaunchContext, plan_name: Literal["plan_room", "plan_building"]
) -> list[Node]:
    """Return the nodes of `plan_room` or `plan_building`, which are respawned when they exit."""
    use_sim_time = _get_flag(context, "use_sim_time")
    snapshot_path = _process_resources.enter_context(open_shared_file())
    nodes = run_plan(
        snapshot_path,
        plan_name,
        _get_path(context, "config"),
        context.launch_configurations["host"].lower(),  # as the room files' hosts are read
        is_live=not use_sim_time,
        is_composed=_get_flag(context, "composed"),
        namespace=_get_namespace(context),
    )
    _process_resources.enter_context(lock_nodes(nodes))
    nodes = [node.with_parameters(use_sim_time=use_sim_time) for node in nodes]
    return _create_actions(context, nodes, snapshot_path)


def create_replay_actions(context: LaunchContext) -> list[Node]:
    """Return the nodes of a replay, which ends the launch."""
    from fisheye_perception.ros.launch.plan import parse_playback_rate

    arguments = context.launch_configurations
    config_path = Path(arguments["config"]).expanduser().absolute()
    namespace = _get_namespace(context)
    snapshot_path = _process_resources.enter_context(open_shared_file())
    nodes = run_plan(
        snapshot_path,
        "plan_replay",
        config_path,
        parse_playback_rate(arguments["rate"] or None, _get_flag(context, "lock_step")),
        _process_resources.enter_context(lock_replay_topics(config_path, namespace)),
        namespace,
        bag=str(_get_path(context, "bag")),
        topics=arguments["topics"],
        loop=_get_flag(context, "loop"),
        counts=str(_get_path(context, "counts") or ""),
    )
    return _create_actions(context, nodes, snapshot_path)


def _create_actions(
    context: LaunchContext, nodes: list[NodeSpec], snapshot_path: str
) -> list[Node]:
    shares_images = _get_flag(context, "share_pictures")
    if not shares_images and any(node.executable in IMAGE_EXECUTABLES for node in nodes):
        check_loopback_restriction()  # once, instead of in each node at each respawn
    is_namespaced = bool(_get_namespace(context))
    port_offset = _get_port_offset(context)
    nodes = _process_resources.enter_context(lock_ports(nodes, is_namespaced, port_offset))
    parameter_file = _copy_parameter_file(context)
    with suppress(OSError):
        Path(launch_config.log_dir).chmod(0o700)
    state_directory = tempfile.mkdtemp(prefix="fisheye_", dir=MEMORY_DIRECTORY)
    _process_resources.callback(shutil.rmtree, state_directory, ignore_errors=True)
    actions = []
    for index, node in enumerate(nodes):
        respawns = node.executable != "bag_player"
        environment = {
            SHARE_IMAGES_VARIABLE: str(shares_images).lower(),
            SNAPSHOT_VARIABLE: snapshot_path,
        }
        if node.executable == "dashboard":  # it prints the token, which the launch's output repeats
            is_private = make_stream_private(sys.stdout)
            environment[TOKEN_VARIABLE] = generate_token() if is_private else ""
        if respawns:
            environment[STATE_FILE_VARIABLE] = f"{state_directory}/{index}.json"
        action = Node(
            package=PACKAGE_NAME,
            executable=node.executable,
            exec_name=node.executable,
            name=node.name or None,
            namespace=node.namespace or None,
            ros_arguments=node.get_ros_arguments(),
            parameters=[parameter_file] if parameter_file else None,  # later, so it overrides
            additional_env=environment,
            prefix=EXIT_WITH_PARENT_PREFIX or None,
            output="screen",
            on_exit=None if respawns else _end_replay,
            respawn=respawns,
            respawn_delay=RESPAWN_DELAY_SECONDS,
        )
        actions.append(action)
    return actions


def _copy_parameter_file(context: LaunchContext) -> str | None:
    """Return a copy of `params_file`, so that a respawned node reads what its peers did."""
    if not (path := _get_path(context, "params_file")):
        return None
    if not path.is_file():
        raise InputError(f"params_file: {path}: no such file")
    return _process_resources.enter_context(open_shared_file(path.read_bytes()))


def _end_replay(event: ProcessExited, context: LaunchContext) -> list[Shutdown]:
    if event.returncode and not context.is_shutdown:
        raise RuntimeError(f"the replay has failed: its player's status is {event.returncode}")
    return [] if context.is_shutdown else [Shutdown(reason="the bag has ended")]


def _get_namespace(context: LaunchContext) -> str:
    """Return the namespace of the enclosing `PushRosNamespace` actions; the root is empty."""
    return context.launch_configurations.get("ros_namespace", "").removesuffix("/")


def _get_port_offset(context: LaunchContext) -> int:
    if not (text := context.launch_configurations["port_offset"]).isdecimal():
        raise InputError(f"port_offset is {text!r}; expected 0 or a positive integer")
    return int(text)


def _get_flag(context: LaunchContext, name: str) -> bool:
    return IfCondition(LaunchConfiguration(name)).evaluate(context)


def _get_path(context: LaunchContext, name: str) -> Path | None:
    text = context.launch_configurations[name]
    return Path(text).expanduser().absolute() if text else None
