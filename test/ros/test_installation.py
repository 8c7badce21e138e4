"""What a user of the colcon build sees."""

import subprocess
import sys

import pytest
from support.manual import read_examples
from support.ros import LATCHED_HISTORY

import fisheye_perception
from fisheye_perception.msg import Occupancy
from fisheye_perception.ros import qos


def test_colcon_build_has_the_typed_api_beside_the_messages(tmp_path):
    program = (
        "import importlib.resources, fisheye_perception as package, fisheye_perception.msg;"
        "print(package.__version__, package.Status.UNKNOWN.value, package.msg.Occupancy.UNKNOWN,"
        "importlib.resources.files(package).joinpath('py.typed').is_file())"
    )

    # Outside the clone, which would otherwise be imported instead.
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)

    assert output.split() == [fisheye_perception.__version__, "2", "2", "True"]


def test_subscriber_example_reports_each_status_and_a_timeout(ros, tmp_path):
    publisher = ros.node.create_publisher(Occupancy, "/classroom/occupancy", LATCHED_HISTORY)
    output_path = tmp_path / "output"
    command = [sys.executable, "-u", "-c", read_examples()["Subscribing to a room"]]

    def wait_for_line(line, start_index):
        ros.wait_until(lambda: line in output_path.read_text().splitlines()[start_index:], line)
        return output_path.read_text().splitlines().index(line, start_index)

    with output_path.open("w") as output, subprocess.Popen(command, stdout=output) as process:
        try:
            line_index = 0
            for status, count, expected in [
                (Occupancy.OK, 7, "7 ok"),
                (Occupancy.DEGRADED, 5, "5 degraded"),
                (Occupancy.UNKNOWN, -1, "unknown"),
            ]:
                publisher.publish(Occupancy(status=status, count=count))
                line_index = wait_for_line(expected, line_index)
            wait_for_line("unknown: no messages", line_index)
        finally:
            process.terminate()

    assert "-1" not in output_path.read_text()


@pytest.mark.parametrize(
    ("library", "expected_prefixes"),
    [("libfastrtps.so.2.14.5", {"FASTDDS", "FASTRTPS"}), ("libfastdds.so.3.2.2", {"FASTDDS"})],
)
def test_deprecated_profile_variable_is_set_only_for_fast_dds_2(
    monkeypatch, tmp_path, library, expected_prefixes
):
    memory_map_path = tmp_path / "maps"
    memory_map_path.write_text(f"7f00-7f01 r-xp 00000000 08:01 1 /opt/ros/lib/{library}\n")
    monkeypatch.setattr(qos, "_MEMORY_MAP_PATH", memory_map_path)

    names = [name for name in qos.get_transport_variables() if name.endswith("_PROFILES_FILE")]

    assert {name.partition("_")[0] for name in names} == expected_prefixes
