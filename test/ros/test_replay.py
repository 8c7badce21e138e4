import gc
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from rosbags.rosbag2 import StoragePlugin
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CompressedImage
from std_srvs.srv import SetBool
from support.bags import START_TIME, write_box_bag, write_demo_bag, write_single_camera_room
from support.common import (
    ROOT_DIRECTORY,
    parse_csv,
    read_demo_config,
    run_cli,
    run_cli_process,
    save_random_rapid,
    save_room,
    wait_until,
)
from support.dashboards import send_request
from support.ros import LATCHED_HISTORY, TIMEOUT_SECONDS, get_timestamp
from support.ros_rooms import FakeCameraDriver, wait_for_status
from support.servers import find_free_port

from fisheye_perception.cli import record
from fisheye_perception.errors import InputError
from fisheye_perception.msg import Occupancy
from fisheye_perception.ros.conversions import stamp_to_seconds
from fisheye_perception.ros.nodes.fusion import FusionNode
from fisheye_perception.ros.nodes.pipeline import PipelineNode, PlaybackClock
from fisheye_perception.ros.nodes.tracker import TrackerNode

IMAGE_TOPICS = {f"camera_{n}": f"/classroom/camera_{n}/image_raw/compressed" for n in (1, 2)}


@pytest.fixture
def room(tmp_path):
    return write_single_camera_room(tmp_path)


@pytest.fixture
def box_bag(tmp_path):
    return write_box_bag(tmp_path / "bag", ["camera_1"], 16, gap=range(9, 12))


@pytest.fixture
def add_player(ros, room, box_bag, tmp_path):
    defaults = {"config": room, "bag": box_bag, "rate": 0.0, "counts": tmp_path / "counts.csv"}
    return partial(ros.add_node, partial(PipelineNode, plays_bag=True), "/classroom", **defaults)


