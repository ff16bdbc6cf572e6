// A line over time. A gap in the readings is a gap in the line.

import { h } from "./dom.js";
import { moment } from "./words.js";

function line(values, top) {
  const y = (value) => (100 - (100 * Math.min(value, top)) / top).toFixed(1);
  return values
    .map((value, at) => (value == null ? "" : `${values[at - 1] == null ? "M" : "L"}${at} ${y(value)}h1`))
    .join("");
}

/** `ceiling`, if given, is a second series, which is drawn dashed. */
export function chart({ title, values, ceiling, top, format, history }) {
  const known = values.filter((value) => value != null);
  if (!known.length)
    return h("figure.chart", h("figcaption", h("b", title)), h("p.blank.quiet", "No readings"));
  const [latest, peak] = [values.at(-1) ?? values.at(-2), Math.max(...known)];
  const highest = Math.max(top ?? 0, peak) || 1;
  const summary = `${format(latest)}, peak ${format(peak)}`;
  const onpointermove = ({ currentTarget: plot, offsetX }) => {
    const at = Math.floor((offsetX / plot.clientWidth) * values.length);
    plot.title =
      values[at] == null ? "" : `${moment(history.start + at * history.step)}: ${format(values[at])}`;
  };
  return h(
    "figure.chart",
    h("figcaption", h("b", title), h("span", summary)),
    h(
      "div.plot",
      { onpointermove },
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
        ceiling && h("path.ceiling", { d: line(ceiling, highest) }),
        h("path", { d: line(values, highest) }),
      ),
    ),
    h(
      "div.row.quiet",
      h("span", `${Math.round((values.length * history.step) / 3600)} h ago`),
      ceiling && h("span", "dashed: leased"),
      h("span", "now"),
    ),
  );
}
