"""Hard negative mining: the detector's best box in each photo that shows nobody."""

from itertools import batched

import cv2
import numpy as np
import torch
from torch import nn

from fisheye_perception.datasets.coco import CocoImage
from fisheye_perception.training.samples import load_image
from fisheye_perception.types import Array

SIDE_PIXELS = 288
BATCH_SIZE = 8


@torch.no_grad()
def find_false_positives(network: nn.Module, photos: list[CocoImage]) -> Array:
    """Return x and y, as fractions of the photo's size, and the raw score of each photo's best box.

    `network` must be in evaluation mode.
    """
    device = next(network.parameters()).device
    rows = []
    for batch in batched(photos, BATCH_SIZE):
        images = [cv2.resize(load_image(photo.path), (SIDE_PIXELS, SIDE_PIXELS)) for photo in batch]
        cells = network(torch.from_numpy(np.stack(images)).to(device)).flatten(1, 2)
        best = cells.take_along_dim(cells[..., 6:].argmax(1, keepdim=True), 1)[:, 0]
        rows.append(torch.cat([best[:, :2] / SIDE_PIXELS, best[:, 6:].sigmoid()], 1).cpu())
    return torch.cat(rows).numpy()
