"""Training of the re-identification embedding with the centroid triplet loss (CTL)."""

from collections import defaultdict
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fisheye_perception.datasets.clips import Clip, select_identified, split_identity_folds
from fisheye_perception.detection import appearance
from fisheye_perception.detection.appearance import CROP_HEIGHT, CROP_WIDTH
from fisheye_perception.detection.models.ctl import EMBEDDING_LENGTH, Ctl, load_ctl, save_ctl
from fisheye_perception.detection.models.weights import load_hub_weights, load_state
from fisheye_perception.errors import InputError
from fisheye_perception.files import write_atomically
from fisheye_perception.progress import show_progress
from fisheye_perception.training.loop import CHECKPOINT_FILE, TrainingRun, train_network
from fisheye_perception.training.samples import CACHE_BYTES
from fisheye_perception.types import Array, BgrImage

IMAGENET_REPOSITORY = "timm/resnet50.a1_in1k"
IMAGENET_MEAN_BGR = (104, 116, 124)
LEARNING_RATE = 3.5e-4
CROPS_PER_PERSON = 4  # in a batch
MAX_SHIFT_PIXELS = 10
ERASED_FRACTION_RANGE = (0.02, 0.4)
ERASED_ASPECT_RANGE = (0.3, 1 / 0.3)
TRIPLET_MARGIN = 0.5
LABEL_SMOOTHING = 0.1
CENTER_LOSS_WEIGHT = 0.0005
CENTER_LEARNING_RATE = 0.5
CENTERS_KEY = "centres"  # as spelled in state files


def train_ctl(
    checkpoint: Path | None,
    clips: list[Clip],
    people_per_batch: int,
    test_fold: int | None,
    run: TrainingRun,
) -> Path:
    """Train from `checkpoint`, or else from ImageNet weights. Return the new checkpoint's path."""
    network = load_ctl(checkpoint) if checkpoint else Ctl()
    if not checkpoint:
        weights = load_hub_weights(IMAGENET_REPOSITORY)
        load_state(network.backbone["base"], weights, Path(IMAGENET_REPOSITORY), "ResNet-50")
    crops = extract_person_crops(clips, test_fold)
    if len(crops) < 2:
        raise InputError(f"--labels: {len(crops)} `person_id`s occur twice; CTL needs at least 2")
    loss = CtlLoss(network, len(crops)).train()

    def compute_step_loss(step: int) -> Tensor:
        batch = sample_identity_batch(crops, people_per_batch, step)
        return loss(*(torch.from_numpy(array).to(run.device) for array in batch))

    groups = [{"params": loss.parameters(), "lr": LEARNING_RATE}]
    trained = train_network(loss, groups, compute_step_loss, run)
    with write_atomically(run.directory / CHECKPOINT_FILE) as temporary_path:
        save_ctl(trained.network, temporary_path)
    return run.directory / CHECKPOINT_FILE


def extract_person_crops(clips: list[Clip], test_fold: int | None) -> list[list[BgrImage]]:
    """Return the crops of everyone who has two or more. Frames are subsampled to fit in memory."""
    box_count = sum(len(frame.boxes) for clip in clips for frame in clip.frames)
    stride = 1 + box_count * CROP_WIDTH * CROP_HEIGHT * 3 // CACHE_BYTES
    crops: dict[tuple[str, int], list[BgrImage]] = defaultdict(list)
    for group_name, group in groupby(clips, lambda clip: clip.identity_group or clip.name):
        members = list(group)
        excluded_ids = split_identity_folds(members)[test_fold - 1] if test_fold else ()
        for clip in show_progress(members, "Cropping", len(members)):
            for index, frame in enumerate(clip.read_frames()):
                boxes = select_identified(clip.frames[index].boxes)
                boxes = boxes[~np.isin(boxes.ids, excluded_ids)]
                if len(boxes) and index % stride == 0:
                    image = appearance.decode_matching_image(boxes, frame)
                    frame_crops = appearance.extract_upright_crops(image, boxes.xywha)
                    for person_id, crop in zip(boxes.ids.tolist(), frame_crops, strict=True):
                        crops[group_name, person_id].append(crop)
    return [images for images in crops.values() if len(images) > 1]


