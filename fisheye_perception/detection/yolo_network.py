"""Reads the ONNX files that Ultralytics exports: metadata, preprocessing and output layouts."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import batched
from typing import Any

import cv2
import numpy as np

from fisheye_perception.detection.nms import suppress_duplicates
from fisheye_perception.errors import InputError
from fisheye_perception.types import Array, BgrImage, ImageSize

PERSON_CLASS_NAME = "person"
PADDING_LEVEL = 114  # the gray that Ultralytics trains with
MAX_LISTED_CLASS_COUNT = 10
_INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class YoloNetwork:
    """An export for the task `obb` or `detect`. Any other raises InputError.

    `session` is an ONNX Runtime session.

    Attributes
    ----------
    is_oriented
        Whether the task is `obb`.
    input_size
        The width and height that the model was exported for.
    """

    def __init__(self, session: Any) -> None:  # noqa: ANN401
        self._session = session
        metadata = session.get_modelmeta().custom_metadata_map
        _check_architecture(metadata)
        self.is_oriented = metadata["task"] == "obb"
        names = _parse_metadata(
            metadata, "names", lambda names: [str(names[index]) for index in range(len(names))]
        )
        self._class_count = len(names)
        self._person_indices = _find_person_indices(names)
        self._read_input_format(metadata)
        # A dynamic export declares no output shape, so only a run shows an unknown layout.
        self.detect_people([np.zeros((*self.input_size[::-1], 3), np.uint8)], min_score=1)

    def _read_input_format(self, metadata: Mapping[str, str]) -> None:
        tensor = self._session.get_inputs()[0]
        shape = tensor.shape
        if tensor.type not in _INPUT_DTYPES or len(shape) != 4 or shape[1] not in (1, 3):
            raise InputError(
                f"the input is {tensor.type} {shape}; expected float or float16, "
                "batch x channels x height x width, with 1 or 3 channels"
            )
        self._input_name = tensor.name
        self._input_dtype = _INPUT_DTYPES[tensor.type]
        batch_size, self._channel_count, height, width = shape
        self._batch_size = batch_size if isinstance(batch_size, int) else 1
        self._stride: int | None = None  # of the sides of a dynamic input
        self.input_size: ImageSize = (width, height)
        if not (isinstance(width, int) and isinstance(height, int)):
            self._stride = _parse_metadata(metadata, "stride", int)
            self.input_size = _parse_metadata(
                metadata, "imgsz", lambda sides: (int(sides[1]), int(sides[0]))
            )

    def detect_people(self, images: Sequence[BgrImage], min_score: float) -> list[Array]:
        """Return each image's rows of box and score (N x 6), in its own pixels, best first.

        The `images` must have one size. Raises InputError if the model fails on them.
        """
        size = np.array(images[0].shape[1::-1])
        resized = np.maximum(np.rint(size * np.min(self.input_size / size)), 1).astype(int)
        padding = self.input_size - resized
        if self._stride:
            padding %= self._stride
        inputs = [self._convert_to_input(image, resized, padding) for image in images]
        shift = np.r_[padding // 2, 0, 0, 0, 0]
        scale = np.r_[size / resized, size / resized, 1, 1]
        return [
            suppress_duplicates((self._decode_output(output, min_score) - shift) * scale)
            for batch in batched(inputs, self._batch_size)
            for output in self._run_batch(batch)
        ]

    def _convert_to_input(self, image: BgrImage, resized: Array, padding: Array) -> Array:
        """Return `image` letterboxed: RGB or gray x height x width, from 0 to 1."""
        if self._channel_count == 1:
            image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
        image = cv2.resize(image, resized.tolist(), interpolation=cv2.INTER_LINEAR)
        left, top = (padding // 2).tolist()
        right, bottom = (padding - padding // 2).tolist()
        image = cv2.copyMakeBorder(
            image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=[PADDING_LEVEL] * 3
        )
        return np.atleast_3d(image).transpose(2, 0, 1)[::-1] / np.float32(255)

    def _run_batch(self, inputs: Sequence[Array]) -> Array:
        batch = np.zeros((self._batch_size, *inputs[0].shape), self._input_dtype)
        batch[: len(inputs)] = inputs
        try:
            outputs = self._session.run(None, {self._input_name: batch})[0]
        except Exception as error:  # ONNX Runtime's errors have no narrower base class
            cause = " ".join(str(error).split())
            raise InputError(f"the model fails on an input of {batch.shape} ({cause})") from error
        return outputs[: len(inputs)]

    def _decode_output(self, output: Array, min_score: float) -> Array:
        """Return the people in one image's `output` as rows of box and score, in input pixels."""
        if not np.isfinite(output).all():  # it would pass for an empty room
            raise InputError("the model's output is not finite; export it in 32-bit precision")
        angle_count = 1 if self.is_oriented else 0
        row_length = 6 + angle_count
        channel_count = 4 + self._class_count + angle_count
        # The shape gives the layout, because older exports have no `end2end` or `args` metadata.
        if output.ndim == 2 and output.shape[1] == row_length:
            # End-to-end or nms=True: rows of box, score, class and angle.
            rows = output[output[:, 4] >= min_score].astype(float)
            scores, classes = rows[:, 4], rows[:, 5]
            if not self.is_oriented:  # x1, y1, x2, y2
                rows[:, :4] = np.c_[(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]]
        elif output.ndim == 2 and len(output) == channel_count:
            # A raw head: for each anchor, a column of box, class scores and angle.
            class_slice = slice(4, 4 + self._class_count)
            rows = output.T[output[class_slice].max(0) >= min_score].astype(float)
            scores, classes = rows[:, class_slice].max(1), rows[:, class_slice].argmax(1)
        else:
            raise InputError(
                f"the output's shape is {output.shape} for each image; expected "
                f"({channel_count}, anchors) for {self._class_count} classes, "
                f"or (boxes, {row_length})"
            )
        # Ultralytics' angles are clockwise on screen too.
        degrees = np.degrees(rows[:, -1]) if self.is_oriented else np.zeros(len(rows))
        is_person = np.isin(classes, self._person_indices) & (rows[:, 2:4] > 0).all(1)
        return np.c_[rows[:, :4], degrees, scores][is_person]


def _check_architecture(metadata: Mapping[str, str]) -> None:
    if (task := metadata["task"]) not in ("obb", "detect"):
        raise InputError(f"the Ultralytics task is {task!r}; expected 'obb' or 'detect'")
    # Its output has an end-to-end head's shape, with other coordinates. Older files lack `head`.
    is_named_rtdetr = re.match(r"Ultralytics rt-?detr", metadata.get("description", ""), re.I)
    if metadata.get("head") == "RTDETRDecoder" or is_named_rtdetr:
        raise InputError("RT-DETR is not supported; export a YOLO model")


def _parse_metadata[Value](
    metadata: Mapping[str, str], key: str, convert: Callable[[Any], Value]
) -> Value:
    """Return the Python literal at `key`, converted. No code in it is run."""
    try:
        return convert(ast.literal_eval(metadata[key]))
    except (LookupError, SyntaxError, TypeError, ValueError):
        raise InputError(f"the metadata `{key}` is missing or invalid; export it again") from None


def _find_person_indices(names: list[str]) -> list[int]:
    indices = [index for index, name in enumerate(names) if name.lower() == PERSON_CLASS_NAME]
    if not indices:
        raise InputError(
            f"no class is named {PERSON_CLASS_NAME!r}; the model's {len(names)} classes "
            f"start with {names[:MAX_LISTED_CLASS_COUNT]}"
        )
    return indices
