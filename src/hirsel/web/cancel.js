// Cancelling a job: the question, and then only what is known of the outcome.

import { post } from "./api.js";
import { h, render } from "./dom.js";
import { isUnfinished, mayChange } from "./parts.js";

const PATIENCE_MS = 2000;
const LONGEST_WAIT_MS = 30000; // longer than the dashboard waits for the pool
const NO_ANSWER = "No answer yet. It may still be cancelled.";

/** It draws itself, since the view around it stands still while the pool does not answer. */
export class Cancelling {
  constructor(id, refresh) {
    Object.assign(this, { id, refresh, unanswered: false, waiting: false });
    this.dialog = Object.assign(h("dialog", { "aria-label": "Cancel" }), { lasting: true });
    this.status = Object.assign(h("p.outcome", { role: "status", tabindex: -1 }), { lasting: true });
  }

  /** Returns the button, if `me` may cancel the job. */
  button(job, me) {
    const open = isUnfinished(job);
    if (!open) this.dialog.close();
    if (this.unanswered)
      this.say(
        open
          ? "The request to cancel it got no answer, and it has not ended. Unless it is being stopped, try again."
          : this.outcome(job),
      );
    const noun = job.index == null ? "job" : "task";
    const onclick = () => this.ask(job, noun);
    const offered = open && mayChange(job, me);
    return h("div", this.dialog, offered && h("button", { onclick, disabled: this.waiting }, `Cancel ${noun}`));
  }

  ask(job, noun) {
    // The second click of a double click answers nothing, wherever the buttons have appeared.
    const answer = (act) => (event) => {
      if (event.detail > 1) return;
      this.dialog.close();
      act?.();
    };
    render(
      this.dialog,
      h("p", `Cancel ${noun} ${job.id}, `, h("b", job.name), job.tasks ? ", with all its tasks?" : "?"),
      h(
        "div.actions",
        h("button", { onclick: answer() }, "Keep it"),
        h("button.danger", { onclick: answer(() => this.cancel()) }, `Yes, cancel ${job.id}`),
      ),
    );
    this.dialog.showModal();
  }

  async cancel() {
    [this.waiting, this.unanswered] = [true, false];
    this.say("Cancelling…");
    this.status.focus();
    const timer = setTimeout(() => this.say(NO_ANSWER), PATIENCE_MS);
    try {
      this.say(this.outcome(await post(`jobs/${this.id}/cancel`, {}, LONGEST_WAIT_MS)));
    } catch (error) {
      this.unanswered = !(error.status >= 400 && error.status < 500);
      this.say(this.unanswered ? NO_ANSWER : `It was not cancelled: ${error.message}`);
    }
    clearTimeout(timer);
    this.waiting = false;
    this.refresh();
  }

  outcome(job) {
    if (isUnfinished(job) || job.state === "cancelled" || job.tasks?.cancelled) return "The pool has cancelled it.";
    return `It had ${job.state} before it could be cancelled.`;
  }

  say(text) {
    render(this.status, text);
  }
}
