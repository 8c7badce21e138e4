"""The description of a process that a launch starts."""

import json
from dataclasses import dataclass, replace

type ParameterValue = str | float | list[str]


@dataclass(frozen=True)
class NodeSpec:
    """One process. One that contains several nodes has an empty name and namespace.

    No other launch may publish in `output_namespaces`, or write `history_path`. `endpoint` is the
    address and the port that the node listens on.
    """

    executable: str
    name: str
    namespace: str
    parameters: dict[str, ParameterValue]
    output_namespaces: tuple[str, ...] = ()
    history_path: str | None = None
    endpoint: tuple[str, int] | None = None

    def with_parameters(self, **parameters: ParameterValue) -> "NodeSpec":
        """Return a copy with these parameters added or replaced."""
        return replace(self, parameters=self.parameters | parameters)

    def get_ros_arguments(self) -> list[str]:
        """Return `-p` arguments. A temporary parameter file could be deleted before a respawn."""
        arguments = []
        for name, value in self.parameters.items():
            # JSON is YAML in which a camera called `no` remains a string.
            arguments += ["-p", f"{name}:={json.dumps(value, ensure_ascii=False)}"]
        return arguments
