"""Fine-tuning of RAPiD (Duan et al., 2020), with or without feature aggregation."""

import math
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fisheye_perception.config.room import ModelConfig
from fisheye_perception.datasets.clips import Clip
from fisheye_perception.detection.backends import aggregation
from fisheye_perception.detection.backends.rapid import Letterbox
from fisheye_perception.detection.models import rapid
from fisheye_perception.files import write_atomically
from fisheye_perception.geometry.boxes import compute_iou
from fisheye_perception.training import samples
from fisheye_perception.training.loop import CHECKPOINT_FILE, TrainingRun, train_network
from fisheye_perception.types import Array, BgrImage

LEARNING_RATE = 2e-5
BATCH_SIZE = 2
NEIGHBOR_COUNT = 2  # sampled from the window, since all ten would not fit in memory
IGNORE_IOU = 0.6
IGNORE_CANDIDATE_COUNT = 2000  # the highest scores; the others add too little loss to matter
_ANCHOR_SIZES = np.reshape(rapid.ANCHORS, (-1, 2))


def train_rapid(config: ModelConfig, clips: list[Clip], run: TrainingRun) -> Path:
    """Fine-tune `config.model`, and return the path of a checkpoint in the authors' format."""
    # It stays in evaluation mode: batches this small would corrupt the batch norm statistics.
    is_aggregating = bool(config.aggregation)
    network = rapid.load_rapid(Path(config.model), aggregating=is_aggregating, for_training=True)
    dataset = WindowDataset(clips, config.rapid_size, NEIGHBOR_COUNT if is_aggregating else 0)

    def compute_sample_loss(images: list[BgrImage], xywha: Array) -> Tensor:
        window = [aggregation.FrameFeatures(network, image) for image in images]
        feature_maps = window[0].feature_maps
        if is_aggregating:
            feature_maps = aggregation.aggregate_features(
                network, window[0], window, flow_guided=config.aggregation == "fgfa"
            )
        return compute_rapid_loss(network.run_heads(feature_maps), xywha)

    def compute_step_loss(step: int) -> Tensor:
        batch = samples.sample_batch([dataset.sample] * BATCH_SIZE, step)
        return torch.stack([compute_sample_loss(*sample) for sample in batch]).mean()

    groups = [{"params": network.parameters(), "lr": LEARNING_RATE}]
    trained = train_network(network, groups, compute_step_loss, run)
    with write_atomically(run.directory / CHECKPOINT_FILE) as temporary_path:
        rapid.save_rapid(trained, temporary_path)
    return run.directory / CHECKPOINT_FILE


class WindowDataset:
    """Full frames with temporal neighbors, all under the same random augmentation."""

    def __init__(self, clips: list[Clip], side: int, neighbor_count: int) -> None:
        self._frames = [
            (paths, index, frame.boxes.xywha)
            for clip, paths in ((clip, clip.list_image_paths()) for clip in clips)
            for index, frame in enumerate(clip.frames)
        ]
        self._side = side
        self._neighbor_count = neighbor_count

    def sample(self, rng: np.random.Generator) -> tuple[list[BgrImage], Array]:
        """Return square images, and the (N, 5) xywha boxes of the first."""
        paths, index, xywha = self._frames[rng.integers(len(self._frames))]
        side = self._side
        radius = aggregation.WINDOW_RADIUS_FRAMES
        offsets = np.r_[0, rng.integers(-radius, radius + 1, self._neighbor_count)]
        indices = np.clip(index + offsets, 0, len(paths) - 1)
        frames = [Letterbox(samples.load_image(paths[index]), side) for index in indices]
        center = (side / 2, side / 2)
        affine = cv2.getRotationMatrix2D(center, rng.uniform(0, 360), rng.uniform(0.8, 1.1))
        affine = np.asarray(affine, float)
        if rng.random() < 0.5:
            affine[0] = np.array([0, 0, side]) - affine[0]
        xywha = samples.transform_boxes(frames[0].to_square(xywha), affine)
        seed = rng.integers(2**32)
        images = [cv2.warpAffine(frame.square, affine, (side, side)) for frame in frames]
        images = [samples.degrade_image(image, np.random.default_rng(seed)) for image in images]
        return images, xywha[((xywha[:, :2] >= 0) & (xywha[:, :2] < side)).all(1)]


def compute_periodic_l1(angles: Tensor, targets: Tensor) -> Tensor:
    """Return the absolute difference in radians between angles with a period of pi."""
    return ((angles - targets + math.pi / 2) % math.pi - math.pi / 2).abs()


def compute_rapid_loss(head_outputs: list[Tensor], xywha: Array) -> Tensor:
    """Return the loss of one image with (N, 5) labels. `head_outputs` have a batch size of 1."""
    outputs = torch.cat([output.flatten(1, 3) for output in head_outputs], 1)[0]
    is_wide = xywha[:, 2:3] > xywha[:, 3:4]  # RAPiD's boxes are taller than wide
    xywha = np.where(is_wide, xywha[:, [0, 1, 3, 2, 4]] + [0, 0, 0, 0, 90], xywha)
    indices, box_targets = _assign_anchors(xywha, [output.shape[2:4] for output in head_outputs])
    # An unassigned prediction that overlaps a label is no negative.
    detections = rapid.decode_boxes(head_outputs)[0].detach().cpu().numpy()
    candidates = np.argsort(-detections[:, 5])[:IGNORE_CANDIDATE_COUNT]
    is_ignored = (compute_iou(detections[candidates, :5].astype(float), xywha) > IGNORE_IOU).any(1)
    weights = outputs.new_ones(len(outputs))
    weights[candidates[is_ignored]] = 0
    objectness = outputs.new_zeros(len(outputs))
    objectness[indices] = weights[indices] = 1
    predicted, target = outputs[indices], outputs.new_tensor(box_targets)
    bce = functional.binary_cross_entropy_with_logits
    return (
        bce(outputs[:, 5], objectness, weights, reduction="sum")
        + bce(predicted[:, :2], target[:, :2], reduction="sum")
        + 0.5 * (predicted[:, 2:4] - target[:, 2:4]).square().sum()
        + compute_periodic_l1((2 * predicted[:, 4].sigmoid() - 1) * math.pi, target[:, 4]).sum()
    )


def _assign_anchors(xywha: Array, grid_shapes: list[tuple[int, int]]) -> tuple[Array, Array]:
    """Return output indices and targets: the anchor of the nearest size, in each center's cell."""
    intersections = np.minimum(xywha[:, None, 2:4], _ANCHOR_SIZES).prod(2)
    unions = xywha[:, None, 2:4].prod(2) + _ANCHOR_SIZES.prod(1) - intersections
    anchors = (intersections / unions).argmax(1)
    heights, widths = np.repeat(grid_shapes, 3, 0).T
    first_indices = np.r_[0, np.cumsum(heights * widths)]
    positions = xywha[:, :2] / np.repeat(rapid.STRIDES, 3)[anchors, None]
    cells = positions.astype(int).clip(0, np.c_[widths, heights][anchors] - 1)
    indices = first_indices[anchors] + cells[:, 1] * widths[anchors] + cells[:, 0]
    log_sizes = np.log(xywha[:, 2:4] / _ANCHOR_SIZES[anchors])
    targets = np.c_[(positions - cells).clip(0, 1), log_sizes, np.radians(xywha[:, 4])]
    indices, label_indices = np.unique(indices, return_index=True)
    return indices, targets[label_indices]
