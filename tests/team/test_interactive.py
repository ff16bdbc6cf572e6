"""Terminals and Jupyter kernels on slices, and the rule on idle leases."""

import json
import os
import re
import signal
from pathlib import Path

import pexpect
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

from hirsel.model.units import GIB
from rigs.nvml import FakeNvml
from rigs.pools import HIRSEL, PATIENCE


def terminal(home, *words):
    command = [*home.prefix, HIRSEL, "shell", *words]
    env = {name: value for name, value in home.env.items() if value is not None} | {"PS1": "ready> "}
    return pexpect.spawn(
        command[0],
        command[1:],
        env=env,
        cwd=home.folder,
        dimensions=(30, 100),
        timeout=PATIENCE,
        encoding="utf-8",
    )


def test_a_shell_is_a_real_terminal_on_another_node(team):
    team.start()
    team.join("b", "--simulate", "t4")
    alice = team.user("alice")
    shell = terminal(alice, "--gpu", "10GB", "bash", "--norc")
    shell.expect("ready> ")

    shell.sendline("echo $(id -un) $(hostname) $HIRSEL_GPU_MEMORY $(stty size </dev/tty)")
    shell.expect(f"alice b {10 * GIB} 30 100")
    shell.setwinsize(40, 120)
    shell.sendline(
        'until [ "$(stty size)" = "40 120" ]; do sleep 0.05; done; sh -c "echo re\'\'sized; exec sleep 600"'
    )
    shell.expect("resized")
    shell.sendintr()
    shell.expect("ready> ")
    shell.sendline("exit 3")

    shell.expect(pexpect.EOF)
    assert shell.wait() == 3 and "hirsel:" not in shell.before and alice.json("jobs") == []


def test_a_shell_with_line_editing_ends_with_its_piped_input(home):
    assert "42" in home.hirsel("shell", "bash", "--norc", input="cat >/dev/null; echo $((6 * 7))\n").stdout


def test_a_shell_reads_a_pipe_and_ends_with_its_command(home):
    assert "6" in home.hirsel("shell", "sh", input="expr 2 '*' 3\n").stdout

    shell = terminal(home, "sh")
    shell.expect("runs on")
    shell.kill(signal.SIGKILL)
    shell.wait()

    assert home.ended("2")["state"] in ("cancelled", "failed") and home.node()["leased_cpus"] == 0


def test_the_manuals_jupyter_kernel_holds_a_slice_only_while_it_lives(home):
    manual = (Path(__file__).parents[2] / "docs/jobs.md").read_text()
    (folder := home.folder / "kernels/slice").mkdir(parents=True)
    (folder / "kernel.json").write_text(re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1])
    home.hirsel("up", "--simulate", "t4", "--name", "gpu1")
    kernels = KernelSpecManager(kernel_dirs=[str(folder.parent)])
    manager = KernelManager(
        kernel_name="slice", kernel_spec_manager=kernels, connection_file=str(home.folder / "k.json")
    )
    manager.start_kernel(env=home.env | {"IPYTHONDIR": str(home.folder)}, cwd=home.folder)
    client = manager.blocking_client()
    client.start_channels()
    client.wait_for_ready(PATIENCE)

    asked = {"size": "__import__('os').environ['HIRSEL_GPU_MEMORY']"}
    reply = client.execute("", user_expressions=asked, reply=True, timeout=PATIENCE)

    assert str(10 * GIB) in json.dumps(reply["content"]["user_expressions"])
    client.stop_channels()
    os.kill(manager.provisioner.pid, signal.SIGKILL)
    assert home.ended("1")["reason"] == "the command that it was tied to has ended"
    manager.shutdown_kernel(now=True)


def test_an_idle_lease_is_warned_of_and_then_ended_and_a_busy_one_is_not(new_home, tmp_path, gate):
    nvml = FakeNvml(tmp_path)
    busy, _ = nvml.add_card(utilization=80, extra_used_bytes=2**20), nvml.add_card()
    home = new_home(env=nvml.env | {"CUDA_VISIBLE_DEVICES": None})
    home.configure('[node]\nprobe_every = "0.1s"\n[pool]\nidle_warn = "0.3s"\nidle_end = "1s"\n')
    working = home.until(home.submit("--gpu", "1", *gate.command), "running")
    assert working["ranks"][0]["gpus"][0]["uuid"] == busy.uuid

    idle = home.hirsel("run", "--gpu", "1", *gate.command, status=143)

    assert "warning: its GPU has sat idle" in idle.stderr and "its GPU sat idle for 1s" in idle.stderr
    assert home.show(working["id"])["state"] == "running"
