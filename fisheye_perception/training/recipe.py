"""The compact model's full recipe: photos, simulated rooms, hard negatives and distillation."""

import copy
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fisheye_perception.datasets.coco import CocoImage
from fisheye_perception.detection.models.compact import NECK_WIDTH, CompactNetwork, load_onnx
from fisheye_perception.runtime import get_cpu_count
from fisheye_perception.training import compact, losses
from fisheye_perception.training.hard_negatives import find_false_positives
from fisheye_perception.training.loop import TrainingRun, train_network
from fisheye_perception.training.mosaics import MosaicDataset
from fisheye_perception.training.rooms import render_rooms
from fisheye_perception.training.samples import FisheyeCropDataset, Sample, Sampler
from fisheye_perception.training.teacher import FEATURE_WIDTH, Teacher

LEARNING_RATE = 8e-4  # for a batch of 16; it grows with the square root of the batch size
TEACHER_NECK_LEARNING_RATE = 1.2e-3
TEACHER_ADAPTER_LEARNING_RATE = 3e-4
TEACHER_BATCH_FRACTION = 1 / 3  # of the student's batch; the teacher costs 100 times as much
FEATURE_LOSS_WEIGHT = 2
SIMULATED_INTERVAL = 4  # every fourth image of a batch is simulated
MINING_INTERVAL_STEPS = 750
MINED_PHOTO_COUNT = 3000


@dataclass(frozen=True)
class Recipe:
    """The size of a run. With a `teacher_step_count` of 0, there is no distillation."""

    room_count: int
    batch_size: int
    teacher_step_count: int


class _BatchSource:
    """Gives consecutive steps their batches. With a GPU, worker processes prepare them."""

    def __init__(self, samplers: list[Sampler[Sample]], device: torch.device) -> None:
        self._samplers = samplers
        self._device = device
        self._batches: Iterator[tuple[Tensor, Tensor]] | None = None

    def restart(self) -> None:
        """Discard the prefetched batches, after the samplers have changed."""
        self._batches = None

    def load_batch(self, step: int) -> tuple[Tensor, Tensor]:
        """Return the images and the labels, on the device."""
        if self._batches is None:
            worker_count = get_cpu_count() if self._device.type == "cuda" else 0
            loader: DataLoader[int] = DataLoader(
                range(step, sys.maxsize),
                batch_size=None,
                collate_fn=partial(compact.load_batch, self._samplers),
                num_workers=worker_count,
                multiprocessing_context="fork" if worker_count else None,  # shares the datasets
            )
            self._batches = iter(loader)
        images, labels = next(self._batches)
        return images.to(self._device), labels.to(self._device)


def train_general_model(
    initial_weights: Path, photos: list[CocoImage], recipe: Recipe, run: TrainingRun
) -> Path:
    """Train a model for any site, and return its path."""
    network = load_onnx(initial_weights).train()
    mosaics = MosaicDataset(photos)
    crops = FisheyeCropDataset(render_rooms(run.directory / "rooms", recipe.room_count, photos))
    samplers: list[Sampler[Sample]] = [
        mosaics.sample if (index + 1) % SIMULATED_INTERVAL else crops.sample
        for index in range(recipe.batch_size)
    ]
    distilled_count = max(round(TEACHER_BATCH_FRACTION * recipe.batch_size), 1)
    teacher = None
    if recipe.teacher_step_count:
        teacher_run = replace(
            run, directory=run.directory / "teacher", step_count=recipe.teacher_step_count
        )
        teacher = _train_teacher(samplers[:distilled_count], teacher_run)
    if run.device.type == "cpu":
        compact.freeze_slow_layers(network)
    projection = nn.Sequential(
        nn.Conv2d(2 * NECK_WIDTH, FEATURE_WIDTH, 1),
        nn.ReLU(),
        nn.Conv2d(FEATURE_WIDTH, FEATURE_WIDTH, 1),
    )
    batches = _BatchSource(samplers, run.device)
    mining_step = -MINING_INTERVAL_STEPS

    def compute_step_loss(step: int) -> Tensor:
        nonlocal mining_step
        if step >= mining_step + MINING_INTERVAL_STEPS:  # also after resuming
            mining_step = step
            _mine_hard_negatives(network, mosaics, step)
            batches.restart()
        images, labels = batches.load_batch(step)
        cells, features = network.compute_outputs(images)
        loss = losses.compute_detection_loss(cells, labels)
        if teacher is None:
            return loss
        teacher_cells, teacher_features = teacher(images[:distilled_count])
        projected = projection(features[:distilled_count])
        loss += losses.compute_distillation_loss(cells[:distilled_count], teacher_cells)
        return loss + FEATURE_LOSS_WEIGHT * losses.compute_feature_loss(projected, teacher_features)

    learning_rate = LEARNING_RATE * (recipe.batch_size / 16) ** 0.5
    groups = compact.make_parameter_groups(network, learning_rate)
    groups.append({"params": list(projection.parameters()), "lr": learning_rate})
    student = nn.ModuleDict({"network": network, "projection": projection})
    trained = train_network(student, groups, compute_step_loss, run).get_submodule("network")
    if teacher is None:
        # After a short run, the mean with the initial weights beats either on real images.
        initial_state = load_onnx(initial_weights).state_dict()
        trained.load_state_dict(
            {
                name: (value + initial_state[name]) / 2
                for name, value in trained.state_dict().items()
            }
        )
    return compact.write_models(trained, samplers, run)


def _train_teacher(samplers: list[Sampler[Sample]], run: TrainingRun) -> nn.Module:
    """Return the trained teacher, frozen and on the run's device."""
    teacher = Teacher().train()
    batches = _BatchSource(samplers, run.device)

    def compute_step_loss(step: int) -> Tensor:
        images, labels = batches.load_batch(step)
        return losses.compute_detection_loss(teacher(images)[0], labels)

    trainable = [(name, value) for name, value in teacher.named_parameters() if value.requires_grad]
    adapters = [value for name, value in trainable if name.startswith("vit.")]
    neck = [value for name, value in trainable if not name.startswith("vit.")]
    groups = [
        {"params": adapters, "lr": TEACHER_ADAPTER_LEARNING_RATE},
        {"params": neck, "lr": TEACHER_NECK_LEARNING_RATE},
    ]
    trained = train_network(teacher, groups, compute_step_loss, run)
    return trained.requires_grad_(False).to(run.device, memory_format=torch.channels_last)


def _mine_hard_negatives(network: CompactNetwork, mosaics: MosaicDataset, step: int) -> None:
    """Each round scores other photos, so that the model cannot memorize the negatives."""
    indices = np.random.default_rng(step).permutation(len(mosaics.empty_photos))
    photos = [mosaics.empty_photos[index] for index in indices[:MINED_PHOTO_COUNT]]
    # A copy, since `train` would undo the evaluation mode of frozen layers.
    false_positives = find_false_positives(copy.deepcopy(network).eval(), photos)
    mosaics.set_hard_negatives(photos, false_positives)
    fraction = (false_positives[:, 2] > 0.4).mean()
    print(f"{fraction:.1%} of the photos without people score above 0.4", file=sys.stderr)
