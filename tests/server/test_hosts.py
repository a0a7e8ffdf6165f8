"""Which requests count as DNS rebinding. web/test_with_a_model.py tries it in a real browser."""

import socket

import pytest
from starlette.datastructures import Headers

from lorgnette.core.errors import InputError
from lorgnette.server.errors import HttpError
from lorgnette.server.hosts import HostNames, check_allowed_hosts
from lorgnette.server.settings import Settings

FOREIGN = "site.test:8000"
BROWSER = {"user-agent": "Mozilla/5.0 Gecko/20100101 Firefox/140.0", "accept-language": "en"}
FORWARDED = {"x-forwarded-for": "192.0.2.1", "x-forwarded-proto": "https"}


def passes(host, fields, method="GET", local=("127.0.0.1", 8000), **settings):
    scope = {"method": method, "server": local}
    try:
        HostNames(Settings(**settings)).check(scope, Headers({"host": host} | fields))
    except HttpError as error:
        assert error.status == 403
        assert "--allowed-hosts" in error.message
        return False
    return True


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("GET", BROWSER),
        ("HEAD", BROWSER),
        ("GET", {"user-agent": "curl/8", "accept-language": "*"}),  # Firefox lets a page set both.
        ("GET", BROWSER | FORWARDED | {"x-forwarded-host": "localhost"}),
        ("POST", {"origin": f"http://{FOREIGN}"}),
        ("POST", {"origin": f"http://{FOREIGN}"} | FORWARDED),
        ("POST", {"origin": "null"}),
        ("DELETE", {"origin": f"http://{FOREIGN}"}),
    ],
)
def test_a_page_under_another_name_is_refused(method, fields):
    for address in "127.0.0.1", "127.0.1.1", "::1", "::ffff:127.0.0.1":
        assert not passes(FOREIGN, fields, method, (address, 8000))


def test_names():
    ours = ["localhost", "LOCALHOST.:1", "a.localhost:1", "127.0.0.1:1", "[::1]", "[::1]:1"]
    for host in [*ours, "192.0.2.1:1", socket.gethostname()]:
        assert passes(host, BROWSER), host
    for host in "localhost.site.test", "127.0.0.1.site.test:1", "mylocalhost", "site.test", "":
        assert not passes(host, BROWSER), host
    assert passes(FOREIGN, BROWSER, allowed_hosts=["Site.test"])
    assert passes(FOREIGN, BROWSER, allowed_hosts=["*.test"])
    assert passes(FOREIGN, BROWSER, allowed_hosts=["*"])
    assert not passes(f"a.{FOREIGN}", BROWSER, allowed_hosts=["site.test"])
    for name in "site.test:8000", "http://site.test", "":
        with pytest.raises(InputError, match="without a scheme or a port"):
            check_allowed_hosts(Settings(allowed_hosts=[name]))


def test_programs_use_any_name():
    assert passes(FOREIGN, {"user-agent": "curl/8"})
    assert passes(FOREIGN, {"user-agent": "node", "accept-language": "*", "sec-fetch-mode": "cors"})
    assert passes(FOREIGN, {"user-agent": "Mozilla/5.0 (Windows NT 10.0) WindowsPowerShell/5.1"})
    assert passes(FOREIGN, BROWSER, "POST")


def test_a_browser_behind_a_proxy():
    assert passes(FOREIGN, BROWSER | {"sec-fetch-mode": "navigate", "sec-fetch-site": "none"})
    assert passes(FOREIGN, {"origin": f"https://{FOREIGN}"}, "POST")
    assert passes("site.test", BROWSER | FORWARDED)
    # A page could send each of these by itself, the second through `ssh -L`.
    assert not passes("site.test", BROWSER | FORWARDED, local=("127.0.0.1", 80))
    assert not passes("site.test:9000", BROWSER | FORWARDED)


def test_where_the_check_applies():
    for unchecked in {"api_key": ["key"]}, {"local": ("192.0.2.1", 1)}, {"local": ("/uds", None)}:
        assert passes(FOREIGN, BROWSER, **unchecked)
        assert not passes(FOREIGN, BROWSER, allowed_hosts=["other.test"], **unchecked)
    friend = "http://friend.test"
    assert passes(FOREIGN, {"origin": friend}, "POST", allowed_origins=[friend])
    assert not passes(FOREIGN, BROWSER, allowed_origins=[friend])
