"""`fisheye bench`."""

import json
import signal
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fisheye_perception.benchmark import results
from fisheye_perception.cli.options import OUTPUT, make_range_validator
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.errors import InputError
from fisheye_perception.files import check_output_paths, write_atomically
from fisheye_perception.progress import show_progress

DEFAULT_SCALES = (1, 10)
MAX_SCALE = 30
_MULTIPLE = Parameter(consume_multiple=True, show_default=False)
_DURATION = Parameter(name="--seconds", validator=make_range_validator(1, 600))


def bench(
    room_file: Path | None = None,
    /,
    *,
    output: Annotated[Path | None, OUTPUT] = None,
    targets: Annotated[tuple[results.Target, ...], _MULTIPLE, Parameter(name="--only")] = (),
    interfaces: Annotated[
        tuple[results.Interface, ...], _MULTIPLE, Parameter(name="--through")
    ] = (),
    scale: Annotated[tuple[int, ...], _MULTIPLE] = (),
    duration: Annotated[float, _DURATION] = 6,
    rounds: Annotated[int, Parameter(validator=make_range_validator(1, 100))] = 1,
) -> None:
    """Time every stage through the library, the command line and ROS topics.

    Parameters
    ----------
    room_file
        Use this room's cameras, model, zones and lines. By default, the simulated demo's.
    output
        Also save the results, as JSON.
    targets
        The stages; `start` is a command's start-up, `idle` a node without input. By default all.
    interfaces
        The interfaces. By default all.
    scale
        Multiply the pixels of an image, and the people of a crowd. By default 1 and 10.
    duration
        The duration of the cameras' input in each measurement.
    rounds
        Report the median of this many runs of the library and the commands.
    """
    scales = sorted({*(scale or DEFAULT_SCALES)})
    if invalid_scales := [value for value in scales if not 1 <= value <= MAX_SCALE]:
        raise InputError(f"--scale: must be from 1 to {MAX_SCALE}, not {invalid_scales[0]}")
    # At the top, these imports would slow down --help.
    from fisheye_perception.benchmark.runner import BenchmarkRunner
    from fisheye_perception.benchmark.workload import find_demo_config

    room_file = room_file or find_demo_config()
    room = load_room_config(room_file)
    check_output_paths([room_file, *room.input_paths], [output])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no image is left on disk
    with ExitStack() as stack:
        temporary_path = stack.enter_context(write_atomically(output)) if output else None
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fisheye_bench_")))
        targets = targets or results.TARGETS
        runner = BenchmarkRunner(room, directory, targets, scales, duration, rounds)
        steps = runner.plan_steps(interfaces or results.INTERFACES)
        for run_step in show_progress(steps, "Timing", len(steps)):
            run_step()
        results.print_results(runner.results)
        if temporary_path:
            temporary_path.write_text(json.dumps(asdict(runner.results), indent=2) + "\n")
