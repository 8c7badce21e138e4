"""Validates a room, building or replay before any node starts, and lists the nodes it needs."""

import json
import logging
import math
import os
import time
from collections.abc import Set
from dataclasses import replace
from pathlib import Path

from fisheye_perception.bags.topics import get_topic_name
from fisheye_perception.config.building import LoadedBuilding, load_building_config
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.config.namespaces import normalize_namespace
from fisheye_perception.config.room import RoomConfig, describe_withheld_outputs
from fisheye_perception.detection.mask import Mask
from fisheye_perception.detection.registry import create_camera_detector, load_model, needs_pytorch
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.io.frame_reader import PlaybackSchedule
from fisheye_perception.io.sources import open_camera
from fisheye_perception.live.pause import PauseMarker
from fisheye_perception.ros.client import find_published_topics, open_client_node
from fisheye_perception.ros.launch.node_spec import NodeSpec, ParameterValue
from fisheye_perception.ros.publishers import COMPRESSED_IMAGE_TOPIC, RAW_IMAGE_TOPIC
from fisheye_perception.ros.qos import BOX_QUEUE_DEPTH
from fisheye_perception.ros.transport import check_process_count
from fisheye_perception.runtime import get_cpu_count

WARMUP_SECONDS = 4.0  # recordings wait for the detectors to load
MIN_PLAYBACK_RATE = 0.01
MAX_PLAYBACK_RATE = 1000

log = logging.getLogger(__name__)


def plan_room(
    config_path: Path,
    host: str = "",
    *,
    is_live: bool = True,
    is_composed: bool = False,
    namespace: str = "",
) -> list[NodeSpec]:
    """Return the nodes of `host`. Raise one InputError that every node would otherwise repeat."""
    room = load_room_config(config_path, from_snapshot=True).with_namespace(namespace)
    with prefix_errors(str(config_path)):
        _check_hosts(host, room.hosts, is_composed)
        nodes = _plan_room_nodes(config_path, room, host, is_live, is_composed)
        check_process_count(len(nodes))
    return _divide_cores(nodes)


def plan_building(
    config_path: Path,
    host: str = "",
    *,
    is_live: bool = True,
    is_composed: bool = False,
    namespace: str = "",
) -> list[NodeSpec]:
    """Return the nodes of `host`. A room that cannot start is logged and left out."""
    namespace = normalize_namespace(namespace)
    building = load_building_config(config_path)
    config = building.config
    with prefix_errors(str(config_path)):
        _check_hosts(host, building.hosts, is_composed)
    is_main_host = config.host in (None, host)
    error_messages = list(building.errors.values())
    nodes = []
    for path in building.room_paths:
        if (room := building.rooms.get(path)) and (room.host or is_main_host):
            room = room.with_namespace(namespace)
            port = building.get_dashboard_port(path)
            try:
                nodes += _plan_room_nodes(path, room, host, is_live, is_composed, port)
            except InputError as error:
                error_messages.append(f"{path}: {error}")
    if error_messages and not nodes:
        raise InputError("; ".join(error_messages))
    for message in error_messages:
        log.error("error: a room is left out: %s", message)
    detectors = {  # relative to the container, which launch puts in the pushed namespace
        node.namespace.removeprefix(namespace): node.parameters
        for node in nodes
        if node.executable == "detector"
    }
    if config.shared_detector and detectors:
        container = NodeSpec("shared_detector", "", "", {"building": config.name})
        nodes = [node for node in nodes if node.executable != "detector"]
        nodes.append(container.with_parameters(detectors=json.dumps(detectors)))
    if is_main_host:
        nodes.append(_plan_totals_node(building, f"{namespace}/{config.name}", is_live))
    with prefix_errors(str(config_path)):
        check_process_count(len(nodes))
    return _divide_cores(nodes)


def plan_replay(
    config_path: Path,
    rate: float,
    locked_topics: Set[str] = frozenset(),
    namespace: str = "",
    **player_parameters: str | bool,
) -> list[NodeSpec]:
    """Return the bag player, and then the dashboard if there is one. Hosts are ignored.

    The replay avoids `locked_topics`, from `lock_replay_topics`, and those that have a publisher.
    """
    room = load_room_config(config_path, from_snapshot=True).with_namespace(namespace)
    suffixes = (COMPRESSED_IMAGE_TOPIC, RAW_IMAGE_TOPIC, "detections", "tracks")
    topics = [get_topic_name(room, name, suffix) for name in room.cameras for suffix in suffixes]
    with open_client_node() as node:
        topics_in_use = find_published_topics(
            node, ["/clock", get_topic_name(room, "activity"), *topics]
        )
    topics_in_use |= locked_topics
    name = f"{room.name}_replay_{os.getpid()}" if topics_in_use - {"/clock"} else room.name
    # No count depends on /clock, so a simulator or another replay can keep publishing it.
    use_sim_time = "/clock" not in topics_in_use
    namespace = get_topic_name(room.with_name(name))
    player = NodeSpec("bag_player", "player", namespace, {"use_sim_time": use_sim_time})
    player = player.with_parameters(config=str(config_path), room=name)
    # With a depth of 1, a result could replace the previous one before that is delivered.
    depths = {
        f"qos_overrides.{namespace}/{topic}.publisher.depth": BOX_QUEUE_DEPTH
        for topic in ("occupancy", "activity", "desks")
    }
    nodes = [player.with_parameters(rate=rate, **depths, **player_parameters)]
    if name != room.name:
        log.warning(
            "%s is running, so the replay's topics are under %s", get_topic_name(room), namespace
        )
    elif rate and room.dashboard:
        with prefix_errors(str(config_path)):
            room.dashboard.resolve_token()
        endpoint = room.dashboard.address, room.dashboard.port
        nodes.append(replace(player, executable="dashboard", name="dashboard", endpoint=endpoint))
    return nodes


