"""Access control: no cross-site requests, and a token for anything but local counts."""

import hmac
from contextlib import suppress
from hashlib import sha256
from urllib.parse import urlsplit

from werkzeug import Request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Forbidden, Unauthorized

from fisheye_perception.config.outputs import DashboardConfig, is_loopback

_PROXY_HEADERS = ("Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP")
_PAGE_TOKEN_HEADER = "X-Session-Token"  # leaves Authorization to a Basic login, such as a proxy's
_BASIC_CHALLENGE = WWWAuthenticate(
    "basic", {"realm": "The password is the token", "charset": "UTF-8"}
)


class AccessPolicy:
    """A configured token protects every request; otherwise `session_token`, images and edits.

    A token travels in a header, because a cookie would go to every port.
    """

    def __init__(self, config: DashboardConfig, session_token: str) -> None:
        configured_token = config.resolve_token()
        token = configured_token or session_token
        self._has_configured_token = bool(configured_token)
        self._digest = sha256(token.encode(errors="surrogateescape")).digest() if token else b""
        self._allow_remote_images = config.allow_remote_images

    def authorize_request(self, request: Request) -> None:
        """Raise Forbidden or Unauthorized unless the request may be served."""
        if _is_cross_site(request):
            raise Forbidden("cross-site requests to the dashboard are not allowed")
        if not self._has_configured_token:
            # With DNS rebinding, any site can resolve to 127.0.0.1 and become the same origin.
            if not _is_local(request):
                raise Forbidden(
                    "open the dashboard as 127.0.0.1 or localhost; any other host name, or a "
                    "proxy, requires `dashboard.token` in the room file"
                )
        elif not self.has_token(request):
            raise Unauthorized(
                "send `dashboard.token` as a Bearer token, or as the password of any user name",
                www_authenticate=_BASIC_CHALLENGE,
            )

    def require_token(self, request: Request) -> None:
        """Raise Unauthorized without the token, since any user, or a proxy, can appear local."""
        if not self.has_token(request):
            raise Unauthorized(
                "images and editing need a token: open the address that the launch printed, "
                "which ends in `#token=…`",
                www_authenticate=WWWAuthenticate("bearer", {"realm": "dashboard"}),
            )

    def authorize_images(self, request: Request) -> None:
        """Raise Unauthorized or Forbidden unless images may be sent."""
        self.require_token(request)
        if not (self._allow_remote_images or _is_local(request)):
            raise Forbidden(
                "images are only served to the room's own machine, unless the room file's "
                "`dashboard` has `share_pictures: true`"
            )

    def has_token(self, request: Request) -> bool:
        """Return whether the request carries the token."""
        tokens = _get_token(request), request.headers.get(_PAGE_TOKEN_HEADER, "").encode("latin-1")
        return any(hmac.compare_digest(sha256(token).digest(), self._digest) for token in tokens)


def _is_local(request: Request) -> bool:
    try:
        host = urlsplit("//" + request.headers.get("Host", "")).hostname or ""
    except ValueError:
        return False
    is_proxied = any(name in request.headers for name in _PROXY_HEADERS)
    return is_loopback(host) and is_loopback(request.remote_addr or "") and not is_proxied


def _is_cross_site(request: Request) -> bool:
    headers = request.headers
    if fetch_site := headers.get("Sec-Fetch-Site"):
        is_navigation = request.method == "GET" and headers.get("Sec-Fetch-Dest") == "document"
        is_link_to_index = is_navigation and request.path == "/"
        return fetch_site not in ("same-origin", "none") and not is_link_to_index
    # Browsers send Sec-Fetch-Site only to localhost and over HTTPS. Elsewhere a script's request
    # has an Origin, and the response headers prevent embedding as an image, script or frame.
    return "Origin" in headers and headers["Origin"].partition("://")[2] != headers.get("Host")


def _get_token(request: Request) -> bytes:
    # Werkzeug parses a Bearer token that contains `=` as parameters, and does not decode UTF-8.
    scheme, _, token = request.headers.get("Authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"bearer":
        return token.strip()
    with suppress(ValueError):  # credentials that are not ASCII
        if (credentials := request.authorization) and credentials.type == "basic":
            return (credentials.password or "").strip().encode()
    return b""