@contextmanager
def start_replay(*arguments):
    command = [sys.executable, ROOT_DIRECTORY / "scripts/fisheye", "replay", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def play_to_end(ros):
    with pytest.raises(SystemExit, match="0"):
        ros.spin_for(TIMEOUT_SECONDS)


def test_playback_clock_follows_rate_shortens_gaps_and_limits_catching_up():
    clock = PlaybackClock(rate=2, start_time=0)
    now = 0
    send_times = []
    for timestamp, duration in [(100, 0), (101, 0), (900, 3), (901, 0), (902, 0), (50, 0), (51, 0)]:
        clock.schedule("a", timestamp, now)
        now = max(now, clock.due_time)
        send_times.append(now)
        now += duration

    assert send_times == [0, 0.5, 3, 6, 6, 6, 6.5]


def test_playback_clock_approaches_but_never_passes_the_next_message():
    clock = PlaybackClock(rate=2, start_time=0)
    clock.schedule("a", 100, 0)

    clock.schedule("a", 102, 0)

    assert [clock.get_timestamp(now) for now in (0, 0.5, 1, 9)] == [100, 101, 102, 102]


def test_launch_plays_a_bag_with_its_clock_and_delayed_detections(ros, tmp_path):
    occupancy = ros.subscribe(Occupancy, "/classroom/occupancy", LATCHED_HISTORY)
    images = ros.subscribe(CompressedImage, IMAGE_TOPICS["camera_1"])
    clock = ros.subscribe(Clock, "/clock")
    bag = write_demo_bag(tmp_path / "bag", StoragePlugin.MCAP, IMAGE_TOPICS, 12)
    raw_config = read_demo_config() | {"repp_delay": 1.5, "dashboard": False}
    del raw_config["cameras"]["camera_3"]
    room = save_room(tmp_path, raw_config)

    launch = ros.launch(config=room, bag=bag, rate=4, counts=tmp_path / "counts.csv")
    ros.wait_until(launch.has_exited, "the end of the launch")

    assert (launch.process.returncode, "Traceback" in launch.read_output()) == (0, False)
    table = (tmp_path / "counts.csv").read_text()
    assert table == run_cli("count", room, "--bag", bag)
    expected = [(float(row["time"]), int(row["count"])) for row in parse_csv(table)]
    assert len(expected) == 6
    wait_for_status(ros, occupancy, Occupancy.UNKNOWN)
    assert [(get_timestamp(m), m.count) for m in occupancy if m.status == Occupancy.OK] == expected
    times = [stamp_to_seconds(message.clock) for message in clock]
    assert times == sorted(times)
    assert START_TIME <= times[0] < times[-1] == START_TIME + 2.5
    assert START_TIME <= get_timestamp(images[0]) <= START_TIME + 2.5
    assert not list(tmp_path.glob("*.sqlite"))


def test_launch_fails_for_a_missing_bag(ros, room, tmp_path):
    launch = ros.launch(config=room, bag=tmp_path / "none")

    assert launch.process.wait(TIMEOUT_SECONDS) != 0
    assert launch.read_output().count("no such bag") == 1


@pytest.mark.torch
def test_replay_with_feature_aggregation_equals_offline(ros, add_player, monkeypatch, tmp_path):
    # PyTorch's threads spin while they wait for each other on busy cores.
    monkeypatch.setattr("fisheye_perception.detection.torch_models.get_cpu_count", lambda: 1)
    checkpoint = save_random_rapid(tmp_path / "fa.ckpt", aggregating=True)
    model = {"model": str(checkpoint), "rapid_size": 64, "aggregation": "fgfa", "min_score": 0.6}
    room = write_single_camera_room(tmp_path, **model)
    topics = {"camera_1": IMAGE_TOPICS["camera_1"]}
    bag = write_demo_bag(tmp_path / "images", StoragePlugin.MCAP, topics, 8)
    add_player(config=room, bag=bag)

    play_to_end(ros)

    table = (tmp_path / "counts.csv").read_text()
    assert (table, len(parse_csv(table))) == (run_cli("count", room, "--bag", bag), 4)


def test_command_replays_raw_images_without_stamps_and_with_cameras_missing(tmp_path):
    def corrupt_message(index, message):
        message.header.stamp.sec = message.header.stamp.nanosec = 0
        if index == 2:
            message.encoding = "unsupported"

    topics = {"camera_2": "/usb/image"}
    bag = write_demo_bag(tmp_path / "bag", StoragePlugin.SQLITE3, topics, 6, corrupt_message)
    room = save_room(tmp_path, read_demo_config())
    option = ["--topic", "camera_2=/usb/image"]

    table = run_cli_process("replay", room, bag / "bag.db3", "--lock-step", *option)

    assert table == run_cli("count", room, "--bag", bag, *option)
    rows = [(float(row["time"]) - START_TIME, row["status"]) for row in parse_csv(table)]
    assert rows == [(pytest.approx(time, abs=1e-4), "DEGRADED") for time in (0.01, 1.01)]
    assert "/usb/image" in run_cli_process("replay", room, bag, fails=True)


def test_replay_equals_count_across_a_covered_lens(ros, add_player, room, tmp_path):
    def cover_lens(index, message):
        if 4 <= index < 14:
            message.data = np.zeros_like(message.data)

    topics = {"camera_1": "/classroom/camera_1/image_raw"}
    bag = write_demo_bag(tmp_path / "images", StoragePlugin.MCAP, topics, 18, cover_lens)
    add_player(bag=bag, threads=1)

    play_to_end(ros)

    table = (tmp_path / "counts.csv").read_text()
    assert "UNKNOWN" in table
    assert table == run_cli("count", room, "--bag", bag)


def test_every_loop_gives_the_same_rows_until_ctrl_c(room, box_bag):
    header, *rows = run_cli("count", room, "--bag", box_bag).splitlines(keepends=True)
    assert parse_csv(header + rows[-1])[0]["in:door"] != "0"

    with start_replay(room, box_bag, "--lock-step", "--loop") as process:
        lines = [process.stdout.readline() for _ in range(1 + 3 * len(rows))]
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=TIMEOUT_SECONDS)

    assert (lines, process.returncode) == ([header, *rows * 3], 0)


def test_replay_serves_the_dashboard_and_exits_with_130_if_interrupted(box_bag, tmp_path):
    port = find_free_port()
    room = write_single_camera_room(tmp_path, dashboard={"port": port})

    with start_replay(room, box_bag, "--rate", 0.2) as process:
        assert process.stdout.readline().startswith("time,count")
        wait_until(lambda: send_request(port, "/api/occupancy")[1]["count"], 60, "a count")
        process.terminate()
        _, error_output = process.communicate(timeout=TIMEOUT_SECONDS)

    assert (process.returncode, "before the end of the bag" in error_output) == (130, True)


def test_replay_exits_silently_when_its_reader_closes_the_pipe(room, box_bag):
    with start_replay(room, box_bag, "--lock-step", "--loop") as process:
        process.stdout.readline()
        process.stdout.close()

        assert (process.wait(TIMEOUT_SECONDS), process.stderr.read()) == (141, "")


def test_replay_beside_a_live_room_uses_other_topics(ros, room, box_bag):
    occupancy = ros.subscribe(Occupancy, "/classroom/occupancy", LATCHED_HISTORY)
    ros.add_node(FusionNode, config=room)

    with start_replay(room, box_bag, "--lock-step") as process:
        ros.wait_until(lambda: process.poll() is not None, "the end of the replay")
        table, error_output = process.communicate()

    assert table == run_cli("count", room, "--bag", box_bag)
    assert "/classroom_replay_" in error_output
    assert {message.status for message in occupancy} == {Occupancy.UNKNOWN}


