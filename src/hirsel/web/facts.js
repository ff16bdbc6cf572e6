// What a job asked for, which code it runs, and what it uses.

import { h } from "./dom.js";
import { href, jobLink, mayChange, meter, tile } from "./parts.js";
import {
  askedFor,
  counted,
  duration,
  figure,
  moment,
  reading,
  runSeconds,
  runTime,
  shellWords,
  shortened,
  size,
} from "./words.js";

const LONGEST_COMMAND = 4000;

export function facts(job, me) {
  const { request } = job;
  const failed = job.state === "failed" || job.tasks?.failed > 0;
  const each = [
    askedFor(request),
    counted(request.cpus, "CPU"),
    request.memory_bytes && `${size(request.memory_bytes)} of RAM`,
  ];
  const rows = {
    User: job.user,
    "Task of": job.index != null && jobLink(job.id.split(".")[0]),
    Command:
      job.command.length > 0 &&
      h("code", shortened(shellWords(job.arguments ?? job.command), LONGEST_COMMAND)),
    Line: job.line,
    Parameters: job.parameters && pairs(job.parameters),
    Sweep: job.sweep?.map(({ name, values }) =>
      h("div", h("code", values == null ? name : `${name}=${values}`)),
    ),
    Results: job.tasks
      ? mayChange(job, me) && h("a", { href: href(`jobs/${job.id}/results`) }, "Table and plot of results →")
      : job.results && pairs(job.results),
    Folder: job.cwd && h("code", job.cwd),
    Commit: job.commit && [h("code", job.commit.slice(0, 12)), job.dirty && ", with uncommitted changes"],
    Snapshot: job.snapshot && [h("code", job.snapshot.id.slice(0, 12)), " of ", h("code", job.snapshot.root)],
    Image: job.image && image(job.image),
    Port: job.port != null && port(job),
    "Asked for": [
      ...each,
      request.preemptible && "preemptible",
      request.reservation && `in reservation ${request.reservation}`,
      request.priority && `priority ${request.priority}`,
    ]
      .filter(Boolean)
      .join(", "),
    "GPU share": job.auto_share && `${job.auto_share.share}: ${job.auto_share.reason}`,
    Advice: job.advice,
    "Uses now":
      job.tasks && job.live && `${size(job.live.ram_bytes)} of RAM, ${job.live.cpus.toFixed(2)} CPUs`,
    Submitted: moment(job.submitted_at),
    Ended:
      job.ended_at && moment(job.ended_at) + (job.exit_code == null ? "" : `, with status ${job.exit_code}`),
    Checkpoint: job.checkpoint_step != null && [
      `step ${job.checkpoint_step}`,
      job.checkpoint_dir && [" in ", h("code", job.checkpoint_dir)],
    ],
    "To retry":
      failed && mayChange(job, me) && h("code", `hirsel retry ${job.id}${job.tasks ? " --failed" : ""}`),
  };
  return h(
    "dl.panel",
    Object.entries(rows).map(([name, value]) => value && [h("dt", name), h("dd", value)]),
  );
}

function pairs(values) {
  const shown = (value) => (typeof value === "number" ? figure(value, 6) : value);
  const each = Object.entries(values).map(([name, value]) => `${name}=${shown(value)}`);
  return h("code", shortened(each.join("  "), LONGEST_COMMAND));
}

function port({ id, port, server, tasks }) {
  if (!server) return `${port || "any that is free"}, ${tasks ? "for each task while it" : "while it"} runs`;
  return [
    h("code", server.address),
    ` on ${server.node}; `,
    h("code", `hirsel forward ${id}`),
    " brings it to your machine",
  ];
}

function image({ name, digest, mounts }) {
  return [
    h("code", name),
    digest && !name.includes(digest) && [", pinned to ", h("code", digest)],
    mounts.map(({ host, inside, read_only }) =>
      h("div.quiet", h("code", host), " is at ", h("code", inside), read_only && ", read-only"),
    ),
  ];
}

export function use(job, now) {
  const { request, usage, live } = job;
  const ran = runSeconds(job, now);
  const against = (label, value, part, whole, text) =>
    tile(label, value, whole > 0 && meter(part ?? 0, whole), text);
  // In less than a second, starting the process outweighs the job.
  const cpus = usage?.cpu_seconds != null && ran >= 1 ? usage.cpu_seconds / ran / job.ranks.length : null;
  const sum = (key) => job.ranks.reduce((total, rank) => total + rank[key], 0);
  const [allCpus, allRam] = [Number(sum("cpus").toFixed(3)), sum("memory_bytes")];
  const ranks = job.ranks.length > 1 ? ` for ${job.ranks.length} ranks` : "";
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
    job.state === "running"
      ? [
          against("CPUs now", live?.cpus.toFixed(2) ?? "–", live?.cpus, allCpus, `of ${allCpus}${ranks}`),
          against(
            "RAM now",
            size(live?.ram_bytes),
            live?.ram_bytes,
            allRam,
            allRam ? `of ${size(allRam)}${ranks}` : `none was set aside${ranks}`,
          ),
        ]
      : against("CPUs", cpus?.toFixed(2) ?? "–", cpus, request.cpus, `of ${request.cpus} a rank`),
    against(
      "Peak RAM",
      size(usage?.peak_ram_bytes),
      usage?.peak_ram_bytes,
      request.memory_bytes,
      request.memory_bytes ? `of ${size(request.memory_bytes)}${ranks && " a rank"}` : "none was set aside",
    ),
  );
}
