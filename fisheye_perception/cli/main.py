"""The entry point. A command's module is imported only when that command runs."""

import logging
import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from fisheye_perception.errors import InputError, redact_text
from fisheye_perception.runtime import configure_process, freeze_gc

# The module of each command, whose function has the command's name, and its summary.
COMMANDS = {
    "init": ("init", "Probe cameras, and write a room file for them."),
    "check": ("check", "Test a room file, its cameras and this machine."),
    "detect": ("detect", "Detect people in an image, directory, video or stream."),
    "repp": ("track", "Improve any detector's boxes by linking them over time."),
    "track": ("track", "Give each person in a box file a track id."),
    "calibrate": ("calibrate", "Estimate each camera's lens and pose from walking people."),
    "fuse": ("fuse", "Give each person one id across a room's cameras."),
    "count": ("count", "Count a room's people: detect, track and fuse."),
    "serve": ("serve", "Run a room or a building, with its dashboard and outputs, without ROS."),
    "pause": ("pause", "Stop counting and disconnect the cameras, until `resume`."),
    "resume": ("pause", "End a pause."),
    "report": ("report", "Plot a room's history, and export it as CSV."),
    "record": ("record", "Record a room's images or boxes into a bag."),
    "replay": ("replay", "Count a room from a bag, through ROS."),
    "bench": ("bench", "Time every stage through the library, the command line and ROS."),
    "simulate": ("simulate", "Render a simulated classroom, with its ground truth."),
    "train": ("train", "Train a model further, on your labels or by the shipped model's recipe."),
    "adapt": ("train", "Adapt the default model to one site, without labels."),
    "export": ("detect", "Convert a RAPiD checkpoint to an ONNX model."),
}
# The function of each subcommand of `eval`, and its summary.
EVALUATION_COMMANDS = {
    "detect": ("evaluate_detection", "Score boxes."),
    "track": ("evaluate_tracking", "Score tracks."),
    "match": ("evaluate_matching", "Score cross-camera matching."),
}


def main() -> None:
    """Set up the process, and run the command in `sys.argv`."""
    configure_process()
    # This handler follows sys.stderr, which a progress bar replaces to keep messages above itself.
    assert logging.lastResort
    logging.basicConfig(format="warning: %(message)s", handlers=[logging.lastResort])
    with freeze_gc():
        create_app().parse_commands()  # imports the command's module
    run_command(sys.argv[1:])


def run_command(arguments: Sequence[str]) -> None:
    """Run one command. Invalid input raises SystemExit with a one-line message."""
    try:
        create_app()(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        sys.exit(f"error: {redact_text(str(error))}")
    except InputError as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: out of memory; split the input into smaller parts")
    except BrokenPipeError:
        os._exit(141)  # as a shell tool exits when its reader, such as `head`, has closed
    except OSError as error:
        message = f"{error.filename or 'input or output'}: {error.strerror or error}"
        sys.exit(f"error: {redact_text(message)}")


def create_app() -> App:
    """Return the parser of all commands."""
    app = App(
        "fisheye",
        help="Count and locate people from ceiling fisheye cameras.",
        default_parameter=Parameter(negative=()),
        help_format="plaintext",  # a Markdown parser takes longer to import than all of cyclopts
    )
    for name, (module, summary) in COMMANDS.items():
        app.command(f"fisheye_perception.cli.{module}:{name}", name=name, help=summary)
    evaluation = App("eval", help="Score results against labels.")
    for name, (function, summary) in EVALUATION_COMMANDS.items():
        evaluation.command(f"fisheye_perception.cli.evaluate:{function}", name=name, help=summary)
    app.command(evaluation)
    return app
