"""Counts one room: by default a driver, a detector and a tracker per camera, and one fusion."""

from pathlib import Path

from ament_index_python import get_package_share_directory
from launch import LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch_ros.actions import Node

from fisheye_perception.ros.launch.actions import (
    COMMON_ARGUMENTS,
    create_live_actions,
    create_replay_actions,
    declare_arguments,
)

REPLAY_ARGUMENTS = {
    "bag": ("", "A rosbag2 recording to play instead of the cameras."),
    "rate": ("", "The bag's playback speed, as a multiple of real time; 1 by default."),
    "loop": ("false", "Repeat the bag."),
    "lock_step": ("false", "Play the bag as fast as it can be counted."),
    "topics": ("", "CAMERA=/TOPIC, comma-separated: each camera's topic in the bag."),
    "counts": ("", "A CSV file for the bag's counts."),
}


def generate_launch_description() -> LaunchDescription:
    """Without arguments, this runs the demo."""
    demo = Path(get_package_share_directory("fisheye_perception"), "demo", "room.yaml")
    return LaunchDescription(
        [
            DeclareLaunchArgument("config", default_value=str(demo), description="The room file."),
            *declare_arguments(REPLAY_ARGUMENTS | COMMON_ARGUMENTS),
            OpaqueFunction(function=_create_actions),
        ]
    )


def _create_actions(context: LaunchContext) -> list[Node]:
    if context.launch_configurations["bag"]:
        return create_replay_actions(context)
    return create_live_actions(context, "plan_room")
