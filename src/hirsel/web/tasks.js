// The tasks of an array, each with what is its own: its arguments, and the last line of its error.

import { get } from "./api.js";
import { h } from "./dom.js";
import { nodesOf } from "./jobs.js";
import { choices, href, jobLink, jobState, table, withCode } from "./parts.js";
import { note, runTime } from "./words.js";

const TASKS = 100;
const STATES = { "": "All", running: "Running", queued: "Queued", failed: "Failed", succeeded: "Succeeded" };

export const loadTasks = (job, route) =>
  get(`jobs/${job.id}/tasks`, { state: route.fields.state, after: route.fields.after, limit: TASKS });

export function taskList(job, { jobs, next }, route, now) {
  const rows = jobs.map((task) => [
    jobLink(task.id),
    jobState(task),
    runTime(task, now),
    nodesOf(task),
    [withCode(note(task, now)), task.last_error && h("code.error", task.last_error)],
  ]);
  const to = (after, text) => h("a", { href: href(route.path, { ...route.fields, after }) }, text);
  return [
    h(
      "div.tools",
      h("h2", "Tasks"),
      choices({ ...route, fields: { state: route.fields.state } }, "state", "State", STATES),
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
