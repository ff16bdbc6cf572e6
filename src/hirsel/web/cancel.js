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
    Object.assign(this, { id, refresh, dialog: null, said: "", unanswered: false, waiting: false });
  }

  get status() {
    return h("p.outcome", { role: "status", tabindex: -1, "data-job": this.id }, this.said);
  }

  /** The status on the page, unless the user has gone to another view. */
  get shown() {
    return document.querySelector(`.outcome[data-job="${this.id}"]`);
  }

  /** Returns the button, if `me` may cancel the job. */
  button(job, me) {
    const open = isUnfinished(job);
    if (!open && this.dialog?.open)
      this.dismiss(`It has ${job.state === "cancelled" ? "been cancelled" : job.state} meanwhile.`);
    if (this.ended && open) Object.assign(this, { said: "", unanswered: false }); // it was retried
    this.ended = !open;
    if (this.unanswered)
      this.say(
        open
          ? "The request to cancel it got no answer, and it has not ended. Unless it is being stopped, try again."
          : this.outcome(job),
      );
    const noun = job.index == null ? "job" : "task";
    const onclick = () => this.ask(job, noun);
    const offered = open && mayChange(job, me);
    return h("div", offered && h("button", { onclick, disabled: this.waiting }, `Cancel ${noun}`));
  }

  ask(job, noun) {
    // The second click of a double click answers nothing, wherever the buttons have appeared.
    const answer = (act) => (event) => event.detail > 1 || act();
    // It stands outside the view, since a dialog that is moved is no longer modal.
    this.dialog = h(
      "dialog",
      { "aria-label": "Cancel", onclose: ({ target }) => target.remove() },
      h("p", `Cancel ${noun} ${job.id}, `, h("b", job.name), job.tasks ? ", with all its tasks?" : "?"),
      h(
        "div.actions",
        h("button", { onclick: answer(() => this.dialog.close()) }, "Keep it"),
        h("button.danger", { onclick: answer(() => this.cancel()) }, `Yes, cancel ${job.id}`),
      ),
    );
    document.body.append(this.dialog);
    this.dialog.showModal();
    addEventListener("hashchange", () => this.dialog.close(), { once: true });
  }

  /** Closes the question, and moves the focus to what is said, since the button is about to go. */
  dismiss(text) {
    this.dialog.close();
    this.say(text);
    this.shown?.focus();
  }

  async cancel() {
    [this.waiting, this.unanswered] = [true, false];
    this.dismiss("Cancelling…");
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
    if (isUnfinished(job) || job.state === "cancelled" || job.tasks?.cancelled)
      return "The pool has cancelled it.";
    return `It had ${job.state} before it could be cancelled.`;
  }

  say(text) {
    this.said = text;
    if (this.shown) render(this.shown, text);
  }
}
