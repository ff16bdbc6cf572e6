// One job: its ranks, its attempts, its use against its request, and its output.

import { get, post } from "./api.js";
import { h } from "./dom.js";
import { nodesOf } from "./jobs.js";
import { Log } from "./log.js";
import {
  choices,
  href,
  jobLink,
  jobState,
  meter,
  nodeLink,
  section,
  table,
  tile,
  withCode,
} from "./parts.js";
import { timeline } from "./timeline.js";
import {
  askedFor,
  counted,
  duration,
  moment,
  note,
  reading,
  runTime,
  sentence,
  shellWords,
  size,
} from "./words.js";

const MOST_LISTED = 100;
const TASKS = { "": "All", running: "Running", queued: "Queued", failed: "Failed", succeeded: "Succeeded" };

export function job(id, { me, refresh }) {
  let log, asking, problem;

  async function cancel() {
    problem = await post(`jobs/${id}/cancel`).then(
      () => null,
      (error) => error.message,
    );
    asking = false;
    refresh();
  }

  function cancelling(job) {
    if (!["queued", "running"].includes(job.state) || !(me()?.admin || me()?.user === job.user)) return null;
    const toggle = () => {
      [asking, problem] = [!asking, null];
      refresh();
    };
    return h(
      "div.actions",
      h("button", { onclick: toggle }, asking ? "Keep it" : `Cancel ${job.index == null ? "job" : "task"}`),
      asking && h("button.danger", { onclick: cancel }, `Yes, cancel ${job.id}`),
    );
  }

  function output(job, route) {
    const rank = Math.min(parseInt(route.fields.rank, 10) || 0, Math.max(0, job.ranks.length - 1));
    if (log?.rank !== rank) log = new Log(id, rank);
    log.follow(`${job.attempt} ${job.state}`);
    const onchange = ({ target }) => location.replace(href(route.path, { rank: target.value }));
    const options = job.ranks.map((each) =>
      h("option", { value: each.rank, selected: each.rank === rank }, `Rank ${each.rank}`),
    );
    return [
      h(
        "div.tools",
        h("h2", "Output"),
        options.length > 1 && h("select", { "aria-label": "Rank", onchange }, options),
      ),
      log.element,
    ];
  }

  return {
    title: ({ job }) => `${job.id} ${job.name}`,
    async load(route) {
      const job = await get(`jobs/${id}`);
      const tasks =
        job.tasks &&
        (await get(`jobs/${id}/tasks`, {
          state: route.fields.state,
          after: route.fields.after,
          limit: MOST_LISTED,
        }));
      return { job, tasks };
    },
    draw({ job, tasks }, route, now) {
      const said = note(job, now);
      return [
        h(
          "div.tools",
          h("div.head", h("h1", h("span.quiet", `${job.id} `), job.name), jobState(job)),
          cancelling(job),
        ),
        h(
          "div",
          problem && h("p.hint", { role: "alert" }, `It was not cancelled: ${problem}`),
          said && h("p.hint.why", withCode(sentence(said))),
        ),
        facts(job),
        h(
          "div",
          tasks
            ? taskList(tasks, route, now)
            : [section("Use against request", use(job, now)), section("Timeline", timeline(job, now))],
        ),
        h("div", job.ranks.length > 0 && section("Ranks", ranks(job))),
        !tasks && output(job, route),
      ];
    },
  };
}

