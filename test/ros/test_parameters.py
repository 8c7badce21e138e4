"""Nodes without a room file, and parameters that would have no effect."""

import subprocess

import pytest
from rclpy.parameter import Parameter
from support.common import read_demo_config, save_room
from support.ros_rooms import FakeCameraDriver, FakeDetector, save_test_room

from fisheye_perception.errors import InputError
from fisheye_perception.msg import RotatedBoxArray
from fisheye_perception.ros.nodes.detector import DetectorNode
from fisheye_perception.ros.nodes.fusion import FusionNode
from fisheye_perception.ros.nodes.pipeline import PipelineNode
from fisheye_perception.ros.nodes.tracker import TrackerNode
from fisheye_perception.ros.parameters import check_parameter_overrides

PARAMETER_FILE = """
/robot/detector:
  ros__parameters:
    rate: 4
    min_score: 0.5
    threads: 1
/**/tracker:
  ros__parameters:
    tracker:
      miss_penalty: 2.0
"""


def run_with_arguments(ros, node_type, *arguments):
    """Create and check a node as its executable does."""
    arguments = ["--ros-args", *map(str, arguments)]
    node = ros.add_node(lambda **options: node_type(cli_args=arguments, **options))
    check_parameter_overrides([node], arguments)
    return node


def test_detector_and_tracker_run_from_parameters_and_remappings(ros, tmp_path):
    path = tmp_path / "parameters.yaml"
    path.write_text(PARAMETER_FILE)
    arguments = ["-r", "__ns:=/robot", "--params-file", path]
    detections = ros.subscribe(RotatedBoxArray, "/robot/detections")
    tracks = ros.subscribe(RotatedBoxArray, "/people")

    run_with_arguments(ros, DetectorNode, *arguments, "-r", "image:=/usb_cam/image_raw")
    run_with_arguments(ros, TrackerNode, *arguments, "-r", "tracks:=/people")
    FakeCameraDriver(ros, "/usb_cam/image_raw")

    ros.wait_until(lambda: detections and tracks and tracks[-1].boxes, "tracks")
    assert all(box.score >= 0.5 for message in detections for box in message.boxes)


def test_executable_exits_on_a_misspelled_parameter():
    command = ["ros2", "run", "fisheye_perception", "tracker", "--ros-args"]

    result = subprocess.run(
        [*command, "-p", "tracker.mis_penalty:=2.0"], capture_output=True, text=True, timeout=120
    )

    assert result.returncode == 1
    assert "did you mean `tracker.miss_penalty`?" in result.stderr


@pytest.mark.parametrize(
    ("node_name", "parameter", "is_refused"),
    [
        ("/**", "robot_radius: 0.3", False),
        ("/**", "qos_overrides./trucks.publisher.depth: 1", False),
        ("/**", "qos_overrides./tracks.publisher.dept: 1", True),
        ("/**", "tracker: {id_timeuot: 5.0}", True),
        ("/**/tracker", "robot_radius: 0.3", True),
    ],
)
def test_wildcard_section_may_hold_other_nodes_parameters(
    ros, tmp_path, node_name, parameter, is_refused
):
    path = tmp_path / "parameters.yaml"
    path.write_text(f"{node_name}:\n  ros__parameters:\n    {parameter}\n")

    if is_refused:
        with pytest.raises(InputError, match="is unknown to tracker"):
            run_with_arguments(ros, TrackerNode, "--params-file", path)
    else:
        assert run_with_arguments(ros, TrackerNode, "--params-file", path)


@pytest.mark.parametrize(
    ("node_type", "parameters", "cause"),
    [
        (DetectorNode, {"rapid_size": 608}, "`rapid_size` has no effect: the model compact"),
        (DetectorNode, {"hold": 5.0}, "`hold` has no effect"),
        (DetectorNode, {"topic": "no topic"}, "expected a ROS topic"),
        (DetectorNode, {"device": "tpu"}, "device"),
        (DetectorNode, {"mask": "/missing.png"}, "mask"),
        (TrackerNode, {"rate": "fast"}, "`rate` has type STRING; expected DOUBLE"),
        (TrackerNode, {"tracker.confirm_probability": 1.0}, r"0\.05.*0\.9"),
    ],
)
def test_unusable_parameter_is_refused(ros, node_type, parameters, cause):
    with pytest.raises(InputError, match=cause):
        ros.add_node(node_type, **parameters)


@pytest.mark.parametrize(
    ("node_type", "name"), [(TrackerNode, "rate"), (DetectorNode, "frozen_after")]
)
def test_standalone_parameter_is_refused_beside_a_room_file(ros, tmp_path, node_type, name):
    with pytest.raises(InputError, match=f"`{name}` has no effect: with `config`"):
        ros.add_node(node_type, config=save_test_room(tmp_path), **{name: 5.0})


def test_fusion_refuses_the_parameters_of_another_method(ros, tmp_path):
    config = save_room(tmp_path, read_demo_config())

    with pytest.raises(InputError, match=r"`fusion\.threshold` has no effect.*not `paper`"):
        ros.add_node(FusionNode, config=config, **{"fusion.threshold": 0.5})


def test_change_that_is_not_applied_is_refused_at_run_time(ros, tmp_path):
    config = save_test_room(tmp_path, {"a": {"detections": {"topic": "/boxes"}}})
    node = ros.add_node(PipelineNode, config=config)
    changes = {"use_sim_time": True, "min_score": 0.5, "tracker.id_timeout": 5.0, "capacity": 3}

    results = node.set_parameters([Parameter(name, value=value) for name, value in changes.items()])

    assert [result.successful for result in results] == [False, False, False, True]
    assert not node.get_clock().ros_time_is_active


@pytest.mark.parametrize("value", [["camera_1", "camera_2"], "camera_1,camera_2"])
def test_camera_list_is_an_array(ros, tmp_path, value):
    node = ros.add_node(DetectorNode, config=save_room(tmp_path, read_demo_config()), camera=value)

    assert node.get_parameter("camera").value == ["camera_1", "camera_2"]
    assert len(node.get_parameter("topic").value) == 2


@pytest.mark.parametrize(
    ("parameters", "expected_count"), [({}, 0), ({"tracker.neutral_score": 0.43}, 1)]
)
def test_tracker_parameter_overrides_the_room_file(ros, tmp_path, parameters, expected_count):
    config = save_test_room(tmp_path, tracker={"neutral_score": 0.95, "confirm_probability": 0.6})
    tracks = ros.subscribe(RotatedBoxArray, "/room/a/tracks")
    ros.add_node(TrackerNode, config=config, **parameters)

    FakeDetector(ros)

    assert len(ros.wait_until(lambda: tracks, "tracks")[-1].boxes) == expected_count
