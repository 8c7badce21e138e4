"""Loads the models that run in PyTorch."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from fisheye_perception.config.room import ModelConfig, is_onnx
from fisheye_perception.detection.appearance import FeatureExtractor, pad_crop
from fisheye_perception.detection.backends.accurate import AccurateBackend
from fisheye_perception.detection.backends.aggregation import AggregatingBackend
from fisheye_perception.detection.backends.base import LoadedModel
from fisheye_perception.detection.backends.compact import CompactBackend
from fisheye_perception.detection.backends.compact_gpu import (
    GpuCompactBackend,
    create_candidate_engines,
)
from fisheye_perception.detection.backends.rapid import RAPID_CONFIG_KEYS, RapidBackend
from fisheye_perception.detection.models.compact import load_onnx
from fisheye_perception.detection.models.ctl import load_ctl
from fisheye_perception.detection.models.detr import DetrPersonDetector
from fisheye_perception.detection.models.rapid import fuse_batch_norms, load_rapid
from fisheye_perception.detection.scoring import ScoreCalibration
from fisheye_perception.detection.torch_engine import TorchEngine, autocast_half, select_device
from fisheye_perception.runtime import get_cpu_count


def load_torch_model(config: ModelConfig, path: Path, thread_count: int) -> LoadedModel:
    """Load the compact model's floating-point file, or a RAPiD checkpoint."""
    device = _prepare_device(config.device, thread_count)
    is_gpu = device.type == "cuda"
    if is_onnx(path):
        create_compact = _load_compact_backend(path, device)
        calibration = ScoreCalibration.load()
        if config.model != "accurate":
            return LoadedModel(create_compact, calibration, is_gpu)
        detr = TorchEngine(DetrPersonDetector(), device)
        return LoadedModel(lambda: AccurateBackend(create_compact(), detr), calibration, is_gpu)
    network = fuse_batch_norms(load_rapid(path, aggregating=bool(config.aggregation)))
    if config.aggregation:
        network.to(device, memory_format=torch.channels_last)
        flow_guided = config.aggregation == "fgfa"
        create_aggregating = partial(AggregatingBackend, network, config.rapid_size, flow_guided)
        return LoadedModel(create_aggregating, used_keys=RAPID_CONFIG_KEYS)
    create_rapid = partial(RapidBackend, TorchEngine(network, device), config.rapid_size)
    return LoadedModel(create_rapid, supports_batching=is_gpu, used_keys=RAPID_CONFIG_KEYS)


def load_embedder(path: Path, device: str | None, thread_count: int) -> FeatureExtractor:
    """Return the extractor of the feature `dl`, from a CTL checkpoint."""
    engine = TorchEngine(load_ctl(path), _prepare_device(device, thread_count), autocast_half)
    return lambda crops: np.stack(engine.run_batch([pad_crop(crop) for crop in crops]))


def _load_compact_backend(path: Path, device: torch.device) -> Callable[[], CompactBackend]:
    network = fuse_batch_norms(load_onnx(path))
    if device.type == "cuda":
        return partial(GpuCompactBackend, create_candidate_engines(network, device))
    return partial(CompactBackend, TorchEngine(network, device))


def _prepare_device(name: str | None, thread_count: int) -> torch.device:
    torch.set_num_threads(thread_count or get_cpu_count())
    return select_device(name)
