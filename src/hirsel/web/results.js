// The results of a sweep: a plot of one value against a parameter, and a table that can be sorted.

import { get } from "./api.js";
import { h } from "./dom.js";
import {
  badge,
  here,
  hint,
  href,
  jobLink,
  jobState,
  more,
  orderOf,
  pageOf,
  paged,
  sorter,
  table,
  withCode,
} from "./parts.js";
import { asNumber, scatter } from "./scatter.js";
import { counted, duration, figure, moment, number, shortened, size, tally } from "./words.js";

const ROWS = 100;
const MOST_ROWS = 10000;
const MOST_VALUES = 40;
const EVERY_MS = 5000;
const MS_A_ROW = 3; // so that a large table is read less often
const byText = new Intl.Collator(undefined, { numeric: true }).compare;

async function readAll(id) {
  let [rows, page] = [[], null];
  do {
    page = await get(`jobs/${id}/results`, { after: page?.next, limit: MOST_ROWS - rows.length });
    rows = rows.concat(page.results);
  } while (page.next != null && rows.length < MOST_ROWS);
  return { rows, total: page.total, parameters: page.parameters };
}

export function results(id) {
  let read = { due: 0 };
  return {
    title: ({ job }) => `Results of ${job.id} ${job.name}`,
    every: EVERY_MS,
    async load() {
      const job = await get(`jobs/${id}`);
      const version = JSON.stringify([job.state, job.tasks, job.ended_at]);
      const mayDiffer = job.state === "running" || version !== read.version;
      if (mayDiffer && performance.now() >= read.due) {
        const all = await readAll(id);
        const due = performance.now() + Math.max(EVERY_MS / 2, MS_A_ROW * all.rows.length);
        read = { ...all, version, due, at: Date.now() / 1000 };
      }
      return { job, ...read };
    },
    draw({ job, rows, total, parameters, at }, route) {
      const names = [...new Set(rows.flatMap((row) => Object.keys(row.values)))];
      const columns = columnsOf(parameters, names.slice(0, MOST_VALUES));
      return [
        h(
          "div.head",
          h("h1", "Results of ", jobLink(job.id, `${job.id} ${job.name}`)),
          jobState(job),
          h("span.quiet", job.tasks && `${tally(job.tasks)}; `, `read at ${moment(at)}`),
        ),
        h(
          "div",
          total > rows.length &&
            hint(
              `Only the first ${number(rows.length)} of ${counted(total, "task")} are plotted and sorted here. For all:`,
              `hirsel results ${job.id}`,
            ),
          !names.length &&
            h(
              "p.hint",
              withCode("No task has reported a value. One does so with `hirsel.report(loss=0.2)`."),
            ),
        ),
        h("div", plot(rows, columns, route)),
        listing(rows, columns, route),
        more(names.length - MOST_VALUES, "column"),
      ];
    },
  };
}

/** A column whose name is already taken is headed as in `values.lr`, as the command does. */
function columnsOf(parameters, names) {
  const taken = new Set(["Task", "State", "Time", "Peak GPU memory", "Peak RAM"]);
  const heading = (kind, name) =>
    taken.has(name) ? heading(kind, `${kind}.${name}`) : (taken.add(name), name);
  const own = (kind, name, shown) => ({
    kind,
    name: heading(kind, name),
    key: `${kind}.${name}`,
    of: (row) => (Object.hasOwn(row[kind], name) ? row[kind][name] : null),
    text: (value) => shortened(shown(value), 200),
  });
  const measured = (key, name, text) => ({ kind: "measured", key, name, of: (row) => row[key], text });
  return [
    { kind: "index", key: "index", name: "Task", of: (row) => Number(row.id.split(".")[1] ?? 0) },
    ...parameters.map((name) => own("parameters", name, String)),
    ...names.map((name) =>
      own("values", name, (value) => (typeof value === "number" ? figure(value, 6) : String(value))),
    ),
    { kind: "state", key: "state", name: "State", of: (row) => row.state },
    measured("run_seconds", "Time", duration),
    measured("peak_gpu_memory_bytes", "Peak GPU memory", size),
    measured("peak_ram_bytes", "Peak RAM", size),
  ];
}

/** Numbers come before text, and what is missing comes last in both directions. */
function sorted(rows, column, descending) {
  const keyed = rows.map((row) => {
    const value = column.of(row);
    const numeric = asNumber(value);
    return {
      row,
      numeric,
      text: String(value),
      tier: value == null || value === "NaN" ? 2 : numeric == null ? 1 : 0,
    };
  });
  const compare = (one, other) =>
    one.tier ? byText(one.text, other.text) : one.numeric - other.numeric || 0;
  return keyed
    .sort(
      (one, other) => one.tier - other.tier || (one.tier < 2 && compare(one, other) * (descending ? -1 : 1)),
    )
    .map(({ row }) => row);
}

function listing(rows, all, route) {
  const columns = all.filter((each) => each.kind !== "measured" || rows.some((row) => each.of(row) != null));
  const order = orderOf(route, "index");
  const { offset } = pageOf(route, ROWS);
  const by = columns.find(({ key }) => key === order.sort) ?? columns[0];
  const cell = (row, { kind, of, text }) => {
    if (kind === "index") return jobLink(row.id);
    if (kind === "state") return [badge(row.state), row.warning && h("div.quiet", row.warning)];
    return of(row) == null ? "–" : text(of(row));
  };
  const page = sorted(rows, by, order.descending).slice(offset, offset + ROWS);
  const shown = table(
    columns.map(({ name, key }) => sorter(route, order, name, key)),
    page.map((row) => columns.map((column) => cell(row, column))),
  );
  return paged(route, ROWS, rows.length, h("div.wide", shown));
}

function plot(rows, columns, route) {
  const plottable = (column) => rows.some((row) => Number.isFinite(asNumber(column.of(row))));
  const of = (...kinds) => kinds.flatMap((kind) => columns.filter((column) => column.kind === kind));
  const [ys, xs] = [of("values", "measured").filter(plottable), of("parameters", "index", "values")];
  if (!ys.length) return null;
  const [y, x] = Object.entries({ y: ys, x: xs }).map(
    ([field, options]) => options.find(({ key }) => key === route.fields[field]) ?? options[0],
  );
  const select = (label, field, options, chosen) =>
    h(
      "select",
      {
        "aria-label": label,
        onchange: ({ target: { selectedIndex } }) =>
          location.replace(href(route.path, { ...here().fields, [field]: options[selectedIndex].key })),
      },
      options.map((each) => h("option", { value: each.key, selected: each === chosen }, each.name)),
    );
  const points = rows.map((row) => ({ id: row.id, state: row.state, x: x.of(row), y: asNumber(y.of(row)) }));
  return h(
    "div.panel.plotted",
    h("div.head", select("Value", "y", ys, y), "against", select("Parameter", "x", xs, x)),
    scatter(points, { x: x.name, y: y.name, format: y.kind === "measured" ? y.text : null }),
  );
}
