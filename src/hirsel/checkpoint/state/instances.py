"""This module takes apart and builds instances of the program's own classes that only hold data.

They are dataclasses, namespaces, and subclasses of the built-in containers and scalars. An instance is its
built-in content and its attributes. No constructor of its class is called to build one.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence, Set
from typing import Any

from hirsel.checkpoint.state.caching import per_class

_BASES = (OrderedDict, defaultdict, dict, list, deque, set, frozenset, tuple, str, bytes, int, float)
_IMMUTABLE = (frozenset, tuple, str, bytes, int, float)
_MARKS = ("__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__")
_DATA_CLASSES = {
    ("argparse", "Namespace"),
    ("types", "SimpleNamespace"),
    ("ml_collections", "ConfigDict"),
    ("ml_collections", "FieldReference"),
    ("transformers", "PretrainedConfig"),
    ("torch", "Distribution"),
    ("torch", "SobolEngine"),
}
_ABSTRACT = ("object", "ABC", "Generic", "Protocol")
_PLAIN_PACKAGES = {"collections", "abc", "types"}
"""A class that a program makes by a call claims to be of one of the last two."""
_HEAP_TYPE = 1 << 9
FACTORY = "default_factory"


@per_class
def holds_data(kind: type) -> bool:
    """Say whether a class's instances are saved as their content and attributes."""
    if kind in _BASES or kind is bool or issubclass(kind, type):
        return kind is defaultdict
    if hasattr(kind, "_fields") and issubclass(kind, tuple):
        return False
    if issubclass(kind, enum.Enum) or kind.__module__.startswith("omegaconf."):
        return False
    if hasattr(kind, "__del__"):  # it owns something outside itself, and would act on what a file put in it
        return False
    if issubclass(kind, _BASES):
        return kind.__module__ != "numpy" and (kind.__module__, kind.__name__) != ("torch", "Size")
    names = {(each.__module__.partition(".")[0], each.__name__) for each in kind.__mro__}
    if names & _DATA_CLASSES or any(hasattr(kind, mark) for mark in _MARKS):
        return True
    is_python = bool(kind.__flags__ & _HEAP_TYPE) and not inspect.isbuiltin(vars(kind).get("__new__"))
    # The standard library's other containers, such as `os.environ`, are views of something else.
    packages = {package for package, name in names if name not in _ABSTRACT} & sys.stdlib_module_names
    return is_python and issubclass(kind, Mapping | Sequence | Set) and packages <= _PLAIN_PACKAGES


def is_code(value: Any) -> bool:
    """Say whether a value is a function or a class, which the program makes again and no file holds."""
    if isinstance(value, type | functools.partial) or inspect.isroutine(value):
        return True
    return callable(value) and (type(value).__name__ == "ufunc" or hasattr(value, "__wrapped__"))


def code_name(value: Any) -> str:
    while isinstance(value, functools.partial):
        value = value.func
    return str(getattr(value, "__name__", type(value).__name__))


def code_sign(value: Any) -> tuple[str, str]:
    """Return a function's name and its instructions, which also tell one lambda from another."""
    while isinstance(value, functools.partial):
        value = value.func
    if not isinstance(code := getattr(value, "__code__", None), types.CodeType):
        return code_name(value), ""
    numbers = [each for each in code.co_consts if type(each) in (int, float)]
    return code_name(value), f"{code.co_code.hex()}{numbers}{code.co_names}"


def is_mutable(value: Any) -> bool:
    options = getattr(type(value), "__dataclass_params__", None)
    if isinstance(value, _IMMUTABLE) or (options and options.frozen):
        return False
    kind: Any = type(value)
    return kind.__hash__ in (None, object.__hash__)  # what hashes by value must not change


def _base(kind: type) -> Any:
    return next((base for base in _BASES if issubclass(kind, base)), None)


@per_class
def _slots(kind: type) -> dict[str, Any]:
    """Return the descriptors of the attributes that are not in an instance's `__dict__`."""
    slots = {
        name: member
        for each in kind.__mro__
        if "__slots__" in vars(each)
        for name, member in vars(each).items()
        if isinstance(member, types.MemberDescriptorType)
    }
    return slots | ({FACTORY: vars(defaultdict)[FACTORY]} if issubclass(kind, defaultdict) else {})


def _namespace(value: Any) -> dict[str, Any]:
    """Return the instance's `__dict__`, or a spare dict if it has none of its own."""
    if isinstance(inspect.getattr_static(type(value), "__dict__", None), property):
        return {}
    try:
        found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found


def content_of(value: Any) -> Any:
    """Return an instance's content as a built-in value, or `None` if it has only attributes."""
    base = _base(type(value))
    if base is None:
        return None
    if issubclass(base, dict):
        return dict(base.items(value))
    if base is deque:
        return deque(deque.__iter__(value), value.maxlen)
    if base in (str, bytes, int, float):
        return base.__getnewargs__(value)[0]
    return base(base.__iter__(value))


def attributes_of(value: Any) -> dict[str, Any]:
    namespace = _namespace(value)
    found = {"__dict__": None} if namespace is value else dict(namespace)  # as `self.__dict__ = self` does
    for name, slot in _slots(type(value)).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def build(kind: Any, content: Any, attributes: dict[str, Any]) -> Any:
    base = _base(kind)
    if base is tuple and hasattr(kind, "n_fields"):  # such as `time.struct_time`
        return kind(content)
    if base in _IMMUTABLE:
        value = base.__new__(kind, content)
    else:
        is_namespace = issubclass(kind, types.SimpleNamespace)
        value = (base or (types.SimpleNamespace if is_namespace else object)).__new__(kind)
    refill(value, content, attributes)
    return value


def refill(value: Any, content: Any, attributes: dict[str, Any]) -> None:
    """Set the content and these attributes, past any method of the class that would check or refuse them."""
    base, slots = _base(type(value)), _slots(type(value))
    if base is deque:
        deque.__init__(value, content, content.maxlen)
    elif base in (list, set):
        base.__init__(value, content)
    elif base and issubclass(base, dict):
        base.clear(value)
        for key, item in content.items():
            base.__setitem__(value, key, item)
    namespace = _namespace(value)
    for name, item in attributes.items():
        if name in slots:
            slots[name].__set__(value, item)
        elif name == "__dict__":
            object.__setattr__(value, name, value)
        else:
            namespace[name] = item


def fits(kind: type, content: Any) -> bool:
    """Say whether saved content is of the built-in type that the class derives from."""
    base = _base(kind)
    return content is None if base is None else type(content) is (dict if issubclass(base, dict) else base)
