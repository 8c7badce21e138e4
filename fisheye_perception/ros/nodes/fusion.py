"""The fusion: every camera's tracks in; people, occupancy and the history out."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from message_filters import SimpleFilter
from std_msgs.msg import Bool
from std_srvs.srv import SetBool, Trigger

from fisheye_perception.bags.messages import boxes_from_message, fault_report_from_message
from fisheye_perception.bags.topics import get_topic_name
from fisheye_perception.config.zones import MAX_CAPACITY
from fisheye_perception.errors import InputError
from fisheye_perception.faults import Fault
from fisheye_perception.live.room_service import RoomService
from fisheye_perception.msg import CameraFaults, RotatedBoxArray
from fisheye_perception.pipeline.fusion_stage import FusionStage
from fisheye_perception.ros.calibration import subscribe_to_calibration
from fisheye_perception.ros.conversions import stamp_to_seconds
from fisheye_perception.ros.nodes.base import WATCHDOG_INTERVAL_SECONDS, BaseNode
from fisheye_perception.ros.process import run_node
from fisheye_perception.ros.publishers import RELAYED_FAULTS_TOPIC, RoomPublisher
from fisheye_perception.ros.qos import BOX_QUEUE_DEPTH, LATCHED
from fisheye_perception.ros.room_context import RoomContext
from fisheye_perception.types import CameraObservation, RoomResult

if TYPE_CHECKING:
    from fisheye_perception.pipeline.pipeline import Pipeline


class RoomServer[Stage: "FusionStage | Pipeline"]:
    """A room's topics, services, `capacity` and history, for the fusion or the pipeline node.

    `create_stage` takes a RoomConfig and the keywords of `FusionStage`. The timestamps of a
    replay decide its timeouts, so those are not checked on a timer.
    """

    def __init__(
        self,
        node: BaseNode,
        room: RoomContext,
        create_stage: Callable[..., Stage],
        *,
        is_replay: bool = False,
    ) -> None:
        self._node = node
        self._room = room
        room.declare_override("capacity", MAX_CAPACITY, "More people raise an alert; 0 is none.")
        room.declare_keys("fusion")
        config = room.config
        is_live = not is_replay and node.declare_read_only_parameter(
            "live", not node.uses_sim_time, "If false, no history is kept and late tracks are used."
        )
        self.stage = create_stage(config, is_live=is_live, first_id=node.first_id)
        self._service = RoomService(config, self.stage, self._publish_result, is_live=is_live)
        self.fusion_stage = self._service.fusion_stage
        self.publish = self._service.publish
        node.fault_sources.append(self._service.get_history_faults)
        if not is_replay:
            subscribe_to_calibration(node, config, self.fusion_stage.calibration)
        self._publisher = RoomPublisher(node, config)
        self._paused = node.create_publisher(Bool, get_topic_name(config, "paused"), LATCHED)
        if not is_replay:
            room.persist_pause()
        self._announce_pause(room.is_paused)
        self._service.start(room.is_paused, node.get_ros_time())
        node.create_service(SetBool, get_topic_name(config, "pause"), self._on_pause)
        node.create_service(Trigger, get_topic_name(config, "reset"), self._on_reset)
        room.monitor_config(lambda: self._service.apply_config(room.config, node.get_ros_time()))
        node.exit_stack.callback(self._close)
        if not is_replay:
            node.create_steady_timer(WATCHDOG_INTERVAL_SECONDS, self._check_timeout)

    def _publish_result(self, result: RoomResult) -> None:
        self._publisher.publish(result, self._room.config)

    def _close(self) -> None:
        self._service.close(self._node.get_ros_time())
        self._publisher.wait_for_delivery()

    def _check_timeout(self) -> None:
        self._service.check_timeout(self._node.get_steady_time(), self._node.get_ros_time())
        if (store := self._room.pause_store) and (is_paused := store.read_request()) is not None:
            self._set_paused(is_paused)

    def _announce_pause(self, is_paused: bool) -> None:
        self._room.set_paused(is_paused)
        self._paused.publish(Bool(data=is_paused))

    def _set_paused(self, is_paused: bool) -> None:
        self._announce_pause(is_paused)
        self._service.set_paused(is_paused, self._node.get_ros_time())

    def _on_pause(self, request: SetBool.Request, _: SetBool.Response) -> SetBool.Response:
        self._set_paused(request.data)
        return SetBool.Response(success=True, message="paused" if request.data else "counting")

    def _on_reset(self, *_: object) -> Trigger.Response:
        self._service.reset_counts(self._node.get_ros_time())
        return Trigger.Response(success=True, message="people and line totals have been reset")


class RoomSynchronizer(SimpleFilter):
    """A message filter from each camera's tracks to the RoomResults that they complete.

    ApproximateTimeSynchronizer would stop when one camera fails, discard everything after time
    jumps back, and search every combination of its queues.
    """

    def __init__(self, node: BaseNode, inputs: dict[str, SimpleFilter], stage: FusionStage) -> None:
        super().__init__()
        self._node = node
        self._stage = stage
        for camera_name, input_filter in inputs.items():
            input_filter.registerCallback(self._on_tracks, camera_name)

    def _on_tracks(self, message: RotatedBoxArray, camera_name: str) -> None:
        try:
            boxes = boxes_from_message(message)
        except InputError as error:
            self._stage.record_invalid_input(camera_name, error)
            return
        header = message.header
        tracks = CameraObservation(stamp_to_seconds(header.stamp), boxes, header=header)
        times = self._node.get_steady_time(), self._node.get_ros_time()
        self.signalMessage(self._stage.update(camera_name, tracks, *times))


class FusionNode(BaseNode):
    """Publishes UNKNOWN at the start, and again whenever every camera times out."""

    def __init__(self, **node_options: Any) -> None:  # noqa: ANN401
        super().__init__("fusion", **node_options)
        room = RoomContext(self)
        self._server = server = RoomServer(self, room, FusionStage)
        self._stage = server.stage
        inputs = {name: SimpleFilter() for name in room.config.cameras}
        for name, input_filter in inputs.items():
            # First, since the executor then delivers a frame's faults before its tracks.
            suffix = RELAYED_FAULTS_TOPIC if room.config.is_remote(name) else "faults"
            topic = get_topic_name(room.config, name, suffix)
            self.create_overridable_subscription(
                CameraFaults, topic, partial(self._on_faults, name), BOX_QUEUE_DEPTH
            )
            topic = get_topic_name(room.config, name, "tracks")
            self.create_overridable_subscription(
                RotatedBoxArray, topic, input_filter.signalMessage, BOX_QUEUE_DEPTH
            )
        RoomSynchronizer(self, inputs, self._stage).registerCallback(server.publish)

    def get_faults(self) -> list[Fault]:
        """Return the stage's faults."""
        return self._stage.get_faults(self.get_steady_time(), self.get_ros_time())

    def has_failed(self) -> bool:
        """Return whether every camera has timed out, and the room is not dark and empty."""
        now = self.get_steady_time()
        return self._stage.is_timed_out(now) and not self._stage.is_dark_and_empty(now)

    def get_message_counts(self) -> tuple[int, int]:
        """Return the stage's counts."""
        return self._stage.handled_count, self._stage.dropped_count

    def _on_faults(self, camera_name: str, message: CameraFaults) -> None:
        report = fault_report_from_message(message, camera_name)
        times = self.get_steady_time(), self.get_ros_time()
        self._server.publish(self._stage.update_faults(camera_name, report, *times))


def main() -> None:
    """Run the `fusion` executable."""
    run_node(FusionNode, announces_often=True)
