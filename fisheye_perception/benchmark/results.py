"""The results of `fisheye bench`, and their tables. Field names are the keys of its JSON."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from itertools import product
from typing import Literal, get_args

from rich import box
from rich.console import Console
from rich.table import Column, Table

from fisheye_perception.benchmark.timer import Measurement

Stage = Literal["read", "detect", "track", "fuse", "count", "chain"]
Interface = Literal["library", "command", "ros"]
Target = Literal[Stage, "start", "idle"]
STAGES: tuple[Stage, ...] = get_args(Stage)
INTERFACES: tuple[Interface, ...] = get_args(Interface)
TARGETS: tuple[Target, ...] = get_args(Target)

_INTERFACE_NOTES = {
    "library": "A frame is one camera's; for fuse, count and chain it is a frame set of all.",
    "command": "A command's time includes its start-up and its file I/O.",
    "ros": "Through ros, time is the latency from the input message or the capture to the output.",
}


@dataclass(frozen=True)
class Timing:
    """Wall time and CPU time per frame. `ms` is None if there was no output."""

    stage: str
    interface: str
    scale: int
    frames: int
    ms: float | None
    cpu_ms: float


@dataclass(frozen=True)
class LiveComparison:
    """The running nodes against the offline pipeline, on the same frames."""

    scale: int
    delay_ms: float | None  # from capture to count
    handled: float  # the fraction of frames that were tracked
    cores: float
    offline_cores: float
    cpu_ratio: float | None  # None if frames were dropped, since the work then differs


@dataclass
class BenchmarkResults:
    """Only the requested measurements are filled in."""

    machine: dict[str, str | int]
    room: dict[str, str | float]
    sizes: list[dict[str, int]] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    live: list[LiveComparison] = field(default_factory=list)
    idle_cores: dict[str, float] = field(default_factory=dict)
    start: dict[str, dict[str, float | None]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def add_timing(self, stage: str, interface: str, scale: int, measurement: Measurement) -> None:
        """Append to `timings`."""
        self.timings.append(Timing(stage, interface, scale, *astuple(measurement)))


def print_results(results: BenchmarkResults) -> None:
    """Print a table for each type of measurement that was made."""
    console = Console(highlight=False, markup=False)
    header = "{name}: {cameras} camera(s) at {rate} frames per second, on {cores} core(s)"
    console.print(header.format(**results.room, **results.machine))
    if results.timings:
        _print_timings(console, results)
    if live := results.live:
        rows = [
            ["Capture to count, median ms", *(_format_number(run.delay_ms) for run in live)],
            ["Frames handled", *(f"{run.handled:.0%}" for run in live)],
            ["Cores, nodes", *(f"{run.cores:.2f}" for run in live)],
            ["Cores, offline in one thread", *(f"{run.offline_cores:.2f}" for run in live)],
            ["Ratio, if no frame is dropped", *(_format_number(run.cpu_ratio) for run in live)],
        ]
        console.print(_make_table(["Live nodes", *(f"{run.scale}x" for run in live)], rows))
    if rows := [[name, f"{cores:.2%}"] for name, cores in results.idle_cores.items()]:
        console.print(_make_table(["Idle node", "of a core"], rows))
    if rows := [
        [f"fisheye {name}", *map(_format_number, times.values())]
        for name, times in results.start.items()
    ]:
        console.print(_make_table(["Start-up, ms", "time", "CPU"], rows))
    for reason in dict.fromkeys(results.skipped.values()):
        names = (name for name in results.skipped if results.skipped[name] == reason)
        console.print(f"Skipped {', '.join(names)}: {reason}.")


def _print_timings(console: Console, results: BenchmarkResults) -> None:
    rows = []
    for stage, interface in product(STAGES, INTERFACES):
        if timings := [t for t in results.timings if (t.stage, t.interface) == (stage, interface)]:
            cells = (_format_number(ms) for timing in timings for ms in (timing.ms, timing.cpu_ms))
            frame_counts = ", ".join(dict.fromkeys(str(timing.frames) for timing in timings))
            rows.append([f"{stage:8}{interface}", *cells, frame_counts])
    columns = (f"{size['scale']}x {clock}" for size in results.sizes for clock in ("time", "CPU"))
    console.print(_make_table(["ms per frame", *columns, "frames"], rows))
    size_notes = {
        "width": "{scale}x for read, detect and chain: {width} x {height} pixels.",
        "people": "{scale}x for track, fuse and count: {people} simulated people, {boxes} boxes.",
    }
    for (key, note), size in product(size_notes.items(), results.sizes):
        if key in size:
            console.print(note.format(**size))
    for name in dict.fromkeys(["library", *(timing.interface for timing in results.timings)]):
        console.print(_INTERFACE_NOTES[name])


def _make_table(columns: Sequence[str], rows: list[list[str]]) -> Table:
    value_columns = (Column(header, justify="right") for header in columns[1:])
    table = Table(columns[0], *value_columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    return table


def _format_number(value: float | None) -> str:
    """Return about three significant digits."""
    if value is None:
        return "none"
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"
