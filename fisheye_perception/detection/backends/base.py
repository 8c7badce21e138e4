"""The interface between the detector and any model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from fisheye_perception.detection.appearance import FeatureExtractors
from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.detection.scoring import ScoreCalibration
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.io.image_codec import MAX_SIDE_PIXELS
from fisheye_perception.types import Array, BgrImage

type Network = Callable[[BgrImage], Array]  # the output for one image


class DetectorBackend(ABC):
    """A model's state for one camera. A result is rows of box and score (N x 6), best first."""

    def configure(self, min_score: float, lens: Lens | None = None) -> None:
        """Set the lowest raw score to report, and the camera's calibration. Call it first."""
        self._min_score = min_score
        self._lens = lens
        self.flush()

    @property
    def min_image_side(self) -> int:
        """The pixels that the image's shorter side should keep when it is downscaled."""
        return MAX_SIDE_PIXELS

    @abstractmethod
    def update(self, timestamp: float, pyramid: ImagePyramid) -> list[Array]:
        """Return the results for the oldest pending images: this one, unless the model lags."""

    def flush(self) -> list[Array]:
        """Return the results for all images that still wait for later ones."""
        return []


@dataclass(frozen=True)
class LoadedModel:
    """A model that is loaded once, for any number of cameras."""

    create_backend: Callable[[], DetectorBackend]
    calibration: ScoreCalibration | None = None  # None reports the raw scores
    supports_batching: bool = False  # whether cameras gain from calling concurrently
    feature_extractors: FeatureExtractors = field(default_factory=dict)
    # The keys of `ModelConfig` that it uses, beyond `model`, `device` and `aggregation`.
    used_keys: frozenset[str] = frozenset()
