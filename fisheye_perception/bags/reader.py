"""Reads a room's images or detections from an MCAP or SQLite bag, even a truncated one."""

import logging
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from fisheye_perception.bags import messages, storage, topics
from fisheye_perception.bags.calibration import BagCalibration
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.faults import FaultReport
from fisheye_perception.files import list_visible_files
from fisheye_perception.io.frame import DetectionFrame, Frame
from fisheye_perception.io.image_codec import decode_image_message
from fisheye_perception.timing import Sampler

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BagMessage:
    """A camera's message, as a frame and as CDR."""

    camera_name: str
    frame: Frame | DetectionFrame | FaultReport
    data: bytes


class BagReader:
    """The messages of a room's cameras in a bag. `topic_overrides` are CAMERA=/TOPIC.

    `message_types` has an entry for each camera in the bag. `duration` is in seconds.
    """

    def __init__(self, path: Path, room: RoomConfig, topic_overrides: Iterable[str] = ()) -> None:
        self._path = path
        self._room = room
        stack = ExitStack()
        weakref.finalize(self, stack.close)  # stays open, since opening can decompress the bag
        with self._translate_errors():
            self._files, self._warnings = _open_files(path, stack)
            self._topic_types = dict(item for file in self._files for item in file.topics.values())
            times_ns = [time_ns for file in self._files for time_ns in file.time_range_ns]
            self.duration = (max(times_ns, default=0) - min(times_ns, default=0)) / 1e9
            self._topics, guesses = topics.match_camera_topics(
                self._topic_types, room, topic_overrides
            )
        for name, topic in guesses.items():
            log.warning("%s: guessed that %s is %s. %s", path, name, topic, topics.TOPIC_HINT)
        types = {name: self._topic_types[topic] for name, topic in self._topics.items()}
        self._fault_topics = topics.match_fault_topics(self._topic_types, self._topics)
        self._calibration = BagCalibration(room, self._topic_types, self._topics)
        self.message_types = types
        self.image_cameras = [name for name in types if types[name] in messages.IMAGE_TYPES]

    def log_warnings(self) -> None:
        """Log the parts of the recording that are lost, and the cameras that it lacks."""
        for warning in self._warnings:
            log.warning("%s: %s", self._path, warning)
        if missing := [name for name in self._room.cameras if name not in self._topics]:
            unused = ", ".join(topics.list_unused_topics(self._topic_types, self._topics.values()))
            hint = f"; --topic CAMERA=/TOPIC chooses among {unused}" if unused else ""
            log.warning("%s: has nothing from %s%s", self._path, ", ".join(missing), hint)

    def get_calibration(self) -> BagCalibration:
        """Return the calibration that reading updates. Raise InputError if it lacks a topic."""
        with prefix_errors(str(self._path)):
            self._calibration.check_topics()
        return self._calibration

    def get_replay_topic(self, room: RoomConfig, camera_name: str) -> str:
        """Return a topic in the namespace of `room`, never that of another, live driver."""
        suffixes = {messages.RAW_IMAGE_TYPE: "image_raw", messages.BOX_ARRAY_TYPE: "detections"}
        suffix = suffixes.get(self.message_types[camera_name], "image_raw/compressed")
        return topics.get_topic_name(room, camera_name, suffix)

    def read_frame_batches(
        self,
    ) -> Iterator[list[tuple[str, Frame | DetectionFrame | FaultReport]]]:
        """Yield each message as a batch of one (camera name, frame), for the pipeline."""
        return ([(message.camera_name, message.frame)] for message in self.read_messages())

    def read_messages(self) -> Iterator[BagMessage]:
        """Yield each camera's first readable message of each period, in recording order."""
        store = messages.load_typestore()
        samplers = {name: Sampler(self._room.rate) for name in self._topics}
        for (topic, message_type), receive_time_ns, stored_data in self._read_records():
            try:
                data = storage.decompress_message(stored_data)
                if topic in self._calibration.topics:
                    self._calibration.update(topic, store.deserialize_cdr(data, message_type))
                    continue
                data, timestamp = messages.fill_zero_stamp(data, receive_time_ns)
                message: Any = store.deserialize_cdr(data, message_type)
            except Exception:  # the generated deserializers raise many types
                cause = f"not a readable {message_type}"
                log.warning("%s at %.3f: skipped: %s", topic, receive_time_ns / 1e9, cause)
                continue
            if message_type == messages.FAULTS_TYPE:
                for name, fault_topic in self._fault_topics.items():
                    if fault_topic == topic:
                        report = messages.fault_report_from_message(message, name)
                        yield BagMessage(name, report, data)
                continue
            label = f"{topic} at {timestamp:.3f}"
            frame: Frame | DetectionFrame
            if message_type == messages.BOX_ARRAY_TYPE:
                load_boxes = partial(messages.boxes_from_message, message, allow_invalid=True)
                frame = DetectionFrame(timestamp, label, load_boxes)
            else:
                frame = Frame(timestamp, label, partial(decode_image_message, message))
            for name, camera_topic in self._topics.items():
                if camera_topic == topic and samplers[name].try_accept(timestamp):
                    self._calibration.optical_frames[name] = message.header.frame_id
                    yield BagMessage(name, frame, data)

    def _read_records(self) -> Iterator[storage.Record]:
        names = [*self._topics.values(), *self._fault_topics.values(), *self._calibration.topics]
        selected = {storage.Topic(name, self._topic_types[name]) for name in names}
        with self._translate_errors():
            for file in self._files:
                yield from file.read_records(selected)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        with prefix_errors(str(self._path)):
            try:
                yield
            except InputError:
                raise
            except Exception as error:  # each storage format and codec has its own error types
                raise InputError(_describe_error(error)) from error


