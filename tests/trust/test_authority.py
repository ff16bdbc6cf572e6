import contextlib
import ssl
from pathlib import Path

import pytest

from hirsel.home.layout import Home
from hirsel.model.errors import BadRequest, HirselError
from hirsel.trust import tls
from hirsel.trust.authority import Authority, new_key


def member_key(authority, path):
    key, public = new_key()
    path.write_bytes(key + authority.certify("0" * 12, public))
    return str(path)


def shake_hands(server_context, client_context):
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = client_context.wrap_bio(down, up), server_context.wrap_bio(up, down, server_side=True)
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
