"""These functions write the records of `scontrol show`. A record is lines of `Key=value` pairs."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hirsel.model.batch import hostlists
from hirsel.model.jobs.array_indices import format_runs, runs_of
from hirsel.slurm_commands import VERSION
from hirsel.slurm_commands.reports.states import MIN_JOB_AGE
from hirsel.slurm_commands.reports.table import Table
from hirsel.slurm_commands.reports.text import MIB, account_of, duration, timestamp, tres
from hirsel.slurm_commands.site import CLUSTER_NAME, MAX_ARRAY_SIZE

if TYPE_CHECKING:  # a job that requeues itself should not wait for the scheduler's modules to load
    from hirsel.slurm_commands.reports.nodes import Cluster, Node

Record = list[str]
JOB_VALUES = (
    *("own_number", "index_text", "max_parallel", "name", "user", "queue_priority", "priority", "state_name"),
    *("reason_code", "dependency", "requeue", "restarts", "is_batch", "exit_pair", "elapsed", "time"),
    *("submitted_at", "eligible_time", "start_time", "end_time", "partition", "requested_nodes"),
    *("excluded_nodes", "node_list", "batch_host", "node_count", "cpu_count", "task_count", "cpus_per_task"),
    *("allocated_tres", "requested_tres", "least_memory", "reservation", "command_path", "work_dir"),
    *("stdin_path", "stdout_path", "stderr_path", "tres_per_node", "slurm_account", "slurm_qos"),
    *("slurm_wckey", "slurm_submit_host", "slurm_ntasks_per_node", "slurm_mem_per_cpu", "slurm_constraint"),
    *("slurm_comment", "tres_per_job", "slurm_gpus_per_task", "job"),
)
STEP_VALUES = (
    "step_id",
    "user",
    "started_at",
    "state_name",
    "partition",
    "node_list",
    "node_count",
    "cpu_count",
    "task_count",
    "name",
    "allocated_tres",
)
_NULL = "(null)"
_NODE_STATES = {"down*": "DOWN+NOT_RESPONDING", "draining": "MIXED+DRAIN", "drained": "IDLE+DRAIN"}


def rows_of(table: Table, names: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    return (dict(zip(names, row, strict=True)) for row in zip(*(table[name] for name in names), strict=True))


def job_record(job: dict[str, Any]) -> Record:
    uid, group, gid = account_of(job["user"])
    array = f"ArrayJobId={job['job']} ArrayTaskId={job['index_text']} " * bool(job["index_text"])
    array += f"ArrayTaskThrottle={job['max_parallel']} " * bool(array and job["max_parallel"])
    eligible, memory_of = timestamp(job["eligible_time"]), "CPU" if job["slurm_mem_per_cpu"] else "Node"
    lines = [
        f"JobId={job['own_number']} {array}JobName={job['name']}",
        f"UserId={job['user']}({uid}) GroupId={group}({gid}) MCS_label=N/A",
        f"Priority={job['queue_priority']} Nice={-job['priority']} Account={job['slurm_account'] or _NULL} "
        f"QOS={job['slurm_qos'] or _NULL}" + f" WCKey={job['slurm_wckey']}" * bool(job["slurm_wckey"]),
        f"JobState={job['state_name']} Reason={job['reason_code']} Dependency={job['dependency']}",
        f"Requeue={job['requeue']:d} Restarts={job['restarts']} BatchFlag={job['is_batch']} Reboot=0 "
        f"ExitCode={job['exit_pair']}",
        f"RunTime={duration(job['elapsed'])} TimeLimit={duration(job['time'])} TimeMin=N/A",
        f"SubmitTime={timestamp(job['submitted_at'])} EligibleTime={eligible}",
        f"AccrueTime={eligible}",
        f"StartTime={timestamp(job['start_time'])} EndTime={timestamp(job['end_time'])} Deadline=N/A",
        "SuspendTime=None SecsPreSuspend=0 LastSchedEval=Unknown Scheduler=Main",
        f"Partition={job['partition']} AllocNode:Sid={job['slurm_submit_host'] or _NULL}:0",
        f"ReqNodeList={job['requested_nodes'] or _NULL} ExcNodeList={job['excluded_nodes'] or _NULL}",
        f"NodeList={job['node_list']}",
        job["node_list"] and f"BatchHost={job['batch_host']}",
        f"NumNodes={job['node_count']} NumCPUs={job['cpu_count']} NumTasks={job['task_count']} "
        f"CPUs/Task={job['cpus_per_task']} ReqB:S:C:T=0:0:*:*",
        f"TRES={job['allocated_tres'] or job['requested_tres']}",
        f"Socks/Node=* NtasksPerN:B:S:C={job['slurm_ntasks_per_node'] or 0}:0:*:* CoreSpec=*",
        *_details(job),
        f"MinCPUsNode={_least_cpus(job)} MinMemory{memory_of}={job['least_memory']} MinTmpDiskNode=0",
        f"Features={job['slurm_constraint'] or _NULL} DelayBoot=00:00:00",
        job["reservation"] and f"Reservation={job['reservation']}",
        "OverSubscribe=OK Contiguous=0 Licenses=(null) Network=(null)",
        f"Command={job['command_path']}",
        f"WorkDir={job['work_dir']}",
        job["slurm_comment"] and f"Comment={job['slurm_comment']} ",
        job["is_batch"] and f"StdErr={job['stderr_path']}",
        job["is_batch"] and f"StdIn={job['stdin_path']}",
        job["is_batch"] and f"StdOut={job['stdout_path']}",
        "Power=",
        job["tres_per_job"] != "N/A" and f"TresPerJob={job['tres_per_job']}",
        job["tres_per_node"] != "N/A" and f"TresPerNode={job['tres_per_node']}",
        job["slurm_gpus_per_task"] and f"TresPerTask=gres:gpu:{job['slurm_gpus_per_task']}",
    ]
    return [line for line in lines if line]


def _details(job: dict[str, Any]) -> Iterator[str]:
    """Yield what each rank holds, if `--details` has asked for that."""
    if holdings := job.get("rank_holdings"):
        cards = sum(len(each["cards"]) for each in holdings)
        yield f"JOB_GRES={f'gpu:{cards}' if cards else _NULL}"
        for node, each in zip(job["rank_nodes"], holdings, strict=True):
            indices = format_runs(runs_of(sorted(index for index in each["cards"] if index is not None)))
            gres = f"gpu:{len(each['cards'])}(IDX:{indices})" if each["cards"] else ""
            yield f"  Nodes={node} CPU_IDs=N/A Mem={each['memory_bytes'] // MIB} GRES={gres}"


def _least_cpus(job: dict[str, Any]) -> int:
    tasks, cpus = (
        int(x) if re.fullmatch("[0-9]{1,9}", x or "") else 1
        for x in (job["slurm_ntasks_per_node"], job["cpus_per_task"])
    )
    return tasks * cpus


def step_record(step: dict[str, Any]) -> Record:
    return [
        f"StepId={step['step_id']} UserId={account_of(step['user'])[0]} "
        f"StartTime={timestamp(step['started_at'])} TimeLimit=UNLIMITED",
        f"State={step['state_name']} Partition={step['partition']} NodeList={step['node_list']}",
        f"Nodes={step['node_count']} CPUs={step['cpu_count']} Tasks={step['task_count']} "
        f"Name={step['name']} Network=(null)",
        f"TRES={step['allocated_tres']}",
    ]


def node_record(node: Node) -> Record:
    allocated = tres(node.allocated_cpus, node.allocated_memory * MIB, None, node.allocated_gpus.total())
    lines = [
        f"NodeName={node.name} CoresPerSocket=1",
        f"CPUAlloc={node.allocated_cpus} CPUEfctv={node.cpus} CPUTot={node.cpus} CPULoad={node.load:.2f}",
        f"AvailableFeatures={node.features}",
        f"ActiveFeatures={node.features}",
        f"Gres={node.gres}",
        f"GresUsed={node.gres_used}",
        f"NodeAddr={node.address} NodeHostName={node.name} Version={node.version}",
        f"RealMemory={node.memory} AllocMem={node.allocated_memory} FreeMem={node.free_memory} "
        f"Sockets={node.cpus} Boards=1",
        f"State={_NODE_STATES.get(node.state, node.state.upper())} "
        "ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A",
        f"Partitions={','.join(node.partitions)}",
        f"CfgTRES={tres(node.cpus, node.memory * MIB, None, node.gpus.total())}",
        f"AllocTRES={allocated}",
    ]
    return lines + [f"Reason={node.reason}"] * bool(node.reason)


def partition_record(cluster: Cluster, name: str) -> Record:
    nodes = [node for node in cluster.nodes if name in node.partitions]
    cpus, memory = sum(node.cpus for node in nodes), sum(node.memory for node in nodes) * MIB
    default_time = duration(cluster.default_time) if cluster.default_time else "NONE"
    return [
        f"PartitionName={name}",
        "AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL",
        f"AllocNodes=ALL Default={'YES' if name == cluster.default_partition else 'NO'} QoS=N/A",
        f"DefaultTime={default_time} DisableRootJobs=NO ExclusiveUser=NO GraceTime=0 Hidden=NO",
        f"MaxNodes=UNLIMITED MaxTime={duration(cluster.max_time)} MinNodes=0 LLN=NO MaxCPUsPerNode=UNLIMITED",
        f"Nodes={hostlists.compress(node.name for node in nodes) or _NULL}",
        "PriorityJobFactor=1 PriorityTier=1 RootOnly=NO ReqResv=NO OverSubscribe=NO",
        "OverTimeLimit=NONE PreemptMode=OFF",
        f"State=UP TotalCPUs={cpus} TotalNodes={len(nodes)} SelectTypeParameters=NONE",
        "JobDefaults=(null)",
        "DefMemPerNode=UNLIMITED MaxMemPerNode=UNLIMITED",
        f"TRES={tres(cpus, memory, len(nodes), sum(node.gpus.total() for node in nodes))}",
    ]


def config_lines() -> list[str]:
    """Return those of Slurm's settings that say something true of a pool."""
    settings = {
        "AccountingStorageEnforce": "none",
        "AccountingStorageTRES": "cpu,mem,node,gres/gpu",
        "ClusterName": CLUSTER_NAME,
        "GresTypes": "gpu",
        "JobRequeue": 1,
        "MaxArraySize": MAX_ARRAY_SIZE,
        "MinJobAge": f"{MIN_JOB_AGE} sec",
        "MpiDefault": "none",
        "SchedulerType": "sched/backfill",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU_MEMORY",
        "SLURM_VERSION": VERSION.split()[-1],
    }
    return [
        f"Configuration data as of {timestamp(time.time())}",
        *(f"{key:23} = {value}" for key, value in settings.items()),
    ]
