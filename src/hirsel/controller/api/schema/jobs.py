"""These types describe the JSON of jobs, in requests and answers."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from hirsel.controller.api.schema.values import (
    Amount,
    Duration,
    Id,
    Kind,
    PageOptions,
    Time,
    Wait,
    When,
    Words,
)
from hirsel.controller.views.search import Order, Wanted
from hirsel.model.records import State, Value


class Gpu(TypedDict):
    """One slice of a card."""

    uuid: str
    card_uuid: str
    kind: Kind
    memory_bytes: int
    profile: str | None
    index: int | None
    model: str | None
    simulated: bool


class Rank(TypedDict):
    rank: int
    node: str
    pid: int | None
    gpus: list[Gpu]
    cpus: float
    memory_bytes: int
    exit_code: int | None
    log_files: list[str]


class Request(TypedDict):
    """What a job asked for. Amounts are for each rank, and durations are seconds."""

    gpu: Annotated[str | None, Meta(description="In words.")]
    gpu_cards: int | None
    gpu_memory_bytes: int | None
    gpu_fraction: float | None
    gpu_profile: str | None
    offering: str | None
    isolated: bool
    gpu_model: list[str]
    device_policy: Literal["cuda-required", "cuda-preferred", "cpu-only"]
    cpus: float
    memory_bytes: int
    ranks: int | None
    most_ranks: int | None
    nodes: int | None
    each_node: bool
    on: list[str]
    exclude: list[str]
    share_cards: bool
    mpi: bool
    own_dvm: bool
    launcher: bool
    preemptible: bool
    time: float | None
    grace: float
    retries: int | None
    stall_after: float | None
    signal: str | None
    signal_before: float | None
    requeue: bool
    requeue_at_limit: bool
    priority: int
    max_parallel: int | None
    after: list[Id]
    after_any: list[Id]
    begin: Time | None
    reservation: str | None


class Use(TypedDict):
    """What an attempt used. `gpu_memory_bytes` is the largest slice that it held."""

    gpu_memory_bytes: int | None
    peak_gpu_memory_bytes: int | None
    mean_utilization: float | None
    peak_ram_bytes: int | None
    cpu_seconds: float | None


class Live(TypedDict):
    """What running ranks use now, in all. RAM has shared pages once, and no page cache."""

    ram_bytes: int
    cpus: Annotated[float, Meta(description="How many cores they keep busy.")]
    processes: int


class Checkpoint(TypedDict):
    at: Time
    step: int


class Attempt(TypedDict):
    attempt: int
    started_at: Time | None
    ended_at: Time | None
    exit_code: int | None
    reason: str | None
    nodes: list[str]
    ranks: int
    commit: NotRequired[
        Annotated[str | None, Meta(description="The git commit of its folder as it started.")]
    ]
    resumed_step: int | None
    step: int | None
    checkpoint_step: int | None
    checkpoints: Annotated[list[Checkpoint], Meta(description="The last 100 that the pool heard of.")]
    checkpoints_saved: Annotated[int | None, Meta(description="How many there were, if that is known.")]
    failed_rank: int | None


class Blockers(TypedDict):
    """The running jobs whose end would make room for one that waits."""

    jobs: Annotated[list[Id], Meta(description="The first few.")]
    text: str


class AutoShare(TypedDict):
    """What `--gpu auto` chose for a task, or for the next tasks of an array."""

    program: Annotated[str, Meta(description="The program from whose runs it learns.")]
    share: Annotated[str, Meta(description="In words.")]
    reason: str


class Notify(TypedDict):
    """A job's notifications. Of each URL, only its scheme is ever shown."""

    services: list[str]
    events: list[str]
    problems: list[str]


class Snapshot(TypedDict):
    id: str
    root: Annotated[str, Meta(description="The top of the project, where it was submitted.")]


class NamedSnapshot(Snapshot, total=False):
    dirty: bool | None


class Mount(TypedDict):
    host: str
    inside: str
    read_only: bool


class Image(TypedDict):
    """What a job's ranks run in."""

    name: str
    digest: Annotated[str | None, Meta(description="What its tag is pinned to, once a node has looked.")]
    mounts: list[Mount]


