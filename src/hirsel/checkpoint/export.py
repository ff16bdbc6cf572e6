"""This module writes one checkpoint's arrays, whole and verified, as one ordinary safetensors file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from hirsel.checkpoint.errors import CheckpointError, Damaged, NoUsableCheckpoint, cause
from hirsel.checkpoint.format import dtypes, shard, tree
from hirsel.checkpoint.format.boxes import strides_of, whole_of
from hirsel.checkpoint.format.manifest import Entry
from hirsel.checkpoint.inspection import Folders
from hirsel.checkpoint.loading.fetch import Fetcher
from hirsel.checkpoint.loading.reads import Part, Reads
from hirsel.checkpoint.ranks.channel import Channel
from hirsel.checkpoint.ranks.wire import SingleRankWire
from hirsel.checkpoint.storage.writing import NewFile
from hirsel.model.errors import BadRequest, NotFound, did_you_mean
from hirsel.model.text import quoted, quoted_path
from hirsel.model.units import MIB

_BATCH = 256 * MIB
_TIMEOUT = 1800


@dataclass(frozen=True)
class Exported:
    """This describes the file that an export wrote, and the damaged checkpoints that it passed over."""

    path: str
    step: int
    checkpoint: str
    tensors: int
    size_bytes: int
    skipped: list[str]


def export(
    folders: Folders, path: str | None, key: str | None, on_bytes: Callable[[int, int], None]
) -> Exported:
    """Export the newest usable checkpoint. With `key`, take only what is under it, and drop that prefix."""
    skipped: list[str] = []
    for found in folders.found:
        if found.unfinished:
            continue
        try:
            fetcher = Fetcher(Channel(SingleRankWire(), _TIMEOUT), folders.places, folders.sources, found)
            step, entries = fetcher.manifest.step, _selected(_entries(fetcher), key)
            target = path or f"step-{step}.safetensors"
            size = _write(fetcher, entries, target, on_bytes)
            return Exported(target, step, found.generation.name, len(entries), size, skipped)
        except Damaged as error:
            skipped.append(f"step {found.generation.step} ({found.generation.name}) is damaged: {error}")
    raise NoUsableCheckpoint("\n".join(["no checkpoint can be exported", *skipped]))


def _entries(fetcher: Fetcher) -> dict[str, Entry]:
    """Return the arrays by name. Tied ones appear under each of their keys, as `load_state_dict` expects."""
    manifest, found = fetcher.manifest, dict[str, Entry]()
    references = list(tree.references(tree.decode(manifest.tree)))
    has_own = any(isinstance(each, tree.OwnRef) and not each.is_generator for _, each in references)
    records = fetcher.records(range(len(manifest.shards)) if has_own else ())

    def add(name: str, reference: tree.ArrayRef | tree.OwnRef, table: dict[str, Entry]) -> None:
        if isinstance(reference, tree.ArrayRef):
            if reference.name not in table:
                raise Damaged(f"the tree refers to an array {tree.shown(reference.name)} that is not listed")
            name = name.encode(errors="backslashreplace").decode()
            while name in found or name in shard.RESERVED:
                name += "#"
            found[name] = table[reference.name]

    for name, reference in references:
        add(name, reference, manifest.arrays)
        for rank, record in records.items() if isinstance(reference, tree.OwnRef) else ():
            for inner, each in tree.references(
                tree.decode(record.values.get(reference.name)), f"{name}.rank{rank}"
            ):
                add(inner, each, record.arrays)
    return found


def _selected(entries: dict[str, Entry], key: str | None) -> dict[str, Entry]:
    if key is None:
        return entries
    chosen = {
        name.removeprefix(f"{key}."): entry
        for name, entry in entries.items()
        if f"{name}.".startswith(f"{key}.")
    }
    if not chosen:
        keys = dict.fromkeys(name.partition(".")[0] for name in entries)
        raise NotFound(f"the checkpoint has no arrays under {quoted(key)}{did_you_mean(key, keys)}")
    return chosen


def _write(
    fetcher: Fetcher, entries: dict[str, Entry], path: str, on_bytes: Callable[[int, int], None]
) -> int:
    if os.path.exists(path) and not os.path.isfile(path):
        raise BadRequest(f"cannot export to {quoted_path(path)}: it is not a file")
    ordered = sorted(entries.items(), key=lambda pair: -dtypes.alignment(pair[1].dtype))
    rows, total = [], 0
    for name, entry in ordered:
        size = dtypes.bytes_in(entry.dtype, entry.shape)
        rows.append((name, entry.dtype, entry.shape, total, size))
        total += size
    metadata = msgspec.json.encode({"__metadata__": {"format": "pt", "step": str(fetcher.manifest.step)}})
    header = shard.header([metadata[1:-1], shard.entries(rows)])
    partial, done = f"{path}.{os.getpid()}.partial", 0
    try:
        with NewFile(partial, direct=False) as file:
            file.write(memoryview(header))
            for data in _contents(fetcher, [entry for _, entry in ordered]):
                file.write(data)
                on_bytes(done := done + len(data), total)
        os.replace(partial, path)
    except OSError as error:
        raise CheckpointError(f"cannot write {quoted_path(path)}: {cause(error)}") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)
    return len(header) + total


def _contents(fetcher: Fetcher, entries: list[Entry]) -> Iterator[memoryview]:
    """Yield the arrays' bytes in batches, so that the largest array bounds memory and not the checkpoint."""
    reads, batch, size = Reads(fetcher.manifest), [], 0
    for count, entry in enumerate(entries, 1):
        batch.append((entry, reads.want(entry, whole_of(entry.shape))))
        if (size := size + dtypes.bytes_in(entry.dtype, entry.shape)) >= _BATCH or count == len(entries):
            fetcher.fill(reads)
            yield from (_joined(reads, *each) for each in batch if each[1])
            reads, batch, size = Reads(fetcher.manifest), [], 0


def _joined(reads: Reads, entry: Entry, parts: list[Part]) -> memoryview:
    if len(parts) == 1:
        return reads.bytes_of(parts[0])
    data = memoryview(bytearray(dtypes.bytes_in(entry.dtype, entry.shape)))
    element = np.dtype(f"V{dtypes.itemsize(entry.dtype)}")
    whole = np.ndarray(entry.shape, element, data)
    for part in parts:
        strides = [stride * element.itemsize for stride in strides_of(part.box.shape)]
        source = np.ndarray(part.box.shape, element, reads.bytes_of(part), 0, strides)
        whole[part.box.slices_in(whole_of(entry.shape))] = source
    return data
