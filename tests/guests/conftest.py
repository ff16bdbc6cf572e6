import pytest


@pytest.fixture
def up(new_home, sysfs, libvirt):
    """Starts a pool on the stand-in sysfs and the private libvirtd."""

    def start(config="", env=None):
        home = new_home("user", env=sysfs.env | libvirt.env | (env or {}))
        home.configure(f'[node]\nname = "kvm1"\nprobe_every = "0.3s"\n{config}')
        home.hirsel("up")
        return home

    return start
