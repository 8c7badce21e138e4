"""`fisheye calibrate`."""

import itertools
import math
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
from cyclopts import Parameter

from fisheye_perception.bags.topics import get_image_topic
from fisheye_perception.calibration import alignment
from fisheye_perception.calibration.capture import CalibrationDataset, capture_dataset
from fisheye_perception.calibration.floor_shapes import Projection, move_floor_shapes
from fisheye_perception.calibration.groups import calibrate_groups
from fisheye_perception.calibration.registration import CameraError
from fisheye_perception.calibration.report import Calibration, draw_floor_plan, format_camera_table
from fisheye_perception.calibration.solver import calibrate_cameras
from fisheye_perception.cli import options
from fisheye_perception.cli.check import probe_cameras
from fisheye_perception.cli.model_options import DEFAULT_MODEL_OPTIONS, ModelArguments
from fisheye_perception.config import camera as camera_config
from fisheye_perception.config.editor import ConfigEditor, RawCameraConfigs
from fisheye_perception.config.fusion import FusionConfig
from fisheye_perception.config.loader import is_room_file
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.secrets import is_url, redact_url
from fisheye_perception.datasets.box_file import align_box_frames, read_box_file
from fisheye_perception.detection.keyframes import delete_keyframes
from fisheye_perception.errors import InputError, make_missing_ros_error, prefix_errors
from fisheye_perception.files import (
    PRIVATE_FILE_MODE,
    check_output_paths,
    is_stream,
    write_atomically,
)
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.io.lens_import import FixedLenses
from fisheye_perception.io.sources import get_first_frame_timeout, open_camera
from fisheye_perception.pipeline.inputs import read_bag_batches, read_source_batches
from fisheye_perception.types import CameraObservation

SIZE_PROBE_SECONDS = 1.0
PLACEMENT_ADVICE = (
    "A camera can also be placed by hand, without overlap or people: start the room, and use "
    "Place cameras on its dashboard"
)
_HEIGHT_RANGE = camera_config.MIN_CAMERA_HEIGHT_METERS, camera_config.MAX_CAMERA_HEIGHT_METERS
Height = Annotated[float | None, Parameter(validator=options.make_range_validator(*_HEIGHT_RANGE))]


