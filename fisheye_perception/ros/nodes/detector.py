"""The detector: runs a `DetectionStage` for each of its cameras."""

import json
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cv2
from rclpy.node import Node
from rclpy.parameter import Parameter

from fisheye_perception.config.room import ModelConfig, RoomConfig
from fisheye_perception.detection.backends.base import LoadedModel
from fisheye_perception.detection.registry import has_same_model, load_model
from fisheye_perception.errors import InputError
from fisheye_perception.faults import Fault
from fisheye_perception.io.frame import DetectionFrame, Frame
from fisheye_perception.pipeline.detection_stage import DetectionStage, update_detection_stages
from fisheye_perception.ros.camera_topics import CameraTopics
from fisheye_perception.ros.corrections import create_correction_service
from fisheye_perception.ros.nodes.base import WATCHDOG_INTERVAL_SECONDS, BaseNode
from fisheye_perception.ros.process import run_node
from fisheye_perception.ros.publishers import DetectionPublisher
from fisheye_perception.ros.room_context import RoomContext
from fisheye_perception.timing import get_camera_timeout


def declare_detector_parameters(
    node: BaseNode, room: RoomContext, image_cameras: Collection[str] | None = None
) -> tuple[int, float]:
    """Declare the model's keys and `min_score`, and return the values of `threads` and `hold`.

    `image_cameras` are those that the node detects in: by default, all that have images.
    """
    room.declare_keys("model")
    room.declare_override("min_score", 1.0, "The lowest score reported; 0 is the default gate.")
    config = room.config
    if not (config.image_cameras if image_cameras is None else image_cameras):
        reason = "no camera has images, so no model runs"
        room.refuse_parameters([*ModelConfig.model_fields, "min_score"], reason)
        node.freeze_parameter("min_score", reason)
    declare = node.declare_read_only_parameter
    thread_count = declare("threads", 0, "Threads for the model; 0 uses every core.")
    timeout = get_camera_timeout(config.rate)
    hold = declare("hold", timeout, "Seconds without a frame before delayed detections are sent.")
    for name, value in (("threads", thread_count), ("hold", hold)):
        if not 0 <= value < math.inf:
            raise InputError(f"parameter `{name}` is {value}; expected 0 or a positive number")
    if hold != timeout and config.repp_delay is None and not config.aggregation:
        raise InputError("parameter `hold` has no effect without `repp_delay` or `aggregation`")
    return thread_count, hold


def check_model_parameters(room: RoomContext, stages: Iterable[DetectionStage]) -> None:
    """Raise InputError for a changed parameter that the loaded model ignores."""
    if model := next((stage.model for stage in stages if stage.model), None):
        keys = ModelConfig.model_fields.keys() - {"model", "device", "aggregation"}
        room.refuse_parameters(keys - model.used_keys, f"the model {room.config.model} ignores it")


@dataclass
class SharedModel:
    """A loaded model, and the frames of its next batch."""

    config: RoomConfig
    model: LoadedModel
    batch: dict[DetectionStage, tuple[Frame | DetectionFrame, DetectionPublisher]] = field(
        default_factory=dict
    )

    def run_batch(self, get_steady_time: Callable[[], float]) -> None:
        """Detect in the pending frames, and publish the results."""
        receive_time = get_steady_time()
        batch, self.batch = self.batch, {}
        jobs = [(stage, frame) for stage, (frame, _) in batch.items()]
        results = update_detection_stages(jobs, receive_time) if jobs else []
        for (stage, (_, publisher)), observations in zip(batch.items(), results, strict=True):
            stage.restart_timeouts(receive_time, get_steady_time())
            publisher.publish(*observations)
            stage.keeps_images = publisher.needs_images()