def sample_identity_batch(
    crops: list[list[BgrImage]], person_count: int, step: int
) -> tuple[Array, Array]:
    """Return the (P,) identities of a step, and their (P, 4, height, width, 3) augmented crops."""
    rng = np.random.default_rng(step)
    identities = rng.permutation(len(crops))[:person_count]
    batch = []
    for identity in identities:
        indices = np.resize(rng.permutation(len(crops[identity])), CROPS_PER_PERSON)
        batch.append([_augment_crop(crops[identity][index], rng) for index in indices])
    return identities, np.array(batch)


def _augment_crop(crop: BgrImage, rng: np.random.Generator) -> BgrImage:
    """Apply a random flip, a random shift and random erasing."""
    padding = [(MAX_SHIFT_PIXELS,), (MAX_SHIFT_PIXELS,), (0,)]
    image = np.pad(appearance.pad_crop(crop)[:, :: rng.choice([-1, 1])], padding)
    top, left = rng.integers(2 * MAX_SHIFT_PIXELS + 1, size=2)
    image = image[top : top + CROP_HEIGHT, left : left + CROP_WIDTH]
    if rng.random() < 0.5:
        area = rng.uniform(*ERASED_FRACTION_RANGE) * CROP_HEIGHT * CROP_WIDTH
        sides = np.sqrt(area * rng.uniform(*ERASED_ASPECT_RANGE) ** np.array([1, -1]))
        height, width = np.minimum(sides.astype(int), image.shape[:2])
        top, left = rng.integers([CROP_HEIGHT - height + 1, CROP_WIDTH - width + 1])
        image[top : top + height, left : left + width] = IMAGENET_MEAN_BGR
    return image


class CtlLoss(nn.Module):
    """The sum of the triplet, centroid triplet, classification and center losses."""

    def __init__(self, network: Ctl, identity_count: int) -> None:
        super().__init__()
        self.network = network
        self.classifier = nn.Linear(EMBEDDING_LENGTH, identity_count, bias=False)
        network.bn.bias.requires_grad_(False)
        generator = torch.Generator().manual_seed(0)
        nn.init.normal_(self.classifier.weight, std=0.001, generator=generator)
        centers = torch.randn(identity_count, EMBEDDING_LENGTH, generator=generator)
        self.register_buffer(CENTERS_KEY, centers)

    def forward(self, identities: Tensor, crops: Tensor) -> Tensor:
        """Return the loss of a batch from `sample_identity_batch`, and update the centers."""
        features = self.network.pool_features(crops.flatten(0, 1))
        labels = identities.repeat_interleave(crops.shape[1])
        centers = self.get_buffer(CENTERS_KEY)
        with torch.autocast(crops.device.type, enabled=False):  # too coarse for distances
            logits = self.classifier(self.network.bn(features))
            loss = compute_triplet_loss(features, labels)
            loss = loss + compute_centroid_loss(features.unflatten(0, crops.shape[:2]))
            loss = loss + functional.cross_entropy(logits, labels, label_smoothing=LABEL_SMOOTHING)
            offsets = features - centers[labels]
            # The centers take a plain gradient step of their own, on the unweighted loss.
            step_size = 2 * CENTER_LEARNING_RATE / len(labels)
            centers.index_add_(0, labels, offsets.detach(), alpha=step_size)
            return loss + CENTER_LOSS_WEIGHT * offsets.square().sum(1).mean()


def compute_triplet_loss(features: Tensor, labels: Tensor) -> Tensor:
    """Return the batch-hard triplet loss of (N, D) `features` with (N,) `labels`."""
    distances = torch.cdist(features, features, compute_mode="donot_use_mm_for_euclid_dist")
    is_positive = labels[:, None] == labels
    hardest_positives = (distances * is_positive).amax(1)
    hardest_negatives = distances.masked_fill(is_positive, torch.inf).amin(1)
    return (hardest_positives - hardest_negatives + TRIPLET_MARGIN).relu().mean()


def compute_centroid_loss(features: Tensor) -> Tensor:
    """Return the triplet loss of (people, crops, D) `features` against leave-one-out centroids."""
    centroids = (features.sum(1, keepdim=True) - features) / (features.shape[1] - 1)
    labels = torch.arange(len(features), device=features.device).repeat(2)
    batches = torch.cat([features, centroids]).unbind(1)
    return torch.stack([compute_triplet_loss(batch, labels) for batch in batches]).mean()
