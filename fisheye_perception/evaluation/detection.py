"""The detection metrics of Tezcan et al. (2022): AP50, precision, recall and F-score."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fisheye_perception.datasets.box_file import BoxFrame
from fisheye_perception.geometry.boxes import compute_half_axes, compute_iou
from fisheye_perception.types import Array, Boxes

MIN_IOU = 0.5
REFERENCE_SIDE_PIXELS = 1024  # areas are scaled to an image with this long side
AREA_RANGES = {"small": (0, 1200), "medium": (1200, 8000), "large": (8000, np.inf)}
MIN_LABELS_PER_AREA_RANGE = 100
RECALLS = np.linspace(0, 1, 101)
SCORE_THRESHOLDS = np.arange(1, 100) / 100
DETECTION_COLUMNS = {
    **dict.fromkeys(("AP50", *AREA_RANGES), ".1f"),
    "threshold": ".2f",
    **dict.fromkeys(("precision", "recall", "F-score"), ".3f"),
    "false": ".0f",
}

Metrics = dict[str, float | None]  # None where a metric is undefined
LabeledFrames = list[tuple[BoxFrame, Boxes]]  # the labels and the predictions of each frame


@dataclass(frozen=True)
class DetectionMatches:
    """A clip's detections by descending score. A true positive has the area of its label."""

    scores: Array
    is_true_positive: Array
    areas: Array
    label_areas: Array

    def filter_by_area(self, min_area: float, max_area: float) -> "DetectionMatches":
        """Return the detections and labels with an area in [`min_area`, `max_area`)."""
        mask = (self.areas >= min_area) & (self.areas < max_area)
        label_mask = (self.label_areas >= min_area) & (self.label_areas < max_area)
        columns = (self.scores[mask], self.is_true_positive[mask], self.areas[mask])
        return DetectionMatches(*columns, self.label_areas[label_mask])

    def interpolate_precisions(self) -> Array:
        """Return the maximum precision at or above each of RECALLS."""
        true_counts = np.cumsum(self.is_true_positive)
        precisions = true_counts / np.arange(1, len(true_counts) + 1)
        envelope = np.maximum.accumulate(precisions[::-1])[::-1]
        return np.r_[envelope, 0][np.searchsorted(true_counts / len(self.label_areas), RECALLS)]

    def compute_ap50(self) -> float:
        """Return the average precision, from 0 to 100."""
        return 100 * float(self.interpolate_precisions().mean())

    def compute_threshold_metrics(self, thresholds: Array) -> Array:
        """Return (3, thresholds): precision, recall, F-score. No detections have precision 1."""
        counts = np.searchsorted(-self.scores, -thresholds, "right")
        true_counts = np.r_[0, np.cumsum(self.is_true_positive)][counts]
        precisions = np.where(counts, true_counts / np.maximum(counts, 1), 1)
        f_scores = 2 * true_counts / (counts + len(self.label_areas))
        return np.stack([precisions, true_counts / len(self.label_areas), f_scores])


def match_detections(frames: LabeledFrames) -> DetectionMatches:
    """Match each frame's detections to its labels greedily, by descending score."""
    frame_columns = []
    for labels, detections in frames:
        detections = detections[np.argsort(-detections.scores, kind="stable")]
        side = max(labels.boxes.image_size) or max(detections.image_size) or REFERENCE_SIDE_PIXELS
        areas = detections.xywha[:, 2:4].prod(1) * (REFERENCE_SIDE_PIXELS / side) ** 2
        label_areas = labels.boxes.xywha[:, 2:4].prod(1) * (REFERENCE_SIDE_PIXELS / side) ** 2
        iou = compute_label_iou(labels, detections)
        is_true = np.zeros(len(detections), bool)
        for index in np.flatnonzero((iou >= MIN_IOU).any(1)):
            if iou[index, label_index := iou[index].argmax()] >= MIN_IOU:
                is_true[index] = True
                areas[index] = label_areas[label_index]
                iou[:, label_index] = 0
        frame_columns.append((detections.scores, is_true, areas, label_areas))
    scores, is_true, areas, label_areas = map(np.concatenate, zip(*frame_columns, strict=True))
    order = np.lexsort((is_true, -scores))  # false positives come first among equal scores
    return DetectionMatches(scores[order], is_true[order], areas[order], label_areas)


