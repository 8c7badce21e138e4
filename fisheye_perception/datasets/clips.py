"""Labeled clips: box files, simulated rooms, public data sets, and exports of labeling tools."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from fisheye_perception.datasets.box_file import BoxFrame, read_box_file
from fisheye_perception.datasets.text_labels import (
    LabelDirectory,
    find_label_directories,
    read_text_labels,
)
from fisheye_perception.errors import InputError
from fisheye_perception.files import list_visible_files
from fisheye_perception.io.frame import Frame, select_frames
from fisheye_perception.io.image_codec import read_image_bytes
from fisheye_perception.types import NO_ID, Array, Boxes

_ROBOFLOW_FILE_NAME = "_annotations.coco.json"  # in the directory of each split's images
# The first that matches is used. COCO also has captions and key points in annotations/.
_JSON_PATTERNS = (
    "annotations/instances_*.json",
    "annotations/*.json",
    "*.json",
    f"*/{_ROBOFLOW_FILE_NAME}",
)


@dataclass(frozen=True)
class Clip:
    """The labeled frames of one camera."""

    name: str
    frames: list[BoxFrame]
    image_directories: list[Path]  # candidates, in search order
    camera: str = ""
    scene: str = ""  # clips of one scene are simultaneous
    identity_group: str = ""  # within a group, equal ids are the same person
    video: Path | None = None  # has the images, instead of a directory

    def has_images(self) -> bool:
        """Return whether the video or the first image exists."""
        return self.video.is_file() if self.video else bool(self._find_image_paths())

    def list_image_paths(self) -> list[Path]:
        """Return the image file of each frame. Raise InputError if one is missing."""
        if not (paths := self._find_image_paths()):
            name = Path(self.frames[0].file_name).name
            raise InputError(f"{self.name}: image {name} is not in {self.image_directories[0]}")
        if missing := [path for path in paths if not path.is_file()]:
            example = missing[0]
            raise InputError(
                f"{example.parent}: lacks {len(missing)} images, such as {example.name}"
            )
        return paths

    def read_frames(self) -> Iterator[Frame]:
        """Yield the image of each labeled frame."""
        if self.video:
            from fisheye_perception.io.video import VideoFile  # PyAV is slow to import

            image_ids = [frame.image_id for frame in self.frames]
            return select_frames(VideoFile(self.video).read_frames(), image_ids)
        paths = self.list_image_paths()
        return (Frame(0, str(path), partial(read_image_bytes, path)) for path in paths)

    def with_boxes(self, box_sequence: Iterable[Boxes]) -> "Clip":
        """Return a copy with the boxes of each frame replaced."""
        pairs = zip(self.frames, box_sequence, strict=True)
        return replace(self, frames=[replace(frame, boxes=boxes) for frame, boxes in pairs])

    def filter_by_ids(self, ids: Array) -> "Clip":
        """Return a copy with only the boxes of these people."""
        return self.with_boxes(frame.boxes[np.isin(frame.boxes.ids, ids)] for frame in self.frames)

    def _find_image_paths(self) -> list[Path]:
        """Locate the images by the first one, with or without the directories in its name."""
        full_names = [frame.file_name for frame in self.frames]
        for names in ([Path(name).name for name in full_names], full_names):
            if len(set(names)) == len(set(full_names)):
                for directory in self.image_directories:
                    if (directory / names[0]).is_file():
                        return [directory / name for name in names]
        return []


def read_clips(path: Path) -> list[Clip]:
    """Read a box file, a directory of them, a data set, a tool's export, or simulated rooms."""
    if path.suffix in (".yaml", ".yml") and path.is_file():  # YOLO's description of its directory
        path = path.parent
    if not path.is_dir():
        clips = _read_box_file_clips(path)
    elif _is_simulated_room(path):
        clips = _read_simulated_clips(path, "")
    elif files := _list_matches(path, "Annotations/*/*/data2.json"):
        clips = list(map(_read_frida_clip, files))
    elif files := _list_json_files(path):
        clips = [clip for file in files for clip in _read_box_file_clips(file)]
    elif rooms := list(filter(_is_simulated_room, _list_matches(path, "*/"))):
        clips = [clip for room in rooms for clip in _read_simulated_clips(room, f"{room.name}_")]
    else:
        clips = _read_text_clips(path)
    if not (clips := [clip for clip in clips if clip.frames]):
        raise InputError(f"{path}: contains no labeled frames in a known layout")
    return clips


