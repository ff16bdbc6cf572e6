"""This module gives a fresh module the submodules, parameters and buffers that training gave the saved one.

It changes the module while the resume is still being planned, so that there is something to fill. Each change
is undone if the resume fails.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hirsel.checkpoint.errors import Mismatch
from hirsel.checkpoint.format import tree
from hirsel.checkpoint.format.hidden import Hidden, Part
from hirsel.checkpoint.format.tree import Kept, shown
from hirsel.checkpoint.state import holders, instances, modules, tensors, torch_internals
from hirsel.checkpoint.state.hidden import key_of

if TYPE_CHECKING:
    from hirsel.checkpoint.loading.matching import Matcher


def regrow(matcher: Matcher, hidden: Hidden, live: Any, name: str) -> None:
    nodes = modules.nodes_of(live)
    now, parts = modules.layout_of(nodes), {path: part for path, _, part in modules.parts_of(nodes)}
    for path, part in hidden.growth.items():
        if part == now.get(path):
            continue
        above, _, key = path.rpartition(".")
        if (parent := parts.get(above)) is None or (part is None and hidden.growth.get(above, 1) is None):
            continue
        if obstacle := _obstacle(hidden, nodes, path, part or now[path], parent):
            raise _refusal(key_of(name, path), obstacle)
        if part is None:
            _set(matcher, parent, now[path].role, key, None)
            continue
        if part.first_path != path and part.first_path in parts:
            new = parts[part.first_path]
        elif part.role == "module":
            new = _module(matcher, hidden, nodes, path, key_of(name, path))
        else:
            is_own = path in now and (now[path].role, now[path].first_path) == (part.role, path)
            new = _tensor(matcher, part, parts[path] if is_own else None, parent, live)
        if new is not parts.get(path):
            _set(matcher, parent, part.role, key, new)
        if part.role == "module":  # what was below the old one is gone, and the new one may have parts
            for inner in [inner for inner in now if inner.startswith(f"{path}.")]:
                if inner in hidden.growth or part.first_path != path:
                    del now[inner]
                elif new is not parts.get(path) and "." not in (rest := inner.removeprefix(f"{path}.")):
                    _set(matcher, new, now[inner].role, rest, parts[inner])
        parts[path] = new


def _refusal(name: str, obstacle: str) -> Mismatch:
    return Mismatch(
        f"{shown(name)} was added or changed in training, and cannot be rebuilt, as {obstacle}; "
        "have the program make that change before it resumes"
    )


def _obstacle(hidden: Hidden, nodes: list[modules.Node], path: str, part: Part, parent: Any) -> str | None:
    if not path:
        return "its class changed"
    if part.role in ("lazy", "sharded"):
        return f"it is {part.role}"
    if part.role != "buffer" and any(n.ddp and f"{path}.".startswith(n.path and f"{n.path}.") for n in nodes):
        return "DDP would not know of it"
    hooks = hidden.held.get(f"module {path.rpartition('.')[0]}", {}).get(holders.HOOKS)
    return "it came with hooks" if hooks and not holders.has_hooks(parent, hooks.outline) else None


def _set(matcher: Matcher, parent: Any, role: str, key: str, value: Any) -> None:
    table = torch_internals.tables(parent)[role if role in ("module", "buffer") else "parameter"]
    before, attribute = dict(table), {key: vars(parent).pop(key)} if key in vars(parent) else {}

    def undo() -> None:
        table.clear()
        table.update(before)
        vars(parent).update(attribute)

    matcher.changes.made(undo)
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value


def _tensor(matcher: Matcher, part: Part, old: Any, parent: Any, root: Any) -> Any:
    """Return a tensor to fill. A parameter stays the same object, since an optimizer may hold it."""
    torch = tensors.imported()
    nearby = (each for module in (parent, root) for each in (*module.parameters(), *module.buffers()))
    device = old.device if old is not None else next((each.device for each in nearby), "cpu")
    if not isinstance(dtype := vars(torch).get(part.kind.removeprefix("torch.")), torch.dtype):
        raise Mismatch(f"this PyTorch has no type {shown(part.kind)}")
    data = torch.empty(part.shape, dtype=dtype, device=device)
    if part.role == "buffer":
        return data
    if old is None:
        return torch.nn.Parameter(data, requires_grad=data.is_floating_point() or data.is_complex())
    before, old.data = old.data, data
    matcher.changes.made(lambda: setattr(old, "data", before))
    return old


def _module(matcher: Matcher, hidden: Hidden, nodes: list[modules.Node], path: str, name: str) -> Any:
    """Build a module from its attributes, with no call of its constructor. Its parts follow it."""
    base, part = tensors.imported().nn.Module, hidden.growth[path]
    assert part is not None
    if (kind := matcher.classes.subclass(base, *part.kind.split(":", 1))) is None:
        raise _refusal(name, f"this program has not defined the class {shown(part.kind)}")
    base.__init__(module := object.__new__(kind))
    held = hidden.held.get(f"module {path}", {})
    for key, each in held.items():
        if each.status == "lost":
            raise _refusal(name, f"a checkpoint cannot hold its {shown(key)}")
        value = tree.decode(each.node, matcher.classes)
        if isinstance(value, Kept) and not value.name.startswith(tree.IN_STATE):
            value = value.kind or _siblings_function(nodes, kind, key, value.name, name)
        if key != holders.EMPTY:
            vars(module)[key] = value if instances.is_code(value) or tree.is_literal(value) else None
            continue
        for role, empty in value:
            torch_internals.tables(module)[role][empty] = None
    return module


def _siblings_function(nodes: list[modules.Node], kind: type, key: str, wanted: str, name: str) -> Any:
    for function in (vars(node.module).get(key) for node in nodes if type(node.module) is kind):
        is_bound = modules.is_module(getattr(function, "__self__", None))
        if instances.is_code(function) and instances.code_name(function) == wanted and not is_bound:
            return function
    raise _refusal(name, f"its {shown(key)} is a function, and a checkpoint holds no code")
