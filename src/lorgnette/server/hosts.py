"""Keeps web pages from reaching a server on their visitor's machine by DNS rebinding.

A site can point its own name at 127.0.0.1 once its page has loaded. The browser then takes the
server for that site, so the page's requests are same-origin, and only their Host header gives them
away. Such a page may set nearly any header, `X-Forwarded-For` and `User-Agent` among them. It
cannot set `Host`, `Origin` or one that starts with `Sec-`.
"""

import ipaddress
import re
import socket
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.types import Scope

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.server.errors import HttpError
from lorgnette.server.settings import Settings

_NAME_OR_PATTERN = re.compile(r"\*|(\*\.)?[\w.-]+", re.ASCII)
_NAME_AND_PORT = re.compile(r"(?P<name>.*):(?P<port>\d*)")
_FORWARDING_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_HTTP_PORT = 80


def check_allowed_hosts(settings: Settings) -> None:
    for name in settings.allowed_hosts:
        if not _NAME_OR_PATTERN.fullmatch(name) and _address(name) is None:
            raise InputError(
                f"--allowed-hosts takes names without a scheme or a port, got {checks.show(name)}. "
                "Write them like ocr.example.com or '*.example.com'."
            )


class HostNames:
    """The names by which a browser may reach the server."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        names = ["localhost", "*.localhost", socket.gethostname(), *settings.allowed_hosts]
        if settings.host:
            names.append(settings.host)
        self._patterns = list(map(_normalized, names))

    def check(self, scope: Scope, headers: Headers) -> None:
        # This is the server's end of the connection. Under Ray Serve, it is that of Ray's proxy.
        local_address, local_port = scope.get("server") or ("", None)
        if not self._applies(local_address) or not _is_from_browser(scope["method"], headers):
            return
        name, port = _split_host(headers.get("host", ""))
        if self._is_ours(name) or self._is_from_allowed_site(headers):
            return
        if _used_https(headers) or _came_through_proxy(headers, port, local_port):
            return
        raise HttpError(
            403,
            f"A browser asked for the host {checks.show(name)}, which is not this server's name. "
            "Use localhost, or name that host in --allowed-hosts.",
        )

    def _applies(self, local_address: str) -> bool:
        if self._settings.allowed_hosts:
            return True
        # A browser keeps a key for the name at which it was typed, so another name's page lacks it.
        if self._settings.api_key:
            return False
        address = _address(local_address)
        return address is not None and address.is_loopback

    def _is_ours(self, name: str) -> bool:
        if _address(name) is not None:
            return True  # An address is not looked up, so nobody can point it elsewhere.
        return any(fnmatchcase(name, pattern) for pattern in self._patterns)

    def _is_from_allowed_site(self, headers: Headers) -> bool:
        allowed_origins = self._settings.allowed_origins
        return "*" in allowed_origins or headers.get("origin") in allowed_origins


def _is_from_browser(method: str, headers: Headers) -> bool:
    if "origin" in headers:
        return True
    if method not in ("GET", "HEAD"):
        return False  # With any other method, a browser sends Origin.
    # A page may change Accept-Language, but it cannot take the header away.
    if "accept-language" in headers:
        return True
    agent = headers.get("user-agent", "")
    return agent.startswith("Mozilla/") and "PowerShell/" not in agent


def _used_https(headers: Headers) -> bool:
    """Rebinding fails over https, because the server has no certificate for the site's name."""
    host = headers.get("host")
    origin = headers.get("origin")
    if origin == f"http://{host}":
        return False
    # A browser sends Sec-Fetch-* only over https and to localhost. Node's fetch sends the mode too,
    # and would otherwise be taken for a browser by its Accept-Language.
    has_fetch_metadata = "sec-fetch-mode" in headers or "sec-fetch-site" in headers
    return has_fetch_metadata or origin == f"https://{host}"


def _came_through_proxy(headers: Headers, port: str | None, local_port: int | None) -> bool:
    """A proxy's headers prove nothing alone, but a Host without a port does.

    A browser that connects to the server itself must name the server's port, unless that is 80.
    Another port is no proof, because `ssh -L` brings a server to any port of the visitor's machine.
    """
    if port is not None or local_port == _HTTP_PORT:
        return False
    return any(name in headers for name in _FORWARDING_HEADERS)


def _split_host(host: str) -> tuple[str, str | None]:
    match = _NAME_AND_PORT.fullmatch(host)
    if match is None:
        return _normalized(host), None
    return _normalized(match["name"]), match["port"]


def _normalized(name: str) -> str:
    return name.lower().removesuffix(".")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv6Address):
        return address.ipv4_mapped or address
    return address
