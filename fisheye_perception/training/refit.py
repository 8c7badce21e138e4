"""Fits `ScoreCalibration` and `TrackerConfig` to a detector's weights. tools/refit.py runs it."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from scipy.optimize import least_squares, minimize
from scipy.special import expit, logit

from fisheye_perception.datasets.box_file import BoxFrame, read_box_file
from fisheye_perception.detection.backends.base import DetectorBackend, LoadedModel
from fisheye_perception.detection.background import BackgroundModel
from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.detection.detector import Detector
from fisheye_perception.detection.scoring import CLEAR_SCORE_RAMP, ScoreCalibration
from fisheye_perception.evaluation.detection import (
    MIN_IOU,
    LabeledFrames,
    Metrics,
    compute_label_iou,
)
from fisheye_perception.evaluation.tracking import evaluate_tracks
from fisheye_perception.geometry.assignment import solve_assignment
from fisheye_perception.io.frame import sample_frames
from fisheye_perception.io.sources import open_source
from fisheye_perception.timing import DEFAULT_RATE
from fisheye_perception.tracking.state import TrackerConfig
from fisheye_perception.tracking.tracker import (
    MAX_COAST_SECONDS,
    NEW_TRACK_LOG_ODDS,
    Tracker,
    TrackObservations,
    update_existence,
)
from fisheye_perception.types import NO_ID, Array, BgrImage, Boxes

MIN_RAW_SCORE = 0.05
RECORDED_FPS = 10.0
# CEPDOF states no rates; these fit the motion.
RECORDED_FPS_BY_CLIP = {"Lunch1": 1.0, "Lunch3": 1.0}
STILLS_FPS = 0.25  # for frames of one camera that are no sequence
EMPTY_ROOM_FRAME_COUNT = 10

type Labels = dict[int, BoxFrame]  # by frame index

# Datasets draw boxes differently, and a count needs only that a box is on a person.
MIN_PERSON_IOU = 0.3
MAX_STATIC_ACTIVITY = -0.5
MIN_FURNITURE_RAW_SCORE = 0.4
# Of the raw scores of static false boxes: for `arrival_score`, and for the highest. That is not the
# maximum, because labels miss a few people.
FURNITURE_QUANTILES = (0.67, 0.99)
SUPPRESSED_SCORE = 0.1  # what the static penalty leaves of the highest: too little to track

PROBABILITY_NAMES = ("neutral_score", "occlusion_probability")
POSITIVE_NAMES = (
    "score_weight",
    "motion_weight",
    "miss_penalty",
    "birth_penalty",
    "stationary_exit_rate",
    "moving_exit_rate",
)
FITTED_NAMES = PROBABILITY_NAMES + POSITIVE_NAMES
SWEPT_NAMES = (
    "measurement_stddev",
    "stationary_process_noise",
    "moving_process_noise",
    "stationary_size_noise",
    "moving_size_noise",
    "match_odds",
    "confirm_probability",
)
SWEEP_FACTOR = 1.5
MIN_PEOPLE_PER_FRAME = 4  # a scene with fewer does not weigh more for it
RIDGE = 0.01  # on the logarithms, so that a parameter which the data leaves free stays finite

OWN_GROUP = "own_detector"


@dataclass(frozen=True)
class DetectedScene:
    """A tracker's input. Scenes of one `group` are scored together."""

    name: str
    group: str
    timestamps: list[float]
    detections: list[Boxes]
    labels: Labels


@dataclass(frozen=True)
class ImageScene:
    """Images with the backend's rows of box and raw score. Only a sequence has a real time axis."""

    name: str
    timestamps: list[float]
    images: list[BgrImage]
    raw_detections: list[Array]
    labels: Labels
    is_sequence: bool

    def rescore(self, calibration: ScoreCalibration, group: str) -> DetectedScene:
        """Return what the default detector reports with `calibration`."""
        model = LoadedModel(lambda: _ReplayBackend(self.raw_detections), calibration)
        detector: Detector[None] = Detector(model)
        frames = zip(self.timestamps, self.images, strict=True)
        detections = [detector.update(timestamp, image, None)[0][1] for timestamp, image in frames]
        return DetectedScene(self.name, group, self.timestamps, detections, self.labels)


