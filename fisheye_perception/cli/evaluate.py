"""`fisheye eval detect`, `fisheye eval track` and `fisheye eval match`."""

from importlib import import_module
from itertools import chain
from json import dumps
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from fisheye_perception.cli.model_options import DEFAULT_MODEL_OPTIONS, ModelArguments
from fisheye_perception.cli.options import Fps, Score, make_range_validator
from fisheye_perception.config import camera
from fisheye_perception.config.loader import load_room_config, parse_room_config
from fisheye_perception.config.room import Device, RoomConfig
from fisheye_perception.datasets.clips import read_clips, select_identified, split_identity_folds
from fisheye_perception.detection.registry import load_feature_extractors, load_model
from fisheye_perception.detection.scoring import GATE_OPEN_SCORE
from fisheye_perception.errors import InputError, prefix_errors, require_extra
from fisheye_perception.evaluation import detection, matching, predictions
from fisheye_perception.evaluation.detection import LabeledFrames, Metrics
from fisheye_perception.files import check_output_paths, write_atomically
from fisheye_perception.io.video import VideoFile

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
FRIDA_FPS = 1.5
FRIDA_HEIGHT_METERS = 2.5
_HEIGHT = make_range_validator(camera.MIN_CAMERA_HEIGHT_METERS, camera.MAX_CAMERA_HEIGHT_METERS)


def evaluate_detection(
    labels: Path,
    detections: Path | None = None,
    /,
    *,
    model_options: ModelArguments = DEFAULT_MODEL_OPTIONS,
    masks: Path | None = None,
    threshold: Score | None = None,
    plot: Path | None = None,
    json: bool = False,
) -> None:
    """Score detections: AP50, also by size, and precision, recall and F-score.

    Parameters
    ----------
    labels
        A box file, a directory of them, or a dataset's directory.
    detections
        A box file, or a directory with CLIP.json for each clip. Without it, the model is run.
    masks
        A mask, or a directory with one named after each clip. Masked regions are not scored.
    threshold
        For precision, recall and F-score. By default it is cross-validated over the clips.
    plot
        Also plot the precision-recall curves: .png, .svg or .pdf.
    json
        Print JSON instead of the table.
    """
    check_output_paths([labels, detections, masks], [plot])
    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"{plot}: the name must end in {', '.join(PLOT_SUFFIXES)}")
    if detections and model_options != DEFAULT_MODEL_OPTIONS:
        raise InputError("give either model options or DETECTIONS, not both")
    if plot:
        with require_extra("evaluate"):
            import_module("matplotlib")  # fail before the model runs
    clips = _load_labeled_frames(labels, detections, masks, model_options)
    matches = {name: detection.match_detections(frames) for name, frames in clips.items()}
    if threshold is None and sum(bool(len(clip.label_areas)) for clip in matches.values()) < 2:
        threshold = GATE_OPEN_SCORE
    report = detection.evaluate_detections(matches, threshold)
    if plot:
        with write_atomically(plot) as temporary_path:
            detection.plot_precision_recall(matches, temporary_path)
    rows = [*report["clips"].items(), ("mean", report["mean"])]
    print(dumps(report, indent=1) if json else format_table(rows, detection.DETECTION_COLUMNS))


def evaluate_tracking(
    labels: Path, tracks: Path, /, *, masks: Path | None = None, json: bool = False
) -> None:
    """Score tracks: HOTA, MOTA, IDF1, IDP and IDR, and the count error.

    Parameters
    ----------
    labels
        A box file with identities, a directory of them, or a dataset's directory.
    tracks
        A box file as `fisheye track` writes, or a directory with CLIP.json for each clip.
    masks
        A mask, or a directory with one named after each clip. Masked regions are not scored.
    json
        Print JSON instead of the table.
    """
    with require_extra("trackeval"):
        from fisheye_perception.evaluation.tracking import TRACKING_COLUMNS, evaluate_tracks
    report = evaluate_tracks(_load_labeled_frames(labels, tracks, masks, DEFAULT_MODEL_OPTIONS))
    rows = [*report["clips"].items(), ("all", report["all"])]
    print(dumps(report, indent=1) if json else format_table(rows, TRACKING_COLUMNS))


