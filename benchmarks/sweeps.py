"""What a large grid costs to accept, and how long the table of a long sweep takes."""

from __future__ import annotations

from functools import partial

from bench import compare, interleave, main, milliseconds, size, within
from pools import BIN, client, command_ms, fresh_home, hirsel

TASKS = size(10_000, 200)
_REPORT = """echo '{"loss": 0.{seed}{width}1, "accuracy": 0.9{width}{seed}}' >> "$HIRSEL_RESULTS" """


def results() -> None:
    """Every task really ran, and has two parameters and two values."""
    with fresh_home() as folder:
        hirsel("up")
        with client(folder) as pool:
            job = pool.submit(["sh", "-c", _REPORT], grid={"width": range(100), "seed": range(TASKS // 100)})
            assert job.wait().state == "succeeded"
            assert [len(row["values"]) for row in job.results()] == [2] * TASKS
        forms = ((), ("--sort", "loss"), ("--csv",), ("--json",))
        shown, *tables = interleave(
            9,
            partial(command_ms, BIN / "hirsel", "show", job.id),
            *(partial(command_ms, BIN / "hirsel", "results", job.id, *flags) for flags in forms),
        )
        for flags, ours in zip(forms, tables, strict=True):
            name = f"`{' '.join(('hirsel results ID', *flags))}` for {TASKS:,} tasks"
            compare(name, ours, "`hirsel show ID`", shown, " ms", within(5))


def accepting() -> None:
    """The jobs wait for another, so the pool has nothing else to do."""
    with fresh_home() as folder:
        first = hirsel("submit", "sleep", "1d").strip()
        with client(folder) as pool:

            def submit_ms(*words: str, **options: object) -> float:
                return milliseconds(lambda: pool.submit(["echo", *words], after=first, **options))

            grid, array = interleave(
                21,
                partial(submit_ms, "{a}", "{b}", grid={"a": range(1000), "b": range(1000)}),
                partial(submit_ms, "{index}", array=range(1_000_000)),
            )
        compare("Accepting a grid of 1,000,000", grid, "An array of as many", array, " ms", within(2))


if __name__ == "__main__":
    main(results, accepting)
