"""The room's outputs: history, dashboard, MQTT and BACnet."""

import hashlib
import re
import ssl
from dataclasses import dataclass, field
from ipaddress import IPv4Interface, ip_address
from pathlib import Path
from typing import Annotated, NoReturn, Self
from urllib.parse import unquote

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from fisheye_perception.config.base import BaseConfig, Location, Port, resolve_location
from fisheye_perception.config.secrets import expand_url, expand_variables, get_url_scheme, is_url
from fisheye_perception.config.zones import Label
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.files import read_bytes_limited

DEFAULT_RETENTION_DAYS = 90.0
HISTORY_SUFFIX = ".history.sqlite"
DEFAULT_DASHBOARD_PORT = 8484
MIN_TOKEN_LENGTH = 8
MQTT_PORT = 1883
MQTT_TLS_PORT = 8883
MAX_PEM_BYTES = 4 * 2**20
DEFAULT_BACNET_PORT = 47808
MAX_BACNET_INSTANCE = 4_194_302
NAME_HASH_MODULUS = 10**6
_TLS_BY_SCHEME = {"mqtt": False, "tcp": False, "mqtts": True, "ssl": True, "tls": True}
_BROKER_URL = re.compile(
    r"(?:[^:/]+://)?(?:(?P<user>[^:]*)(?::(?P<password>.*))?@)?"
    r"(?:(?P<host>[\w-]+(?:\.[\w-]+)*\.?)|\[(?P<ipv6>[\w:.%]+)\])(?::(?P<port>[0-9]{1,5}))?/?"
)
_BACNET_ADDRESS = re.compile(r"[0-9.]+(/[0-9.]+)?(:[0-9]{1,5})?")


class HistoryConfig(BaseConfig):
    """The SQLite database of counts."""

    path: str = Field(
        default="",
        validate_default=True,
        description="The database: one per room, on a local disk. Default: `NAME.history.sqlite` "
        "beside `NAME.yaml`.",
    )
    retention_days: float = Field(
        default=DEFAULT_RETENTION_DAYS,
        gt=0,
        le=36500,
        alias="days",
        description="Retention in days: above 0, up to 36500.",
    )
    lowered_from: Annotated[float, Field(gt=0)] | None = Field(
        default=None,
        description="The previous `days`. A lower `days` deletes rows only with this confirmation.",
    )

    @field_validator("path")
    @classmethod
    def _resolve_path(cls, path: str, info: ValidationInfo) -> str:
        if is_url(path):
            raise ValueError("must be a file path, not a URL or a variable")
        stem = (info.context or {}).get("stem", "room")
        return resolve_location(path or stem + HISTORY_SUFFIX, info)


def is_loopback(host: str) -> bool:
    """Return whether a host name or IP address is local, without a DNS lookup."""
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class DashboardConfig(BaseConfig):
    """The dashboard's listening address and access control."""

    address: str = Field(
        default="127.0.0.1",
        description="An IP address of this machine, or `0.0.0.0` for all. Any but a loopback "
        "address requires `token`.",
    )
    port: Port = Field(
        default=DEFAULT_DASHBOARD_PORT,
        description="The TCP port. The node parameter `port` overrides it.",
    )
    token: str | None = Field(
        default=None,
        repr=False,
        description="8 or more characters, or `${NAME}`, which every request then needs. Default: "
        "only images and editing need a token, which each launch generates and prints.",
    )
    allow_remote_images: bool = Field(
        default=False,
        alias="share_pictures",
        description="Let token holders view images from other machines or through a proxy.",
    )

    def resolve_token(self) -> str | None:
        """Return the expanded token, or raise InputError if it is unset or weak. Never log it."""
        if self.token is None:
            return None
        with prefix_errors("dashboard.token"):
            token = expand_variables(self.token).strip()
            # A literal `$NAME` would be an easily guessed token.
            if self.token.startswith("$") and not self.token.startswith("${"):
                raise InputError("write a variable as ${NAME}; a token cannot start with $")
            if len(token) < MIN_TOKEN_LENGTH:
                raise InputError(f"needs {MIN_TOKEN_LENGTH} characters or more")
        return token

    @field_validator("address")
    @classmethod
    def _normalize_address(cls, address: str) -> str:
        try:
            return "127.0.0.1" if address == "localhost" else str(ip_address(address))
        except ValueError:
            raise ValueError(
                "must be one of this machine's IP addresses, without a port, or 0.0.0.0 for all"
            ) from None

    @model_validator(mode="after")
    def _require_token(self) -> Self:
        if not (self.token or is_loopback(self.address)):
            raise ValueError(
                f"other machines can reach {self.address}, so it needs a `token`, such as "
                "${DASHBOARD_TOKEN}"
            )
        return self


