"""`python -m released.messages` records one frame of every message, as the installed Hirsel writes it.

The file is named after the keeper's revision. Never change the file of a revision that was released.
"""

import json
from pathlib import Path

import msgspec
from msgspec import inspect

from hirsel.model import messages
from hirsel.model.revisions import KEEPER_REVISION
from hirsel.node.keeper import journal
from hirsel.node.launch import protocol
from hirsel.node.probe import protocol as probe

PLAIN = {
    inspect.IntType: 7,
    inspect.FloatType: 1.5,
    inspect.StrType: "text",
    inspect.BytesType: b"\xff",
    inspect.BoolType: True,
    inspect.AnyType: "any",
}


def tagged_classes():
    """Each class that is told from others by a tag, by that tag."""
    found = {}
    for module in (messages, protocol, journal, probe):
        for kind in vars(module).values():
            if isinstance(kind, type) and issubclass(kind, msgspec.Struct) and kind is not messages.Message:
                found |= {kind.__struct_config__.tag: kind} if kind.__struct_config__.tag else {}
    return found


def example(kind):
    """A value of the type, with every field filled in."""
    match kind:
        case inspect.StructType():
            return kind.cls(**{field.name: example(field.type) for field in kind.fields})
        case inspect.UnionType():
            return example(next(each for each in kind.types if not isinstance(each, inspect.NoneType)))
        case inspect.LiteralType():
            return kind.values[0]
        case inspect.TupleType():
            return [example(each) for each in kind.item_types]
        case inspect.CollectionType():
            return [example(kind.item_type)]
        case inspect.DictType():
            return {example(kind.key_type): example(kind.value_type)}
        case inspect.Metadata():
            return example(kind.type)
    return PLAIN[type(kind)]


if __name__ == "__main__":
    frames = {
        tag: msgspec.msgpack.encode(example(inspect.type_info(kind))).hex()
        for tag, kind in sorted(tagged_classes().items())
    }
    Path(__file__).with_name(f"messages-{KEEPER_REVISION}.json").write_text(
        json.dumps(frames, indent=1) + "\n"
    )
