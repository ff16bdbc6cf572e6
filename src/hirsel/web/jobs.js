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
  orderOf,
  pageOf,
  paged,
  sorter,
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
const NEWEST_FIRST = "-id";

export const jobs = () => ({
  title: () => "Jobs",
  load(route) {
    // A link to a user's jobs gives the whole name, and what is typed is part of one.
    const { text, user, whole, state } = route.fields;
    const filters = { text, state, [whole ? "user" : "user_part"]: user };
    return get("search", { ...filters, ...orderOf(route, NEWEST_FIRST), ...pageOf(route, JOBS) });
  },
  draw({ jobs, total, now }, route) {
    const { text, user, state } = route.fields;
    const none =
      text || user || state
        ? h("p.quiet", "No job matches.", elsewhere(text?.trim()))
        : hint("There is no job yet. Try:", "hirsel submit python train.py");
    return [
      h("div.head", h("h1", "Jobs"), h("span.quiet", counted(total, "job"))),
      h(
        "div.tools",
        choices(route, "state", "State", STATES),
        filter(route, "text", "Name or id"),
        filter(route, "user", "User", { whole: null }),
      ),
      paged(
        route,
        JOBS,
        total,
        total
          ? table(
              columns(route),
              jobs.map((job) => row(job, now, route)),
            )
          : none,
      ),
    ];
  },
});

const elsewhere = (text) =>
  /^[lr]\d+$/i.test(text) && [
    " ",
    h(
      "a",
      { href: href("", { find: text }) },
      `Find ${/^l/i.test(text) ? "lease" : "reservation"} ${text.toUpperCase()}`,
    ),
  ];

function columns(route) {
  const by = (name) =>
    sorter(route, orderOf(route, NEWEST_FIRST), name, name.toLowerCase(), ["Id", "Time"].includes(name));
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
    h(
      "a.plain",
      { href: href(route.path, { ...route.fields, page: null, user: job.user, whole: 1 }) },
      job.user,
    ),
    jobState(job),
    runTime(job, now),
    askedFor(job.request) + (simulated ? " (simulated)" : ""),
    nodesOf(job),
    withCode(note(job, now)),
  ];
}
