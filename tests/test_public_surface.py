"""Holds Python names, commands, flags and config keys to the listing in `public_surface.json`.

After adding something public, regenerate the listing with `python tests/test_public_surface.py`. That refuses
while anything listed is gone or would break its callers, so the listing only grows.
"""

import ast
import importlib
import inspect
import json
import sys
import textwrap
from importlib.metadata import distribution
from inspect import Parameter
from pathlib import Path

import click
import pytest

import hirsel
from hirsel.cli.main import cli
from hirsel.config import defaults, kubernetes, settings, toml_files
from hirsel.model import offerings, quotas
from hirsel.model.jobs import options
from hirsel.slurm_commands import site

LISTING = Path(__file__).with_name("public_surface.json")
MODULES = ("hirsel", "hirsel.checkpoint", "hirsel.dask", "hirsel.devices", "hirsel.dvm")
PROTOCOLS = ("__enter__", "__exit__", "__iter__", "__next__")
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Opaque:
    """A default that cannot be written as a literal."""

    def __repr__(self):
        return "..."


def signature_of(function):
    def plain(each):
        literal = each.default in (each.empty, ()) or isinstance(each.default, str | int | float | None)
        return each.replace(annotation=each.empty, default=each.default if literal else Opaque())

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(each) for each in parameters if each.name != "self"]))


def attributes_of(kind):
    """What a class declares, and what its methods set on `self`."""
    names = {*vars(kind), *inspect.get_annotations(kind)}
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                names.add(name)
    return {name for name in names if not name.startswith("_") or name in PROTOCOLS}


def class_surface(path, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("hirsel")]
    has_fields = hasattr(kind, "__struct_fields__")
    made_by_users = kind is not hirsel.Job and (has_fields or any("__init__" in vars(base) for base in ours))
    yield path, signature_of(kind if has_fields else kind.__init__) if made_by_users else "class"
    for base in kind.__mro__[1:]:
        if issubclass(base, BaseException):
            yield f"{path} is caught as {base.__name__}", "base"
    for name in set().union(*map(attributes_of, ours)):
        member = getattr(kind, name, None)
        if name in PROTOCOLS:
            yield f"{path}.{name}", "protocol"
        else:
            yield f"{path}.{name}", signature_of(member) if inspect.isfunction(member) else "attribute"


def python_surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(value):
                yield from class_surface(path, value)
            else:
                yield path, signature_of(value) if inspect.isfunction(value) else "value"
    for name in (*options.OPTIONS, "each_line", "each_row"):
        yield f"hirsel.Pool.submit({name}=)", "option"
    for name in options.UPDATABLE:
        yield f"hirsel.Job.update({name}=)", "option"


def command_surface(path, command):
    """A command's arguments and required flags are written as a signature, and compared as one."""
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    flags = [each for each in command.params if isinstance(each, click.Option) and not each.hidden]
    parameters = []
    for each in arguments:
        if each.nargs > 0 or each.required:
            default = Parameter.empty if each.required else None
            parameters.append(Parameter(f"word{len(parameters)}", Parameter.POSITIONAL_ONLY, default=default))
        if each.nargs < 0:
            parameters.append(Parameter("words", Parameter.VAR_POSITIONAL))
    required = sorted(max(each.opts, key=len)[2:].replace("-", "_") for each in flags if each.required)
    parameters += [Parameter(name, Parameter.KEYWORD_ONLY) for name in required]
    yield path, str(inspect.Signature(parameters))
    for each in flags:
        for spelling in (*each.opts, *each.secondary_opts):
            yield f"{path} {spelling}", "flag" if each.is_flag else "value"
            if each.multiple:
                yield f"{path} {spelling} {spelling}", "repeated"
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            if not (inner := command.get_command(context, name)).hidden:
                yield from command_surface(f"{path} {name}", inner)


