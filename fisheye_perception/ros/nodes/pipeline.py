"""The pipeline node: a whole room in one process, from its cameras or from a bag."""

import math
import time
from collections.abc import Generator
from contextlib import ExitStack, suppress
from functools import partial
from inspect import GEN_CLOSED, getgeneratorstate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rosgraph_msgs.msg import Clock

from fisheye_perception.bags.topics import get_topic_name
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.errors import InputError
from fisheye_perception.faults import Fault
from fisheye_perception.files import check_output_paths, list_bag_paths
from fisheye_perception.io.count_csv import CountCsvWriter, open_count_file
from fisheye_perception.io.frame import DetectionFrame, Frame
from fisheye_perception.pipeline.pipeline import Pipeline
from fisheye_perception.ros.camera_topics import CameraTopics
from fisheye_perception.ros.conversions import make_header
from fisheye_perception.ros.corrections import create_correction_service
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.nodes.camera_driver import CameraSources
from fisheye_perception.ros.nodes.detector import (
    check_model_parameters,
    declare_detector_parameters,
)
from fisheye_perception.ros.nodes.fusion import RoomServer
from fisheye_perception.ros.process import run_node
from fisheye_perception.ros.publishers import DetectionPublisher, TrackPublisher
from fisheye_perception.ros.room_context import RoomContext
from fisheye_perception.ros.subscribers import IMAGE_TYPES
from fisheye_perception.timing import RecordingClock
from fisheye_perception.types import CameraObservation, RoomResult

if TYPE_CHECKING:
    from fisheye_perception.bags.reader import BagReader

DISCOVERY_SECONDS = 1.0  # before a replay, for the user's subscribers
CLOCK_INTERVAL_SECONDS = 0.05
MAX_GAP_SECONDS = 5.0  # a longer gap in a bag is shortened
MAX_LAG_SECONDS = 0.5  # recovering a longer lag would cause a burst


class PlaybackClock:
    """Schedules a bag's messages at `rate` times real time. With a rate of 0, all are due."""

    def __init__(self, rate: float, start_time: float) -> None:
        self._rate = rate
        self._recording_clock = RecordingClock(MAX_GAP_SECONDS)
        self._timestamp: float | None = None
        self._delay = 0.0
        self.due_time = start_time

    def schedule(self, camera_name: str, timestamp: float, now: float) -> None:
        """Set `due_time`, on the steady clock of `now`, for the next message."""
        previous_time = self._recording_clock.now
        step = self._recording_clock.update(camera_name, timestamp) - previous_time
        if step or self._timestamp is None:
            self._timestamp = timestamp
        self._delay = min(step, MAX_GAP_SECONDS) / self._rate if self._rate else 0.0
        self.due_time = max(self.due_time + self._delay, now - MAX_LAG_SECONDS)

    def get_timestamp(self, now: float) -> float:
        """Return the bag's time, which does not pass that of the scheduled message."""
        return (self._timestamp or 0.0) - min(max(self.due_time - now, 0), self._delay) * self._rate


class LiveInput:
    """Gives the pipeline the newest frame of each camera, from its source or from its topic."""

    def __init__(self, node: BaseNode, room: RoomContext, server: RoomServer[Pipeline]) -> None:
        self._node = node
        self._server = server
        self._pending_frames: dict[str, Frame | DetectionFrame] = {}
        self._trigger = node.create_guard_condition(self._run_batch).trigger
        cameras = room.config.cameras
        topic_cameras = [name for name, camera in cameras.items() if not camera.source]
        calibration = server.fusion_stage.calibration
        self._topics = CameraTopics(node, room.config, topic_cameras, self._on_frame, calibration)
        source_cameras = [name for name, camera in cameras.items() if camera.source]
        self._sources = CameraSources(node, room, source_cameras, self._on_frame)
        node.fault_sources.append(self._get_faults)

    def _get_faults(self) -> list[Fault]:
        node = self._node
        faults = self._server.stage.get_faults(node.get_steady_time(), node.get_ros_time())
        return self._sources.get_faults() + self._topics.diagnose_timeouts(faults)

    def _on_frame(self, camera_name: str, frame: Frame | DetectionFrame) -> None:
        self._pending_frames[camera_name] = frame
        self._trigger()

    def _run_batch(self) -> None:
        frames, self._pending_frames = self._pending_frames, {}
        if frames:
            times = self._node.get_steady_time, self._node.get_ros_time()
            self._server.publish(self._server.stage.update_live(list(frames.items()), *times))


