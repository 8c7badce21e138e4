"""Appearance features of boxes. The detector computes them, because only it has the pixels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import cv2
import numpy as np

from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.geometry.boxes import align_boxes, compute_axes, compute_half_axes
from fisheye_perception.io.frame import Frame
from fisheye_perception.progress import show_progress
from fisheye_perception.types import APPEARANCE_BINS, FEATURE_LENGTHS, Array, BgrImage, Boxes

HUE_BINS = 12
GRAY_BINS = APPEARANCE_BINS - HUE_BINS
CROP_WIDTH = 128
CROP_HEIGHT = 256
MAX_CROP_DOWNSCALE_FACTOR = 4  # a larger box is sampled, not averaged
# In half axes. The middle of a box has more person than floor.
_SAMPLE_X, _SAMPLE_Y = (
    grid.reshape(1, -1, 1)
    for grid in np.meshgrid(np.linspace(-0.5, 0.5, 10), np.linspace(-0.7, 0.7, 20))
)

type FeatureExtractor = Callable[[list[BgrImage]], Array]  # one row for each crop
type FeatureExtractors = dict[str, FeatureExtractor]


def compute_appearance(image: BgrImage, boxes: Boxes, extractors: FeatureExtractors) -> Boxes:
    """Return `boxes`, in the pixels of `image`, with color histograms and further features."""
    if not len(boxes):
        return boxes
    histograms = compute_color_histograms(image, boxes.xywha)
    crops = extract_upright_crops(image, boxes.xywha) if extractors else []
    features = {name: extract(crops) for name, extract in extractors.items()}
    return replace(boxes, appearance=histograms, features={**boxes.features, **features})


def add_appearance(
    box_sequence: Sequence[Boxes], frames: Iterable[Frame], extractors: FeatureExtractors
) -> list[Boxes]:
    """Apply `compute_appearance` to the boxes of a recording, with one of `frames` for each."""
    progress = show_progress(box_sequence, "Extracting features", len(box_sequence))
    return [
        compute_appearance(decode_matching_image(boxes, frame), boxes, extractors)
        if len(boxes)
        else boxes
        for boxes, frame in zip(progress, frames, strict=True)
    ]


def decode_matching_image(boxes: Boxes, frame: Frame) -> BgrImage:
    """Return the frame's image. Raise InputError if `boxes` are for another image size."""
    with prefix_errors(frame.file_name):
        image = frame.decode_image()
        if boxes.image_size not in ((0, 0), size := image.shape[1::-1]):
            raise InputError(f"its size is {size}, but its boxes are for {boxes.image_size}")
    return image


def compute_color_histograms(image: BgrImage, xywha: Array) -> Array:
    """Return `HUE_BINS` of hue, then `GRAY_BINS` of value for unsaturated pixels, per box."""
    u, v = compute_half_axes(xywha)
    points = xywha[:, None, :2] + u[:, None] * _SAMPLE_X + v[:, None] * _SAMPLE_Y
    x, y = np.moveaxis(points.astype(np.float32) - 0.5, 2, 0)
    samples = cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    hue, saturation, value = np.moveaxis(cv2.cvtColor(samples, cv2.COLOR_BGR2HSV_FULL) / 256, 2, 0)
    chroma = ((saturation * value - 0.04) / 0.12).clip(0, 1)
    histograms = np.zeros((len(xywha), APPEARANCE_BINS))
    indices = np.arange(len(xywha))[:, None]
    # Linear interpolation between the two nearest bins makes a small shift a small change.
    bins, weight = np.divmod(hue * HUE_BINS, 1)
    np.add.at(histograms, (indices, bins.astype(int)), chroma * (1 - weight))
    np.add.at(histograms, (indices, (bins.astype(int) + 1) % HUE_BINS), chroma * weight)
    bins, weight = np.divmod(value * (GRAY_BINS - 1), 1)
    np.add.at(histograms, (indices, HUE_BINS + bins.astype(int)), (1 - chroma) * (1 - weight))
    np.add.at(histograms, (indices, HUE_BINS + bins.astype(int) + 1), (1 - chroma) * weight)
    return (histograms / _SAMPLE_X.size).astype(np.float32)


def extract_upright_crops(image: BgrImage, xywha: Array) -> list[BgrImage]:
    """Return each box's pixels, with the end that is farther from the image's center on top."""
    offsets = xywha[:, :2] - np.divide(image.shape[1::-1], 2)
    xywha = align_boxes(xywha, np.degrees(np.arctan2(offsets[:, 0], -offsets[:, 1])))
    crops = []
    for box, width_axis, height_axis in zip(xywha, *compute_axes(xywha), strict=True):
        step = max(1, *box[2:4] / (CROP_WIDTH, CROP_HEIGHT) / MAX_CROP_DOWNSCALE_FACTOR)
        size = np.maximum(np.rint(box[2:4] / step), 1).astype(int)
        linear = step * np.c_[width_axis, height_axis]
        crop_to_image = np.c_[linear, box[:2] - 0.5 - linear @ (size - 1) / 2]
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        crops.append(cv2.warpAffine(image, crop_to_image, size.tolist(), flags=flags))
    return crops


def pad_crop(crop: BgrImage) -> BgrImage:
    """Return CTL's input: `crop`, letterboxed to `CROP_WIDTH` x `CROP_HEIGHT`."""
    scale = min(CROP_HEIGHT / crop.shape[0], CROP_WIDTH / crop.shape[1])
    height, width = (max(round(scale * side), 1) for side in crop.shape[:2])
    top, left = (CROP_HEIGHT - height) // 2, (CROP_WIDTH - width) // 2
    result = np.zeros((CROP_HEIGHT, CROP_WIDTH, 3), np.uint8)
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    resized = cv2.resize(crop, (width, height), interpolation=interpolation)
    result[top : top + height, left : left + width] = resized
    return result


def compute_hue_histograms(crops: list[BgrImage]) -> Array:
    """Return the feature `ch`: the fraction of each crop's pixels in each of 256 hues."""
    hues: list[Array] = [cv2.cvtColor(crop, cv2.COLOR_BGR2HSV_FULL)[..., 0] for crop in crops]
    counts = np.array([np.bincount(hue.ravel(), minlength=FEATURE_LENGTHS["ch"]) for hue in hues])
    return (counts / counts.sum(1, keepdims=True)).astype(np.float32)
