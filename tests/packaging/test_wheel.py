"""The wheel, with no network: its dependencies are copied from the tests' own environment."""

import ast
import importlib.metadata
import sys
import tomllib
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
_THE_USERS_OWN = {"torch", "mpi4py"}
"""The checkpoint library uses these only where the program does."""


def test_the_wheel_holds_the_whole_package_and_nothing_else(built_wheel):
    source = ROOT / "src"
    files = {str(path.relative_to(source)) for path in source.glob("hirsel/**/*") if path.is_file()}

    with zipfile.ZipFile(built_wheel) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}

    assert packed == {name for name in files if "__pycache__" not in name}


def test_whatever_the_package_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    lines = (*project["dependencies"], *extras["kubernetes"], *extras["notify"], *extras["plot"])
    declared = {canonicalize_name(Requirement(line).name) for line in lines} | {"dask"}  # distributed pins it
    imported = set()
    for node in (n for path in ROOT.glob("src/**/*.py") for n in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
            imported |= {name.partition(".")[0] for name in names}

    owners = importlib.metadata.packages_distributions()
    foreign = imported - sys.stdlib_module_names - _THE_USERS_OWN - {"hirsel"}
    assert {name for name in foreign if not declared & set(map(canonicalize_name, owners[name]))} == set()


def test_a_user_without_root_installs_it_and_runs_a_job(installed):
    assert "kube-plugin" in installed.hirsel("--help").stdout  # which loads every command

    installed.run_the_main_job()

    installed.hirsel("down")
