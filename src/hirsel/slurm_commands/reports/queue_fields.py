"""These are the fields that `squeue` can print, for jobs and for steps."""

from __future__ import annotations

import math

from hirsel.slurm_commands.reports.formats import Field
from hirsel.slurm_commands.reports.table import Value
from hirsel.slurm_commands.reports.text import account_of, short_duration, timestamp
from hirsel.slurm_commands.site import CLUSTER_NAME

_NULL = "(null)"


def _tres_per_task(slurm_gpus_per_task: str | None) -> str:
    return f"gres:gpu:{slurm_gpus_per_task}" if slurm_gpus_per_task else "N/A"


JOB_FIELDS: tuple[Field[Value], ...] = (
    Field("a account", "ACCOUNT", lambda slurm_account: slurm_account or _NULL),
    Field("b gres tres-per-node", "TRES_PER_NODE", "tres_per_node"),
    Field("c mincpus", "MIN_CPUS", "cpus_per_task"),
    Field("d mintmpdisk", "MIN_TMP_DISK", lambda: 0),
    Field("e endtime", "END_TIME", lambda end_time: timestamp(end_time, "N/A")),
    Field("f feature", "FEATURES", lambda slurm_constraint: slurm_constraint or _NULL),
    Field("g groupname", "GROUP", lambda user: account_of(user)[1]),
    Field("h oversubscribe", "OVER_SUBSCRIBE", lambda: "OK"),
    Field("i jobarrayid", "JOBID", "job_id"),
    Field("j name", "NAME", "name"),
    Field("k comment", "COMMENT", lambda slurm_comment: slurm_comment or _NULL),
    Field("l timelimit", "TIME_LIMIT", lambda time: short_duration(time), cut=False),
    Field("m minmemory", "MIN_MEMORY", "least_memory"),
    Field("n reqnodes", "REQ_NODES", "requested_nodes"),
    Field("o command", "COMMAND", "command_path"),
    Field("p priority", "PRIORITY", lambda queue_priority: f"{queue_priority / 2**32:.14f}"),
    Field("q qos", "QOS", lambda slurm_qos: slurm_qos or _NULL),
    Field("r reason", "REASON", "reason_code"),
    Field("s", "", lambda: ""),
    Field("t statecompact", "ST", "state_code"),
    Field("u username", "USER", "user"),
    Field("v reservation", "RESERVATION", lambda reservation: reservation or _NULL),
    Field("w wckey", "WCKEY", lambda slurm_wckey: slurm_wckey or _NULL),
    Field("x excnodes", "EXC_NODES", "excluded_nodes"),
    Field("y nice", "NICE", lambda priority: -priority),
    Field("z sct", "S:C:T", lambda: "*:*:*"),
    Field("A jobid", "JOBID", "own_number"),
    Field("B batchhost", "EXEC_HOST", "batch_host"),
    Field("C numcpus", "CPUS", "cpu_count"),
    Field("D numnodes", "NODES", "node_count"),
    Field("E dependency", "DEPENDENCY", "dependency"),
    Field("F arrayjobid", "ARRAY_JOB_ID", "job"),
    Field("G groupid", "GROUP", lambda user: account_of(user)[2]),
    Field("H sockets", "SOCKETS_PER_NODE", lambda: "*"),
    Field("I cores", "CORES_PER_SOCKET", lambda: "*"),
    Field("J threads", "THREADS_PER_CORE", lambda: "*"),
    Field("K arraytaskid", "ARRAY_TASK_ID", lambda index_text: index_text or "N/A"),
    Field(
        "L timeleft", "TIME_LEFT", lambda time, elapsed: short_duration(time and time - elapsed), cut=False
    ),
    Field("M timeused", "TIME", "time_used", cut=False),
    Field("N nodelist", "NODELIST", "node_list"),
    Field("O contiguous", "CONTIGUOUS", lambda: 0),
    Field("P partition", "PARTITION", "partition"),
    Field("Q prioritylong", "PRIORITY", "queue_priority"),
    Field("R reasonlist", "NODELIST(REASON)", "nodes_or_reason"),
    Field("S starttime", "START_TIME", lambda start_time: timestamp(start_time, "N/A")),
    Field("T state", "STATE", "state_name"),
    Field("U userid", "UID", lambda user: account_of(user)[0]),
    Field("V submittime", "SUBMIT_TIME", lambda submitted_at: timestamp(submitted_at)),
    Field("W licenses", "LICENSES", lambda: _NULL),
    Field("X corespec", "CORE_SPEC", lambda: "N/A"),
    Field("Y schednodes", "SCHEDNODES", lambda: _NULL),
    Field("Z workdir", "WORK_DIR", "work_dir"),
    Field("allocnodes", "ALLOC_NODES", lambda slurm_submit_host: slurm_submit_host or _NULL),
    Field("batchflag", "BATCH_FLAG", "is_batch"),
    Field("cluster", "CLUSTER", lambda: CLUSTER_NAME),
    Field("cpus-per-task cpuspertask", "CPUS_PER_TASK", "cpus_per_task"),
    Field("eligibletime", "ELIGIBLE_TIME", lambda eligible_time: timestamp(eligible_time, "N/A")),
    Field("exit_code", "EXIT_CODE", lambda exit_code, signal: signal or (exit_code or 0) << 8),
    Field("ntpernode", "NTASKS_PER_NODE", lambda slurm_ntasks_per_node: slurm_ntasks_per_node or 0),
    Field("numtasks", "TASKS", "task_count"),
    Field("pendingtime", "PENDING_TIME", "time_waited"),
    Field("requeue", "REQUEUE", lambda requeue: int(requeue)),
    Field("restartcnt", "RESTART_COUNT", "restarts"),
    Field("stderr", "STDERR", "stderr_path"),
    Field("stdin", "STDIN", "stdin_path"),
    Field("stdout", "STDOUT", "stdout_path"),
    Field(
        "tres tres-alloc",
        "TRES_ALLOC",
        lambda allocated_tres, requested_tres: allocated_tres or requested_tres,
    ),
    Field("tres-per-job", "TRES_PER_JOB", "tres_per_job"),
    Field("tres-per-task", "TRES_PER_TASK", _tres_per_task),
)
STEP_FIELDS: tuple[Field[Value], ...] = (
    Field("i stepid", "STEPID", "step_id"),
    Field("j stepname", "NAME", "name"),
    Field("A numtasks", "TASKS", "task_count"),
    Field("jobid", "JOBID", "own_number"),
    *(
        field
        for field in JOB_FIELDS
        if field.spellings[0] in ("b", "l", "u", "C", "F", "K", "M", "N", "P", "S", "U")
    ),
)

SORT_KEYS: dict[str, Value] = {
    "i": "job",
    "A": "job",
    "e": "end_time",
    "l": "time",
    "L": lambda time, elapsed: (time or math.inf) - elapsed,
    "m": lambda requested_memory, node_count: requested_memory // node_count,
    "M": "elapsed",
    "p": "queue_priority",
    "S": "start_time",
    "V": "submitted_at",
}
"""These fields are sorted by something other than their text."""
