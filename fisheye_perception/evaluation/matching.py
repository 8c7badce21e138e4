"""Cross-camera QMS and mAP after Cokbas, Ishwar and Konrad (2023), and the count error."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import chain, combinations, product
from typing import Any

import numpy as np

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.datasets.box_file import align_box_frames
from fisheye_perception.datasets.clips import Clip
from fisheye_perception.detection.appearance import FeatureExtractors, add_appearance
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.evaluation.detection import Metrics
from fisheye_perception.fusion import baseline
from fisheye_perception.fusion.baseline import CameraDetections
from fisheye_perception.fusion.fusion import MultiCameraFusion
from fisheye_perception.progress import show_progress
from fisheye_perception.types import (
    NO_ID,
    Array,
    Boxes,
    CameraObservation,
    FusionResult,
    SynchronizedFrameSet,
)

DEFAULT_ROW = "default"
COUNTING_COLUMNS = {"pair_MAE": ".3f", "room_MAE": ".3f", "threshold": ".2g"}

Recording = list[dict[str, Boxes]]  # by frame, then by camera
FeatureSets = dict[str, tuple[str, ...]]  # by the name of the table row
_FrameMatches = dict[tuple[int, int], baseline.Matches]  # by the indices of the two cameras


class CameraRig:
    """The calibrated cameras of a room, and the frame rate of their recordings."""

    def __init__(self, room: RoomConfig, camera_names: Sequence[str], fps: float) -> None:
        self.camera_names = tuple(camera_names)
        self.camera_pairs = list(combinations(camera_names, 2))
        self.temperature = room.fusion.temperature
        fusion = room.fusion.model_copy(update={"method": "default"})
        self._room = room.model_copy(update={"fusion": fusion})
        self._fps = fps

    def attach_calibration(self, recording: Recording) -> Iterator[dict[str, CameraDetections]]:
        """Yield each frame's boxes with their lens and pose, as the baseline takes them."""
        get_lens = MultiCameraFusion(self._room).get_lens
        poses = self._room.poses
        for frame in recording:
            yield {
                name: CameraDetections(boxes, get_lens(name, boxes.image_size), poses[name])
                for name, boxes in frame.items()
            }

    def fuse_recording(self, recording: Recording, names: Sequence[str]) -> Iterator[FusionResult]:
        """Yield the default fusion's result for each frame, from the cameras in `names`."""
        fusion = MultiCameraFusion(self._room)
        subset = [{name: frame[name] for name in names} for frame in recording]
        for frame_set in to_frame_sets(subset, self._fps):
            yield fusion.update(frame_set.timestamp, frame_set.observations)


def to_frame_sets(recording: Recording, fps: float) -> Iterator[SynchronizedFrameSet]:
    """Yield the frames with timestamps from zero."""
    for index, frame in enumerate(recording):
        observations = {name: CameraObservation(index / fps, frame[name]) for name in frame}
        yield SynchronizedFrameSet(index / fps, observations)


def remove_ids(recording: Recording) -> Recording:
    """Return a copy without the ids, which would leak the labels to the fusion."""
    return [
        {name: replace(boxes, ids=np.full(len(boxes), NO_ID)) for name, boxes in frame.items()}
        for frame in recording
    ]


def get_camera_names(clips: list[Clip]) -> list[str]:
    """Return the cameras. Raise InputError unless each scene has all cameras of one room."""
    names = list(dict.fromkeys(clip.camera for clip in clips))
    if len(names) < 2 or len({clip.identity_group for clip in clips}) > 1:
        raise InputError("give FRIDA's directory, or one simulated room with two or more cameras")
    for scene, scene_clips in _group_by_scene(clips).items():
        if missing := [name for name in names if name not in scene_clips]:
            raise InputError(f"{scene}: has no labels from {missing[0]}")
    return names


def add_clip_features(clip: Clip, extractors: FeatureExtractors) -> Clip:
    """Return the clip with appearance features extracted from its images."""
    if not extractors:
        return clip
    with prefix_errors(clip.name):
        box_sequence = [frame.boxes for frame in clip.frames]
        return clip.with_boxes(add_appearance(box_sequence, clip.read_frames(), extractors))


