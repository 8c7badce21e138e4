"""The point clouds and the installed costmap configuration, against a model of Nav2's layer."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from ament_index_python import get_package_share_directory
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import PointCloud2
from support.costmaps import FREE, LETHAL, NO_INFORMATION, RESOLUTION, Costmap, read_points
from support.ros import get_timestamp
from support.ros_rooms import save_test_room

from fisheye_perception.config.loader import load_room_config
from fisheye_perception.ros import point_clouds
from fisheye_perception.ros.conversions import make_header
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.publishers import RoomPublisher
from fisheye_perception.types import FusionResult, Occupancy, Person, RoomResult, Status

CONFIG_PATH = Path(get_package_share_directory("fisheye_perception"), "config/nav2_costmaps.yaml")
HEADER = make_header(1.0, "classroom")
MAX_MARK_DISTANCE = point_clouds.BODY_RADIUS_METERS + RESOLUTION


def read_layer_parameters(name):
    return yaml.safe_load(CONFIG_PATH.read_text())[name][name]["ros__parameters"]["people_layer"]


def make_global_costmap(size_meters=8.0):
    costmap = Costmap(read_layer_parameters("global_costmap"), size_meters, (0.0, 0.0))
    costmap.robot_position = (4.0, 4.0)
    return costmap


def make_local_costmap():
    costmap = Costmap(read_layer_parameters("local_costmap"), 3.0)
    costmap.robot_position = (4.0, 4.0)  # so the origin of the room is outside the window
    return costmap


@pytest.fixture(params=[make_global_costmap, make_local_costmap], ids=["global", "local"])
def costmap(request):
    return request.param()


def make_people(positions):
    return [Person(1, np.array(position), np.eye(2), np.zeros(2), {}) for position in positions]


def send_people(costmap, *positions):
    people_cloud = point_clouds.people_to_cloud(HEADER, make_people(positions))
    costmap.receive("/classroom/people_cloud", people_cloud)
    costmap.receive("/classroom/clearing_cloud", point_clouds.make_clearing_cloud(HEADER))


def assert_marks_only(costmap, *positions):
    marks = costmap.to_positions(np.argwhere(costmap.update() == LETHAL))
    distances = np.linalg.norm(marks[:, None] - np.array(positions), axis=2)
    assert distances.min(0).max() <= RESOLUTION, "a person is not marked"
    assert distances.min(1).max() <= MAX_MARK_DISTANCE, "a cell without a person is marked"


def test_both_costmaps_have_the_same_layer():
    assert read_layer_parameters("local_costmap") == read_layer_parameters("global_costmap")


@pytest.mark.parametrize("clouds_per_update", [1, 5])
def test_walking_person_leaves_no_trail_beside_a_moving_robot(costmap, clouds_per_update):
    for index, angle in enumerate(np.linspace(0, 6, 5 * clouds_per_update), 1):
        costmap.robot_position = (4 + angle / 20, 4.0)
        position = (4 + np.cos(angle), 4 + np.sin(angle))
        send_people(costmap, position)
        if index % clouds_per_update == 0:
            assert_marks_only(costmap, position)


def test_person_stays_marked_while_another_walks_behind(costmap):
    for y in (3.4, 4.0, 4.6):
        send_people(costmap, (4.5, 4.0), (5.2, y))
        assert_marks_only(costmap, (4.5, 4.0), (5.2, y))
        assert_marks_only(costmap, (4.5, 4.0), (5.2, y))  # an update without a new cloud


def test_last_person_to_leave_is_cleared(costmap):
    send_people(costmap, (5.0, 4.0))
    assert_marks_only(costmap, (5.0, 4.0))

    send_people(costmap)

    assert (costmap.update() == FREE).all()


def test_correction_of_the_localization_leaves_no_marks(costmap):
    send_people(costmap, (5.0, 4.0))
    costmap.update()
    costmap.room_pose = (8.3, -1.0, np.pi / 2)

    send_people(costmap, (5.0, 4.0))

    assert_marks_only(costmap, (4.3, 4.0))


@pytest.mark.parametrize(
    ("robot_position", "room_pose"),
    [((15.0, 15.0), (0, 0, 0)), ((0.4, 7.3), (-300, 200, 0.7)), ((21.9, 28.8), (5, 5, 2.4))],
)
def test_every_cell_in_marking_range_is_cleared_after_the_robot_moves(robot_position, room_pose):
    costmap = make_global_costmap(30.0)
    costmap.robot_position = robot_position
    all_positions = costmap.to_positions(np.argwhere(costmap.base_costs == FREE))
    costmap.receive("/classroom/people_cloud", point_clouds._make_cloud(HEADER, all_positions))
    assert (costmap.update() == LETHAL).sum() > 40_000
    costmap.robot_position = np.add(robot_position, (1.3, -1.2))
    costmap.room_pose = room_pose

    send_people(costmap)

    assert (costmap.update() == FREE).all()


@pytest.mark.parametrize("cost", [LETHAL, NO_INFORMATION])
def test_laser_obstacles_and_unknown_space_are_not_cleared(costmap, cost):
    costmap.base_costs[:] = cost
    for positions in ([(5.0, 4.0)], [(3.0, 4.0)], []):
        send_people(costmap, *positions)
        assert (costmap.update() == cost).all()


def test_silence_keeps_people_marked_and_makes_the_costmap_stale(costmap):
    send_people(costmap, (5.0, 4.0))
    costmap.now += 2
    costmap.update()
    assert costmap.is_current

    costmap.now += 2

    assert_marks_only(costmap, (5.0, 4.0))
    assert not costmap.is_current


@pytest.fixture
def publish_people(ros, tmp_path):
    """Return a function that publishes a result of /classroom. None is UNKNOWN."""
    room = load_room_config(save_test_room(tmp_path, name="classroom", frame_id="map"))
    publisher = RoomPublisher(ros.add_node(lambda **options: BaseNode("fusion", **options)), room)

    def publish(timestamp, positions):
        result = RoomResult(Occupancy(timestamp))
        if positions is not None:
            occupancy = Occupancy(timestamp, Status.OK, len(positions))
            result = RoomResult(occupancy, FusionResult(make_people(positions)))
        publisher.publish(result, room)

    return publish


def test_configured_topics_mark_a_person_and_are_silent_while_unknown(ros, publish_people):
    costmap = make_local_costmap()
    topics = [source.topic for source in costmap.sources]
    clouds = {topic: ros.subscribe(PointCloud2, topic, qos_profile_sensor_data) for topic in topics}

    def exchange_clouds():
        publish_people(1.0, None)
        ros.spin_for(0.01)
        publish_people(2.0, [(5.0, 4.0)])
        return all(len(messages) > 2 for messages in clouds.values())

    ros.wait_until(exchange_clouds, "three clouds on each topic")

    for topic, messages in clouds.items():
        assert {(get_timestamp(m), m.header.frame_id) for m in messages} == {(2.0, "map")}
        costmap.receive(topic, messages[-1])
    assert_marks_only(costmap, (5.0, 4.0))


def test_clouds_are_not_built_without_a_subscriber(publish_people, monkeypatch):
    calls = []
    monkeypatch.setattr(point_clouds, "_make_cloud", lambda *arguments: calls.append(arguments))

    publish_people(1.0, [(5.0, 4.0)])

    assert not calls


def test_person_is_a_disc_around_the_position():
    points = read_points(point_clouds.people_to_cloud(HEADER, make_people([(2.0, -3.0)])))

    assert points.mean(0) == pytest.approx([2.0, -3.0, 0.85])
    assert np.ptp(points, axis=0) == pytest.approx([0.5, 0.5, 0.0])
