"""This module turns values into JSON and back, exactly.

Every JSON object is a tag, and a tag can build only the types below. Kinds of value that were added after
the first release all use the tag `composite`, whose unknown kinds that release refuses by name.
"""

from __future__ import annotations

import base64
import contextlib
import copy
import enum
import functools
import math
import struct
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import msgspec
import numpy as np

from hirsel.checkpoint.errors import Damaged, Unstorable, cause
from hirsel.checkpoint.format import dtypes, standard
from hirsel.model.text import printable

MAX_DEPTH = 64
IN_STATE = "="
"""A `Kept` name that begins with this goes on with the key of an object that the state holds."""
_MAPPINGS: dict[str, Callable[[], Any]] = {"dict": dict, "ordered": OrderedDict, "counter": Counter} | {
    f"default-{kind.__name__}": functools.partial(defaultdict, kind) for kind in (list, dict, set, int, float)
}
_FACTORIES = {
    kind.__name__: kind
    for kind in (list, dict, set, frozenset, tuple, int, float, bool, str, bytes, deque, OrderedDict, Counter)
}
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_OTHER_KINDS: set[type] = set()
_MAPPING_TAGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered", Counter: "counter"}


class ArrayRef(msgspec.Struct, gc=False):
    """This stands for an array in a decoded tree, by its name in the table of arrays."""

    name: str


class OwnRef(msgspec.Struct):
    """This stands for a value that is in each rank's record."""

    name: str
    is_generator: bool


class ObjectRef(msgspec.Struct):
    """This stands for an object with `state_dict()`. `extra` is the order of DDP's buckets, if saved."""

    state: Any
    extra: Any


class Composite(msgspec.Struct):
    """This is a value that only its library can build from the parts, such as a sparse tensor."""

    kind: str
    parts: list[Any]


class Instance(msgspec.Struct):
    """This is an instance of one of the program's classes: its built-in content, and its attributes."""

    kind: Any
    """This is the class, or an `Unknown`."""
    first_key: str
    """This is the first key at which the state held this very object."""
    content: Any
    attributes: dict[str, Any]


class Unknown(msgspec.Struct, frozen=True):
    """This stands for a class, or a member of an enum, that the reading program has not defined."""

    name: str


class Kept(msgspec.Struct):
    """This stands for a function or a class. It is not saved, and the live one in its place stays."""

    name: str
    kind: Any = None
    """For a class whose instances can be saved, this is the class if the program has defined it."""


class ClassFinder(Protocol):
    """This finds classes that the program has already defined, or else returns `None`."""

    def named(self, module: str, name: str) -> Any: ...

    def named_tuple(self, name: str, fields: tuple[str, ...]) -> Any: ...


def class_name(kind: type) -> list[str]:
    return [kind.__module__, kind.__qualname__]


