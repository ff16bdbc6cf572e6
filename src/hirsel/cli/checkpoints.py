"""These commands inspect checkpoints. They need a pool only for a job's id, and load NumPy as they run."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from typing import TYPE_CHECKING

import click

from hirsel.cli.options import reporting
from hirsel.cli.printing import ProgressLine, say, show_json, show_lines, table
from hirsel.client.location import NotRunning
from hirsel.model.errors import NotFound
from hirsel.model.text import counted, quoted_path
from hirsel.model.units import format_size

if TYPE_CHECKING:
    from hirsel.checkpoint.inspection import Folders, Summary

_OTHER_FORMATS = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".npy", ".npz", ".h5", ".onnx")
_also = click.option("--also", metavar="DIR", multiple=True, help="The same folder on another node's disk.")
_step = click.option("--step", type=click.IntRange(0), metavar="N", help="Only this step.")


def _amount(done: int, total: int) -> str:
    return f"{format_size(done)} of {format_size(total)} ({100 * done // max(total, 1)}%)"


@click.group()
def checkpoint() -> None:
    """List, verify and export checkpoints.

    DIR is a run's checkpoint folder, or one checkpoint in it. Where no folder has that name, it may be a
    job's id or name, a task's id, or `last`. The checkpoints are then read from the nodes that hold them.
    """


def _is_job(folder: str) -> bool:
    return folder != "" and os.sep not in folder and not os.path.isdir(folder)


def _none_in(folder: str) -> str:
    return (
        f"job {folder} has no checkpoint" if _is_job(folder) else f"{quoted_path(folder)} holds no checkpoint"
    )


def _open(folder: str, also: tuple[str, ...], step: int | None = None) -> Folders:
    from hirsel.checkpoint.inspection import Folders

    if not _is_job(folder):
        return Folders([folder, *also], step)
    from hirsel.cli.job_checkpoints import sources_of

    try:
        return Folders(also, step, sources_of(folder))
    except (NotFound, NotRunning) as error:
        raise NotFound(f"{quoted_path(folder)} is not a folder, and {error}") from None


def _folders(folder: str, also: tuple[str, ...], step: int | None) -> Folders:
    folders = _open(folder, also, step)
    if all(found.unfinished for found in folders.found):
        raise NotFound(_none_in(folder) + f" of step {step}" * (step is not None))
    return folders


def _report(summaries: list[Summary], as_json: bool) -> None:
    if as_json:
        show_json([dataclasses.asdict(summary) for summary in summaries])
        return
    rows: list[tuple[object, ...]] = [("STEP", "STATE", "RANKS", "SIZE", "SAVED", "NAME")]
    for each in summaries:
        saved = each.saved_at and time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(each.saved_at))
        size = each.size_bytes and format_size(each.size_bytes)
        rows.append((each.step, each.state, each.ranks, size, saved, each.name))
    problems = [f"step {each.step}: {problem}" for each in summaries for problem in each.problems]
    show_lines([*table(rows), *([""] if problems else []), *problems])


@checkpoint.command("ls")
@click.argument("folder", metavar="DIR|ID")
@_also
@reporting
def list_checkpoints(folder: str, also: tuple[str, ...], as_json: bool) -> None:
    """List checkpoints, oldest first. This reads the manifests, and not the data."""
    folders = _open(folder, also)
    summaries = [summary for found in reversed(folders.found) if (summary := folders.summarize(found))]
    if summaries or as_json:
        _report(summaries, as_json)
    else:
        say(_none_in(folder))


@checkpoint.command()
@click.argument("folder", metavar="DIR|ID")
@_step
@_also
@reporting
def verify(folder: str, step: int | None, also: tuple[str, ...], as_json: bool) -> int:
    """Check every byte of every copy. Exits with 1 if any is damaged."""
    folders = _folders(folder, also, step)
    total, done = folders.bytes_to_verify(), 0
    with contextlib.closing(ProgressLine()) as progress:

        def advance(count: int) -> None:
            nonlocal done
            progress.show(f"verified {_amount(done := done + count, total)}")

        summaries = [each for found in reversed(folders.found) if (each := folders.summarize(found, advance))]
    _report(summaries, as_json)
    return int(any(summary.problems for summary in summaries))


@checkpoint.command()
@click.argument("folder", metavar="DIR|ID")
@click.argument("file", required=False)
@click.option("-o", "--output", metavar="FILE", help="The same as FILE. [default: step-N.safetensors]")
@click.option("--key", help="Only the arrays under this key, such as model, named without it.")
@_step
@_also
@reporting
def export(
    folder: str,
    file: str | None,
    output: str | None,
    key: str | None,
    step: int | None,
    also: tuple[str, ...],
    as_json: bool,
) -> None:
    """Write the newest usable checkpoint's arrays to one safetensors file."""
    from hirsel.checkpoint.export import export

    if file and output:
        raise click.UsageError("give FILE or --output, not both")
    with contextlib.closing(ProgressLine()) as progress:
        folders = _folders(folder, also, step)
        done = export(folders, file or output, key, lambda *at: progress.show(f"exported {_amount(*at)}"))
    for reason in done.skipped:
        say(reason)
    if done.path.lower().endswith(_OTHER_FORMATS):
        say(f"warning: despite its name, {quoted_path(done.path)} is a safetensors file; read it as one")
    if as_json:
        show_json(dataclasses.asdict(done))
    else:
        what = f"{counted(done.tensors, 'tensor')}, {format_size(done.size_bytes)}"
        say(f"wrote step {done.step} to {quoted_path(done.path)}: {what}")