def config_surface():
    tables = {
        "node": settings._NODE,
        "pool": settings._POOL,
        "job": set(options.OPTIONS) - set(defaults._ONE_JOBS_OWN),
        "kubernetes": kubernetes.KEYS,
        "offerings.NAME": offerings.FIELDS,
        "quotas.USER": quotas.QUOTA_FIELDS,
        "slurm": site.Site._fields,
    }
    for entry in distribution("hirsel").entry_points.select(group="hirsel.monitors"):
        tables[f"monitors.{entry.name}"] = entry.load().options_type.__struct_encode_fields__
    assert {table.partition(".")[0] for table in tables} == set(toml_files._TABLES)
    for table, keys in tables.items():
        yield f"[{table}]", "table"
        yield from ((f"[{table}] {key}", "key") for key in keys)


def surface():
    return dict(sorted([*python_surface(), *command_surface("hirsel", cli), *config_surface()]))


def still_works(old, new):
    """Every use that the old entry allowed is allowed by the new, and has the same defaults."""
    if not old.startswith("(") or not new.startswith("("):
        return old == new
    before, after = (inspect.signature(eval(f"lambda {text[1:-1]}: 0")).parameters for text in (old, new))
    if not {each.kind for each in before.values()} & set(VARIADIC) <= {each.kind for each in after.values()}:
        return False
    if [each.kind for each in after.values()][:1] == [Parameter.VAR_POSITIONAL]:  # it takes any words
        before = {name: each for name, each in before.items() if each.kind != Parameter.POSITIONAL_ONLY}
    for at, (name, was) in enumerate(before.items()):
        if was.kind == Parameter.VAR_POSITIONAL and list(after.values())[at].kind != was.kind:
            return False
        if was.kind in VARIADIC:
            continue
        if (now := after.get(name)) is None or now.kind not in (was.kind, Parameter.POSITIONAL_OR_KEYWORD):
            return False
        if was.kind in POSITIONAL and list(after).index(name) != at:
            return False
        if was.default is not was.empty and now.default != was.default:
            return False
    added = [each for name, each in after.items() if name not in before and each.kind not in VARIADIC]
    return all(each.default is not each.empty for each in added)


def broken(listed, found):
    return [
        f"{name}: was {old}, and is {found.get(name, 'gone')}"
        for name, old in listed.items()
        if not still_works(old, found.get(name, "gone"))
    ]


@pytest.fixture(scope="module")
def listed_and_found():
    return json.loads(LISTING.read_text()), surface()


def test_everything_listed_still_works(listed_and_found):
    assert broken(*listed_and_found) == []


def test_everything_public_is_listed(listed_and_found):
    listed, found = listed_and_found

    unlisted = {name: now for name, now in found.items() if listed.get(name) != now}

    assert not unlisted, "make these private, or run `python tests/test_public_surface.py`"


def test_the_paths_that_monitors_were_first_told_to_import_from_still_work():
    from hirsel.devices.changes import Change
    from hirsel.model.gpus.cards import Card

    assert (Card, Change) == (hirsel.devices.Card, hirsel.devices.Change)


@pytest.mark.parametrize(
    ("old", "new", "works"),
    [
        ("(a, b=1)", "(a, b=1, c=None, *, d=2)", True),
        ("(a, *, b=1)", "(a=None, b=1, **more)", True),
        ("(a, *, b=1, c=2)", "(a, *, c=2, b=1)", True),
        ("(a, b=1)", "(a)", False),
        ("(a, b=1)", "(a, c=1)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, b=1)", "(a, b)", False),
        ("(a, b=1)", "(a, c=1, b=1)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a)", "(a, *, b)", False),
        ("(a, **more)", "(a)", False),
        ("(*words)", "(first=None, *words)", False),
        ("(a)", "attribute", False),
        ("flag", "value", False),
        ("key", "gone", False),
        ("(word0, /, *words)", "(*words)", True),
        ("(*words)", "(word0, /, *words)", False),
    ],
)
def test_a_change_is_told_from_a_break(old, new, works):
    assert still_works(old, new) == works


if __name__ == "__main__":
    found = surface()
    if problems := broken(json.loads(LISTING.read_text()), found):
        sys.exit("\n".join(["These must keep working:", *problems]))
    LISTING.write_text(json.dumps(found, indent=0) + "\n")
