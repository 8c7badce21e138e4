"""`fisheye detect` and `fisheye export`."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path

from fisheye_perception.cli.model_options import (
    DEFAULT_MODEL_OPTIONS,
    ModelArguments,
    apply_fusion_options,
)
from fisheye_perception.cli.options import Duration, Fps, Output, Score
from fisheye_perception.cli.signals import DeferredSignals
from fisheye_perception.config.camera import CameraConfig
from fisheye_perception.config.fusion import FusionConfig
from fisheye_perception.config.room import is_onnx
from fisheye_perception.config.secrets import redact_url
from fisheye_perception.datasets.box_file import BoxFrame, open_box_writer
from fisheye_perception.detection.detector import Detector
from fisheye_perception.detection.image_faults import ImageFaultDetector
from fisheye_perception.detection.mask import Mask
from fisheye_perception.detection.registry import load_feature_extractors, load_model
from fisheye_perception.errors import InputError, require_extra
from fisheye_perception.faults import Fault
from fisheye_perception.files import check_output_paths, write_atomically
from fisheye_perception.io.frame import CameraFaultError, Frame, limit_duration, skip_unreadable
from fisheye_perception.io.sources import open_source
from fisheye_perception.progress import show_progress
from fisheye_perception.timing import DEFAULT_RATE
from fisheye_perception.types import Boxes
from fisheye_perception.visualization import draw_boxes, open_annotated_writer

log = logging.getLogger(__name__)


@dataclass
class _PendingFrame:
    frame: Frame
    skipped_count: int
    faults: tuple[Fault, ...] = ()
    boxes: Boxes | None = None


def detect(
    source: str,
    /,
    *,
    output: Output,
    model_options: ModelArguments = DEFAULT_MODEL_OPTIONS,
    min_score: Score | None = None,
    repp: bool = False,
    fps: Fps = DEFAULT_RATE,
    mask: Path | None = None,
    duration: Duration = None,
    annotated: Path | None = None,
    features: str | None = None,
    ctl: str | None = None,
) -> None:
    """Detect people in an image, directory, video or stream. Ctrl-C saves the results so far.

    Parameters
    ----------
    source
        A path, an RTSP or HTTP address, or a V4L2 device.
    output
        The box file to write.
    min_score
        The lowest score to keep. By default 0.4, and 0.1 while someone is there: low scores help
        `fisheye track` and `fisheye fuse`. For the boxes alone, give 0.4.
    repp
        Link the boxes over time, as `fisheye repp` does.
    fps
        Frames per second, for a directory.
    mask
        An image that is white where people count.
    duration
        Stop after this many seconds of the source.
    annotated
        Also draw the boxes: into an image, a video or a directory.
    features
        Also store the features for `fisheye fuse --method paper`: ch, dl or dl+ch.
    ctl
        The CTL checkpoint, for dl.
    """
    check_output_paths([source, mask, model_options.model, ctl], [output, annotated])
    fusion = apply_fusion_options(FusionConfig(), "paper", {"features": features, "ctl": ctl})
    camera = CameraConfig.model_construct(source=source)
    frame_source = open_source(source, fps, camera)
    fault_detector = ImageFaultDetector.from_config(camera)
    region = Mask(mask) if mask else None
    config = model_options.to_config()
    extractors = load_feature_extractors(fusion.appearance_features, fusion.ctl, config.device)
    model = replace(load_model(config), feature_extractors=extractors)
    create_detector = partial(Detector, model, min_score, region, math.inf if repp else None)
    frames = limit_duration(frame_source.read_frames(), duration, attrgetter("timestamp"))
    frames = show_progress(frames, "Detecting", frame_source.frame_count)
    with (
        DeferredSignals(ignores_sigint=True) as signals,
        open_box_writer(output) as write_frame,
        open_annotated_writer(annotated, frame_source.fps) as write_image,
    ):
        frames = signals.take_until_signal(frames)
        box_frame = None
        for frame, box_frame in _detect_frames(
            frames, create_detector, fault_detector, bool(write_image)
        ):
            write_frame(box_frame)
            if write_image:
                write_image(frame.image_id, draw_boxes(frame.decode_image(), box_frame.boxes))
        if not box_frame:
            raise InputError(f"{redact_url(source)}: no frame could be read")


def _detect_frames(
    frames: Iterable[Frame],
    create_detector: Callable[..., Detector[_PendingFrame]],
    fault_detector: ImageFaultDetector,
    keeps_images: bool,
) -> Iterator[tuple[Frame, BoxFrame]]:
    """Yield each readable frame in order, with its boxes and faults.

    A frame that `fisheye count` would drop goes to a second detector: it still gets boxes, as
    an ordinary photograph should, and it does not change those of the usable frames.
    """
    detector, fallback_detector = create_detector(fault_detector), create_detector()
    queue: deque[_PendingFrame] = deque()

    def pop_frames(results: list[tuple[_PendingFrame, Boxes]]) -> Iterator[tuple[Frame, BoxFrame]]:
        for entry, boxes in results:
            entry.boxes = boxes
        while queue and (ready_boxes := queue[0].boxes) is not None:
            entry = queue.popleft()
            box_frame = BoxFrame(entry.frame.image_id, entry.frame.file_name, ready_boxes)
            yield (
                entry.frame,
                replace(box_frame, faults=entry.faults, skipped_count=entry.skipped_count),
            )

    skipped_count = 0
    previous_faults: tuple[Fault, ...] = ()
    for frame in frames:
        pending = _PendingFrame(
            frame if keeps_images else replace(frame, load=bytes), skipped_count
        )
        skipped_count += 1
        results = []
        with skip_unreadable(frame):
            content = frame.load()
            try:
                results = detector.update(frame.timestamp, content, pending)
                results += fallback_detector.flush()
                pending.faults = tuple(detector.faults)
            except CameraFaultError as error:
                results = fallback_detector.update(frame.timestamp, content, pending)
                pending.faults = (Fault(error.code, str(error)),)
            queue.append(pending)
            skipped_count = 0
            for fault in set(pending.faults).difference(previous_faults):
                log.warning("%s: %s", frame.file_name, fault)
            previous_faults = pending.faults
        yield from pop_frames(results)
    yield from pop_frames(detector.flush() + fallback_detector.flush())


def export(checkpoint: Path, /, *, output: Output) -> None:
    """Convert a RAPiD checkpoint to an ONNX model, which runs without PyTorch.

    Parameters
    ----------
    checkpoint
        The authors' file, or one that `fisheye train` wrote.
    output
        The .onnx file to write. It serves any --rapid-size.
    """
    check_output_paths([checkpoint], [output])
    if not is_onnx(output):
        raise InputError(f"{output}: the name must end in .onnx")
    if not checkpoint.is_file():
        raise InputError(f"{checkpoint}: no such file")
    with require_extra("torch"):
        from fisheye_perception.detection.models.rapid import export_rapid, load_rapid
    with write_atomically(output) as temporary:
        temporary.write_bytes(export_rapid(load_rapid(checkpoint)).SerializeToString())
