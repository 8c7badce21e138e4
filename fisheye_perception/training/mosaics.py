"""Mosaics of COCO's photos, with a bias toward hard negatives."""

import cv2
import numpy as np

from fisheye_perception.datasets.coco import CocoImage
from fisheye_perception.errors import InputError
from fisheye_perception.training import samples
from fisheye_perception.training.samples import IGNORED, Sample, clip_labels, make_labels
from fisheye_perception.types import Array, BgrImage

MOSAIC_SIDE_PIXELS = 448  # larger than a sample, so that it can be rotated
MIN_CLEAR_SIDE_PIXELS = 60  # much smaller people are too ambiguous to learn from
EMPTY_TILE_FRACTION = 0.25
# In COCO a confident false positive is often a person without a label, such as a hand or a poster.
MAX_NEGATIVE_SCORE = 0.55


class MosaicDataset:
    """Mosaics of four upright photos, scaled so that people have the sizes of the strip's.

    Attributes
    ----------
    empty_photos
        The photos without people.
    """

    def __init__(self, photos: list[CocoImage]) -> None:
        self.empty_photos = [photo for photo in photos if photo.is_empty]
        if not self.empty_photos:
            raise InputError(f"--coco: all {len(photos)} images show people; some must show none")
        self._person_photos = [photo for photo in photos if len(photo.person_boxes)]
        weights = [min(_compute_person_weights(photo).sum(), 4) for photo in self._person_photos]
        self._person_cumulative_weights = np.sqrt(weights).cumsum()
        self._negative_photos: list[CocoImage] = []

    def set_hard_negatives(self, photos: list[CocoImage], false_positives: Array) -> None:
        """Center the empty tiles on `false_positives`: one row for each photo.

        A row is x and y as fractions of the photo's size, and the score.
        """
        self._negative_photos = photos
        self._negative_centers = false_positives[:, :2]
        scores = false_positives[:, 2].clip(0, MAX_NEGATIVE_SCORE)
        self._negative_cumulative_weights = (scores**2).cumsum()

    def sample(self, rng: np.random.Generator) -> Sample:
        """Return a mosaic: usually near upright, and else at any angle, as in the center patch."""
        side = MOSAIC_SIDE_PIXELS
        background, _ = self._sample_negative(rng)
        canvas = cv2.resize(samples.load_image(background.path), (side, side))
        if right_angle_count := int(rng.integers(4)):
            canvas = cv2.rotate(canvas, right_angle_count - 1)
        split_x, split_y = rng.integers(150, side - 150, 2)
        tile_labels = [
            self._fill_tile(canvas[top:bottom, left:right], rng) + np.r_[left, top, np.zeros(4)]
            for left, right in ((0, split_x), (split_x, side))
            for top, bottom in ((0, split_y), (split_y, side))
        ]
        degrees = rng.uniform(-180, 180) if rng.random() < 0.12 else rng.normal(0, 12)
        affine = cv2.getRotationMatrix2D((side / 2, side / 2), degrees, 1).astype(float)
        affine[:, 2] -= (side - samples.SAMPLE_SIDE_PIXELS) / 2
        labels = np.concatenate(tile_labels)
        labels[:, :5] = samples.transform_boxes(labels[:, :5], affine)
        image = cv2.warpAffine(canvas, affine, samples.SAMPLE_SIZE)
        return image, clip_labels(labels, samples.SAMPLE_SIZE)

    def _fill_tile(self, tile: BgrImage, rng: np.random.Generator) -> Array:
        """Draw a photo over `tile`, and return its labels."""
        if self._person_photos and rng.random() >= EMPTY_TILE_FRACTION:
            photo = self._person_photos[_sample_index(self._person_cumulative_weights, rng)]
            image = samples.load_image(photo.path)
            weights = _compute_person_weights(photo)
            low, high = rng.choice(photo.person_boxes, p=weights / weights.sum()).reshape(2, 2)
            center = (low + high) / 2
            target_side = np.exp(rng.uniform(np.log(24), np.log(240)))
            scale = np.clip(target_side / max(*(high - low), 1), 130 / max(image.shape), 1.5)
            return _paste_photo(tile, photo, image, center, scale, rng)
        photo, relative_center = self._sample_negative(rng)
        image = samples.load_image(photo.path)
        scale = np.exp(rng.uniform(-0.55, 0.25)) * samples.SAMPLE_SIDE_PIXELS / max(image.shape)
        return _paste_photo(tile, photo, image, relative_center * image.shape[1::-1], scale, rng)

    def _sample_negative(self, rng: np.random.Generator) -> tuple[CocoImage, Array]:
        """Return a photo without people, and a point in it as fractions of its size."""
        if not self._negative_photos:
            return self.empty_photos[rng.integers(len(self.empty_photos))], rng.random(2)
        index = _sample_index(self._negative_cumulative_weights, rng)
        return self._negative_photos[index], self._negative_centers[index]


def _paste_photo(
    tile: BgrImage,
    photo: CocoImage,
    image: BgrImage,
    center: Array,
    scale: float,
    rng: np.random.Generator,
) -> Array:
    """Draw `image` so that its pixel `center` is inside `tile`, and return the labels."""
    tile_size, size = np.array(tile.shape[1::-1]), np.array(image.shape[1::-1])
    # People are foreshortened from above, so the aspect ratio is biased toward wide.
    stretch = np.exp(rng.uniform([-0.12, -0.3], [0.2, 0.12]))
    scaled_size = np.maximum(size * scale * stretch, 2).astype(int)
    for _ in range(int(np.log2(1.15 / scale))):  # halving is INTER_AREA's fast path
        image = cv2.resize(image, None, None, 0.5, 0.5, cv2.INTER_AREA)
    image = cv2.resize(image, scaled_size.tolist())
    shift = tile_size * rng.uniform(0.2, 0.8, 2) - center * scaled_size / size
    slack = tile_size - scaled_size
    shift = shift.clip(np.minimum(slack, 0), np.maximum(slack, 0)).astype(int)
    left, top = np.maximum(shift, 0)
    right, bottom = np.minimum(shift + scaled_size, tile_size)
    x, y = np.maximum(-shift, 0)
    tile[top:bottom, left:right] = image[y : y + bottom - top, x : x + right - left]
    corners = np.r_[photo.person_boxes, photo.crowd_boxes].reshape(-1, 2, 2)
    corners = corners * scaled_size / size + shift
    xywha = np.c_[corners.mean(1), corners[:, 1] - corners[:, 0], np.zeros(len(corners))]
    labels = make_labels(xywha)
    labels[len(photo.person_boxes) :, 5] = IGNORED
    return clip_labels(labels, tile_size)


def _sample_index(cumulative_weights: Array, rng: np.random.Generator) -> int:
    return int(np.searchsorted(cumulative_weights[:-1], rng.random() * cumulative_weights[-1]))


def _compute_person_weights(photo: CocoImage) -> Array:
    sides = (photo.person_boxes[:, 2:] - photo.person_boxes[:, :2]).max(1)
    return (sides / MIN_CLEAR_SIDE_PIXELS).clip(0.05, 1) ** 2
