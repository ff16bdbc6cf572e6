"""The OpenAPI document against a live pool. Every other test holds answers to their types too."""

import http.client
import json
import re
import socket
import sys
from pathlib import Path

import pytest

from hirsel.controller.api.schema import jobs, leases
from hirsel.controller.api.schema.checking import check_answer
from hirsel.model import offerings
from hirsel.model.jobs import options, submission
from hirsel.model.routes import PUBLIC

# Nothing that it makes up may run, so the node stays drained; and no call waits.
CONFIG = """
hooks = "hooks"
[parameters]
"path.node" = "gpu-1"
"""
LEFT_OUT = r"/down$|^/v1/nodes/.*/(resume|remove|drain)$|^/v1/tokens/.*/revoke$"
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict):
        case.body.pop("wait", None)
        if isinstance(case.body.get("options"), dict):  # no made-up URL may be opened
            case.body["options"].pop("notify", None)
"""


def test_the_types_name_every_field_that_the_parsers_take():
    assert jobs.Options.__annotations__.keys() == set(options.OPTIONS)
    assert jobs.Changes.__annotations__.keys() == set(options.UPDATABLE)
    assert jobs.Submission.__annotations__.keys() == set(submission._FIELDS)
    assert leases.Definition.__annotations__.keys() == set(offerings.FIELDS)


def test_an_answer_that_strays_from_its_type_is_caught():
    check_answer({"id": "1", "warnings": []}, "Submitted")
    for wrong in ({"id": 1, "warnings": []}, {"id": "1"}, {"id": "1", "warnings": [], "more": 1}):
        with pytest.raises(Exception, match=r"\$\.id|warnings|more"):
            check_answer(wrong, "Submitted")


def test_schemathesis_finds_no_answer_that_the_document_does_not_describe(home):
    home.hirsel("up", "--listen", "127.0.0.1:0", "--name", "gpu-1", "--simulate", "t4,a30+mig")
    home.hirsel("run", "--gpu", "1", "echo", "hi")
    home.hirsel("lease", "--offering", "gpu")
    home.hirsel("node", "drain", "gpu-1")
    connection = http.client.HTTPConnection("hirsel")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.connect(str(next(home.path.glob("hosts/*/run")).resolve() / "api.sock"))
        connection.request("GET", "/v1/openapi.json")
        (home.folder / "openapi.json").write_bytes(document := connection.getresponse().read())
    described = {
        (m.upper(), path) for path, methods in json.loads(document)["paths"].items() for m in methods
    }
    assert described == {(each.method, each.path) for group in PUBLIC.values() for each in group}
    (home.folder / "schemathesis.toml").write_text(CONFIG)
    (home.folder / "hooks.py").write_text(HOOKS)
    token = home.json("token", "create")

    done = home.execute(
        Path(sys.executable).with_name("schemathesis"),
        *("run", "openapi.json", "--url", f"https://{token['addresses'][0]}", "--tls-verify", "false"),
        *("--header", f"Authorization: Bearer {token['token']}", "--no-color", "--seed", "1"),
        *("--phases", "examples,fuzzing", "--max-examples", "12", "--generation-database", "none"),
        *(
            "--checks",
            "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance",
        ),
        *("--exclude-path-regex", LEFT_OUT),
        *("--suppress-health-check", "all"),
        env={"NO_PROXY": "*", "PYTHONPATH": str(home.folder)},
        status=None,
        timeout=170,
    )

    tested = [path for _, path in described if not re.search(LEFT_OUT, path)]
    assert done.returncode == 0 and f"Tested: {len(tested)}" in done.stdout, done.stdout
    assert home.node()["state"] == "draining"
