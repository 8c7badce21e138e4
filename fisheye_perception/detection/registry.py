"""Loads a model by name or path. Only the models that need PyTorch import it."""

from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from fisheye_perception.config.room import (
    MAX_CAMERAS,
    MODEL_NAMES,
    ModelConfig,
    RoomConfig,
    is_onnx,
)
from fisheye_perception.detection.appearance import FeatureExtractors, compute_hue_histograms
from fisheye_perception.detection.backends.base import LoadedModel
from fisheye_perception.detection.backends.compact import CompactBackend
from fisheye_perception.detection.backends.rapid import RAPID_CONFIG_KEYS, RapidBackend
from fisheye_perception.detection.backends.yolo import OrientedYoloBackend, UprightYoloBackend
from fisheye_perception.detection.corrections import CorrectionFilter
from fisheye_perception.detection.detector import Detector
from fisheye_perception.detection.image_faults import ImageFaultDetector
from fisheye_perception.detection.mask import Mask
from fisheye_perception.detection.onnx_engine import RAPID_FORMAT, ULTRALYTICS_FORMAT, OnnxEngine
from fisheye_perception.detection.scoring import ScoreCalibration
from fisheye_perception.detection.yolo_network import YoloNetwork
from fisheye_perception.errors import InputError, prefix_errors, require_extra
from fisheye_perception.runtime import MODEL_DIRECTORY

COMPACT_PATH = MODEL_DIRECTORY / "compact.onnx"
COMPACT_FLOAT_PATH = MODEL_DIRECTORY / "compact-float.onnx"
CHECKPOINT_HEADER_BYTES = 65_536  # of its pickle, which comes first and names its classes
_CAMERA_POOL = ThreadPoolExecutor(MAX_CAMERAS)  # starts its threads on first use


def needs_pytorch(config: ModelConfig) -> bool:
    """Return whether the model needs PyTorch, as all but an ONNX model on the CPU do."""
    is_onnx_model = config.model in ("compact", "compact-float") or is_onnx(Path(config.model))
    return config.device == "cuda" or not is_onnx_model


def load_model(config: ModelConfig, thread_count: int = 0) -> LoadedModel:
    """Load a model, with a room's feature extractors. A `thread_count` of 0 uses all cores."""
    with prefix_errors("model"):
        model = _load_detection_model(config, thread_count)
    if not isinstance(config, RoomConfig):
        return model
    features, ctl = config.fusion.appearance_features, config.fusion.ctl
    with prefix_errors("fusion"):
        extractors = load_feature_extractors(features, ctl, config.device, thread_count)
    return replace(model, feature_extractors=extractors)


def has_same_model(first: RoomConfig, second: RoomConfig) -> bool:
    """Return whether one loaded model serves both rooms."""
    get_settings = attrgetter(*ModelConfig.model_fields, "fusion.appearance_features", "fusion.ctl")
    return bool(get_settings(first) == get_settings(second))


class ModelCache:
    """Loads each distinct model once, for the rooms of one process."""

    def __init__(self) -> None:
        self._models: list[tuple[RoomConfig, LoadedModel]] = []

    def load_model(self, room: RoomConfig, thread_count: int = 0) -> LoadedModel:
        """Return the room's model. `thread_count` applies only if it is not loaded yet."""
        for other_room, model in self._models:
            if has_same_model(room, other_room):
                return model
        model = load_model(room, thread_count)
        self._models.append((room, model))
        return model


def load_feature_extractors(
    features: Collection[str], ctl: str | Path | None, device: str | None, thread_count: int = 0
) -> FeatureExtractors:
    """Return the extractors of those `features` that are computed from images."""
    extractors: FeatureExtractors = {"ch": compute_hue_histograms} if "ch" in features else {}
    if "dl" in features:
        if ctl is None:
            raise InputError("the feature dl needs a CTL checkpoint: give its path as `ctl`")
        if not Path(ctl).is_file():
            raise InputError(f"{ctl}: no such CTL checkpoint")
        with require_extra("torch"):
            from fisheye_perception.detection.torch_models import load_embedder

            extractors["dl"] = load_embedder(Path(ctl), device, thread_count)
    return extractors


def _load_detection_model(config: ModelConfig, thread_count: int) -> LoadedModel:
    path = get_float_weights_path(config)
    if needs_pytorch(config):
        with require_extra("accurate" if config.model == "accurate" else "torch"):
            from fisheye_perception.detection.torch_models import load_torch_model

            return load_torch_model(config, path, thread_count)
    engine = OnnxEngine(COMPACT_PATH if config.model == "compact" else path, thread_count)
    if engine.format == RAPID_FORMAT:
        create_backend = partial(RapidBackend, engine, config.rapid_size)
        return LoadedModel(create_backend, used_keys=RAPID_CONFIG_KEYS)
    if engine.format == ULTRALYTICS_FORMAT:
        with prefix_errors(str(path)):
            network = YoloNetwork(engine.session)
        backend_type = OrientedYoloBackend if network.is_oriented else UprightYoloBackend
        return LoadedModel(partial(backend_type, network))
    return LoadedModel(partial(CompactBackend, engine), ScoreCalibration.load())


def get_float_weights_path(config: ModelConfig) -> Path:
    """Return the user's file; or for a model's name, the compact model in floating point."""
    path = COMPACT_FLOAT_PATH if config.model in MODEL_NAMES else Path(config.model)
    if not path.is_file():
        raise InputError(f"{path}: no such file; the models' names are {', '.join(MODEL_NAMES)}")
    if is_onnx(path) and config.aggregation:
        raise InputError(f"{path}: `aggregation` needs a RAPiD checkpoint, not an ONNX model")
    if not is_onnx(path) and _is_ultralytics_checkpoint(path):
        raise InputError(
            f"{path}: an Ultralytics checkpoint; convert it with `yolo export format=onnx`"
        )
    return path


def _is_ultralytics_checkpoint(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:  # the loader reports an unreadable file
        return b"ultralytics.nn." in file.read(CHECKPOINT_HEADER_BYTES)
    return False


def create_camera_detector(
    room: RoomConfig,
    camera_name: str,
    model: LoadedModel,
    checks_faults: bool = True,
    corrections: CorrectionFilter | None = None,
) -> Detector[Any]:
    """Return a detector for one camera. `checks_faults` enables `ImageFaultDetector`."""
    camera = room.cameras[camera_name]
    fault_detector = ImageFaultDetector.from_config(camera) if checks_faults else None
    with prefix_errors(f"cameras.{camera_name}.mask"):
        mask = Mask.from_config(camera)
    return Detector(
        model, room.min_score, mask, room.repp_delay, fault_detector, camera.lens, corrections
    )


def map_cameras[Job, Result](
    model: LoadedModel, function: Callable[[Job], Result], jobs: Iterable[Job]
) -> list[Result]:
    """Apply `function` to one job per camera: concurrently, if `model` then batches them."""
    map_function = _CAMERA_POOL.map if model.supports_batching else map
    return list(map_function(function, jobs))
