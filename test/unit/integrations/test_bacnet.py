import sys
from ipaddress import IPv4Address
from itertools import count

import pytest
from support.outputs import SPECIAL_NAMES, make_readings

from fisheye_perception.config.outputs import BacnetConfig, hash_name
from fisheye_perception.errors import InputError
from fisheye_perception.faults import FaultCode
from fisheye_perception.integrations import bacnet


@pytest.fixture(autouse=True)
def fake_network(monkeypatch, tmp_path):
    """A machine with 192.0.2.5/23, on which nothing is really bound."""

    def try_bind(ip, _port):
        return None if ip in ("192.0.2.5", "192.0.3.255") else OSError()

    def format_route(*addresses):
        network, gateway, mask = (
            f"{int.from_bytes(IPv4Address(ip).packed, sys.byteorder):08X}" for ip in addresses
        )
        return f"eth0\t{network}\t{gateway}\t0001\t0\t0\t0\t{mask}\t0\t0\t0"

    routes = [
        format_route("0.0.0.0", "192.0.2.1", "0.0.0.0"),
        format_route("192.0.2.0", "0.0.0.0", "255.255.254.0"),
        format_route("198.51.100.0", "0.0.0.0", "255.255.255.0"),
    ]
    (tmp_path / "route").write_text("\n".join(["Iface", *routes]))
    monkeypatch.setattr(bacnet, "_try_bind", try_bind)
    monkeypatch.setattr(bacnet, "ROUTING_TABLE_PATH", tmp_path / "route")


def test_missing_prefix_length_comes_from_routing_table():
    assert str(bacnet.get_local_interface(BacnetConfig(address="192.0.2.5"))) == "192.0.2.5/23"


@pytest.mark.parametrize(
    ("address", "message"), [("192.0.2.6/23", "has no address"), ("192.0.2.5/24", "wrong prefix")]
)
def test_address_that_machine_lacks_is_rejected(address, message):
    with pytest.raises(InputError, match=message):
        bacnet.get_local_interface(BacnetConfig(address=address))


def test_zone_points_have_documented_instances():
    points, _ = bacnet.build_points(make_readings(1, {"desk": 1}))

    assert points["analog-input", 1877367].name == "Zone desk count"
    assert points["binary-input", 1877367].name == "Zone desk occupied"
    assert points["binary-input", 2877367].name == "Zone desk over capacity"


def test_object_id_is_independent_of_other_zones(rng):
    names_by_id = {}
    for _ in range(50):
        names = rng.permutation(SPECIAL_NAMES)[: rng.integers(1, len(SPECIAL_NAMES))].tolist()

        points, faults = bacnet.build_points(make_readings(1, dict.fromkeys(names, 1), lines=names))

        assert (len(points), faults) == (4 + 5 * len(names), [])
        for object_id, point in points.items():
            assert names_by_id.setdefault(object_id, point.name) == point.name
    assert len(set(names_by_id.values())) == len(names_by_id)


def test_hash_collision_omits_both_zones_and_reports_fault():
    names_by_hash = {}
    name = next(n for n in map(str, count()) if names_by_hash.setdefault(hash_name(n), n) != n)
    zones = {name: 1, names_by_hash[hash_name(name)]: 0, "desk": 1}

    points, [fault] = bacnet.build_points(make_readings(1, zones))

    assert {point.name.split()[1] for (_, n), point in points.items() if n > 2} == {"desk"}
    assert fault.code == FaultCode.OUTPUT_CONFLICT
    assert name in fault.message