class Parameter(TypedDict):
    """One name of `--grid`, or one column of `--each-row`."""

    name: str
    count: int
    values: Annotated[str | None, Meta(description="The first few, in words. Null for a column.")]


class Server(TypedDict):
    """Where rank 0 of a job with a port runs."""

    node: str
    address: Annotated[str, Meta(examples=["10.0.0.2:15342"])]
    port: int


class Forwarding(TypedDict):
    server: Server | None


class Connecting(TypedDict, total=False):
    token: Annotated[str, Meta(description="With the same one, a second call makes no second connection.")]


class Job(TypedDict):
    """A job, a task, or a whole array. Only an array has `tasks`, and only the others have `attempts`."""

    id: Id
    name: str
    user: str
    state: State
    exit_code: int | None
    reason: Annotated[str | None, Meta(description="Why it waits, or why it did not succeed.")]
    attempt: int
    submitted_at: Time
    started_at: Time | None
    ended_at: Time | None
    ranks: list[Rank]
    live: Live | None
    command: list[str]
    cwd: str | None
    held: bool
    request: Request
    estimated_start: Time | None
    blocked_by: NotRequired[Blockers | None]
    commit: NotRequired[Annotated[str | None, Meta(description="The git commit at submission.")]]
    dirty: NotRequired[Annotated[bool | None, Meta(description="Its snapshot differs from that commit.")]]
    snapshot: NotRequired[Snapshot | None]
    clean_env: NotRequired[bool]
    annotations: NotRequired[dict[str, str]]
    auto_share: NotRequired[AutoShare]
    advice: NotRequired[Annotated[str, Meta(description="A smaller share that would have done.")]]
    notify: NotRequired[Notify]
    image: NotRequired[Image]
    port: NotRequired[Annotated[int, Meta(description="The port that it asked for, or 0 for any.")]]
    server: NotRequired[Annotated[Server | None, Meta(description="Null unless it is running.")]]
    array: NotRequired[str]
    tasks: NotRequired[dict[str, int]]
    failed_tasks: NotRequired[str]
    index: NotRequired[int]
    line: NotRequired[str | None]
    sweep: NotRequired[list[Parameter]]
    parameters: NotRequired[dict[str, str]]
    arguments: NotRequired[Annotated[list[str], Meta(description="A task's command, as it is filled in.")]]
    results: NotRequired[Annotated[dict[str, Value], Meta(description="The last value of each name.")]]
    checkpoint_dir: NotRequired[str | None]
    attempts: NotRequired[list[Attempt]]
    step: NotRequired[int | None]
    checkpoint_step: NotRequired[int | None]
    failed_rank: NotRequired[int | None]
    last_lines: NotRequired[str]
    last_error: NotRequired[
        Annotated[str | None, Meta(description="The line of those that says why it failed.")]
    ]
    usage: NotRequired[Use | None]
    warnings: NotRequired[list[str]]


class Retried(Job):
    retried: int


class Signalled(Job):
    signalled: Annotated[int, Meta(description="How many ranks were sent the signal.")]


class Changes(TypedDict, total=False):
    """The options of `hirsel update`."""

    gpu: Amount
    gpu_model: Words
    isolated: bool
    device_policy: str
    cpus: Amount
    mem: Amount
    on: Words
    exclude: Words
    requeue_at_limit: bool
    name: str
    time: Duration
    grace: Duration
    retries: int
    priority: int
    max_parallel: int
    preemptible: bool
    begin: When
    reservation: str


class Condition(TypedDict):
    """This is what another job, or one task of it, must do first, and how many seconds must then pass."""

    job: int
    task: NotRequired[int | None]
    event: NotRequired[Literal["start", "end", "succeed", "fail"]]
    delay: NotRequired[float]


class Dependencies(TypedDict, total=False):
    """These replace all that a queued job waits for."""

    conditions: list[Condition]
    any_condition: Annotated[bool, Meta(description="One of the conditions is enough.")]


class Updating(Changes, total=False):
    dependencies: Dependencies
    annotations: Annotated[
        dict[str, str], Meta(description="Added to the job's own. Empty text removes one.")
    ]


