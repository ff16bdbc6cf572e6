"""This command runs the Kubernetes device plugin."""

from __future__ import annotations

import importlib.util
import os
from typing import Any

import click

from hirsel.cli.lifecycle import node_flags, own_home
from hirsel.cli.options import as_table, given, machine_options, pool_option, the_pool
from hirsel.cli.printing import say
from hirsel.home.extras import install_command
from hirsel.home.records import saved_flags
from hirsel.model.errors import HirselError


@click.command(name="kube-plugin")
@click.option(
    "--offer", metavar="NAME=COUNT", multiple=True, help="In place of the config's. COUNT may be all."
)
@click.option("--resource", metavar="NAME=RESOURCE", multiple=True, help="As in gpu=nvidia.com/gpu.")
@click.option("--memory-unit", metavar="SIZE", help="One unit of gpu-memory. [default: 1GiB]")
@click.option("--cdi", is_flag=True, help="Also name each device for CDI.")
@click.option("--cdi-kind", metavar="VENDOR/CLASS", help="Name each device by this CDI kind.")
@click.option("--plugin-dir", metavar="DIR", help="[default: /var/lib/kubelet/device-plugins]")
@click.option("--pod-resources", metavar="SOCKET", help="[default: ../pod-resources/kubelet.sock from there]")
@machine_options
@pool_option
def kube_plugin(offer: tuple[str, ...], resource: tuple[str, ...], **options: Any) -> None:
    """Offer slices to Kubernetes, as a device plugin.

    It stays in the foreground, and starts a private pool if this node has none.
    """
    from hirsel.config.kubernetes import KEYS, parse_kubernetes
    from hirsel.config.settings import load_settings

    if not all(map(_is_installed, ("grpc", "google.protobuf"))):
        raise HirselError(f"the device plugin needs gRPC; install it with `{install_command('kubernetes')}`")
    # Both are read when gRPC is imported. The pool is started by exec, and its troubles are told here.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from hirsel.kubernetes.plugin import Plugin
    from hirsel.kubernetes.resources import check_renamed

    pool = the_pool()
    home = own_home(pool)
    own = given({key: options.pop(key) for key in KEYS if key in options})
    flags = node_flags(options)
    configured = load_settings(saved_flags(home) | flags).kubernetes
    if offer:
        own["offer"] = as_table(offer, "--offer", "gpu=2")
    own["names"] = as_table(resource, "--resource", "gpu=nvidia.com/gpu")
    check_renamed(settings := parse_kubernetes(own, configured), own["names"])
    Plugin(home, pool, settings, say).run(flags)


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False
