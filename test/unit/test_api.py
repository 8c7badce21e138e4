import subprocess
import sys

import cv2
import numpy as np
import pytest
from support.common import DEMO_DIRECTORY, parse_csv, run_cli, save_frames, save_room

import fisheye_perception
from fisheye_perception import (
    Boxes,
    Detector,
    FaultCode,
    InputError,
    Pipeline,
    Status,
    Tracker,
    count_people,
    load_room_config,
)

SIZE = (1024, 1024)
XYWHA = [300, 400, 60, 100, 0]
PERSON = Boxes.from_arrays([XYWHA], [0.9], SIZE)
NOBODY = Boxes.from_arrays([], [], SIZE)


@pytest.fixture(scope="module")
def detector():
    return Detector(min_score=0.4)


@pytest.fixture(scope="module")
def shared_pipeline():
    return Pipeline()


@pytest.fixture
def pipeline(shared_pipeline):
    shared_pipeline.reset()
    return shared_pipeline


@pytest.fixture(scope="module")
def frame_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("api") / "frames"
    save_frames(directory, "camera_1", 3, step=2)
    return directory


def get_counts(results):
    return [result.occupancy.count for result in results]


def test_import_of_the_package_loads_no_library():
    program = "import sys; from fisheye_perception import InputError; print(*sys.modules)"

    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert {"numpy", "cv2", "pydantic", "fisheye_perception.api"}.isdisjoint(modules)


def test_every_public_name_is_listed_and_documented():
    for name in fisheye_perception.__all__:
        assert name in dir(fisheye_perception)
        assert getattr(fisheye_perception, name).__doc__
    assert not hasattr(fisheye_perception, "DetectionFrame")


def test_count_people_equals_the_count_command(frame_directory, tmp_path):
    room_path = save_room(tmp_path, {"cameras": {"door": {"source": str(frame_directory)}}})
    expected = [int(row["count"]) for row in parse_csv(run_cli("count", frame_directory))]

    assert len(expected) == 3
    assert get_counts(count_people(str(frame_directory))) == expected
    assert get_counts(count_people(str(room_path))) == expected
    assert [path.name for path in tmp_path.iterdir()] == ["room.yaml"]  # no history


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("absent.mp4", {}, "absent.mp4: no such file"),
        (0, {}, "source has the type int"),
        ("ftp://user:secret@localhost/a", {}, "^ftp://localhost: a stream must be"),
        (DEMO_DIRECTORY / "camera_1.mp4", {"fps": 0}, "fps is 0"),
        (DEMO_DIRECTORY / "camera_1.mp4", {"model": "absent.onnx"}, "absent.onnx: no such file"),
        (DEMO_DIRECTORY / "room.yaml", {"model": "compact"}, "do not apply to a room"),
    ],
)
def test_count_people_rejects_invalid_arguments_at_the_call(source, options, message):
    with pytest.raises(InputError, match=message):
        count_people(source, **options)


def test_count_people_gives_no_count_for_a_blank_image(tmp_path):
    cv2.imwrite(str(tmp_path / "blank.png"), np.zeros((256, 256, 3), np.uint8))

    with pytest.raises(InputError, match=r"blank\.png: no frame could be counted"):
        list(count_people(tmp_path / "blank.png"))


def test_load_room_config_expands_the_home_directory(monkeypatch):
    monkeypatch.setenv("HOME", str(DEMO_DIRECTORY))

    assert load_room_config("~/room.yaml").name == "classroom"


def test_detect_is_independent_of_earlier_images_and_of_strides(detector, frame_directory):
    first_path, second_path, _ = sorted(frame_directory.iterdir())
    expected = detector.detect(str(first_path))
    rgb_image = cv2.cvtColor(cv2.imread(str(first_path)), cv2.COLOR_BGR2RGB)

    detector.detect(second_path)

    assert len(expected) > 5
    np.testing.assert_array_equal(detector.detect(rgb_image[..., ::-1]).xywha, expected.xywha)


