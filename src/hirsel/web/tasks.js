// The tasks of an array, each with what is its own: its arguments, and the last line of its error.

import { get } from "./api.js";
import { h } from "./dom.js";
import { nodesOf } from "./jobs.js";
import { choices, jobLink, jobState, pageOf, paged, table, withCode } from "./parts.js";
import { note, runTime, shellWords, shortened } from "./words.js";

const TASKS = 100;
const LONGEST = 300;
const STATES = {
  "": "All",
  running: "Running",
  queued: "Queued",
  failed: "Failed",
  succeeded: "Succeeded",
  cancelled: "Cancelled",
};

export const loadTasks = (job, route) =>
  get(`jobs/${job.id}/tasks`, { state: route.fields.state, ...pageOf(route, TASKS) });

/** The words that were filled in for this task, each with any option before it. The rest is the array's. */
function ownArguments({ command, arguments: words = command }) {
  const own = (at) => words[at] !== command[at];
  const shown = words.filter((word, at) => own(at) || (/^-[^=]*$/.test(word) && own(at + 1)));
  return shown.length > 0 && h("code", shortened(shellWords(shown), LONGEST));
}

export function taskList(job, { jobs }, route, now) {
  const { state } = route.fields;
  const own = jobs.map(ownArguments);
  const column = (cell) => (own.some(Boolean) ? [cell] : []);
  const rows = jobs.map((task, at) => [
    jobLink(task.id),
    jobState(task),
    ...column(own[at]),
    runTime(task, now),
    nodesOf(task),
    [withCode(note(task, now)), task.last_error && h("code.error", shortened(task.last_error, LONGEST))],
  ]);
  const total = state ? (job.tasks[state] ?? 0) : Object.values(job.tasks).reduce((sum, each) => sum + each);
  const list = rows.length
    ? table(["Task", "State", ...column("Arguments"), "Time", "Nodes", "Note"], rows)
    : h("p.quiet", "No task matches.");
  return [
    h("div.tools", h("h2", "Tasks"), choices(route, "state", "State", STATES)),
    paged(route, TASKS, total, list),
  ];
}