@pytest.mark.parametrize(
    ("node_type", "topic"), [(FusionNode, "activity"), (TrackerNode, "camera_1/tracks")]
)
def test_replay_stops_when_the_room_is_launched(ros, add_player, room, node_type, topic):
    add_player(loop=True)
    ros.add_node(node_type, config=room)

    with pytest.raises(InputError, match=f"a launch now publishes /classroom/{topic}"):
        ros.spin_for(TIMEOUT_SECONDS)


def test_pause_holds_the_player(ros, add_player, room, box_bag, tmp_path):
    def parse_counted_times(table):
        return [row["time"] for row in parse_csv(table) if row["count"]]

    def read_counted_times():
        return parse_counted_times((tmp_path / "counts.csv").read_text())

    expected = parse_counted_times(run_cli("count", room, "--bag", box_bag))
    player = add_player(rate=8.0, loop=True)  # so that the bag cannot end before the pause
    ros.wait_until(lambda: player.get_message_counts()[0], "the first frame")

    ros.call_service(SetBool, "/classroom/pause", data=True)
    frame_count = player.get_message_counts()[0]
    ros.spin_for(0.5)  # eight periods of the bag

    assert player.get_message_counts()[0] == frame_count
    ros.call_service(SetBool, "/classroom/pause", data=False)
    ros.wait_until(lambda: len(read_counted_times()) > frame_count + len(expected), "another loop")
    times = read_counted_times()
    assert times == (expected * len(times))[: len(times)]


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"bag": ""}, "parameter `bag` is empty"),
        ({"rate": -1.0}, "parameter `rate` is -1.0"),
        ({"counts": "room.yaml"}, "already uses that path"),
        ({"counts": "."}, "cannot be written"),
    ],
)
def test_invalid_player_parameter_is_rejected(
    ros, add_player, monkeypatch, tmp_path, parameters, expected
):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(InputError, match=expected):
        add_player(**parameters)
        ros.spin_for(TIMEOUT_SECONDS)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_failed_write_is_reported_once_and_closes_the_file(ros, add_player):
    add_player(counts="/dev/full")

    with pytest.raises(InputError, match="/dev/full: cannot be written"):
        ros.spin_for(TIMEOUT_SECONDS)

    gc.collect()
    assert "/dev/full" not in {os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()}


def test_manuals_regression_test_passes_and_can_fail(tmp_path):
    manual = "".join(path.read_text() for path in (ROOT_DIRECTORY / "docs").rglob("*.md"))
    (example,) = (c for c in re.findall(r"```python\n(.*?)```", manual, re.S) if '"replay"' in c)
    function_name = re.search(r"def (test_\w+)", example)[1]
    directories = [tmp_path / "unchanged", tmp_path / "changed"]
    for directory in directories:
        directory.mkdir()
        (directory / "example.py").write_text(example)
        bag = write_box_bag(directory / "lecture", ["camera_1"], 10)
        table = run_cli("count", write_single_camera_room(directory), "--bag", bag)
        (directory / "expected.csv").write_text(table)
    write_single_camera_room(directories[1], lines={"door": {"floor": [[9, 8], [9, 9]]}})

    # Concurrently, since two replays of one room must not disturb each other.
    command = [sys.executable, "-c", f"import example; example.{function_name}()"]
    tests = [subprocess.Popen(command, cwd=d, stderr=subprocess.PIPE) for d in directories]
    unchanged_errors, changed_errors = (
        test.communicate(timeout=TIMEOUT_SECONDS)[1] for test in tests
    )

    assert tests[0].returncode == 0, unchanged_errors
    assert changed_errors.endswith(b"AssertionError\n")


def test_bag_recorded_under_one_namespace_replays_under_another(ros, tmp_path, monkeypatch):
    monkeypatch.setattr(record, "install_stop_handlers", threading.Event)
    room = write_single_camera_room(tmp_path, cameras={"camera_1": {"topic": "camera"}})
    FakeCameraDriver(ros, "/east/camera")
    options = {"output": tmp_path / "bag", "duration": 0.5, "namespace": "east"}
    recording = threading.Thread(target=record.record, args=[room], kwargs=options)
    recording.start()
    ros.wait_until(lambda: not recording.is_alive(), "the end of the recording")
    occupancy = ros.subscribe(Occupancy, "/west/classroom/occupancy", LATCHED_HISTORY)

    with start_replay(room, tmp_path / "bag", "--namespace", "west", "--lock-step", "--loop"):
        ros.wait_until(lambda: any(m.status != Occupancy.UNKNOWN for m in occupancy), "a count")
