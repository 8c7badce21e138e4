"""Labels with a text file for each image and a line for each object: YOLO, DOTA and HABBOF."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import imagesize
import numpy as np

from fisheye_perception.config.loader import read_text, read_yaml
from fisheye_perception.datasets.annotations import (
    fit_rotated_box,
    is_person_class,
    select_person_classes,
)
from fisheye_perception.datasets.box_file import BoxFrame
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.files import get_natural_sort_key, list_visible_files
from fisheye_perception.io.image_codec import IMAGE_SUFFIXES
from fisheye_perception.types import MAX_BOXES, NO_ID, Boxes, ImageSize

_LABEL_DIRECTORY_NAME = re.compile(r"labels|labelTxt.*")  # YOLO's and DOTA's
_CLASS_LIST_NAMES = ("classes.txt", "obj.names")
_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
# CVAT appends a track id. DOTA's last field, `difficult`, is optional.
_YOLO_LINE = re.compile(rf"(\d{{1,9}})((?:(?: {_NUMBER}){{4}}){{1,2}})(?: (\d{{1,9}}))?")
_DOTA_LINE = re.compile(rf"((?:{_NUMBER} ){{8}})([^\W\d].*?)(?: \d)?")
_DOTA_HEADER = re.compile(r"(imagesource|gsd|acquisition dates):.*")
_HABBOF_LINE = re.compile(rf"([^\W\d]\S*)((?: {_NUMBER}){{5}})")
_MAX_NORMALIZED_COORDINATE = 2.0  # a rotated box may extend beyond the image


class LabelDirectory(NamedTuple):
    """The text files of one clip or split, and where their images are expected."""

    name: str
    path: Path
    image_path: Path


class _Label(NamedTuple):
    class_name: str
    xywha: list[float]
    person_id: int = NO_ID


def find_label_directories(root: Path) -> list[LabelDirectory]:
    """Return `root` and those directories up to two levels below it that YOLO or DOTA uses."""
    root = root.resolve()
    directories = []
    for path in [root, *list_visible_files([*root.glob("*/"), *root.glob("*/*/")])]:
        if _LABEL_DIRECTORY_NAME.fullmatch(path.name):
            directory = LabelDirectory(path.parent.name, path, path.with_name("images"))
        elif _LABEL_DIRECTORY_NAME.fullmatch(path.parent.name):
            directory = LabelDirectory(path.name, path, path.parent.with_name("images") / path.name)
        else:
            continue
        if _list_label_files(path):
            directories.append(directory)
    return directories


class _LabelReader:
    """Reads one directory. `class_names` are those of the objects read so far."""

    def __init__(self, directory: LabelDirectory) -> None:
        self.class_names: set[str] = set()
        self._directory = directory
        self._image_paths = {
            path.stem: path
            for path in list_visible_files(directory.image_path.glob("*"))
            if path.suffix.lower() in IMAGE_SUFFIXES
        }
        self._yolo_sizes: dict[str, ImageSize] = {}

    def read_frames(self) -> list[BoxFrame]:
        """Return the people of each image, in the natural order of the file names."""
        has_only_labels = self._directory.path != self._directory.image_path
        labels = {
            path.stem: self._read_labels(path)
            for path in _list_label_files(self._directory.path)
            if has_only_labels or path.stem.isdigit() or path.stem in self._image_paths
        }
        if self._yolo_sizes:  # YOLO omits the file of an image without objects
            labels |= {stem: [] for stem in self._image_paths.keys() - labels.keys()}
        angles = [label.xywha[4] for people in labels.values() for label in people]
        is_axis_aligned = bool(self._yolo_sizes and angles) and not np.mod(angles, 90).any()
        return [
            self._make_frame(stem, labels[stem], is_axis_aligned)
            for stem in sorted(labels, key=get_natural_sort_key)
        ]

    def _make_frame(self, stem: str, people: list[_Label], is_axis_aligned: bool) -> BoxFrame:
        xywha = np.reshape([label.xywha for label in people], (-1, 5))
        boxes = Boxes.from_arrays(xywha, np.ones(len(people)), self._yolo_sizes.get(stem, (0, 0)))
        boxes.ids[:] = [label.person_id for label in people]
        file_name = self._image_paths.get(stem, Path(f"{stem}.jpg")).name
        return BoxFrame(stem, file_name, boxes, is_axis_aligned)

    def _read_labels(self, path: Path) -> list[_Label]:
        text, _ = read_text(path)
        with prefix_errors(str(path)):
            labels = list(self._parse_lines(text.removeprefix("\ufeff"), path.stem))
            self.class_names.update(label.class_name for label in labels)
            people = [label for label in labels if is_person_class(label.class_name)]
            if len(people) > MAX_BOXES:
                raise InputError(f"has {len(people)} boxes, more than the limit of {MAX_BOXES}")
        return people

    def _parse_lines(self, text: str, stem: str) -> Iterator[_Label]:
        for number, raw_line in enumerate(text.splitlines(), 1):
            line = " ".join(raw_line.split())
            if not line or _DOTA_HEADER.fullmatch(line):
                continue
            with prefix_errors(f"line {number}"):
                if match := _HABBOF_LINE.fullmatch(line):
                    label = _Label(match[1], list(map(float, match[2].split())))
                elif match := _DOTA_LINE.fullmatch(line):
                    label = _Label(match[2], fit_rotated_box(list(map(float, match[1].split()))))
                elif match := _YOLO_LINE.fullmatch(line):
                    label = self._convert_yolo_line(match, stem)
                else:
                    raise InputError(
                        "expected `class x1 y1 ... x4 y4` or `class cx cy w h` (YOLO), "
                        "`x1 y1 ... x4 y4 name difficult` (DOTA), or `person cx cy w h degrees`"
                    )
                if not np.isfinite(label.xywha).all() or min(label.xywha[2:4]) <= 0:
                    raise InputError("the box is empty or not finite")
            yield label

    def _convert_yolo_line(self, match: re.Match[str], stem: str) -> _Label:
        class_index, values, track_id = match.groups()
        if (class_name := self._yolo_names.get(class_index)) is None:
            raise InputError(f"class {class_index} is not named in a data.yaml or classes.txt")
        points = np.array(values.split(), float).reshape(-1, 2)
        if np.abs(points).max() > _MAX_NORMALIZED_COORDINATE:
            raise InputError("YOLO's coordinates must be fractions of the image size, not pixels")
        if stem not in self._yolo_sizes:
            self._yolo_sizes[stem] = self._read_image_size(stem)
        points *= self._yolo_sizes[stem]
        xywha = fit_rotated_box(points) if len(points) == 4 else [*points.ravel().tolist(), 0.0]
        return _Label(class_name, xywha, int(track_id or NO_ID))

    def _read_image_size(self, stem: str) -> ImageSize:
        if not (path := self._image_paths.get(stem)):
            directory = self._directory.image_path
            raise InputError(f"its coordinates need the size of the image {stem} in {directory}")
        width, height = imagesize.get(path, exif_rotation=True)
        if min(width, height) <= 0:
            raise InputError(f"{path} is not a readable image")
        return width, height

    @cached_property
    def _yolo_names(self) -> dict[str, str]:
        """The class names by index. Without a list of them, only a single class can be people."""
        path = self._directory.path.resolve()
        for directory in (path, *path.parents[:2]):
            for file in list_visible_files(directory.glob("*.y*ml")):
                match read_yaml(file):
                    case {"names": list(names)}:
                        return {str(index): str(name) for index, name in enumerate(names)}
                    case {"names": dict(names)}:
                        return {index: str(name) for index, name in names.items()}
            for file in filter(Path.is_file, map(directory.joinpath, _CLASS_LIST_NAMES)):
                lines = read_text(file)[0].removeprefix("\ufeff").splitlines()
                return {str(index): name for index, name in enumerate(lines)}
        return {"0": "person"}


def read_text_labels(directories: list[LabelDirectory]) -> list[list[BoxFrame]]:
    """Return each directory's frames. Raise InputError if all objects are of other classes."""
    readers = list(map(_LabelReader, directories))
    frames = [reader.read_frames() for reader in readers]
    if class_names := sorted({name for reader in readers for name in reader.class_names}):
        with prefix_errors(str(directories[0].path)):
            select_person_classes(dict(enumerate(class_names)))
    return frames


def _list_label_files(directory: Path) -> list[Path]:
    paths = list_visible_files(directory.glob("*.[tT][xX][tT]"))
    return [path for path in paths if path.name not in _CLASS_LIST_NAMES]
