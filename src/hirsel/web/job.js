// One job: its ranks, its attempts, its use against its request, and its output.

import { get } from "./api.js";
import { Cancelling } from "./cancel.js";
import { h } from "./dom.js";
import { facts, use } from "./facts.js";
import { lastLines, Output } from "./output.js";
import { jobState, nodeLink, section, table, withCode } from "./parts.js";
import { loadTasks, taskList } from "./tasks.js";
import { timeline } from "./timeline.js";
import { note, sentence, size } from "./words.js";

const MOST_LISTED = 100;

export function job(id, { me, refresh }) {
  const cancelling = new Cancelling(id, refresh);
  const output = new Output();

  return {
    title: ({ job }) => `${job.id} ${job.name}`,
    async load(route) {
      const job = await get(`jobs/${id}`);
      return { job, tasks: job.tasks && (await loadTasks(job, route)) };
    },
    draw({ job, tasks }, route, now) {
      const said = note(job, now);
      return [
        h(
          "div.tools",
          h("div.head", h("h1", h("span.quiet", `${job.id} `), job.name), jobState(job)),
          cancelling.button(job, me()),
        ),
        h("div", cancelling.status, said && h("p.hint.why", withCode(sentence(said)))),
        h("div", lastLines(job)),
        facts(job, me()),
        h(
          "div",
          tasks
            ? taskList(job, tasks, route, now)
            : [section("Use against request", use(job, now)), section("Timeline", timeline(job, now))],
        ),
        h("div", job.ranks.length > 0 && section("Ranks", ranks(job))),
        !tasks && output.draw(job, route),
      ];
    },
  };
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