class Options(Changes, total=False):
    """The options of `hirsel submit`."""

    ranks: int | str
    nodes: int
    each_node: bool
    share_cards: bool
    mpi: bool
    own_dvm: bool
    launcher: bool
    output: str
    error: str
    checkpoint_dir: str
    no_requeue: bool
    array: str
    grid: Annotated[str | list[str], Meta(examples=[["lr=0.1,0.01", "seed=0-4"]])]
    after: Words
    after_any: Words
    stall_after: Duration
    signal: Annotated[str, Meta(examples=["USR1@5m"])]
    resume_from: Id
    port: Annotated[bool | int | str, Meta(description="A port for its server, or true for a free one.")]
    image: Annotated[str, Meta(description="A name in a registry, or the path of a SIF file or a folder.")]
    mount: Annotated[str | list[str], Meta(examples=["/data:/data:ro"])]
    notify: Annotated[str | list[str], Meta(description="Apprise URLs.")]
    notify_on: Words
    snapshot: Annotated[bool, Meta(description="Run in the stored snapshot that the submission names.")]
    clean_env: Annotated[bool, Meta(description="Add `env` to the node's login environment.")]


class Batch(TypedDict, total=False):
    """This makes a batch job, as `sbatch` submits them. Its ranks on one node are joined into one."""

    script: Annotated[str, Meta(description="Its text, which is run in place of the command's first word.")]
    variables: dict[str, str]
    tasks: int | None
    cpus_per_task: int
    gpus: Annotated[int, Meta(description="Each rank gets the option `gpu` this many times.")]
    output: Annotated[str | None, Meta(examples=["slurm-%j.out"])]
    error: str | None
    input: str | None
    open_mode: Literal["append", "truncate"] | None
    signal_steps: bool
    after_failure: Annotated[list[int], Meta(description="Jobs that must first end without success.")]
    after_each: Annotated[list[int], Meta(description="Arrays whose task of each index must first succeed.")]
    conditions: list[Condition]
    any_condition: Annotated[bool, Meta(description="One of the conditions is enough.")]


class Submission(TypedDict):
    """In arguments, variables and paths, a byte that is not UTF-8 is a lone surrogate, U+DC80 to U+DCFF."""

    command: Annotated[list[str], Meta(min_length=1, examples=[["python", "train.py"]])]
    cwd: Annotated[str, Meta(pattern="^/")]
    env: NotRequired[dict[str, str]]
    umask: NotRequired[Annotated[int, Meta(ge=0, le=0o777)]]
    limits: NotRequired[
        Annotated[
            dict[str, int | None],
            Meta(description="Soft resource limits, by prlimit's names such as nofile. Null is no limit."),
        ]
    ]
    niceness: NotRequired[Annotated[int, Meta(ge=-20, le=19)]]
    commit: NotRequired[Annotated[str | None, Meta(description="Null if `cwd` is in no git work tree.")]]
    snapshot: NotRequired[NamedSnapshot]
    options: NotRequired[Options]
    lines: NotRequired[Annotated[list[str], Meta(description="One task for each.")]]
    rows: NotRequired[Annotated[list[list[str]], Meta(description="A header, then a row for each task.")]]
    attached: NotRequired[Annotated[bool, Meta(description="Its submitter follows it to its end.")]]
    stdin: NotRequired[bool]
    tied: NotRequired[Annotated[bool, Meta(description="It lives as long as its tether.")]]
    terminal: NotRequired[tuple[int, int]]
    annotations: NotRequired[Annotated[dict[str, str], Meta(description="Text to keep with the job.")]]
    batch: NotRequired[Batch]
    held: NotRequired[Annotated[bool, Meta(description="It starts only after `resume`.")]]
    token: NotRequired[Annotated[str, Meta(description="Makes the request safe to repeat.")]]


class Submitted(TypedDict):
    id: Id
    warnings: list[str]


class Paging(TypedDict, total=False):
    state: State
    after: Annotated[int, Meta(ge=0, description="The `next` of the page before.")]


class Filtering(Paging, total=False):
    user: str
    name: Annotated[str, Meta(description="A whole name in any letter case, in which * stands for any text.")]
    node: Annotated[str, Meta(description="A node on which it runs, or ran if it has ended.")]
    limit: Annotated[int, Meta(ge=1, le=1000)]


