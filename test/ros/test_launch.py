"""What only real processes can show: start-up, respawn, secrets in logs, and shutdown."""

import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import psutil
import yaml
from rcl_interfaces.srv import GetParameters, ListParameters
from rclpy.qos import ReliabilityPolicy
from sensor_msgs.msg import CompressedImage
from std_msgs.msg import UInt32
from std_srvs.srv import SetBool
from support.common import (
    ROOT_DIRECTORY,
    get_true_count,
    make_still_camera_config,
    read_demo_images,
    save_room,
)
from support.dashboards import send_request
from support.ros import LATCHED_HISTORY, TIMEOUT_SECONDS, RosTestHarness, get_timestamp
from support.ros_rooms import (
    DOOR_LINE,
    FakeDetector,
    save_test_room,
    wait_for_status,
)
from support.servers import (
    PASSWORD,
    find_free_port,
    make_rtsp_url,
    needs_mediamtx,
    serve_rtsp_camera,
)

from fisheye_perception.faults import FaultCode
from fisheye_perception.msg import (
    Activity,
    BuildingOccupancy,
    Occupancy,
    PersonArray,
    RotatedBoxArray,
)
from fisheye_perception.ros.process import STATE_FILE_VARIABLE
from fisheye_perception.ros.transport import MAX_PROCESS_COUNT


def kill_node(ros, launch, executable, namespace):
    process = ros.wait_until(lambda: launch.find_node_process(executable, namespace), executable)
    process.kill()
    ros.wait_until(lambda: not process.is_running(), f"the exit of {executable}")


def query_history(directory, query):
    with closing(sqlite3.connect(directory / "room.history.sqlite")) as database:
        return database.execute(query).fetchone()


def test_demo_counts_correctly_and_exits_cleanly(ros):
    def is_exact(message):
        return message.count == get_true_count(get_timestamp(message) - start_time.double_value)

    occupancy = ros.subscribe(Occupancy, "/classroom/occupancy", LATCHED_HISTORY)
    launch = ros.launch()
    ros.wait_until(lambda: len(ros.statuses) == 11, "every node's diagnostics")
    service = "/classroom/camera_1/driver/get_parameters"
    (start_time,) = ros.call_service(GetParameters, service, names=["start_time"]).values

    # A loaded machine drops frames, so the mean error is bounded only by the offline tests.
    ros.wait_until(lambda: sum(map(is_exact, occupancy)) >= 5, "five exact counts")
    processes = launch.get_node_processes()
    exit_status = launch.interrupt()

    assert (exit_status, len(processes)) == (0, 11)
    assert launch.read_output().count("finished cleanly") == 11
    assert not re.search("Traceback|ERROR", launch.read_output())
    assert wait_for_status(ros, occupancy, Occupancy.UNKNOWN).count == -1


def test_second_launch_is_refused_and_a_pause_outlasts_a_killed_launch(ros, tmp_path):
    overrides = {"qos_overrides./room/poses.publisher.reliability": "best_effort", "live": False}
    params_file = tmp_path / "parameters.yaml"
    params_file.write_text(yaml.safe_dump({"/**": {"ros__parameters": overrides}}))
    counts = ros.subscribe(UInt32, "/room/count")
    cameras = {"a": make_still_camera_config(tmp_path)}
    config = save_test_room(tmp_path, cameras, recordings_as_live=True)
    launch_room = partial(ros.launch, config=config, composed="true", params_file=params_file)
    first_launch = launch_room()
    ros.wait_until(lambda: counts and counts[-1].data, "a count")
    (info,) = ros.wait_until(lambda: ros.node.get_publishers_info_by_topic("/room/poses"))
    assert info.qos_profile.reliability == ReliabilityPolicy.BEST_EFFORT
    assert not list(tmp_path.glob("*.sqlite"))  # the file overrides the launch's `live`

    ros.call_service(SetBool, "/room/pause", data=True)
    second_launch = launch_room()
    assert second_launch.process.wait(TIMEOUT_SECONDS) != 0
    assert "/room is already launched" in second_launch.read_output()

    (process,) = first_launch.get_node_processes()
    state_directory = Path(process.environ()[STATE_FILE_VARIABLE]).parent
    first_launch.process.kill()
    ros.wait_until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
    shutil.rmtree(state_directory)  # which a killed launch cannot do
    kill_time = time.time()
    images = ros.subscribe(CompressedImage, "/room/a/image_raw/compressed")
    activity = ros.subscribe(Activity, "/room/activity", LATCHED_HISTORY)

    launch_room()

    ros.wait_until(lambda: activity and get_timestamp(activity[-1].occupancy) > kill_time)
    assert (activity[-1].paused, images) == (True, [])
    ros.call_service(SetBool, "/room/pause", data=False)
    ros.wait_until(lambda: images, "an image")


