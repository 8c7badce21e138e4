import zipfile

import cv2
import numpy as np
import pytest
from support.common import detect_people, parse_csv, run_cli, save_room
from support.yolo import RED, SCORE, save_yolo

from fisheye_perception.config.room import ModelConfig
from fisheye_perception.detection.backends.compact import BOX_MARGIN
from fisheye_perception.detection.detector import Detector
from fisheye_perception.detection.registry import load_model
from fisheye_perception.errors import InputError
from fisheye_perception.geometry.boxes import compute_corners, compute_iou

DYNAMIC_SHAPE = ("batch", 3, "height", "width")
INPUT_FORMATS = {
    "static": {},
    "rectangular": {"input_shape": (1, 3, 256, 384)},
    "batched": {"input_shape": (4, 3, 320, 320)},
    "dynamic": {"input_shape": DYNAMIC_SHAPE},
    "half": {"dtype": "float16"},
    "end_to_end": {"is_raw": False},
    "dynamic_end_to_end": {"is_raw": False, "input_shape": DYNAMIC_SHAPE},
}


@pytest.fixture
def load_yolo(tmp_path):
    def load(*arguments, **options):
        path = save_yolo(tmp_path / "yolo.onnx", *arguments, **options)
        return load_model(ModelConfig(model=str(path)), thread_count=1)

    return load


def draw_person(xywha=None, size=(800, 600), color=RED):
    """Return a fisheye's image circle, with a blue decoy and a box of `color`."""
    center = (size[0] // 2, size[1] // 2)
    image = np.zeros((*size[::-1], 3), np.uint8)
    cv2.circle(image, center, min(center), (170, 170, 170), cv2.FILLED)
    cv2.circle(image, (center[0] - 120, center[1] - 120), 20, (230, 0, 0), cv2.FILLED)
    if xywha is not None:
        corners = compute_corners(np.array([xywha], float))[0]
        cv2.fillConvexPoly(image, np.rint(corners).astype(np.int32), color)
    return image


def make_radial_box(bearing_degrees, radius, size=(800, 600)):
    """Return a standing person's box, at a fraction `radius` of the image circle's radius."""
    scale = min(size) / 2
    bearing = np.radians(bearing_degrees)
    offset = scale * radius * np.array([np.sin(bearing), -np.cos(bearing)])
    return [*(np.divide(size, 2) + offset), 0.12 * scale, 0.25 * scale, bearing_degrees]


def assert_single_match(boxes, xywha, min_iou):
    assert len(boxes) == 1
    assert compute_iou(boxes.xywha, np.array([xywha], float)).item() > min_iou


@pytest.mark.parametrize("options", INPUT_FORMATS.values(), ids=INPUT_FORMATS)
@pytest.mark.parametrize("size", [(800, 600), (600, 800)])
def test_oriented_model_reports_the_person_in_image_pixels(load_yolo, options, size):
    xywha = [350, 200, 60, 120, 0]

    boxes = detect_people(load_yolo(**options), draw_person(xywha, size))

    assert_single_match(boxes, xywha, 0.9)
    assert boxes.scores == pytest.approx([SCORE], abs=1e-3)


def test_single_channel_model_gets_a_gray_image(load_yolo):
    xywha = [350, 200, 60, 120, 0]
    image = draw_person(xywha, color=(255, 255, 255))
    image[400:450, 400:450] = RED

    assert_single_match(detect_people(load_yolo(input_shape=(1, 1, 320, 320)), image), xywha, 0.9)


@pytest.mark.parametrize("is_raw", [True, False])
def test_angle_is_converted_to_clockwise_degrees(load_yolo, is_raw):
    model = load_yolo(is_raw=is_raw, radians=np.radians(30))

    boxes = detect_people(model, draw_person([400, 150, 60, 120, 0]))

    assert_single_match(boxes, [400, 150, 60, 120, 30], 0.9)


def test_oriented_box_has_its_height_along_the_radius(load_yolo):
    boxes = detect_people(load_yolo(), draw_person([600, 300, 120, 60, 0]))

    assert boxes.xywha[0] == pytest.approx([600, 300, 60, 120, 90], abs=4)


@pytest.mark.parametrize("options", INPUT_FORMATS.values(), ids=INPUT_FORMATS)
def test_plain_model_gives_a_rotated_box(load_yolo, options):
    xywha = make_radial_box(130, 0.6)

    boxes = detect_people(load_yolo("detect", **options), draw_person(xywha))

    assert_single_match(boxes, xywha * BOX_MARGIN, 0.7)
    assert boxes.xywha[0, 4] % 180 == pytest.approx(130, abs=2)


@pytest.mark.parametrize("radius", [0.27, 0.45, 0.85])
def test_plain_model_reports_a_person_once_at_every_bearing(load_yolo, radius):
    detector = Detector(load_yolo("detect"))
    for bearing_degrees in range(0, 360, 12):  # the strip's seam, and the tiles' borders
        xywha = make_radial_box(bearing_degrees, radius)

        [(_, boxes)] = detector.update(0, draw_person(xywha), None)

        assert_single_match(boxes, xywha * BOX_MARGIN, 0.5)


def test_plain_model_detects_below_the_camera(load_yolo):
    xywha = [400, 300, 60, 50, 0]

    boxes = detect_people(load_yolo("detect"), draw_person(xywha))

    assert_single_match(boxes, xywha * BOX_MARGIN, 0.85)


def test_plain_model_reports_a_downscaled_image_in_its_own_pixels(load_yolo):
    size = (1400, 1200)
    xywha = make_radial_box(200, 0.6, size)

    boxes = detect_people(load_yolo("detect"), draw_person(xywha, size))

    assert_single_match(boxes, xywha * BOX_MARGIN, 0.7)


@pytest.mark.parametrize("task", ["obb", "detect"])
@pytest.mark.parametrize("is_raw", [True, False])
def test_empty_room_gives_no_boxes(load_yolo, task, is_raw):
    assert len(detect_people(load_yolo(task, is_raw=is_raw), draw_person(), min_score=0.001)) == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metadata": {"task": "pose"}}, "task is 'pose'"),
        ({"metadata": {"task": "segment"}}, "task is 'segment'"),
        ({"metadata": {"task": "classify"}}, "task is 'classify'"),
        ({"metadata": {"task": None}}, "the metadata `task` and `names`"),
        ({"metadata": {"head": "RTDETRDecoder"}}, "RT-DETR"),
        ({"metadata": {"description": "Ultralytics rt-detr-l model"}}, "RT-DETR"),
        ({"metadata": {"names": {0: "plane", 1: "ship"}}}, "no class is named 'person'.*'ship'"),
        ({"metadata": {"names": {0: "person"}}}, r"shape is \(8, 10\).*expected \(6, anchors\)"),
        ({"metadata": {"names": "list(range(3))"}}, "`names` is missing or invalid"),
        ({"metadata": {"imgsz": None}, "input_shape": DYNAMIC_SHAPE}, "`imgsz` is missing"),
        ({"input_shape": (1, 10, 320, 320)}, "1 or 3 channels"),
        ({"dtype": "uint8"}, "expected float or float16"),
        ({"score": np.nan}, "not finite"),
    ],
)
def test_unsupported_export_is_rejected_with_its_cause(load_yolo, options, cause):
    with pytest.raises(InputError, match=rf"^model: .*yolo\.onnx: .*{cause}"):
        load_yolo(**options)


