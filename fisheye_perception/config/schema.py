"""The room file's JSON Schema and the manual's key tables, generated from the models.

`python -m fisheye_perception.config.schema` rewrites both in a clone.
"""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from fisheye_perception.config.base import BOOLEAN_SCHEMAS, BaseConfig
from fisheye_perception.config.building import BuildingConfig
from fisheye_perception.config.room import RoomConfig

SCHEMA_PATH = "config/room.schema.json"
REFERENCE_PATH = "docs/reference/configuration.md"
_TABLE = re.compile(r"(?m)^(<!-- keys: (room|building)(\S*) -->\n)(?:\|.*\n)*")


class _SchemaGenerator(GenerateJsonSchema):
    """The loader reads scalars as strings, so "2" is a valid number and 1234 a valid string."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        items = super().model_schema(schema).items()
        return {key: value for key, value in items if key not in ("title", "description")}

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        quoted = {"type": ["integer", "string"], "pattern": r"^[-+]?\d[\d_]*$"}
        return super().int_schema(schema) | quoted

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        quoted = {"type": ["number", "string"], "pattern": r"^[-+]?\.?\d[\d_.]*([eE][-+]?\d+)?$"}
        return super().float_schema(schema) | quoted

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        return {"anyOf": BOOLEAN_SCHEMAS}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        result = super().default_schema(schema)
        if (default := result.get("default")) in (None, "") or isinstance(default, dict):
            result.pop("default", None)  # an editor would suggest it as a value
        return result

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        result = super().dict_schema(schema)
        if patterns := result.pop("patternProperties", None):  # it would accept other names too
            (result["additionalProperties"],) = patterns.values()
            result["propertyNames"] = self.generate_inner(schema["keys_schema"])
        return result


@cache
def generate_schema(model_type: type[BaseConfig] = RoomConfig) -> JsonSchemaValue:
    """Return the schema in draft 7 and without references, which every editor supports."""
    schema = model_type.model_json_schema(schema_generator=_SchemaGenerator)
    definitions = schema.pop("$defs", {})
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": model_type.__name__}
    return header | _convert_to_draft_7(schema, definitions)


def get_schema_at(
    key_path: tuple[str | int, ...], model_type: type[BaseConfig] = RoomConfig
) -> JsonSchemaValue:
    """Return the schema of the value at `key_path`, such as ("cameras", "door", "lens")."""
    schema = generate_schema(model_type)
    for key in key_path:
        schema = schema.get("properties", {}).get(key) or schema.get("additionalProperties") or {}
        if "properties" not in schema:
            schema = schema.get("anyOf", [schema])[0]
    return schema


def update_key_tables(markdown: str) -> str:
    """Regenerate the table after each marker such as `<!-- keys: room.cameras.NAME -->`."""

    def format_table(match: re.Match[str]) -> str:
        model_type = RoomConfig if match[2] == "room" else BuildingConfig
        schema = get_schema_at(tuple(match[3].split(".")[1:]), model_type)
        table = f"{match[1]}| Key | Default | Description |\n|---|---|---|\n"
        for key, field in schema["properties"].items():
            default = "required" if key in schema.get("required", ()) else ""
            if "default" in field:
                default = "`{}`".format(json.dumps(field["default"]).replace('"', ""))
            table += f"| `{key}` | {default} | {field['description']} |\n"
        return table

    return _TABLE.sub(format_table, markdown)


def _convert_to_draft_7(node: Any, definitions: JsonSchemaValue) -> Any:  # noqa: ANN401
    if isinstance(node, list):
        return [_convert_to_draft_7(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    node = definitions.get(node.get("$ref", "").rpartition("/")[2], {}) | node
    node.pop("$ref", None)
    if "prefixItems" in node:
        node["items"] = node.pop("prefixItems")
    return {key: _convert_to_draft_7(value, definitions) for key, value in node.items()}


def main() -> None:
    """Rewrite the schema file and the reference page."""
    repository = Path(__file__).resolve().parents[2]
    schema_text = json.dumps(generate_schema(), indent=1, ensure_ascii=False)
    (repository / SCHEMA_PATH).write_text(schema_text + "\n", encoding="utf-8")
    reference = repository / REFERENCE_PATH
    reference.write_text(update_key_tables(reference.read_text("utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
