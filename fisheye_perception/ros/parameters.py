"""Declares parameters, and refuses the overrides that would have no effect.

rclpy has no public access to a node's overrides, and ignores those that are never declared.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo
from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor
from rclpy.exceptions import ParameterException
from rclpy.node import Node
from rclpy.parameter import Parameter
from ruamel.yaml import YAML

from fisheye_perception.config.base import BaseConfig, RawConfig
from fisheye_perception.config.snapshot import SNAPSHOT_VARIABLE
from fisheye_perception.errors import InputError

MIN_MISSPELLING_SIMILARITY = 0.85
QOS_PREFIX = "qos_overrides."
# A parameter cannot be null. Every other optional key is a string, which is empty if unset.
_UNSET_VALUES = {"repp_delay": -1.0}


def declare_parameter(node: Node, name: str, default: Any, descriptor: ParameterDescriptor) -> Any:  # noqa: ANN401
    """Declare a parameter, and return its value. Raise InputError for an invalid override.

    An integer is accepted for a double, and a comma-separated string for a string array.
    """
    if override := node._parameter_overrides.get(name):
        value = override.value
        if isinstance(default, float) and type(value) is int:
            value = float(value)
        elif isinstance(default, list) and isinstance(value, str):
            value = value.split(",")
        node._parameter_overrides[name] = Parameter(name, value=value)
        actual, expected = map(Parameter.Type.from_parameter_value, (value, default))
        if actual != expected:
            raise InputError(f"parameter `{name}` has type {actual.name}; expected {expected.name}")
    try:
        return node.declare_parameter(name, default, descriptor).value
    except ParameterException as error:
        raise InputError(f"parameter `{name}`: {error}") from None


def declare_config_keys(
    node: Node, config: BaseConfig, keys: Iterable[str], prefix: str = ""
) -> RawConfig:
    """Declare fields of `config` as read-only parameters, and return the changed ones' values."""
    changes = {}
    for key in keys:
        field = type(config).model_fields[key]
        unset_value = _UNSET_VALUES.get(key, "")
        default = getattr(config, key)
        default = unset_value if default is None else default
        default = (list(default) or [""]) if isinstance(default, tuple) else default
        descriptor = _describe_field(field, default)
        if key in _UNSET_VALUES:
            descriptor.additional_constraints = f"{unset_value:g} is off"
        name = field.alias or key
        if (value := declare_parameter(node, prefix + name, default, descriptor)) != default:
            changes[name] = None if value == unset_value else value
    return changes


def _describe_field(field: FieldInfo, default: object) -> ParameterDescriptor:
    descriptor = ParameterDescriptor(description=field.description or "", read_only=True)
    minimums = [rule.ge for rule in field.metadata if hasattr(rule, "ge")]
    maximums = [rule.le for rule in field.metadata if hasattr(rule, "le")]
    for minimum, maximum in zip(minimums, maximums, strict=False):
        if isinstance(default, int):
            descriptor.integer_range = [IntegerRange(from_value=minimum, to_value=maximum)]
        else:
            limits = FloatingPointRange(from_value=float(minimum), to_value=float(maximum))
            descriptor.floating_point_range = [limits]
    return descriptor


def refuse_overrides(node: Node, names: Iterable[str], reason: str) -> None:
    """Raise InputError if one of these parameters has an override, even in a wildcard section."""
    for name in filter(node._parameter_overrides.__contains__, names):
        raise InputError(f"parameter `{name}` has no effect: {reason}")


def check_parameter_overrides(
    nodes: Sequence[Node], arguments: Sequence[str] | None = None
) -> None:
    """Raise InputError for an override that none of a process's `nodes` has declared.

    An override that also addresses other processes is refused only as a likely misspelling.
    `arguments` defaults to the process's command line.
    """
    declared = {name for node in nodes for name in node.get_parameters_by_prefix("")}
    unknown = {name for node in nodes for name in node._parameter_overrides} - declared
    if not unknown:
        return
    shared = set(_list_shared_overrides(sys.argv if arguments is None else arguments))
    for name in sorted(unknown):
        # QoS parameters of different topics resemble each other.
        group = name.rpartition(".")[0] if name.startswith(QOS_PREFIX) else ""
        candidates = [other for other in declared if other.startswith(group)]
        matches = get_close_matches(name, candidates, 1, MIN_MISSPELLING_SIMILARITY)
        if matches or name not in shared:
            hint = f"did you mean `{matches[0]}`?" if matches else "see docs/reference/ros.md"
            raise InputError(f"parameter `{name}` is unknown to {nodes[0].get_name()}; {hint}")
    # launch_ros also puts an unnamed node's own parameters in a wildcard section.
    if SNAPSHOT_VARIABLE not in os.environ:
        nodes[0].get_logger().warning(f"unknown parameters are ignored: {sorted(unknown)}")


def _list_shared_overrides(arguments: Sequence[str]) -> Iterator[str]:
    """Yield the names in wildcard sections, and under a launch those of its `SetParameter`."""
    for option, value in pairwise(arguments):
        if option == "--params-file":
            yield from _list_wildcard_names(_read_parameter_file(Path(value)))
        elif option in ("-p", "--param") and SNAPSHOT_VARIABLE in os.environ:
            yield value.partition(":=")[0]


def _list_wildcard_names(section: object, node_name: str = "") -> Iterator[str]:
    for key, value in section.items() if isinstance(section, dict) else ():
        if key != "ros__parameters":
            yield from _list_wildcard_names(value, key)
        elif node_name.endswith("*"):
            yield from _flatten_names(value)


def _flatten_names(section: object, prefix: str = "") -> Iterator[str]:
    for key, value in section.items() if isinstance(section, dict) else ():
        yield prefix + key
        yield from _flatten_names(value, f"{prefix}{key}.")


def _read_parameter_file(path: Path) -> object:
    yaml = YAML(typ="base")  # every scalar is a string
    yaml.allow_duplicate_keys = True  # as in rcl
    return yaml.load(path)
