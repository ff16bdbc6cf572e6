// Where the user was in each entry of the browser's history. Views are drawn too late for the browser to go back there.

import { focusLink, linkOf } from "./dom.js";

const places = new Map();
let entry, due;

history.scrollRestoration = "manual";

const present = () => ({ top: scrollY, link: linkOf(document.activeElement) });

/** Call it when the URL has changed, and the page has not yet. */
export function leavePlace() {
  if (entry) places.set(entry, due?.entry === entry ? due : present());
  if (!history.state?.entry) history.replaceState({ entry: `${Math.random()}` }, "");
  entry = history.state.entry;
  const known = places.get(entry) ?? history.state.place;
  due = known ? { ...known, entry } : due?.entry ? null : due;
}

/** The view that is about to be opened is to be scrolled to `top`. */
export function arriveAt(top) {
  due = { top };
}

/** Call it when the view is drawn. */
export function restorePlace(view) {
  if (!due) return;
  scrollTo(0, due.top);
  if (due.link) focusLink(view, due.link);
  due = null;
}

addEventListener("beforeunload", () => history.replaceState({ entry, place: present() }, ""));
