// A dot for each task. An axis of numbers that spans orders of magnitude is logarithmic.

import { h } from "./dom.js";
import { href } from "./parts.js";
import { counted, figure, shortened } from "./words.js";

const NUMBER = /^\s*[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|Infinity)\s*$/i;
const LOG_FROM = 100;
const LABEL_GAP = 0.16;

/** Parameters are text, and so are infinities. Whatever is no number gives null. */
export function asNumber(value) {
  if (typeof value === "number") return value;
  return typeof value === "string" && NUMBER.test(value) && !isNaN(value) ? Number(value) : null;
}

/** Writes numbers with the fewest digits that tell them apart. */
function apart(values) {
  const count = new Set(values).size;
  for (let digits = 4; ; digits++) {
    const written = (value) =>
      Math.abs(value) < 1e8 ? figure(value, digits) : Number(value.toPrecision(digits)).toExponential();
    if (digits === 17 || new Set(values.map(written)).size === count) return written;
  }
}

/** `place` takes a value to between 0 and 1. */
function numberAxis(values, format = null) {
  const distinct = [...new Set(values)].sort((one, other) => one - other);
  const log = distinct[0] > 0 && distinct.at(-1) / distinct[0] >= LOG_FROM * 0.999;
  const [scale, back] = log ? [Math.log10, (each) => 10 ** each] : [Number, Number];
  const [low, high] = [scale(distinct[0]), scale(distinct.at(-1))];
  const even = [0, 0.25, 0.5, 0.75, 1].map((part) => back(low * (1 - part) + high * part));
  // Halves do not overflow.
  const place = (value) => (high > low ? (scale(value) / 2 - low / 2) / (high / 2 - low / 2) : 0.5);
  const marked = distinct.length <= 6 ? distinct : even;
  const written = format ?? apart(marked);
  return { log, place, ticks: marked.map((each) => ({ at: place(each), text: written(each) })) };
}

function textAxis(values) {
  const places = new Map([...new Set(values)].map((value, at) => [value, at]));
  const place = (value) => (places.get(value) + 0.5) / places.size;
  return { place, ticks: [...places.keys()].map((value) => ({ at: place(value), text: value || '""' })) };
}

function labels({ ticks }, side) {
  let last = -1;
  const spaced = ticks.filter(({ at }) => at - last >= LABEL_GAP && ((last = at), true));
  return spaced.map(({ at, text }) => h(`span.${side}`, { style: { [side]: `${100 * at}%` } }, text));
}

/** Each of `all` has an `id`, a `state`, any `x`, and a number or null as `y`. */
export function scatter(all, names) {
  const known = all.filter(({ x, y }) => x != null && x !== "NaN" && Number.isFinite(y));
  if (!known.length) return h("p.quiet", "No task has both.");
  const numeric = known.every(({ x }) => Number.isFinite(asNumber(x)));
  const xs = known.map(({ x }) => (numeric ? asNumber(x) : String(x)));
  const across = numeric ? numberAxis(xs) : textAxis(xs);
  const up = numberAxis(
    known.map(({ y }) => y),
    names.format,
  );
  const dots = new Map(); // of those that cover each other, one is enough
  known.forEach(({ id, state, x, y }, at) => {
    const [left, bottom] = [across.place(xs[at]), up.place(y)].map(
      (part) => `${Math.round(250 * part) / 2.5}%`,
    );
    const value = names.format?.(y) ?? figure(y, 6);
    const title = `${id} (${state}): ${names.x} ${shortened(String(x), 80)}, ${names.y} ${value}`;
    const attributes = { href: href(`jobs/${id}`), tabindex: -1, title, style: { left, bottom } };
    dots.set(`${left} ${bottom}`, { ...attributes, class: state !== "succeeded" && "hollow" });
  });
  const notes = [
    across.log && `The axis of ${names.x} is logarithmic.`,
    up.log && `The axis of ${names.y} is logarithmic.`,
    known.some(({ state }) => state !== "succeeded") && "A hollow dot is a task that has not succeeded.",
    known.length < all.length &&
      `Not drawn, for lack of a finite value: ${counted(all.length - known.length, "task")}.`,
  ];
  return [
    h(
      "div.scatter",
      { role: "img", "aria-label": `${names.y} against ${names.x}, for ${counted(known.length, "task")}` },
      h(
        "div",
        labels(up, "bottom"),
        labels(across, "left"),
        [...dots.values()].map((dot) => h("a.dot", dot)),
      ),
    ),
    h("p.quiet", notes.filter(Boolean).join(" ")),
  ];
}
