"""Downloads of images, in which each redirect is checked like the URL itself."""

import ssl
import string
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, urljoin, urlsplit

import httpcore

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.inputs.media.hosts import AllowedHosts, normalized_host
from lorgnette.inputs.media.network import Deadline, PinnedBackend, look_up
from lorgnette.inputs.media.proxies import proxy_for
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.inputs.policy import CallerPolicy

_OK = 200
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_HEADERS = [("User-Agent", "lorgnette"), ("Accept-Encoding", "identity"), ("Connection", "close")]
_UNESCAPED_IN_TARGET = "%/:=&?~+!$,;'@()*[]"
_LONGEST_CAUSE = 80
_LONGEST_CERTIFICATE_CAUSE = 60


class _Destination(NamedTuple):
    host: str  # as the resolver takes it
    authority: str  # as the Host header gives it
    url: httpcore.URL


class Downloader:
    """Downloads the images of one request into its scope, one at a time."""

    def __init__(
        self, hosts: AllowedHosts, limits: Limits, policy: CallerPolicy, scope: RequestScope
    ) -> None:
        self._hosts = hosts
        self._limits = limits
        self._policy = policy
        self._scope = scope
        self._most_bytes = limits.download_bytes  # in the whole scope
        if policy.may_download_per_prompt:
            self._most_bytes += scope.downloaded_bytes

    def download(self, url: str) -> Path:
        seconds = self._limits.download_seconds
        deadline = Deadline(seconds, self._scope)
        try:
            return self._follow_redirects(url, deadline)
        except (OSError, httpcore.ProtocolError, httpcore.ProxyError) as error:
            self._scope.check()
            # The query is left out, because that of a signed URL is a secret.
            shown = checks.show(url.partition("?")[0])
            if deadline.has_passed:
                raise InputError(
                    f"Downloading {shown} took over {seconds:g} s (limits.download_seconds). "
                    "Fetch it first and pass the image."
                ) from None
            raise InputError(f"Cannot download {shown}: {_cause(error)}. Check the URL.") from None

    def _follow_redirects(self, url: str, deadline: Deadline) -> Path:
        for _ in range(self._limits.redirects + 1):
            with self._get(_parse_url(url), deadline) as response:
                if response.status == _OK:
                    return self._save(response)
                location = _header(response, b"location")
                if response.status not in _REDIRECT_STATUSES or location is None:
                    raise OSError(f"the server answered {response.status}")
                # Some servers send a path's UTF-8 unescaped. Latin-1 gives those bytes back.
                location = quote(location, safe=string.punctuation, encoding="latin-1")
                url = urljoin(url, location)
        raise OSError(f"it redirects more than {self._limits.redirects} times (limits.redirects)")

    @contextmanager
    def _get(self, destination: _Destination, deadline: Deadline) -> Iterator[httpcore.Response]:
        """Sends one request on a connection of its own. httpcore never follows a redirect."""
        self._hosts.check_name(destination.host)
        checked_addresses = None
        proxy = None
        if not self._hosts.allows_any_address(destination.host):
            # No proxy is used here, because it would look the host up again.
            checked_addresses = look_up(destination.host, deadline)
            self._hosts.check(destination.host, checked_addresses)
        elif self._policy.may_use_proxy:
            proxy = proxy_for(destination.url.scheme.decode(), destination.authority)

        pool = httpcore.ConnectionPool(
            network_backend=PinnedBackend(checked_addresses, deadline),
            proxy=proxy,
            # The backend has its own context. This empty one keeps httpcore from loading another.
            ssl_context=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        )
        headers = [("Host", destination.authority), *_HEADERS]
        with pool, pool.stream("GET", destination.url, headers=headers) as response:
            yield response

    def _save(self, response: httpcore.Response) -> Path:
        self._check_room(_announced_size(response))
        with self._scope.new_file() as file:
            try:
                for chunk in response.iter_stream():
                    self._check_room(len(chunk))
                    self._scope.downloaded_bytes += len(chunk)
                    file.write(chunk)
            except httpcore.RemoteProtocolError:
                raise OSError("the connection ended before the image did") from None
        return Path(file.name)

    def _check_room(self, size: int) -> None:
        if self._scope.downloaded_bytes + size > self._most_bytes:
            raise InputError(
                f"One request may download {self._limits.download_bytes:,} bytes "
                "(limits.download_bytes). Pass smaller images."
            )


def _parse_url(url: str) -> _Destination:
    """httpcore is given the parts rather than the text, so it cannot read another host in it."""
    parts = urlsplit(url)
    host = normalized_host(parts.hostname or "")
    # Parsers disagree on where a user name ends, which is how lists of hosts get bypassed.
    if parts.scheme not in ("http", "https") or not host or "@" in parts.netloc:
        raise InputError(
            "An image's URL, and each redirect, must be http(s), with a host and no user name."
        )
    if parts.port == 0:
        raise OSError("its port is 0")  # httpcore would use the scheme's default port instead.
    url_host = f"[{host}]" if ":" in host else host
    authority = url_host
    if parts.port is not None:
        authority += f":{parts.port}"
    target = parts.path or "/"
    if parts.query:
        target += f"?{parts.query}"
    target = quote(target, safe=_UNESCAPED_IN_TARGET)
    parsed = httpcore.URL(scheme=parts.scheme, host=url_host, port=parts.port, target=target)
    return _Destination(host, authority, parsed)


def _header(response: httpcore.Response, lowercase_name: bytes) -> str | None:
    for name, value in response.headers:
        if name.lower() == lowercase_name:
            return value.decode("latin-1")
    return None


def _announced_size(response: httpcore.Response) -> int:
    """Returns the body's size in bytes, or 0 if the headers do not give it."""
    if _header(response, b"transfer-encoding") is not None:
        return 0  # It takes precedence over any Content-Length.
    return int(_header(response, b"content-length") or 0)


def _cause(error: Exception) -> str:
    """Says why a download failed, without repeating a path of ours or text from the peer."""
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = error.verify_message[:_LONGEST_CERTIFICATE_CAUSE]
        return f"its certificate is not trusted ({reason})"
    if isinstance(error, httpcore.ProxyError):
        status = str(error).partition(" ")[0]  # The proxy's own words follow it.
        return f"the proxy answered {status}"
    if isinstance(error, httpcore.ProtocolError):
        return "the answer is cut short or is not HTTP"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror[:_LONGEST_CAUSE]
    return str(error)[:_LONGEST_CAUSE]
