"""Two hosts, as network namespaces that are connected only to each other."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

FIRST_HOST_ADDRESS = "10.77.0.1"


@contextmanager
def create_two_hosts():
    """Yield the command prefix that runs a program on each, with ROS's default discovery."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    names = [f"fisheye{os.getpid()}{letter}" for letter in "ab"]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add eth0 netns {names[0]} type veth peer eth0 netns {names[1]}")
    for number, name in enumerate(names, 1):
        steps = [f"address add 10.77.0.{number}/24 dev eth0", "link set eth0 up", "link set lo up"]
        commands += [f"-n {name} {step}" for step in [*steps, "route add default dev eth0"]]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        discovery = ["env", "ROS_AUTOMATIC_DISCOVERY_RANGE=SUBNET"]
        yield [["ip", "netns", "exec", name, *discovery] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def set_link_state(host, state):
    subprocess.run([*host, "ip", "link", "set", "dev", "eth0", state], check=True)
    if state == "up":  # the route was removed with the link
        subprocess.run([*host, "ip", "route", "replace", "default", "dev", "eth0"], check=True)