def test_invalid_room_gives_one_error_and_starts_nothing(ros, tmp_path):
    launch = ros.launch(config=save_test_room(tmp_path, {"door": {"sorce": "a.mp4"}}))

    assert launch.process.wait(TIMEOUT_SECONDS) != 0
    assert launch.read_output().count("cameras.door.sorce: unknown key") == 1
    assert not re.search("Traceback|process started", launch.read_output())


def test_respawned_nodes_keep_totals_and_the_pause_and_use_new_ids(ros, tmp_path):
    def is_history_current():
        query = "SELECT sum(inward + outward) FROM crossings"
        with suppress(sqlite3.OperationalError):  # the writer's thread has not created it yet
            return query_history(tmp_path, query) == (source.get_crossing_count(),)
        return False

    source = FakeDetector(ros)
    people = ros.subscribe(PersonArray, "/room/people")
    tracks = ros.subscribe(RotatedBoxArray, "/room/a/tracks")
    launch = ros.launch(config=save_test_room(tmp_path, rate=10, lines=DOOR_LINE))
    source.wait_until_counted()
    save_test_room(tmp_path, name="edited", rate=10, lines=DOOR_LINE)  # for the next launch only

    for executable, namespace in [("fusion", "/room"), ("tracker", "/room/a")]:
        source.cross_line()
        ros.wait_until(is_history_current, "the saved crossing")
        kill_node(ros, launch, executable, namespace)
    source.cross_line()

    assert source.get_crossing_count() == 3
    assert tracks[-1].boxes[0].track_id > 10**7
    assert people[-1].people[0].id > 10**7
    ros.call_service(SetBool, "/room/pause", data=True)
    ros.wait_until(lambda: source.activity[-1].paused, "the pause")
    kill_node(ros, launch, "fusion", "/room")
    source.activity.clear()
    ros.wait_until(lambda: ros.statuses["/room/fusion"].values[2].value == "2", "two restarts")
    ros.wait_until(lambda: source.activity, "the restarted fusion's status")
    assert {(m.paused, m.occupancy.count) for m in source.activity} == {(True, -1)}
    assert launch.interrupt() == 0
    assert query_history(tmp_path, "PRAGMA integrity_check") == ("ok",)
    assert query_history(tmp_path, "SELECT sum(inward + outward) FROM crossings") == (3,)
    assert query_history(tmp_path, "SELECT max(peak) FROM counts") == (1,)


def test_counting_continues_with_the_broker_down_and_the_disk_full(ros, tmp_path):
    source = FakeDetector(ros)
    mqtt = {"broker": f"mqtt://127.0.0.1:{find_free_port()}"}
    launch = ros.launch(config=save_test_room(tmp_path, rate=10, lines=DOOR_LINE, mqtt=mqtt))
    source.wait_until_counted()
    fusion = launch.find_node_process("fusion", "/room")

    fusion.rlimit(psutil.RLIMIT_FSIZE, (6000, psutil.RLIM_INFINITY))  # the totals' file fits
    source.cross_line()
    ros.wait_for_fault(FaultCode.HISTORY_ERROR)
    ros.wait_for_fault(FaultCode.OUTPUT_ERROR)
    source.cross_line()
    fusion.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)

    ros.wait_until(lambda: query_history(tmp_path, "SELECT inward, outward FROM totals") == (1, 1))
    assert fusion.is_running()


def test_detector_respawns_and_a_driver_does_once_its_source_is_back(ros, tmp_path):
    def wait_for_new_count():
        now = time.time()
        ros.wait_until(lambda: any(m.count > 0 and get_timestamp(m) > now for m in occupancy))

    occupancy = ros.subscribe(Occupancy, "/room/occupancy", LATCHED_HISTORY)
    camera = make_still_camera_config(tmp_path)
    (source := tmp_path / "a.jpg").symlink_to(camera["source"])
    launch = ros.launch(config=save_test_room(tmp_path, {"a": camera | {"source": str(source)}}))
    wait_for_new_count()

    kill_node(ros, launch, "detector", "/room/a")
    wait_for_new_count()
    source.unlink()
    kill_node(ros, launch, "camera_driver", "/room/a")
    ros.wait_until(lambda: "a.jpg: no such file" in launch.read_output(), "the driver's error")
    source.symlink_to(camera["source"])

    wait_for_new_count()
    assert 0 not in [message.count for message in occupancy]