def test_update_is_unaffected_by_a_reused_buffer(detector, frame_directory):
    images = [cv2.imread(str(path)) for path in sorted(frame_directory.iterdir())]
    detector.reset()
    expected = [detector.update(index / 2, image) for index, image in enumerate(images)]
    buffer = np.empty_like(images[0])

    detector.reset()
    for index, image in enumerate(images):
        buffer[:] = image
        boxes = detector.update(index / 2, buffer)

    np.testing.assert_array_equal(boxes.scores, expected[-1].scores)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (None, "type NoneType"),
        ("absent.jpg", "absent.jpg: No such file"),
        (np.zeros((64, 64), np.uint8), r"shape \(64, 64\)"),
        (np.zeros((3, 64, 64), np.uint8), r"shape \(3, 64, 64\)"),
        (np.zeros((64, 64, 3), np.float32), "dtype float32"),
        (np.zeros((0, 64, 3), np.uint8), "64 x 0"),
    ],
)
def test_detect_rejects_an_invalid_image(detector, image, message):
    with pytest.raises(InputError, match=message):
        detector.detect(image)


@pytest.mark.parametrize(("name", "value"), [("min_score", 40), ("device", "gpu"), ("model", None)])
def test_detector_rejects_an_invalid_option(name, value):
    with pytest.raises(InputError, match=f"^{name}"):
        Detector(**{name: value})


def test_from_xyxy_converts_edges_to_center_and_size():
    assert Boxes.from_xyxy([[270, 350, 330, 450]], [0.9], SIZE).xywha.tolist() == [XYWHA]
    assert len(Boxes.from_xyxy([], [], SIZE)) == 0


@pytest.mark.parametrize(
    ("xywha", "scores", "size", "message"),
    [
        (np.ones((5, 2)), [1, 1], SIZE, r"xywha has the shape \(5, 2\); expected \(N, 5\)"),
        (XYWHA, [1], SIZE, r"xywha has the shape \(5,\)"),
        ([XYWHA, [1]], [1, 1], SIZE, "xywha is not a rectangular array"),
        ([XYWHA], [1, 1], SIZE, r"scores has the shape \(2,\); expected \(1,\)"),
        ([XYWHA], [90], SIZE, r"scores\[0\] is 90"),
        ([XYWHA], [np.nan], SIZE, r"scores\[0\] is nan"),
        ([XYWHA, [1, 2, -3, 4, 0]], [1, 1], SIZE, r"xywha\[1\] is .*positive width"),
        ([[0.5, 0.5, 0.1, 0.2, 30]], [1], SIZE, "expected pixels"),
        ([XYWHA], [1], (1024, 1024, 3), r"image_size has the shape \(3,\)"),
        ([XYWHA], [1], (0, 0), "image_size: the image is 0 x 0"),
    ],
)
def test_invalid_boxes_are_rejected(xywha, scores, size, message):
    with pytest.raises(InputError, match=message):
        Tracker().update(0, Boxes.from_arrays(xywha, scores, size))


def test_tracker_accepts_column_major_arrays_and_numpy_timestamps():
    xywha = np.asfortranarray([XYWHA, [700, 200, 70, 90, 10]], np.float32)

    tracks = Tracker().update(np.float32(0), Boxes.from_arrays(xywha, [0.9, 0.9], np.array(SIZE)))

    assert tracks.ids.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("timestamp", "message"),
    [
        (1, "previous one"),
        (0.5, "previous one"),
        (np.nan, "is nan"),
        (1.8e12, "seconds"),
        ("2", "str"),
    ],
)
def test_invalid_timestamp_is_rejected_and_keeps_the_tracks(timestamp, message):
    tracker = Tracker()
    tracker.update(1, PERSON)

    with pytest.raises(InputError, match=message):
        tracker.update(timestamp, PERSON)

    assert tracker.update(1.5, PERSON).ids.tolist() == [1]


def test_tracker_setting_decides_whether_a_faint_box_is_confirmed():
    boxes = Boxes.from_arrays([XYWHA], [0.5], SIZE)

    assert len(Tracker(neutral_score=0.1).update(0, boxes)) == 1
    assert len(Tracker(neutral_score=0.9).update(0, boxes)) == 0


