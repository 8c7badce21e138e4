import json
import re

import pytest
import yaml
from support.common import DEMO_DIRECTORY, ROOT_DIRECTORY

from fisheye_perception.config.base import find_data_file
from fisheye_perception.config.building import BuildingConfig
from fisheye_perception.config.loader import load_room_config, parse_room_config, parse_yaml
from fisheye_perception.config.schema import (
    REFERENCE_PATH,
    SCHEMA_PATH,
    generate_schema,
    update_key_tables,
)
from fisheye_perception.errors import InputError

jsonschema = pytest.importorskip("jsonschema", reason="needs the `test` extra")

SCHEMA = json.loads((ROOT_DIRECTORY / SCHEMA_PATH).read_text())
REFERENCE = (ROOT_DIRECTORY / REFERENCE_PATH).read_text()
REGENERATE_HINT = "run: ./run python -m fisheye_perception.config.schema"
CAMERA = "cameras: {a: {source: a.mp4}}\n"


def iterate_fields(node):
    if isinstance(node, dict):
        yield from node.get("properties", {}).items()
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from iterate_fields(child)


def test_committed_schema_is_current():
    assert generate_schema() == SCHEMA, REGENERATE_HINT


def test_installed_schema_is_valid_draft_7():
    assert json.loads(find_data_file(SCHEMA_PATH).read_text()) == SCHEMA
    jsonschema.Draft7Validator.check_schema(SCHEMA)


def test_reference_tables_are_current():
    assert update_key_tables(re.sub(r"(?m)^\|.*\n", "", REFERENCE)) == REFERENCE, REGENERATE_HINT


def test_reference_has_a_row_with_the_description_of_every_key():
    fields = iterate_fields([generate_schema(), generate_schema(BuildingConfig)])
    rows = re.findall(r"(?m)^\| `(\w+)` \|.*\| (.+) \|$", REFERENCE)

    assert set(rows) == {(key, field["description"]) for key, field in fields}


def test_reference_examples_load(tmp_path):
    *rooms, building = map(parse_yaml, re.findall(r"```yaml\n(.*?)```", REFERENCE, re.DOTALL))

    assert [len(parse_room_config(room, tmp_path).cameras) for room in rooms] == [1, 2]
    assert len(BuildingConfig.model_validate(building).rooms) == 2


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ((DEMO_DIRECTORY / "room.yaml").read_text(), True),
        (CAMERA + "history: false\ndashboard: 'off'\nmqtt: no\nzones:\nlines:\n", True),
        (CAMERA + "history:\ndashboard: true\ncapacity:\nversion: '1'\nloop: 'no'", True),
        (CAMERA + "rate: '2.5'\nmin_score: 1e-2\nhost: 7\nhistory: {days: 0.5}", True),
        (CAMERA + "mqtt: {broker: 'mqtt://localhost'}\nbacnet: {address: 127.0.0.1/8}", True),
        (CAMERA + "dashboard: {token: 12345678}\nzones: {1: {floor: [[0,0],[1,0],[1,1]]}}", True),
        (CAMERA + "fusion: {method: paper, features: DL+CH}", True),
        ("cameras: {a: {topic: /a, exclude: , lens: }}", True),
        ("name: lab", False),
        ("cameras: {}", False),
        ("cameras: {a: {fps: 2}}", False),
        ("cameras: {front-door: {source: a}}", False),
        ("cameras: {a: {source: a, sorce: a}}", False),
        ("cameras: {a: {source: a, pose: {position: [1, 2]}}}", False),
        ("cameras: {a: {source: a, pose: {position: [1, 2, high]}}}", False),
        *(
            (CAMERA + line, False)
            for line in [
                "zone: {}",
                "rate: fast",
                "rate: 500",
                "capacity: 0",
                "version: 2",
                "name: a b",
                "history: {day: 1}",
                "history: sometimes",
                "mqtt: {}",
                "zones: {a: {}}",
                "lines: {a: {floor: [[0, 0], [1, 1]], capacity: 2}}",
            ]
        ),
    ],
)
def test_schema_accepts_exactly_what_the_loader_accepts(tmp_path, text, is_valid):
    (path := tmp_path / "room.yaml").write_text(text)

    assert jsonschema.Draft7Validator(SCHEMA).is_valid(yaml.safe_load(text)) == is_valid
    if is_valid:
        assert load_room_config(path).cameras
    else:
        with pytest.raises(InputError):
            load_room_config(path)