def build_recordings(clips: list[Clip]) -> list[Recording]:
    """Return a recording for each scene. A frame that a camera's labels omit is empty."""
    recordings = []
    for scene, scene_clips in _group_by_scene(clips).items():
        empty = {name: clip.frames[0].boxes[:0] for name, clip in scene_clips.items()}
        with prefix_errors(scene):
            aligned = align_box_frames({name: clip.frames for name, clip in scene_clips.items()})
        recordings.append(
            [empty | {name: frames[name].boxes for name in frames} for frames in aligned.values()]
        )
    return recordings


def _group_by_scene(clips: list[Clip]) -> dict[str, dict[str, Clip]]:
    scenes: dict[str, dict[str, Clip]] = {}
    for clip in clips:
        scenes.setdefault(clip.scene, {})[clip.camera] = clip
    return scenes


@dataclass
class MatchingMetrics:
    """Sums over frames. `is_same` is the (query, gallery) matrix of the true matches."""

    correct_count: int = 0
    possible_count: int = 0
    precision_sum: float = 0.0
    query_count: int = 0

    @classmethod
    def from_sum(cls, parts: Sequence["MatchingMetrics"]) -> "MatchingMetrics":
        """Pool the frames of `parts`."""
        return cls(*np.sum(list(map(astuple, parts)), 0).tolist())

    def add_matches(self, is_same: Array, query_indices: Array, gallery_indices: Array) -> None:
        """Add one frame's predicted matches to the QMS."""
        self.correct_count += int(is_same[query_indices, gallery_indices].sum())
        self.possible_count += int(is_same.sum())

    def add_distances(self, is_same: Array, distances: Sequence[Array], temperature: float) -> None:
        """Match one frame by the baseline without a threshold, and rank in both directions."""
        self.add_matches(is_same, *baseline.match_bidirectionally(distances, temperature)[:2])
        for labels, matrices in ((is_same, distances), (is_same.T, [m.T for m in distances])):
            scores = baseline.compute_log_probabilities(matrices, temperature)
            rows, columns = labels.nonzero()
            # With one true match, average precision is 1 / rank. Ties get the worst rank.
            ranks = (scores[rows] >= scores[rows, columns, None]).sum(1)
            self.precision_sum += float((1 / ranks).sum())
            self.query_count += len(rows)

    def compute_metrics(self) -> Metrics:
        """Return QMS and mAP in percent."""
        return {
            "QMS": 100 * self.correct_count / self.possible_count if self.possible_count else None,
            "mAP": 100 * self.precision_sum / self.query_count if self.query_count else None,
        }


def list_feature_sets(appearance_features: Sequence[str]) -> FeatureSets:
    """Return each subset of `appearance_features`: alone, with PPD, and with CBD."""
    subsets = filter(set(appearance_features).issuperset, [(), ("dl",), ("ch",), ("dl", "ch")])
    sets = [(*subset, *location) for location, subset in product(((), ("ppd",), ("cbd",)), subsets)]
    return {"+".join(features).upper(): features for features in sets if features}


def evaluate_matches(
    rig: CameraRig, recordings: list[Recording], feature_sets: FeatureSets
) -> dict[str, dict[str, Metrics]]:
    """Return the metrics by feature set, and then by camera pair and for `all` pairs."""
    rows = (*feature_sets, DEFAULT_ROW)
    sums = {row: {pair: MatchingMetrics() for pair in rig.camera_pairs} for row in rows}
    for recording in show_progress(recordings, "Matching", len(recordings)):
        results = rig.fuse_recording(remove_ids(recording), rig.camera_names)
        for cameras, result in zip(rig.attach_calibration(recording), results, strict=True):
            for pair in rig.camera_pairs:
                query, gallery = (cameras[name] for name in pair)
                is_same = query.boxes.ids[:, None] == gallery.boxes.ids
                for row, distances in _compute_distances(feature_sets, query, gallery):
                    sums[row][pair].add_distances(is_same, distances, rig.temperature)
                is_matched = np.equal.outer(*(result.boxes[name].ids for name in pair))
                sums[DEFAULT_ROW][pair].add_matches(is_same, *np.nonzero(is_matched))
    return {
        row: {"-".join(pair): metrics.compute_metrics() for pair, metrics in by_pair.items()}
        | {"all": MatchingMetrics.from_sum(list(by_pair.values())).compute_metrics()}
        for row, by_pair in sums.items()
    }


