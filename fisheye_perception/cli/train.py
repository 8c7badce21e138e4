"""`fisheye train` and `fisheye adapt`."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fisheye_perception.cli.model_options import DEFAULT_MODEL_OPTIONS, ModelArguments
from fisheye_perception.cli.options import Fps, Output, StepCount, make_range_validator
from fisheye_perception.config.room import DEFAULT_MODEL, Device, ModelConfig, is_onnx
from fisheye_perception.config.secrets import redact_url
from fisheye_perception.datasets.clips import Clip, read_clips
from fisheye_perception.datasets.coco import read_coco
from fisheye_perception.detection.registry import COMPACT_FLOAT_PATH, get_float_weights_path
from fisheye_perception.errors import InputError, require_extra
from fisheye_perception.io.sources import open_source
from fisheye_perception.timing import DEFAULT_RATE
from fisheye_perception.training.pseudo_labels import generate_pseudo_labels, select_training_frames
from fisheye_perception.types import Boxes

GENERAL_STEP_COUNT = 11000
TEACHER_STEP_COUNT = 2500
CPU_BATCH_SIZE = 16
CUDA_BATCH_SIZE = 96
FINE_TUNING_STEP_COUNT = 1000
_TEST_FOLD = Parameter(name="--held-out", validator=make_range_validator(1, 2))

log = logging.getLogger(__name__)


def train(
    *,
    output: Output,
    labels: Path | None = None,
    coco: Path | None = None,
    model_options: ModelArguments = DEFAULT_MODEL_OPTIONS,
    steps: StepCount | None = None,
    rooms: Annotated[int, Parameter(validator=make_range_validator(1, 100_000))] = 500,
    batch_size: Annotated[int | None, Parameter(validator=make_range_validator(4, 1024))] = None,
    teacher_steps: Annotated[
        int | None, Parameter(validator=make_range_validator(0, 10**7))
    ] = None,
    ctl: str | None = None,
    people: Annotated[int, Parameter(validator=make_range_validator(2, 256))] = 16,
    test_fold: Annotated[int | None, _TEST_FOLD] = None,
) -> None:
    """Train a model, and print its path. The same command resumes an interrupted run.

    Parameters
    ----------
    output
        The directory for the model and the training state.
    labels
        Fine-tune on a box file beside its images, or on a dataset directory.
    coco
        COCO's directory or instances file. Without --labels, run the shipped model's recipe.
    steps
        The number of batches: by default 1,000 with --labels, else 11,000.
    rooms
        The number of simulated rooms, of four images each, in the shipped model's recipe.
    batch_size
        The images in a batch of that recipe: by default 16, or 96 with CUDA.
    teacher_steps
        The batches that train the recipe's teacher: by default 2,500 with CUDA, and else 0, which
        turns distillation off.
    ctl
        Train the baseline matcher's embedding instead of a detector, on --labels with person ids.
        Start from `imagenet`, or from this CTL checkpoint.
    people
        The number of people, with four crops each, in a CTL batch.
    test_fold
        Exclude this fold, 1 or 2, of `fisheye eval match`'s people from CTL's training.
    """
    config = model_options.to_config()
    steps = steps or (FINE_TUNING_STEP_COUNT if labels else GENERAL_STEP_COUNT)
    if (labels or not coco) and (batch_size, teacher_steps) != (None, None):
        raise InputError("--batch-size and --teacher-steps need --coco without --labels")
    if ctl is None:
        if test_fold:
            raise InputError("--held-out needs --ctl")
        if labels:
            print(_fine_tune_detector(config, labels, coco, steps, output))
        elif coco:
            print(
                _train_general_model(config, coco, rooms, batch_size, teacher_steps, steps, output)
            )
        else:
            raise InputError("give --labels to fine-tune, or --coco for the shipped model's recipe")
        return
    if not labels or coco or config.model != DEFAULT_MODEL:
        raise InputError("--ctl needs --labels, and accepts neither --coco nor --model")
    clips = read_clips(labels)
    checkpoint = None if ctl == "imagenet" else Path(ctl)
    options = {"--ctl": checkpoint or ctl, "--labels": labels}
    with require_extra("train"):
        from fisheye_perception.training.ctl import train_ctl
        from fisheye_perception.training.loop import prepare_run

        batch_options = {"--people": people, "--held-out": test_fold}
        run = prepare_run(output, steps, config.device, options | batch_options)
        print(train_ctl(checkpoint, clips, people, test_fold, run))


def _get_initial_weights(config: ModelConfig, coco: Path | None) -> Path:
    weights = get_float_weights_path(config)
    if not is_onnx(weights) and coco:
        raise InputError("--coco: RAPiD is fine-tuned on --labels only")
    if config.model == "accurate":
        raise InputError("--model accurate cannot be trained; `fisheye adapt` distills it")
    return weights


def _train_general_model(
    config: ModelConfig,
    coco: Path,
    room_count: int,
    batch_size: int | None,
    teacher_step_count: int | None,
    step_count: int,
    output_directory: Path,
) -> Path:
    weights = _get_initial_weights(config, coco)
    photos = read_coco(coco)
    with require_extra("train"):
        from fisheye_perception.detection.torch_engine import select_device
        from fisheye_perception.training.loop import prepare_run
        from fisheye_perception.training.recipe import Recipe, train_general_model

        is_cuda = select_device(config.device).type == "cuda"
        batch_size = batch_size or (CUDA_BATCH_SIZE if is_cuda else CPU_BATCH_SIZE)
        if teacher_step_count is None:
            teacher_step_count = TEACHER_STEP_COUNT if is_cuda else 0
        options = {
            "--model": weights,
            "--coco": coco,
            "--rooms": room_count,
            "--batch-size": batch_size,
            "--teacher-steps": teacher_step_count,
        }
        run = prepare_run(output_directory, step_count, config.device, options)
        recipe = Recipe(room_count, batch_size, teacher_step_count)
        return train_general_model(weights, photos, recipe, run)


def _fine_tune_detector(
    config: ModelConfig, labels: Path, coco: Path | None, step_count: int, output_directory: Path
) -> Path:
    weights = _get_initial_weights(config, coco)
    clips = _drop_crowd_frames(read_clips(labels))
    if not any(len(frame.boxes) for clip in clips for frame in clip.frames):
        raise InputError(f"{labels}: has no boxes to train on")
    images: list[tuple[Path, Boxes]] = []
    for clip in clips:
        images += zip(clip.list_image_paths(), (frame.boxes for frame in clip.frames), strict=True)
        if clip.frames[0].axis_aligned:
            log.warning("%s: its boxes are axis-aligned, and will train wrong angles", clip.name)
    photos = read_coco(coco) if coco else []
    options = {"--model": weights, "--labels": labels, "--coco": coco}
    rapid_options = {"--aggregation": config.aggregation, "--rapid-size": config.rapid_size}
    with require_extra("train"):
        from fisheye_perception.training import compact, loop, rapid

        run = loop.prepare_run(output_directory, step_count, config.device, options | rapid_options)
        if not is_onnx(weights):
            return rapid.train_rapid(config, clips, run)
        return compact.fine_tune_model(weights, images, photos, run)


def _drop_crowd_frames(clips: list[Clip]) -> list[Clip]:
    """A crowd's people have no boxes, so its frame would teach the model to miss them."""
    if crowd_count := sum(bool(frame.crowds) for clip in clips for frame in clip.frames):
        log.warning("skipped %d frames with a crowd region", crowd_count)
    clips = [replace(clip, frames=[f for f in clip.frames if not f.crowds]) for clip in clips]
    return [clip for clip in clips if clip.frames]


