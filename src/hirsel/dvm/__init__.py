"""One PRRTE DVM for a whole Dask cluster. It works on any cluster, with or without a Hirsel pool.

client.register_plugin(DvmPlugin())
client.submit(run_mpi, ["./solver"], ranks=8).result()
"""

TYPE_CHECKING = False  # a keeper imports this package, and must load no Dask
if TYPE_CHECKING:
    from hirsel.dvm.calls import MpiResult, dvm_uri, run_mpi
    from hirsel.dvm.plugin import DvmPlugin
    from hirsel.dvm.prrte import DvmError

__all__ = ["DvmError", "DvmPlugin", "MpiResult", "dvm_uri", "run_mpi"]
_MODULES = {"DvmError": "prrte", "DvmPlugin": "plugin"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'hirsel.dvm' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"hirsel.dvm.{_MODULES.get(name, 'calls')}"), name)
