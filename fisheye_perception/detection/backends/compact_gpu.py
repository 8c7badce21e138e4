"""The compact backend for a GPU: one image is uploaded, and only its best cells are downloaded."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fisheye_perception.detection.backends.compact import (
    MIN_PEAK_RATIO,
    CompactBackend,
    create_projections,
    decode_cells,
)
from fisheye_perception.detection.change_detector import BlockRange
from fisheye_perception.detection.nms import MAX_CANDIDATES
from fisheye_perception.detection.scoring import expit
from fisheye_perception.detection.torch_engine import TorchEngine
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.types import Array

# `compute_maps` counts from the first pixel's center, so this circle gives disc coordinates.
_UNIT_CIRCLE = Circle((0.5, 0.5), (1, 1))


class CandidateNetwork(nn.Module):
    """Dewarps a batch of images, runs the compact `network`, and selects the candidate cells."""

    def __init__(self, network: nn.Module, high_detail: bool) -> None:
        super().__init__()
        self.network = network
        self.disc_grids = nn.ParameterList()  # height x width x 2, shared by all cameras
        for projection, _ in create_projections(_UNIT_CIRCLE, high_detail):
            maps = projection.compute_maps(*(np.arange(side) + 0.5 for side in projection.size))
            self.disc_grids.append(torch.from_numpy(np.stack(maps, 2)))

    def forward(self, images: Tensor, circles: Tensor) -> Tensor:
        """Return batch x projections x `MAX_CANDIDATES` x 7; unused rows have a logit of -inf.

        `images` is batch x height x width x 3. `circles` is batch x 2 x 2: each image circle's
        center and radii, as fractions of the image's width and height.
        """
        pixels = images.permute(0, 3, 1, 2).float()
        centers, radii = 2 * circles[:, None, None, 0] - 1, 2 * circles[:, None, None, 1]
        candidates = []
        for disc_grid in self.disc_grids:
            grids = torch.addcmul(centers, radii, disc_grid)
            projections = functional.grid_sample(pixels, grids, align_corners=False)
            candidates.append(select_peak_cells(self.network(projections.permute(0, 2, 3, 1))))
        return torch.stack(candidates, 1)


def select_peak_cells(cells: Tensor) -> Tensor:
    """Return each image's best cells near a peak. A constant shape needs no synchronization."""
    logits = cells[..., 6]
    scores = logits.sigmoid()
    is_near_peak = scores >= MIN_PEAK_RATIO * functional.max_pool2d(scores, 3, 1, 1)
    logits = logits.where(is_near_peak, -math.inf).flatten(1)
    logits, indices = logits.topk(min(MAX_CANDIDATES, logits.shape[1]))
    boxes = cells[..., :6].flatten(1, 2).take_along_dim(indices[..., None], 1)
    padding = (0, 0, 0, MAX_CANDIDATES - logits.shape[1])
    return functional.pad(torch.cat([boxes, logits[..., None]], 2), padding, value=-math.inf)


def create_candidate_engines(network: nn.Module, device: torch.device) -> dict[bool, TorchEngine]:
    """Return the engines that all cameras share, by `high_detail`."""
    return {
        high_detail: TorchEngine(CandidateNetwork(network, high_detail), device)
        for high_detail in (False, True)
    }


class GpuCompactBackend(CompactBackend):
    """Runs all projections of an image that has changed anywhere, on `create_candidate_engines`."""

    def __init__(self, engines: Mapping[bool, TorchEngine]) -> None:
        super().__init__(engines[False], full_projections=True)
        self._engines = engines

    def _detect_candidates(self, due_ranges: list[list[BlockRange]], min_score: float) -> Array:
        circle = np.divide([self.circle.center, self.circle.radii], self.image.shape[1::-1])
        engine = self._engines[self._detail_selector.high_detail]
        candidates = engine(self.image, circle.astype(np.float32))
        return np.concatenate(
            [
                decode_cells(cells[expit(cells[:, 6]) > min_score], cache.projection, cache.region)
                for cells, cache in zip(candidates, self._caches, strict=True)
            ]
        )
