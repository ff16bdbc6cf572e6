// A job's output: the choice of an attempt and a rank, and the last lines of the rank that failed first.

import { h } from "./dom.js";
import { asShown, Log } from "./log.js";
import { href, section } from "./parts.js";

const range = (length, first) => Array.from({ length }, (_, at) => first + at);

function choice(route, field, label, chosen, options) {
  const onchange = ({ target }) =>
    location.replace(href(route.path, { ...route.fields, rank: null, [field]: target.value }));
  return h(
    "select",
    { "aria-label": label, onchange },
    options.map(([value, text]) => h("option", { value, selected: value === (chosen ?? "") }, text)),
  );
}

export class Output {
  /** Unless the URL names others, it shows the latest attempt, and the rank that failed first in it. */
  draw(job, route) {
    const named = job.attempts.find((each) => `${each.attempt}` === route.fields.attempt);
    const { ranks = 1, failed_rank: failed } = named ?? job.attempts.at(-1) ?? {};
    const rank = range(ranks, 0).find((each) => `${each}` === route.fields.rank) ?? failed ?? 0;
    if (this.log?.rank !== rank || this.log.attempt !== named?.attempt)
      this.log = new Log(job.id, rank, named?.attempt);
    this.log.follow(`${job.attempt} ${job.state}`);
    const attempts = range(job.attempt, 1).map((each) => [each, `Attempt ${each}`]);
    const names = range(ranks, 0).map((each) => [
      each,
      `Rank ${each}${each === failed ? ", failed first" : ""}`,
    ]);
    return [
      h(
        "div.tools",
        h("h2", "Output"),
        job.attempt > 1 &&
          choice(route, "attempt", "Attempt", named?.attempt, [["", "Latest attempt"], ...attempts]),
        ranks > 1 && choice(route, "rank", "Rank", rank, names),
      ),
      this.log.element,
    ];
  }
}

/** The pool keeps these lines itself, so they can be read even when their node cannot. */
export function lastLines({ state, last_lines, failed_rank, ranks }) {
  const text = state === "failed" && last_lines && asShown(last_lines);
  const whose = ranks.length > 1 && ranks[failed_rank];
  const title = whose
    ? `Last lines of rank ${whose.rank} on ${whose.node}, which failed first`
    : "Last lines";
  return text && section(title, h("pre.panel.last-lines", text));
}