def _normalize_topic_prefix(prefix: str) -> str:
    prefix = prefix.rstrip("/")
    if not (re.fullmatch(r"[^+#$][^+#]*", prefix) and prefix.isprintable()):
        raise ValueError("must be a topic with no + or #, and no leading $, as in site/floor2")
    return prefix


TopicPrefix = Annotated[
    str, Field(min_length=1, max_length=200), AfterValidator(_normalize_topic_prefix)
]


@dataclass(frozen=True)
class Broker:
    """An MQTT endpoint with its credentials, which `str` and `repr` omit."""

    host: str
    port: int
    tls: bool
    username: str | None = field(repr=False)
    password: str | None = field(repr=False)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class MqttConfig(BaseConfig):
    """The MQTT broker, its credentials and the topic prefixes."""

    broker: str = Field(
        repr=False,
        max_length=2000,
        description="`mqtt://host[:1883]`, or `mqtts://host[:8883]` for TLS. Without a scheme, TLS "
        "is used if the port is 8883 or a certificate is given.",
        examples=["mqtt://homeassistant.local"],
    )
    username: str | None = Field(
        default=None,
        description="May also be given in `broker`, percent-encoded, as `user:password@host`.",
    )
    password: str | None = Field(
        default=None, repr=False, description="Text or `${NAME}`. Sent unencrypted without TLS."
    )
    ca_file: Location | None = Field(
        default=None,
        description="PEM certificates to trust instead of the system's; may be self-signed.",
    )
    cert_file: Location | None = Field(default=None, description="A PEM client certificate.")
    key_file: Location | None = Field(
        default=None, description="Its key, without a passphrase. Default: read from `cert_file`."
    )
    verify: bool = Field(
        default=True,
        description="`false` accepts any certificate, so an impostor can read the password.",
    )
    topic_prefix: TopicPrefix = Field(
        default="fisheye", description="Topics are under `PREFIX/ROOM/`."
    )
    discovery: bool = Field(default=True, description="Publish Home Assistant discovery messages.")
    discovery_prefix: TopicPrefix = Field(
        default="homeassistant", description="Must match Home Assistant's setting."
    )

    def check_environment(self) -> None:
        """Raise InputError if a variable is unset or a certificate file is unusable."""
        if self.resolve_broker().tls:
            self.create_tls_context()

    def resolve_broker(self) -> Broker:
        """Return the endpoint and the credentials, with variables expanded."""
        with prefix_errors("mqtt"):
            username = self.username and expand_variables(self.username)
            password = self.password and expand_variables(self.password)
            # expand_url percent-encodes credentials only after a scheme separator.
            separator = "://" if "@" in self.broker and "://" not in self.broker else ""
            url = expand_url(separator + self.broker).removeprefix(separator)
            try:
                return self._parse_broker(url, username, password)
            except ValueError as error:
                raise InputError(str(error)) from None

    def create_tls_context(self) -> ssl.SSLContext:
        """Read the certificate files anew, so that a renewal needs no restart."""
        ca_path, cert_path, key_path = map(self._resolve_file, ("ca_file", "cert_file", "key_file"))
        try:
            context = ssl.create_default_context(cafile=ca_path)
        except OSError:
            raise InputError(f"mqtt.ca_file: {ca_path} contains no PEM certificate") from None
        # Python 3.13 rejects an authority without a key usage, as Mosquitto's recipe makes it.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if not self.verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        if cert_path:
            try:
                context.load_cert_chain(cert_path, key_path, password=_reject_passphrase)
            except OSError:
                raise InputError(
                    "mqtt: `cert_file` and `key_file` must be a PEM certificate and its own key"
                ) from None
        return context

    def _resolve_file(self, key: str) -> str | None:
        if not (path := getattr(self, key)):
            return None
        with prefix_errors(f"mqtt.{key}"):
            read_bytes_limited(Path(expand_variables(path)), MAX_PEM_BYTES)
        return expand_variables(path)

    def _parse_broker(self, url: str, username: str | None, password: str | None) -> Broker:
        """Errors quote nothing, because a mistyped URL may contain a password anywhere."""
        url = url.strip()
        scheme = get_url_scheme(url)
        match = _BROKER_URL.fullmatch(url)
        if not match or ("://" in url and scheme not in _TLS_BY_SCHEME):
            raise ValueError("`broker` must be like mqtt://host, mqtts://host or host:1883")
        port = int(match["port"]) if match["port"] else None
        if port is not None and not 0 < port < 2**16:
            raise ValueError("the port in `broker` must be from 1 to 65535")
        has_certificates = bool(self.ca_file or self.cert_file)
        tls = _TLS_BY_SCHEME[scheme] if scheme else has_certificates or port == MQTT_TLS_PORT
        if has_certificates and not tls:
            raise ValueError("certificates are for TLS, so `broker` must start with mqtts://")
        username = username or unquote(match["user"] or "") or None
        password = password or unquote(match["password"] or "") or None
        if password and not username:
            raise ValueError("a `password` needs a `username`")
        port = port or (MQTT_TLS_PORT if tls else MQTT_PORT)
        return Broker(match["host"] or match["ipv6"], port, tls, username, password)

    @model_validator(mode="after")
    def _validate_broker(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("a `key_file` needs a `cert_file`")
        if "${" not in self.broker:
            self._parse_broker(self.broker, self.username, self.password)
        return self


def _reject_passphrase() -> NoReturn:
    """Without this callback, OpenSSL would prompt on the terminal."""
    raise InputError("mqtt.key_file: has a passphrase; remove it with `openssl pkey`")


def hash_name(name: str) -> int:
    """Hash a name to six digits. Installed controllers depend on the result: never change it."""
    return int(hashlib.sha256(name.encode()).hexdigest(), 16) % NAME_HASH_MODULUS


class BacnetConfig(BaseConfig):
    """The BACnet/IP device that exposes the room's counts."""

    address: str = Field(
        description="An IPv4 address of this machine, as `IP[/prefix][:port]`. The routing table "
        "supplies a missing prefix length.",
        examples=["192.0.2.5/24"],
    )
    port: Port = Field(
        default=DEFAULT_BACNET_PORT, description="The UDP port. Each room needs its own."
    )
    device: Annotated[int, Field(ge=0, le=MAX_BACNET_INSTANCE)] | None = Field(
        default=None,
        description="The device instance, 0 to 4194302, unique in the BACnet network. Default: "
        "derived from the room's name.",
    )
    name: Label | None = Field(
        default=None, description="The unique device name. Default: the room's."
    )

    @property
    def interface(self) -> IPv4Interface | None:
        """The address with its subnet, or None if `address` has no prefix length."""
        host = self.address.strip().partition(":")[0]
        return IPv4Interface(host) if "/" in host else None

    @property
    def endpoint(self) -> tuple[str, int]:
        """The IP address and the UDP port."""
        host, _, port = self.address.strip().partition(":")
        return host.partition("/")[0], int(port or self.port)

    def get_device_instance(self, room_name: str) -> int:
        """Return `device`, or the default instance number for this room."""
        return NAME_HASH_MODULUS + hash_name(room_name) if self.device is None else self.device

    @model_validator(mode="after")
    def _validate_endpoint(self) -> Self:
        try:
            ip, port = self.endpoint
            is_valid = _is_host_address(self.interface or IPv4Interface(ip))
        except ValueError:
            is_valid = False
        if not (is_valid and _BACNET_ADDRESS.fullmatch(self.address.strip())):
            raise ValueError(
                "`address` must be this machine's IPv4 address as `ip address` shows it, such as "
                "192.0.2.5/24"
            )
        if not 0 < port < 2**16 or ("port" in self.model_fields_set and port != self.port):
            raise ValueError("give one port, from 1 to 65535, in `address` or in `port`")
        return self


def _is_host_address(interface: IPv4Interface) -> bool:
    ip, subnet = interface.ip, interface.network
    if subnet.prefixlen < 31 and ip in (subnet.network_address, subnet.broadcast_address):
        return False
    return not (ip.is_unspecified or ip.is_multicast or ip.is_reserved)
