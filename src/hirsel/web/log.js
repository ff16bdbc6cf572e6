// The end of one rank's output, as it is written. However long the log is, the page holds only its end.

import { post } from "./api.js";
import { h, render, visible } from "./dom.js";

const LINES = 1000;
const BYTES = 256 * 1024;
const MOST_READS = 4;
const ESCAPES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

/** As a terminal would leave it: without colours, and with only the last state of a progress bar. */
function tidied(text) {
  const lines = text
    .replace(ESCAPES, "")
    .split("\n")
    .slice(-LINES - 1);
  return visible(lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n"));
}

export class Log {
  constructor(job, rank) {
    Object.assign(this, { job, rank, text: "", cursor: null, done: null, decoders: {}, reading: false });
    this.pane = h("pre.log", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Output" });
    this.status = h("p.quiet");
    this.element = Object.assign(h("div", this.pane, this.status), { lasting: true });
  }

  /** `version` changes when a job that had ended may have more to say. */
  async follow(version) {
    if (this.reading || this.done === version) return;
    this.reading = true;
    try {
      let answer;
      for (let reads = 0; reads < MOST_READS && (answer?.more ?? true); reads++) answer = await this.read();
      if (answer.more) this.cursor = null; // it grows faster than it can be read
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
    const start = !this.cursor && { tail: LINES, tail_bytes: BYTES };
    const answer = await post(`jobs/${this.job}/output`, {
      rank: this.rank,
      follow: true,
      cursor: this.cursor,
      ...start,
    });
    if (start) this.text = "";
    if (answer.attempt && this.attempt !== answer.attempt.attempt) {
      this.attempt = answer.attempt.attempt;
      if (this.attempt > 1) this.text += `${this.text && "\n"}— attempt ${this.attempt} —\n`;
    }
    for (const { stream, data } of answer.chunks) {
      const bytes = Uint8Array.from(atob(data), (char) => char.charCodeAt(0));
      this.text += (this.decoders[stream] ??= new TextDecoder()).decode(bytes, { stream: true });
    }
    this.text = this.text.slice(-2 * BYTES);
    if (answer.chunks.length || !start || answer.done) this.cursor = answer.cursor; // else look for its end again
    return answer;
  }

  show({ problems, done }) {
    const { pane } = this;
    const following = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 40;
    const selected = !getSelection().isCollapsed && pane.contains(getSelection().anchorNode);
    const paused = !following || selected;
    if (paused) this.done = null;
    else if (this.shown !== this.text) {
      pane.textContent = tidied((this.shown = this.text));
      pane.scrollTop = pane.scrollHeight;
    }
    const usual = this.text
      ? ["The end of it. ", h("code", `hirsel logs ${this.job}`), " prints all."]
      : `It ${done ? "printed nothing" : "has printed nothing yet"}.`;
    render(
      this.status,
      problems.join("; ") ||
        (paused && this.shown !== this.text ? "There is more. Scroll to the end to follow it." : usual),
    );
  }
}
