"""`doctor` warns where logind would end the pool at logout."""

import pytest

from hirsel.daemon.logind import logout_finding

SESSION = "0::/user.slice/user-1000.slice/session-4.scope\n"
USER_MANAGER = "0::/user.slice/user-1000.slice/user@1000.service/app.slice/run-1.scope\n"
MAIN, DROP_IN = "etc/systemd/logind.conf", "usr/lib/systemd/logind.conf.d/10-site.conf"
LINGER = "var/lib/systemd/linger/user"


@pytest.mark.parametrize(
    ("files", "cgroup", "level"),
    [
        ({}, SESSION, "ok"),
        ({MAIN: "[Login]\n#KillUserProcesses=no\n"}, SESSION, "ok"),
        ({MAIN: "[Login]\n#KillUserProcesses=yes\n"}, SESSION, "warning"),
        ({MAIN: "[Login]\r\nKillUserProcesses = Yes\r\n"}, SESSION, "warning"),
        ({MAIN: "KillUserProcesses=no\n", DROP_IN: "KillUserProcesses=1"}, SESSION, "warning"),
        ({MAIN: "KillUserProcesses=yes\nKillExcludeUsers=root user\n"}, SESSION, "ok"),
        ({MAIN: "KillOnlyUsers=user\n"}, SESSION, "warning"),
        ({MAIN: "KillUserProcesses=yes\n", LINGER: ""}, SESSION, "warning"),
        ({MAIN: "KillUserProcesses=yes\n", LINGER: ""}, USER_MANAGER, "ok"),
        ({}, USER_MANAGER, "warning"),
        ({MAIN: "KillUserProcesses=yes\n"}, "0::/system.slice/hirsel.service\n", "ok"),
    ],
)
def test_logout(tmp_path, files, cgroup, level):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    finding = logout_finding("user", cgroup, tmp_path)

    assert finding.level == level
    assert level == "ok" or "enable-linger" in finding.advice