class BagInput:
    """Gives the pipeline every frame of a bag, and raises SystemExit after the last."""

    def __init__(
        self, node: BaseNode, room: RoomContext, server: RoomServer[Pipeline], bag: "BagReader"
    ) -> None:
        self._node = node
        self._room = room
        self._server = server
        self._bag = bag
        declare = node.declare_read_only_parameter
        self._rate = declare("rate", 1.0, "The playback speed; 0 is as fast as possible.")
        if not 0 <= self._rate < math.inf:
            raise InputError(f"parameter `rate` is {self._rate}; expected 0 or a positive number")
        self._loops = declare("loop", False, "Whether to repeat the bag.")
        self._output = declare("counts", "", "A CSV file for the counts; - is standard output.")
        self._output_path = None if self._output in ("", "-") else Path(self._output)
        self._bag_path = Path(node.get_parameter("bag").value)
        inputs = [room.path, *list_bag_paths(self._bag_path), *room.config.input_paths]
        check_output_paths(inputs, [self._output_path])
        bag.log_warnings()
        server.fusion_stage.calibration = bag.get_calibration()
        self._files = ExitStack()
        self._writer: CountCsvWriter | None = None
        self._result_count = 0
        self._image_publishers = {
            name: node.create_overridable_publisher(
                IMAGE_TYPES[bag.message_types[name]], bag.get_replay_topic(room.config, name), 1
            )
            for name in bag.image_cameras
        }
        self._clock = node.create_publisher(Clock, "/clock", 1) if node.uses_sim_time else None
        self._steps = self._play()
        node.create_steady_timer(CLOCK_INTERVAL_SECONDS, self._advance)
        node.fault_sources.append(server.stage.get_faults)
        node.exit_stack.callback(self._close)

    def _close(self) -> None:
        """Raise InputError if an interruption has left the count table incomplete."""
        self._files.close()
        if self._output and not self._loops and getgeneratorstate(self._steps) != GEN_CLOSED:
            raise InputError("the replay was stopped before the end of the bag")

    def _advance(self) -> None:
        """Play for about one timer period, so that the executor can run other callbacks."""
        # A live room must not receive a replay's messages, even if its fusion is on another host.
        room = self._room.config
        for suffix in ("activity", *(f"{name}/tracks" for name in room.cameras)):
            topic = get_topic_name(room, suffix)
            if self._node.count_publishers(topic) <= 1:  # its own; far cheaper than the next query
                continue
            publishers = self._node.get_publishers_info_by_topic(topic)
            if any(info.node_name in ("fusion", "pipeline", "tracker") for info in publishers):
                self._steps.close()
                raise InputError(f"a launch now publishes {topic}; restart the replay beside it")
        deadline = time.monotonic() + CLOCK_INTERVAL_SECONDS
        while time.monotonic() < deadline and next(self._steps):
            pass

    def _play(self) -> Generator[bool, None, None]:
        """Yield whether the next step can follow without waiting."""
        pipeline = self._server.stage
        start_delay = DISCOVERY_SECONDS
        while True:
            clock = PlaybackClock(self._rate, time.monotonic() + start_delay)
            for message in self._bag.read_messages():
                clock.schedule(message.camera_name, message.frame.timestamp, time.monotonic())
                while self._room.is_paused or not self._publish_clock(clock):
                    yield False
                if publisher := self._image_publishers.get(message.camera_name):
                    publisher.publish(message.data)
                self._publish(pipeline.update([(message.camera_name, message.frame)]))
                yield True
            self._publish(pipeline.flush())
            if not self._result_count:
                raise InputError(f"{self._bag_path}: no frame could be counted")
            if not self._loops:
                raise SystemExit(0)
            pipeline.reset()
            start_delay = 1 / (self._room.config.rate * self._rate) if self._rate else 0.0

    def _publish_clock(self, clock: PlaybackClock) -> bool:
        """Publish the bag's time, and return whether the scheduled message is due."""
        now = time.monotonic()
        if self._clock:
            stamp = make_header(clock.get_timestamp(now), "").stamp
            self._clock.publish(Clock(clock=stamp))
        return now >= clock.due_time

    def _publish(self, results: list[RoomResult]) -> None:
        self._server.publish(results)
        self._result_count += len(results)
        try:
            for result in results if self._output else []:
                if not self._writer:
                    file = self._files.enter_context(open_count_file(self._output_path))
                    self._writer = CountCsvWriter(file, self._room.config)
                self._writer.write_row(result.occupancy)
        except BrokenPipeError:
            raise  # `fisheye` exits silently, like a shell tool
        except OSError as error:
            with suppress(OSError):  # closing repeats the failed write, but releases the file
                self._files.close()
            name = self._output_path or "standard output"
            raise InputError(f"{name}: cannot be written: {error.strerror}") from error


