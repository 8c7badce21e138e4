"""The pipeline's types to and from messages, in which a count of -1 is unknown."""

import array
import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter

import cv2
import numpy as np
from builtin_interfaces.msg import Time
from geometry_msgs.msg import Point, Pose, Quaternion, Transform, TransformStamped, Vector3
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from std_msgs.msg import ColorRGBA, Header
from tf2_msgs.msg import TFMessage
from vision_msgs import msg as vision
from visualization_msgs.msg import Marker, MarkerArray

from fisheye_perception import msg
from fisheye_perception.bags.messages import boxes_to_message_fields, fault_report_to_message_fields
from fisheye_perception.bags.topics import get_optical_frame
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.errors import InputError
from fisheye_perception.faults import FaultReport
from fisheye_perception.fusion.camera_view import UNCALIBRATED_POSE
from fisheye_perception.geometry.lens import PIXEL_CENTER_OFFSET, Lens
from fisheye_perception.io.frame import Frame
from fisheye_perception.io.image_codec import decode_image_message
from fisheye_perception.occupancy.counter import BuildingTotal
from fisheye_perception.timing import to_microseconds
from fisheye_perception.types import (
    Boxes,
    DeskState,
    ImageSize,
    LineTotals,
    Occupancy,
    Person,
    Status,
    ZoneState,
)
from fisheye_perception.visualization import get_person_color

BODY_SIZE_METERS = Vector3(x=0.45, y=0.45, z=1.7)  # nominal: no measured size is published
MIN_HEADING_SPEED = 0.3  # meters per second; the direction of a lower velocity is noise
UNMEASURED_VARIANCE = 1e6
_DESK_STATES = (False, True, None)  # `DeskState.occupied`, by the constant of DeskOccupancy.msg


def stamp_to_seconds(stamp: Time) -> float:
    """Return a stamp as the timestamp that the stages use."""
    return stamp.sec + stamp.nanosec / 1e9


def make_header(timestamp: float, frame_id: str) -> Header:
    """Return a header whose stamp is rounded to microseconds."""
    sec, microseconds = divmod(to_microseconds(timestamp), 10**6)
    return Header(stamp=Time(sec=sec, nanosec=microseconds * 1000), frame_id=frame_id)


def frame_from_message(message: Image | CompressedImage, receive_timestamp: float) -> Frame:
    """Return a frame that is decoded on demand. A zero stamp becomes `receive_timestamp`."""
    header = message.header
    if not stamp_to_seconds(header.stamp):
        header = make_header(receive_timestamp, header.frame_id)
    timestamp = stamp_to_seconds(header.stamp)
    return Frame(timestamp, f"{timestamp:.3f}.jpg", partial(decode_image_message, message), header)


def jpeg_to_message(header: Header, jpeg: bytes) -> CompressedImage:
    """Return the message. An `array` fills its `data` with a single copy."""
    return CompressedImage(header=header, format="jpeg", data=array.array("B", jpeg))


def lens_to_camera_info(header: Header, lens: Lens | None, image_size: ImageSize) -> CameraInfo:
    """Return a Kannala-Brandt lens as `equidistant`. K is zero without a matching lens."""
    info = CameraInfo(header=header, width=image_size[0], height=image_size[1])
    if lens:
        with suppress(InputError):  # another aspect ratio, which the fusion reports
            lens = lens.resize(image_size)
            fx, fy = lens.focal
            cx, cy = (value - PIXEL_CENTER_OFFSET for value in lens.center)
            info.distortion_model = "equidistant"
            info.d = [*lens.distortion, 0.0, 0.0, 0.0, 0.0][:4]
            info.k = [fx, 0.0, cx, 0.0, fy, cy, 0.0, 0.0, 1.0]
            info.r = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0]
            info.p = [fx, 0.0, cx, 0.0, 0.0, fy, cy, 0.0, 0.0, 0.0, 1.0, 0.0]
    return info


def boxes_to_message(header: Header, boxes: Boxes) -> msg.RotatedBoxArray:
    """Return the message, the inverse of `bags.messages.boxes_from_message`."""
    fields = boxes_to_message_fields(boxes, msg.RotatedBox, partial(array.array, "f"))
    return msg.RotatedBoxArray(header=header, **fields)


def fault_report_to_message(header: Header, report: FaultReport) -> msg.CameraFaults:
    """Return the message, the inverse of `bags.messages.fault_report_from_message`."""
    return msg.CameraFaults(header=header, **fault_report_to_message_fields(report))


