// A job's attempts and checkpoints, drawn against the time since it was submitted.

import { h } from "./dom.js";
import { withCode } from "./parts.js";
import { counted, duration, moment, number, percent } from "./words.js";

const VERBS = { resumed_step: "resumed from", step: "reached", checkpoint_step: "saved" };

function story(attempt, now) {
  const steps = Object.entries(VERBS).filter(([key]) => attempt[key] != null);
  const last = attempt.checkpoints.at(-1);
  const outcome = attempt.exit_code === 0 ? "succeeded" : "ended";
  const parts = [
    attempt.started_at &&
      `${duration((attempt.ended_at ?? now) - attempt.started_at)} on ${attempt.nodes.slice(0, 8).join(", ")}`,
    steps.map(([key, verb]) => `${verb} step ${number(attempt[key])}`).join(", ") +
      (last ? ` at ${moment(last.at)}` : ""),
    attempt.reason ?? (attempt.ended_at ? outcome : "under way"),
  ];
  return withCode(parts.filter(Boolean).join("; "));
}

export function timeline(job, now) {
  const [start, end] = [job.submitted_at, job.ended_at ?? now];
  const at = (time) => percent(time - start, end - start);
  const lane = (name, kind, from, to, text, marks = []) =>
    h(
      "li",
      h("b", name),
      h(
        "div",
        h(
          "div.lane",
          { "aria-hidden": "true" },
          h(`div.part.${kind}`, { style: { left: at(from), width: at(start + to - from) } }),
          marks.map((mark) =>
            h("span.mark", {
              style: { left: at(mark.at) },
              title: `step ${number(mark.step)}, ${moment(mark.at)}`,
            }),
          ),
        ),
        h("div.quiet", text),
      ),
    );
  const began = job.attempts.find((attempt) => attempt.started_at)?.started_at ?? end;
  const saved = job.attempts.reduce((sum, attempt) => sum + attempt.checkpoints.length, 0);
  return h(
    "div.panel",
    h(
      "ol.timeline",
      lane("Queued", "free", start, began, `${duration(began - start)} from ${moment(start)}`),
      job.attempts.slice(-50).map((attempt) => {
        const kind = attempt.ended_at && attempt.exit_code !== 0 ? "foreign" : "job";
        const to = attempt.ended_at ?? end;
        return lane(
          `Attempt ${attempt.attempt}`,
          kind,
          attempt.started_at ?? to,
          to,
          story(attempt, now),
          attempt.checkpoints,
        );
      }),
    ),
    saved > 0 && h("p.quiet", `◆ marks a checkpoint; ${counted(saved, "checkpoint")} shown.`),
  );
}
