"""Which hosts an image may be downloaded from."""

from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from lorgnette.core import checks
from lorgnette.core.errors import InputError

_NAT64, _UNICAST = IPv6Network("64:ff9b::/96"), IPv6Network("2000::/3")
# Python calls these global in some or all versions. The single address is Azure's host agent.
_SPECIAL = [
    ip_network(each)
    for each in ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16", "2001::/23", "3fff::/20")
]


def is_public(address: IPv4Address | IPv6Address) -> bool:
    """An IPv6 address that carries an IPv4 one is judged by that."""
    if isinstance(address, IPv6Address):
        carried = (
            IPv4Address(address.packed[-4:])
            if address in _NAT64
            else address.ipv4_mapped or address.sixtofour
        )
        if carried is not None:
            return is_public(carried)
        if address not in _UNICAST:
            return False
    return (
        address.is_global
        and not address.is_multicast
        and not any(address in each for each in _SPECIAL)
    )


class Hosts:
    """`allowed` holds names, addresses and ranges. If it has any, nothing else passes."""

    def __init__(self, allowed: Iterable[str] = (), *, remote: bool = False) -> None:
        self.remote = remote
        self._names: set[str] = set()
        self._ranges: list[IPv4Network | IPv6Network] = []
        for each in allowed:
            try:
                self._ranges.append(ip_network(each.strip("[]"), strict=False))
            except ValueError:
                if not (name := host_name(each)) or ":" in name:
                    raise InputError(
                        f"allowed_media_domains has {checks.show(each)}. "
                        "Give a host name, an IP address or a CIDR range, with no scheme, port or wildcard."
                    ) from None
                self._names.add(name)

    def trusts(self, host: str) -> bool:
        """Whether `host` may have any address. Refuses one that no address could save, so it is never looked up."""
        if host in self._names or not (self._names or self._ranges or self.remote):
            return True
        if self._names and not self._ranges:
            raise _unlisted(host)
        return False

    def check(self, host: str, addresses: Iterable[str]) -> None:
        if self.trusts(host):
            return
        for address in map(ip_address, addresses):
            plain = getattr(address, "ipv4_mapped", None) or address
            if self._ranges and not any(plain in each for each in self._ranges):
                raise _unlisted(host)
            if not self._ranges and not is_public(address):
                raise InputError(
                    f"The host {checks.show(host[:60])} has an address that is not public. "
                    "Send the image as a data: URL, or add the host to allowed_media_domains."
                )


def host_name(host: str) -> str:
    """As DNS spells it, or empty if it is no name or address."""
    with suppress(UnicodeError):
        name = host.encode("idna").decode().lower() if len(host) <= 254 else ""
        if all(each.isalnum() or each in "._-:" for each in name):
            return name
    return ""


def _unlisted(host: str) -> InputError:
    return InputError(
        f"The host {checks.show(host[:60])} is not in allowed_media_domains. Use one that is."
    )
