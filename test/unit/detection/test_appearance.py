from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.common import make_boxes

from fisheye_perception.datasets.box_file import BoxFrame, read_box_file, write_box_file
from fisheye_perception.detection.appearance import (
    add_appearance,
    compute_color_histograms,
    compute_hue_histograms,
    extract_upright_crops,
    pad_crop,
)
from fisheye_perception.errors import InputError
from fisheye_perception.io.frame import Frame
from fisheye_perception.types import Boxes

RED = (0, 0, 255)
BLUE = (255, 0, 0)


def test_color_histogram_separates_hues_and_ignores_shade():
    shirts = np.array([[(30, 30, 200), (20, 20, 130), (200, 60, 30)]], np.uint8)
    xywha = np.array([(x, 20, 30, 30, 0.0) for x in (20, 60, 100)])
    hues = compute_color_histograms(shirts.repeat(40, 0).repeat(40, 1), xywha)
    roots = np.sqrt(hues / hues.sum(1, keepdims=True))
    assert np.sqrt((1 - roots[1:] @ roots[0]).clip(0)) == pytest.approx([0, 1], abs=0.05)


@pytest.mark.parametrize("bearing", [0, 70, 180, 250])
@pytest.mark.parametrize("right_angle_count", range(4))
def test_crop_has_the_head_up_for_any_box_notation(bearing, right_angle_count):
    image = np.zeros((600, 800, 3), np.uint8)
    outwards = np.array([np.sin(np.radians(bearing)), -np.cos(np.radians(bearing))])
    for distance, color in ((175, BLUE), (225, RED)):
        half = cv2.boxPoints((tuple((400, 300) + distance * outwards), (44, 52), bearing))
        cv2.fillConvexPoly(image, half.astype(np.int32), color)
    sides = (100, 40) if right_angle_count % 2 else (40, 100)
    box = [*((400, 300) + 200 * outwards), *sides, bearing + 90 * right_angle_count]
    [crop] = extract_upright_crops(image, np.array([box]))
    assert crop.shape == (100, 40, 3)
    assert (crop[3:45, 2:-2] == RED).all()
    assert (crop[55:-3, 2:-2] == BLUE).all()
    [hues] = compute_hue_histograms([crop])
    assert (hues[0], hues[171]) == pytest.approx((0.5, 0.5), abs=0.05)


def test_pad_crop_preserves_the_aspect_ratio_at_any_size():
    white = np.full((300, 300, 3), 255, np.uint8)
    xywha = np.array([[150, 90, 60, 60, 0], [9, 9, 0.01, 0.01, 0], [150, 90, 1e8, 3, 0]])
    square, *degenerate = map(pad_crop, extract_upright_crops(white, xywha))
    assert square[:, :, 0].any(1).tolist() == [False] * 64 + [True] * 128 + [False] * 64
    assert [crop.shape for crop in degenerate] == [(256, 128, 3)] * 2


def test_add_appearance_computes_histograms_and_features():
    frame = Frame(0, "a.jpg", lambda: np.full((64, 64, 3), RED, np.uint8))
    boxes = make_boxes([[32, 32, 10, 20, 0]], size=(64, 64))
    [result] = add_appearance([boxes], [frame], {"ch": compute_hue_histograms})
    assert (result.appearance[0, 0], result.features["ch"][0, 0]) == pytest.approx((1, 1))


def test_add_appearance_rejects_another_image_size():
    frame = Frame(0, "a.jpg", lambda: np.zeros((64, 64, 3), np.uint8))
    with pytest.raises(InputError, match=r"a\.jpg: its size is \(64, 64\)"):
        add_appearance([make_boxes([[32, 32, 10, 20, 0]])], [frame], {})


def test_features_round_trip_through_concatenation_and_box_files(rng, tmp_path):
    first = replace(make_boxes([[9, 9, 5, 5, 0]] * 2), features={"ch": np.eye(256)[[4, 5]]})
    second = replace(first[:1], features={"dl": rng.uniform(-1, 1, (1, 2048))})
    boxes = Boxes.concatenate(first, second)
    write_box_file(tmp_path / "a.json", [BoxFrame(0, "", boxes[:0]), BoxFrame(1, "", boxes)])
    restored = read_box_file(tmp_path / "a.json")[1].boxes
    assert restored.features["ch"].any(1).tolist() == [True, True, False]
    for name in ("ch", "dl"):
        assert restored.features[name] == pytest.approx(boxes.features[name], abs=1e-5)


def test_feature_of_the_wrong_length_is_rejected(tmp_path):
    (tmp_path / "a.json").write_text('[{"image_id": 1, "bbox": [9, 9, 5, 5, 0], "ch": [1]}]')
    with pytest.raises(InputError, match=r"annotations\.0\.ch: .* 256"):
        read_box_file(tmp_path / "a.json")
