"""`fisheye report`."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple, TextIO

from cyclopts import Parameter

from fisheye_perception.cli.options import OUTPUT
from fisheye_perception.config.building import is_building_file, load_building_config
from fisheye_perception.config.loader import is_room_file, load_room_config
from fisheye_perception.config.room import describe_withheld_outputs
from fisheye_perception.config.working_hours import WorkingHours, parse_working_hours
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.files import PRIVATE_FILE_MODE, check_output_paths, write_atomically
from fisheye_perception.history import local_time
from fisheye_perception.history.building import BuildingHistory
from fisheye_perception.history.building_report import render_building_html, write_building_csv
from fisheye_perception.history.database import HistoryReader
from fisheye_perception.history.discovery import find_history
from fisheye_perception.history.report import render_html, write_csv
from fisheye_perception.history.shapes import apply_current_names
from fisheye_perception.history.steps import CountSource
from fisheye_perception.history.time_range import DEFAULT_STEP_COUNT, resolve_time_range

MAX_CHART_STEP_COUNT = 2500
MAX_CSV_ROWS = 10**6
STDOUT_PATHS = (Path("-"), Path("/dev/stdout"))


def report(
    room_or_history: Path,
    /,
    *,
    output: Annotated[Path | None, OUTPUT] = None,
    csv: Annotated[Path | None, Parameter(allow_leading_hyphen=True)] = None,
    since: str | None = None,
    until: str | None = None,
    step: str | None = None,
    working_hours: str | None = None,
    namespace: str = "",
) -> None:
    """Chart a room's or a building's history, or export it as CSV. Times are local, or in TZ.

    Parameters
    ----------
    room_or_history
        A room or building file (.yaml), or a room's history, which has no outlines or capacities.
    output
        The HTML file to write. By default NAME-report.html, unless --csv is given.
    csv
        The CSV file to write, with one row per step. `-` writes to standard output.
    since
        The start, as a date, a date and time, or an age: 2026-03-29, '2026-03-29 14:30' or 7d.
    until
        The end, in the same formats as --since. A date without a time includes that day.
    step
        Such as 15m, 1h, 1d or 1w. By default a round value that gives up to 400 steps.
    working_hours
        Such as 'Mon-Fri 8:30-18:00, Sat 22-06', or `always`. By default the file's
        `working_hours`, or Mon-Fri 9:00-17:00.
    namespace
        The ROS namespace that the room is launched under, which has its own history.
    """
    hours = parse_hours_option(working_hours)
    with prefix_errors("--step"):
        requested_step = None if step is None else local_time.parse_step(step)
    if output and output.suffix.lower() == ".csv" and not csv:
        output, csv = None, output
    elif output and output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"-o: {output} must end in .html, or in .csv for the table")
    with ExitStack() as stack:
        if is_room_file(room_or_history.name) and is_building_file(room_or_history):
            subject = _open_building(room_or_history, namespace, hours)
        else:
            subject = _open_room(room_or_history, namespace, hours, stack)
        output = output if output or csv else Path(f"{subject.title}-report.html")
        check_output_paths([room_or_history, *subject.paths], [output, csv])
        start, end = resolve_time_range(subject.source, subject.paths[0], since, until)
        step_seconds = requested_step or local_time.choose_step(end - start, DEFAULT_STEP_COUNT)
        if csv and (end - start) / step_seconds > MAX_CSV_ROWS:
            raise InputError(f"--step: {step} gives over {MAX_CSV_ROWS:,} rows; use a longer one")
        html_file = open_output(output, stack) if output else None
        csv_file = open_output(csv, stack) if csv else None
        if html_file:
            min_step = local_time.choose_step(end - start, MAX_CHART_STEP_COUNT)
            html_file.write(subject.render_html(start, end, max(step_seconds, min_step)))
        if csv_file:
            boundaries = list(local_time.generate_boundaries(start, end, step_seconds))
            subject.write_csv(csv_file, boundaries)
    if csv not in STDOUT_PATHS:
        print(f"Wrote {' and '.join(map(str, filter(None, (output, csv))))}.")


class _Subject(NamedTuple):
    """A room or a building. `paths` are the files that it reads, and errors name the first."""

    title: str
    paths: list[Path]
    source: CountSource
    render_html: Callable[[int, int, int], str]  # from the start, the end and the step
    write_csv: Callable[[TextIO, list[int]], None]


def _open_room(
    room_or_history: Path, namespace: str, hours: WorkingHours | None, stack: ExitStack
) -> _Subject:
    room, path = None, room_or_history
    if is_room_file(path.name):
        room = load_room_config(path, allow_uncalibrated=True).with_namespace(namespace)
        if not room.history:
            raise InputError(f"{path}: has `history: false`, so no counts are recorded")
        path = find_history(Path(room.history.path), room)
        if "history" in room.withheld_outputs and not path.exists():
            raise InputError(f"{room_or_history}: {describe_withheld_outputs(['the history'])}")
    elif namespace:
        raise InputError(f"--namespace needs a room file, but {path} is a history")
    title = room.qualified_name.replace("/", ".") if room else path.stem.removesuffix(".history")
    reader = stack.enter_context(closing(HistoryReader(path)))
    if room:
        apply_current_names(reader, room)
    return _Subject(
        title,
        [path],
        reader,
        partial(render_html, reader, title=title, room=room, hours=hours),
        lambda file, boundaries: write_csv(file, reader, boundaries, room, hours),
    )


def _open_building(path: Path, namespace: str, hours: WorkingHours | None) -> _Subject:
    building = load_building_config(path, allow_uncalibrated=True)
    history = BuildingHistory(building, namespace)
    if not history.get_time_range() and history.errors:
        label, reason = next(iter(history.errors.items()))
        raise InputError(f"{path}: no room has counts; {label}: {reason}")
    for room_path in building.room_paths:
        if (label := building.get_room_label(room_path)) in history.errors:
            reason = building.errors.get(room_path, history.errors[label])
            print(f"warning: the total lacks {label}: {reason}", file=sys.stderr)
    return _Subject(
        history.name.replace("/", "."),
        [path, *building.room_paths, *history.paths.values()],
        history,
        partial(render_building_html, history, hours=hours),
        lambda file, boundaries: write_building_csv(file, history, boundaries, hours),
    )


def parse_hours_option(text: str | None) -> WorkingHours | None:
    """Parse `--working-hours` if it is given, or raise InputError."""
    try:
        return None if text is None else parse_working_hours(text)
    except ValueError as error:
        raise InputError(f"--working-hours: {error}") from None


def open_output(path: Path, stack: ExitStack) -> TextIO:
    """Open standard output, or a private file that replaces `path` when `stack` succeeds."""
    if path in STDOUT_PATHS:
        return sys.stdout
    temporary_path = stack.enter_context(write_atomically(path, PRIVATE_FILE_MODE))
    return stack.enter_context(temporary_path.open("w", encoding="utf-8", newline=""))
