"""Counts every room of a building file, and publishes their total."""

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, OpaqueFunction

from fisheye_perception.ros.launch.actions import (
    COMMON_ARGUMENTS,
    create_live_actions,
    declare_arguments,
)


def generate_launch_description() -> LaunchDescription:
    """Each host of the building runs this, and starts its own nodes."""
    return LaunchDescription(
        [
            DeclareLaunchArgument("config", description="The building file."),
            *declare_arguments(COMMON_ARGUMENTS),
            OpaqueFunction(function=create_live_actions, args=["plan_building"]),
        ]
    )