def evaluate_matching(
    labels: Path,
    /,
    *,
    room: Path | None = None,
    height: Annotated[float, Parameter(validator=_HEIGHT)] = FRIDA_HEIGHT_METERS,
    fps: Fps | None = None,
    single_fold: Annotated[bool, Parameter(name="--everyone")] = False,
    ctl: list[Path] | None = None,
    device: Device | None = None,
    tracks: Annotated[Path | None, Parameter(name="--found")] = None,
    threshold: Score | None = None,
    json: bool = False,
) -> None:
    """Score the default and the baseline cross-camera matching: QMS, mAP and the count error.

    Parameters
    ----------
    labels
        FRIDA's directory, or one that `fisheye simulate` wrote.
    room
        The room file with the calibration. Without it, the labels calibrate the cameras.
    height
        Meters from the floor to the cameras, for that calibration.
    fps
        The frame rate of the labels: by default a simulated room's own, and 1.5 for FRIDA.
    single_fold
        Match all people at once, instead of in the paper's two folds.
    ctl
        A CTL checkpoint, for the DL rows. Given twice, it is one for each fold.
    device
        Where CTL runs. By default CUDA if it is available.
    tracks
        Count these tracks instead of the labels: a directory with CLIP.json for each clip.
    threshold
        Count at this threshold, instead of searching a grid.
    json
        Print JSON instead of the tables.
    """
    config = load_room_config(room) if room else None
    fold_count = 1 if single_fold else 2
    if ctl and len(ctl) > fold_count:
        raise InputError("--ctl: give one checkpoint; or without --everyone, one for each fold")
    clips = [c.with_boxes(select_identified(f.boxes) for f in c.frames) for c in read_clips(labels)]
    with prefix_errors(str(labels)):
        camera_names = matching.get_camera_names(clips)
        if not len((folds := split_identity_folds(clips))[0]):
            raise InputError("its labels have no `person_id`")
        if not (has_images := all(clip.has_images() for clip in clips)) and ctl:
            raise InputError("lacks the images that --ctl needs")
    if config and (missing := [name for name in camera_names if name not in config.cameras]):
        raise InputError(f"{room}: has no camera named {missing[0]}")
    track_sequences = predictions.read_predictions(clips, tracks) if tracks else []
    track_clips = [clips[index].with_boxes(boxes) for index, boxes in enumerate(track_sequences)]
    fold_extractors = [load_feature_extractors(["dl"], path, device) for path in ctl or []]
    extractors = load_feature_extractors(["ch"] if has_images else [], None, None)
    if len(fold_extractors) == 1:  # embeddings of two networks are not comparable for counting
        extractors |= fold_extractors.pop()

    clips = [matching.add_clip_features(clip, extractors) for clip in clips]
    matching_inputs = recordings = matching.build_recordings(clips)
    fps = fps or (VideoFile(clips[0].video).fps if clips[0].video and has_images else FRIDA_FPS)
    rig = matching.CameraRig(config or _calibrate_room(recordings, fps, height), camera_names, fps)
    if not single_fold:
        matching_inputs = []
        for ids, embedder in zip(folds, fold_extractors or [{}, {}], strict=True):
            fold = [matching.add_clip_features(clip.filter_by_ids(ids), embedder) for clip in clips]
            matching_inputs += matching.build_recordings(fold)
    counting_inputs = list(map(matching.remove_ids, recordings))
    if tracks:
        track_clips = [matching.add_clip_features(clip, extractors) for clip in track_clips]
        counting_inputs = matching.build_recordings(track_clips)
    matching_sets = matching.list_feature_sets([*extractors, "dl"] if ctl else [*extractors])
    counting_sets = matching.list_feature_sets([*extractors])
    matches = matching.evaluate_matches(rig, matching_inputs, matching_sets)
    counts = matching.evaluate_counting(rig, recordings, counting_inputs, counting_sets, threshold)
    report = {"folds": fold_count, "matching": matches, "counting": counts}
    print(dumps(report, indent=1) if json else _format_matching_report(report))


def _load_labeled_frames(
    labels: Path, boxes_path: Path | None, masks: Path | None, model_options: ModelArguments
) -> dict[str, LabeledFrames]:
    clips = read_clips(labels)
    clip_masks = [predictions.load_clip_mask(masks, clip) if masks else None for clip in clips]
    if boxes_path:
        box_sequences = predictions.read_predictions(clips, boxes_path)
    else:
        box_sequences = predictions.run_detector(clips, load_model(model_options.to_config()))
    frames = map(predictions.pair_with_labels, clips, box_sequences, clip_masks)
    return dict(zip((clip.name for clip in clips), frames, strict=True))


def _calibrate_room(recordings: list[matching.Recording], fps: float, height: float) -> RoomConfig:
    from fisheye_perception.calibration.solver import calibrate_cameras

    frame_sets = list(matching.to_frame_sets(list(chain.from_iterable(recordings)), fps))
    with prefix_errors("without --room, the labels must calibrate the cameras"):
        calibration = calibrate_cameras(frame_sets, height)
    cameras = {}
    for name, lens in calibration.lenses.items():
        pose = camera.pose_to_raw_config(calibration.poses[name])
        cameras[name] = {"source": name, "lens": camera.lens_to_raw_config(lens), "pose": pose}
    return parse_room_config({"cameras": cameras}, Path())


def _format_matching_report(report: dict[str, Any]) -> str:
    protocol = "everyone at once" if report["folds"] == 1 else "in two folds"
    tables = []
    for metric in ("QMS", "mAP"):
        rows = [
            (row, {pair: metrics[metric] for pair, metrics in by_pair.items()})
            for row, by_pair in report["matching"].items()
        ]
        formats = dict.fromkeys(rows[0][1], ".2f")
        tables.append(f"{metric}, {protocol}\n{format_table(rows, formats)}")
    counts = format_table(list(report["counting"].items()), matching.COUNTING_COLUMNS)
    return "\n\n".join([*tables, f"Count, everyone at once\n{counts}"])


def format_table(rows: list[tuple[str, Metrics]], formats: dict[str, str]) -> str:
    """Format named rows. `formats` maps each column to its format specification."""
    name_width = max(len(name) for name, _ in rows)
    lines = [("", list(formats))] + [
        (name, ["-" if row[key] is None else format(row[key], formats[key]) for key in formats])
        for name, row in rows
    ]
    widths = [max(11, len(column) + 2) for column in formats]
    return "\n".join(
        name.ljust(name_width) + "".join(map(str.rjust, cells, widths)) for name, cells in lines
    )
