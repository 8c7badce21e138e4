import pytest

from fisheye_perception.config.loader import validate_config
from fisheye_perception.config.outputs import BacnetConfig
from fisheye_perception.errors import InputError


def parse_config(address="192.0.2.5/24", **fields):
    return validate_config(BacnetConfig, {"address": address, **fields})


@pytest.mark.parametrize(
    ("address", "fields", "endpoint"),
    [
        ("192.0.2.5/24", {}, ("192.0.2.5", 47808)),
        (" 192.0.2.5 ", {"port": "47809"}, ("192.0.2.5", 47809)),
        ("192.0.2.5/255.255.255.0:47810", {}, ("192.0.2.5", 47810)),
    ],
)
def test_endpoint_is_parsed_from_address_and_port(address, fields, endpoint):
    assert parse_config(address, **fields).endpoint == endpoint


@pytest.mark.parametrize(
    "address", ["eth0", "0.0.0.0", "192.0.2.0/24", "192.0.2.255/24", "192.0.2.5/33", "::1"]
)
def test_address_that_is_not_an_ipv4_host_is_rejected(address):
    with pytest.raises(InputError, match="IPv4 address"):
        parse_config(address)


def test_conflicting_ports_are_rejected():
    with pytest.raises(InputError, match="one port"):
        parse_config("192.0.2.5:1", port=47808)


def test_default_device_instance_is_stable():
    assert parse_config().get_device_instance("lab") == 1363831  # controllers are wired to it


def test_default_device_instances_differ_between_rooms():
    assert len({parse_config().get_device_instance(f"room_{n}") for n in range(100)}) == 100


def test_device_instance_zero_overrides_default():
    assert parse_config(device=0).get_device_instance("lab") == 0
