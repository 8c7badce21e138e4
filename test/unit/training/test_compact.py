import json
import shutil

import cv2
import numpy as np
import pytest
from support.common import compute_recall, detect_people, read_demo_labels, run_cli

torch = pytest.importorskip("torch", reason="training needs the `train` extra")
onnx = pytest.importorskip("onnx", reason="training needs the `train` extra")

from fisheye_perception.config.room import ModelConfig  # noqa: E402
from fisheye_perception.datasets.box_file import read_box_file  # noqa: E402
from fisheye_perception.datasets.coco import CocoImage  # noqa: E402
from fisheye_perception.detection.models.compact import load_onnx, save_onnx  # noqa: E402
from fisheye_perception.detection.onnx_engine import REDUCED_RANGE_KEY, OnnxEngine  # noqa: E402
from fisheye_perception.detection.registry import COMPACT_FLOAT_PATH, load_model  # noqa: E402
from fisheye_perception.errors import InputError  # noqa: E402
from fisheye_perception.training import compact, samples  # noqa: E402
from fisheye_perception.training.hard_negatives import find_false_positives  # noqa: E402

pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def _small_samples(monkeypatch):
    monkeypatch.setattr(samples, "SAMPLE_SIDE_PIXELS", 128)
    monkeypatch.setattr(samples, "SAMPLE_SIZE", (128, 128))
    monkeypatch.setattr(compact, "CALIBRATION_IMAGE_COUNT", 8)


def skip_quantization(patch):
    """Make model.onnx a copy of the float model, which saves seconds."""
    patch.setattr(compact, "quantize_model", lambda source, target, _: shutil.copy(source, target))


def assert_detects_the_demo_people(model_path, demo_image):
    expected = read_demo_labels("camera_1")[0].boxes.xywha
    actual = detect_people(load_model(ModelConfig(model=model_path.strip())), demo_image, 0.3).xywha
    assert compute_recall(expected, actual) >= 0.8
    assert len(actual) <= 1.5 * len(expected)


def test_exported_weights_give_the_same_output_in_onnx_runtime(demo_image, tmp_path):
    network = load_onnx(COMPACT_FLOAT_PATH).eval()
    crop = demo_image[300:556, 200:584].copy()

    save_onnx(network, tmp_path / "model.onnx")

    with torch.no_grad():
        expected = network(torch.from_numpy(crop[None]))[0].numpy()
    assert OnnxEngine(tmp_path / "model.onnx")(crop) == pytest.approx(expected, rel=0.01, abs=0.01)


def test_quantized_model_detects_what_the_float_model_detects(model, demo_image):
    expected = detect_people(load_model(ModelConfig(model="compact-float")), demo_image, 0.6)

    assert compute_recall(expected.xywha, detect_people(model, demo_image, 0.3).xywha) == 1


def test_interrupted_fine_tuning_resumes_to_an_identical_model_that_detects_people(
    labels_path, demo_image, tmp_path, monkeypatch
):
    arguments = ["train", "--labels", labels_path, "--steps", 2, "-o"]
    sample_batch = samples.sample_batch
    steps = []

    def interrupt_second_step(samplers, step):
        steps.append(step)
        if steps == [0, 1]:
            raise RuntimeError("interrupted")
        return sample_batch(samplers, step)

    with monkeypatch.context() as patch:
        skip_quantization(patch)
        run_cli(*arguments, tmp_path / "uninterrupted")
    monkeypatch.setattr(samples, "sample_batch", interrupt_second_step)
    with pytest.raises(RuntimeError, match="interrupted"):
        run_cli(*arguments, tmp_path / "resumed")

    model_path = run_cli(*arguments, tmp_path / "resumed")

    assert steps.count(0) == 1
    weights = [path.read_bytes() for path in tmp_path.glob("*/model-float.onnx")]
    assert weights[0] == weights[1] != COMPACT_FLOAT_PATH.read_bytes()
    assert_detects_the_demo_people(model_path, demo_image)
    assert REDUCED_RANGE_KEY in {
        entry.key for entry in onnx.load(model_path.strip()).metadata_props
    }


