// The end of one rank's output, as it is written. However long the log is, the page holds only its end.

import { post } from "./api.js";
import { h, render, visible } from "./dom.js";
import { Screen } from "./screen.js";

const LINES = 1000;
const BYTES = 256 * 1024;
const MOST_READS = 4;

const textOf = (rows) => rows.map((row) => visible(row.text.trimEnd())).join("\n");
export const asShown = (output) => textOf(new Screen().write(output).shown());

/** Each stream has a screen of its own, so that a progress bar on one wipes out nothing of the other. */
class Transcript {
  earlier = [];
  streams = {};
  attempt = 1;
  writes = 0;

  add({ attempt, chunks }) {
    if (attempt && attempt.attempt !== this.attempt) {
      this.earlier = [...this.rows(), { text: `— attempt ${attempt.attempt} —` }];
      [this.attempt, this.streams] = [attempt.attempt, {}];
    }
    for (const { stream, data } of chunks) {
      const its = (this.streams[stream] ??= { decoder: new TextDecoder(), screen: new Screen() });
      const bytes = Uint8Array.from(atob(data), (char) => char.charCodeAt(0));
      its.screen.write(its.decoder.decode(bytes, { stream: true }), ++this.writes);
    }
    for (const { screen } of Object.values(this.streams)) screen.keep(2 * LINES, BYTES);
  }

  /** The last rows of each stream, all in the order in which they were last written to. */
  rows() {
    const [out, error] = ["stdout", "stderr"].map(
      (name) => this.streams[name]?.screen.shown().slice(-LINES) ?? [],
    );
    const rows = [...this.earlier];
    while (out.length && error.length) rows.push((out[0].order < error[0].order ? out : error).shift());
    const last = [...rows, ...out, ...error].slice(-2 * LINES);
    let room = 2 * BYTES;
    return last.slice(last.findLastIndex((row) => (room -= row.text.length) < 0) + 1);
  }
}

/** A pane that stays at its end until its reader scrolls away. A change of its size is no such scroll. */
class Pane {
  following = true;

  constructor() {
    const settle = () => this.settle();
    const names = { role: "log", "aria-live": "off", "aria-label": "Output" };
    this.element = h("pre.log", { tabindex: 0, onscroll: settle, ...names });
    new ResizeObserver(settle).observe(this.element);
  }

  settle() {
    const { element, size } = this;
    this.size = `${element.clientWidth} ${element.clientHeight}`;
    if (this.size === size)
      this.following = element.scrollHeight - element.scrollTop - element.clientHeight < 40;
    else if (this.following) element.scrollTop = element.scrollHeight;
  }

  /** Says whether the text is shown. It is not while its reader looks further up, or selects. */
  show(text) {
    const { element } = this;
    this.settle();
    const selected = !getSelection().isCollapsed && element.contains(getSelection().anchorNode);
    if (this.following && !selected && this.text !== text) {
      element.textContent = this.text = text;
      element.scrollTop = element.scrollHeight;
    }
    return this.text === text;
  }
}

export class Log {
  /** With no `attempt`, it begins with the latest, and goes on to any that follow. */
  constructor(job, rank, attempt) {
    Object.assign(this, { job, rank, attempt, cursor: null, done: null, reading: false });
    this.pane = new Pane();
    this.status = h("p.quiet", "Reading…");
    this.element = Object.assign(h("div", this.pane.element, this.status), { lasting: true });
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
      if (error.status === 403) this.pane.element.hidden = Boolean((this.done = version));
    } finally {
      this.reading = false;
    }
  }

  async read() {
    const { job, rank, attempt, cursor } = this;
    // Nested progress bars write many lines for each that is shown.
    const fields = { rank, attempt, cursor, follow: true, tail: 10 * LINES, tail_bytes: BYTES };
    const answer = await post(`jobs/${job}/output`, fields);
    if (!cursor) this.transcript = new Transcript();
    this.transcript.add(answer);
    // An answer also stops short where the log was cut. Only after a large one does it skip to the end.
    const size = answer.chunks.reduce((sum, chunk) => sum + 0.75 * chunk.data.length, 0);
    const behind = cursor && answer.more && !answer.attempt_over && size > BYTES;
    this.cursor = behind ? null : answer.cursor;
    return answer;
  }

  show({ problems, done, more }) {
    const text = textOf(this.transcript.rows());
    const shown = this.pane.show(text);
    if (!shown) this.done = null;
    const usual = text
      ? [
          more ? "Reading on. " : "The end of each stream. ",
          h("code", `hirsel logs ${this.job}`),
          " prints all.",
        ]
      : `It ${done ? "printed nothing" : "has printed nothing yet"}.`;
    render(
      this.status,
      problems.join("; ") || (shown ? usual : "There is more. Scroll to the end to follow it."),
    );
  }
}
