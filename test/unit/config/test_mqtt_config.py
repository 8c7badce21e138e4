import pytest
from support.common import ROOT_DIRECTORY

from fisheye_perception.config.loader import validate_config
from fisheye_perception.config.outputs import MqttConfig
from fisheye_perception.errors import InputError

PASSWORD = "p@ss:w/ö#rd %41"


def parse_config(raw_config):
    return validate_config(MqttConfig, raw_config, directory=ROOT_DIRECTORY)


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("ha.example", ("ha.example", 1883, False, None, None)),
        (" 192.0.2.7:1884 ", ("192.0.2.7", 1884, False, None, None)),
        ("core-mosquitto:8883", ("core-mosquitto", 8883, True, None, None)),
        ("MQTTS://ha.example/", ("ha.example", 8883, True, None, None)),
        ("tcp://[::1]:8883", ("::1", 8883, False, None, None)),
        ("mqtt://me:a/b#@c%21@ha", ("ha", 1883, False, "me", "a/b#@c!")),
        ("mqtt://me:${SECRET}@ha", ("ha", 1883, False, "me", PASSWORD)),
        ("me:${SECRET}@ha", ("ha", 1883, False, "me", PASSWORD)),
        ("${BROKER}", ("ha", 9, True, "me", "hunter2")),
    ],
)
def test_resolve_broker_parses_address_and_repr_hides_login(address, expected, monkeypatch):
    monkeypatch.setenv("SECRET", PASSWORD)
    monkeypatch.setenv("BROKER", "mqtts://me:hunter2@ha:9\r")
    config = parse_config({"broker": address})

    broker = config.resolve_broker()

    assert (broker.host, broker.port, broker.tls, broker.username, broker.password) == expected
    assert "me" not in repr(broker)
    assert address not in repr(config)


@pytest.mark.parametrize(
    ("raw_config", "message"),
    [
        ({"broker": "http://me:hunter2@ha:8123"}, "mqtt://host"),
        ({"broker": "mqtt://me:hunter2"}, "mqtt://host"),
        ({"broker": ""}, "mqtt://host"),
        ({"broker": "ha:70000"}, "1 to 65535"),
        ({"broker": "mqtt://ha", "ca_file": "ca.pem"}, "must start with mqtts://"),
        ({"password": "hunter2"}, "a `username`"),
        ({"username": "me", "password": "${UNSET_SECRET}"}, "UNSET_SECRET is not set"),
        ({"key_file": "client.key"}, "a `cert_file`"),
        ({"ca_file": "absent.pem"}, "ca_file: .*absent.pem: No such file"),
        ({"ca_file": "README.md"}, "no .*certificate"),
        ({"topic_prefix": "site/#"}, r"\+ or #"),
    ],
)
def test_invalid_config_error_names_cause_without_password(raw_config, message):
    with pytest.raises(InputError, match=message) as error_info:
        parse_config({"broker": "ha"} | raw_config).check_environment()

    assert "hunter2" not in str(error_info.value)