class PipelineNode(BaseNode):
    """Has the topics, services and parameters of all of a room's separate nodes."""

    def __init__(self, plays_bag: bool = False, **node_options: Any) -> None:  # noqa: ANN401
        super().__init__("player" if plays_bag else "pipeline", **node_options)
        room = RoomContext(self)
        bag = self._open_bag(room.path, room.config.namespace) if plays_bag else None
        names = room.config.cameras
        self._detections = {name: DetectionPublisher(self, room.config, name) for name in names}
        track_publishers = {name: TrackPublisher(self, room.config, name) for name in names}
        image_cameras = bag.image_cameras if bag else None
        thread_count, hold_seconds = declare_detector_parameters(self, room, image_cameras)
        room.declare_keys("tracker")
        create_pipeline = partial(
            Pipeline,
            image_cameras=image_cameras,
            thread_count=thread_count,
            hold_seconds=hold_seconds,
            on_detections=self._publish_detections,
            on_tracks=lambda name, tracks: track_publishers[name].publish(tracks),
            on_faults=lambda name, report: self._detections[name].publish_faults(report),
        )
        self._server = server = RoomServer(self, room, create_pipeline, is_replay=plays_bag)
        check_model_parameters(room, server.stage.detection_stages.values())
        for name, stage in server.stage.detection_stages.items():
            create_correction_service(self, room.config, name, stage.edit_corrections)
        self._input = BagInput(self, room, server, bag) if bag else LiveInput(self, room, server)

    def has_failed(self) -> bool:
        """Return whether there is no count."""
        return self._server.fusion_stage.occupancy.count is None

    def get_message_counts(self) -> tuple[int, int]:
        """Return the numbers of frames that were fused, and that any stage dropped."""
        fusion_stage = self._server.fusion_stage
        stages = self._server.stage.detection_stages.values()
        dropped_count = self.dropped_count + sum(stage.dropped_count for stage in stages)
        return fusion_stage.handled_count, dropped_count + fusion_stage.dropped_count

    def _open_bag(self, config_path: Path, namespace: str) -> "BagReader":
        from fisheye_perception.bags.reader import BagReader  # rosbags is slow to import

        if not (path := self.declare_read_only_parameter("bag", "", "The rosbag2 recording.")):
            raise InputError("parameter `bag` is empty; expected the path of a rosbag2 recording")
        topics = self.declare_list_parameter("topics", [], "Entries of the form CAMERA=/TOPIC.")
        # The bag's topics have the room's original name.
        room = load_room_config(config_path, from_snapshot=True).with_namespace(namespace)
        return BagReader(Path(path), room, topics)

    def _publish_detections(self, camera_name: str, detections: CameraObservation) -> None:
        publisher = self._detections[camera_name]
        publisher.publish(detections)
        self._server.stage.detection_stages[camera_name].keeps_images = publisher.needs_images()


def main() -> None:
    """Run the `pipeline` executable."""
    run_node(PipelineNode, handles_images=True, announces_often=True)


def main_bag_player() -> None:
    """Run the `bag_player` executable, which is the pipeline node with a bag as its input."""
    run_node(partial(PipelineNode, plays_bag=True), handles_images=True, announces_often=True)
