"""The settings of the default tracker that a room can change."""

from pydantic import Field

from fisheye_perception.config.base import BaseConfig
from fisheye_perception.runtime import load_parameters

MAX_ID_TIMEOUT_SECONDS = 60.0  # the fusion retains a lost track's person for this long
_FITTED_VALUES = load_parameters("tracker")


class TrackerSettings(BaseConfig):
    """All fields except `id_timeout` replace the fitted values of `TrackerConfig`."""

    confirm_probability: float = Field(
        default=_FITTED_VALUES["confirm_probability"],
        ge=0.05,
        le=0.9,
        description="The existence probability from which a track counts, 0.05 to 0.9. Higher "
        "counts later, and less clutter.",
    )
    neutral_score: float = Field(
        default=_FITTED_VALUES["neutral_score"],
        ge=0.05,
        le=0.95,
        description="The score that is no evidence for or against a person, 0.05 to 0.95. Lower "
        "counts faint people, and more clutter.",
    )
    miss_penalty: float = Field(
        default=_FITTED_VALUES["miss_penalty"],
        ge=0,
        le=20,
        description="Log odds that a track loses per second without a detection, 0 to 20. Lower "
        "bridges longer occlusions, up to 10 s.",
    )
    id_timeout: float = Field(
        default=MAX_ID_TIMEOUT_SECONDS,
        ge=1,
        le=MAX_ID_TIMEOUT_SECONDS,
        description="Seconds for which a lost track's id can be recovered, 1 to 60.",
    )