def compute_label_iou(labels: BoxFrame, detections: Boxes) -> Array:
    """Return the (detections, labels) IoU, in the labels' convention of rotation."""
    xywha = detections.xywha
    if labels.axis_aligned:
        # A body does not fill its box: norm 1 would bound the box, and norm 2 its ellipse.
        sizes = 2 * np.linalg.norm(compute_half_axes(xywha), 1.5, axis=0)
        xywha = np.c_[xywha[:, :2], sizes, np.zeros(len(xywha))]
    return compute_iou(xywha, labels.boxes.xywha)


def drop_crowd_detections(labels: BoxFrame, detections: Boxes) -> Boxes:
    """Drop the detections that match no label and lie mostly in a crowd, as COCO ignores them."""
    if not labels.crowds:
        return detections
    crowds = np.array(labels.crowds)
    areas = detections.xywha[:, 2:4].prod(1)[:, None]
    iou = compute_iou(detections.xywha, crowds)
    intersections = iou / (1 + iou) * (areas + crowds[:, 2:4].prod(1))
    has_label = (compute_label_iou(labels, detections) >= MIN_IOU).any(1)
    return detections[has_label | (intersections < MIN_IOU * areas).all(1)]


def evaluate_detections(
    clips: dict[str, DetectionMatches], threshold: float | None
) -> dict[str, Any]:
    """Return the metrics of `clips` and their `mean`. No `threshold` cross-validates two folds."""
    names = [name for name in sorted(clips) if len(clips[name].label_areas)]
    if threshold is None:
        thresholds = dict.fromkeys(clips, _find_best_threshold([clips[name] for name in names]))
        for fold in (0, 1):
            other_fold = [clips[name] for name in names[1 - fold :: 2]]
            thresholds |= dict.fromkeys(names[fold::2], _find_best_threshold(other_fold))
    else:
        thresholds = dict.fromkeys(clips, threshold)
    rows = {name: _compute_metrics(matches, thresholds[name]) for name, matches in clips.items()}
    mean = {}
    for column in DETECTION_COLUMNS:
        values = [value for row in rows.values() if (value := row[column]) is not None]
        mean[column] = float(np.mean(values)) if values else None
    return {"clips": rows, "mean": mean}


def plot_precision_recall(clips: dict[str, DetectionMatches], path: Path) -> None:
    """Plot a curve for each clip that has labels. Needs Matplotlib."""
    from matplotlib.figure import Figure

    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    clips = {name: matches for name, matches in clips.items() if len(matches.label_areas)}
    lines = [axes.plot(RECALLS, matches.interpolate_precisions())[0] for matches in clips.values()]
    labels = [f"{name}: {matches.compute_ap50():.1f}" for name, matches in clips.items()]
    for text in figure.legend(lines, labels, title="AP50", loc="outside right upper").get_texts():
        text.set_parse_math(False)  # a clip's name is not TeX
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=130)


def _find_best_threshold(clips: list[DetectionMatches]) -> float:
    f_scores = [matches.compute_threshold_metrics(SCORE_THRESHOLDS)[2] for matches in clips]
    return float(SCORE_THRESHOLDS[np.mean(f_scores, 0).argmax()])


def _compute_metrics(matches: DetectionMatches, threshold: float) -> Metrics:
    false_count = int((~matches.is_true_positive & (matches.scores >= threshold)).sum())
    row: Metrics = dict.fromkeys(DETECTION_COLUMNS)
    row |= {"threshold": threshold, "false": false_count}
    if len(matches.label_areas):
        row["AP50"] = matches.compute_ap50()
        values = matches.compute_threshold_metrics(np.array([threshold]))[:, 0].tolist()
        row |= zip(("precision", "recall", "F-score"), values, strict=True)
    for name, limits in AREA_RANGES.items():
        subset = matches.filter_by_area(*limits)
        if len(subset.label_areas) >= MIN_LABELS_PER_AREA_RANGE:
            row[name] = subset.compute_ap50()
    return row
