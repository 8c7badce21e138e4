"""The base class and the field types of the configuration models."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

from fisheye_perception.config.secrets import is_url

MAX_NAME_LENGTH = 60
ROS_NAME_PATTERN = r"^[A-Za-z](_?[A-Za-z0-9])*$"
BOOLEAN_LITERALS = [
    convert_case(literal)
    for convert_case in (str.lower, str.title, str.upper)
    for literal in ("true", "false", "yes", "no", "on", "off")
]
BOOLEAN_SCHEMAS: list[JsonSchemaValue] = [{"type": "boolean"}, {"enum": [0, 1, *BOOLEAN_LITERALS]}]


class BaseConfig(BaseModel):
    """An immutable model that rejects unknown keys and non-finite numbers."""

    # Without defer_build, each nested model's validator is built twice: alone and in its parent.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


@dataclass(frozen=True, eq=False)
class SchemaAlternatives:
    """An annotation that adds the inputs which a BeforeValidator converts to the JSON Schema."""

    schemas: list[JsonSchemaValue]

    def __get_pydantic_json_schema__(
        self, core_schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        schema = handler(core_schema)
        return {"anyOf": [*schema.get("anyOf", [schema]), *self.schemas]}


def require_any_key(*keys: str) -> ConfigDict:
    """Return model settings whose JSON Schema requires at least one of `keys`."""
    return ConfigDict(json_schema_extra={"anyOf": [{"required": [key]} for key in keys]})


def resolve_location(location: str, info: ValidationInfo) -> str:
    """Resolve a path against the context's `directory`. A URL is returned unchanged."""
    if is_url(location):
        return location
    directory = info.context["directory"] if info.context else Path.cwd()
    return str(directory / (Path.home() / location[2:] if location.startswith("~/") else location))


def find_data_file(relative_path: str) -> Path | None:
    """Find a file that is shipped outside the Python package, in a clone or an install prefix."""
    candidates = (
        parent / subdirectory / relative_path
        for parent in Path(__file__).resolve().parents
        for subdirectory in ("", "share/fisheye_perception")
    )
    return next((path for path in candidates if path.is_file()), None)


def _validate_ros_name(name: str) -> str:
    if len(name) > MAX_NAME_LENGTH or not re.fullmatch(ROS_NAME_PATTERN, name):
        raise ValueError(
            f"{name!r} cannot be part of a ROS topic: start with a letter, and use at most "
            f"{MAX_NAME_LENGTH} ASCII letters, digits and single underscores, as in front_door"
        )
    return name


def _convert_null_to_mapping(value: object) -> object:
    return {} if value is None else value


def _convert_toggle(value: object) -> object:
    if isinstance(value, str | bool):
        with suppress(ValidationError):
            return {} if TypeAdapter(bool).validate_python(value) else None
    return _convert_null_to_mapping(value)


T = TypeVar("T")  # `type` aliases give a recursive JSON Schema in pydantic 2.10
RawConfig = dict[str, Any]  # parsed YAML, before validation
Name = Annotated[
    str,
    AfterValidator(_validate_ros_name),
    WithJsonSchema(
        {"type": ["string", "boolean"], "pattern": ROS_NAME_PATTERN, "maxLength": MAX_NAME_LENGTH}
    ),
]
Host = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9_.-]+$", max_length=253), AfterValidator(str.lower)
]
Location = Annotated[str, Field(min_length=1), AfterValidator(resolve_location)]
Port = Annotated[int, Field(ge=1, le=65535)]
# `false` disables the section; `true` or an empty value enables it with its defaults.
Toggle = Annotated[T | None, BeforeValidator(_convert_toggle), SchemaAlternatives(BOOLEAN_SCHEMAS)]
# YAML reads a mapping whose entries are all commented out as null.
NullAsEmpty = Annotated[
    T, BeforeValidator(_convert_null_to_mapping), SchemaAlternatives([{"type": "null"}])
]
