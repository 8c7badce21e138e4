"""Fine-tuning of the compact model, and the steps that its full recipe shares."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fisheye_perception.datasets.coco import CocoImage
from fisheye_perception.detection.backends.compact import BOX_MARGIN
from fisheye_perception.detection.models import compact
from fisheye_perception.files import write_atomically
from fisheye_perception.training import samples
from fisheye_perception.training.loop import TrainingRun, train_network
from fisheye_perception.training.losses import compute_detection_loss
from fisheye_perception.training.mosaics import MosaicDataset
from fisheye_perception.training.quantization import quantize_model
from fisheye_perception.training.samples import LabeledImages, Sample, Sampler

FINE_TUNING_LEARNING_RATE = 3e-4
BACKBONE_RATE_FACTOR = 0.4  # the backbone was pretrained on far more images than these
CALIBRATION_IMAGE_COUNT = 48


def fine_tune_model(
    initial_weights: Path, images: LabeledImages, photos: list[CocoImage], run: TrainingRun
) -> Path:
    """Train on fisheye `images`, and return the model's path. `photos` prevent forgetting."""
    # The detector adds the margin again.
    images = [(image, replace(boxes, xywha=boxes.xywha / BOX_MARGIN)) for image, boxes in images]
    samplers: list[Sampler[Sample]] = [samples.FisheyeCropDataset(images).sample] * 8
    if photos:
        samplers += [MosaicDataset(photos).sample] * 4
    network = compact.load_onnx(initial_weights).train()
    freeze_slow_layers(network)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval()  # one site's statistics would not generalize

    def compute_step_loss(step: int) -> Tensor:
        batch_images, labels = load_batch(samplers, step)
        return compute_detection_loss(network(batch_images.to(run.device)), labels.to(run.device))

    groups = make_parameter_groups(network, FINE_TUNING_LEARNING_RATE)
    return write_models(train_network(network, groups, compute_step_loss, run), samplers, run)


def load_batch(samplers: Sequence[Sampler[Sample]], step: int) -> tuple[Tensor, Tensor]:
    """Return an augmented image from each sampler, and their padded labels, in radians."""
    augmented = [partial(samples.augment_sample, sampler) for sampler in samplers]
    images, image_labels = zip(*samples.sample_batch(augmented, step), strict=True)
    labels = np.zeros((len(images), max(1, *map(len, image_labels)), 6), np.float32)
    for padded, rows in zip(labels, image_labels, strict=True):
        padded[: len(rows)] = rows * [1, 1, 1, 1, np.pi / 180, 1]
    return torch.from_numpy(np.stack(images)), torch.from_numpy(labels)


def freeze_slow_layers(network: compact.CompactNetwork) -> None:
    """The stem and the depthwise kernels hold few weights, but are slow to train on a CPU."""
    network.to8[: compact.STEM_LAYER_COUNT].requires_grad_(False).eval()
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups > 1:
            layer.requires_grad_(False)


def make_parameter_groups(network: nn.Module, learning_rate: float) -> list[dict[str, Any]]:
    """Return the optimizer's groups: the compact network's backbone, and the rest."""
    trainable = [(name, value) for name, value in network.named_parameters() if value.requires_grad]
    backbone = [value for name, value in trainable if name.startswith("to")]
    head = [value for name, value in trainable if not name.startswith("to")]
    return [
        {"params": backbone, "lr": BACKBONE_RATE_FACTOR * learning_rate},
        {"params": head, "lr": learning_rate},
    ]


def write_models(network: nn.Module, samplers: list[Sampler[Sample]], run: TrainingRun) -> Path:
    """Write the float model, and the 8-bit one, whose path is returned."""
    float_path, quantized_path = run.directory / "model-float.onnx", run.directory / "model.onnx"
    with write_atomically(float_path) as temporary_path:
        compact.save_onnx(network, temporary_path)
    # Evenly spaced, so that each dataset keeps its proportion.
    indices = np.linspace(0, len(samplers), CALIBRATION_IMAGE_COUNT, endpoint=False, dtype=int)
    images, _ = load_batch([samplers[index] for index in indices], run.step_count)
    with write_atomically(quantized_path) as temporary_path:
        quantize_model(float_path, temporary_path, list(images.numpy()))
    return quantized_path
