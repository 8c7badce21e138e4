import pytest
from support.bags import make_uncalibrated_room

from fisheye_perception.bags.messages import BOX_ARRAY_TYPE, COMPRESSED_IMAGE_TYPE, RAW_IMAGE_TYPE
from fisheye_perception.bags.topics import match_camera_topics
from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.errors import InputError


def infer_message_type(topic):
    if topic.endswith(("detections", "tracks")):
        return BOX_ARRAY_TYPE
    return COMPRESSED_IMAGE_TYPE if "compressed" in topic else RAW_IMAGE_TYPE


def match_topics(camera_names, topics, *overrides, namespace=""):
    message_types = {topic: infer_message_type(topic) for topic in topics.split()}
    message_types["/a/info"] = "sensor_msgs/msg/CameraInfo"
    room = make_uncalibrated_room(camera_names).with_namespace(namespace)
    return match_camera_topics(message_types, room, overrides)


@pytest.mark.parametrize(
    ("camera_names", "topics", "expected"),
    [
        ("a", "/x/image /x/image/compressed /x/image/compressedDepth", "/x/image/compressed"),
        ("a", "/x/debug/compressed /x/detections /x/tracks", "/x/detections"),
        ("front back", "/Front_cam/image /robot/back/image", "/Front_cam/image /robot/back/image"),
        ("cam_1 cam_10", "/cam_10/image /cam_1/image", "/cam_1/image /cam_10/image"),
        ("door door_2", "/door_2/image /door/image", "/door/image /door_2/image"),
    ],
)
def test_unambiguous_foreign_topics_are_guessed(camera_names, topics, expected):
    matches, guesses = match_topics(camera_names, topics)
    assert matches == guesses == dict(zip(camera_names.split(), expected.split(), strict=True))


def test_images_are_preferred_to_detections():
    topics = "/room/a/detections /room/a/image_raw"
    assert match_topics("a", topics) == ({"a": "/room/a/image_raw"}, {})


def test_other_rooms_topics_are_not_guessed_in_bag_of_this_room():
    topics = "/room/a/image_raw /lab/a/image_raw /lab/b/image_raw"
    assert match_topics("a b", topics) == ({"a": "/room/a/image_raw"}, {})


def test_overrides_take_precedence():
    matches = match_topics("a b", "/room/a/image_raw /x /y", "a=x", " b = /y")
    assert matches == ({"a": "/x", "b": "/y"}, {})


@pytest.mark.parametrize(
    ("camera_names", "overrides", "message"),
    [
        ("a", [], "a could be any of /x/image, /y/image. Choose with --topic"),
        ("a b", [], "no topic is known to be a or b.*/x/image, /y/image"),
        ("a b", ["a=/z"], "nothing to count on /z.*/x/image, /y/image"),
        ("a b", ["c=/x/image"], "one of a, b"),
        ("a b", ["a=/x/image", "a=/y/image"], "two topics"),
    ],
)
def test_ambiguous_or_invalid_topic_raises_error(camera_names, overrides, message):
    with pytest.raises(InputError, match=message):
        match_topics(camera_names, "/x/image /y/image", *overrides)


@pytest.mark.parametrize(
    ("recorded", "namespace", "expected"),
    [(["/x"], "", "/x"), (["/x"], "y", "/x"), ([""], "y", ""), (["", "/x/y"], "x/y", "/x/y")],
)
def test_room_is_found_in_its_recorded_namespace(recorded, namespace, expected):
    topics = " ".join(f"{prefix}/room/a/image_raw /lab/b/image_raw" for prefix in recorded)
    matches = match_topics("a b", topics, namespace=namespace)
    assert matches == ({"a": f"{expected}/room/a/image_raw"}, {})


def test_cameras_of_two_namespaces_are_not_mixed():
    with pytest.raises(InputError, match="room under each of the namespaces /x, /y"):
        match_topics("a b", "/x/room/a/image_raw /y/room/b/image_raw")


def test_unfiltered_boxes_of_another_detector_are_refused(tmp_path):
    room = parse_room_config({"cameras": {"a": {"detections": {"topic": "boxes"}}}}, tmp_path)
    message_types = {"/x/boxes": BOX_ARRAY_TYPE}
    with pytest.raises(InputError, match="/x/boxes cannot be replayed"):
        match_camera_topics(message_types, room, [])

    message_types["/x/room/a/detections"] = BOX_ARRAY_TYPE
    assert match_camera_topics(message_types, room, []) == ({"a": "/x/room/a/detections"}, {})
