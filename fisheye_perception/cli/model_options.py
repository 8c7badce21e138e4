"""The options that select a model, which are also keys of the room file."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

from cyclopts import Parameter
from pydantic import ValidationError

from fisheye_perception.config import room
from fisheye_perception.config.base import BaseConfig
from fisheye_perception.config.fusion import FusionConfig, FusionMethod
from fisheye_perception.config.room import ModelConfig
from fisheye_perception.errors import InputError, format_validation_error


@dataclass(frozen=True)
class ModelOptions:
    """Which model, and how it runs.

    Parameters
    ----------
    model
        compact, compact-float, accurate, a RAPiD checkpoint, or an ONNX file: a trained model, or
        an Ultralytics export.
    device
        By default CUDA where there is one, except that ONNX models detect on the CPU.
    aggregation
        For a RAPiD+FA or RAPiD+FGFA checkpoint: which of the two it is.
    rapid_size
        The side of RAPiD's input.
    """

    model: str = room.DEFAULT_MODEL
    device: room.Device | None = None
    aggregation: room.Aggregation | None = None
    rapid_size: int = room.DEFAULT_RAPID_SIZE

    def to_config(self) -> ModelConfig:
        """Return the validated options."""
        return validate_options(ModelConfig, asdict(self))


def validate_options[Config: BaseConfig](
    config_type: type[Config], options: dict[str, Any]
) -> Config:
    """Return the config whose keys are the options' names. None leaves a key unset."""
    try:
        return config_type(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        raise InputError(f"--{format_validation_error(error).replace('_', '-', 1)}") from None


def apply_fusion_options(
    config: FusionConfig, method: FusionMethod | None, options: dict[str, Any]
) -> FusionConfig:
    """Return `config` overridden by `options`. Raise InputError for one that has no effect."""
    validated = validate_options(FusionConfig, options | {"method": method or config.method})
    overrides = validated.model_dump(exclude_unset=True)
    config = config.model_copy(update=overrides)
    if config.method != "paper" and (unused := sorted(overrides.keys() - {"method"})):
        raise InputError(f"--{unused[0]} needs --method paper")
    if "ctl" in overrides and "dl" not in config.features:
        raise InputError("--ctl needs dl among the --features")
    return config


ModelArguments = Annotated[ModelOptions, Parameter(name="*")]
DEFAULT_MODEL_OPTIONS = ModelOptions()
