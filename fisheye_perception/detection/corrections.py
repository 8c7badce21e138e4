"""Suppresses the objects that a user marked as not people, while they look the same."""

import secrets
import threading
import time
from collections import deque
from pathlib import Path

import numpy as np

from fisheye_perception.detection.correction_file import (
    Correction,
    load_corrections,
    rename_invalid_file,
    save_corrections,
)
from fisheye_perception.detection.correction_requests import (
    CorrectionAction,
    CorrectionList,
    CorrectionRequest,
    CorrectionState,
)
from fisheye_perception.detection.descriptor import (
    DESCRIPTOR_LENGTH,
    compute_descriptors,
    compute_similarities,
)
from fisheye_perception.detection.nms import MAX_IOU, suppress_duplicates
from fisheye_perception.errors import InputError
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.files import read_file_version
from fisheye_perception.geometry.boxes import compute_iou
from fisheye_perception.types import Array, BgrImage

MIN_SIMILARITY = 0.95  # above that of any person to their background; see bench/corrections.py
RECENT_SECONDS = 10.0  # `ADD_ALL` covers the boxes of this period, since weak ones flicker
MIN_BOX_SIDE = 1e-3  # image widths
INVALID_FILE_MESSAGE = (
    "its corrections file is invalid, so no correction applies; restore the file that the log "
    "names, or choose Undo all on the dashboard"
)


