"""Which hosts an image may be downloaded from."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.inputs.policy import CallerPolicy

_LONGEST_HOST_NAME = 254  # with its final dot
_LONGEST_SHOWN_HOST = 60
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# These are not public, although some or all versions of Python call them global.
_RESERVED = (
    ip_network("192.0.0.0/24"),  # IETF protocol assignments
    ip_network("192.88.99.0/24"),  # 6to4 relays
    ip_network("168.63.129.16"),  # Azure's host agent
    ip_network("2001::/23"),  # IETF protocol assignments, such as Teredo
    ip_network("3fff::/20"),  # documentation
)


class AllowedHosts:
    """`allowed` holds names, addresses and ranges. If it holds any, nothing else passes."""

    def __init__(self, allowed: Iterable[str], policy: CallerPolicy) -> None:
        self._policy = policy
        self._names: set[str] = set()
        self._ranges: list[IPv4Network | IPv6Network] = []
        for entry in allowed:
            try:
                self._ranges.append(ip_network(entry.strip("[]"), strict=False))
            except ValueError:
                self._names.add(_listed_name(entry))

    def check_name(self, host: str) -> None:
        """Refuses a host that no address could let pass, so that it is never looked up."""
        if self._names and not self._ranges and host not in self._names:
            raise _unlisted(host)

    def allows_any_address(self, host: str) -> bool:
        """Whether `host` passes by its name alone. If not, its addresses must be checked."""
        if self._names or self._ranges:
            return host in self._names
        return self._policy.may_reach_private_hosts

    def check(self, host: str, addresses: Iterable[str]) -> None:
        """Refuses a host unless every one of its addresses is allowed."""
        self.check_name(host)
        if self.allows_any_address(host):
            return
        for address in map(ip_address, addresses):
            if self._ranges:
                if not self._is_listed(address):
                    raise _unlisted(host)
            elif not is_public(address):
                raise InputError(
                    f"The host {_shown(host)} has an address that is not public. "
                    "Send the image as a data: URL, or add the host to allowed_media_domains."
                )

    def _is_listed(self, address: IPv4Address | IPv6Address) -> bool:
        if isinstance(address, IPv6Address) and address.ipv4_mapped is not None:
            address = address.ipv4_mapped
        return any(address in network for network in self._ranges)


def is_public(address: IPv4Address | IPv6Address) -> bool:
    """An IPv6 address that carries an IPv4 address is judged by that."""
    if isinstance(address, IPv6Address):
        carried = _carried_ipv4(address)
        if carried is not None:
            return is_public(carried)
        if address not in _GLOBAL_UNICAST:
            return False
    is_reserved = any(address in network for network in _RESERVED)
    return address.is_global and not address.is_multicast and not is_reserved


def _carried_ipv4(address: IPv6Address) -> IPv4Address | None:
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    if address.ipv4_mapped is not None:
        return address.ipv4_mapped
    return address.sixtofour


def normalized_host(host: str) -> str:
    """Returns the host as DNS spells it, or "" if it is neither a name nor an address."""
    if len(host) > _LONGEST_HOST_NAME:
        return ""
    try:
        name = host.encode("idna").decode().lower()
    except UnicodeError:
        return ""
    if not all(character.isalnum() or character in "._-:" for character in name):
        return ""
    return name


def _listed_name(entry: str) -> str:
    name = normalized_host(entry)
    if not name or ":" in name:
        raise InputError(
            f"allowed_media_domains has {checks.show(entry)}. "
            "Give a host name, an IP address or a CIDR range, with no scheme, port or wildcard."
        ) from None
    return name


def _unlisted(host: str) -> InputError:
    return InputError(f"The host {_shown(host)} is not in allowed_media_domains. Use one that is.")


def _shown(host: str) -> str:
    return checks.show(host[:_LONGEST_SHOWN_HOST])
