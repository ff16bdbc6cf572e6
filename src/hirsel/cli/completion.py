"""This module completes commands, flags, jobs, nodes and offerings in bash, zsh and fish."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterable
from functools import partial

import click
from click.shell_completion import CompletionItem, get_completion_class

from hirsel.cli.job_text import View
from hirsel.cli.options import the_pool
from hirsel.home.files import write_all
from hirsel.model.errors import HirselError
from hirsel.model.text import printable

_REQUEST_TIMEOUT = 2.0
_Choices = Iterable[tuple[str, str]]


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
def completion(shell: str) -> None:
    """Print the script that completes commands, jobs and offerings.

    \b
    eval "$(hirsel completion bash)"    # in ~/.bashrc
    eval "$(hirsel completion zsh)"     # in ~/.zshrc, after compinit
    hirsel completion fish | source     # in ~/.config/fish/config.fish
    """
    kind = get_completion_class(shell)
    assert kind is not None
    script = kind(click.get_current_context().find_root().command, {}, "hirsel", "_HIRSEL_COMPLETE").source()
    write_all(1, script.encode())


def _ask(path: str, **fields: object) -> View:
    return dict(the_pool().request("GET", path, fields, _REQUEST_TIMEOUT))


def _jobs(state: str | None = None) -> _Choices:
    jobs = _ask("/v1/search", state=state, descending=True, limit=200)["jobs"]
    return ((job["id"], f"{job['name']}, {job['state']}") for job in jobs)


def _nodes() -> _Choices:
    return ((node["name"], node["state"]) for node in _ask("/v1/status")["nodes"])


def _offerings() -> _Choices:
    return ((each["name"], f"{each['used']} / {each['max']}") for each in _ask("/v1/offerings")["offerings"])


def _leases() -> _Choices:
    return ((each["id"], each["holder"]) for each in _ask("/v1/leases")["leases"])


def _signals() -> _Choices:
    return ((each.name.removeprefix("SIG"), signal.strsignal(each) or "") for each in signal.Signals)


_BY_FLAG: dict[str, Callable[[], _Choices]] = {
    **dict.fromkeys(("--gpu", "--offering"), _offerings),
    **dict.fromkeys(("--on", "--node"), _nodes),
    **dict.fromkeys(("--after", "--after-any", "--resume-from"), _jobs),
}
_BY_COMMAND: dict[str, Callable[[], _Choices]] = {
    **dict.fromkeys(("jobs", "show", "logs", "results", "retry"), _jobs),
    **dict.fromkeys(
        ("wait", "attach", "cancel", "signal", "exec", "forward", "update", "hold", "resume"),
        partial(_jobs, "unfinished"),
    ),
    "node": _nodes,
    "offerings": _offerings,
    "release": _leases,
}
_PATHS = {"FILE", "DIR", "PATH", "PATTERN", "CSV"}


def add_completers(command: click.Command, family: str) -> None:
    """Give each parameter of a command its completer. Only completion calls this, so it slows nothing."""
    for inner in getattr(command, "commands", {}).values():
        add_completers(inner, family)
    for parameter in command.params:
        is_argument = isinstance(parameter, click.Argument)
        source = _BY_COMMAND.get(family) if is_argument else _BY_FLAG.get(parameter.opts[-1])
        if parameter.metavar == "SIGNAL":
            parameter.shell_complete = partial(_from_pool, _signals)  # type: ignore[method-assign]
        elif source:
            parameter.shell_complete = partial(_from_pool, source)  # type: ignore[method-assign]
        elif parameter.metavar in _PATHS or parameter.name in ("command", "file"):
            parameter.shell_complete = _files  # type: ignore[method-assign]


def _files(ctx: click.Context, incomplete: str) -> list[CompletionItem]:
    return [CompletionItem(incomplete, type="file")]


def _from_pool(source: Callable[[], _Choices], ctx: click.Context, incomplete: str) -> list[CompletionItem]:
    try:
        with ctx.scope(cleanup=False):
            choices = list(source())
    except HirselError:
        return []
    return [
        CompletionItem(word, help=printable(about)) for word, about in choices if word.startswith(incomplete)
    ]