@needs_mediamtx
def test_rtsp_camera_may_start_late_and_restart_and_its_password_stays_secret(ros, tmp_path):
    port, dashboard_port = find_free_port(), find_free_port()
    images = read_demo_images("camera_1", 40)
    cameras = {"door": {"source": make_rtsp_url(port)}}
    occupancy = ros.subscribe(Occupancy, "/room/occupancy", LATCHED_HISTORY)
    launch = ros.launch(
        config=save_test_room(tmp_path, cameras, dashboard={"port": dashboard_port})
    )
    ros.wait_until(lambda: "refused" in ros.wait_for_fault(FaultCode.SOURCE_ERROR).message)
    fault = ros.wait_for_fault(FaultCode.SOURCE_ERROR, "door")
    assert "127.0.0.1" not in fault.message

    for _ in range(2):
        wait_for_status(ros, occupancy, Occupancy.UNKNOWN)
        with serve_rtsp_camera(tmp_path, port, lambda now: images[round(now * 4) % len(images)]):
            ros.wait_until(lambda: occupancy[-1].count > 0, "a count")

    ros.wait_until(lambda: "/room/dashboard" in ros.statuses, "the dashboard")
    commands = [process.cmdline() for process in launch.get_node_processes()]
    names = ros.call_service(ListParameters, "/room/door/driver/list_parameters").result.names
    parameters = ros.call_service(GetParameters, "/room/door/driver/get_parameters", names=names)
    paths = ("/", "/api/state", "/api/layout", "/metrics")
    pages = [send_request(dashboard_port, path) for path in paths]
    assert {status for status, _ in pages} == {200}
    outputs = launch.read_logs(), fault, ros.statuses, commands, parameters, pages
    assert PASSWORD not in str(outputs)
    (token,) = ros.wait_until(lambda: set(re.findall(r"/#token=(\w+)\n", launch.read_output())))
    request = dashboard_port, "/api/layout", {"changes": []}
    assert send_request(*request)[0] == 401
    assert send_request(*request, Authorization=f"Bearer {token}")[0] == 200
    assert launch.read_logs().count(token) == launch.read_output().count(token)  # in no log file
    assert token not in str(outputs[1:])


def test_building_shares_a_detector_and_names_missing_rooms(ros, tmp_path):
    rooms = {
        "lab": {"cameras": {"a": make_still_camera_config(tmp_path)}},
        "hall": {"cameras": {"a": make_still_camera_config(tmp_path, "camera_2")}},
        "cellar": {"cameras": {"a": {"source": "none.mp4"}}},
        "attic": {"camras": {}},
    }
    for name, room in rooms.items():
        save_room(tmp_path, room | {"name": name, "dashboard": False, "rate": 1}, name)
    building = {"rooms": [f"{name}.yaml" for name in rooms], "shared_detector": True}
    building["dashboard"] = {"port": (port := find_free_port())}
    totals = ros.subscribe(BuildingOccupancy, "/building/occupancy", LATCHED_HISTORY)

    launch = ros.launch(file="building.launch.py", config=save_room(tmp_path, building, "building"))

    ros.wait_until(lambda: totals and sum(room.count > 0 for room in totals[-1].rooms) == 2)
    total = totals[-1]
    counts = {room.name: room.count for room in total.rooms}
    assert total.missing_rooms == ["cellar", str(tmp_path / "attic.yaml")]
    assert (total.status, total.count) == (total.DEGRADED, counts["lab"] + counts["hall"])
    assert send_request(port, "/api/occupancy")[1]["missing_rooms"] == ["cellar", "attic.yaml"]
    assert len(launch.get_node_processes()) == 2 * 3 + 2
    assert all(cause in launch.read_output() for cause in ("camras: unknown key", "none.mp4"))
    assert (launch.interrupt(), "Traceback" in launch.read_output()) == (0, False)
    assert wait_for_status(ros, totals, BuildingOccupancy.UNKNOWN).count == -1


def test_nodes_connect_beyond_the_process_limit(tmp_path):
    script = [sys.executable, ROOT_DIRECTORY / "scripts/fusion"]
    command = [*script, "--ros-args", "-p", f"config:={save_test_room(tmp_path)}"]
    first_port = 7410 + 250 * int(os.environ["ROS_DOMAIN_ID"])
    with ExitStack() as stack:
        for port in range(first_port, first_port + 2 * MAX_PROCESS_COUNT):  # two per participant
            with suppress(OSError):
                stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
        fusion = stack.enter_context(subprocess.Popen(command))
        stack.callback(fusion.send_signal, signal.SIGTERM)
        stack.enter_context(RosTestHarness()).wait_for_fault(FaultCode.CAMERA_MISSING)

    assert fusion.returncode == 0