def test_checkpoint_is_rejected_with_the_export_command(tmp_path):
    with zipfile.ZipFile(tmp_path / "best.pt", "w") as archive:
        archive.writestr("best/data.pkl", b"\x80\x02cultralytics.nn.tasks\nOBBModel\n.")

    with pytest.raises(InputError, match=r"best\.pt: .*yolo export format=onnx"):
        load_model(ModelConfig(model=str(tmp_path / "best.pt")))


@pytest.mark.torch
def test_export_is_rejected_on_cuda(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch", reason="CUDA needs the `torch` extra")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    with pytest.raises(InputError, match=r"no other ONNX file can be .*run on CUDA"):
        load_model(ModelConfig(model=str(save_yolo(tmp_path / "best.onnx")), device="cuda"))


def test_frame_with_non_finite_output_is_an_error_and_delays_no_result(load_yolo):
    # The angle overflows 16 bits, and is only output for an image with a person.
    detector = Detector(load_yolo(dtype="float16", radians=1e6))

    with pytest.raises(InputError, match="not finite"):
        detector.update(0, draw_person([400, 150, 60, 120, 0]), "overflow")

    assert [tag for tag, _ in detector.update(1, draw_person(), "empty")] == ["empty"]


@pytest.mark.parametrize(
    ("task", "score", "count"), [("obb", 0.6, 1), ("detect", 0.6, 1), ("obb", 0.3, 0)]
)
def test_room_file_with_an_export_is_counted(tmp_path, task, score, count):
    save_yolo(tmp_path / "best.onnx", task, score=score)
    (tmp_path / "frames").mkdir()
    rng = np.random.default_rng(0)
    texture = cv2.resize(rng.uniform(0.5, 1, (60, 80, 3)), (800, 600), interpolation=0)
    for index in range(6):
        image = draw_person(make_radial_box(40 + 3 * index, 0.6))
        is_person = (image == RED).all(2, keepdims=True)
        image = np.where(is_person, image, image * texture).astype(np.uint8)
        cv2.imwrite(str(tmp_path / f"frames/{index}.bmp"), image)
    room = save_room(tmp_path, {"model": "best.onnx", "cameras": {"door": {"source": "frames"}}})

    last_row = parse_csv(run_cli("count", room))[-1]

    assert last_row["count"] == str(count)
