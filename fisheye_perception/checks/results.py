"""The result of a check, and how it is printed."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from rich.console import Console
from rich.text import Text

_LABEL_WIDTH = 13


class CheckStatus(Enum):
    """Each value is the printed label."""

    OK = "ok"
    SKIPPED = "not checked"
    WARNING = "warning"
    FAILURE = "FAILED"  # the room would not start, would miscount, or would lose an output


OK, SKIPPED, WARNING, FAILURE = CheckStatus
_STYLES = {OK: "green", SKIPPED: "cyan", WARNING: "yellow", FAILURE: "bold red"}


@dataclass(frozen=True)
class CheckResult:
    """`name` is a camera or a part of the room, and `advice` says how to fix a problem.

    `values` are the numbers that a building sums over its rooms.
    """

    status: CheckStatus
    name: str
    message: str
    advice: str = ""
    values: dict[str, float] = field(default_factory=dict)


def print_results(results: Iterable[CheckResult]) -> list[CheckStatus]:
    """Print each result as it is produced, and return the statuses."""
    console = Console(soft_wrap=True)
    statuses = []
    for result in results:
        statuses.append(result.status)
        label = (result.status.value.ljust(_LABEL_WIDTH), _STYLES[result.status])
        prefix = f"{result.name}: "
        console.print(Text.assemble(label, (prefix, "bold"), result.message.removeprefix(prefix)))
        if result.advice:
            console.print(Text(" " * _LABEL_WIDTH + result.advice))
    return statuses
