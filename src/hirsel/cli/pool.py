"""These commands maintain the pool: `doctor`, `clear` and `prune`."""

from __future__ import annotations

import functools
import operator

import click

from hirsel.cli.job_names import ENDED, find_ids
from hirsel.cli.options import reporting, the_pool
from hirsel.cli.printing import say, show_json, show_lines, show_outcome, table
from hirsel.client.jobs import path_of
from hirsel.model.errors import Conflict
from hirsel.model.text import counted
from hirsel.model.units import format_size


@click.command()
@click.option("--config", metavar="FILE", help="Check this config, and probe this machine with it.")
@click.option("--run", is_flag=True, help="Try this machine's free cards with real jobs, for about a minute.")
@reporting
def doctor(config: str | None, run: bool, as_json: bool) -> int:
    """Say what was found, and what to do about what was not.

    With --run it runs a self-test instead, prints a report that suits a bug report, and exits with 0 only if
    every check that applies holds. The self-test uses the running pool. With none, or with --config, it
    starts a temporary one.
    """
    if run:
        from hirsel.cli.lifecycle import node_flags
        from hirsel.cli.selftest import self_test

        if config and click.get_current_context().meta.get("pool"):
            raise click.UsageError(
                "with --run, --config starts a temporary pool and --pool names one; choose one"
            )
        return self_test(the_pool(), node_flags({"config": config}).get("config"), as_json)
    from hirsel.daemon.doctor import examine

    findings = examine(the_pool(), config)
    if as_json:
        show_json({"findings": findings})
        return 0
    rows: list[tuple[object, ...]] = []
    for finding in findings:
        rows.append(
            (finding["level"], " ".join(filter(None, [finding["node"], finding["subject"]])), finding["text"])
        )
        if finding["advice"]:
            rows.append(("", "", finding["advice"]))
    show_lines(table(rows))
    return 0


@click.command()
@click.argument("card")
@click.option("--node", help="The card's node, where its index alone does not tell.")
@reporting
def clear(card: str, node: str | None, as_json: bool) -> int:
    """Clear a card's fault, and try it again.

    CARD is its index, its UUID or the start of it, or its PCI address.
    """
    answer = the_pool().request("POST", "/v1/cards/clear", {"card": card, "node": node})
    outcome = f"is still unhealthy: {answer['problem']}" if answer["problem"] else "has no fault now"
    show_outcome(as_json, answer, f"card {answer['uuid']} on {answer['node']} {outcome}")
    return int(bool(answer["problem"]))


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--older-than", metavar="DURATION", help="In place of the config's keep_for. [default: 30d]")
@click.option("--checkpoints", is_flag=True, help="Also delete default checkpoints whose jobs are gone.")
@click.option("--unfetched", is_flag=True, help="Also delete files of --snapshot jobs that nobody fetched.")
@reporting
def prune(
    ids: tuple[str, ...], older_than: str | None, checkpoints: bool, unfetched: bool, as_json: bool
) -> int:
    """Delete old jobs and their logs now, or the jobs ID.

    With ID, --checkpoints deletes only those jobs' own. A folder named with --checkpoint-dir and an --output
    file are never touched.
    """
    if ids and older_than is not None:
        raise click.UsageError("name the jobs or pass --older-than, not both")
    pool, answers = the_pool(), []
    paths = list(dict.fromkeys(map(path_of, find_ids(pool, ids, ENDED))))
    for path in paths if paths[1:] else ():  # so that a mistake among several deletes nothing
        if "index" in (job := pool.request("GET", path)) or job["ended_at"] is None:
            paths = [path]
            break
    for path in paths or ["/v1"]:
        body = {"older_than": older_than, "checkpoints": checkpoints, "unfetched": unfetched}
        answers.append(pool.request("POST", f"{path}/prune", body, None))
        if checkpoints and "problems" not in answers[-1]:
            raise Conflict("the running pool is too old for --checkpoints; upgrade it")
    keys = dict.fromkeys(key for each in answers for key in each)
    total = {key: functools.reduce(operator.add, (x[key] for x in answers if key in x)) for key in keys}
    text = f"pruned {counted(total['pruned'], 'job')}"
    if checkpoints:
        folders, size = total["checkpoint_folders"], format_size(total["checkpoint_bytes"])
        text += f", and {counted(folders, 'folder')} of checkpoints with {size}"
    elif not total["pruned"] and older_than is None and not total.get("problems"):
        text += "; `hirsel prune ID` or `hirsel prune --older-than 0` deletes newer ones"
    show_outcome(as_json, total, text)
    for problem in total.get("problems", ()):
        say(problem)
    return int(bool(total.get("problems")))
