// The end of one rank's output, as it is written. However long the log is, the page holds only its end.

import { post } from "./api.js";
import { h, render, visible } from "./dom.js";

const LINES = 1000;
const BYTES = 256 * 1024;
const MOST_READS = 4;
const ESCAPES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

/** As a terminal would leave it: without colours, and with only the last state of a progress bar. */
const tidied = (line) => visible(line.replace(ESCAPES, "").split("\r").findLast(Boolean) ?? "");

/** The streams meet only in whole lines, so that a progress bar on one wipes out nothing of the other. */
class Transcript {
  lines = [];
  streams = {};
  attempt = 1;

  add({ attempt, chunks }) {
    if (attempt && attempt.attempt !== this.attempt) {
      this.lines.push(...this.unfinished(), `— attempt ${attempt.attempt} —`);
      [this.attempt, this.streams] = [attempt.attempt, {}];
    }
    for (const { stream, data } of chunks) {
      const its = (this.streams[stream] ??= { decoder: new TextDecoder(), rest: "" });
      const bytes = Uint8Array.from(atob(data), (char) => char.charCodeAt(0));
      const lines = (its.rest + its.decoder.decode(bytes, { stream: true })).split("\n");
      its.rest = lines.pop().slice(-BYTES);
      this.lines.push(...lines.slice(-LINES).map(tidied));
    }
    let room = 2 * BYTES;
    const tooEarly = this.lines.findLastIndex((line) => (room -= Math.min(line.length, BYTES)) < 0);
    this.lines = this.lines.slice(tooEarly + 1).slice(-2 * LINES);
  }

  unfinished() {
    return ["stdout", "stderr"].map((name) => tidied(this.streams[name]?.rest ?? "")).filter(Boolean);
  }

  text() {
    return [...this.lines, ...this.unfinished()].join("\n");
  }
}

export class Log {
  constructor(job, rank) {
    Object.assign(this, { job, rank, cursor: null, done: null, reading: false });
    this.pane = h("pre.log", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Output" });
    this.status = h("p.quiet", "Reading…");
    this.element = Object.assign(h("div", this.pane, this.status), { lasting: true });
  }

  /** `version` changes when a job that had ended may have more to say. */
  async follow(version) {
    if (this.reading || this.done === version) return;
    this.reading = true;
    try {
      let answer;
      for (let reads = 0; reads < MOST_READS && (answer?.more ?? true); reads++) answer = await this.read();
      if (answer.done && !answer.problems.length) this.done = version;
      this.show(answer);
    } catch (error) {
      render(
        this.status,
        error.status === 403 ? `You may not read its output: ${error.message}.` : error.message,
      );
      if (error.status === 403) this.pane.hidden = Boolean((this.done = version));
    } finally {
      this.reading = false;
    }
  }

  async read() {
    const { job, rank, cursor } = this;
    const fields = { rank, cursor, follow: true, tail: LINES, tail_bytes: BYTES };
    const answer = await post(`jobs/${job}/output`, fields);
    if (!cursor) this.transcript = new Transcript();
    this.transcript.add(answer);
    // An answer also stops short where the log was cut. Only after a large one does it skip to the end.
    const size = answer.chunks.reduce((sum, chunk) => sum + 0.75 * chunk.data.length, 0);
    const behind = cursor && answer.more && !answer.attempt_over && size > BYTES;
    this.cursor = behind ? null : answer.cursor;
    return answer;
  }

  show({ problems, done }) {
    const [pane, text] = [this.pane, this.transcript.text()];
    const following = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 40;
    const selected = !getSelection().isCollapsed && pane.contains(getSelection().anchorNode);
    const paused = !following || selected;
    if (paused) this.done = null;
    else if (this.shown !== text) {
      pane.textContent = this.shown = text;
      pane.scrollTop = pane.scrollHeight;
    }
    const usual = text
      ? ["The end of it. ", h("code", `hirsel logs ${this.job}`), " prints all."]
      : `It ${done ? "printed nothing" : "has printed nothing yet"}.`;
    render(
      this.status,
      problems.join("; ") ||
        (paused && this.shown !== text ? "There is more. Scroll to the end to follow it." : usual),
    );
  }
}