def occupancy_to_message(header: Header, occupancy: Occupancy) -> msg.Activity:
    """Return the `activity` message, which contains the `occupancy` message."""
    zones = [
        msg.ZoneActivity(
            name=zone.name,
            count=_encode_count(zone.count),
            capacity=zone.capacity or 0,
            over_capacity=zone.over_capacity,
            mean_dwell=zone.mean_dwell,
            longest_dwell=zone.max_dwell,
        )
        for zone in occupancy.zones
    ]
    return msg.Activity(
        occupancy=msg.Occupancy(
            header=header,
            status=int(occupancy.status),
            count=_encode_count(occupancy.count),
            zones=[msg.ZoneCount(name=zone.name, count=zone.count) for zone in zones],
            live_cameras=list(occupancy.live_cameras),
        ),
        paused=occupancy.paused,
        capacity=occupancy.capacity or 0,
        over_capacity=occupancy.over_capacity,
        zones=zones,
        lines=[msg.LineTotals(**vars(line)) for line in occupancy.lines],
    )


def occupancy_from_message(message: msg.Activity) -> Occupancy:
    """Return the inverse of `occupancy_to_message`."""
    zones = tuple(
        ZoneState(
            zone.name,
            _decode_count(zone.count),
            zone.capacity or None,
            zone.over_capacity,
            zone.mean_dwell,
            zone.longest_dwell,
        )
        for zone in message.zones
    )
    return Occupancy(
        stamp_to_seconds(message.occupancy.header.stamp),
        Status(min(message.occupancy.status, Status.UNKNOWN)),
        _decode_count(message.occupancy.count),
        tuple(message.occupancy.live_cameras),
        zones,
        tuple(LineTotals(line.name, line.total_in, line.total_out) for line in message.lines),
        message.capacity or None,
        message.over_capacity,
        message.paused,
    )


def desks_to_message(activity: msg.Activity, occupancy: Occupancy) -> msg.DeskOccupancy:
    """Return the `desks` message, which contains the `activity` message of `occupancy`."""
    return msg.DeskOccupancy(
        activity=activity,
        free_count=_encode_count(occupancy.free_desk_count),
        names=[desk.name for desk in occupancy.desks],
        states=array.array("B", [_DESK_STATES.index(desk.occupied) for desk in occupancy.desks]),
    )


def occupancy_from_desks_message(message: msg.DeskOccupancy) -> Occupancy:
    """Return the inverse of `desks_to_message`. A missing or undefined state is unknown."""
    states = dict(zip(message.names, message.states, strict=False))
    is_occupied = dict(enumerate(_DESK_STATES))
    desks = tuple(DeskState(name, is_occupied.get(states.get(name, -1))) for name in message.names)
    return replace(occupancy_from_message(message.activity), desks=desks)


def building_total_to_message(header: Header, total: BuildingTotal) -> msg.BuildingOccupancy:
    """Return the message of a building's `occupancy` topic."""
    rooms = total.room_counts.items()
    return msg.BuildingOccupancy(
        header=header,
        status=int(total.status),
        count=_encode_count(total.count),
        rooms=[msg.ZoneCount(name=name, count=_encode_count(count)) for name, count in rooms],
        missing_rooms=total.missing_rooms,
        degraded_rooms=total.degraded_rooms,
    )


def person_to_message(person: Person) -> msg.Person:
    """Return one entry of the `people` topic."""
    return msg.Person(
        id=person.id,
        position=_make_point(person, 0.0),
        covariance=person.covariance.ravel().tolist(),
        velocity=Vector3(x=float(person.velocity[0]), y=float(person.velocity[1])),
        cameras=list(person.track_ids),
    )


def person_to_pose(person: Person, height: float = 0.0) -> Pose:
    """Return a pose whose x axis is the direction of motion, or else the room's x axis."""
    vx, vy = person.velocity.tolist()
    yaw = math.atan2(vy, vx) if math.hypot(vx, vy) >= MIN_HEADING_SPEED else 0.0
    orientation = Quaternion(z=math.sin(yaw / 2), w=math.cos(yaw / 2))
    return Pose(position=_make_point(person, height), orientation=orientation)


def camera_poses_to_message(header: Header, room: RoomConfig) -> TFMessage:
    """Return the transform from the floor's frame to each camera's optical frame."""
    message = TFMessage()
    for camera_name, camera in room.cameras.items():
        if room.frame_id and not camera.pose:
            continue  # its pose is in the robot's TF tree
        if camera_name in room.unplaced_cameras:
            continue
        pose = camera.pose or UNCALIBRATED_POSE
        rotation_vector = cv2.Rodrigues(pose.matrix)[0].ravel()
        angle = float(np.linalg.norm(rotation_vector))
        qx, qy, qz = (rotation_vector * np.sinc(angle / math.tau) / 2).tolist()
        rotation = Quaternion(x=qx, y=qy, z=qz, w=math.cos(angle / 2))
        x, y, z = pose.position
        stamped = TransformStamped(header=header)
        stamped.child_frame_id = get_optical_frame(room, camera_name)
        stamped.transform = Transform(translation=Vector3(x=x, y=y, z=z), rotation=rotation)
        message.transforms.append(stamped)
    return message


