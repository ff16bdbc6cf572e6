"""This module walks a PyTorch module's tree, and names its parts as if no wrapper were in it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from hirsel.checkpoint.format.hidden import Part
from hirsel.checkpoint.format.tree import child
from hirsel.checkpoint.state import tensors, torch_internals
from hirsel.checkpoint.state.wrappers import unwrapped, wrapped_by


class Node(msgspec.Struct, gc=False):
    """A node is one submodule, or the root, without its wrappers."""

    path: str
    prefix: str
    """This is its path in the keys of `state_dict()`, which some wrappers lengthen."""
    module: Any
    ddp: Any


def is_module(value: Any) -> bool:
    torch = tensors.imported()
    return torch is not None and isinstance(value, torch.nn.Module)


def nodes_of(root: Any) -> list[Node]:
    """Return the modules, each before its children. One that is held at several paths comes once for each."""
    found: list[Node] = []

    def visit(module: Any, path: str, prefix: str, above: tuple[int, ...]) -> None:
        ddp = None
        while step := wrapped_by(module):
            ddp = ddp or unwrapped(module)[1]
            module, prefix = step[0], child(prefix, step[1]) if step[1] else prefix
        if id(module) not in above:
            found.append(Node(path, prefix, module, ddp))
            for key, inner in torch_internals.tables(module)["module"].items():
                if inner is not None:
                    visit(inner, child(path, key), child(prefix, key), (*above, id(module)))

    visit(root, "", "", ())
    return found


def plain_keys(nodes: list[Node], state: dict[Any, Any]) -> dict[Any, Any] | None:
    """Return each key of a module's state without the wrappers, or `None` if no wrapper shows in any."""
    paths = {node.prefix: node.path for node in nodes if node.prefix != node.path}

    def plain(key: Any) -> Any:
        prefix = key if isinstance(key, str) else ""
        while prefix := prefix.rpartition(".")[0]:
            if prefix in paths:
                return child(paths[prefix], key[len(prefix) + 1 :])
        return key

    return {key: plain(key) for key in state} if paths else None


def parts_of(nodes: list[Node]) -> Iterator[tuple[str, str, Any]]:
    """Yield the path, the role and the object of each submodule, parameter and persistent buffer."""
    for node in nodes:
        yield node.path, "module", node.module
        tables, transient = torch_internals.tables(node.module), torch_internals.transient(node.module)
        for role in ("parameter", "buffer"):
            for key, tensor in tables[role].items():
                if tensor is not None and key not in transient:
                    yield child(node.path, key), role, tensor


def layout_of(nodes: list[Node]) -> dict[str, Part]:
    is_lazy, firsts, found = tensors.imported().nn.parameter.is_lazy, dict[int, str](), {}
    for path, role, part in parts_of(nodes):
        first = firsts.setdefault(id(part), path)
        if role == "module":
            found[path] = Part("module", class_of(part), (), first)
        elif is_lazy(part):
            found[path] = Part("lazy", "", (), first)
        elif tensors.is_distributed(part):
            found[path] = Part("sharded", "", (), first)
        else:
            found[path] = Part(role, str(part.dtype), tuple(part.shape), first)  # type: ignore[arg-type]
    return found


def class_of(module: Any) -> str:
    kind = getattr(type(module), "cls_to_become", None) or type(module)  # as a lazy module will
    return f"{kind.__module__}:{kind.__qualname__}"


def growth_since(before: dict[str, Part], now: dict[str, Part]) -> dict[str, Part | None]:
    """Return the parts that differ. A lazy module gives its own tensors their shapes when it is loaded."""
    if before == now:
        return {}
    gone: dict[str, Part | None] = {path: None for path in before if path not in now}
    return gone | {
        path: part
        for path, part in now.items()
        if path not in before or (before[path] != part and before[path].role != "lazy")
    }
