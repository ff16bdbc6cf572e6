"""`top`, `status` and completion in real terminals, under tmux."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hirsel.cli.overview import bar
from rigs.needs import need
from rigs.pools import eventually, kill

NAME = "\x1b[2J\x1b]0;owned\x07訓練" + "x" * 100


class Terminal:
    def __init__(self, home, shell):
        need(shutil.which("tmux") and shutil.which(shell.split()[0]), f"needs tmux and {shell.split()[0]}")
        self._home = home
        self.tmux("new-session", "-d", "-x", "80", "-y", "24", shell)

    def tmux(self, *words):
        own = {
            "LC_ALL": "C.UTF-8",
            "PS1": "$ ",
            "HOME": str(self._home.folder),
            "TMUX": None,
            "NO_COLOR": None,
        }
        return self._home.execute("tmux", "-S", "tmux.sock", "-f", "/dev/null", *words, env=own).stdout

    def type(self, *keys):
        self.tmux("send-keys", *keys)

    def shows(self, *texts, flags="-p"):
        def screen():
            seen = self.seen = self.tmux("capture-pane", flags)
            return all(text in seen for text in texts) and seen

        try:
            return eventually(screen)
        except AssertionError:
            pytest.fail(f"not all of {texts} are in:\n{self.seen}")


def test_top_fits_updates_scrolls_outlasts_the_controller_and_gives_the_terminal_back(home):
    home.hirsel("up", "--simulate", "a100-80gb:16,a30+mig", "--name", "gpu-1", "--cpus", "4")
    terminal = Terminal(home, "bash --norc")
    terminal.type("hirsel top; echo left $?", "Enter")
    terminal.shows("17 cards (17 simulated)", "gpu 0 / 16", "try: hirsel run", "q quit")

    home.submit("--gpu", "16", "--name", NAME, "sleep", "600")
    home.submit("--gpu", "1", "--name", "next", "true")

    lines = terminal.shows(
        "gpu 16 / 16", "1 running, 1 queued", "waiting   2 next", "1 \\x1b[2J"
    ).splitlines()
    assert len(lines) == 24 and "1 node" in lines[0] and "q quit" in lines[-1]
    assert "[====================]   79 / 79 GiB" in terminal.seen and "x~" in terminal.seen
    assert "owned" not in terminal.tmux("display", "-p", "#{pane_title}") and "A30" not in terminal.seen
    terminal.type("G")
    terminal.shows("A30", "in MIG mode", "1 node")
    terminal.tmux("resize-window", "-x", "40", "-y", "8")
    eventually(lambda: len(lines := terminal.shows("1 node").splitlines()) == 8 and "q quit" in lines[-1])
    terminal.tmux("resize-window", "-x", "80", "-y", "24")
    kill(home.controller_pid())
    terminal.shows("connection lost")
    home.hirsel("up")
    eventually(lambda: "connection lost" not in terminal.shows("1 running"))
    terminal.type("q")
    terminal.shows("left 0")
    terminal.type("stty -a | grep -o -- '.icanon'", "Enter")
    assert "q quit" not in terminal.shows("\n icanon\n")


def test_status_has_colour_only_on_a_terminal_that_wants_it(home):
    home.hirsel("up", "--simulate", "t4")
    piped = home.hirsel("status").stdout
    assert "gpu 0 / 1" in piped and "\x1b" not in piped and home.hirsel("top").stdout == piped
    terminal = Terminal(home, "bash --norc")

    terminal.type("NO_COLOR=1 hirsel status", "Enter")
    assert "\x1b" not in terminal.shows("# used", flags="-pe")
    terminal.type("hirsel status", "Enter")
    terminal.shows("\x1b[32m", flags="-pe")


@pytest.mark.parametrize(
    ("shell", "setup"),
    [
        ("bash --norc", 'eval "$(hirsel completion bash)"; echo "re"ady'),
        ("zsh -f", 'autoload compinit; compinit -u; eval "$(hirsel completion zsh)"; echo "re"ady'),
        ("fish -N", 'hirsel completion fish | source; echo "re"ady'),
    ],
)
def test_a_shell_completes_commands_flags_jobs_offerings_and_files(home, shell, setup):
    home.hirsel("run", "true", timeout=120)
    home.hirsel("offering", "add", "smallish", "--gpu", "1GB")
    home.submit("sleep", "600")
    (home.folder / "train_well.py").touch()
    terminal = Terminal(home, shell)
    terminal.type(setup, "Enter")
    terminal.shows("ready")

    for typed, whole in (
        ("dashb", "dashboard"),
        ("cancel ", "cancel 2"),
        ("run --preem", "run --preemptible"),
        ("run --gpu sma", "run --gpu smallish"),
        ("run python train_", "run python train_well.py"),
    ):
        terminal.type("C-u", f"hirsel {typed}", "Tab")
        terminal.shows(f"hirsel {whole}")


def test_completion_starts_no_pool_and_says_nothing_without_one(home):
    asking = {"_HIRSEL_COMPLETE": "bash_complete", "COMP_WORDS": "hirsel show ", "COMP_CWORD": "2"}

    done = home.hirsel(env=asking)

    assert (done.stdout.strip(), done.stderr, home.processes()) == ("", "", [])


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 99), st.integers(0, 120)), max_size=30),
    st.integers(0, 99),
    st.integers(0, 999),
)
def test_a_bar_keeps_its_width_and_shows_every_part_that_it_has_room_for(slices, foreign, free):
    card = {
        "slices": [{"memory_bytes": size, "used_bytes": used} for size, used in slices],
        "memory_bytes": sum(size for size, _ in slices) + foreign + free,
    }

    drawn = bar(card | {"foreign_bytes": foreign, "excess_bytes": 0, "free_bytes": free})

    assert len(drawn) == 20
    assert len(slices) > 9 or ("!" in drawn, "." in drawn) == (foreign > 0, free > 0)