class Listing(Filtering, total=False):
    all: bool
    latest: Annotated[bool, Meta(description="Only the newest job of that user and name.")]


class TaskListing(Filtering, total=False):
    offset: Annotated[int, Meta(ge=0, description="How many tasks of that state to pass over.")]


class Jobs(TypedDict):
    """Up to 1,000, in order."""

    jobs: list[Job]
    next: int | None
    filters: Annotated[list[str], Meta(description="Those of user, name and node that were applied.")]


class Searching(PageOptions, total=False):
    text: Annotated[str, Meta(description="Parts of a name in any letter case, or a job's or task's id.")]
    user: str
    user_part: Annotated[str, Meta(description="Part of a user's name, in any letter case.")]
    state: Wanted
    sort: Order
    descending: bool


class Found(TypedDict):
    now: Time
    total: int
    jobs: list[Job]


class Cancelling(TypedDict, total=False):
    grace: Duration
    only_queued: Annotated[bool, Meta(description="Leave the tasks that have started.")]


class Requeuing(TypedDict, total=False):
    hold: Annotated[bool, Meta(description="Hold it as well, so that it waits until it is resumed.")]


class Signalling(TypedDict):
    signal: Annotated[str | int, Meta(examples=["USR1"])]


class Retrying(TypedDict, total=False):
    failed: bool
    cancelled: bool


class Reading(TypedDict, total=False):
    cursor: Annotated[dict[str, Any] | None, Meta(description="From the answer before.")]
    follow: bool
    wait: Wait
    rank: Annotated[int, Meta(ge=0)]
    attempt: Annotated[int, Meta(ge=1)]
    latest: Annotated[bool, Meta(description="Begin with the latest attempt.")]
    tail: Annotated[int, Meta(ge=0, description="Begin this many lines before the end.")]
    tail_bytes: Annotated[int, Meta(ge=1, description="The furthest that `tail` goes back.")]
    timestamps: Annotated[bool, Meta(description="Give each chunk its time.")]
    attached: Annotated[bool, Meta(description="The reader is the submitter that the job is attached to.")]


class Chunk(TypedDict):
    rank: int
    stream: Literal["stdout", "stderr"]
    data: Annotated[str, Meta(description="In base64.")]
    at: NotRequired[Annotated[Time | None, Meta(description="When it was read, by its node's clock.")]]
    dropped: NotRequired[Annotated[bool, Meta(description="It is Hirsel's line that says what was cut.")]]


class AttemptRead(TypedDict):
    attempt: int
    started_at: Time | None
    ended_at: Time | None
    exit_code: int | None
    reason: str | None
    ranks: list[Rank]
    failed_rank: int | None
    last_lines: str
    usage: Use
    warnings: list[str]


class Output(TypedDict):
    id: Id
    job: Job
    attempt: AttemptRead | None
    chunks: list[Chunk]
    problems: list[str]
    more: Annotated[bool, Meta(description="More can be read at once.")]
    done: bool
    attempt_over: NotRequired[bool]
    cursor: dict[str, Any]


class Input(TypedDict, total=False):
    offset: Annotated[int, Meta(ge=0)]
    data: Annotated[str, Meta(description="In base64.")]
    last: bool
    size: Annotated[tuple[int, int], Meta(description="A terminal's rows and columns.")]


class Taken(TypedDict):
    offset: Annotated[int | None, Meta(description="How much was taken, or null once no more will be.")]


class Waiting(TypedDict, total=False):
    jobs: list[Id] | None
    all: bool
    wait: Wait
    since: Annotated[list[float] | None, Meta(description="From the answer before.")]


class Progress(TypedDict):
    done: bool
    tasks: dict[str, int]
    reason: str | None
    unsuccessful: int
    unsuccessful_jobs: list[Job]
    since: NotRequired[list[float]]


class Idling(TypedDict, total=False):
    wait: Wait


class Idle(TypedDict):
    idle: bool
    unfinished: int
    unfinished_tasks: int
    unfinished_jobs: list[Job]