def calibrate(
    *cameras: str,
    height: Height = None,
    output: Annotated[Path | None, options.OUTPUT] = None,
    fps: Annotated[float | None, options.FPS] = None,
    bag: Path | None = None,
    is_launched: Annotated[bool, Parameter(name="--launched")] = False,
    namespace: str = "",
    max_duration: options.Duration = None,
    lens: list[str] | None = None,
    keep_lenses: bool = False,
    points: Path | None = None,
    align_only: Annotated[bool, Parameter(name="--tie-only")] = False,
    plan: Path | None = None,
    model_options: ModelArguments = DEFAULT_MODEL_OPTIONS,
) -> None:
    """Estimate each camera's lens and pose from moving people. Ctrl-C ends the capture early.

    A single camera with --height and a known lens needs no capture: it is taken to look straight
    down. Give --seconds to measure its tilt. Cameras that do not overlap are placed on the
    dashboard instead; such a pose is kept unless the capture improves it.

    Parameters
    ----------
    cameras
        NAME=BOXES.json for each camera; or NAME=SOURCE for a video, directory or stream; or a room
        file, optionally followed by the names of the cameras to calibrate.
    height
        Meters from the floor to the first camera. By default, the room file's.
    output
        The room file to write or update. By default, the one given. A file that has a calibration
        is first copied to FILE.1.bak, or the next free number.
    fps
        Frames per second of box files and directories.
    bag
        Read the room's images from this rosbag2 recording.
    is_launched
        Subscribe to the images of the room's running launch, instead of opening its sources.
    namespace
        The ROS namespace that the room is launched under.
    max_duration
        Seconds to capture. By default, all of a recording, and 180 of live cameras.
    lens
        NAME=FILE: read this camera's lens from an OpenCV, camera_info or Kalibr file. Repeatable.
    keep_lenses
        Keep the room file's lenses fixed, and those from the CameraInfo of a `topic`.
    points
        A file of control points, which align the result with the building's frame.
    align_only
        Capture nothing: only align the room file's calibration with the control points.
    plan
        The floor plan to draw, .png or .jpg. By default next to the room file, as NAME-plan.png.
    """
    inputs = CalibrationInputs(cameras, output, fps)
    names, room, old_poses = inputs.names, inputs.build_capture_room(), inputs.room.poses
    room = room.with_namespace(namespace)
    if model_options != DEFAULT_MODEL_OPTIONS:
        room = room.model_copy(update=vars(model_options.to_config()))
    if (input_count := sum(map(bool, [inputs.sources, bag, is_launched]))) > 1:
        raise InputError("give only one of NAME=SOURCE, --bag and --launched")
    if align_only and (not points or any([input_count, cameras[1:], lens, height])):
        raise InputError("--tie-only: give a calibrated room file and --points, and nothing else")
    if room.frame_id and not (points or old_poses):
        raise InputError(f"--points: is required, to find the origin of `{room.frame_id}`")
    # A measured tilt is not discarded, and an input that is named is used.
    is_level = not any(pose.roll or pose.pitch for pose in old_poses.values())
    may_skip_capture = height and is_level and len(inputs.room.cameras) == 1
    may_skip_capture = may_skip_capture and not (input_count or max_duration)
    if not (height := height or (names[0] in old_poses and old_poses[names[0]].position[2])):
        raise InputError(f"--height: give the meters from the floor to {names[0]}")
    room_lenses = {name: camera.lens for name, camera in room.cameras.items() if camera.lens}
    lens_files = options.parse_named_values(lens or [], "FILE", names)
    if keep_lenses and not (bag or inputs.sources):
        room_lenses |= _receive_lenses(room, {*room_lenses, *lens_files})
    if keep_lenses and not room_lenses:
        raise InputError(
            "--keep-lenses: the room file has no lens for these cameras, and no CameraInfo arrived"
        )
    if align_only and (missing := [n for n in names if not room.cameras[n].is_calibrated]):
        raise InputError(f"--tie-only: {', '.join(missing)} must be calibrated first")
    keep_lenses = keep_lenses or align_only or bool(may_skip_capture and not old_poses)
    lenses = FixedLenses(room_lenses if keep_lenses else {}, lens_files)
    control_points = alignment.read_control_points(points, names) if points else {}
    has_manual_pose = any(camera.has_manual_pose for camera in inputs.room.cameras.values())
    uses_groups = has_manual_pose and not points and not old_poses.keys().isdisjoint(names)
    if not (points or uses_groups):
        alignment.check_shared_cameras(names, old_poses)
    skips_capture = may_skip_capture and (lenses.configured or lens_files)
    plan = _get_plan_path(plan, inputs.output)
    check_output_paths([*room.input_paths, *lenses.paths, bag, points], [inputs.output, plan])

    with ExitStack() as stack:
        temporary_plan = stack.enter_context(write_atomically(plan)) if plan else None
        temporary_room = stack.enter_context(write_atomically(inputs.output))
        result = None
        if align_only:
            calibration = Calibration(room_lenses, room.poses, {}, np.empty(0, complex))
        elif skips_capture:
            pose = Pose((0.0, 0.0, height))
            known_lenses = _get_known_lenses(room, lenses)
            calibration = Calibration(known_lenses, {names[0]: pose}, {}, np.empty(0, complex))
        else:
            dataset = inputs.read_box_files(max_duration)
            dataset = dataset or capture_room(room, bag, max_duration, is_launched)
            heights = {name: pose.position[2] for name, pose in old_poses.items()}
            solve = partial(_solve_group, dataset, lenses, heights | {names[0]: height})
            try:
                result = calibrate_groups(inputs.room, names, solve) if uses_groups else None
                calibration = result.calibration if result else solve(names)
            except CameraError as error:
                is_placed = uses_groups and old_poses.keys() >= set(error.camera_names)
                advice = "The poses in the file are kept" if is_placed else PLACEMENT_ADVICE
                raise InputError(f"{error}. {advice}") from None
        if points:
            with prefix_errors(str(points)):
                fit = alignment.fit_control_points(calibration, control_points)
            result = alignment.align_with_building(calibration, old_poses, fit.transform)
            result.notes[:0] = fit.format_lines()
        elif not result:
            result = alignment.align_with_old_frame(
                calibration, old_poses, inputs.get_floor_shapes()
            )
        inputs.save_result(temporary_room, result, lenses)
        if temporary_plan:
            markers = [complex(*point.floor) for point in control_points.values()]
            image = draw_floor_plan(result.calibration, markers)
            temporary_plan.write_bytes(cv2.imencode(temporary_plan.suffix, image)[1].tobytes())
        backup = inputs.create_backup()
    for name in result.calibration.poses:  # the new pose may equal the old one
        delete_keyframes(inputs.room.with_namespace(namespace), name)
    print(*format_camera_table(result.calibration), *result.notes, sep="\n")
    if skips_capture:
        print("The camera is taken to look straight down. To measure its tilt, add --seconds 180.")
    print(f"Wrote {inputs.output} and {plan}." if plan else f"Wrote {inputs.output}.")
    if backup:
        print(f"The previous calibration is in {backup}.")
    inputs.print_next_steps()


