"""`fisheye replay`."""

import sys
from pathlib import Path
from typing import Annotated

from fisheye_perception.cli.options import OUTPUT, Topics, install_stop_handlers
from fisheye_perception.config.namespaces import normalize_namespace
from fisheye_perception.errors import InputError, make_missing_ros_error

INTERRUPTED_STATUS = 130


def replay(
    room: Path,
    bag: Path,
    /,
    *,
    output: Annotated[Path | None, OUTPUT] = None,
    rate: float | None = None,
    loop: bool = False,
    lock_step: bool = False,
    topics: Topics = None,
    namespace: str = "",
) -> None:
    """Count a room from a bag, and publish its ROS topics. The counts are equal at any speed.

    Parameters
    ----------
    room
        The room file.
    bag
        A rosbag2 recording of images or boxes: its directory, or a .mcap or .db3 file.
    output
        The CSV file to write, instead of standard output.
    rate
        The playback speed, as a multiple of real time. The default is 1.
    loop
        Repeat the bag until Ctrl-C.
    lock_step
        Play as fast as the bag can be counted.
    topics
        CAMERA=/TOPIC: that camera's topic in the bag. May be repeated.
    namespace
        The ROS namespace to publish under, and to read if the bag has the room under several.
    """
    try:
        from fisheye_perception.ros.launch.locks import lock_ports, lock_replay_topics
        from fisheye_perception.ros.launch.plan import parse_playback_rate, plan_replay
        from fisheye_perception.ros.nodes.dashboard import DashboardNode
        from fisheye_perception.ros.nodes.pipeline import PipelineNode
        from fisheye_perception.ros.process import initialize_ros, spin_nodes
    except ImportError as error:
        alternative = "get the same counts from `fisheye count ROOM --bag BAG`"
        raise make_missing_ros_error("a replay", error, alternative) from error
    rate = parse_playback_rate(rate, lock_step)
    parameters = {"bag": str(bag), "topics": ",".join(topics or []), "counts": str(output or "-")}
    namespace = normalize_namespace(namespace)
    stop = install_stop_handlers()
    with (
        initialize_ros(handles_images=True, announces_often=True),
        lock_replay_topics(room, namespace) as locked_topics,
        lock_ports(
            plan_replay(room, rate, locked_topics, namespace, loop=loop, **parameters),
            is_namespaced=bool(namespace),
        ) as specs,
    ):
        player, *dashboards = (
            {"namespace": node.namespace, "cli_args": ["--ros-args", *node.get_ros_arguments()]}
            for node in specs
        )
        nodes = [PipelineNode(True, **player), *(DashboardNode(**node) for node in dashboards)]
        try:
            spin_nodes(nodes, stop)
        except InputError as error:
            if not stop.is_set():
                raise
            print(f"error: {error}", file=sys.stderr)
            sys.exit(INTERRUPTED_STATUS)
