"""Sampling and augmentation of the detectors' training images."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from fisheye_perception.detection.backends.compact import get_downscale_factor
from fisheye_perception.errors import prefix_errors
from fisheye_perception.geometry.boxes import align_boxes, compute_paired_iou
from fisheye_perception.geometry.dewarp import CenterPatch, Strip, warp_boxes
from fisheye_perception.geometry.image_circle import Circle, find_circle
from fisheye_perception.io.image_codec import decode_image, normalize_brightness, read_image_bytes
from fisheye_perception.runtime import get_cpu_count
from fisheye_perception.types import Array, BgrImage, Boxes, ImageSize

SAMPLE_SIDE_PIXELS = 384
SAMPLE_SIZE = (SAMPLE_SIDE_PIXELS, SAMPLE_SIDE_PIXELS)
CACHE_BYTES = 2 * 2**30  # of decoded images, for each dataset

# A label is a box's xywha, and then its type. Padding has the type 0.
PERSON = 1
IGNORED = -1  # neither a positive nor a negative: a crowd, or a fragment of a person

type Sample = tuple[BgrImage, Array]  # an image and its (N, 6) labels
type Sampler[Item] = Callable[[np.random.Generator], Item]
type LabeledImages = Sequence[tuple[Path | bytes, Boxes]]  # image files, or their bytes


def sample_batch[Item](samplers: Sequence[Sampler[Item]], step: int) -> list[Item]:
    """Return one item from each sampler. They depend only on `step`, so resuming is exact."""
    rngs = [np.random.default_rng([step, index]) for index in range(len(samplers))]
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        return list(pool.map(lambda sampler, rng: sampler(rng), samplers, rngs))


def load_image(path: Path) -> BgrImage:
    """Decode an image file. An InputError names the file."""
    data = read_image_bytes(path)
    with prefix_errors(str(path)):
        return decode_image(data)


def augment_sample(sampler: Sampler[Sample], rng: np.random.Generator) -> Sample:
    """Return a degraded sample of `sampler`, mirrored with a probability of one half."""
    image, labels = sampler(rng)
    if rng.random() < 0.5:
        image = cv2.flip(image, 1)
        labels = labels * [-1, 1, 1, 1, -1, 1] + [image.shape[1], 0, 0, 0, 0, 0]
    return degrade_image(image, rng), labels


def degrade_image(image: BgrImage, rng: np.random.Generator) -> BgrImage:
    """Imitate cheap cameras and dim or infrared light: blur, tint, gamma, noise and JPEG."""
    height, width = image.shape[:2]
    if rng.random() < 0.5:
        scale = rng.uniform(0.4, 0.9)
        image = cv2.resize(cv2.resize(image, None, fx=scale, fy=scale), (width, height))
    if is_infrared := rng.random() < 0.13:
        # Dyes are pale in infrared, so the gray is not the luminance.
        weights = rng.dirichlet([1, 1, 2]) + rng.uniform(-0.3, 0.3) * np.array([1, 0, -1])
        image = cv2.transform(image, np.tile(weights, (3, 1)))
    else:
        saturation = rng.uniform(0.5, 1.4)
        color_matrix = saturation * np.eye(3) + (1 - saturation) / 3
        image = cv2.transform(image, color_matrix * rng.uniform(0.9, 1.1, (3, 1)))
    curve = np.linspace(0, 1, 256) ** np.exp(rng.uniform(-0.45, 0.45))
    curve = curve * rng.uniform(0.5, 1.25) + rng.uniform(-0.05, 0.1)
    image = cv2.LUT(image, (255 * curve.clip(0, 1)).astype(np.uint8))
    if rng.random() < 0.45:
        # Dim images are brightened before inference, which leaves only their noise.
        amplitude = rng.integers(20, 60) if rng.random() < 0.25 else rng.integers(2, 20)
        grain_size = int(rng.integers(1, 3))
        shape = (height // grain_size, width // grain_size, 1 if is_infrared else 3)
        noise = cv2.resize(rng.integers(0, amplitude, shape, np.uint8), (width, height))
        noise = cv2.cvtColor(noise, cv2.COLOR_GRAY2BGR) if is_infrared else noise
        image = cv2.addWeighted(image, 1, noise, 1, -amplitude / 2)
    if rng.random() < 0.5:
        _, jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(25, 90))])
        image = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
    return image


class FisheyeCropDataset:
    """Crops of the projections that the detector runs on, from labeled fisheye images."""

    def __init__(self, images: LabeledImages) -> None:
        self._images = images
        self._load_cached = lru_cache(CACHE_BYTES // self._load_item(0)[0].nbytes)(self._load_item)

    def sample(self, rng: np.random.Generator) -> Sample:
        """Return a crop, usually near a person, with a perturbed circle and a random scale."""
        image, circle, xywha = self._load_cached(int(rng.integers(len(self._images))))
        x, y = circle.center + rng.normal(0, 0.015 * circle.radii[0], 2)
        circle = Circle((x, y), circle.radii)
        is_patch = rng.random() < 0.15
        projection = CenterPatch(circle, 320) if is_patch else Strip(circle, 2048, 93, 17)
        xywha = warp_boxes(xywha, projection.from_image)
        scale = np.exp(rng.uniform(-0.3, 0.3) + rng.uniform(-0.08, 0.08, 2))
        center = np.array(projection.size) / 2
        if isinstance(projection, Strip):
            # Boxes on the seam or over the pole are invalid after the warp.
            xywha = xywha[(xywha[:, 2] < 700) & (projection.get_off_axis_degrees(xywha[:, :2]) > 8)]
            center = rng.uniform([0, 150], [2048, 450])
            if len(xywha) and rng.random() < 0.8:
                person = rng.choice(xywha)
                center = person[:2] + rng.normal(0, [90, 60])
                scale *= min(1, 240 / person[2:4].max()) if rng.random() < 0.8 else 0.6
            margin = SAMPLE_SIDE_PIXELS / 2 / scale + [60, -30]
            center = np.minimum(np.maximum(center, margin), projection.size - margin)
        origin = center - SAMPLE_SIDE_PIXELS / 2 / scale
        columns, rows = origin[:, None] + (np.arange(SAMPLE_SIDE_PIXELS) + 0.5) / scale[:, None]
        crop = cv2.remap(image, *projection.compute_maps(columns, rows), cv2.INTER_LINEAR)
        xywha = warp_boxes(xywha, lambda points: (points - origin) * scale)
        return crop, clip_labels(make_labels(xywha), SAMPLE_SIZE)

    def _load_item(self, index: int) -> tuple[BgrImage, Circle, Array]:
        content, boxes = self._images[index]
        image = decode_image(content) if isinstance(content, bytes) else load_image(content)
        circle = find_circle(image) or Circle.from_image_size((image.shape[1], image.shape[0]))
        scale = 1 / get_downscale_factor(circle)
        image = cv2.resize(image, None, None, scale, scale, cv2.INTER_AREA)
        # A labeling tool may call either side the height. People stand along the radius.
        offsets = boxes.xywha[:, :2] - circle.center
        xywha = align_boxes(boxes.xywha, np.degrees(np.arctan2(-offsets[:, 0], offsets[:, 1])))
        xywha = xywha * [scale, scale, scale, scale, 1]
        return normalize_brightness(image)[0], circle.scale(scale, scale), xywha


def transform_boxes(xywha: Array, affine: Array) -> Array:
    """Return the (N, 5) boxes after the (2, 3) transform of `cv2.warpAffine`."""
    return warp_boxes(xywha, lambda points: points @ affine[:, :2].T + affine[:, 2])


def make_labels(xywha: Array) -> Array:
    """Return the (N, 6) labels of (N, 5) boxes of people."""
    return np.c_[xywha, np.full(len(xywha), PERSON)]


def clip_labels(labels: Array, size: Array | ImageSize) -> Array:
    """Clip nearly upright boxes to the image. People who are barely visible become `IGNORED`."""
    xywha = labels[:, :5]
    half_sizes = xywha[:, 2:4] / 2
    low, high = (xywha[:, :2] - half_sizes).clip(0, size), (xywha[:, :2] + half_sizes).clip(0, size)
    is_upright = np.abs(np.sin(np.radians(xywha[:, 4:]))) < 0.5
    clipped = np.where(is_upright, np.c_[(low + high) / 2, high - low, xywha[:, 4]], xywha)
    is_inside = ((clipped[:, :2] > 0) & (clipped[:, :2] < size)).all(1)
    is_large = (clipped[:, 2:4].min(1) >= 4) & (clipped[:, 2:4].max(1) >= 13)
    is_clear = is_inside & is_large & (compute_paired_iou(clipped, xywha) > 0.3)
    return np.c_[clipped, np.where(is_clear, labels[:, 5], IGNORED)][(high > low).all(1)]