def parse_playback_rate(rate: str | float | None, is_lock_step: bool) -> float:
    """Return the player's `rate` parameter, which is 0 for lock-step."""
    if rate is None:
        return 0.0 if is_lock_step else 1.0
    if is_lock_step:
        raise InputError(f"the rate is {rate}, but a lock-step replay takes no rate")
    try:
        value = float(rate)
    except ValueError:
        value = math.nan
    if not MIN_PLAYBACK_RATE <= value <= MAX_PLAYBACK_RATE:
        raise InputError(f"the rate is {rate}; expected {MIN_PLAYBACK_RATE} to {MAX_PLAYBACK_RATE}")
    return value


def _check_hosts(host: str, hosts: set[str], is_composed: bool) -> None:
    names = ", ".join(sorted(hosts))
    if hosts and host not in hosts:
        raise InputError(f"this host is {host}, but the hosts are {names}; add host:=NAME")
    if is_composed and len(hosts) > 1:
        raise InputError(f"composed:=true needs a single host, but the hosts are {names}")


def _check_namespace(path: Path, room: RoomConfig) -> None:
    if room.with_node_namespace(get_topic_name(room)).namespace != room.namespace:
        raise InputError(
            f"under {room.namespace}, the room {room.name} and its camera {room.name} are "
            "ambiguous; rename the namespace, the room or the camera"
        )
    if room.namespace and PauseMarker(path, room.name).exists():
        log.warning("/%s is paused, but %s has its own pause", room.name, get_topic_name(room))


def _plan_totals_node(building: LoadedBuilding, namespace: str, is_live: bool) -> NodeSpec:
    config = building.config
    node = NodeSpec("totals", "totals", namespace, {"config": str(building.path)}, (namespace,))
    with prefix_errors(str(building.path)):
        if is_live and config.mqtt:
            config.mqtt.check_environment()
        if config.dashboard:
            config.dashboard.resolve_token()
            node = replace(node, endpoint=(config.dashboard.address, building.dashboard_port))
    return node


def _plan_room_nodes(
    path: Path,
    room: RoomConfig,
    host: str,
    is_live: bool,
    is_composed: bool,
    dashboard_port: int | None = None,
) -> list[NodeSpec]:
    def make_spec(executable: str, *camera_name: str, **parameters: ParameterValue) -> NodeSpec:
        name = executable.removeprefix("camera_")
        namespace = get_topic_name(room, *camera_name)
        spec = NodeSpec(executable, name, namespace, {"config": str(path), **parameters})
        # Each camera has one tracker, and each room one fusion, on whichever host.
        if executable in ("tracker", "fusion", "pipeline"):
            spec = replace(spec, output_namespaces=(namespace,))
        if executable in ("fusion", "pipeline") and is_live and room.history:
            spec = replace(spec, history_path=room.history.path)
        return spec

    _check_namespace(path, room)
    names = [name for name in room.cameras if room.get_camera_host(name) in (None, host)]
    sources = {name: open_camera(room, name) for name in names if room.cameras[name].source}
    image_names = [name for name in names if name in room.image_cameras]
    if image_names:
        model = load_model(room, thread_count=1)
        for name in image_names:
            create_camera_detector(room, name, model)  # validates the mask
    for name in sorted(set(names) - set(image_names)):
        with prefix_errors(f"cameras.{name}.mask"):
            Mask.from_config(room.cameras[name])
    # Hosts that are launched at different times must still play their loops in phase.
    start_time = 0 if len(room.hosts) > 1 and room.loop else time.time() + WARMUP_SECONDS
    schedule = vars(
        PlaybackSchedule.from_sources(sources.values(), start_time, room.rate, room.loop)
    )
    is_main_host = room.host in (None, host)
    if is_main_host and is_live and room.withheld_outputs:
        log.warning("%s: %s", path, describe_withheld_outputs(room.withheld_outputs))
        room = room.without_withheld_outputs()
    if is_composed:
        nodes = [make_spec("pipeline", live=is_live, **schedule)]
    else:
        nodes = [make_spec("camera_driver", name, camera=name, **schedule) for name in sources]
        # PyTorch models are too large to load for each camera, and a GPU needs batches.
        is_shared = needs_pytorch(room) or "dl" in room.fusion.appearance_features
        if (is_shared or room.shared_detector) and len(image_names) > 1:
            nodes.append(make_spec("detector", camera=image_names))
        else:
            nodes += [make_spec("detector", name, camera=name) for name in image_names]
        nodes += [make_spec("tracker", name, camera=name) for name in names]
        nodes += [make_spec("fusion", live=is_live)] if is_main_host else []
    if is_main_host and room.dashboard:
        room.dashboard.resolve_token()
        port = dashboard_port or room.dashboard.port
        nodes.append(
            replace(make_spec("dashboard", port=port), endpoint=(room.dashboard.address, port))
        )
    if is_main_host and is_live and room.mqtt:
        room.mqtt.check_environment()
        nodes.append(make_spec("mqtt_bridge"))
    if is_main_host and is_live and room.bacnet:  # the node waits for its interface to come up
        nodes.append(replace(make_spec("bacnet_server"), endpoint=room.bacnet.endpoint))
    return nodes


def _divide_cores(nodes: list[NodeSpec]) -> list[NodeSpec]:
    runs_model = [node.executable in ("detector", "pipeline") for node in nodes]
    thread_count = max(get_cpu_count() // max(sum(runs_model), 1), 1)
    return [
        node.with_parameters(threads=thread_count) if is_detector else node
        for node, is_detector in zip(nodes, runs_model, strict=True)
    ]