class DetectorNode(BaseNode):
    """Publishes detections. Nodes that are given the same `model_cache` share equal models."""

    def __init__(self, model_cache: list[SharedModel] | None = None, **node_options: Any) -> None:  # noqa: ANN401
        super().__init__("detector", **node_options)
        self._room = room = RoomContext(self, ("rate", "repp_delay"), ("mask", "freeze_timeout"))
        names = room.declare_camera_names(allow_several=True)
        if external_names := [name for name in names if name not in room.config.image_cameras]:
            raise InputError(f"cameras.{external_names[0]}.detections: needs no detector")
        thread_count, hold_seconds = declare_detector_parameters(self, room)
        cache = [] if model_cache is None else model_cache
        if not any(has_same_model(entry.config, room.config) for entry in cache):
            cache.append(SharedModel(room.config, load_model(room.config, thread_count)))
        self._shared = next(entry for entry in cache if has_same_model(entry.config, room.config))
        create_stage = partial(
            DetectionStage, hold_seconds=hold_seconds, is_live=not self.uses_sim_time
        )
        self._stages = {name: create_stage(room.config, name, self._shared.model) for name in names}
        check_model_parameters(room, self._stages.values())
        self._outputs = {name: DetectionPublisher(self, room.config, name) for name in names}
        for name, stage in self._stages.items():
            stage.on_faults = self._outputs[name].publish_faults
            create_correction_service(self, room.config, name, stage.edit_corrections)
        self._topics = CameraTopics(self, room.config, names, self._on_frame)
        self._run_batch = partial(self._shared.run_batch, self.get_steady_time)
        self._batch_trigger = self.create_guard_condition(self._run_batch)
        self.create_steady_timer(WATCHDOG_INTERVAL_SECONDS, self._check_timeouts)
        self._apply_pause()
        room.subscribe_to_pause(names[0], self._apply_pause)
        room.monitor_config(self._apply_config)

    def get_faults(self) -> list[Fault]:
        """Return why a camera has no detections."""
        now = self.get_steady_time()
        faults = [fault for stage in self._stages.values() for fault in stage.get_faults(now)]
        return self._topics.diagnose_timeouts(faults)

    def has_failed(self) -> bool:
        """Return whether every camera has timed out."""
        return all(stage.is_timed_out(self.get_steady_time()) for stage in self._stages.values())

    def get_message_counts(self) -> tuple[int, int]:
        """Return the sums over the cameras."""
        stages = self._stages.values()
        return sum(s.handled_count for s in stages), sum(s.dropped_count for s in stages)

    def _on_frame(self, camera_name: str, frame: Frame | DetectionFrame) -> None:
        stage = self._stages[camera_name]
        stage.set_lens(self._topics.calibration.find_lens(camera_name))
        self._shared.batch[stage] = frame, self._outputs[camera_name]
        if self._shared.model.supports_batching:
            self._batch_trigger.trigger()  # the executor first delivers the other cameras' frames
        else:
            self._run_batch()

    def _check_timeouts(self) -> None:
        for name, stage in self._stages.items():
            self._outputs[name].publish(*stage.check_timeout(self.get_steady_time()))

    def _apply_pause(self, *_: object) -> None:
        for stage in self._stages.values():
            stage.is_paused = self._room.is_paused

    def _apply_config(self) -> None:
        for name, stage in self._stages.items():
            self._outputs[name].publish(*stage.apply_config(self._room.config))


def create_shared_detectors(**node_options: Any) -> list[Node]:  # noqa: ANN401
    """Return a container node, and a detector for each entry of its parameter `detectors`."""
    container = BaseNode("shared_detector", **node_options)
    declare = container.declare_read_only_parameter
    container.hardware_id = declare("building", "building", "The building's name.")
    detectors = declare("detectors", "{}", "JSON: each detector's parameters, by namespace.")
    create_detector = partial(DetectorNode, [], context=container.context)
    nodes: list[Node] = [container]
    for namespace, values in json.loads(detectors).items():
        overrides = [Parameter(name, value=value) for name, value in values.items()]
        rule = f"__ns:={container.get_namespace().rstrip('/')}{namespace}"  # precedes a global rule
        arguments = ["--ros-args", "-r", rule]
        nodes.append(create_detector(cli_args=arguments, parameter_overrides=overrides))
    return nodes


def main(create_node: Callable[[], Node | list[Node]] = DetectorNode) -> None:
    """Run the `detector` executable."""
    cv2.setNumThreads(1)  # the room's processes already occupy the cores
    run_node(create_node, handles_images=True)


def main_shared_detector() -> None:
    """Run the `shared_detector` executable."""
    main(create_shared_detectors)
