"""A pool over test hosts."""

import pytest

import hirsel
from rigs.pools import eventually

PORT = 7711


class Lab:
    """Each machine is a `Home` with a `.host`, and sees no other's home."""

    def __init__(self, network, new_home):
        self.network, self._new_home = network, new_home
        self._machines = []

    def machine(self, name, shares_home_with=None, env=None):
        host = self.network.host(name)
        path = shares_home_with and shares_home_with.path
        home = self._new_home(name, prefix=host.prefix, path=path, env=env)
        home.host = host
        home.path.mkdir(0o700, exist_ok=True)
        for other in self._machines:
            if other.path != home.path:
                host.hide(other.path)
                other.host.hide(home.path)
        self._machines.append(home)
        return home

    def start(self, *options, **seconds):
        """The controller's machine, which is called `a`. `seconds` are settings of `[pool]`."""
        self.head = self.machine("a")
        if lines := [f'{name} = "{value}s"\n' for name, value in seconds.items() if value]:
            self.head.configure("".join(["[pool]\n", *lines]))
        self.head.hirsel("up", "--listen", f"0.0.0.0:{PORT}", *options)
        self.invitation = self.head.hirsel("invite").stdout.strip()
        return self.head

    def join(self, name, *options, **machine):
        home = self.machine(name, **machine)
        home.hirsel("join", self.invitation, *options)
        return home

    def pool(self, names, *options, **seconds):
        assert names[0] == "a"
        head = self.start(*options, **seconds)
        return [head, *(self.join(name, *options) for name in names[1:])]

    def api(self):
        """For polling, which through the command would take much of a small machine."""
        return hirsel.Pool((self.head.path / "hosts/a/run/api.sock").resolve())

    def nodes(self):
        with self.api() as pool:
            return {node["name"]: node for node in pool.status()["nodes"]}

    def until_nodes(self, timeout=60, **states):
        eventually(lambda: states.items() <= {(n, v["state"]) for n, v in self.nodes().items()}, timeout)

    def show(self, job):
        with self.api() as pool:
            return pool.job(job).show()

    def running(self, job, attempt=1):
        """The job, once every rank of that attempt has a process."""

        def started():
            view = self.show(job)
            assert view["state"] in ("queued", "running") and view["attempt"] <= attempt, view
            whole = view["ranks"] and all(rank["pid"] for rank in view["ranks"])
            return view["state"] == "running" and view["attempt"] == attempt and whole and view

        return eventually(started)

    def ended(self, job):
        with self.api() as pool:
            return pool.job(job).wait(120)


@pytest.fixture
def lab(new_home, network):
    return Lab(network, new_home)