def _open_files(path: Path, stack: ExitStack) -> tuple[list[storage.StorageFile], list[str]]:
    """Return a bag's files that have messages, in time order, and a warning for each loss."""
    paths, is_complete = _list_storage_paths(path.parent if path.name == "metadata.yaml" else path)
    files = []
    warnings = []
    for file_path in paths:
        if not file_path.exists():
            warnings.append(f"is missing {file_path.name}")
            continue
        try:
            files.append(storage.open_storage_file(file_path, stack))
        except OSError:
            raise
        except Exception as error:  # each storage format and codec has its own error types
            warnings.append(f"{file_path.name} is {_describe_error(error)}")
    is_complete = is_complete and not any(file.is_truncated for file in files)
    files = [file for file in files if file.topics]
    if not files and (warnings or not is_complete):
        raise InputError(warnings[0] if warnings else "was truncated before its first message")
    if not is_complete:
        warnings.append("is truncated or still open, so its end may be missing")
    return files, warnings


def _list_storage_paths(path: Path) -> tuple[list[Path], bool]:
    """Return the files of a bag, and False if its recorder did not write metadata.yaml."""
    if not path.exists():
        raise InputError("no such bag")
    if not path.is_dir():
        if not path.name.endswith(storage.STORAGE_SUFFIXES):
            hint = "; convert a ROS 1 bag with `rosbags-convert`" if path.suffix == ".bag" else ""
            raise InputError(f"not a rosbag2 directory, .mcap file or .db3 file{hint}")
        return [path], True
    listed_paths = [path / name for name in _read_file_names(path / "metadata.yaml")]
    if any(map(Path.exists, listed_paths)):
        return listed_paths, True
    found = {file for suffix in storage.STORAGE_SUFFIXES for file in path.glob(f"*{suffix}")}
    # rosbag2 deletes a file after compressing it, so beside it the compressed one is incomplete.
    paths = list_visible_files(file for file in found if file.with_suffix("") not in found)
    if not paths:
        raise InputError("not a bag: it has no .mcap file or .db3 file")
    return paths, bool(listed_paths)


def _read_file_names(metadata_path: Path) -> list[str]:
    try:
        metadata = YAML(typ="safe").load(metadata_path.read_bytes())
        paths = metadata["rosbag2_bagfile_information"]["relative_file_paths"]
        return [Path(path).name for path in paths if path.endswith(storage.STORAGE_SUFFIXES)]
    except (FileNotFoundError, YAMLError, KeyError, TypeError, AttributeError):
        return []


def _describe_error(error: Exception) -> str:
    return f"not a readable rosbag2 recording: {' '.join(str(error).split())}"
