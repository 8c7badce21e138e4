"""Times the features around the pipeline at two sizes: `./run python bench/features.py [NAME...]`.

All inputs are simulated. Each `prepare_*` function creates an input, and yields named jobs.
"""

import asyncio
import io
import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, redirect_stdout
from functools import partial
from http.client import HTTPConnection
from itertools import count, cycle, islice
from pathlib import Path
from unittest.mock import Mock

import cv2
import cyclopts
import numpy as np
from comparison import DEFAULT_SCALES

from fisheye_perception.bags import messages
from fisheye_perception.bags.reader import BagReader
from fisheye_perception.bags.writer import BagWriter
from fisheye_perception.benchmark.timer import Benchmark, run_benchmarks
from fisheye_perception.benchmark.workload import encode_scaled_jpeg, find_demo_config
from fisheye_perception.cli.main import COMMANDS, run_command
from fisheye_perception.config.editor import write_room_config
from fisheye_perception.config.loader import load_room_config, read_yaml
from fisheye_perception.config.outputs import MqttConfig
from fisheye_perception.dashboard import editor, state
from fisheye_perception.dashboard.app import DashboardApp
from fisheye_perception.dashboard.server import DashboardServer
from fisheye_perception.datasets.box_file import BoxFrame, read_box_file, write_box_file
from fisheye_perception.datasets.clips import read_clips
from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.detection.image_faults import ImageFaultDetector
from fisheye_perception.geometry.boxes import compute_corners
from fisheye_perception.history import database, hourly_cache
from fisheye_perception.history.recorder import HistoryRecorder
from fisheye_perception.integrations.bacnet import RoomDevice, _Device
from fisheye_perception.integrations.mqtt import MqttSession, RoomTopics
from fisheye_perception.integrations.worker import ReadingBuilder
from fisheye_perception.io.frame import sample_frames
from fisheye_perception.io.image_codec import decode_downscaled, encode_jpeg
from fisheye_perception.io.sources import open_camera
from fisheye_perception.runtime import configure_process
from fisheye_perception.simulation.synthetic_tracks import generate_detections, generate_tracks
from fisheye_perception.types import LineTotals, Occupancy, Status, ZoneState

ZONE_COUNT = 6  # at scale 1, as are the next four
LINE_COUNT = 2
PERSON_COUNT = 16
CLIENT_COUNT = 5
HISTORY_DAYS = 36.5
FRAME_COUNT = 100
TOKEN = "benchmark"

type Jobs = Iterator[tuple[str, Callable[[], object]]]


class Site:
    """The demo's cameras, with `scale` times the usual zones, lines and people."""

    def __init__(self, directory: Path, scale: int) -> None:
        self.directory = directory
        self.scale = scale
        self.rng = np.random.default_rng(scale)
        self.path = directory / "room.yaml"
        angles = np.linspace(0, 2 * np.pi, 8, endpoint=False)
        octagon = np.c_[np.cos(angles), np.sin(angles)]
        raw_config = {"name": "room", "cameras": read_yaml(find_demo_config())["cameras"]}
        raw_config["history"] = {"days": HISTORY_DAYS * scale}
        for key, shape_count, points in (("zones", ZONE_COUNT, 8), ("lines", LINE_COUNT, 2)):
            shapes = (self.rng.uniform(1, 7, (shape_count * scale, 1, 2)) + octagon[:points]).round(
                2
            )
            raw_config[key] = {f"{key} {i}": {"floor": s} for i, s in enumerate(shapes.tolist())}
        write_room_config(self.path, raw_config, "For a benchmark.")
        self.room = load_room_config(self.path)

    def generate_occupancies(self) -> list[Occupancy]:
        """Return FRAME_COUNT results, in each of which about a tenth of the counts change."""
        shape = FRAME_COUNT, len(self.room.zones)
        counts = ((self.rng.random(shape) < 0.1).cumsum(0) % 4).tolist()
        lines = tuple(map(LineTotals, self.room.lines))
        zones = (tuple(map(ZoneState, self.room.zones, row)) for row in counts)
        cameras = tuple(self.room.cameras)
        return [
            Occupancy(index / 2, Status.OK, PERSON_COUNT * self.scale, cameras, states, lines)
            for index, states in enumerate(zones)
        ]

    def make_command_job(self, template: str) -> Callable[[], None]:
        """Return a job that runs a command in this process. `{0}` is the directory."""

        def run() -> None:
            try:
                with redirect_stdout(io.StringIO()):
                    run_command([word.format(self.directory) for word in template.split()])
            except SystemExit as exit_request:
                if exit_request.code:
                    raise

        return run


