"""A served room with its real threads. Its steady clock stands still unless a test moves it."""

import socket
from contextlib import ExitStack, closing

import pytest
from support.common import run_cli, wait_until
from support.dashboards import make_shape
from support.servers import find_free_port
from support.serving import ScriptedBackend, save_still_room

from fisheye_perception.detection.backends.base import LoadedModel
from fisheye_perception.errors import InputError
from fisheye_perception.faults import FaultCode
from fisheye_perception.history.database import HistoryReader
from fisheye_perception.integrations.worker import OutputWorker
from fisheye_perception.live.pause import PauseMarker
from fisheye_perception.serve import models, runner
from fisheye_perception.serve import room as room_module
from fisheye_perception.serve.room import ServedRoom
from fisheye_perception.timing import ExponentialBackoff

TOKEN = "a token for tests"


class IdleWorker(OutputWorker):
    def __init__(self):
        super().__init__("idle", ExponentialBackoff(60, 60))

    def _serve(self):
        self._faults = []


class Site:
    """Starts rooms that share a pool. Each room's backend and MQTT worker are by its name."""

    def __init__(self, directory, stack, monkeypatch):
        self.directory = directory
        self.now = 0.0
        self.backends = {}
        self.workers = {}
        self._stack = stack
        monkeypatch.setattr(models, "get_cpu_count", lambda: 1)
        monkeypatch.setattr(models, "MIN_SLOT_COUNT", 1)
        self._pool = models.ModelPool(2)
        monkeypatch.setattr(self._pool, "get_model", self._get_model)
        monkeypatch.setattr(room_module, "create_output_worker", self._create_worker)
        monkeypatch.setattr(runner, "POLL_INTERVAL_SECONDS", 0.02)

    def create_room(self, name="lab", **keys):
        path = save_still_room(self.directory, name, **keys)
        return ServedRoom(path, self._pool, self._stack, clock=lambda: self.now)

    def start_room(self, room):
        room.start()
        self._stack.callback(room.stop)
        self._stack.callback(self.backends[room.name].may_run.set)

    def start_counting(self, name="lab", **keys):
        room = self.create_room(name, **keys)
        self.start_room(room)
        wait_until(lambda: room.get_occupancy().count == 1)
        return room

    def stall_model(self, name="lab"):
        self.backends[name].may_run.clear()
        wait_until(lambda: self.backends[name].is_blocked)

    def _get_model(self, room):
        backend = self.backends[room.name] = ScriptedBackend()
        return LoadedModel(lambda: backend)

    def _create_worker(self, room, protocol):
        return self.workers.setdefault(room.name, IdleWorker()) if protocol == "mqtt" else None


@pytest.fixture
def site(tmp_path, monkeypatch):
    with ExitStack() as stack:
        yield Site(tmp_path, stack, monkeypatch)


def start_with_dashboard(site, port=None):
    room = site.start_counting(dashboard={"port": port or find_free_port(), "token": TOKEN})
    client = room.app.test_client()
    client.environ_base["HTTP_AUTHORIZATION"] = f"Bearer {TOKEN}"
    return room, client


def list_fault_codes(room):
    return [fault.code for fault in room.get_faults()]


def test_stalled_pipeline_is_unknown_in_every_output_until_it_recovers(site):
    room, client = start_with_dashboard(site)
    site.stall_model()

    site.now += 4
    client.get("/api/state")  # requests the diagnostics
    room.poll()

    state = client.get("/api/state").json
    assert (state["status"], state["count"]) == ("UNKNOWN", None)
    assert "counting has stalled" in state["fault_messages"][0]
    assert site.workers["lab"].readings[0].values["status"] == "UNKNOWN"
    assert not room.is_running()
    site.backends["lab"].may_run.set()
    wait_until(lambda: site.workers["lab"].readings[0].values["count"] == 1 and room.is_running())


