import cv2
import numpy as np
import pytest
from support.common import detect_people

from fisheye_perception.config.room import ModelConfig
from fisheye_perception.detection.backends.base import LoadedModel
from fisheye_perception.detection.backends.rapid import RapidBackend
from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.detection.detector import Detector
from fisheye_perception.detection.registry import load_model

torch = pytest.importorskip("torch", reason="needs the `torch` extra")
pytestmark = pytest.mark.torch
from fisheye_perception.detection.backends import aggregation  # noqa: E402
from fisheye_perception.detection.torch_engine import TorchEngine  # noqa: E402


@pytest.mark.parametrize("shape", [(256, 640), (640, 256)])
def test_flow_aligns_non_square_frames(rng, shape):
    height, width = shape
    scene = cv2.GaussianBlur(rng.random((height + 32, width + 32), np.float32), (0, 0), 12)
    scene = cv2.normalize(scene, None, 0, 255, cv2.NORM_MINMAX)
    frames = scene[:height, 24 : 24 + width], scene[16 : 16 + height, :width]

    def downscale(frame, stride):
        return cv2.resize(frame, None, None, 1 / stride, 1 / stride, cv2.INTER_AREA)

    flow = aggregation.compute_flow(*(downscale(frame, 8).astype(np.uint8) for frame in frames))
    for stride in (8, 16):
        current, neighbor = (torch.tensor(downscale(frame, stride))[None, None] for frame in frames)
        before, after = (
            (feature_map - current)[..., 3:-3, 3:-3].abs().mean()
            for feature_map in (neighbor, aggregation.warp_features(neighbor, flow))
        )
        assert after < 0.25 * before


@pytest.fixture(scope="module")
def network():
    """RAPiD's interface, with one small convolution in place of each of its parts."""

    class Backbone(torch.nn.Conv2d):
        def forward(self, images):
            return [super().forward(images)]

    class TinyRapid(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = Backbone(3, 6, 8, 8)

        def embed_features(self, feature_maps):
            return [torch.nn.functional.normalize(feature_maps[0])]

        def run_heads(self, feature_maps):
            return [feature_maps[0].permute(0, 2, 3, 1)[:, None].repeat(1, 3, 1, 1, 1)] * 3

    torch.manual_seed(0)
    return TinyRapid()


def run_backend(network, images, flow_guided):
    """Return the results of each update, and then those of the flush."""
    backend = aggregation.AggregatingBackend(network, 32, flow_guided)
    backend.configure(0)
    return [backend.update(0, ImagePyramid(image)) for image in images] + [backend.flush()]


def make_clip(rng):
    base = rng.integers(0, 200, (24, 32, 3), np.uint8)
    return [base + rng.integers(0, 20, base.shape, np.uint8) for _ in range(13)]


@pytest.mark.parametrize("flow_guided", [False, True])
def test_backbone_runs_once_per_frame_and_results_lag_by_five(network, rng, flow_guided):
    calls = []
    with network.backbone.register_forward_hook(lambda *_: calls.append(None)):
        results = run_backend(network, make_clip(rng)[:7], flow_guided)
    assert len(calls) == 7
    assert list(map(len, results)) == [0] * 5 + [1, 1, 5]


@pytest.mark.parametrize("flow_guided", [False, True])
def test_window_has_five_frames_on_each_side(network, rng, flow_guided, monkeypatch):
    windows = []

    def record_window(network, current, window, *, flow_guided):
        windows.append((list(window).index(current), len(window)))
        return current.feature_maps

    monkeypatch.setattr(aggregation, "aggregate_features", record_window)
    run_backend(network, make_clip(rng), flow_guided)
    assert windows == [(min(i, 5), min(i, 5) + 1 + min(12 - i, 5)) for i in range(13)]


@pytest.mark.parametrize("flow_guided", [False, True])
def test_result_depends_on_both_neighbors(network, rng, flow_guided):
    first, middle, last, other = make_clip(rng)[:4]
    clips = [(first, middle, last), (other, middle, last), (first, middle, other)]
    reference, *changed = (run_backend(network, clip, flow_guided)[-1][1] for clip in clips)
    assert not any(np.array_equal(reference, result) for result in changed)


def test_aggregating_identical_frames_equals_plain_rapid(aggregating_checkpoint, demo_image):
    config = ModelConfig(model=str(aggregating_checkpoint), aggregation="fa", rapid_size=64)
    model = load_model(config, thread_count=1)
    engine = TorchEngine(model.create_backend()._network, torch.device("cpu"))
    plain = detect_people(LoadedModel(lambda: RapidBackend(engine, 64)), demo_image)
    detector = Detector(model)

    results = [result for n in range(2) for result in detector.update(n, demo_image, n)]
    results += detector.flush()

    assert [tag for tag, _ in results] == [0, 1]
    assert results[1][1].xywha[:5] == pytest.approx(plain.xywha[:5], rel=0.01, abs=0.1)
