"""Who may call the server: the API key, and the origin of a web page."""

import base64
import hashlib
import hmac
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response

from lorgnette.server.errors import HttpError

# Only some browsers show the realm in their dialog.
_BROWSERS_CHALLENGE = 'Basic realm="lorgnette: enter the API key as the password"'
_BROWSERS_REFUSAL = """This server needs its API key, which whoever runs it can give you.

Reload this page, and enter the key in the browser's dialog, as the password or as the user name.
The other box may stay empty.
"""


class _RefusedVisit(HttpError):
    """A browser shows this to a person who closes its dialog, so it is plain text."""

    def response(self) -> Response:
        return PlainTextResponse(self.message, self.status, self.headers)


class ApiKeys:
    """Keys are compared by their digests, so that the time taken does not reveal their length."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = [_digest(key.encode(errors="surrogateescape")) for key in keys]

    def check(self, headers: Headers) -> None:
        """A server without keys lets everyone in."""
        if not self._digests:
            return
        given = map(_digest, _given_keys(headers.get("authorization", "")))
        # This compares every key, so that the time taken does not reveal which one matched.
        matches = [hmac.compare_digest(one, digest) for one in given for digest in self._digests]
        if any(matches):
            return
        challenge = "Bearer"
        if "text/html" in headers.get("accept", ""):
            challenge = _BROWSERS_CHALLENGE  # A browser then asks its user for a password.
            # Some programs accept HTML too, but only a browser that opens a page sends this.
            if "upgrade-insecure-requests" in headers:
                raise _RefusedVisit(401, _BROWSERS_REFUSAL, headers={"WWW-Authenticate": challenge})
        raise HttpError(
            401,
            "The API key is missing or wrong. Send Authorization: Bearer KEY.",
            headers={"WWW-Authenticate": challenge},
        )


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _given_keys(authorization: str) -> list[bytes]:
    """What in the header may be a key. `Settings` refuses an empty key, so b"" matches none."""
    scheme, _, credentials = authorization.encode("latin-1").partition(b" ")
    if scheme.lower() == b"bearer":
        return [credentials.strip()]
    if scheme.lower() != b"basic":
        return []
    try:
        name_and_password = base64.b64decode(credentials)
    except ValueError:
        return []
    # A browser's dialog has two boxes and does not say which takes the key, so either does. A key
    # may hold colons, so the name ends at the first for one guess, and at the last for the other.
    _, _, password = name_and_password.partition(b":")
    name, _, _ = name_and_password.rpartition(b":")
    return [password.strip(), name.strip()]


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
