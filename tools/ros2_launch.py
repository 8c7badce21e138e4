"""`ros2 launch` for the bundled ROS. It reads the arguments; upstream's launch runs the file."""

import signal
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ament_index_python import PackageNotFoundError, get_package_share_directory
from launch import LaunchDescription, LaunchService
from launch.actions import IncludeLaunchDescription
from launch.launch_description_sources import AnyLaunchDescriptionSource
from ros2cli.command import CommandExtension


class Launch(CommandExtension):
    """Run a launch file."""

    def add_arguments(self, parser: ArgumentParser, cli_name: str) -> None:
        """Add upstream's arguments, without its debugging options."""
        parser.add_argument(
            "arguments", nargs="+", help="PACKAGE FILE, or a path; then NAME:=VALUE"
        )
        parser.add_argument("-s", "--show-args", action="store_true", help="list the arguments")

    def main(self, *, parser: ArgumentParser, args: Namespace) -> int | str:
        """Return the exit status, or an error message."""
        assignments = [argument for argument in args.arguments if ":=" in argument]
        target = [argument for argument in args.arguments if ":=" not in argument]
        try:
            paths = [Path(target[0])] if len(target) == 1 else _find_in_package(*target)
        except (PackageNotFoundError, TypeError, ValueError):
            paths = []
        if len(paths) != 1 or not paths[0].is_file():
            return f"expected one launch file for: {' '.join(target)}"
        source = AnyLaunchDescriptionSource(str(paths[0]))
        if args.show_args:
            description = source.try_get_launch_description_without_context()
            for argument in description.get_launch_arguments():
                print(f"{argument.name}: {argument.description}")
            return 0
        # A script's background jobs inherit an ignored SIGINT, which launch would never see.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        service = LaunchService(argv=assignments, noninteractive=not sys.stdin.isatty())
        arguments = [tuple(assignment.split(":=", 1)) for assignment in assignments]
        included = IncludeLaunchDescription(source, launch_arguments=arguments)
        service.include_launch_description(LaunchDescription([included]))
        return service.run()


def _find_in_package(package: str, file_name: str) -> list[Path]:
    return list(Path(get_package_share_directory(package)).rglob(file_name))