def make_markers(header: Header, people: list[Person], room: RoomConfig) -> MarkerArray:
    """Return markers of the people, zones and lines, which replace all earlier ones."""
    markers = [Marker(header=header, action=Marker.DELETEALL)]
    for index, person in enumerate(people):
        red, green, blue = map(float, get_person_color(person.id))
        fields = {"header": header, "id": index, "color": ColorRGBA(r=red, g=green, b=blue, a=0.9)}
        body = Marker(ns="people", type=Marker.CYLINDER, scale=BODY_SIZE_METERS, **fields)
        body.pose.position = _make_point(person, BODY_SIZE_METERS.z / 2)
        label = Marker(ns="ids", type=Marker.TEXT_VIEW_FACING, text=str(person.id), **fields)
        label.pose.position = _make_point(person, BODY_SIZE_METERS.z + 0.25)
        label.scale.z = 0.3
        markers += [body, label]
    polylines = [[*zone.floor, zone.floor[0]] for zone in room.zones.values() if zone.floor]
    polylines += [list(line.floor) for line in room.lines.values() if line.floor]
    for index, vertices in enumerate(polylines):
        marker = Marker(header=header, ns="areas", id=index, type=Marker.LINE_STRIP)
        marker.points = [Point(x=x, y=y) for x, y in vertices]
        marker.color = ColorRGBA(r=1.0, g=1.0, b=1.0, a=0.8)
        marker.scale.x = 0.04
        markers.append(marker)
    return MarkerArray(markers=markers)


def tracks_to_detections_2d(tracks: msg.RotatedBoxArray) -> vision.Detection2DArray:
    """Return the tracks with negated angles, since Pose2D rotates counterclockwise."""
    message = vision.Detection2DArray(header=tracks.header)
    for box in tracks.boxes:
        center = vision.Pose2D(position=vision.Point2D(x=box.center_x, y=box.center_y))
        center.theta = -box.angle
        detection = vision.Detection2D(header=tracks.header, id=str(box.track_id))
        detection.results = [_make_hypothesis(box.score)]
        detection.bbox = vision.BoundingBox2D(center=center, size_x=box.width, size_y=box.height)
        message.detections.append(detection)
    return message


def boxes_from_detections_2d(message: vision.Detection2DArray) -> tuple[Boxes, list[str]]:
    """Return the boxes, of unknown image size, and the class id of each one's best hypothesis."""
    rows, scores, class_ids = [], [], []
    for detection in message.detections:
        if not detection.results:
            raise InputError("a detection has no `results`, so its class is unknown")
        best = max((result.hypothesis for result in detection.results), key=attrgetter("score"))
        box, center = detection.bbox, detection.bbox.center
        angle = -math.degrees(center.theta)
        rows.append((center.position.x, center.position.y, box.size_x, box.size_y, angle))
        scores.append(best.score)
        class_ids.append(best.class_id)
    return Boxes.from_arrays(np.array(rows), np.array(scores), (0, 0)), class_ids


def people_to_detections_3d(header: Header, people: list[Person]) -> vision.Detection3DArray:
    """Return an upright box of nominal size on the floor for each person."""
    message = vision.Detection3DArray(header=header)
    for person in people:
        covariance = UNMEASURED_VARIANCE * np.eye(6)
        covariance[:2, :2] = person.covariance
        result = _make_hypothesis(1.0)
        result.pose.pose = person_to_pose(person, BODY_SIZE_METERS.z / 2)
        result.pose.covariance = covariance.ravel()
        detection = vision.Detection3D(header=header, id=str(person.id), results=[result])
        detection.bbox = vision.BoundingBox3D(center=result.pose.pose, size=BODY_SIZE_METERS)
        message.detections.append(detection)
    return message


def _make_hypothesis(score: float) -> vision.ObjectHypothesisWithPose:
    hypothesis = vision.ObjectHypothesis(class_id="person", score=score)
    return vision.ObjectHypothesisWithPose(hypothesis=hypothesis)


def _make_point(person: Person, height: float) -> Point:
    x, y = person.position.tolist()
    return Point(x=x, y=y, z=height)


def _encode_count(count: int | None) -> int:
    return -1 if count is None else count


def _decode_count(count: int) -> int | None:
    return None if count < 0 else count
