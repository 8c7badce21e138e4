"""Another detector's boxes: their selection, and their way through the pipeline."""

import math

import pytest
from support.common import make_boxes

from fisheye_perception.config.detections import DetectionTopicConfig
from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.errors import InputError
from fisheye_perception.faults import FaultCode
from fisheye_perception.io.frame import DetectionFrame
from fisheye_perception.pipeline.external_detections import ExternalDetectionFilter
from fisheye_perception.pipeline.pipeline import Pipeline
from fisheye_perception.types import Status

LEFT_BOX = [300, 512, 120, 70, 0]
RIGHT_BOX = [724, 512, 120, 70, 0]
LEFT_HALF = [[0, 0], [0.5, 0], [0.5, 1], [0, 1]]


def make_filter(lens_size=None, **keys):
    return ExternalDetectionFilter(DetectionTopicConfig(topic="/boxes", **keys), lens_size)


def make_room(directory, **camera_keys):
    camera = {"detections": {"topic": "/boxes"}, **camera_keys}
    return parse_room_config({"cameras": {"a": camera}}, directory)


def count_people(pipeline, timestamps, xywha, score=0.9):
    boxes = make_filter().select_people(make_boxes(xywha, score))
    batches = ([("a", DetectionFrame(timestamp, "a", lambda: boxes))] for timestamp in timestamps)
    return [result.occupancy.count for batch in batches for result in pipeline.update(batch)]


def test_only_person_classes_are_selected_and_others_are_logged_once(caplog):
    boxes = make_boxes([[x, 100, 50, 90, 0] for x in (100, 200, 300, 400)])

    people = make_filter().select_people(boxes, ["Person", "chair", "0", "chair"])

    assert people.xywha[:, 0].tolist() == [100, 300]
    assert caplog.text.count("'chair' is not counted") == 1


@pytest.mark.parametrize(
    ("message_size", "keys", "expected"),
    [
        ((1024, 1024), {"image_size": (800, 800)}, (1024, 1024)),
        ((0, 0), {"image_size": (800, 800)}, (800, 800)),
        ((0, 0), {}, (640, 640)),
    ],
)
def test_image_size_comes_from_message_then_key_then_lens(message_size, keys, expected):
    boxes = make_boxes([LEFT_BOX], size=message_size)

    assert make_filter((640, 640), **keys).select_people(boxes).image_size == expected


@pytest.mark.parametrize(
    ("boxes", "lens_size", "cause"),
    [
        (make_boxes([], size=(0, 0)), None, "no image size"),
        (make_boxes([RIGHT_BOX], size=(0, 0)), (320, 320), "outside an image of 320x320"),
        (make_boxes([[0.5, 0.5, 0.1, 0.2, 0]]), None, "normalized"),
        (make_boxes([LEFT_BOX], 87.0), None, "outside the range"),
        (make_boxes([LEFT_BOX], 0.0), None, "every score is 0"),
        (make_boxes([[math.nan, 5, 9, 9, 0]]), None, "not finite"),
    ],
)
def test_boxes_that_would_be_miscounted_are_an_error(boxes, lens_size, cause):
    with pytest.raises(InputError, match=cause):
        make_filter(lens_size).select_people(boxes)


@pytest.mark.parametrize(("score", "expected"), [(0.29, 0), (0.3, 1)])
def test_stationary_arrival_counts_from_min_score(tmp_path, score, expected):
    pipeline = Pipeline(make_room(tmp_path))
    count_people(pipeline, [0], [])

    counts = count_people(pipeline, [index / 2 for index in range(1, 40)], [LEFT_BOX], score)

    assert set(counts[2:]) == {expected}


def test_exclusion_applies_at_run_time(tmp_path):
    pipeline = Pipeline(make_room(tmp_path))
    assert count_people(pipeline, range(5), [LEFT_BOX, RIGHT_BOX])[-1] == 2

    pipeline.apply_config(make_room(tmp_path, exclude={"poster": LEFT_HALF}), 5)

    assert count_people(pipeline, range(5, 10), [LEFT_BOX, RIGHT_BOX])[-1] == 1


def test_fully_excluded_camera_has_no_count(tmp_path):
    pipeline = Pipeline(make_room(tmp_path, exclude={"all": [[0, 0], [1, 0], [1, 1], [0, 1]]}))

    assert 0 not in count_people(pipeline, range(5), [LEFT_BOX])
    assert pipeline.fusion_stage.occupancy.status == Status.UNKNOWN
    assert FaultCode.IMAGE_EXCLUDED in {fault.code for fault in pipeline.get_faults()}


def test_own_output_topic_is_refused_as_input(tmp_path):
    with pytest.raises(InputError, match=r"detections\.topic: is an output"):
        make_room(tmp_path, detections={"topic": "/room/a/detections"})
