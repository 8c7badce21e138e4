"""`fisheye record`."""

import math
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, takewhile
from pathlib import Path

from fisheye_perception.bags import messages
from fisheye_perception.bags.messages import SerializedMessage
from fisheye_perception.bags.recorder import Recorder
from fisheye_perception.bags.topics import get_image_topic, get_optical_frame, get_topic_name
from fisheye_perception.bags.writer import BagWriter, Storage
from fisheye_perception.cli.options import Duration, Output, install_stop_handlers
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.secrets import is_device
from fisheye_perception.errors import InputError, make_missing_ros_error
from fisheye_perception.io.frame import skip_unreadable
from fisheye_perception.io.sources import Source, get_first_frame_timeout, open_camera
from fisheye_perception.pipeline.detection_stage import RoomDetector
from fisheye_perception.pipeline.inputs import read_live_batches


def record(
    room_file: Path,
    /,
    *,
    output: Output,
    detections_only: bool = False,
    storage: Storage = "mcap",
    duration: Duration = None,
    namespace: str = "",
) -> None:
    """Record a room's images or boxes into a bag, until Ctrl-C. The room need not be launched.

    Parameters
    ----------
    room_file
        The room file. Its cameras need no calibration.
    output
        The bag: a directory that does not exist yet.
    detections_only
        Record the boxes instead of the images.
    storage
        The storage format of the bag.
    duration
        Stop after this many seconds.
    namespace
        The ROS namespace that the room is launched under.
    """
    room = load_room_config(room_file, allow_uncalibrated=True).with_namespace(namespace)
    stop_event = install_stop_handlers()
    recorder = Recorder(room)
    duration = duration or math.inf
    with closing(BagWriter(output, storage)) as bag, ExitStack() as stack:
        sources = _subscribe_to_topics(room, detections_only, recorder, stack)
        names = [name for name in room.cameras if name not in {*recorder.timeout_causes, *sources}]
        sources |= {name: open_camera(room, name) for name in names}
        if len(names) == len(room.cameras) and not room.loop:
            duration = min(duration, max(source.duration for source in sources.values()))
        stack.callback(recorder.stop)
        if sources:
            recorder.first_frame_timeout = max(map(get_first_frame_timeout, sources.values()))
            detector = RoomDetector(room, sources) if detections_only else None
            recorder.start_reader(_serialize_sources(room, sources, detector, recorder))
        content = "boxes" if detections_only else "images"
        origin = "the cameras' sources" if names else "the topics"
        print(f"Recording {content} from {origin} into {output}. Ctrl-C stops.", file=sys.stderr)
        recorder.run(bag, duration, stop_event)
    print(f"Recorded {bag.message_count} messages of {content}.", file=sys.stderr)


def _subscribe_to_topics(
    room: RoomConfig, detections_only: bool, recorder: Recorder, stack: ExitStack
) -> dict[str, Source]:
    """Subscribe `recorder` to the topics it can write as is. Return those that need a detector."""
    image_topics = {name: get_image_topic(room, name) for name in room.cameras}
    required_topics = [image_topics[name] for name in room.cameras if not _can_open(room, name)]
    try:
        from fisheye_perception.ros import calibration, client
    except ImportError as error:
        if not required_topics:
            return {}
        raise make_missing_ros_error(f"reading {', '.join(required_topics)}", error) from error
    node = stack.enter_context(client.open_client_node())
    calibration.record_calibration(node, room, recorder.on_calibration)
    box_topics = {name: get_topic_name(room, name, "detections") for name in room.cameras}
    topics = box_topics if detections_only else image_topics
    available = client.find_published_topics(node, {*topics.values(), *image_topics.values()})
    sources: dict[str, Source] = {}
    for name, topic in topics.items():
        subscriber = client.TopicRecorder(name, topic, room.rate, recorder.on_message)
        has_images = image_topics[name] in {*available, *required_topics}
        if detections_only and topic in available:
            recorder.timeout_causes[name] = subscriber.subscribe_to_boxes(node)
        elif room.cameras[name].detections:
            raise InputError(
                f"cameras.{name}.detections: has no images; launch the room, and record with "
                "--detections-only"
            )
        elif detections_only and has_images:
            source = client.TopicSource(node, image_topics[name], room.rate)
            sources[name] = stack.enter_context(closing(source))
        elif has_images:
            recorder.timeout_causes[name] = subscriber.subscribe_to_images(node)
    return sources


def _can_open(room: RoomConfig, camera_name: str) -> bool:
    """Return whether the camera has a `source`, other than a device of another host."""
    source = room.cameras[camera_name].source
    is_local = room.get_camera_host(camera_name) in (None, socket.gethostname().lower())
    return bool(source and (is_local or not is_device(source)))


def _serialize_sources(
    room: RoomConfig, sources: dict[str, Source], detector: RoomDetector | None, recorder: Recorder
) -> Iterator[SerializedMessage]:
    """Yield the detections, or the images if `detector` is None, while `recorder` runs."""
    with closing(read_live_batches(sources, room)) as live_batches:
        batches = takewhile(lambda _: recorder.is_running, live_batches)
        if detector:
            for name, stage in detector.stages.items():
                stage.on_faults = partial(recorder.on_faults, name)
            for name, detections in detector.run(batches):
                topic = get_topic_name(room, name, "detections")
                timestamp = detections.timestamp
                header = detections.header  # TF knows a topic camera by its own frame
                frame_id = header.frame_id if header else get_optical_frame(room, name)
                data = messages.serialize_boxes(timestamp, frame_id, detections.boxes)
                yield SerializedMessage(name, topic, messages.BOX_ARRAY_TYPE, timestamp, data)
            return
        for name, frame in chain.from_iterable(batches):
            with skip_unreadable(frame):
                jpeg, _ = frame.encode_jpeg()
                data = messages.serialize_jpeg(frame.timestamp, get_optical_frame(room, name), jpeg)
                topic = get_image_topic(room, name)
                message_type = messages.COMPRESSED_IMAGE_TYPE
                yield SerializedMessage(name, topic, message_type, frame.timestamp, data)
