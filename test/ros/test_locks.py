import json
import os
from contextlib import ExitStack

import pytest
from support.common import save_room
from support.servers import find_free_port

from fisheye_perception.errors import InputError
from fisheye_perception.ros.launch.locks import lock_nodes, lock_ports, lock_replay_topics
from fisheye_perception.ros.launch.plan import plan_building, plan_room
from fisheye_perception.ros.qos import override_environment

ROOM = {"name": "hall", "cameras": {"a": {"topic": "/image"}}}
# No participant is created, and no other test process has this id.
OTHER_DOMAIN = {"ROS_DOMAIN_ID": str(1000 + os.getpid())}


@pytest.fixture
def launch(tmp_path):
    """Takes the locks that a launch of a room would."""
    with ExitStack() as stack:

        def lock_room(raw_config, file_name="room", **options):
            nodes = plan_room(save_room(tmp_path, raw_config, file_name), **options)
            stack.enter_context(lock_nodes(nodes))

        yield lock_room


@pytest.mark.parametrize("is_composed", [False, True])
def test_second_launch_of_a_room_is_refused_by_name(launch, is_composed):
    launch(ROOM)

    with pytest.raises(InputError, match="/hall is already launched"):
        launch(ROOM, "copy", is_composed=is_composed)


def test_building_is_refused_while_one_of_its_rooms_is_launched(launch, tmp_path):
    launch(ROOM)
    nodes = plan_building(save_room(tmp_path, {"rooms": ["room.yaml"]}, "building"))

    with pytest.raises(InputError, match="/hall is already launched"), lock_nodes(nodes):
        pass


def test_building_links_to_the_port_that_a_room_was_moved_to(tmp_path):
    port = find_free_port()
    save_room(tmp_path, ROOM | {"dashboard": {"port": port}})
    building = {"rooms": ["room.yaml"], "dashboard": {"port": port}}
    nodes = plan_building(save_room(tmp_path, building, "building"), namespace="/site")

    with lock_ports(nodes, is_namespaced=True, port_offset=1) as locked_nodes:
        parameters = {node.executable: node.parameters for node in locked_nodes}

    room_port = parameters["dashboard"]["port"]
    assert port < room_port < parameters["totals"]["port"]
    assert json.loads(parameters["totals"]["room_ports"]) == {"hall": room_port}


def test_room_is_launched_in_another_domain_only_with_its_own_history(launch):
    launch(ROOM)

    with override_environment(OTHER_DOMAIN):
        with pytest.raises(InputError, match=r"/hall: .* history .*room\.history\.sqlite"):
            launch(ROOM)
        launch(ROOM | {"history": {"path": "other.sqlite"}})


def test_each_host_of_a_room_is_launched_once(launch):
    room = ROOM | {"host": "east", "cameras": {"a": {"topic": "/image", "host": "west"}}}
    launch(room, host="east")
    launch(room, host="west")

    with pytest.raises(InputError, match="/hall/a is already launched"):
        launch(room, host="west")


def test_replay_avoids_the_topics_of_a_replay_that_has_not_yet_published(tmp_path):
    path = save_room(tmp_path, ROOM)

    with lock_replay_topics(path) as first_topics, lock_replay_topics(path) as second_topics:
        assert (first_topics, second_topics) == (set(), {"/clock", "/hall/activity"})


def test_replay_blocks_no_launch_and_a_later_one_avoids_its_topics(launch, tmp_path):
    path = save_room(tmp_path, ROOM)
    with lock_replay_topics(path):
        launch(ROOM)

    with lock_replay_topics(path) as locked_topics:
        assert locked_topics == {"/hall", "/hall/a"}


def test_room_file_is_launched_once_per_namespace(launch):
    for namespace in ("", "/east", "/west"):
        launch(ROOM | {"history": {"path": "counts.db"}}, namespace=namespace)

    with pytest.raises(InputError, match="/east/hall is already launched"):
        launch(ROOM, namespace="/east")


def test_dashboard_skips_a_locked_port_only_under_a_namespace(tmp_path):
    port = find_free_port()
    nodes = plan_room(save_room(tmp_path, ROOM | {"dashboard": {"port": port}}))

    with ExitStack() as stack:
        launches = [stack.enter_context(lock_ports(nodes, flag)) for flag in (False, False, True)]

    first_port, second_port, third_port = (specs[-1].parameters["port"] for specs in launches)
    assert first_port == second_port == port < third_port


def test_second_bacnet_server_needs_a_port_offset(tmp_path):
    bacnet = {"address": f"192.0.2.5:{find_free_port()}"}  # nothing binds it
    nodes = plan_room(save_room(tmp_path, ROOM | {"dashboard": False, "bacnet": bacnet}))

    with lock_ports(nodes, True):
        with (
            pytest.raises(InputError, match=r"BACnet on 192\.0\.2\.5.*port_offset"),
            lock_ports(nodes, True),
        ):
            pass
        with lock_ports(nodes, True, port_offset=10) as specs:
            assert specs[-1].parameters["port_offset"] == 10


def test_port_offset_beyond_the_last_port_is_refused(tmp_path):
    nodes = plan_room(save_room(tmp_path, ROOM))

    with pytest.raises(InputError, match="the port is 68484"), lock_ports(nodes, False, 60000):
        pass
