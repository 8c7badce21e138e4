from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.common import (
    compute_recall,
    detect_people,
    read_demo_images,
    read_demo_labels,
    run_cli,
    save_frames,
    save_random_rapid,
)

from fisheye_perception.config.room import ModelConfig
from fisheye_perception.detection.appearance import extract_upright_crops
from fisheye_perception.detection.detector import Detector
from fisheye_perception.detection.registry import load_feature_extractors, load_model, map_cameras
from fisheye_perception.errors import InputError
from fisheye_perception.geometry.boxes import compute_iou

torch = pytest.importorskip("torch", reason="needs the `torch` extra")
pytestmark = [
    pytest.mark.torch,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU"),
]

DEVICES = ("cpu", "cuda")


def test_batched_cameras_match_the_cpu(demo_room):
    cpu, cuda = (load_model(ModelConfig(model="compact-float", device=name)) for name in DEVICES)
    cpu = replace(cpu, create_backend=partial(cpu.create_backend, full_projections=True))
    images = [read_demo_images(camera, 1)[0] for camera in demo_room.cameras]
    batched = map_cameras(cuda, lambda image: detect_people(cuda, image, 0.2), images)
    assert cuda.supports_batching
    for image, actual in zip(images, batched, strict=True):
        expected = detect_people(cpu, image, 0.3)
        overlap = compute_iou(expected.xywha, actual.xywha)
        assert len(expected) > 5
        assert overlap.max(1).min() > 0.9
        assert actual.scores[overlap.argmax(1)] == pytest.approx(expected.scores, abs=0.02)


def test_accurate_model_matches_the_cpu(demo_image):
    try:
        cpu, cuda = (load_model(ModelConfig(model="accurate", device=name)) for name in DEVICES)
    except InputError as error:  # DETR could not be downloaded
        pytest.skip(str(error))
    expected, actual = detect_people(cpu, demo_image, 0.3), detect_people(cuda, demo_image, 0.2)
    assert len(expected) > 5
    assert compute_recall(expected.xywha, actual.xywha) >= 0.8


@pytest.mark.parametrize("aggregation", [None, "fa", "fgfa"])
def test_rapid_matches_the_cpu(aggregation, tmp_path):
    path, results = save_random_rapid(tmp_path / "rapid.ckpt", bool(aggregation)), []
    for device in DEVICES:
        config = ModelConfig(
            model=str(path), device=device, aggregation=aggregation, rapid_size=256
        )
        detector = Detector(load_model(config), 0.3)
        early = [detector.update(0, image, None) for image in read_demo_images("camera_1", 3)]
        results.append([boxes for batch in (*early, detector.flush()) for _, boxes in batch])
    for expected, actual in zip(*results, strict=True):
        assert compute_recall(expected.xywha[:50], actual.xywha) >= 0.8


def test_ctl_matches_the_cpu(demo_image, tmp_path):
    from fisheye_perception.detection.models.ctl import Ctl, save_ctl

    torch.manual_seed(0)
    save_ctl(Ctl(), path := tmp_path / "ctl.ckpt")
    crops = extract_upright_crops(demo_image, read_demo_labels("camera_1")[0].boxes.xywha)
    cpu, cuda = (load_feature_extractors(["dl"], path, name)["dl"](crops) for name in DEVICES)
    gaps = np.linalg.norm(cpu[:, None] - cuda, axis=2)
    assert gaps.argmin(1).tolist() == list(range(len(crops)))
    assert gaps.diagonal().max() < 0.02


def test_model_trained_on_cuda_runs_on_the_cpu(demo_image, tmp_path):
    labels = save_frames(tmp_path / "hall", "camera_1", 2)
    run_cli("train", "-o", tmp_path / "run", "--labels", labels, "--steps", 4, "--device", "cuda")
    tuned = detect_people(
        load_model(ModelConfig(model=str(tmp_path / "run/model.onnx"))), demo_image, 0.3
    )
    assert compute_recall(read_demo_labels("camera_1")[0].boxes.xywha, tuned.xywha) >= 0.8
