"""The files that pip installs. colcon uses CMakeLists.txt, which also builds the messages."""

from pathlib import Path

from setuptools import find_packages, setup

PACKAGE = "fisheye_perception"
PACKAGE_DATA = [
    "config/*.jinja",
    "dashboard/static/*",
    "dashboard/static/features/*",
    "dashboard/templates/*",
    "history/templates/*",
    "models/*",
    "py.typed",
    "ros/profiles/*.xml",
]
# By directory under share/, where colcon installs them too.
SHARED_DATA = {
    "config": ["room.schema.json"],
    "demo": ["room.yaml", "*.mp4"],  # for `fisheye bench`
    "msg": ["*.msg"],  # for bags without ROS
}

setup(
    packages=find_packages(include=[f"{PACKAGE}*"]),
    package_data={PACKAGE: PACKAGE_DATA},
    data_files=[
        (
            f"share/{PACKAGE}/{directory}",
            [path.as_posix() for pattern in patterns for path in Path(directory).glob(pattern)],
        )
        for directory, patterns in SHARED_DATA.items()
    ],
)