def _solve_group(
    dataset: CalibrationDataset, lenses: FixedLenses, heights: dict[str, float], names: list[str]
) -> Calibration:
    """Calibrate the cameras `names`, with the first one at its entry of `heights`."""
    fixed_lenses, circles = lenses.get_lenses(dataset.image_sizes), dataset.get_image_circles()
    frame_sets = dataset.get_frame_sets()
    return calibrate_cameras(frame_sets, heights[names[0]], fixed_lenses, circles, names)


def _receive_lenses(room: RoomConfig, known_names: set[str]) -> dict[str, Lens]:
    """Return the lenses that the other cameras with a `topic` publish as CameraInfo."""
    names = [n for n, camera in room.cameras.items() if camera.topic and n not in known_names]
    if not names:
        return {}
    try:
        from fisheye_perception.ros.calibration_client import receive_lenses
    except ImportError as error:
        raise make_missing_ros_error("reading CameraInfo", error, "give --lens") from error
    return receive_lenses(room, names)


def _get_known_lenses(room: RoomConfig, lenses: FixedLenses) -> dict[str, Lens]:
    """Return a single camera's lens. The camera is opened only if its file states no image size."""
    (name,) = room.cameras
    if lens := lenses.get_sized_lens(name):
        return {name: lens}
    probe = probe_cameras(room, [name], SIZE_PROBE_SECONDS)[name]
    if probe.error:
        raise InputError(f"{name}: its lens file states no image size, and {probe.error}")
    return lenses.get_lenses({name: probe.image_size})


def _get_plan_path(plan: Path | None, output: Path) -> Path | None:
    if plan and plan.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise InputError(f"--plan: {plan} must end in .png or .jpg")
    if plan or is_stream(output):  # no file can be next to /dev/stdout
        return plan
    target = output.resolve() if output.is_symlink() else output
    return target.with_name(f"{target.stem}-plan.png")


def capture_room(
    room: RoomConfig,
    bag: Path | None = None,
    max_duration: float | None = None,
    is_launched: bool = False,
) -> CalibrationDataset:
    """Capture from `bag`, from a running launch's topics, or from the room's own inputs."""
    if bag:
        return capture_dataset(room, *read_bag_batches(bag, room), max_duration)
    room.require_images("calibrate from box files or a video: NAME=FILE")
    topic_cameras = [name for name, camera in room.cameras.items() if camera.topic or is_launched]
    sources = {name: open_camera(room, name) for name in room.cameras if name not in topic_cameras}
    with ExitStack() as stack:
        if topics := {name: get_image_topic(room, name) for name in topic_cameras}:
            try:
                from fisheye_perception.ros.client import open_topic_sources
            except ImportError as error:
                feature = f"reading {', '.join(topics.values())}"
                raise make_missing_ros_error(feature, error, "give --bag or NAME=VIDEO") from error
            sources |= stack.enter_context(open_topic_sources(topics, room.rate))
        timeout = max(map(get_first_frame_timeout, sources.values()))
        return capture_dataset(room, *read_source_batches(sources, room), max_duration, timeout)


