import pytest
from support.common import DEMO_DIRECTORY, detect_people, read_demo_config

from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.config.room import ModelConfig
from fisheye_perception.detection.detector import Detector
from fisheye_perception.detection.registry import load_model, needs_pytorch
from fisheye_perception.errors import InputError


def make_room(**fusion):
    return parse_room_config(read_demo_config() | {"fusion": fusion}, DEMO_DIRECTORY)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, False),
        ({"model": "site/model.onnx"}, False),
        ({"device": "cuda"}, True),
        ({"model": "accurate"}, True),
        ({"model": "rapid.ckpt"}, True),
    ],
)
def test_needs_pytorch_except_for_onnx_on_the_cpu(options, expected):
    assert needs_pytorch(ModelConfig(**options)) == expected


@pytest.mark.parametrize("fusion", [{"method": "default", "features": "ch"}, {"method": "paper"}])
def test_room_without_appearance_features_loads_no_extractor(fusion):
    assert not load_model(make_room(**fusion)).feature_extractors


def test_room_with_appearance_features_adds_them_to_the_boxes(model, demo_image):
    feature_model = load_model(make_room(method="paper", features=["CH", "cbd"]))
    plain, boxes = detect_people(model, demo_image), detect_people(feature_model, demo_image)
    assert (boxes.appearance == plain.appearance).all()
    assert (list(plain.features), list(boxes.features)) == ([], ["ch"])


def test_boxes_that_repp_interpolates_have_features(demo_image):
    detector = Detector(load_model(make_room(method="paper", features="ch")), repp_delay=2)
    for index, image in enumerate([demo_image, demo_image * 0, demo_image]):
        detector.update(index / 4, image, None)
    _, (_, interpolated), _ = detector.flush()
    assert len(interpolated) > 5
    assert interpolated.features["ch"].sum(1) == pytest.approx(1)


@pytest.mark.parametrize(
    ("fusion", "cause"),
    [
        ({"features": []}, "fusion.features: is empty"),
        ({"features": "hue"}, "fusion.features.0: Input should be 'dl'"),
        ({"threshold": 2}, "fusion.threshold"),
        ({"features": "dl"}, "fusion: the feature dl needs a CTL checkpoint"),
        ({"features": "dl", "ctl": "gone.ckpt"}, "demo/gone.ckpt: no such CTL checkpoint"),
    ],
)
def test_invalid_fusion_config_names_its_key(fusion, cause):
    with pytest.raises(InputError, match=cause):
        load_model(make_room(method="paper", **fusion))


def test_features_require_the_paper_method():
    with pytest.raises(InputError, match="fusion: `features` needs `method: paper`"):
        make_room(features="ch")
