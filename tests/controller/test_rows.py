"""The compact listing: its pages, and what it shows of other users' jobs."""

from types import SimpleNamespace

import pytest

import hirsel
from hirsel.controller.views import rows
from hirsel.controller.views.columns import NAMES, column
from hirsel.model.jobs.job_ids import Ref
from hirsel.model.jobs.spec import Command, JobSpec
from hirsel.model.records import Job, Task
from rigs.core import node, pool_of, submitted


def test_pages_list_every_task_once_however_small_they_are(monkeypatch):
    pool = pool_of(node(cpus=1))
    pool.handle(submitted(1, array="0-6"))
    for job in (2, 3, 4):
        pool.handle(submitted(job))
    for index in range(5):
        pool.finish(1, index)

    def tasks(job, state, after, limit):
        return [task for (its, index), task in sorted(pool.tasks.items()) if its == job and index > after][
            :limit
        ]

    controller = SimpleNamespace(view=pool.core.state, store=SimpleNamespace(tasks=tasks))
    wanted = rows.Selection([Ref(job) for job in (4, 3, 2, 1)], ended_since=0)
    for page in (1, 2, 100):
        monkeypatch.setattr(rows, "PAGE", page)
        found, after = [], Ref(0)
        while after:
            more, after = rows.find_rows(controller, wanted, after)
            found += [
                (row.job.id, row.runs[0][0] if row.runs else row.task and row.task.index) for row in more
            ]
        assert sorted(found, key=str) == [
            *((1, index) for index in range(7)),
            (2, None),
            (3, None),
            (4, None),
        ]


def test_a_user_sees_what_anothers_job_asks_for_but_not_its_paths_or_words():
    annotations = {"slurm.partition": "big", "slurm.output": "/secret", "slurm.comment": "secret"}
    job = Job(id=1, user="alice", spec=JobSpec(name="train", annotations=annotations), submitted_at=1)
    row = rows.Row(job, "cancelled", Task(job=1, index=0, state="cancelled", reason="secret"))
    store = SimpleNamespace(command=lambda _: Command(argv=(b"secret",), cwd=b"/secret"))
    names = [*NAMES, *(f"annotations.{key}" for key in annotations)]

    def seen(viewer):
        return str([column(SimpleNamespace(store=store), name, [row], viewer) for name in names])

    assert seen("alice").count("secret") == seen(None).count("secret") == 5
    assert "secret" not in seen("bob") and "big" in seen("bob")


def test_rows_are_chosen_by_user_name_and_end_and_bad_requests_are_refused(home):
    home.hirsel("run", "--name", "Été", "true")
    with hirsel.connect(home.path, start=False) as pool:

        def names(**fields):
            return pool.request("POST", "/v1/rows", {"columns": ["name"]} | fields)["columns"]["name"]

        assert names(ended_since=0, names=["ÉTÉ"]) == names(ended_since=0, jobs=["1", "1.3", "9"]) == ["Été"]
        assert names() == names(ended_since=1e14) == names(ended_since=0, users=["\udc80"]) == []
        for fields in ({"columns": ["nme"]}, {"jobs": "1"}, {"ended_since": "now"}, {"after": "x"}):
            with pytest.raises(hirsel.BadRequest):
                names(**fields)