def _find_shape_camera(room: RoomConfig) -> str | None:
    """Return the camera whose nominal lens or pose is the only reference of `floor` shapes."""
    if not (name := room.sole_camera):
        return None
    camera = room.cameras[name]
    has_reference = camera.pose and (camera.lens or camera.has_camera_info or room.floor_plan)
    return None if has_reference else name


class CalibrationInputs:
    """The positional arguments. `names` are the cameras to calibrate, of the entire `room`."""

    def __init__(self, arguments: tuple[str, ...], output: Path | None, fps: float | None) -> None:
        if not arguments:
            raise InputError("give a room file, or NAME=BOXES.json or NAME=VIDEO for each camera")
        self._fps = fps
        self._room_path = Path(arguments[0]).expanduser() if is_room_file(arguments[0]) else None
        arguments = arguments[1:] if self._room_path else arguments
        if not (output := output or self._room_path):
            raise InputError("-o: name the room file to write")
        if output.is_file() and not os.access(output, os.W_OK):
            raise InputError(f"{output}: cannot be written: it is read-only")
        self.output = output
        self._input_editor = ConfigEditor(self._room_path, output.parent)
        room_names = list(self._input_editor.cameras)
        pairs = [argument for argument in arguments if argument not in room_names]
        if room_names and (unknown := next((pair for pair in pairs if "=" not in pair), None)):
            choices = ", ".join(room_names)
            raise InputError(f"{redact_url(unknown)!r}: is none of the cameras {choices}")
        self.names = list(dict.fromkeys(name.partition("=")[0] for name in arguments)) or room_names
        self.sources = options.parse_named_values(pairs, "BOXES.json or NAME=VIDEO")
        self._box_files = {}
        for name, source in self.sources.items():
            if not is_url(source):
                self.sources[name] = str(Path(source).expanduser().absolute())
                if source.lower().endswith(".json"):
                    self._box_files[name] = Path(source).expanduser()
        if 0 < len(self._box_files) < len(self.names):
            raise InputError("give box files for all of the cameras or for none")
        if self._box_files and not fps:
            raise InputError("--fps: give the box files' frames per second")
        if fps and not self.sources:
            raise InputError("--fps: with a room file, set the camera's `fps` key instead")
        self.room = self._open_output().parse_room()

    def build_capture_room(self) -> RoomConfig:
        """Return a room of the cameras to calibrate, with the given sources."""
        room = self._add_sources(self._input_editor).parse_room() if self._room_path else self.room
        cameras = {name: room.cameras[name] for name in self.names}
        for name, source in self.sources.items():
            changes = {
                "source": source,
                "topic": None,
                "detections": None,
                "fps": self._fps or cameras[name].fps,
            }
            cameras[name] = cameras[name].model_copy(update=changes)
        # Nothing is fused, so the detector need not compute the fusion's features.
        return room.model_copy(update={"cameras": cameras, "fusion": FusionConfig()})

    def read_box_files(self, max_duration: float | None) -> CalibrationDataset | None:
        """Return the box files' content, if any were given. Equal image ids are simultaneous."""
        if not (self._box_files and self._fps):
            return None
        dataset = CalibrationDataset(list(self._box_files), self._fps)
        box_frames = {name: read_box_file(path) for name, path in self._box_files.items()}
        for index, frames in enumerate(align_box_frames(box_frames).values()):
            if (timestamp := index / self._fps) < (max_duration or math.inf):
                for name, frame in frames.items():
                    dataset.add_observation(name, CameraObservation(timestamp, frame.boxes))
        return dataset

    def save_result(
        self, path: Path, result: alignment.AlignedCalibration, lenses: FixedLenses
    ) -> None:
        """Write the output file's text, with the new lenses and poses, to `path`.

        The `floor` shapes of an uncalibrated camera move with it, which adds a note to `result`.
        """
        changes: RawCameraConfigs = {}
        for name, pose in (result.calibration.poses | result.omitted_poses).items():
            changes[name] = {}
            lens, old_lens = result.calibration.lenses.get(name), self.room.cameras[name].lens
            if lens and not (old_lens and old_lens == lenses.configured.get(name)):
                changes[name]["lens"] = camera_config.lens_to_raw_config(lens)
            changes[name]["pose"] = camera_config.pose_to_raw_config(pose)
            is_measured = name in result.calibration.residuals and name not in result.manual_names
            if name in result.manual_names or (
                self.room.cameras[name].has_manual_pose and not is_measured
            ):
                changes[name]["pose"]["manual"] = True
        editor = self._open_output()
        room = editor.parse_room()
        lenses_by_name, poses = result.calibration.lenses, result.calibration.poses
        if (camera_name := _find_shape_camera(room)) and camera_name in poses:
            projection = Projection(lenses_by_name[camera_name], poses[camera_name])
            if sections := move_floor_shapes(editor.raw_config, room, camera_name, projection):
                editor.raw_config |= sections
                keys = " and ".join(sections)
                result.notes.append(f"The `floor` {keys} moved with {camera_name}.")
        editor.save(path, changes)

    def get_floor_shapes(self) -> list[str]:
        """Return the names of the `floor` zones and lines, if the output file is to be updated."""
        shapes = [*self.room.zones.items(), *self.room.lines.items()] if self._has_output() else []
        return [name for name, shape in shapes if shape.floor]

    def create_backup(self) -> Path | None:
        """Copy the output file if it has a lens or a pose, and return the copy's unused path."""
        if not self._has_output():
            return None
        cameras = ConfigEditor(self.output, self.output.parent).cameras.values()
        if not any(camera.get("lens") or camera.get("pose") for camera in cameras):
            return None
        target = self.output.resolve() if self.output.is_symlink() else self.output
        paths = (Path(f"{target}.{number}.bak") for number in itertools.count(1))
        backup = next(path for path in paths if not os.path.lexists(path))
        with write_atomically(backup, PRIVATE_FILE_MODE) as temporary_path:  # it may hold passwords
            temporary_path.write_bytes(target.read_bytes())
        return backup

    def print_next_steps(self) -> None:
        """Print what the written room still needs."""
        cameras = self.room.cameras
        if names := [n for n in self._box_files if cameras[n].topic == f"/{n}/image_raw"]:
            print(f"To run live, check the `topic`, or give a `source`, of {', '.join(names)}.")
        uses_tf = bool(self.room.frame_id)
        omitted = [name for name in cameras if name not in self.names]
        if names := [n for n in omitted if not cameras[n].has_calibration_source(uses_tf=uses_tf)]:
            print(f"Not counted until calibrated, or placed on the dashboard: {', '.join(names)}.")

    def _has_output(self) -> bool:
        return self.output.is_file() and not is_stream(self.output)

    def _open_output(self) -> ConfigEditor:
        """Read the file again each time, as the user may edit it during the capture."""
        base_path = self.output if self._has_output() else self._room_path
        editor = ConfigEditor(base_path, self.output.parent)
        for name, camera in self._input_editor.cameras.items():
            # The input file's poses may be in another frame than the output file's.
            editor.add_cameras({name: {key: camera[key] for key in camera if key != "pose"}})
        return self._add_sources(editor)

    def _add_sources(self, editor: ConfigEditor) -> ConfigEditor:
        for name, source in self.sources.items():
            if name in self._box_files:  # a placeholder, as a camera needs a source or a topic
                editor.add_cameras({name: {"topic": f"/{name}/image_raw"}})
            else:
                rate = {"fps": self._fps} if self._fps and Path(source).is_dir() else {}
                editor.add_cameras({name: {"source": editor.format_location(source), **rate}})
        return editor