def prepare_history(site: Site) -> Jobs:
    """Fill a history, whose days and zones both grow with the scale."""
    now = int(time.time())
    minutes = range(now // 60 * 60 - round(HISTORY_DAYS * site.scale * 86400), now, 60)
    room = site.room
    write_report = site.make_command_job("report {0}/room.yaml -o {0}/report.html")
    with closing(database.open_for_writing(Path(room.history.path))) as connection:
        with connection:
            fill_history(connection, minutes, ["", *room.zones], list(room.lines))
        yield "report, without the hourly cache", write_report
        with connection:
            hourly_cache.create_cache(connection, database.COUNT_COLUMNS)
            while hourly_cache.fill_cache(connection, now // 3600 * 3600):
                pass
    yield "report", write_report
    yield "report, hourly CSV", site.make_command_job("report {0}/room.yaml -o {0}/a.csv --step 1h")
    for name in state.TIME_RANGES:
        read_series = state.read_history_series.__wrapped__
        yield f"dashboard's {name}", partial(read_series, room.history, room.rate, name, now)
    occupancies = site.generate_occupancies()
    positions = site.rng.uniform(0, 10, (FRAME_COUNT, PERSON_COUNT * site.scale, 2))

    def record_samples() -> None:
        recorder = HistoryRecorder(room)
        for occupancy, points in zip(occupancies, positions, strict=True):
            recorder.update(now + occupancy.timestamp, occupancy, points)
        recorder.close(now + FRAME_COUNT)

    yield f"record {FRAME_COUNT} results", record_samples


def fill_history(
    connection: sqlite3.Connection, minutes: range, zones: list[str], lines: list[str]
) -> None:
    """Insert rows for a room that is busy for a third of each day."""
    parameters = {"zones": json.dumps(sorted(zones)), "lines": json.dumps(sorted(lines))}
    prefix = f"""
        WITH RECURSIVE times(minute) AS (VALUES ({minutes[0]})
            UNION ALL SELECT minute + 60 FROM times WHERE minute < {minutes[-1]}),
        samples AS (SELECT minute, minute % 86400 < 28800 AS busy FROM times),
        cells(cell) AS (VALUES (0) UNION ALL SELECT cell + 1 FROM cells WHERE cell < 199)"""
    for statement in (
        """counts SELECT minute, value, 60, 0, busy * 41.7, busy * (random() & 255) * 0.7,
            busy * (random() & 7), busy, busy * 30.5 FROM samples CROSS JOIN json_each(:zones)""",
        """crossings SELECT minute, value, 1, random() & 1
            FROM samples CROSS JOIN json_each(:lines) WHERE busy AND minute % 300 = 0""",
        """heat SELECT minute, cell / 20 * 0.5, cell % 20 * 0.5, random() & 255
            FROM samples CROSS JOIN cells WHERE busy AND minute % 3600 = 0""",
    ):
        connection.execute(f"{prefix} INSERT INTO {statement}", parameters)


def prepare_dashboard(site: Site) -> Jobs:
    """Request the server on loopback. The times include those of the clients."""
    cache = state.TopicCache(lambda: None, clock=lambda: 0)
    app = DashboardApp(site.path, cycle(site.generate_occupancies()).__next__, cache, "", TOKEN)
    server = DashboardServer(app, "127.0.0.1", 0)
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
    cache.request_topic(("people", ""), 0)
    people = site.rng.uniform(0, 10, (PERSON_COUNT * site.scale, 3)).round(2).tolist()
    cache.store_value(("people", ""), people)

    def request_path(path: str, request_count: int = 1, body: object = None) -> None:
        with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
            for _ in range(request_count):
                connection.request(
                    "POST" if body else "GET", path, body and json.dumps(body), headers
                )
                response = connection.getresponse()
                content = response.read()
                assert response.status == 200, content

    def run_clients(path: str) -> None:
        with ThreadPoolExecutor(client_count := CLIENT_COUNT * site.scale) as executor:
            list(executor.map(request_path, [path] * client_count, [20] * client_count))

    for path in ("/api/state", "/metrics"):
        yield f"{path}, 20 times per client", partial(run_clients, path)
    shape = editor.list_shapes(site.room)[0].model_dump()
    edits = cycle([(shape, shape | {"capacity": 3}), (shape | {"capacity": 3}, shape)])

    def save_change() -> None:
        before, after = next(edits)
        request_path("/api/layout", body={"changes": [{"before": before, "after": after}]})

    yield "editor's warnings", partial(request_path, "/api/warnings", body={"changes": []})
    yield "editor's save", save_change
    yield "load the room file", partial(load_room_config, site.path)
    server.close()


def prepare_outputs(site: Site) -> Jobs:
    """Update MQTT's session and BACnet's objects, without a network."""
    occupancies = site.generate_occupancies()
    builder = ReadingBuilder()
    client = Mock(want_write=lambda: False, publish=lambda *_, **__: None)
    session = MqttSession(client, RoomTopics(MqttConfig(broker="mqtt://localhost"), "room"), 0)

    def update_mqtt() -> None:
        for occupancy in occupancies:
            session.update(builder.update(site.room, occupancy), occupancy.timestamp)

    async def update_bacnet(result_count: int) -> None:
        device_object = _Device(objectIdentifier=("device", 1), objectName="room")
        device = RoomDevice.from_object_list([device_object])
        for occupancy in occupancies[:result_count]:
            device.set_readings(builder.update(site.room, occupancy))

    yield f"MQTT, {FRAME_COUNT} results", update_mqtt
    yield "BACnet, start", lambda: asyncio.run(update_bacnet(1))
    yield f"BACnet, {FRAME_COUNT} results", lambda: asyncio.run(update_bacnet(FRAME_COUNT))


def prepare_boxes(site: Site, person_count: int, frame_count: int) -> Jobs:
    """Write box files and YOLO labels of a walking crowd."""
    frame_sets = generate_tracks(site.room, person_count, frame_count, site.room.rate)
    name = next(iter(site.room.cameras))
    sequences = {c: [s.observations[c].boxes for s in frame_sets] for c in site.room.cameras}
    sequences["detections"] = generate_detections(frame_sets, name)
    for key, sequence in sequences.items():
        frames = [BoxFrame(index, f"{index}.jpg", boxes) for index, boxes in enumerate(sequence)]
        write_box_file(site.directory / f"{key}.json", frames)
    yield "write a box file", partial(write_box_file, site.directory / "copy.json", frames)
    yield "read a box file", partial(read_box_file, site.directory / "detections.json")
    jpeg = encode_jpeg(np.zeros((64, 64, 3), np.uint8))
    for directory in ("labels", "images"):
        (site.directory / "yolo" / directory).mkdir(parents=True)
    for index, boxes in enumerate(sequences[name]):
        (site.directory / f"yolo/images/{index}.jpg").write_bytes(jpeg)
        corners = (compute_corners(boxes.xywha) / boxes.image_size).reshape(-1, 8)
        np.savetxt(site.directory / f"yolo/labels/{index}.txt", corners, "0" + " %.5f" * 8)
    yield "read YOLO-OBB", partial(read_clips, site.directory / "yolo")
    for command in ("repp", "track"):
        yield (
            command,
            site.make_command_job(f"{command} {{0}}/detections.json --fps 2 -o {{0}}/t.json"),
        )
    for command in ("eval detect", "eval track"):
        yield command, site.make_command_job(f"{command} {{0}}/{name}.json {{0}}/t.json")
    inputs = " ".join(f"{camera}={{0}}/{camera}.json" for camera in site.room.cameras)
    yield "fuse", site.make_command_job(f"fuse {{0}}/room.yaml {inputs} --fps 2 -o {{0}}/fused")


def prepare_bags(site: Site) -> Jobs:
    """Record one camera: a crowd that grows with the scale, or images that do."""
    name = next(iter(site.room.cameras))
    frame_sets = generate_tracks(site.room, PERSON_COUNT * site.scale, FRAME_COUNT, site.room.rate)
    side = round(1024 * site.scale**0.5)
    jpeg = encode_jpeg(cv2.resize(site.rng.integers(0, 255, (128, 128, 3), np.uint8), (side, side)))
    contents = {
        "detections": (messages.BOX_ARRAY_TYPE, messages.serialize_boxes),
        "image_raw/compressed": (messages.COMPRESSED_IMAGE_TYPE, messages.serialize_jpeg),
    }
    paths: list[Path] = []

    def write_bag(storage: str, topic: str) -> None:
        paths.append(Path(tempfile.mkdtemp(dir=site.directory), "bag"))
        message_type, serialize = contents[topic]
        with closing(BagWriter(paths[-1], storage)) as bag:
            for item in frame_sets:
                content = item.observations[name].boxes if topic == "detections" else jpeg
                data = serialize(1 + item.timestamp, name, content)
                bag.write(f"/room/{name}/{topic}", message_type, data, time.time_ns())

    def read_bag() -> None:
        for message in BagReader(paths[-1], site.room).read_messages():
            message.frame.load()

    for storage in ("mcap", "sqlite3"):
        for topic in contents:
            yield f"write {storage}, {topic}", partial(write_bag, storage, topic)
            yield f"read {storage}, {topic}", read_bag


def prepare_image_faults(site: Site) -> Jobs:
    """Check the demo's first camera, with pixels that grow with the scale, as a detector does."""
    demo = load_room_config(find_demo_config())
    frames = sample_frames(open_camera(demo, next(iter(demo.cameras))).read_frames(), demo.rate)
    jpegs = [encode_scaled_jpeg(frame, site.scale) for frame in islice(frames, FRAME_COUNT)]
    pyramids = [ImagePyramid(decode_downscaled(jpeg, 700)[0]) for jpeg in jpegs]
    for pyramid in pyramids:
        pyramid.get_thumbnail()  # which the detector needs anyway
    detector = ImageFaultDetector(60)
    detector.reset_displacement(is_enabled=True)
    timestamps = count(0, 1 / demo.rate)

    def check_images() -> None:
        for pyramid in pyramids:
            detector.update(next(timestamps), pyramid)

    yield f"{len(pyramids)} images", check_images


def prepare_starts(site: Site) -> Jobs:
    """Start a process for each command's help, which imports its module."""
    for command in [*COMMANDS, "eval detect"] if site.scale == 1 else []:
        arguments = [sys.executable, "-m", "fisheye_perception.cli", *command.split(), "--help"]
        yield command, partial(subprocess.run, arguments, capture_output=True, check=True)


FEATURES: dict[str, Callable[[Site], Jobs]] = {
    "history": prepare_history,
    "dashboard": prepare_dashboard,
    "outputs": prepare_outputs,
    "crowds": lambda site: prepare_boxes(site, PERSON_COUNT * site.scale, FRAME_COUNT),
    "clips": lambda site: prepare_boxes(site, PERSON_COUNT, FRAME_COUNT * site.scale),
    "bags": prepare_bags,
    "faults": prepare_image_faults,
    "starts": prepare_starts,
}


def time_features(*names: str, scales: tuple[int, ...] = DEFAULT_SCALES, rounds: int = 3) -> None:
    """Print each job's CPU milliseconds at each scale. The history takes 2.5 GB at scale 10."""
    for name in names or FEATURES:
        times: dict[str, list[float]] = {}
        for scale in scales:
            with tempfile.TemporaryDirectory() as directory:
                for label, job in FEATURES[name](Site(Path(directory), scale)):
                    result = run_benchmarks({label: Benchmark(job, 1)}, rounds)[label]
                    times.setdefault(label, []).append(result.cpu_ms)
        for label, values in times.items():
            print(f"{name:10}{label:40}", *(f"{value:10.1f}" for value in values), flush=True)


if __name__ == "__main__":
    configure_process()
    cyclopts.run(time_features)