class _ReplayBackend(DetectorBackend):
    def __init__(self, results: list[Array]) -> None:
        self._results = iter(results)

    def update(self, timestamp: float, pyramid: ImagePyramid) -> list[Array]:
        return [next(self._results)]


def read_recorded_scenes(data_directory: Path) -> Iterator[DetectedScene]:
    """Read each GROUP/detections/CLIP.json, with its GROUP/annotations/CLIP.json."""
    for path in sorted(data_directory.glob("*/detections/*.json")):
        group = path.parents[1].name
        labels = read_box_file(data_directory / group / "annotations" / path.name)
        detections = {frame.image_id: frame.boxes for frame in read_box_file(path)}
        fps = RECORDED_FPS_BY_CLIP.get(path.stem, RECORDED_FPS)
        timestamps = [index / fps for index in range(len(labels))]
        boxes = [detections[frame.image_id] for frame in labels]
        yield DetectedScene(path.stem, group, timestamps, boxes, dict(enumerate(labels)))


def detect_image_scenes(data_directory: Path, model: LoadedModel) -> Iterator[ImageScene]:
    """Run `model` on each frames/SCENE.json, and on each empty/ROOM.jpg in color and in gray.

    Labels with `fps` are a sequence, and those with `video_fps` belong to videos/SCENE.mp4.
    """
    for path in sorted(data_directory.glob("frames/*.json")):
        header, labels = json.loads(path.read_bytes()), read_box_file(path)
        is_video = "video_fps" in header
        address = data_directory / f"videos/{path.stem}.mp4" if is_video else path.with_suffix("")
        source = open_source(str(address), header.get("fps", STILLS_FPS))
        frames = list(sample_frames(source.read_frames(), DEFAULT_RATE))
        if is_video:
            numbers = np.array([int(str(frame.image_id).rpartition("_")[2]) for frame in labels])
            offsets = numbers[:, None] / header["video_fps"] - [frame.timestamp for frame in frames]
            indices = np.abs(offsets).argmin(1).tolist()
        else:
            indices_by_name = {frame.file_name: index for index, frame in enumerate(frames)}
            indices = [indices_by_name[frame.file_name] for frame in labels]
        images = ((frame.timestamp, frame.decode_image()) for frame in frames)
        scene = _detect_scene(path.stem, images, dict(zip(indices, labels, strict=True)), model)
        yield replace(scene, is_sequence="fps" in header or is_video)
    for path in sorted(data_directory.glob("empty/*.jpg")):
        image = next(open_source(str(path), DEFAULT_RATE).read_frames()).decode_image()
        gray = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
        no_boxes = Boxes.from_arrays(np.zeros((0, 5)), np.zeros(0), (0, 0))
        empty_labels = dict.fromkeys(range(1, EMPTY_ROOM_FRAME_COUNT), BoxFrame(0, "", no_boxes))
        for variant in (image, gray):
            yield _detect_scene(path.stem, _simulate_light_drift(variant), empty_labels, model)


def _simulate_light_drift(image: BgrImage) -> Iterator[tuple[float, BgrImage]]:
    rng = np.random.default_rng(0)
    for index, gain in enumerate(np.linspace(1.1, 0.6, EMPTY_ROOM_FRAME_COUNT)):
        noisy = image * gain + rng.normal(0, 3, image.shape)
        yield 20.0 * index, noisy.clip(0, 255).astype(np.uint8)


def _detect_scene(
    name: str, frames: Iterable[tuple[float, BgrImage]], labels: Labels, model: LoadedModel
) -> ImageScene:
    backend = model.create_backend()
    backend.configure(MIN_RAW_SCORE, None)
    timestamps, images = map(list, zip(*frames, strict=True))
    detections = [rows for [rows] in map(backend.update, timestamps, map(ImagePyramid, images))]
    return ImageScene(name, timestamps, images, detections, labels, is_sequence=False)


class ScoreSamples(NamedTuple):
    """One row per detection in a labeled frame."""

    raw_scores: Array
    activities: Array
    is_person: Array
    weights: Array


