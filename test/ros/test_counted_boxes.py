"""The topics behind the dashboard's camera view, from separate nodes and the pipeline node."""

import pytest
from sensor_msgs.msg import CompressedImage
from support.common import make_still_camera_config
from support.ros import get_timestamp
from support.ros_rooms import save_test_room, start_room

from fisheye_perception.msg import PersonArray, RotatedBox, RotatedBoxArray


@pytest.mark.parametrize("is_composed", [False, True], ids=["separate", "composed"])
def test_counted_boxes_match_the_people_and_image_of_their_frame(
    ros, steady_clock, tmp_path, is_composed
):
    cameras = {"a": make_still_camera_config(tmp_path)}
    start_room(ros, save_test_room(tmp_path, cameras), is_composed)
    topics = (
        ros.subscribe(RotatedBoxArray, "/room/a/counted_boxes"),
        ros.subscribe(PersonArray, "/room/people"),
        ros.subscribe(CompressedImage, "/room/a/detection_image/compressed"),
    )

    def find_frame():
        frames = [{get_timestamp(message): message for message in topic} for topic in topics]
        timestamps = set.intersection(*map(set, frames))
        return [frame[max(timestamps)] for frame in frames] if timestamps else None

    boxes, people, image = ros.wait_until(find_frame, "a frame on all three topics")

    counted_ids = [box.track_id for box in boxes.boxes if box.track_id != RotatedBox.NO_ID]
    assert sorted(counted_ids) == sorted(person.id for person in people.people) != []
    assert boxes.header == image.header
