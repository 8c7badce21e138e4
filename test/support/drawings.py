"""Drawings and camera images whose geometry is known."""

import io

import cv2
import numpy as np
from PIL import Image, ImageDraw

from fisheye_perception.io.image_codec import encode_jpeg

MARKER_FRACTIONS = (0.25, 0.2)  # the center of the red square, from the left and from the top


def make_drawing(size=(400, 200), background="white", line_color="black"):
    """Return an RGBA drawing with a wall along its edges, and a red square at MARKER_FRACTIONS."""
    image = Image.new("RGBA", size, background)
    draw = ImageDraw.Draw(image)
    draw.rectangle([0, 0, size[0] - 1, size[1] - 1], outline=line_color, width=size[1] // 25)
    center = np.multiply(MARKER_FRACTIONS, size)
    half_side = size[1] // 20
    draw.rectangle([*(center - half_side), *(center + half_side - 1)], fill="red")
    return image


def encode_image(image, image_format="PNG", **options):
    image.save(output := io.BytesIO(), image_format, **options)
    return output.getvalue()


def decode_image(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))


def find_marker(rgb_pixels):
    """Return the x and y of the red pixels' center, which is infinite if there are none."""
    red, green, blue = np.moveaxis(rgb_pixels.astype(int), -1, 0)
    rows, columns = np.nonzero(red - np.maximum(green, blue) > 50)
    return np.array([columns.mean(), rows.mean()]) + 0.5 if rows.size else np.full(2, np.inf)


def make_camera_jpeg(lens, pose, floor_point):
    """Return a gray image with a red dot where the camera sees `floor_point`."""
    image = np.full((*lens.size[::-1], 3), 128, np.uint8)
    pixel = lens.project(pose.to_optical(np.array([*floor_point, 0.0]))) - 0.5
    cv2.circle(image, pixel.round().astype(int).tolist(), lens.size[1] // 80, (0, 0, 255), -1)
    return encode_jpeg(image)