def test_tracker_reset_allows_an_earlier_timestamp_and_reuses_no_id():
    tracker = Tracker()
    tracker.update(9, PERSON)

    tracker.reset()

    assert tracker.update(0, PERSON).ids.tolist() == [2]


@pytest.mark.parametrize("start_time", [0, 1.8e9])
def test_pipeline_tells_silence_from_an_empty_room(pipeline, start_time):
    assert get_counts(pipeline.update(start_time, {"camera": NOBODY})) == [0]
    assert pipeline.get_faults() == []

    [result] = pipeline.update(start_time + 2, {})

    assert (result.occupancy.status, result.occupancy.count) == (Status.UNKNOWN, None)
    assert FaultCode.CAMERA_MISSING in [fault.code for fault in pipeline.get_faults()]


def test_pipeline_is_degraded_without_one_camera():
    pipeline = Pipeline(DEMO_DIRECTORY / "room.yaml")

    for index in range(8):
        results = pipeline.update(index / 2, {"camera_1": NOBODY, "camera_2": NOBODY})

    assert results[-1].occupancy.status is Status.DEGRADED
    assert {fault.camera for fault in pipeline.get_faults()} == {"camera_3"}


def test_pipeline_takes_room_keys_without_a_source():
    pipeline = Pipeline({"rate": 1, "cameras": {"door": {}}})

    counts = [get_counts(pipeline.update(index / 2, {"door": PERSON})) for index in range(4)]

    assert counts == [[1], [], [1], []]


def test_exclusion_and_min_score_apply_to_supplied_boxes():
    left_half = [[0, 0], [0.5, 0], [0.5, 1], [0, 1]]
    pipeline = Pipeline({"min_score": 0.85, "cameras": {"door": {"exclude": {"left": left_half}}}})
    xywha = [XYWHA, [700, 300, 60, 100, 0], [700, 700, 60, 100, 0]]

    [result] = pipeline.update(0, {"door": Boxes.from_arrays(xywha, [0.9, 0.9, 0.8], SIZE)})

    assert result.occupancy.count == 1
    np.testing.assert_allclose(result.fusion.boxes["door"].xywha, xywha[1:2])


def test_camera_with_detections_applies_its_threshold_and_refuses_images():
    pipeline = Pipeline({"cameras": {"door": {"detections": {"topic": "/boxes"}}}})
    boxes = Boxes.from_arrays([XYWHA, [700, 300, 60, 100, 0]], [0.35, 0.25], SIZE)

    for index in range(6):
        results = pipeline.update(index / 2, {"door": boxes})

    assert get_counts(results) == [1]
    with pytest.raises(InputError, match="expected Boxes"):
        pipeline.update(3, {"door": np.zeros((64, 64, 3), np.uint8)})


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (PERSON, r"frames has the type Boxes; .*\['camera'\]"),
        ({"camera": PERSON, "door": PERSON}, r"frames has 'door'; the room has \['camera'\]"),
        ({"camera": None}, r"frames\['camera'\]: image has the type NoneType"),
    ],
)
def test_invalid_frames_leave_the_pipeline_unchanged(pipeline, frames, message):
    with pytest.raises(InputError, match=message):
        pipeline.update(0, frames)

    assert get_counts(pipeline.update(0, {"camera": PERSON})) == [1]


@pytest.mark.parametrize(
    ("room", "message"),
    [
        ("video.mp4", "`count_people` reads videos"),
        ({"rte": 5}, "rte: unknown key"),
        ({"cameras": {"a": {}, "b": {}}}, "cameras.b: needs its `lens` and `pose`"),
        ({"frame_id": "map", "cameras": {"a": {"topic": "/image"}}}, "cameras.a: .*only ROS"),
    ],
)
def test_pipeline_rejects_an_invalid_room(room, message):
    with pytest.raises(InputError, match=message):
        Pipeline(room)
