"""RAPiD+FA and RAPiD+FGFA (Tezcan et al., 2022): feature aggregation over neighboring frames."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property

import cv2
import torch
from torch import Tensor
from torch.nn import functional

from fisheye_perception.detection.backends.base import DetectorBackend
from fisheye_perception.detection.backends.rapid import Letterbox, convert_to_input
from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.detection.models.rapid import Rapid, decode_boxes
from fisheye_perception.detection.torch_engine import autocast_on_gpu
from fisheye_perception.types import Array, BgrImage

WINDOW_RADIUS_FRAMES = 5
INVERSE_TEMPERATURE = 10
FLOW_SCALE = 1 / 8


class FrameFeatures:
    """What is computed once for a frame, however many windows contain it."""

    def __init__(self, network: Rapid, image: BgrImage) -> None:
        self._network = network
        batch = torch.from_numpy(convert_to_input(image)[None])
        self.feature_maps = network.backbone(batch.to(next(network.parameters()).device))
        gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
        self.thumbnail = cv2.resize(gray, None, None, FLOW_SCALE, FLOW_SCALE, cv2.INTER_AREA)

    @cached_property
    def embeddings(self) -> list[Tensor]:
        """The embedding of each feature map."""
        return self._network.embed_features(self.feature_maps)


def aggregate_features(
    network: Rapid, current: FrameFeatures, window: Sequence[FrameFeatures], *, flow_guided: bool
) -> list[Tensor]:
    """Return the feature maps that replace those of `current`, which `window` includes."""
    # Warped feature maps have their own embeddings, so FGFA can reuse none.
    targets = network.embed_features(current.feature_maps) if flow_guided else current.embeddings
    window_maps, similarities = [], []
    for frame in window:
        feature_maps, embeddings = frame.feature_maps, targets
        if frame is not current and flow_guided:
            flow = compute_flow(current.thumbnail, frame.thumbnail)
            feature_maps = [warp_features(feature_map, flow) for feature_map in feature_maps]
            embeddings = network.embed_features(feature_maps)
        elif frame is not current:
            embeddings = frame.embeddings
        window_maps.append(feature_maps)
        pairs = zip(targets, embeddings, strict=True)
        similarities.append([(target * embedding).sum(1, True) for target, embedding in pairs])
    results = []
    for level in range(len(targets)):
        logits = INVERSE_TEMPERATURE * torch.stack([values[level] for values in similarities])
        terms = zip(logits.softmax(0), window_maps, strict=True)
        results.append(sum(weight * maps[level] for weight, maps in terms))
    return results


def compute_flow(current: Array, neighbor: Array) -> Tensor:
    """Return the optical flow between gray images (1 x 2 x H x W), in fractions of their sides."""
    flow = cv2.calcOpticalFlowFarneback(current, neighbor, None, 0.5, 3, 15, 3, 5, 1.2, 0)
    return torch.from_numpy(flow / current.shape[::-1]).float().permute(2, 0, 1)[None]


def warp_features(features: Tensor, flow: Tensor) -> Tensor:
    """Return a neighbor's feature map, of any stride, aligned with the current frame."""
    shape = features.shape[2:]
    steps = functional.adaptive_avg_pool2d(flow.to(features.device), shape).permute(0, 2, 3, 1)
    y, x = ((torch.arange(count, device=features.device) + 0.5) / count for count in shape)
    grid = 2 * (torch.stack(torch.meshgrid(x, y, indexing="xy"), 2) + steps) - 1
    return functional.grid_sample(features.float(), grid, "bilinear", "border", align_corners=False)


class AggregatingBackend(DetectorBackend):
    """Its results are `WINDOW_RADIUS_FRAMES` late. At a clip's ends the window is shorter."""

    def __init__(self, network: Rapid, side: int, flow_guided: bool) -> None:
        self._network = network
        self._side = side
        self._flow_guided = flow_guided
        self._device = next(network.parameters()).device
        self._window: deque[FrameFeatures] = deque()
        self._pending: deque[Letterbox] = deque()

    def update(self, timestamp: float, pyramid: ImagePyramid) -> list[Array]:
        """Return the result for the image `WINDOW_RADIUS_FRAMES` before this one."""
        self._pending.append(Letterbox(pyramid.image, self._side))
        with torch.inference_mode(), autocast_on_gpu(self._device):
            self._window.append(FrameFeatures(self._network, self._pending[-1].square))
        return [self._pop_result()] if len(self._pending) > WINDOW_RADIUS_FRAMES else []

    def flush(self) -> list[Array]:
        """Return the results for the last images. The next image starts a new clip."""
        results = [self._pop_result() for _ in range(len(self._pending))]
        self._window.clear()
        return results

    def _pop_result(self) -> Array:
        network, window = self._network, self._window
        while len(window) - len(self._pending) > WINDOW_RADIUS_FRAMES:
            window.popleft()
        current = window[-len(self._pending)]
        with torch.inference_mode(), autocast_on_gpu(self._device):
            maps = aggregate_features(network, current, window, flow_guided=self._flow_guided)
            output = decode_boxes(network.run_heads(maps))[0].cpu().numpy()
        return self._pending.popleft().decode_detections(output, self._min_score)
