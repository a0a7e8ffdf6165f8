"""Handshakes in memory, with the context that uvicorn builds from our settings."""

import shutil
import ssl
import subprocess
from contextlib import suppress

import pytest
import uvicorn

from lorgnette.core.errors import InputError
from lorgnette.server.listener import check_certificate, tls_options
from lorgnette.server.settings import Settings

CIPHER = "ECDHE-ECDSA-AES128-GCM-SHA256"


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """A file for each party, with its key and its self-signed certificate."""
    if not shutil.which("openssl"):
        pytest.skip("making a certificate needs openssl")
    folder = tmp_path_factory.mktemp("pems")
    paths = {}
    for name in "server", "client", "stranger":
        command = ["openssl", "req", "-x509", "-nodes", "-subj", f"/CN={name}", "-keyout", "-"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
        paths[name] = folder / name
        paths[name].write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    return paths


def handshake(settings, client_pem=None):
    """Returns the server's end of the connection."""
    config = uvicorn.Config(lambda: None, log_config=None, ws="none", **tls_options(settings))
    config.load()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.maximum_version = ssl.TLSVersion.TLSv1_2  # A list of ciphers does not apply to 1.3.
    context.load_verify_locations(settings.ssl_certfile)
    if client_pem:
        context.load_cert_chain(client_pem)
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = context.wrap_bio(to_client, to_server)
    server = config.ssl.wrap_bio(to_server, to_client, server_side=True)
    for end in (client, server) * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return server


def test_only_a_client_with_a_trusted_certificate_connects(pems):
    settings = Settings(
        ssl_certfile=pems["server"],
        ssl_ca_certs=pems["client"],
        ssl_cert_reqs=2,
        ssl_ciphers=CIPHER,
    )
    connection = handshake(settings, pems["client"])
    assert connection.getpeercert()["subject"] == ((("commonName", "client"),),)
    assert connection.cipher()[0] == CIPHER
    for pem in None, pems["stranger"]:
        with pytest.raises(ssl.SSLError, match=r"(?i)certificate"):
            handshake(settings, pem)


@pytest.mark.parametrize("name", ["ssl_ca_certs", "ssl_ciphers"])
def test_a_bad_value_is_named_before_the_model_loads(pems, name):
    with pytest.raises(InputError, match=name.replace("_", "-")):
        check_certificate(Settings(ssl_certfile=pems["server"], **{name: "nothing"}))
