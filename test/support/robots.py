"""CameraInfo and TF messages of the demo's cameras, as another driver would publish them."""

import numpy as np
from scipy.spatial.transform import Rotation
from support.bags import TYPESTORE
from support.common import read_demo_config

TYPES = {name.rpartition("/")[2]: value for name, value in TYPESTORE.types.items()}
# The demo's floor in `map`: rotated by 90 degrees, and far from the origin.
FLOOR_IN_MAP = np.array([[0.0, -1, 0, 100], [1, 0, 0, -50], [0, 0, 1, 0], [0, 0, 0, 1]])


def make_robot_config(camera_names, **overrides):
    """Return the raw config of a room in `map` whose cameras have only a topic."""
    cameras = {name: {"topic": f"/{name}/image_raw"} for name in camera_names}
    rate = read_demo_config().get("rate", 2)
    return {"frame_id": "map", "rate": rate, "cameras": cameras, **overrides}


def to_map(positions):
    return np.reshape(positions, (-1, 2)) @ FLOOR_IN_MAP[:2, :2].T + FLOOR_IN_MAP[:2, 3]


def get_pose_matrix(pose):
    matrix = np.eye(4)
    matrix[:3, :3] = pose.matrix
    matrix[:3, 3] = pose.position
    return matrix


def make_header(timestamp, frame_id):
    return TYPES["Header"](TYPES["Time"](*divmod(round(timestamp * 1e9), 10**9)), frame_id)


def make_tf_message(parent, child, matrix, timestamp=0):
    rotation = TYPES["Quaternion"](*Rotation.from_matrix(matrix[:3, :3]).as_quat())
    transform = TYPES["Transform"](TYPES["Vector3"](*matrix[:3, 3]), rotation)
    header = make_header(timestamp, parent)
    return TYPES["TFMessage"]([TYPES["TransformStamped"](header, child, transform)])


def make_camera_info(lens, **overrides):
    (fx, fy), (cx, cy) = lens.focal, np.subtract(lens.center, 0.5)
    fields = {
        "header": make_header(0, ""),
        "width": lens.size[0],
        "height": lens.size[1],
        "distortion_model": "equidistant",
        "d": np.array([*lens.distortion, 0.0, 0.0, 0.0, 0.0][:4]),
        "k": np.array([fx, 0, cx, 0, fy, cy, 0, 0, 1]),
        "r": np.eye(3).ravel(),
        "p": np.zeros(12),
        "binning_x": 0,
        "binning_y": 0,
        "roi": make_roi(0, 0, 0, 0),
    }
    return TYPES["CameraInfo"](**fields | overrides)


def make_roi(x, y, width, height):
    return TYPES["RegionOfInterest"](x, y, height, width, do_rectify=False)


def serialize(message):
    return bytes(TYPESTORE.serialize_cdr(message, message.__msgtype__))