def collect_score_samples(scene: ImageScene, calibration: ScoreCalibration) -> ScoreSamples:
    """Run the background model over `scene`, and match its detections to the labels."""
    # With no box clear, the furniture that scores highest shows as static too.
    background = BackgroundModel(replace(calibration, clear_score=math.inf))
    rows = []
    frames = zip(scene.timestamps, scene.images, scene.raw_detections, strict=True)
    for index, (timestamp, image, detections) in enumerate(frames):
        activities = background.update(timestamp, ImagePyramid(image), detections)
        if labels := scene.labels.get(index):
            boxes = Boxes.from_arrays(detections[:, :5], detections[:, 5], (0, 0))
            is_near = compute_label_iou(labels, boxes) >= MIN_PERSON_IOU
            is_person = np.zeros(len(boxes))
            is_person[solve_assignment(is_near * boxes.scores[:, None])[0]] = 1
            rows.append(np.stack([boxes.scores, activities, is_person]))
    raw_scores, activities, is_person = np.hstack(rows)
    weight = 1 / max(is_person.sum(), 200)  # scenes weigh the same, unless they are small
    return ScoreSamples(raw_scores, activities, is_person, np.full(len(is_person), weight))


def fit_score_calibration(scenes: list[ScoreSamples]) -> ScoreCalibration:
    """Fit Platt scaling and the bonus to all boxes, and the static penalty to the furniture."""
    samples = ScoreSamples(*map(np.concatenate, zip(*scenes, strict=True)))
    log_odds = logit(samples.raw_scores)
    slope, intercept = _fit_logistic(np.c_[log_odds, np.ones(len(log_odds))], 0, samples)
    activity_features = np.c_[samples.activities.clip(0, 1), samples.activities.clip(-1, 0)]
    bonus, _ = _fit_logistic(activity_features, slope * log_odds + intercept, samples)
    is_furniture = (samples.activities < MAX_STATIC_ACTIVITY) & (samples.is_person == 0)
    is_furniture &= samples.raw_scores >= MIN_FURNITURE_RAW_SCORE
    furniture_scores = np.r_[samples.raw_scores[is_furniture], MIN_FURNITURE_RAW_SCORE]
    arrival_score, max_score = np.quantile(furniture_scores, FURNITURE_QUANTILES).tolist()
    penalty = float(slope * logit(max_score) + intercept - logit(SUPPRESSED_SCORE))
    clear_score = max_score + CLEAR_SCORE_RAMP
    return ScoreCalibration(slope, intercept, bonus, penalty, arrival_score, clear_score)


def _fit_logistic(features: Array, offsets: Array | float, samples: ScoreSamples) -> list[float]:
    def compute_loss(coefficients: Array) -> float:
        margins = (features @ coefficients + offsets) * (1 - 2 * samples.is_person)
        return float(samples.weights @ np.logaddexp(0, margins))

    return minimize(compute_loss, np.zeros(features.shape[1])).x.tolist()


class _RecordingTracker(Tracker):
    """Keeps each frame's tracks, tentative ones included, and their observations."""

    def __init__(self, config: TrackerConfig) -> None:
        super().__init__(config)
        self.frames: list[tuple[Array, TrackObservations, float]] = []

    def _update_existence(self, observations: TrackObservations, elapsed: float) -> None:
        super()._update_existence(observations, elapsed)
        self.frames.append((self._tracks.copy(), observations, elapsed))


def has_identities(scene: DetectedScene) -> bool:
    """Return whether the labels of `scene` have person ids."""
    return any((frame.boxes.ids != NO_ID).any() for frame in scene.labels.values())


def run_tracker(scene: DetectedScene, tracker: Tracker) -> LabeledFrames:
    """Return the labels and the tracks of each labeled frame."""
    tracks = list(map(tracker.update, scene.timestamps, scene.detections))
    return [(labels, tracks[index]) for index, labels in scene.labels.items()]


def score_tracks(scenes: dict[str, LabeledFrames], has_ids: bool) -> Metrics:
    """Return HOTA, IDF1 and MOTA; or without ids, the count error in percent of the people."""
    if has_ids:
        metrics = evaluate_tracks(scenes)["all"]
        return {name: metrics[name] for name in ("HOTA", "IDF1", "MOTA")}
    errors = []
    for frames in scenes.values():
        expected, counts = np.array([(len(labels.boxes), len(boxes)) for labels, boxes in frames]).T
        errors.append(100 * np.abs(counts - expected).sum() / expected.sum())
    return {"count_error": float(np.mean(errors))}


