"""Certificate verification for `rtsps` and `https` cameras."""

import os
import socket
import ssl
from pathlib import Path
from urllib.parse import urlsplit

from fisheye_perception.config.secrets import expand_variables
from fisheye_perception.errors import InputError

# PyAV's GnuTLS searches only the path of the distribution that built it.
_DEBIAN_CA_FILE = "/etc/ssl/certs/ca-certificates.crt"
_DEFAULT_PORTS = {"rtsps": 322, "https": 443}


def resolve_ca_file(ca_file: str | None) -> str | None:
    """Return the expanded `ca_file`, or else the system's. Raise InputError if it is unusable."""
    if not ca_file:
        paths = os.getenv("SSL_CERT_FILE"), _DEBIAN_CA_FILE, ssl.get_default_verify_paths().cafile
        return next((path for path in paths if path and Path(path).is_file()), None)
    path = expand_variables(ca_file)
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        cause = "contains no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise InputError(f"`ca_file` {path}: {cause}") from None
    return path


def check_certificate(url: str, name: str, ca_file: str | None, timeout: float) -> None:
    """Raise InputError if the server's certificate is rejected. FFmpeg says only "I/O error"."""
    context = ssl.create_default_context(cafile=ca_file)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # GnuTLS does not apply those rules
    try:
        parts = urlsplit(url)
        if parts.scheme in _DEFAULT_PORTS:
            address = parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme]
            with socket.create_connection(address, timeout) as connection:
                context.wrap_socket(connection, server_hostname=parts.hostname).close()
    except ssl.SSLCertVerificationError as error:
        raise InputError(
            f"{name}: its TLS certificate is not trusted: {error.verify_message.rstrip('.')}; set "
            "the camera's `ca_file` and use the certificate's host name, or set `verify: false`"
        ) from None
    except (OSError, ValueError):
        return  # the certificate is not the cause