@pytest.mark.parametrize("teacher_steps", [0, 1])
def test_shipped_recipe_renders_labeled_rooms_and_trains_a_model_that_detects_people(
    coco_directory, demo_image, tmp_path, monkeypatch, teacher_steps
):
    pytest.importorskip("anny", reason="the recipe needs the `simulate` extra")
    from fisheye_perception.simulation import scene
    from fisheye_perception.training import teacher

    monkeypatch.setattr(teacher, "VIT_REPOSITORY", "facebook/dinov2-small")
    if teacher_steps:
        try:
            teacher.Teacher()
        except InputError as error:
            pytest.skip(str(error))

    sample_lens = scene._sample_lens
    monkeypatch.setattr(scene, "_sample_lens", lambda _, rng: sample_lens(512, rng))
    monkeypatch.setattr(scene, "TRAINING_CAMERAS_PER_ROOM", 1)
    monkeypatch.setattr(scene, "TRAINING_IMAGES_PER_CAMERA", 1)
    skip_quantization(monkeypatch)
    options = ["--rooms", 1, "--steps", 1, "--batch-size", 4, "--teacher-steps", teacher_steps]

    model_path = run_cli("train", "--coco", coco_directory, "-o", tmp_path, *options)

    [label] = read_box_file(tmp_path / "rooms/room_0.json")
    assert samples.load_image(tmp_path / "rooms" / label.file_name).shape == (512, 512, 3)
    assert len(label.boxes)
    before, after = map(load_onnx, (COMPACT_FLOAT_PATH, tmp_path / "model-float.onnx"))
    assert 0 < (after.head.weight - before.head.weight).abs().max() < 0.01
    assert (tmp_path / "teacher/state.pt").exists() == bool(teacher_steps)
    assert_detects_the_demo_people(model_path, demo_image)


def test_mining_locates_a_person_in_a_photo_and_scores_a_blank_photo_low(demo_image, tmp_path):
    x, y = read_demo_labels("camera_1")[0].boxes.xywha[0, :2].astype(int)
    images = np.full((2, 288, 288, 3), 128, np.uint8)
    images[0, 20:148, 150:278] = demo_image[y - 64 : y + 64, x - 64 : x + 64]
    photos = [CocoImage(tmp_path / f"{index}.png", *np.zeros((2, 0, 4))) for index in range(2)]
    for photo, image in zip(photos, images, strict=True):
        cv2.imwrite(str(photo.path), image)

    person, blank = find_false_positives(load_onnx(COMPACT_FLOAT_PATH).eval(), photos)

    assert person[:2] == pytest.approx([214 / 288, 84 / 288], abs=0.2)
    assert person[2] > 0.2 > blank[2]


def test_training_rejects_quantized_initial_weights(labels_path, tmp_path):
    options = ["--model", COMPACT_FLOAT_PATH.with_name("compact.onnx"), "-o", tmp_path]

    assert "floating point" in run_cli("train", "--labels", labels_path, *options, fails=True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "give --labels"),
        (["--teacher-steps", 1], "need --coco without --labels"),
        (["--held-out", 1], "--held-out needs --ctl"),
        (["--ctl", "imagenet"], "--ctl needs --labels"),
    ],
)
def test_train_rejects_incomplete_options(arguments, expected, tmp_path):
    assert expected in run_cli("train", "-o", tmp_path, *arguments, fails=True)


def test_frames_with_a_crowd_are_not_trained_on(labels_path, tmp_path, monkeypatch):
    document = json.loads(labels_path.read_text())
    document["images"][0]["crowds"] = [[500, 500, 200, 200, 0]]
    labels = shutil.copytree(labels_path.parent, tmp_path / "labels") / labels_path.name
    labels.write_text(json.dumps(document))
    monkeypatch.setattr(compact, "fine_tune_model", lambda weights, images, *_: len(images))

    output = run_cli("train", "--labels", labels, "-o", tmp_path / "model")

    assert int(output) == len(document["images"]) - 1
