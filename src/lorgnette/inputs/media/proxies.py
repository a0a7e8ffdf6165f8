"""The proxy that the environment names for a URL, found as urllib finds it."""

import urllib.request
from urllib.parse import unquote, urlsplit

import httpcore

_DEFAULT_PORTS = {"http": 80, "https": 443}


def proxy_for(scheme: str, authority: str) -> httpcore.Proxy | None:
    """Heeds http_proxy, https_proxy and no_proxy. `authority` is a URL's host with any port."""
    setting = urllib.request.getproxies().get(scheme)
    if not setting or urllib.request.proxy_bypass(authority):
        return None

    proxy_scheme, separator, rest = setting.partition("://")
    if not separator:
        proxy_scheme = scheme
        rest = setting
    # The credentials are split off first, because a password may hold a slash.
    credentials, _, location = rest.rpartition("@")
    user, _, password = credentials.partition(":")
    auth = None
    if user and password:
        auth = (unquote(user).encode(), unquote(password).encode())
    return httpcore.Proxy(_proxy_url(scheme, proxy_scheme.lower(), location), auth=auth)


def _proxy_url(scheme: str, proxy_scheme: str, location: str) -> httpcore.URL:
    # The setting is not repeated, since it may hold a password.
    invalid = OSError(f"{scheme}_proxy is not the URL of an HTTP proxy")
    try:
        parts = urlsplit("//" + unquote(location))
        host = (parts.hostname or "").encode("idna")
        port = parts.port
    except ValueError:
        raise invalid from None

    if scheme == "https":
        # Whichever scheme the setting has, urllib asks for a tunnel in plain HTTP, and by default
        # at port 443. Settings that work for it must work here.
        proxy_scheme = "http"
        port = port or _DEFAULT_PORTS["https"]
    if not host or proxy_scheme not in _DEFAULT_PORTS:
        raise invalid
    return httpcore.URL(scheme=proxy_scheme, host=host, port=port, target="/")
