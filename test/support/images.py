"""Raw encodings, laid out as V4L2 and sensor_msgs/image_encodings.hpp specify."""

import cv2
import numpy as np


def convert_from_bgr(image, encoding):
    """Return the rows of a square image in `encoding`. A 16-bit encoding uses 12 bits."""
    name = encoding.removesuffix("16").removesuffix("8")
    side = len(image)
    planes = cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420)
    y = planes[:side]
    u, v = planes[side:].reshape(2, side // 2, side // 2)
    if name in ("nv12", "nv21"):
        return np.vstack([y, np.dstack([u, v] if name == "nv12" else [v, u]).reshape(-1, side)])
    if name in ("yuyv", "uyvy"):
        chroma = np.dstack([u, v]).reshape(-1, side).repeat(2, 0)
        rows = np.dstack([y, chroma] if name == "yuyv" else [chroma, y])
    elif name == "mono":
        rows = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    elif name.startswith("bayer"):
        rows = np.empty_like(y)
        for index, channel in enumerate(name[-4:]):
            cells = np.s_[index // 2 :: 2, index % 2 :: 2]
            rows[cells] = image[cells][..., "bgr".index(channel)]
    else:
        rows = np.dstack([image, np.full_like(y, 255)])[..., list(map("bgra".index, name))]
    rows = rows.reshape(side, -1)
    return rows.astype(np.uint16) << 4 if encoding.endswith("16") else rows
