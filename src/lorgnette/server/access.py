"""Who may call the server: the API key, and the origin of a web page."""

import base64
import hashlib
import hmac
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from lorgnette.server.errors import HttpError


class ApiKeys:
    """Keys are compared by their digests, so that the time taken does not reveal their length."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = [_digest(key.encode(errors="surrogateescape")) for key in keys]

    def check(self, headers: Headers) -> None:
        """A server without keys lets everyone in."""
        if not self._digests:
            return
        given = _digest(_given_key(headers.get("authorization", "")))
        # This compares every key, so that the time taken does not reveal which one matched.
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]
        if any(matches):
            return
        challenge = "Bearer"
        if "text/html" in headers.get("accept", ""):
            challenge = 'Basic realm="lorgnette"'  # A browser then asks its user for a password.
        raise HttpError(
            401,
            "The API key is missing or wrong. Send Authorization: Bearer KEY.",
            headers={"WWW-Authenticate": challenge},
        )


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _given_key(authorization: str) -> bytes:
    """Returns b"" if the header holds no key. `Settings` refuses an empty key, so none matches."""
    scheme, _, credentials = authorization.encode("latin-1").partition(b" ")
    if scheme.lower() == b"bearer":
        return credentials.strip()
    if scheme.lower() != b"basic":
        return b""
    # A browser sends the key as the password, after any user name.
    try:
        _, _, password = base64.b64decode(credentials).partition(b":")
    except ValueError:
        return b""
    return password.strip()


def check_origin(headers: Headers, allowed_origins: Sequence[str]) -> None:
    """Refuses a POST from another site's page.

    CORS does not do that: any page may post a form to any address, loopback included, without a
    preflight request.
    """
    origin = headers.get("origin")
    if origin is None or origin in allowed_origins or "*" in allowed_origins:
        return
    if not _is_same_origin(origin, headers):
        raise HttpError(
            403, "Another site's page sent this request. Name that site in --allowed-origins."
        )


def _is_same_origin(origin: str, headers: Headers) -> bool:
    # The browser's own word also holds behind a proxy that rewrites the Host header.
    if headers.get("sec-fetch-site") == "same-origin":
        return True
    try:
        return urlsplit(origin).netloc == headers.get("host")
    except ValueError:
        return False
