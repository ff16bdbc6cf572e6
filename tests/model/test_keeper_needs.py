"""A job waits for a keeper that knows every option which the job names."""

import pytest

from hirsel.model.jobs import options


@pytest.mark.parametrize(
    ("revision", "flag"), [("SIGNALS_REVISION", "--signal"), ("CHANNELS_REVISION", "--port")]
)
def test_the_newest_option_decides_the_keepers_revision(monkeypatch, revision, flag):
    monkeypatch.setattr(options, revision, 99)

    need = options.build_spec({"signal": "USR1@1m", "port": True, "clean_env": True}, "job").needs.keeper

    assert (need.option, need.revision) == (flag, 99)