def adapt(
    video: str,
    /,
    *,
    output: Output = Path("adapted"),
    frames: Annotated[int, Parameter(validator=make_range_validator(1, 2000))] = 160,
    steps: StepCount = 600,
    fps: Fps = DEFAULT_RATE,
    device: Device | None = None,
) -> None:
    """Fine-tune the default model for one site without labels, and print the new model's path.

    Parameters
    ----------
    video
        A video or an image directory, with people in as many positions as possible.
    output
        The directory for the model, the pseudo-labels and the training state.
    frames
        The number of frames to label and train on.
    steps
        The number of batches.
    fps
        The frame rate of an image directory.
    device
        By default, CUDA if it is available.
    """
    source = open_source(video, fps)
    if source.frame_count is None:
        raise InputError(f"{redact_url(video)}: is live; record it first")
    with require_extra("accurate"):
        from fisheye_perception.training import compact, loop
    options = {"VIDEO": Path(video), "--frames": frames, "--fps": fps}
    run = loop.prepare_run(output, steps, device, options)
    if not (training_frames := select_training_frames(source, frames)):
        raise InputError(f"{video}: no frame could be read")
    images = generate_pseudo_labels(training_frames, output / "labels.json", device)
    print(compact.fine_tune_model(COMPACT_FLOAT_PATH, images, [], run))
