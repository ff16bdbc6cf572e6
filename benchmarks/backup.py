"""What a backup of a large store costs the submissions that come meanwhile."""

from __future__ import annotations

import json
import subprocess
import time
from pathlib import Path
from statistics import mean

from bench import compare, interleave, main, milliseconds, size, within
from pools import BIN, client, fresh_home, hirsel
from stores import copy_last_job

from hirsel import Pool

HISTORY = size(100_000, 5000)
_PAUSE = 0.005


def _submit_ms(pool: Pool, blocker: str) -> float:
    time.sleep(_PAUSE)
    return milliseconds(lambda: pool.submit(["true"], after=blocker))


def _during_backup(pool: Pool, blocker: str, folder: Path) -> float:
    """The mean, which shows a stall, of the submissions made while the controller writes the backup."""
    command, times = [BIN / "hirsel", "backup", "--json", folder / "pool.zip"], []
    with subprocess.Popen(command, stdout=subprocess.PIPE) as backup:
        while backup.poll() is None:
            began = any(folder.glob("home/backups/.backup-*"))
            took = _submit_ms(pool, blocker)
            times += [took] * began
        assert json.load(backup.stdout)["bytes"] > HISTORY
    return mean(times)


def submissions() -> None:
    with fresh_home() as folder:
        (folder / "hirsel").mkdir()
        (folder / "hirsel/config.toml").write_text("[pool]\nkeep_backups = 0\n")
        hirsel("run", "true")
        hirsel("down")
        copy_last_job(folder, HISTORY)
        hirsel("up")
        with client(folder) as pool:
            blocker = pool.submit(["sleep", "1d"]).id
            ours, usual = interleave(
                5,
                lambda: _during_backup(pool, blocker, folder),
                lambda: mean(_submit_ms(pool, blocker) for _ in range(size(200, 20))),
            )
    compare(
        f"A submission during a backup of {HISTORY:,} jobs", ours, "With no backup", usual, " ms", within(2)
    )


if __name__ == "__main__":
    main(submissions)