def child(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def shown(name: str) -> str:
    return f"'{printable(name[:300])}'"


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(type(value), "_fields")


class Encoder:
    """An encoder turns plain values into JSON. A subclass handles further types in `other`."""

    def other(self, value: Any, name: str, depth: int) -> Any:
        raise Unstorable(
            f"cannot save {shown(name)}, which is of type {type(value).__qualname__}: a state holds arrays, "
            "tensors, random generators, objects with state_dict() and load_state_dict(), dataclasses, and "
            "plain values"
        )

    def encode(self, value: Any, name: str, depth: int = 0) -> Any:
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if -(2**63) <= value < 2**63 else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
        if kind is str:
            return value if _is_utf8(value) else {"str": _text(value.encode("utf-8", "surrogatepass"))}
        if depth > MAX_DEPTH:
            raise Unstorable(f"cannot save {shown(name)}: it holds itself, or nests over {MAX_DEPTH} deep")
        if kind is list:
            return self._items(value, name, depth)
        if kind is tuple:
            return {"tuple": self._items(value, name, depth)}
        if kind in _MAPPING_TAGS:
            return {_MAPPING_TAGS[kind]: self.mapping(value, name, depth)}
        return self._rare(value, kind, name, depth)

    def mapping(self, value: Any, name: str, depth: int) -> Any:
        if all(type(key) is str and key.isascii() for key in value):
            return {key: self.encode(item, child(name, key), depth + 1) for key, item in value.items()}
        return [
            [PLAIN.encode(key, child(name, key), depth + 1), self.encode(item, child(name, key), depth + 1)]
            for key, item in value.items()
        ]

    def _items(self, values: Iterable[Any], name: str, depth: int) -> list[Any]:
        return [
            item  # long logs of numbers are common, and need neither a name nor a call
            if type(item) in (int, float) and -9e18 < item < 9e18
            else self.encode(item, f"{name}.{index}", depth + 1)
            for index, item in enumerate(values)
        ]

    def _rare(self, value: Any, kind: type, name: str, depth: int) -> Any:
        if kind in _OTHER_KINDS:  # a large state is mostly tensors, which need none of the tests below
            return self.other(value, name, depth)
        if kind in (bytes, bytearray):
            return {kind.__name__: _text(value)}
        if kind is complex:
            return {"complex": struct.pack(">dd", value.real, value.imag).hex()}
        if kind is range:
            return {"range": self._items((value.start, value.stop, value.step), name, depth)}
        if kind in (set, frozenset):  # sorted, because each process has an order of its own
            return {kind.__name__: sorted(PLAIN._items(value, name, depth), key=msgspec.json.encode)}
        if kind is deque:
            return {"deque": [value.maxlen, self._items(value, name, depth)]}
        if kind is defaultdict and value.default_factory in (list, dict, set, int, float):
            return {f"default-{value.default_factory.__name__}": self.mapping(value, name, depth)}
        if isinstance(value, enum.Enum):
            bits = value.value if isinstance(value, enum.Flag) else None
            return {"composite": ["enum", *class_name(kind), *self._items((value.name, bits), name, depth)]}
        if parts := standard.taken_apart(value):
            return {"composite": PLAIN._items(parts, name, depth)}
        if isinstance(value, np.dtype) and (dtype := dtypes.name_of(value)):
            return {"composite": ["numpy-dtype", dtype]}
        if is_named_tuple(value):
            return {"named": [kind.__name__, list(value._fields), self._items(value, name, depth)]}
        if isinstance(value, np.generic) and (dtype := dtypes.name_of((array := np.asarray(value)).dtype)):
            return {"scalar": [dtype, _text(array.tobytes())]}
        if hasattr(kind, "__torch_function__") or kind is np.ndarray:
            _OTHER_KINDS.add(kind)
        return self.other(value, name, depth)


PLAIN = Encoder()


def _is_utf8(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text)


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def decode(node: Any, classes: ClassFinder | None = None) -> Any:
    """Return the value, with references in place of all that is not plain."""
    try:
        return _decode(node, 0, classes)
    except (
        TypeError,
        ValueError,
        LookupError,
        AttributeError,
        ArithmeticError,
        OSError,
        struct.error,
    ) as error:
        raise Damaged(f"the tree of values is malformed: {printable(cause(error)[:200])}") from None


def _decode(node: Any, depth: int, classes: ClassFinder | None) -> Any:
    if type(node) not in (list, dict):
        return node
    if depth > 2 * MAX_DEPTH:
        raise ValueError("it nests too deep")
    if type(node) is list:
        return [_decode(item, depth + 1, classes) for item in node]
    ((tag, body),) = node.items()
    if tag == "array" and type(body) is str:
        return ArrayRef(body)
    if tag in _MAPPINGS:
        mapping = _MAPPINGS[tag]()
        for key, item in body.items() if type(body) is dict else body:
            mapping[_decode(key, depth + 1, classes)] = _decode(item, depth + 1, classes)
        return mapping
    return _build(tag, _decode(body, depth, classes), classes)


def _build(tag: str, body: Any, classes: ClassFinder | None) -> Any:
    match tag, body:
        case "own" | "generator", str():
            return OwnRef(body, tag == "generator")
        case "object", [state, extra]:
            return ObjectRef(state, extra)
        case "composite", [str() as kind, *parts]:
            return _composite(kind, parts, classes)
        case "tuple" | "set" | "frozenset", list():
            return {"tuple": tuple, "set": set, "frozenset": frozenset}[tag](body)
        case "int", str():
            return int(body, 16)
        case "float", str():
            return struct.unpack(">d", bytes.fromhex(body))[0]
        case "complex", str():
            return complex(*struct.unpack(">dd", bytes.fromhex(body)))
        case "str", str():
            return base64.b64decode(body).decode("utf-8", "surrogatepass")
        case "bytes", str():
            return base64.b64decode(body)
        case "bytearray", str():
            return bytearray(base64.b64decode(body))
        case "range", [start, stop, step]:
            return range(start, stop, step)
        case "deque", [limit, list() as items]:
            return deque(items, limit)
        case "named", [str() as name, list() as fields, list() as items] if len(fields) == len(items):
            own = classes and classes.named_tuple(name, tuple(fields))
            return tuple.__new__(own or _named_tuple(name, tuple(fields)), items)
        case "scalar", [str() as dtype, str() as data]:
            return np.frombuffer(bytearray(base64.b64decode(data)), dtypes.numpy_type(dtype))[0]
    raise ValueError(f"the tag {tag[:40]!r} is unknown, or holds the wrong thing")


def _composite(kind: str, parts: list[Any], classes: ClassFinder | None) -> Any:
    if kind in standard.BUILDERS:
        return standard.BUILDERS[kind](*parts)
    match kind, parts:
        case "numpy-dtype", [str() as dtype]:
            return dtypes.numpy_type(dtype)
        case "enum", [str() as module, str() as name, member, bits]:
            found = classes and classes.named(module, name)
            if isinstance(found, enum.EnumMeta) and member in found.__members__:
                return found.__members__[member]
            if found and issubclass(found, enum.Flag) and type(bits) is int:
                with contextlib.suppress(ValueError):
                    return found(bits)
            return Unknown(f"{module}.{name}.{member or bits}")
        case "instance", [str() as module, str() as name, str() as key, content, dict() as attributes]:
            found = classes and classes.named(module, name)
            return Instance(found or Unknown(f"{module}.{name}"), key, content, attributes)
        case "code", [str() as name]:
            return Kept(name)
        case "code", [str() as name, str() as module, str() as qualified]:
            built_in = _FACTORIES.get(qualified) if module in ("builtins", "collections") else None
            return Kept(name, built_in or (classes and classes.named(module, qualified)))
    return Composite(kind, parts)


@functools.lru_cache(maxsize=64)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)


