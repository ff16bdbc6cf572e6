import contextlib
import os
import ssl
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from hirsel.dashboard.certificate import _self_signed
from hirsel.home.layout import Home
from hirsel.model.errors import BadRequest, HirselError
from hirsel.trust import authority as authorities
from hirsel.trust import tls
from hirsel.trust.authority import Authority, new_key


def member_key(authority, path):
    key, public = new_key()
    path.write_bytes(key + authority.certify("0" * 12, public))
    return str(path)


def shake_hands(server_context, client_context, name=None):
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = (
        client_context.wrap_bio(down, up, server_hostname=name),
        server_context.wrap_bio(up, down, server_side=True),
    )
    for side in (client, server) * 2:
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return server


def test_a_node_trusts_its_controller_but_no_other_node_and_no_other_pool(tmp_path):
    ours, theirs = Authority(Home(tmp_path / "ours")), Authority(Home(tmp_path / "theirs"))
    node = tls.member_context(tls.API, ours.certificate, member_key(ours, tmp_path / "node"))

    assert shake_hands(tls.server_context(ours.certificate, ours.server_key), node).getpeercert()
    for key in (member_key(ours, tmp_path / "peer"), theirs.server_key):
        with pytest.raises(ssl.SSLCertVerificationError):
            shake_hands(tls.server_context(ours.certificate, key), node)


def test_the_authority_lasts_and_its_keys_are_private(tmp_path):
    home = Home(tmp_path)

    assert Authority(home).server_fingerprint == Authority(home).server_fingerprint
    assert Path(home.authority).stat().st_mode & 0o77 == 0


def test_a_damaged_authority_is_never_replaced_in_silence(tmp_path):
    Path(Authority(Home(tmp_path)).server_key).write_text("")

    with pytest.raises(HirselError, match="restore it from a backup"):
        Authority(Home(tmp_path))


def test_only_a_public_key_is_certified(tmp_path):
    with pytest.raises(BadRequest, match="public key"):
        Authority(Home(tmp_path)).certify("0" * 12, "not a key")


def strict(purpose, trusted):
    """Return the default context of Python 3.13, on any Python."""
    context = ssl.create_default_context(purpose, cafile=trusted)
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def shake_hands_strictly(home, client_key):
    server = strict(ssl.Purpose.CLIENT_AUTH, home.authority_certificate)
    server.load_cert_chain(Path(home.authority, "controller.pem"))
    client = strict(ssl.Purpose.SERVER_AUTH, home.authority_certificate)
    client.load_cert_chain(client_key)
    return shake_hands(server, client, "hirsel").getpeercert()


def remove_key_usage(home, *paths):
    """Sign the certificates in these files again as the first release did, with no key usage."""
    key = serialization.load_pem_private_key(Path(home.authority, "authority.key").read_bytes(), None)
    for path in map(Path, paths):
        old = x509.load_pem_x509_certificate(text := path.read_bytes())
        span = old.not_valid_before_utc, old.not_valid_after_utc
        kept = [each for each in old.extensions if not isinstance(each.value, x509.KeyUsage)]
        new = x509.CertificateBuilder(
            old.issuer, old.subject, old.public_key(), old.serial_number, *span, kept
        )
        pem = serialization.Encoding.PEM
        path.write_bytes(
            text.replace(old.public_bytes(pem), new.sign(key, hashes.SHA256()).public_bytes(pem))
        )


def test_every_certificate_of_a_new_authority_passes_strict_checks(tmp_path):
    authority = Authority(home := Home(tmp_path))

    for key in (home.owner_key, member_key(authority, tmp_path / "node")):
        assert shake_hands_strictly(home, key)


def test_the_dashboards_certificate_passes_strict_checks(tmp_path):
    (path := tmp_path / "certificate.pem").write_bytes(_self_signed("gpu-1"))
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(path)

    assert shake_hands(server, strict(ssl.Purpose.SERVER_AUTH, path), "gpu-1").version()


def test_a_released_authority_is_reissued_once_and_nothing_that_it_signed_changes(tmp_path):
    first = Authority(home := Home(tmp_path))
    node = member_key(first, tmp_path / "node")
    remove_key_usage(home, home.authority_certificate, first.server_key, home.owner_key, node)
    released = Path(home.authority_certificate).read_text()
    pinned = authorities.fingerprint_of(Path(first.server_key).read_bytes())
    with pytest.raises(ssl.SSLCertVerificationError, match="key usage"):
        shake_hands_strictly(home, node)

    now = Authority(home)

    assert shake_hands_strictly(home, node) and shake_hands_strictly(home, home.owner_key)
    assert (now.server_fingerprint, Authority(home).certificate) == (pinned, now.certificate)
    for servers, nodes in ((now.certificate, released), (released, now.certificate)):
        for key in (node, member_key(now, tmp_path / "later")):
            client = tls.member_context(tls.API, nodes, key)
            assert shake_hands(tls.server_context(servers, now.server_key), client).getpeercert()


def test_an_authority_that_cannot_be_rewritten_still_serves(tmp_path, caplog):
    Authority(home := Home(tmp_path))
    remove_key_usage(home, home.authority_certificate)
    Path(f"{home.authority_certificate}.{os.getpid()}.partial").symlink_to("/dev/full")

    authority = Authority(home)

    client = tls.member_context(tls.API, Path(home.authority_certificate).read_text(), home.owner_key)
    assert shake_hands(tls.server_context(authority.certificate, authority.server_key), client).getpeercert()
    assert "cannot be reissued" in caplog.text


def test_another_pools_certificate_is_not_reissued(tmp_path):
    ours, theirs = Home(tmp_path / "ours"), Home(tmp_path / "theirs")
    Authority(ours), Authority(theirs)
    remove_key_usage(theirs, theirs.authority_certificate)
    os.replace(theirs.authority_certificate, ours.authority_certificate)

    with pytest.raises(HirselError, match="does not belong to its key"):
        Authority(ours)
