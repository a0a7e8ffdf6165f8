"""The rules for hosts and addresses. Nothing here looks a name up or connects."""

import pytest

from lorgnette.core.errors import InputError
from lorgnette.inputs.media.hosts import AllowedHosts
from lorgnette.inputs.policy import UNTRUSTED

PUBLIC = "93.184.216.34"
PRIVATE_IPV4 = [
    "0.0.0.0",
    "127.0.0.1",
    "10.0.0.1",
    "172.16.0.1",
    "192.168.0.1",
    "169.254.0.1",
    "100.64.0.1",
    "192.0.0.192",
    "224.0.0.1",
    "240.0.0.1",
]
PRIVATE_IPV6 = [
    "::",
    "::1",
    "fe80::1%1",
    "fec0::1",
    "fd00::1",
    "ff0e::1",
    "2001::1",
    "2002:7f00:1::",
    "64:ff9b:1::1",
]


def test_a_public_address_passes_in_each_of_its_forms():
    forms = [PUBLIC, f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}", "2002:5db8:d822::", "2606:2800::1"]
    AllowedHosts([], UNTRUSTED).check("a.test", forms)


def test_one_address_that_is_not_public_refuses_its_host():
    hosts = AllowedHosts([], UNTRUSTED)
    addresses = PRIVATE_IPV4 + PRIVATE_IPV6
    for prefix in ("::ffff:", "64:ff9b::", "::"):
        addresses += [prefix + address for address in PRIVATE_IPV4]
    for address in addresses:
        with pytest.raises(InputError, match="not public"):
            hosts.check("a.test", [PUBLIC, address])


def test_a_list_allows_what_it_names_and_nothing_else():
    hosts = AllowedHosts(["Files.test", "10.1.0.0/16", "::1"], UNTRUSTED)
    hosts.check("files.test", ["192.168.0.1"])
    hosts.check("a.test", ["10.1.255.255", "::ffff:10.1.0.1", "::1"])
    for address in ("10.2.0.0", PUBLIC):
        with pytest.raises(InputError, match="not in allowed_media_domains"):
            hosts.check("a.test", ["10.1.0.1", address])


@pytest.mark.parametrize("entry", ["https://a.test", "a.test:80", "*.test", "10.0.0.0/33", ""])
def test_a_list_holds_only_names_addresses_and_ranges(entry):
    with pytest.raises(InputError, match="Give a host name"):
        AllowedHosts([entry], UNTRUSTED)
