import pytest
from support.common import (
    compute_recall,
    detect_people,
    read_demo_images,
    read_demo_labels,
    run_cli,
    save_video,
)

from fisheye_perception.config.room import ModelConfig
from fisheye_perception.datasets.box_file import read_box_file
from fisheye_perception.detection.registry import load_model
from fisheye_perception.errors import InputError

pytest.importorskip("huggingface_hub", reason="needs the `accurate` extra")
pytestmark = [pytest.mark.torch, pytest.mark.timeout(400)]  # DETR takes seconds per image
from fisheye_perception.detection.models.detr import DetrPersonDetector  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def _require_weights():
    try:
        DetrPersonDetector()
    except InputError as error:
        pytest.skip(str(error))


def test_accurate_model_detects_the_demo_people_with_higher_scores(model, demo_image):
    detections = detect_people(load_model(ModelConfig(model="accurate")), demo_image, 0.4)
    labels = read_demo_labels("camera_1")[0].boxes.xywha
    assert compute_recall(labels, detections.xywha) >= 0.8
    assert compute_recall(detections.xywha, labels) >= 0.8
    assert detections.scores[:4].sum() > detect_people(model, demo_image).scores[:4].sum()


def test_adapt_labels_a_video_and_stores_no_image(demo_image, tmp_path):
    video = save_video(tmp_path / "site.mp4", read_demo_images("camera_1", 2, 0, 2), 2)
    output = run_cli("adapt", video, "-o", tmp_path / "site", "--frames", 2, "--steps", 2)
    names = {"labels.json", "options.json", "state.pt", "model.onnx", "model-float.onnx"}
    assert {path.name for path in (tmp_path / "site").iterdir()} == names
    pseudo_labels = read_box_file(tmp_path / "site/labels.json")
    adapted = detect_people(load_model(ModelConfig(model=output.strip())), demo_image, 0.4)
    labels = read_demo_labels("camera_1")[0].boxes.xywha
    assert len(pseudo_labels) == 2
    assert compute_recall(labels, pseudo_labels[0].boxes.xywha) >= 0.7
    assert compute_recall(labels, adapted.xywha) >= 0.7