def drop_duplicate_ids(boxes: Boxes) -> Boxes:
    """Keep the first box of each id. Public labels occasionally repeat an id within a frame."""
    return boxes[np.sort(np.unique(boxes.ids, return_index=True)[1])]


def select_identified(boxes: Boxes) -> Boxes:
    """Keep the first box of each id other than NO_ID."""
    return drop_duplicate_ids(boxes[boxes.ids != NO_ID])


def split_identity_folds(clips: list[Clip]) -> list[Array]:
    """Return the lower and the upper half of the person ids."""
    ids = np.unique(np.concatenate([frame.boxes.ids for clip in clips for frame in clip.frames]))
    return np.array_split(ids[ids != NO_ID], 2)


def _list_matches(directory: Path, pattern: str) -> list[Path]:
    return list_visible_files(directory.glob(pattern))


def _list_json_files(directory: Path) -> list[Path]:
    files = next(filter(None, (_list_matches(directory, item) for item in _JSON_PATTERNS)), [])
    is_label_studio_export = (directory / "classes.txt").is_file()
    return [file for file in files if not (is_label_studio_export and file.name == "notes.json")]


def _read_box_file_clips(file: Path) -> list[Clip]:
    roots = [file.parent]
    if file.resolve().parent.name == "annotations":
        roots.insert(0, file.resolve().parents[1])
    stem = file.resolve().parent.name if file.name == _ROBOFLOW_FILE_NAME else file.stem
    clips = defaultdict(list)
    for frame in read_box_file(file):
        # MW-R has one file for all of its videos.
        name = str(frame.image_id).rpartition("_")[0] if stem.upper() == "MW-R" else stem
        clips[name].append(frame)
    return [Clip(name, clips[name], _list_image_directories(roots, name)) for name in clips]


def _list_image_directories(roots: list[Path], clip_name: str) -> list[Path]:
    parents = [root / part for root in roots for part in ("", "frames", "images")]
    children = [child for parent in parents for child in _list_matches(parent, "*/")]
    # CEPDOF's Edge_Cases.json belongs to Edge_cases/, and COCO's instances_val.json to val/.
    names = {clip_name.casefold(), clip_name.casefold().removeprefix("instances_")}
    matches = [child for child in children if child.name.casefold() in names]
    # Only MW-R's image names are unique across clips, so only they are searched for everywhere.
    fallbacks = children if clip_name.startswith("Mar") else []
    return [*matches, parents[0] / clip_name, *parents, *fallbacks]


def _read_frida_clip(file: Path) -> Clip:
    segment, camera = file.parts[-3:-1]
    directory = file.parents[3] / "Frames" / segment / camera
    return Clip(f"{segment}_{camera}", read_box_file(file), [directory], camera, segment, "FRIDA")


def _is_simulated_room(directory: Path) -> bool:
    return (directory / "room.yaml").is_file() and (directory / "truth/counts.csv").is_file()


def _read_simulated_clips(room: Path, prefix: str) -> list[Clip]:
    scene = room.resolve().name
    return [
        Clip(prefix + camera, read_box_file(file), [room / camera], camera, scene, scene, video)
        for file in _list_matches(room, "truth/*.json")
        for camera, video in [(file.stem, room / f"{file.stem}.mp4")]
    ]


def _read_text_clips(root: Path) -> list[Clip]:
    directories = find_label_directories(root)
    directories = [item for item in directories if item.image_path.is_dir()] or directories
    if not directories:  # HABBOF has each text file beside its image
        paths = [root, *_list_matches(root, "*/")]
        directories = [LabelDirectory(path.resolve().name, path, path) for path in paths]
    elif len({item.name for item in directories}) < len(directories):
        listing = ", ".join(str(item.path) for item in directories)
        raise InputError(f"{root}: has several sets of labels for one split; give one of {listing}")
    return [
        Clip(directory.name, frames, [directory.image_path])
        for directory, frames in zip(directories, read_text_labels(directories), strict=True)
    ]
