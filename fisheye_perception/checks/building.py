"""Checks of a building: its file, each room, what the rooms share, and the total."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

from fisheye_perception.checks.results import FAILURE, OK, SKIPPED, WARNING, CheckResult
from fisheye_perception.checks.room import (
    MAX_CPU_FRACTION,
    check_file_mode,
    check_outputs,
    get_available_cores,
)
from fisheye_perception.config.building import LoadedBuilding, find_conflicts, read_building
from fisheye_perception.config.loader import read_yaml
from fisheye_perception.config.room import describe_withheld_outputs
from fisheye_perception.config.schema import REFERENCE_PATH
from fisheye_perception.detection.registry import ModelCache
from fisheye_perception.errors import InputError

type RoomValues = dict[str, dict[str, float]]  # all of a room's `CheckResult.values`, by its label


def check_building(
    path: Path,
    host: str,
    check_room: Callable[..., Iterable[CheckResult]],
    image_path: Path | None = None,
) -> Iterator[CheckResult]:
    """Check the part of a building on `host`. Of a room, only its count and problems are yielded.

    `check_room` takes a room file's path, a replacement for `load_model`, and the keyword
    `image_path`, in which the room's name is inserted.
    """
    try:
        building = read_building(path)
    except InputError as error:
        yield CheckResult(FAILURE, "file", str(error), f"{REFERENCE_PATH} describes each key.")
        yield CheckResult(SKIPPED, "all else", "it needs a valid file")
        return
    yield CheckResult(OK, "file", f"{building.config.name} (rooms: {len(building.room_paths)})")
    yield from check_file_mode(path, read_yaml(path))
    for message in (*find_conflicts(building), *_find_port_conflicts(building)):
        yield CheckResult(FAILURE, "conflict", message)
    host = host.lower()  # as the files' hosts are read
    if building.hosts and host not in building.hosts:
        advice = f"Give --host one of {', '.join(sorted(building.hosts))}."
        yield CheckResult(FAILURE, "host", f"no part of the building runs on {host}", advice)
        return
    models = ModelCache()
    values: RoomValues = {}
    machine_results: dict[str, CheckResult] = {}  # which every room repeats, by message
    for room_path in building.room_paths:
        label = building.get_room_label(room_path)
        room = building.rooms.get(room_path)
        hosts = (room and room.hosts) or {building.config.host or host}
        if room and host not in hosts:
            message = f"on {', '.join(sorted(hosts))}"
            results = [CheckResult(SKIPPED, "", message, "Run `fisheye check` there too.")]
        else:
            room_image = image_path and room and image_path.with_stem(f"{image_path.stem}-{label}")
            results = list(check_room(room_path, models.load_model, image_path=room_image))
        if not room and all(result.status is not FAILURE for result in results):
            results.append(CheckResult(FAILURE, "file", building.errors[room_path]))
        room_values = {key: value for result in results for key, value in result.values.items()}
        values[label if label not in values else str(room_path)] = room_values
        machine_results |= {item.message: item for item in results if _is_about_machine(item)}
        yield from _summarize_room(label, filterfalse(_is_about_machine, results))
    yield from machine_results.values()
    if building.config.host in (None, host):
        yield from _check_building_outputs(building)
    yield from _check_total_speed(values)
    yield _check_total_count(values)


def _find_port_conflicts(building: LoadedBuilding) -> Iterator[str]:
    """These do not stop a building, but leave one of the dashboards down."""
    listeners = [
        (room.name, room.host, room.dashboard.address, building.get_dashboard_port(path))
        for path, room in building.rooms.items()
        if room.dashboard
    ]
    config = building.config
    if config.dashboard:
        listeners.append((config.name, None, config.dashboard.address, building.dashboard_port))
    listeners_by_port: dict[tuple[str | None, int], list[tuple[str, str]]] = defaultdict(list)
    for name, host, address, port in listeners:
        previous_listeners = listeners_by_port[host or config.host, port]
        for other_name, other_address in previous_listeners:
            if address == other_address or {address, other_address} & {"0.0.0.0", "::"}:
                yield f"{other_name} and {name} both have the `dashboard.port` {port}; change one"
                break
        previous_listeners.append((name, address))


def _is_about_machine(result: CheckResult) -> bool:
    return result.name == "clocks" and result.message.startswith("this machine")


def _summarize_room(label: str, results: Iterable[CheckResult]) -> Iterator[CheckResult]:
    for result in results:
        if result.status is not OK or "count" in result.values or result.name == "image":
            message = result.message.removeprefix(f"{result.name}: ")
            yield replace(result, name=f"{label}/{result.name}".rstrip("/"), message=message)


def _check_building_outputs(building: LoadedBuilding) -> Iterator[CheckResult]:
    yield from check_outputs(building.config)
    if names := ", ".join(building.withheld_rooms):
        yield CheckResult(WARNING, "mqtt", f"{names}: {describe_withheld_outputs(['mqtt'])}")


def _check_total_speed(values: RoomValues) -> Iterator[CheckResult]:
    """Rooms that each fit on this machine may not fit together."""
    if not (loads := [room for room in values.values() if "peak_load" in room]):
        return
    mean_load = sum(room["mean_load"] for room in loads)
    peak_load = sum(room["peak_load"] for room in loads)
    cores = get_available_cores()
    message = (
        f"{len(loads)} of {len(values)} rooms take {mean_load:.2f} of {cores:g} cores now, and "
        f"{peak_load:.2f} at peak load"
    )
    if peak_load <= MAX_CPU_FRACTION * cores:
        yield CheckResult(OK, "speed", message)
    else:
        status = FAILURE if mean_load > MAX_CPU_FRACTION * cores else WARNING
        advice = "Lower the rooms' `rate`, or move some rooms to another machine."
        yield CheckResult(status, "speed", message, advice)


def _check_total_count(values: RoomValues) -> CheckResult:
    counts = [int(room["count"]) for room in values.values() if "count" in room]
    if not counts:
        return CheckResult(SKIPPED, "total", "unknown, because no room gave a count")
    people = f"{sum(counts)} {'person' if sum(counts) == 1 else 'people'}"
    message = f"{people} in {len(counts)} of {len(values)} rooms"
    gaps = [
        f"part of {label}" if "count" in room else label
        for label, room in values.items()
        if "count" not in room or room.get("is_lower_bound")
    ]
    if gaps:
        return CheckResult(WARNING, "total", f"at least {message}; it lacks {', '.join(gaps)}")
    return CheckResult(OK, "total", message)
