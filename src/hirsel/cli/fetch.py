"""This command copies what a `--snapshot` job wrote, or the code that it ran."""

from __future__ import annotations

import click

from hirsel.cli.job_names import find_job
from hirsel.cli.options import reporting, the_pool
from hirsel.cli.printing import say, show_outcome
from hirsel.model.text import counted, first_of, printable
from hirsel.model.units import format_size


@click.command()
@click.argument("id")
@click.argument("folder", required=False)
@click.option("--overwrite", is_flag=True, help="Replace files that are there already and differ.")
@click.option("--code", is_flag=True, help="Restore the code that it ran instead, into the new FOLDER.")
@reporting
def fetch(id: str, folder: str | None, overwrite: bool, code: bool, as_json: bool) -> int:
    """Copy what a --snapshot job wrote, from every node.

    FOLDER stands for the top of the project. Without it, the files go into the project if you are in it, and
    else into the current folder. It exits with 1 if any was left behind.
    """
    job = find_job(the_pool(), id)
    if code:
        if folder is None or overwrite:
            raise click.UsageError("--code needs a new FOLDER, and overwrites nothing")
        answer = job.restore_code(folder)
        show_outcome(as_json, answer, f"restored {counted(answer['files'], 'file')} in {answer['folder']}")
        return 0
    answer = job.fetch(folder, overwrite=overwrite)
    files, size = counted(len(answer["fetched"]), "file"), format_size(answer["bytes"])
    text = f"fetched {files} with {size} into {answer['folder']}"
    if answer["fetched"]:
        text += f": {printable(first_of(answer['fetched'], 5))}"
    if answer["unchanged"]:
        text += f"; it already had {len(answer['unchanged']):,}"
    show_outcome(as_json, answer, text)
    if skipped := answer["skipped"]:
        say(
            f"left {counted(len(skipped), 'file')} alone, since yours would be overwritten: "
            f"{printable(first_of(skipped, 10))}; pass --overwrite, or name another folder"
        )
    for problem in answer["problems"]:
        say(problem)
    return int(bool(skipped or answer["problems"]))
