"""Several commands share these options. Their values stay text, for the pool to check."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from hirsel.cli.printing import say
from hirsel.client.pool import InnerPool
from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted

Function = TypeVar("Function", bound=Callable[..., Any])


def _together(*decorators: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _remember_pool(ctx: click.Context, _: click.Parameter, value: str | None) -> None:
    ctx.meta["pool"] = value or ctx.meta.get("pool")


def the_pool() -> InnerPool:
    pool = InnerPool(click.get_current_context().meta.get("pool"))
    pool.line.on_notice = say
    return pool


def pool_time() -> float:
    """Return the time by the pool's clock, which this machine's need not agree with."""
    meta = click.get_current_context().meta
    if "pool_offset" not in meta:
        meta["pool_offset"] = (
            the_pool().line.request("GET", "/v1/overview", {"limit": 0})["now"] - time.monotonic()
        )
    return float(meta["pool_offset"]) + time.monotonic()


pool_option = click.option(
    "--pool", metavar="PATH", callback=_remember_pool, expose_value=False, help="A pool's home or socket."
)
reporting = _together(click.option("--json", "as_json", is_flag=True, help="Print JSON."), pool_option)

changeable_options = _together(
    click.option(
        "--gpu",
        metavar="SPEC",
        help="For each rank: cards (2), a fraction (0.5), a size (10GB), auto or an offering.",
    ),
    click.option("--isolated", is_flag=True, help="Meet a size only with a MIG instance, never a share."),
    click.option("--gpu-model", metavar="MODELS", multiple=True, help="Only these cards, as in a100,h100."),
    click.option("--device-policy", metavar="POLICY", help="cuda-required, cuda-preferred or cpu-only."),
    click.option("--cpus", metavar="N", help="CPUs for each rank; fractions are allowed. [default: 1]"),
    click.option("--mem", metavar="SIZE", help="RAM for each rank. A job over it may be stopped."),
    click.option("--time", metavar="DURATION", help="The time limit, as in 90m or 1-12:00:00, or none."),
    click.option("--grace", metavar="DURATION", help="The time between SIGTERM and SIGKILL. [default: 60s]"),
    click.option(
        "--retries",
        metavar="N",
        help="Further attempts after its own failure. [default: 0, or 3 once it has a checkpoint]",
    ),
    click.option("--priority", metavar="N", help="Higher goes first. [default: 0]"),
    click.option("--name", help="A label. [default: the name of the script or program]"),
    click.option("--max-parallel", metavar="N", help="The most tasks of an array that run at once."),
    click.option("--preemptible", is_flag=True, help="Let it start though it may be stopped and requeued."),
    click.option("--on", metavar="NODE|LABEL=VALUE", multiple=True, help="Only these nodes."),
    click.option("--exclude", metavar="NODE|LABEL=VALUE", multiple=True, help="Not these nodes."),
    click.option(
        "--requeue-at-limit",
        is_flag=True,
        help="At its time limit, queue it again if it saved a newer checkpoint.",
    ),
    click.option("--begin", metavar="TIME", help="Start no earlier, as in 22:00, 'friday 09:00' or +2h."),
    click.option("--reservation", metavar="ID", help="Run on that reservation's cards."),
)
code_options = _together(
    click.option("--snapshot", is_flag=True, help="Run in a copy of the project as it is now, on any node."),
    click.option("--cwd", metavar="FOLDER", help="Where it runs. [default: the current folder]"),
    click.option("--env", metavar="NAME=VALUE", multiple=True, help="A variable to set."),
    click.option("--clean-env", is_flag=True, help="Give it the node's login environment in place of yours."),
)
image_options = _together(
    click.option("--image", metavar="REF", help="Run in this image: a registry's, a SIF file or a folder."),
    click.option("--mount", metavar="HOST:INSIDE[:ro]", multiple=True, help="A folder for it to see too."),
)
job_options = _together(
    changeable_options,
    image_options,
    code_options,
    click.option(
        "-n",
        "--ranks",
        metavar="N|MIN:MAX",
        help="Start N ranks, all or none, with torchrun's variables; or as many as fit.",
    ),
    click.option("--nodes", metavar="N", help="Spread the ranks over exactly N nodes."),
    click.option("--each-node", is_flag=True, help="Start one rank on every node."),
    click.option("--share-cards", is_flag=True, help="Let the job's ranks share a card."),
    click.option("--mpi", is_flag=True, help="Join the ranks into one MPI world."),
    click.option("--own-dvm", is_flag=True, help="As --mpi, on a DVM that spans only the job's own nodes."),
    click.option(
        "--launcher", is_flag=True, help="Hold the ranks' places, and run the command once with {hostfile}."
    ),
    click.option("--array", metavar="0-99[%4]", help="One task for each index, which replaces {index}."),
    click.option(
        "--grid",
        metavar="NAME=V1,V2",
        multiple=True,
        help="One task for each combination, whose values replace {NAME}. 0-4 is a range.",
    ),
    click.option("--each-row", metavar="FILE", help="One task for each row of a CSV, which fills {COLUMN}."),
    click.option("--each-line", metavar="FILE", help="One task for each line, which replaces {line}."),
    click.option(
        "--after", metavar="ID", multiple=True, help="Wait for its success; be cancelled if it fails."
    ),
    click.option("--after-any", metavar="ID", multiple=True, help="Wait for its end."),
    click.option("--no-requeue", is_flag=True, help="Never start it again after a fault of the pool."),
    click.option("--output", metavar="PATTERN", help="Write its output here, as in logs/{job}-{index}.log."),
    click.option("--error", metavar="PATTERN", help="Write its standard error here, apart from the output."),
    click.option("--checkpoint-dir", metavar="DIR", help="What HIRSEL_CHECKPOINT_DIR names."),
    click.option("--resume-from", metavar="ID", help="Carry on in that job's checkpoint folder."),
    click.option("--stall-after", metavar="DURATION", help="Restart it if its steps stand still this long."),
    click.option(
        "--signal", metavar="SIGNAL@DURATION", help="Send it that long before the time limit, as in USR1@5m."
    ),
    click.option(
        "--port", metavar="[N]", help="A port for its server, in HIRSEL_PORT and {port}: N, or any."
    ),
    click.option("--notify", metavar="URL", multiple=True, help="Tell this Apprise URL of it, or none."),
    click.option(
        "--notify-on",
        metavar="EVENTS",
        multiple=True,
        help="Of start, long-wait, end, fail, preempt and idle. [default: all but start]",
    ),
    click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="[--] COMMAND..."),
)
machine_options = _together(
    click.option("--config", metavar="FILE", help="A TOML config. [default: ~/.config/hirsel/config.toml]"),
    click.option("--name", help="This node's name. [default: its host name]"),
    click.option("--cpus", metavar="N", help="The CPUs to offer."),
    click.option("--mem", metavar="SIZE", help="The RAM to offer."),
    click.option(
        "--simulate",
        metavar="MODEL[+mig|+vgpu][:COUNT],...",
        help="Offer simulated cards, as in a100-80gb:2.",
    ),
)
node_options = _together(
    machine_options,
    click.option("--foreground", is_flag=True, help="Stay in the foreground, as under systemd."),
)


class JobCommand(click.Command):
    """This is a command that takes job options. Its help groups them by topic, the everyday ones first."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, self._with_port_value(args) if "--port" in args else args)
        except click.NoSuchOption as error:
            from hirsel.cli.slurm_advice import advice_for

            if advice := advice_for(error.option_name):
                raise click.UsageError(advice) from None
            raise

    def _with_port_value(self, args: list[str]) -> list[str]:
        """Give a bare `--port` a value, or click would take the job's program for its number."""
        options = [each for each in self.params if isinstance(each, click.Option)]
        valued = {flag for each in options if not each.is_flag for flag in each.opts}
        args, at = list(args), 0
        while at < len(args) and (word := args[at]).startswith("-") and word != "--":
            if word == "--port" and not re.fullmatch(
                r"[0-9][0-9.:]*|any|none", "".join(args[at + 1 : at + 2])
            ):
                args[at] = "--port=any"
            elif word.startswith("--"):
                at += word in valued
            else:  # as in `-qn 2`, and not `-n2`
                at += f"-{word[-1]}" in valued
            at += 1
        return args

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from hirsel.cli.help_text import write_options_by_topic

        write_options_by_topic(ctx, formatter)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Keep only what was typed, so that the config's defaults can fill in the rest."""
    return {name: value for name, value in options.items() if value not in (None, False, ())}


def as_table(words: Sequence[str], flag: str, example: str) -> dict[str, str]:
    """Parse repeated flags such as `--offer gpu=2` into a dict."""
    table: dict[str, str] = {}
    for word in words:
        name, equals, value = (part.strip() for part in word.partition("="))
        if not (name and equals):
            raise BadRequest(f"{flag} {quoted(word)} must be written like {example}")
        if table.setdefault(name, value) != value:
            raise BadRequest(f"{flag} names {quoted(name)} twice")
    return table
