"""What can be checked of the manual without a pool: links, names, flags and files."""

import configparser
import dataclasses
import importlib
import json
import re
import shlex
import subprocess
import tomllib

import click
import pytest
import yaml
from docs.manual import PAGES, ROOT
from docs.unrun import UNRUN

import hirsel
from hirsel.cli.main import cli
from hirsel.config.kubernetes import KEYS
from hirsel.config.settings import NodeSettings, PoolSettings, load_settings
from hirsel.devices.registry import check_settings

REFERENCE = PAGES["docs/reference.md"]
each_page = pytest.mark.parametrize("page", PAGES.values(), ids=repr)


def commands_under(group, path=()):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        if isinstance(command, click.Group):
            yield from commands_under(command, (*path, name))
        elif not command.hidden:
            yield " ".join((*path, name)), command


COMMANDS = dict(commands_under(cli))


def flags_of(command):
    options = [each for each in command.params if isinstance(each, click.Option) and not each.hidden]
    return {flag for each in options for flag in (*each.opts, *each.secondary_opts)}


def flags_in(text):
    return set(re.findall(r"`(--[a-z-]+)", text))


def parse(words, whole=True):
    """With the real command line. A mention in a sentence need not be whole."""
    command = cli
    while isinstance(command, click.Group) and words and not words[0].startswith(("-", "COMMAND")):
        command, words = command.get_command(click.Context(command), words[0]), words[1:]
        assert command is not None
    if whole and not isinstance(command, click.Group):
        command.make_context("hirsel", list(words))
    else:
        assert {word for word in words if word.startswith("--")} <= flags_of(command) | {"--help"}


def calls_in(line):
    """The arguments of each `hirsel` in a line of shell."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    calls, current = [], None
    for word in lexer:
        if not word.strip("();<>|&"):
            current = None
        elif current is not None:
            current.append(word)
        elif word == "hirsel" or word.endswith("/bin/hirsel"):
            calls.append(current := [])
        elif word.startswith("hirsel "):
            calls += calls_in(word)
    return calls


@each_page
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.prose):
        name, _, anchor = link.partition("#")
        target = (page.path.parent / name).resolve() if name else page.path.resolve()
        assert target.exists(), link
        assert not anchor or anchor in PAGES[str(target.relative_to(ROOT.resolve()))].anchors(), link


def test_the_readme_links_to_every_page():
    assert [
        name for name in PAGES if name.startswith("docs/") and f"]({name})" not in PAGES["README.md"].prose
    ] == []


def test_the_code_names_only_pages_that_exist():
    sources = [
        path
        for folder in ("src", "tests", "examples", "benchmarks")
        for path in ROOT.glob(f"{folder}/**/*.py")
    ]
    named = {(name, path) for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}

    assert named and not [each for each in named if each[0] not in PAGES]


@each_page
def test_every_command_parses(page):
    for block in page.blocks:
        script = "\n".join(command.text for command in block.commands())
        assert not script or subprocess.run(["bash", "-n", "-c", script]).returncode == 0, script
        for words in (words for line in script.splitlines() for words in calls_in(line)):
            parse(words)
    for mention in re.findall(r"`(hirsel\s[^`]+)`", page.prose):
        for words in calls_in(mention.replace("\n", " ")):
            parse(words, whole=False)


@pytest.mark.parametrize(
    "line", ["hirsel sumbit x", "id=$(hirsel node drian a)", "hirsel up && hirsel jobs --alll"]
)
def test_a_wrong_command_would_be_noticed(line):
    with pytest.raises((AssertionError, click.UsageError)):
        for words in calls_in(line):
            parse(words)


@each_page
def test_hirsel_is_never_installed_by_name(page):
    """It is on no index, so that would fetch a stranger's package."""
    assert not re.findall(r"install ['\"]?hirsel", page.text)


def test_nothing_is_excused_that_the_manual_lacks():
    texts = [each.text for page in PAGES.values() for block in page.blocks for each in block.commands()]

    assert [pattern for pattern in UNRUN if not any(re.search(pattern, text) for text in texts)] == []


@each_page
def test_every_file_that_is_shown_is_valid(page, tmp_path):
    for block in page.blocks:
        if block.language == "toml" and "project" not in tomllib.loads(block.text):
            (config := tmp_path / "config.toml").write_text(block.text)
            check_settings(load_settings({"config": str(config)}).devices)
        elif block.language == "ini":
            (unit := configparser.ConfigParser(interpolation=None)).read_string(block.text)
            (words,) = calls_in(unit["Service"]["ExecStart"])
            parse(words)
        elif block.language == "json":
            assert json.loads(block.text)
        elif block.language == "yaml":
            assert yaml.safe_load(block.text)
        else:
            assert block.language in ("sh", "console", "python", "toml", "csv", "text"), f"untested: {block}"


def test_the_reference_names_every_command():
    cells = re.findall(r"\| (`.*`) \|$", REFERENCE.section("Commands"), re.MULTILINE)

    assert sorted(re.findall(r"`([^`]+)`", "".join(cells))) == sorted(COMMANDS)


def test_the_reference_has_just_the_job_options():
    changeable, fixed = (
        flags_in("".join(re.findall(r"^\|[^|]*", table, re.MULTILINE)))
        for table in REFERENCE.section("Job options").split("| Fixed at submission")
    )

    def real(name):
        return {flag for flag in flags_of(COMMANDS[name]) if flag.startswith("--")} - {"--json", "--pool"}

    for_shells_too = {"--snapshot", "--cwd", "--env", "--clean-env", "--image", "--mount"}
    assert changeable == real("update") == real("shell") - for_shells_too
    assert changeable | fixed == real("submit") <= real("run")


def test_every_flag_has_help():
    """The reference leaves a command's flags to `--help`."""
    options = [(name, each) for name, command in COMMANDS.items() for each in command.params]

    assert not [
        (name, each.name) for name, each in options if isinstance(each, click.Option) and not each.help
    ]


def test_the_manual_has_every_key_of_the_config():
    def keys(page, heading):
        cells = re.findall(r"^\| (`[^|]*)", page.section(heading), re.MULTILINE)
        return set(re.findall(r"`(\w+)`", "".join(cells)))

    node, pool = ({field.name for field in dataclasses.fields(each)} for each in (NodeSettings, PoolSettings))

    assert keys(REFERENCE, "`[node]`") == node
    assert keys(REFERENCE, "`[pool]`") == pool - {"offerings", "quotas"}
    assert keys(PAGES["docs/kubernetes.md"], "What is offered") >= set(KEYS)


def test_the_manual_has_every_public_python_name():
    code = " ".join(re.findall(r"`[^`]+`", "".join(page.prose for page in PAGES.values())))
    modules = [importlib.import_module(name) for name in ("hirsel", "hirsel.checkpoint", "hirsel.dvm")]
    names = {name for module in modules for name in module.__all__}
    names |= {name for each in (hirsel.Pool, hirsel.Job) for name in dir(each) if not name.startswith("_")}

    assert names - set(re.findall(r"\w+", code)) == set()
