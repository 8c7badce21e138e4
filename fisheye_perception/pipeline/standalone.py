"""What `fisheye count` and the Python API share, since both count without a node."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from fisheye_perception.config.camera import CameraConfig
from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.config.room import ModelConfig, RoomConfig
from fisheye_perception.errors import InputError
from fisheye_perception.faults import FaultCode
from fisheye_perception.io.sources import Source, open_source
from fisheye_perception.pipeline.pipeline import InputBatch, Pipeline
from fisheye_perception.timing import DEFAULT_RATE, MIN_RATE

DEFAULT_CAMERA_NAME = "camera"
# With one of these, a camera gives no count until its setup is changed.
_SETUP_FAULT_CODES = (FaultCode.LENS_MISMATCH, FaultCode.IMAGE_LAYOUT, FaultCode.IMAGE_EXCLUDED)


def open_single_camera(
    address: str, fps: float | None, model_config: ModelConfig
) -> tuple[RoomConfig, dict[str, Source]]:
    """Return a room of one uncalibrated camera, and its opened source by the camera's name."""
    # Opened here, so that an error does not name a key of a room file.
    source = open_source(address, fps or DEFAULT_RATE, CameraConfig.model_construct(source=address))
    # A recording that is slower than the rate would time out between its frames.
    rate = DEFAULT_RATE if math.isinf(source.duration) else min(source.fps, DEFAULT_RATE)
    raw_config = {
        "cameras": {DEFAULT_CAMERA_NAME: {"source": address, "fps": fps}},
        "rate": max(rate, MIN_RATE),
        **vars(model_config),
    }
    return parse_room_config(raw_config, Path.cwd()), {DEFAULT_CAMERA_NAME: source}


def stop_on_setup_faults(
    frame_batches: Iterable[InputBatch], pipeline: Pipeline, camera_count: int
) -> Iterator[InputBatch]:
    """Raise InputError if every camera has had a setup fault from the start."""
    for frame_batch in frame_batches:
        yield frame_batch
        if not pipeline.fusion_stage.handled_count:
            faults = [f for f in pipeline.get_faults() if f.code in _SETUP_FAULT_CODES]
            if faults and len({fault.camera for fault in faults}) >= camera_count:
                is_lens = faults[0].code is FaultCode.LENS_MISMATCH  # its message names the camera
                raise InputError(faults[0].message if is_lens else str(faults[0]))
