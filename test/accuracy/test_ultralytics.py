"""Compares `YoloNetwork` with Ultralytics' own predictions, on real exports with random weights."""

import cv2
import numpy as np
import pytest
from support.common import read_demo_images

from fisheye_perception.config.room import ModelConfig
from fisheye_perception.detection import yolo_network
from fisheye_perception.detection.onnx_engine import OnnxEngine
from fisheye_perception.detection.registry import load_model
from fisheye_perception.errors import InputError
from fisheye_perception.geometry.boxes import compute_corners

ultralytics = pytest.importorskip(
    "ultralytics", reason="Ultralytics is AGPL, so it is no dependency: install it separately"
)
torch = pytest.importorskip("torch")

PERSON_INDEX = 1
INPUT_SIDE = 160
MIN_SCORE = 0.3


@pytest.fixture(scope="module")
def image():
    """Letterboxed with an odd padding, and with a scale that is not exact."""
    return cv2.resize(read_demo_images("camera_1", 1)[0], (701, 495))


@pytest.fixture
def export_model(tmp_path, monkeypatch, image):
    monkeypatch.chdir(tmp_path)

    def export(architecture, **options):
        torch.manual_seed(0)
        model = ultralytics.YOLO(f"{architecture}.yaml")
        network = model.model
        network.names = network.names | {PERSON_INDEX: "person"}
        for name, layer in network.named_modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1  # or the activations vanish, and the input has no effect
                torch.nn.init.constant_(layer.weight, 0.5)  # or YOLO26's diverge
            elif isinstance(layer, torch.nn.Conv2d) and "cv3" in name and layer.bias is not None:
                layer.bias.data[:3] = -0.9  # the first classes score around `MIN_SCORE`
        letterbox = ultralytics.data.augment.LetterBox((INPUT_SIDE, INPUT_SIDE))
        pixels = cv2.dnn.blobFromImage(letterbox(image=image), 1 / 255, swapRB=True)
        with torch.no_grad():
            network.train()(torch.cat([torch.tensor(pixels), torch.rand(pixels.shape)]))
        options = {"imgsz": INPUT_SIDE, "simplify": False} | options
        return tmp_path / model.export(format="onnx", **options), model.task

    return export


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("yolo11n-obb", {}),
        ("yolo11n-obb", {"nms": True}),
        ("yolo26n-obb", {"dynamic": True}),
        ("yolo26n-obb", {"nms": False, "imgsz": (128, 192)}),  # the end-to-end head
        ("yolov8n-obb", {"quantize": 16}),
        ("yolov8n", {"batch": 2}),
        ("yolo11n", {"nms": True, "dynamic": True}),
        ("yolo26n", {"nms": False}),
    ],
    ids=str,
)
def test_boxes_equal_those_of_ultralytics(export_model, monkeypatch, image, architecture, options):
    path, task = export_model(architecture, **options)
    images = [image] * options.get("batch", 1)
    # NMS is off on both sides, because Ultralytics' measures overlap in another way.
    expected = ultralytics.YOLO(path, task).predict(
        images, conf=MIN_SCORE, iou=1.0, classes=[PERSON_INDEX], max_det=10_000, batch=len(images)
    )[0]
    monkeypatch.setattr(yolo_network, "suppress_duplicates", lambda detections: detections)

    network = yolo_network.YoloNetwork(OnnxEngine(path, 1).session)
    [detections] = network.detect_people([image], MIN_SCORE)

    corners = compute_corners(detections[:, :5])
    if task == "obb":
        points, expected_points = corners[:, [2, 1, 0, 3]], expected.obb.xyxyxyxy
        expected_scores = expected.obb.conf
    else:  # Ultralytics clips these to the image
        points, expected_points = (
            corners[:, [0, 2]].clip(0, image.shape[1::-1]),
            expected.boxes.xyxy,
        )
        expected_scores = expected.boxes.conf
    assert len(detections) == len(expected_scores) >= 3
    rows = np.c_[points.reshape(len(points), -1), 100 * detections[:, 5]]
    expected_rows = np.c_[expected_points.flatten(1), 100 * expected_scores]
    errors = np.abs(rows[:, None] - expected_rows).max(2)
    print(f"{len(rows)} boxes, max error {errors.min(0).max():.4f}")
    assert max(errors.min(0).max(), errors.min(1).max()) < 0.05  # pixels, and percent of score


def test_pose_export_is_rejected(export_model):
    path, _ = export_model("yolov8n-pose")

    with pytest.raises(InputError, match="task is 'pose'"):
        load_model(ModelConfig(model=str(path)))


def test_checkpoint_is_rejected_with_the_export_command(tmp_path):
    ultralytics.YOLO("yolo11n-obb.yaml").save(tmp_path / "best.pt")

    with pytest.raises(InputError, match="yolo export format=onnx"):
        load_model(ModelConfig(model=str(tmp_path / "best.pt")))
