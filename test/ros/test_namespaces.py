"""One room file under ROS namespaces."""

from functools import partial

import pytest
from std_msgs.msg import UInt32
from std_srvs.srv import SetBool
from support.bacnet import ROOM_COUNT, BacnetClient
from support.common import save_room
from support.dashboards import send_request
from support.mqtt import MosquittoBroker
from support.outputs import FakeFusion, make_occupancy, save_output_room
from support.ros import LATCHED_HISTORY
from support.ros_rooms import FakeCameraDriver, save_test_room, wait_for_status
from support.servers import find_free_port

from fisheye_perception.errors import InputError
from fisheye_perception.live.pause import PauseMarker
from fisheye_perception.msg import BuildingOccupancy, Occupancy
from fisheye_perception.ros.launch.plan import plan_building, plan_room
from fisheye_perception.ros.nodes.building import BuildingAggregatorNode
from fisheye_perception.ros.nodes.dashboard import DashboardNode
from fisheye_perception.ros.nodes.detector import create_shared_detectors
from fisheye_perception.ros.nodes.fusion import FusionNode
from fisheye_perception.ros.nodes.outputs import OutputNode
from fisheye_perception.ros.nodes.tracker import TrackerNode

GLOBAL_TOPICS = {"/diagnostics", "/tf", "/tf_static", "/rosout", "/parameter_events"}
LAUNCH_FILE = """
launch:
- group:
  - push_ros_namespace: {namespace: east}
  - set_remap: {from: count, to: /east/head_count}
  - include:
      file: $(find-pkg-share fisheye_perception)/launch/classroom.launch.py
- group:
  - push_ros_namespace: {namespace: west}
  - include:
      file: $(find-pkg-share fisheye_perception)/launch/classroom.launch.py
      arg: [{name: composed, value: "true"}]
"""


def add_node(ros, create_node, *rules, **parameters):
    """Add a node as `ros2 run ... --ros-args -r RULE` would."""
    arguments = ["--ros-args", *(argument for rule in rules for argument in ("-r", rule))]
    return ros.add_node(partial(create_node, cli_args=arguments), **parameters)


def get_interface_names(node):
    topics = {entity.topic_name for entity in (*node.publishers, *node.subscriptions)}
    services = {node.resolve_service_name(service.srv_name) for service in node.services}
    return (topics | services) - GLOBAL_TOPICS


def publish_count(ros, namespace, count):
    FakeFusion(ros.node, namespace).occupancy = make_occupancy(count)


def test_one_room_file_runs_under_two_pushed_namespaces(ros, tmp_path):
    config = save_test_room(tmp_path, {"a": {"topic": "camera"}})
    (tmp_path / "site.launch.yaml").write_text(LAUNCH_FILE)
    east, west = (
        ros.subscribe(Occupancy, f"/{name}/room/occupancy", LATCHED_HISTORY)
        for name in ("east", "west")
    )
    remapped_counts = ros.subscribe(UInt32, "/east/head_count")
    FakeCameraDriver(ros, "/east/camera")

    ros.launch(file=tmp_path / "site.launch.yaml", config=config)

    ros.wait_until(lambda: remapped_counts and west, "messages from both namespaces")
    assert {message.status for message in west} == {Occupancy.UNKNOWN}
    ros.call_service(SetBool, "/east/room/pause", data=True)
    FakeCameraDriver(ros, "/west/camera")
    wait_for_status(ros, west, Occupancy.OK)
    wait_for_status(ros, east, Occupancy.UNKNOWN)
    assert [path.name for path in tmp_path.glob(".*.paused")] == [".east.room.paused"]
    expected_histories = {"room.history.east.sqlite", "room.history.west.sqlite"}
    ros.wait_until(lambda: {path.name for path in tmp_path.glob("*.sqlite")} == expected_histories)
    # The graph can also hold nodes that an earlier test failed to construct.
    nodes = [("detector", "/east/room/a"), ("tracker", "/east/room/a")]
    nodes += [("fusion", "/east/room"), ("pipeline", "/west/room")]
    ros.wait_until(lambda: set(nodes) <= set(ros.node.get_node_names_and_namespaces()))
    for node in nodes:
        interfaces = [
            *ros.node.get_publisher_names_and_types_by_node(*node),
            *ros.node.get_subscriber_names_and_types_by_node(*node),
            *ros.node.get_service_names_and_types_by_node(*node),
        ]
        names = {name for name, _ in interfaces} - GLOBAL_TOPICS
        assert {name.split("/")[1] for name in names} == {node[1].split("/")[1]}