def compute_quality(scene: DetectedScene, config: TrackerConfig) -> float:
    """Return one score out of 100 for `config` on `scene`, from a sample of its frames."""
    frames = run_tracker(scene, Tracker(config))
    metrics = score_tracks({scene.name: frames[:: len(frames) // 200 + 1]}, has_identities(scene))
    values = [float(value or 0) for value in metrics.values()]
    return 100 - values[0] if "count_error" in metrics else float(np.mean(values))


def generate_sweep(config: TrackerConfig) -> Iterator[TrackerConfig]:
    """Yield `config`, and then a lower and a higher value of each of `SWEPT_NAMES`."""
    yield config
    for name in SWEPT_NAMES:
        for factor in (1 / SWEEP_FACTOR, SWEEP_FACTOR):
            value = getattr(config, name) * factor
            yield replace(config, **{name: min(value, 0.5) if "probability" in name else value})


def select_from_sweep(configs: list[TrackerConfig], qualities: Array) -> TrackerConfig:
    """Apply each change whose mean gain exceeds its standard error. `qualities`: scene x config."""
    gains = qualities - qualities[:, :1]
    margins = gains.mean(0) - gains.std(0) / np.sqrt(len(gains))
    changes = {}
    for name, index in zip(SWEPT_NAMES, range(1, len(configs), 2), strict=True):
        if margins[best_index := index + margins[index : index + 2].argmax()] > 0:
            changes[name] = getattr(configs[best_index], name)
    return replace(configs[0], **changes)


def collect_existence_samples(scene: DetectedScene, config: TrackerConfig) -> Array:
    """Return a column per track and frame: birth index, label, weight, elapsed, observations."""
    tracker = _RecordingTracker(config)
    label_count = sum(len(labels.boxes) for labels, _ in run_tracker(scene, tracker))
    weight = 1 / max(label_count, MIN_PEOPLE_PER_FRAME * len(scene.labels))
    min_iou = MIN_IOU if has_identities(scene) else MIN_PERSON_IOU
    columns = []
    for index, (tracks, observations, elapsed) in enumerate(tracker.frames):
        is_person, weights = np.zeros((2, len(tracks)))
        if labels := scene.labels.get(index):
            weights[tracks["time_since_update"] <= MAX_COAST_SECONDS] = weight
            ious = compute_label_iou(labels, Boxes.from_arrays(tracks["xywha"], weights, (0, 0)))
            # Of two tracks on one person, the likelier is the true one.
            priorities = (weights > 0) * (1 + expit(tracks["log_odds"]))
            is_person[solve_assignment((ious >= min_iou) * priorities[:, None])[0]] = 1
        intervals = np.full(len(tracks), elapsed)
        columns.append(
            np.vstack([tracks["birth_index"], is_person, weights, intervals, *observations])
        )
    return np.hstack(columns)


def fit_existence(scenes: list[Array], config: TrackerConfig) -> TrackerConfig:
    """Return `config` with the existence parameters that minimize the Brier score."""
    samples, stops = _order_by_track_age(scenes)
    _, is_person, weights, elapsed, *observations = samples

    def decode_config(values: Array) -> TrackerConfig:
        probabilities, logarithms = np.split(values, [len(PROBABILITY_NAMES)])
        decoded = np.r_[expit(probabilities), np.exp(logarithms)].tolist()
        return replace(config, **dict(zip(FITTED_NAMES, decoded, strict=True)))

    def compute_residuals(values: Array) -> Array:
        candidate = decode_config(values)
        log_odds = np.empty(len(weights))
        state = np.full(stops[0], NEW_TRACK_LOG_ODDS)
        for rows in map(slice, np.r_[0, stops], stops):
            step = TrackObservations(*(column[rows] for column in observations))
            state = update_existence(state[: len(step.scores)], step, elapsed[rows], candidate)
            log_odds[rows] = state
        return np.r_[(expit(log_odds) - is_person) * np.sqrt(weights), RIDGE * values]

    start = [logit(getattr(config, name)) for name in PROBABILITY_NAMES]
    start += [np.log(getattr(config, name)) for name in POSITIVE_NAMES]
    return decode_config(least_squares(compute_residuals, start, ftol=1e-4).x)


def _order_by_track_age(scenes: list[Array]) -> tuple[Array, Array]:
    """Return the samples by their track's age in frames, and where each age ends.

    Longer tracks come first within an age, so that the filter runs on all tracks at once.
    """
    offsets = np.cumsum([0, *(scene[0].max(initial=0) + 1 for scene in scenes[:-1])])
    ids = np.concatenate([scene[0] + offsets[index] for index, scene in enumerate(scenes)])
    order = np.argsort(ids, kind="stable")
    ids = ids[order].astype(int)
    lengths = np.bincount(ids)
    ages = np.arange(len(ids)) - (lengths.cumsum() - lengths)[ids]
    samples = np.hstack(scenes).take(order[np.lexsort((ids, -lengths[ids], ages))], 1)
    return samples, np.bincount(ages).cumsum()


@dataclass
class ParameterFit:
    """`excluded` names a scene that a fit leaves out. `calibration` and `config` are the start."""

    image_scenes: list[ImageScene]
    recorded_scenes: list[DetectedScene]
    calibration: ScoreCalibration
    config: TrackerConfig
    executor: Executor

    def __post_init__(self) -> None:
        for _ in range(2):  # the background model's holds depend on the calibration
            collect = partial(collect_score_samples, calibration=self.calibration)
            self._score_samples = list(map(collect, self.image_scenes))
            self.calibration = self.fit_calibration()
        self._sequences = [scene for scene in self.image_scenes if scene.is_sequence]
        own_scenes = [scene.rescore(self.calibration, OWN_GROUP) for scene in self._sequences]
        self._scenes = own_scenes + self.recorded_scenes
        collect_samples = partial(collect_existence_samples, config=self.config)
        self._existence_samples = list(self.executor.map(collect_samples, self._scenes))
        # This detector's scenes are few, and together weigh as much as the recorded ones.
        for samples in self._existence_samples[: len(own_scenes)]:
            samples[2] *= max(len(self.recorded_scenes) / len(own_scenes), 1)
        self.config = fit_existence(self._existence_samples, self.config)

    def fit_calibration(self, excluded: str = "") -> ScoreCalibration:
        """Return the score calibration."""
        pairs = zip(self.image_scenes, self._score_samples, strict=True)
        samples = [scene_samples for scene, scene_samples in pairs if scene.name != excluded]
        return fit_score_calibration(samples)

    def fit_tracker(self, excluded: str = "") -> TrackerConfig:
        """Return the tracker's parameters."""
        return self._prepare_tracker_fit(excluded)()

    def cross_validate(self) -> dict[str, Metrics]:
        """Return the metrics of each scene and of each group, by leave-one-scene-out."""
        jobs = [self.executor.submit(self._prepare_tracker_fit(s.name)) for s in self._scenes]
        scenes = [s.rescore(self.fit_calibration(s.name), OWN_GROUP) for s in self._sequences]
        groups: dict[tuple[str, bool], dict[str, LabeledFrames]] = defaultdict(dict)
        for scene, job in zip(scenes + self.recorded_scenes, jobs, strict=True):
            frames = run_tracker(scene, Tracker(job.result()))
            groups[scene.group, has_identities(scene)][scene.name] = frames
        metrics = {}
        for (group, has_ids), members in groups.items():
            for name, frames in members.items():
                metrics[f"{group}/{name}"] = score_tracks({name: frames}, has_ids)
            metrics[group] = score_tracks(members, has_ids)
        return metrics

    def _prepare_tracker_fit(self, excluded: str) -> partial[TrackerConfig]:
        indices = [index for index, scene in enumerate(self._scenes) if scene.name != excluded]
        configs, qualities = self._sweep
        config = select_from_sweep(configs, qualities[indices])
        samples = [self._existence_samples[index] for index in indices]
        return partial(fit_existence, samples, config)

    @cached_property
    def _sweep(self) -> tuple[list[TrackerConfig], Array]:
        configs = list(generate_sweep(self.config))
        rows = [
            self.executor.map(compute_quality, repeat(scene), configs) for scene in self._scenes
        ]
        return configs, np.array([list(row) for row in rows])
