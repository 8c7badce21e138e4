"""The tracking metrics of TrackEval on rotated IoU, and the count error."""

import logging
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

import numpy as np

from fisheye_perception.datasets.clips import drop_duplicate_ids
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.evaluation.detection import LabeledFrames, Metrics, compute_label_iou
from fisheye_perception.types import NO_ID, Array

with redirect_stdout(None):  # the import prints which dataset readers lack a library
    from trackeval.metrics import CLEAR, HOTA, Identity

MAX_IDS_PER_CLIP = 10_000  # TrackEval's memory use is quadratic in this
_PERCENTAGES = dict.fromkeys(("HOTA", "MOTA", "IDF1", "IDP", "IDR"), ".1f")
TRACKING_COLUMNS = _PERCENTAGES | {"switches": ".0f", "count_MAE": ".2f", "count_bias": ".2f"}

log = logging.getLogger(__name__)


def evaluate_tracks(clips: dict[str, LabeledFrames]) -> dict[str, Any]:
    """Return the metrics of `clips`, and of `all` their frames together."""
    metrics = [HOTA(), CLEAR({"PRINT_CONFIG": False}), Identity({"PRINT_CONFIG": False})]
    results, count_errors = {}, {}
    for name, frames in clips.items():
        with prefix_errors(name):
            sequence = _build_sequence(name, frames)
        results[name] = [metric.eval_sequence(sequence) for metric in metrics]
        count_errors[name] = np.array([len(tracks) - len(frame.boxes) for frame, tracks in frames])
    combined = [
        metric.combine_sequences({name: result[index] for name, result in results.items()})
        for index, metric in enumerate(metrics)
    ]
    return {
        "clips": {name: _collect_metrics(results[name], count_errors[name]) for name in clips},
        "all": _collect_metrics(combined, np.concatenate(list(count_errors.values()))),
    }


def _build_sequence(clip_name: str, frames: LabeledFrames) -> dict[str, Any]:
    # CEPDOF gives a few people the id -1, so only labels without any id are rejected.
    if {person_id for frame, _ in frames for person_id in frame.boxes.ids.tolist()} == {NO_ID}:
        raise InputError("the labels have no `person_id`")
    for frame, boxes in frames:
        if NO_ID in boxes.ids:
            raise InputError(f"{frame.image_id}: a box has no `person_id`; run `fisheye track`")
        if len(set(boxes.ids.tolist())) < len(boxes):
            raise InputError(f"{frame.image_id}: two tracks have one `person_id`")
    if count := sum(len(frame.boxes) - len(set(frame.boxes.ids.tolist())) for frame, _ in frames):
        log.warning("%s: %d labels repeat an id of their frame; they only count", clip_name, count)
    labels = [replace(frame, boxes=drop_duplicate_ids(frame.boxes)) for frame, _ in frames]
    tracks = [boxes for _, boxes in frames]
    sequence: dict[str, Any] = {"num_timesteps": len(frames)}
    for side, box_sequence in (("gt", [frame.boxes for frame in labels]), ("tracker", tracks)):
        unique_ids = np.unique(np.concatenate([boxes.ids for boxes in box_sequence]))
        sequence[f"{side}_ids"] = [np.searchsorted(unique_ids, boxes.ids) for boxes in box_sequence]
        sequence[f"num_{side}_ids"] = len(unique_ids)
        sequence[f"num_{side}_dets"] = sum(map(len, box_sequence))
    if sequence["num_gt_ids"] + sequence["num_tracker_ids"] > MAX_IDS_PER_CLIP:
        raise InputError(f"has more than the limit of {MAX_IDS_PER_CLIP} ids; score it in parts")
    return sequence | {"similarity_scores": [m.T for m in map(compute_label_iou, labels, tracks)]}


def _collect_metrics(results: list[dict[str, Any]], count_errors: Array) -> Metrics:
    values = {key: value for result in results for key, value in result.items()}
    has_labels = values["CLR_TP"] + values["CLR_FN"] > 0
    return {
        **{key: 100 * float(np.mean(values[key])) if has_labels else None for key in _PERCENTAGES},
        "switches": int(values["IDSW"]),
        "count_MAE": float(np.abs(count_errors).mean()),
        "count_bias": float(count_errors.mean()),
    }
