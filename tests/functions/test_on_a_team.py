"""Workers run on a joined node of a shared pool, as their user, whose key nobody else is shown."""

import json
import subprocess

from rigs.pools import PYTHON

SCRIPT = """
import os, sys, hirsel, beside

with hirsel.connect() as pool, pool.executor(gpu="2GB", on="b", max_workers=1, snapshot=True) as executor:
    os.remove("beside.py")
    print(*executor.submit(beside.look).result(), executor._cluster._credentials[1].split()[3], flush=True)
    sys.stdin.read()
"""
BESIDE = "import os\ndef look(): return os.getuid(), os.getpid(), os.environ['HIRSEL_NODE']"


def test_a_worker_on_another_machine_is_its_users_alone(team):
    team.start()
    team.join("b", "--simulate", "t4:1")
    alice, bob = team.user("alice"), team.user("bob", on="b")
    (alice.folder / "beside.py").write_text(BESIDE)
    alice.program = PYTHON
    client = alice.start("-c", SCRIPT, stdin=subprocess.PIPE)

    line = client.stdout.readline()
    assert line, client.stderr.read()
    uid, pid, node, key = line.split()

    assert (uid, node) == ("61001", "b")
    bob_on_a = team.user("bob")
    assert key not in json.dumps(bob_on_a.json("jobs")) + json.dumps(bob_on_a.show(1))
    command = bob.execute("cat", f"/proc/{pid}/cmdline").stdout
    assert "hirsel.dask.worker" in command and key not in command
    assert "Permission denied" in bob.execute("cat", f"/proc/{pid}/environ", status=1).stderr
    assert client.communicate(timeout=60) == ("", "") and bob_on_a.show(1)["state"] == "succeeded"
