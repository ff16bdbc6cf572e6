// A reading over time: a line for each step's mean, and a shade up to its peak. A gap stays a gap.

import { h, render } from "./dom.js";
import { duration, moment, percent } from "./words.js";

const CLOCK = new Intl.DateTimeFormat(undefined, { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
const KEYS = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };
/** A pointer is taken to mean a reading that is this many pixels away. */
const REACH = 10;
/** The chart and the time that a tooltip is on. It is kept here, as a redraw makes every chart anew. */
let pointed = null;

function line(values, y, breaks) {
  const starts = (at) => values[at - 1] == null || breaks.includes(at);
  return values
    .map((value, at) => (value == null ? "" : `${starts(at) ? "M" : "L"}${at} ${y(value)}h1`))
    .join("");
}

const shade = (means, peaks, y) =>
  peaks.map((peak, at) => (peak > means[at] ? `M${at + 0.5} ${y(means[at])}V${y(peak)}` : "")).join("");

/** The times are round ones of the local clock: each quarter of an hour, or each six hours of a day. */
function axis(start, seconds) {
  const [minutes, date, marks] = [seconds / 240, new Date(start * 1000), []];
  for (
    date.setHours(0, 0, 0, 0);
    date / 1000 < start + seconds;
    date.setMinutes(date.getMinutes() + minutes)
  ) {
    const part = (date / 1000 - start) / seconds;
    if (part > 0.06 && part < 0.94)
      marks.push(h("span", { style: { left: percent(part, 1) } }, CLOCK.format(date)));
  }
  return h("div.axis.quiet", marks);
}

function tooltip({ history, values, peaks, ceiling, format }, at) {
  const words =
    values[at] == null
      ? "no reading"
      : `${format(values[at])}, peak ${format(peaks[at])}${ceiling ? `, leased ${format(ceiling[at])}` : ""}`;
  const left = percent(at + 0.5, values.length);
  return [
    h("div.cursor", { style: { left } }),
    h(
      "div.tip",
      { role: "tooltip", style: { left, translate: `-${left}` } },
      `${moment(history.start + at * history.step)}: ${words}`,
    ),
  ];
}

/** Returns the handlers by which a mouse, a finger and the keys move the tooltip. */
function pointing(spec, known, current) {
  const { key, history, values } = spec;
  const point = (plot, at) => {
    pointed = at == null ? null : { key, time: history.start + at * history.step };
    render(plot.closest("figure"), contents(spec));
  };
  const nearest = (at) =>
    known.reduce((best, each) => (Math.abs(each - at) < Math.abs(best - at) ? each : best));
  const follow = ({ currentTarget: plot, clientX }) => {
    const { left, width } = plot.getBoundingClientRect();
    const at = Math.max(
      0,
      Math.min(values.length - 1, Math.floor(((clientX - left) / width) * values.length)),
    );
    point(plot, (Math.abs(nearest(at) - at) * width) / values.length <= REACH ? nearest(at) : at);
  };
  const leave = ({ currentTarget }) => pointed?.key === key && point(currentTarget, null);
  return {
    onpointerdown: follow,
    onpointermove: follow,
    onpointerleave: (event) => event.pointerType === "mouse" && leave(event),
    onfocus: ({ currentTarget }) => current == null && point(currentTarget, known.at(-1)),
    onblur: leave,
    onkeydown(event) {
      if (event.key === "Escape") leave(event);
      if (!Object.hasOwn(KEYS, event.key) || event.altKey || event.metaKey) return;
      event.preventDefault();
      const next = known.indexOf(nearest(current ?? values.length)) + KEYS[event.key];
      point(event.currentTarget, known[Math.max(0, Math.min(known.length - 1, next))]);
    },
  };
}

function contents(spec) {
  const { key, title, latest, values, peaks, ceiling, top, format, history } = spec;
  const known = [...values.keys()].filter((at) => values[at] != null);
  if (!known.length) return [h("figcaption", h("b", title)), h("p.blank.quiet", "No readings")];
  const peak = Math.max(latest ?? 0, ...known.map((at) => peaks[at]));
  const highest = Math.max(top ?? 0, peak) || 1;
  const y = (value) => (100 - (100 * Math.min(value, highest)) / highest).toFixed(1);
  const summary = `${latest == null ? "" : `${format(latest)}, `}peak ${format(peak)}`;
  const at = pointed?.key === key ? Math.floor((pointed.time - history.start) / history.step) : -1;
  const current = at >= 0 && at < values.length ? at : null;
  return [
    h("figcaption", h("b", title), h("span", summary)),
    h(
      "div.plot",
      {
        tabindex: 0,
        role: "group",
        "aria-label": `${title} over time. The arrow keys go through its readings.`,
        ...pointing(spec, known, current),
      },
      h("span.quiet", format(highest)),
      h(
        "svg",
        {
          viewBox: `0 -2 ${values.length} 104`,
          preserveAspectRatio: "none",
          role: "img",
          "aria-label": `${title}: ${summary}`,
        },
        [0, 50, 100].map((y) => h("line", { x1: 0, x2: values.length, y1: y, y2: y })),
        h("path.peaks", { d: shade(values, peaks, y) }),
        ceiling && h("path.ceiling", { d: line(ceiling, y, history.breaks) }),
        h("path.means", { d: line(values, y, history.breaks) }),
        history.breaks.map((x) => h("line.break", { x1: x, x2: x, y1: 0, y2: 100 })),
      ),
      h("div", { "aria-live": "polite" }, current != null && tooltip(spec, current)),
    ),
    axis(history.start, values.length * history.step),
  ];
}

/** `key` tells it from the page's other charts. `ceiling`, if given, is a second series, drawn dashed. */
export const chart = (spec) => h("figure.chart", contents(spec));

/** Says how the charts are to be read. */
export const chartKey = ({ step, breaks, problem }) =>
  [
    `A line is the mean of each ${duration(step)}, and its shade reaches the peak. Dashes are leased memory.`,
    breaks.length > 0 && "A dotted upright marks the end of a gap, when the node or the controller was away.",
    problem && `Some are missing: ${problem}.`,
  ]
    .filter(Boolean)
    .join(" ");