function facts(job) {
  const { request } = job;
  const each = [
    askedFor(request),
    counted(request.cpus, "CPU"),
    request.memory_bytes && `${size(request.memory_bytes)} of RAM`,
  ];
  const rows = {
    User: job.user,
    "Task of": job.index != null && jobLink(job.id.split(".")[0]),
    Command: job.command.length > 0 && h("code", shellWords(job.command).slice(0, 4000)),
    Line: job.line,
    Folder: job.cwd && h("code", job.cwd),
    "Asked for": [
      ...each,
      request.preemptible && "preemptible",
      request.priority && `priority ${request.priority}`,
    ]
      .filter(Boolean)
      .join(", "),
    Submitted: moment(job.submitted_at),
    Ended:
      job.ended_at && moment(job.ended_at) + (job.exit_code == null ? "" : `, with status ${job.exit_code}`),
    Checkpoint: job.checkpoint_step != null && [
      `step ${job.checkpoint_step}`,
      job.checkpoint_dir && [" in ", h("code", job.checkpoint_dir)],
    ],
  };
  return h(
    "dl.panel",
    Object.entries(rows).map(([name, value]) => value && [h("dt", name), h("dd", value)]),
  );
}

function use(job, now) {
  const { request, usage } = job;
  const ran = job.started_at ? (job.ended_at ?? now) - job.started_at : 0;
  const against = (label, value, part, whole, text) =>
    tile(label, value, whole > 0 && meter(part ?? 0, whole), text);
  // In less than a second, starting the process outweighs the job.
  const cpus = usage?.cpu_seconds != null && ran >= 1 ? usage.cpu_seconds / ran / job.ranks.length : null;
  const held = usage?.gpu_memory_bytes;
  return h(
    "div.tiles",
    request.gpu && [
      against(
        "Peak GPU memory",
        size(usage?.peak_gpu_memory_bytes),
        usage?.peak_gpu_memory_bytes,
        held,
        held ? `of ${size(held)} leased` : "none is leased",
      ),
      against(
        "Utilisation",
        reading(usage?.mean_utilization, "%"),
        usage?.mean_utilization,
        100,
        "the mean of its cards",
      ),
    ],
    against(
      "Run time",
      runTime(job, now),
      ran,
      request.time,
      request.time ? `of ${duration(request.time)}` : "with no limit",
    ),
    against(
      "CPUs",
      cpus?.toFixed(2) ?? "–",
      cpus,
      request.cpus,
      job.ended_at ? `of ${request.cpus} a rank` : "known once it ends",
    ),
    against(
      "Peak RAM",
      size(usage?.peak_ram_bytes),
      usage?.peak_ram_bytes,
      request.memory_bytes,
      request.memory_bytes ? `of ${size(request.memory_bytes)}` : "none was set aside",
    ),
  );
}

function ranks(job) {
  const slice = (gpu) =>
    `${gpu.profile ?? size(gpu.memory_bytes)} of card ${gpu.index ?? "?"} (${gpu.simulated ? "simulated " : ""}${gpu.model ?? "GPU"})`;
  const rows = job.ranks
    .slice(0, MOST_LISTED)
    .map((rank) => [
      rank.rank,
      nodeLink(rank.node),
      rank.gpus.map(slice).join(", ") || "none",
      rank.cpus,
      rank.pid ?? "–",
      rank.exit_code ?? "–",
    ]);
  const more = job.ranks.length - MOST_LISTED;
  return [
    table(["Rank", "Node", "GPUs", "CPUs", "Pid", "Exit status"], rows),
    more > 0 && h("p.quiet", `And ${more} more.`),
  ];
}

function taskList({ jobs, next }, route, now) {
  const rows = jobs.map((task) => [
    jobLink(task.id),
    jobState(task),
    runTime(task, now),
    nodesOf(task),
    withCode(note(task, now)),
  ]);
  const to = (after, text) => h("a", { href: href(route.path, { ...route.fields, after }) }, text);
  return [
    h(
      "div.tools",
      h("h2", "Tasks"),
      choices({ ...route, fields: { state: route.fields.state } }, "state", "State", TASKS),
    ),
    rows.length ? table(["Task", "State", "Time", "Nodes", "Note"], rows) : h("p.quiet", "No task matches."),
    h(
      "nav.pager",
      { "aria-label": "Pages" },
      h("span", route.fields.after && to(null, "← First")),
      h("span", next != null && to(next, "Next →")),
    ),
  ];
}
