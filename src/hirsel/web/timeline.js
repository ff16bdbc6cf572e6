// A job's attempts and checkpoints, drawn against the time since it was submitted.

import { h } from "./dom.js";
import { withCode } from "./parts.js";
import { counted, duration, moment, number, percent } from "./words.js";

const VERBS = { resumed_step: "resumed from", step: "reached", checkpoint_step: "saved" };
const [MOST_ATTEMPTS, MOST_NODES] = [50, 8];

function story(attempt, now) {
  const steps = Object.entries(VERBS).filter(([key]) => attempt[key] != null);
  const last = attempt.checkpoints.at(-1);
  const outcome = attempt.exit_code === 0 ? "succeeded" : "ended";
  const others = attempt.nodes.length - MOST_NODES;
  const nodes = attempt.nodes.slice(0, MOST_NODES).join(", ") + (others > 0 ? ` and ${others} more` : "");
  const parts = [
    attempt.started_at && `${duration((attempt.ended_at ?? now) - attempt.started_at)} on ${nodes}`,
    steps.map(([key, verb]) => `${verb} step ${number(attempt[key])}`).join(", ") +
      (last ? ` at ${moment(last.at)}` : ""),
    attempt.reason ?? (attempt.ended_at ? outcome : "under way"),
  ];
  return withCode(parts.filter(Boolean).join("; "));
}

function checkpointKey(attempts) {
  const sum = (count) => attempts.reduce((total, attempt) => total + count(attempt), 0);
  const drawn = sum((attempt) => attempt.checkpoints.length);
  const saved = sum((attempt) => Math.max(attempt.checkpoints_saved ?? 0, attempt.checkpoints.length));
  const counts = attempts.every((attempt) => attempt.checkpoints_saved != null);
  const missed =
    "The pool hears of one a second at most, of only the last while it is away, and keeps 100 an attempt.";
  let words = `${counted(drawn, "checkpoint")} shown.`;
  if (saved > drawn) words = `this is partial: ${number(drawn)} of ${number(saved)} are shown. ${missed}`;
  else if (!counts) words += ` That may be partial. ${missed}`;
  return drawn > 0 && h("p.quiet", `◆ marks a checkpoint; ${words}`);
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
  const attempts = job.attempts.slice(-MOST_ATTEMPTS);
  const earlier = job.attempts.length - attempts.length;
  return h(
    "div.panel",
    h(
      "ol.timeline",
      lane("Queued", "free", start, began, `${duration(began - start)} from ${moment(start)}`),
      attempts.map((attempt) => {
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
    earlier > 0 &&
      h("p.quiet", h("code", `hirsel show ${job.id}`), ` also lists ${counted(earlier, "earlier attempt")}.`),
    checkpointKey(attempts),
  );
}
