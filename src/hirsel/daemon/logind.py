"""This module finds out whether systemd-logind would kill the pool when its user logs out."""

from __future__ import annotations

import re
from pathlib import Path

from hirsel.model.gpus.cards import Finding

_FOLDERS = ("usr/lib/systemd", "usr/local/lib/systemd", "run/systemd", "etc/systemd")


def logout_finding(user: str, cgroup: str, root: Path = Path("/")) -> Finding:
    """`cgroup` is the text of `/proc/PID/cgroup` for the pool, or for the shell that would start it."""
    lingers = (root / "var/lib/systemd/linger" / user).exists()
    advice = "Run `loginctl enable-linger`, and start the pool with `systemd-run --user --scope hirsel up`."
    if "/user@" in cgroup and not lingers:
        text = "the pool and its jobs end with your last session, when your user manager stops"
        return Finding("warning", "logout", text, "Run `loginctl enable-linger`.")
    if "/user@" not in cgroup and "/system.slice/" not in cgroup and _kills(user, _settings(root)):
        text = "logind has KillUserProcesses=yes, so logging out or a dropped SSH connection ends all jobs"
        return Finding("warning", "logout", text, advice)
    return Finding("ok", "logout", "the pool and its jobs outlive your session")


def _kills(user: str, settings: dict[str, str]) -> bool:
    if user in settings.get("KillExcludeUsers", "root").split():
        return False
    if only := settings.get("KillOnlyUsers", "").split():
        return user in only
    return settings.get("KillUserProcesses", "no").lower() in ("yes", "true", "on", "1", "y", "t")


def _settings(root: Path) -> dict[str, str]:
    mains = [path for folder in _FOLDERS if (path := root / folder / "logind.conf").is_file()]
    drop_ins = {
        path.name: path for folder in _FOLDERS for path in (root / folder).glob("logind.conf.d/*.conf")
    }
    texts = [_text(path) for path in [*mains[-1:], *(drop_ins[name] for name in sorted(drop_ins))]]
    # The main file shows, commented out, the default that this distribution built in.
    settings = dict(re.findall(r"^#(KillUserProcesses)=(\w+)", texts[0], re.MULTILINE)) if mains else {}
    for text in texts:
        settings |= dict(re.findall(r"^[ \t]*(Kill\w+)[ \t]*=[ \t]*(.*?)\s*?$", text, re.MULTILINE))
    return settings


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
