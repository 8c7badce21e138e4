"""Scores corrections on labeled sequences: `./run python bench/corrections.py SCENE.json...`.

Each file's images are in the directory of the same name. A simulated installer marks the boxes that
overlap no label, and the sequence is counted with and without these corrections.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import cyclopts
import numpy as np

from fisheye_perception.config.room import ModelConfig
from fisheye_perception.datasets.box_file import read_box_file
from fisheye_perception.detection.backends.base import DetectorBackend, LoadedModel
from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.detection.correction_requests import CorrectionAction, CorrectionRequest
from fisheye_perception.detection.corrections import MIN_SIMILARITY, CorrectionFilter
from fisheye_perception.detection.descriptor import compute_descriptors, compute_similarities
from fisheye_perception.detection.detector import Detector
from fisheye_perception.detection.registry import load_model
from fisheye_perception.detection.scoring import MIN_SCORE
from fisheye_perception.geometry.boxes import compute_iou
from fisheye_perception.tracking.tracker import Tracker
from fisheye_perception.types import Array, BgrImage

MIN_PERSON_IOU = 0.3  # of a box and the label that it finds
MAX_OBJECT_IOU = 0.05  # of a false box and any label


class LabeledFrame(NamedTuple):
    """An image, its people (N x 5), and the network's rows of box and raw score (M x 6)."""

    image: BgrImage
    labels: Array
    candidates: Array


class SequenceScore(NamedTuple):
    """Sums over the frames, but for `is_found`, which has an entry for each label."""

    false_count: int
    is_found: Array
    correction_count: int


class _RecordedBackend(DetectorBackend):
    def __init__(self, frames: list[LabeledFrame]) -> None:
        self._frames: Iterator[LabeledFrame] = iter(frames)

    def update(self, timestamp: float, pyramid: ImagePyramid) -> list[Array]:
        return [next(self._frames).candidates]


def detect_frames(
    model: LoadedModel, path: Path, max_count: int | None = None
) -> list[LabeledFrame]:
    """Run the network once on each image of a box file."""
    backend = model.create_backend()
    backend.configure(model.calibration.get_min_raw_score(MIN_SCORE))
    frames = []
    for index, frame in enumerate(read_box_file(path)[:max_count]):
        image = cv2.imread(str(path.with_suffix("") / frame.file_name))
        [candidates] = backend.update(index, ImagePyramid(image))
        frames.append(LabeledFrame(image, frame.boxes.xywha, candidates))
    return frames


def select_objects(xywha: Array, labels: Array) -> Array:
    """Return the boxes that are not people."""
    return xywha[compute_iou(xywha, labels).max(1, initial=0) <= MAX_OBJECT_IOU]


def score_sequence(
    model: LoadedModel, frames: list[LabeledFrame], period: float, marks: str = ""
) -> SequenceScore:
    """Count the frames, which are `period` seconds apart. The first frame is not scored.

    `marks` is `counted` to mark each false person after its first frame, as with "Not a person";
    or `first` to mark every false candidate of the first frame, as "The room is empty now" would.
    """
    false_count = 0
    is_found = []
    with tempfile.TemporaryDirectory() as directory:
        corrections = CorrectionFilter(Path(directory, "corrections.json"))
        recorded_model = replace(model, create_backend=lambda: _RecordedBackend(frames))
        detector = Detector[None](recorded_model, corrections=corrections)
        tracker = Tracker()
        for index, (image, labels, candidates) in enumerate(frames):
            [(_, detections)] = detector.update(index * period, image, None)
            tracks = tracker.update(index * period, detections).xywha
            if index:
                false_count += len(select_objects(tracks, labels))
                is_found.append(compute_iou(labels, tracks).max(1, initial=0) >= MIN_PERSON_IOU)
            if marks == "counted" or (marks == "first" and not index):
                for box in select_objects(
                    tracks if marks == "counted" else candidates[:, :5], labels
                ):
                    xywha = (*box[:4] / image.shape[1], box[4])
                    corrections.handle_request(CorrectionRequest(CorrectionAction.ADD_BOX, xywha))
        correction_count = len(corrections.handle_request(CorrectionRequest()).corrections)
    return SequenceScore(false_count, np.concatenate(is_found), correction_count)


def compute_person_similarities(frames: list[LabeledFrame]) -> Array:
    """Compare each person's box with the same box in the nearest frame that has nobody there.

    This is the worst case: a correction exactly where someone then sits or stands.
    """
    similarities = []
    for index, (image, labels, _) in enumerate(frames):
        is_vacant = np.array([~compute_iou(labels, other.labels).any(1) for other in frames])
        for box, is_box_vacant in zip(labels[:, None], is_vacant.T, strict=True):
            if len(indices := np.flatnonzero(is_box_vacant)):
                vacant_image = frames[indices[np.abs(indices - index).argmin()]].image
                descriptors = (compute_descriptors(pixels, box) for pixels in (image, vacant_image))
                similarities.extend(compute_similarities(*descriptors))
    return np.array(similarities)


def compute_object_similarities(frames: list[LabeledFrame]) -> Array:
    """Compare the first frame's false candidates with each later frame that has nobody there."""
    image, labels, candidates = frames[0]
    xywha = select_objects(candidates[:, :5], labels)
    references = compute_descriptors(image, xywha)
    similarities = []
    for image, labels, _ in frames[1:]:
        values = compute_similarities(references, compute_descriptors(image, xywha))
        similarities.extend(values[~compute_iou(xywha, labels).any(1)])
    return np.array(similarities)


def score_scenes(*paths: Path, period: float = 1.35) -> None:
    """Print the results for each box file.

    Parameters
    ----------
    period
        The seconds between two frames.
    """
    model = load_model(ModelConfig(), thread_count=1)
    for path in paths:
        frames = detect_frames(model, path)
        baseline = score_sequence(model, frames, period)
        print(f"{path.stem}: {baseline.false_count} false, {baseline.is_found.sum()} found people")
        for marks in ("counted", "first"):
            score = score_sequence(model, frames, period, marks)
            print(
                f"  {score.correction_count} corrections of {marks} boxes: {score.false_count} "
                f"false, {(baseline.is_found & ~score.is_found).sum()} people lost, "
                f"{(score.is_found & ~baseline.is_found).sum()} gained"
            )
        is_recognized = compute_object_similarities(frames) >= MIN_SIMILARITY
        print(f"  of {len(is_recognized)} later views of objects, {is_recognized.sum()} recognized")
        similarities = compute_person_similarities(frames)
        print(
            f"  of {len(similarities)} people at a corrected position, "
            f"{(similarities >= MIN_SIMILARITY).sum()} suppressed; "
            f"greatest similarity {similarities.max(initial=0):.3f}"
        )


if __name__ == "__main__":
    cyclopts.run(score_scenes)