class CorrectionFilter:
    """One camera's corrections, which follow the file at `path`. All methods are thread-safe.

    A detection is suppressed if it overlaps a correction's box as a duplicate would, and that box
    looks as it did. Whoever is in the box changes its gradients, and is therefore reported.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._file_version: tuple[int, ...] = ()
        self._file_error = ""
        self._new_ids: set[str] = set()
        self._set_corrections([])
        self.reset()

    def reset(self) -> None:
        """Discard the latest image and the recent detections."""
        with self._lock:
            self._image: BgrImage | None = None
            self._recent_detections: deque[tuple[float, Array]] = deque()

    def get_faults(self) -> list[Fault]:
        """Return a fault if the file was invalid when it was last read."""
        error = self._file_error
        return (
            [Fault(FaultCode.CORRECTIONS_INVALID, INVALID_FILE_MESSAGE, detail=error)]
            if error
            else []
        )

    def update(
        self, timestamp: float, image: BgrImage, candidates: Array, detections: Array
    ) -> tuple[Array, Array]:
        """Return the detections that remain, and the boxes (N x 5) corrected since the last call.

        `detections` are rows of box and score (N x 6) in the pixels of `image`. `candidates` are
        the same before rescoring, and so include the objects that are too weak to report.
        """
        scales = _get_scales(image)
        with self._lock:
            self._reload_file()
            self._image = image
            recent = self._recent_detections
            recent.append((timestamp, candidates / [*scales, 1]))
            while not 0 <= timestamp - recent[0][0] <= RECENT_SECONDS:
                recent.popleft()
            if not self._corrections:
                return detections, np.zeros((0, 5))
            is_suppressed = self._find_suppressed(detections[:, :5] / scales)
            is_new = np.array([entry.id in self._new_ids for entry in self._corrections])
            self._new_ids.clear()
            new_xywha = self._xywha[self._find_active(is_new)] * scales
            return detections[~is_suppressed], new_xywha

    def handle_request(self, request: CorrectionRequest) -> CorrectionList:
        """Store the change, and return all corrections. After InputError, nothing has changed."""
        with self._lock:
            self._reload_file()
            if request.action != CorrectionAction.LIST:
                self._edit_file(request)
                self._reload_file()
            is_active = self._find_active(np.ones(len(self._corrections), bool)).tolist()
            states = [
                CorrectionState(entry.id, entry.timestamp, entry.xywha, is_entry_active)
                for entry, is_entry_active in zip(self._corrections, is_active, strict=True)
            ]
            return CorrectionList(states, INVALID_FILE_MESSAGE if self._file_error else "")

    def _edit_file(self, request: CorrectionRequest) -> None:
        if request.action == CorrectionAction.REMOVE_ALL:
            if self._file_error:
                rename_invalid_file(self._path)
            corrections = []
        elif self._file_error:
            raise InputError(INVALID_FILE_MESSAGE)
        elif request.action == CorrectionAction.REMOVE:
            corrections = [entry for entry in self._corrections if entry.id not in request.ids]
        else:
            corrections = self._corrections + self._create_corrections(request)
        save_corrections(self._path, corrections)
        self._file_version = ()  # an inode and a size can recur within one tick of the clock

    def _create_corrections(self, request: CorrectionRequest) -> list[Correction]:
        if (image := self._image) is None:
            raise InputError("the camera has not given a usable image yet")
        if request.action == CorrectionAction.ADD_BOX:
            xywha = np.array([request.xywha], float)
            if not _find_valid_boxes(xywha, image).all():
                raise InputError(
                    f"`box` is {list(request.xywha)}; expected a center inside the image, and "
                    f"sides from {MIN_BOX_SIDE} to 1, in image widths"
                )
        else:
            detections = np.concatenate([rows for _, rows in self._recent_detections])
            xywha = suppress_duplicates(detections[_find_valid_boxes(detections, image)])[:, :5]
        xywha = xywha[~self._find_suppressed(xywha)]
        descriptors = compute_descriptors(image, xywha * _get_scales(image))
        request_id, timestamp = secrets.token_hex(8), time.time()
        self._new_ids.add(request_id)
        return [
            Correction(
                id=request_id, timestamp=timestamp, xywha=box, descriptor=row.tobytes().hex()
            )
            for box, row in zip(xywha.tolist(), descriptors, strict=True)
        ]

    def _reload_file(self) -> None:
        version = read_file_version(self._path)
        if version and version == self._file_version and not self._file_error:
            return
        self._file_version = version
        try:
            self._set_corrections(load_corrections(self._path))
            self._file_error = ""
        except InputError as error:
            self._set_corrections([])
            self._file_error = str(error)

    def _set_corrections(self, corrections: list[Correction]) -> None:
        self._corrections = corrections
        self._xywha = np.reshape([entry.xywha for entry in corrections], (-1, 5))
        data = bytes.fromhex("".join(entry.descriptor for entry in corrections))
        self._descriptors = np.frombuffer(data, np.uint8).reshape(-1, DESCRIPTOR_LENGTH)

    def _find_suppressed(self, xywha: Array) -> Array:
        overlaps = compute_iou(xywha, self._xywha) > MAX_IOU
        return overlaps[:, self._find_active(overlaps.any(0))].any(1)

    def _find_active(self, is_selected: Array) -> Array:
        """Return a mask of the selected corrections that look the same in the latest image."""
        is_active = np.zeros(len(is_selected), bool)
        if self._image is not None and is_selected.any():
            xywha = self._xywha[is_selected] * _get_scales(self._image)
            descriptors = compute_descriptors(self._image, xywha)
            similarities = compute_similarities(descriptors, self._descriptors[is_selected])
            is_active[is_selected] = similarities >= MIN_SIMILARITY
        return is_active


def _get_scales(image: BgrImage) -> Array:
    """Return the factors from a box in image widths to one in pixels."""
    return np.array([*[image.shape[1]] * 4, 1])


def _find_valid_boxes(xywha: Array, image: BgrImage) -> Array:
    lengths = xywha[:, :4]
    is_above_minimum = lengths >= [0, 0, MIN_BOX_SIDE, MIN_BOX_SIDE]
    is_below_maximum = lengths <= [1, image.shape[0] / image.shape[1], 1, 1]
    return (is_above_minimum & is_below_maximum).all(1) & np.isfinite(xywha[:, 4])
