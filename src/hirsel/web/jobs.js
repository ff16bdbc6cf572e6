// The list of jobs. The pool filters and sorts it, so that the page holds only what it shows.

import { get } from "./api.js";
import { h } from "./dom.js";
import {
  choices,
  filter,
  hint,
  href,
  jobLink,
  jobState,
  nodeLink,
  pageOf,
  pager,
  table,
  withCode,
} from "./parts.js";
import { askedFor, counted, note, runTime } from "./words.js";

const JOBS = 50;
const STATES = {
  "": "All",
  queued: "Queued",
  running: "Running",
  succeeded: "Succeeded",
  failed: "Failed",
  cancelled: "Cancelled",
};

/** `sort=-id` is the newest first, and the usual. */
function order({ fields }) {
  const given = fields.sort ?? "-id";
  return { sort: given.replace(/^-/, ""), descending: given.startsWith("-") };
}

export const jobs = () => ({
  title: () => "Jobs",
  load(route) {
    const { text, user, state } = route.fields;
    return get("search", { text, user, state, ...order(route), ...pageOf(route, JOBS) });
  },
  draw({ jobs, total, now }, route) {
    const { text, user, state } = route.fields;
    const none =
      text || user || state
        ? h("p.quiet", "No job matches.")
        : hint("There is no job yet. Try:", "hirsel submit python train.py");
    return [
      h("div.head", h("h1", "Jobs"), h("span.quiet", counted(total, "job"))),
      h(
        "div.tools",
        choices(route, "state", "State", STATES),
        filter(route, "text", "Name or id"),
        filter(route, "user", "User"),
      ),
      total
        ? table(
            columns(route),
            jobs.map((job) => row(job, now, route)),
          )
        : none,
      pager(route, JOBS, total),
    ];
  },
});

function columns(route) {
  const { sort, descending } = order(route);
  const by = (name) => {
    const key = name.toLowerCase();
    const down = key === sort ? !descending : ["id", "time"].includes(key);
    const target = href(route.path, { ...route.fields, page: null, sort: (down ? "-" : "") + key });
    const arrow = key === sort && h("span", { "aria-hidden": "true" }, descending ? " ↓" : " ↑");
    return {
      name,
      head: h("a", { href: target }, name, arrow),
      sort: key === sort && (descending ? "descending" : "ascending"),
    };
  };
  return [...["Id", "Name", "User", "State", "Time"].map(by), "GPU", "Nodes", "Note"];
}

export function nodesOf(job) {
  const names = [...new Set(job.ranks.map((rank) => rank.node))];
  return [
    names.slice(0, 3).map((name, at) => [at > 0 && ", ", nodeLink(name)]),
    names.length > 3 && ` and ${names.length - 3} more`,
  ];
}

function row(job, now, route) {
  const simulated = job.ranks.some((rank) => rank.gpus.some((gpu) => gpu.simulated));
  return [
    jobLink(job.id),
    jobLink(job.id, job.name),
    h("a.plain", { href: href(route.path, { ...route.fields, page: null, user: job.user }) }, job.user),
    jobState(job),
    runTime(job, now),
    askedFor(job.request) + (simulated ? " (simulated)" : ""),
    nodesOf(job),
    withCode(note(job, now)),
  ];
}
