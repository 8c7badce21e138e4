"""The settings of the cross-camera association."""

from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fisheye_perception.config.base import BaseConfig, Location, SchemaAlternatives
from fisheye_perception.types import FEATURE_LENGTHS

FusionMethod = Literal["default", "paper"]
Feature = Literal["dl", "ch", "ppd", "cbd"]
FEATURES: tuple[Feature, ...] = get_args(Feature)
FUSION_KEYS_BY_METHOD = {
    "default": ("match_bias", "miss_penalty", "max_miss_penalty"),
    "paper": ("features", "threshold", "temperature", "ctl"),
}


def _split_features(features: object) -> object:
    """Accept the notation DL+CH+CBD."""
    names = features.replace(",", "+").split("+") if isinstance(features, str) else features
    return [str(name).strip().lower() for name in names] if isinstance(names, list) else names


class FusionConfig(BaseConfig):
    """Cross-camera association. `FUSION_KEYS_BY_METHOD` has the fields that each method uses."""

    method: FusionMethod = Field(
        default="default",
        description="`default`, which uses the next three keys, or the `paper` baseline, which "
        "uses the last four.",
    )
    match_bias: float = Field(
        default=0.0,
        ge=-10,
        le=10,
        description="Log odds added to each match across cameras, -10 to 10. Raise it if people "
        "count twice, and lower it if neighbors merge.",
    )
    miss_penalty: float = Field(
        default=0.45,
        ge=0,
        le=1,
        description="The score that a person loses for each camera that should see them and does "
        "not, 0 to 1. 0 disables the veto.",
    )
    max_miss_penalty: float = Field(
        default=0.6,
        ge=0,
        le=1,
        description="The limit of that loss, 0 to 1: a higher score counts despite any veto.",
    )
    features: Annotated[
        tuple[Feature, ...],
        BeforeValidator(_split_features),
        SchemaAlternatives([{"type": "string"}, {"type": "array", "items": {"type": "string"}}]),
    ] = Field(
        default=("cbd",),
        description="Any of `dl`, `ch`, `ppd` and `cbd`: a list, or joined by `+` or `,`.",
    )
    threshold: float = Field(
        default=0.0, ge=0, le=1, description="The probability below which matching stops, 0 to 1."
    )
    temperature: float = Field(default=10.0, gt=0, description="The softmax temperature, above 0.")
    ctl: Location | None = Field(
        default=None, description="The CTL checkpoint that `dl` requires. None is shipped."
    )

    @property
    def appearance_features(self) -> tuple[str, ...]:
        """The features that the detection stage must extract from the images."""
        features = self.features if self.method == "paper" else ()
        return tuple(name for name in features if name in FEATURE_LENGTHS)

    @field_validator("features")
    @classmethod
    def _normalize_features(cls, features: tuple[Feature, ...]) -> tuple[Feature, ...]:
        if not features:
            raise ValueError(f"is empty; expected one or more of {', '.join(FEATURES)}")
        return tuple(name for name in FEATURES if name in features)

    @model_validator(mode="after")
    def _require_method(self) -> Self:
        """Only an explicit `method: default` may leave the baseline's keys unused."""
        keys = self.model_fields_set
        if "method" not in keys and (unused := keys & {*FUSION_KEYS_BY_METHOD["paper"]}):
            raise ValueError(f"`{min(unused)}` needs `method: paper`")
        if self.method == "paper" and (unused := keys & {*FUSION_KEYS_BY_METHOD["default"]}):
            raise ValueError(f"`{min(unused)}` has no effect with `method: paper`")
        return self