@pytest.mark.parametrize("namespace", ["/site", "/site/room", "/site/room/a"])
def test_node_namespace_moves_every_topic_and_service(ros, tmp_path, namespace):
    config = save_test_room(tmp_path, {"a": {"topic": "/camera", "host": "west"}}, host="east")

    nodes = [
        add_node(ros, node_type, f"__ns:={namespace}", config=config)
        for node_type in (TrackerNode, FusionNode)
    ]

    tracker_names, fusion_names = map(get_interface_names, nodes)
    assert all(name.startswith("/site/") for name in tracker_names | fusion_names)
    shared_names = {"/site/room/a/tracks", "/site/room/a/relayed_faults", "/site/room/paused"}
    assert shared_names <= tracker_names & fusion_names
    assert {"/site/room/count", "/site/room/pause", "/site/room/reset"} <= fusion_names


def test_relative_remapping_rule_applies(ros, tmp_path):
    rules = "__ns:=/site/room/a", "detections:=/boxes"

    names = get_interface_names(add_node(ros, TrackerNode, *rules, config=save_test_room(tmp_path)))

    assert "/boxes" in names
    assert "/site/room/a/detections" not in names


def test_shared_detectors_keep_their_names_in_a_namespace(ros, tmp_path):
    save_test_room(tmp_path)
    building = save_room(tmp_path, {"rooms": ["room.yaml"], "shared_detector": True}, "building")
    specs = plan_building(building, namespace="/site")
    (spec,) = (spec for spec in specs if spec.executable == "shared_detector")

    _, detector = add_node(ros, create_shared_detectors, "__ns:=/site", **spec.parameters)

    assert all(spec.namespace.startswith("/site/") for spec in specs if spec.name)
    assert detector.get_fully_qualified_name() == "/site/room/a/detector"
    assert "/site/room/a/detections" in get_interface_names(detector)


def test_building_total_has_only_the_rooms_of_its_namespace(ros, tmp_path):
    save_output_room(tmp_path)
    building = save_room(tmp_path, {"rooms": ["room.yaml"], "dashboard": False}, "building")
    totals = ros.subscribe(BuildingOccupancy, "/east/building/occupancy", LATCHED_HISTORY)
    publish_count(ros, "", 9)
    publish_count(ros, "/east", 3)

    add_node(ros, BuildingAggregatorNode, "__ns:=/east", config=building)

    ros.wait_until(lambda: any(total.count > 0 for total in totals), "a total")
    assert {total.count for total in totals} <= {-1, 3}


def test_dashboard_serves_and_names_the_room_of_its_namespace(ros, tmp_path):
    port = find_free_port()
    publish_count(ros, "/east", 3)

    add_node(ros, DashboardNode, "__ns:=/east", config=save_output_room(tmp_path), port=port)

    ros.wait_until(lambda: send_request(port, "/api/occupancy")[1]["count"] == 3)
    assert b'{room="east/lab"} 3' in send_request(port, "/metrics")[1]


def test_each_namespace_has_its_own_mqtt_topics_and_device(ros, tmp_path):
    with MosquittoBroker(tmp_path) as broker:
        subscriber = broker.create_subscriber()
        config = save_output_room(tmp_path, mqtt={"broker": f"mqtt://127.0.0.1:{broker.port}"})
        for namespace, count in (("/east", 3), ("/west", 5)):
            publish_count(ros, namespace, count)
            add_node(ros, partial(OutputNode, "mqtt"), f"__ns:={namespace}", config=config)

        def get_counts():
            topics = ("fisheye/east/lab/state", "fisheye/west/lab/state")
            return [subscriber.get_json(topic).get("count") for topic in topics]

        ros.wait_until(lambda: get_counts() == [3, 5], "both counts")
        topics = [topic for topic in broker.read_retained() if topic.endswith("/count/config")]
    assert len(topics) == 2


def test_bacnet_server_adds_its_port_offset(ros, tmp_path):
    with BacnetClient() as client:
        bacnet = {"address": f"127.0.0.1:{client.server_port - 10}", "device": 100, "name": "Lab"}
        config = save_output_room(tmp_path, bacnet=bacnet)
        publish_count(ros, "/east", 3)

        add_node(ros, partial(OutputNode, "bacnet"), "__ns:=/east", config=config, port_offset=10)

        ros.wait_until(lambda: "/east/bacnet_server" in ros.statuses and not ros.get_faults())
        ros.wait_until(lambda: client.read_state(ROOM_COUNT) == (3, False))
        assert client.read_property("device,110", "object-name") == "east/Lab"


def test_namespace_that_makes_a_camera_ambiguous_is_refused(tmp_path):
    config = save_test_room(tmp_path, {"room": {"topic": "/camera"}})

    with pytest.raises(InputError, match=r"under /room, .* are ambiguous"):
        plan_room(config, namespace="/room")


def test_pause_outside_the_namespace_is_logged(tmp_path, caplog):
    config = save_test_room(tmp_path)
    PauseMarker(config, "room").store(True)

    plan_room(config, namespace="/east")

    assert "/room is paused, but /east/room has its own pause" in caplog.text