def test_stalled_rooms_do_not_keep_another_from_counting(site):
    site.start_counting("lab")
    site.stall_model("lab")

    assert site.start_counting("hall").is_running()


def test_failed_pipeline_is_unknown_and_restarts(site, caplog):
    room = site.start_counting()

    site.backends["lab"].error = RuntimeError("cannot read rtsp://admin:hunter2@camera/main")

    wait_until(lambda: FaultCode.PIPELINE_STOPPED in list_fault_codes(room))
    wait_until(lambda: "RuntimeError" in caplog.text)
    assert site.workers["lab"].readings[0].values["count"] is None
    assert "hunter2" not in caplog.text
    site.backends["lab"].error = None
    wait_until(lambda: room.get_occupancy().count == 1)


def test_stop_writes_the_history_of_a_stalled_pipeline(site, monkeypatch):
    monkeypatch.setattr(runner, "STOP_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(
        "fisheye_perception.history.recorder.HistoryRecorder.flush_if_due", lambda *_: None
    )
    room = site.start_counting()
    site.stall_model()

    room.stop()

    with closing(HistoryReader(site.directory / "lab.history.sqlite")) as reader:
        assert max(row.peak for row in reader.read_counts(0, 2**32, 60)) == 1
    assert not site.workers["lab"].is_alive()


def test_dashboard_serves_images_and_its_edits_reach_the_outputs(site):
    _, client = start_with_dashboard(site)
    square = [[0.1, 0.1], [0.9, 0.1], [0.9, 0.9], [0.1, 0.9]]
    change = {"before": None, "after": make_shape("all", camera="door", points=square)}

    response = client.post("/api/layout", json={"changes": [change]})

    assert response.status_code == 200, response.json
    worker = site.workers["lab"]
    wait_until(lambda: [r.values["count"] for r in worker.readings if r.name == "all"] == [1])
    wait_until(lambda: client.get("/api/image?camera=door").mimetype == "image/jpeg")


def test_dashboard_port_in_use_is_retried_while_the_room_counts(site, caplog):
    port = find_free_port()
    with socket.create_server(("127.0.0.1", port)):
        room, _ = start_with_dashboard(site, port)
        room.poll()
        assert "the dashboard cannot listen" in caplog.text

    room.poll()

    socket.create_connection(("127.0.0.1", port)).close()


def test_pause_command_stops_a_running_room_until_resume(site):
    room = site.start_counting()
    path = site.directory / "lab.yaml"

    assert run_cli("pause", path) == "lab: paused\n"

    assert (room.get_occupancy().paused, room.get_occupancy().count) == (True, None)
    assert run_cli("resume", path) == "lab: resumed\n"
    wait_until(lambda: room.get_occupancy().count == 1)


def test_room_that_is_paused_before_its_start_starts_paused(site):
    room = site.create_room()
    assert "not running" in run_cli("pause", site.directory / "lab.yaml")

    site.start_room(room)

    wait_until(lambda: room.get_occupancy().paused)


def test_pause_that_is_stored_while_the_room_starts_is_kept(site, monkeypatch):
    room = site.create_room()
    marker = PauseMarker(site.directory / "lab.yaml", "lab")
    monkeypatch.setattr(runner.RoomService, "start", lambda *_: marker.store(True))

    site.start_room(room)

    wait_until(lambda: room.get_occupancy().count == 1)
    assert marker.exists()


def test_second_instance_of_a_room_is_refused(site):
    site.create_room()

    with pytest.raises(InputError, match="/lab is already launched"):
        site.create_room()


def test_second_writer_of_a_history_is_refused(site):
    site.create_room("lab")

    with pytest.raises(InputError, match="writes the history"):
        site.create_room("hall", history={"path": "lab.history.sqlite"})


def test_recording_feeds_no_history_by_default(site, caplog):
    site.start_counting(recordings_as_live=False).stop()

    assert "recordings_as_live: true" in caplog.text
    assert not list(site.directory.glob("*.sqlite"))