def evaluate_counting(
    rig: CameraRig,
    labels: list[Recording],
    predictions: list[Recording],
    feature_sets: FeatureSets,
    threshold: float | None,
) -> dict[str, dict[str, Any]]:
    """Return the count errors by feature set.

    Without `threshold`, it is cross-validated over the recordings, or the halves of a single one.
    """
    frames = list(chain.from_iterable(predictions))
    folds = np.repeat(np.arange(len(predictions)), list(map(len, predictions)))
    if len(predictions) == 1:
        folds = 2 * np.arange(len(frames)) // len(frames)
    box_counts = np.array([[len(frame[name]) for name in rig.camera_names] for frame in frames])
    groups = [*rig.camera_pairs, rig.camera_names]
    true_counts = np.array(
        [
            [len(set().union(*(frame[name].ids for name in group))) for group in groups]
            for frame in chain.from_iterable(labels)
        ]
    )
    grid = baseline.THRESHOLD_GRID if threshold is None else np.array([threshold])
    report = {
        row: _evaluate_baseline_counts(matches, box_counts, true_counts, folds, grid)
        for row, matches in _match_frames(rig, frames, feature_sets).items()
    }
    counts = {
        group: [len(result.people) for r in predictions for result in rig.fuse_recording(r, group)]
        for group in set(groups)
    }
    errors = np.abs(np.transpose([counts[group] for group in groups]) - true_counts)
    default_errors = {"pair_MAE": errors[:, :-1].mean(), "room_MAE": errors[:, -1].mean()}
    return report | {DEFAULT_ROW: default_errors | {"threshold": None}}


def _compute_distances(
    feature_sets: FeatureSets, query: CameraDetections, gallery: CameraDetections
) -> Iterator[tuple[str, list[Array]]]:
    """Yield the name and the matrices of each set. Each feature is computed only once."""
    names = set().union(*feature_sets.values())
    distances = {name: baseline.compute_distances(name, query, gallery) for name in names}
    return ((row, [distances[name] for name in feature_sets[row]]) for row in feature_sets)


def _match_frames(
    rig: CameraRig, frames: Recording, feature_sets: FeatureSets
) -> dict[str, list[_FrameMatches]]:
    matches: dict[str, list[_FrameMatches]] = {row: [{} for _ in frames] for row in feature_sets}
    progress = show_progress(rig.attach_calibration(frames), "Counting", len(frames))
    for index, cameras in enumerate(progress):
        for first, second in rig.camera_pairs:
            key = (rig.camera_names.index(first), rig.camera_names.index(second))
            for row, matrices in _compute_distances(feature_sets, cameras[first], cameras[second]):
                matches[row][index][key] = baseline.match_bidirectionally(matrices, rig.temperature)
    return matches


def _evaluate_baseline_counts(
    matches: list[_FrameMatches], box_counts: Array, true_counts: Array, folds: Array, grid: Array
) -> dict[str, Any]:
    """`box_counts` is (frames, cameras). `true_counts` is (frames, pairs + 1), the room last."""
    pair_counts = [
        [baseline.count_people_by_threshold(sum(counts[[*key]]), frame[key], grid) for key in frame]
        for frame, counts in zip(matches, box_counts, strict=True)
    ]
    errors = np.abs(pair_counts - true_counts[:, :-1, None]).mean(1)
    best = [baseline.find_best_threshold_index(errors[folds != k]) for k in range(folds[-1] + 1)]
    indices = np.array(best)[folds]
    room_counts = []
    for frame, counts, threshold in zip(matches, box_counts, grid[indices], strict=True):
        accepted = {key: frame[key].filter_by_probability(threshold) for key in frame}
        room_counts.append(len(set(baseline.merge_matches(counts, accepted))))
    return {
        "pair_MAE": errors[np.arange(len(errors)), indices].mean(),
        "room_MAE": np.abs(room_counts - true_counts[:, -1]).mean(),
        "threshold": grid[baseline.find_best_threshold_index(errors)],
        "grid": dict(zip(grid.tolist(), errors.mean(0).tolist(), strict=True)),
    }