def members(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the keys and items of a container that can hold arrays, and nothing for any other value."""
    if isinstance(value, dict):
        return iter(value.items())
    return enumerate(value) if isinstance(value, list | tuple | deque) else iter(())


def is_literal(saved: Any) -> bool:
    """Say whether a decoded value is complete as it is, with no reference in it."""
    if type(saved) in SCALARS:
        return True
    if isinstance(saved, dict | set | frozenset) and not all(map(is_literal, saved)):
        return False
    is_reference = isinstance(saved, ArrayRef | OwnRef | ObjectRef | Composite | Instance | Kept | Unknown)
    return not is_reference and all(is_literal(item) for _, item in members(saved))


def rebuilt(container: Any, items: dict[Any, Any]) -> Any:
    """Return a container of the same kind that holds these items, which are keyed as by `members`."""
    if isinstance(container, tuple):
        return tuple.__new__(type(container) if is_named_tuple(container) else tuple, items.values())
    container = copy.copy(container)
    for key, item in items.items():
        container[key] = item
    return container


def references(value: Any, name: str = "") -> Iterator[tuple[str, ArrayRef | OwnRef]]:
    """Yield every reference in a decoded value, with the key that leads to it."""
    if isinstance(value, ArrayRef | OwnRef):
        yield name, value
    elif isinstance(value, Instance):
        yield from references(value.content, name)
        yield from references(value.attributes, name)
    elif isinstance(value, Composite) and value.kind.startswith("jax") and value.parts:
        yield from references(value.parts[0], name)
    elif isinstance(value, ObjectRef | Composite):
        yield from references(value.state if isinstance(value, ObjectRef) else value.parts, name)
    else:
        for key, item in members(value):
            yield from references(item, child(name, key))


def differences(ours: Any, theirs: Any, name: str = "") -> Iterator[str]:
    """Yield the keys at which two decoded values differ."""
    if isinstance(ours, ObjectRef) and isinstance(theirs, ObjectRef):
        yield from differences(ours.state, theirs.state, name)
    elif isinstance(ours, Instance) and isinstance(theirs, Instance) and ours.kind == theirs.kind:
        yield from differences(ours.content, theirs.content, name)
        yield from differences(ours.attributes, theirs.attributes, name)
    elif isinstance(ours, dict) and isinstance(theirs, dict):
        yield from (child(name, key) for key in ours.keys() ^ theirs.keys())
        for key in filter(theirs.__contains__, ours):
            yield from differences(ours[key], theirs[key], child(name, key))
    elif repr(ours) != repr(theirs):  # NaN equals NaN here, and 1 does not equal 1.0
        yield name
