from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from fisheye_perception.detection.backends.compact import CompactBackend, create_projections
from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.detection.registry import COMPACT_FLOAT_PATH
from fisheye_perception.geometry.boxes import compute_iou
from fisheye_perception.geometry.image_circle import Circle

torch = pytest.importorskip("torch", reason="needs the `torch` extra")
pytestmark = pytest.mark.torch
from fisheye_perception.detection.backends import compact_gpu  # noqa: E402
from fisheye_perception.detection.models.compact import load_onnx  # noqa: E402
from fisheye_perception.detection.torch_engine import TorchEngine  # noqa: E402

CPU = torch.device("cpu")


class RecordingNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.batches = []

    def forward(self, images):
        self.batches.append(images.numpy())
        return torch.full((len(images), 4, 4, 7), -10.0)


def detect_boxes(backend, image):
    backend.configure(0.1)
    [detections] = backend.update(0, ImagePyramid(image))
    return detections


@pytest.mark.parametrize("high_detail", [False, True])
def test_each_image_of_a_batch_is_dewarped_with_its_own_circle(high_detail, rng):
    images = np.stack([cv2.resize(rng.integers(0, 256, (30, 40, 3), "u1"), (400, 300))] * 2)
    circles = [Circle((200, 150), (140, 140)), Circle((180, 160), (170, 120))]
    relative_circles = [np.divide([circle.center, circle.radii], (400, 300)) for circle in circles]
    network = RecordingNetwork()

    with torch.inference_mode():
        compact_gpu.CandidateNetwork(network, high_detail)(
            torch.tensor(images), torch.tensor(np.float32(relative_circles))
        )

    for index, circle in enumerate(circles):
        projections = create_projections(circle, high_detail)
        for batch, (projection, _) in zip(network.batches, projections, strict=True):
            assert np.abs(batch[index] - projection.render(images[index])).max() < 2


def test_only_cells_near_a_peak_are_selected():
    cells = torch.zeros(1, 1, 5, 7)
    cells[..., 0] = torch.arange(5)
    cells[..., 6] = torch.tensor([0.5, 0.9, 0.8, 0.1, 0.3]).logit()

    [selected] = compact_gpu.select_peak_cells(cells)

    assert selected[selected[:, 6].isfinite(), 0].tolist() == [1, 2, 4]


def test_cameras_of_different_sizes_share_an_engine_and_may_be_empty(demo_image):
    engines = compact_gpu.create_candidate_engines(RecordingNetwork(), CPU)
    backends = [compact_gpu.GpuCompactBackend(engines) for _ in range(2)]
    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(detect_boxes, backends, [demo_image, demo_image[::2, ::2]]))
    assert [detections.shape for detections in results] == [(0, 6), (0, 6)]


def test_boxes_match_those_of_dewarping_on_the_host(demo_image):
    image = cv2.copyMakeBorder(demo_image, 0, 40, 200, 0, cv2.BORDER_CONSTANT)
    network = load_onnx(COMPACT_FLOAT_PATH)
    engines = compact_gpu.create_candidate_engines(network, CPU)

    actual = detect_boxes(compact_gpu.GpuCompactBackend(engines), image)
    expected = detect_boxes(CompactBackend(TorchEngine(network, CPU), full_projections=True), image)

    expected = expected[expected[:, 5] > 0.3]
    ious = compute_iou(expected[:, :5], actual[:, :5])
    assert len(expected) > 5
    assert ious.max(1).min() > 0.9
    assert actual[ious.argmax(1), 5] == pytest.approx(expected[:, 5], abs=0.02)
