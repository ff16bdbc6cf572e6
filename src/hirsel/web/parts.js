// The pieces that several views share. No state is told by colour alone: each has a sign and a word.

import { query } from "./api.js";
import { h } from "./dom.js";
import { arriveAt } from "./places.js";
import { counted, number, percent } from "./words.js";

const SIGNS = {
  queued: "◷",
  held: "‖",
  running: "▶",
  succeeded: "✓",
  failed: "✕",
  cancelled: "⊘",
  up: "●",
  draining: "◐",
  closed: "◐",
  lost: "✕",
  stopped: "■",
  unhealthy: "▲",
  unknown: "?",
  disk: "▲",
  idle: "◌",
  planned: "◷",
  active: "▶",
};

/** The view that the URL names now, which is ahead of what is drawn while an answer is awaited. */
export function here() {
  const [path, ...rest] = location.hash.replace(/^#\/?/, "").split("?");
  return { path, fields: Object.fromEntries(new URLSearchParams(rest.join("?"))) };
}

export const href = (path, fields = {}) => `#/${path}${query(fields)}`;
export const jobLink = (id, ...text) => h("a", { href: href(`jobs/${id}`) }, text.length ? text : id);
export const nodeLink = (name) => h("a", { href: href(`nodes/${name}`) }, name);
export const badge = (state, text = state) =>
  h(`span.badge.${state}`, h("span", { "aria-hidden": "true" }, `${SIGNS[state]}\ufe0e`), " ", text);
export const jobState = (job) => badge(job.held && job.state === "queued" ? "held" : job.state);
export const isUnfinished = (job) => ["queued", "running"].includes(job.state);
export const mayChange = (job, me) => me?.admin || me?.user === job.user;
export const meter = (part, whole) => h("div.meter", h("div", { style: { width: percent(part, whole) } }));
export const section = (title, ...children) =>
  h("section", { "aria-label": title }, h("h2", title), children);
export const hint = (text, ...commands) =>
  h(
    "div.hint",
    h("p", text),
    commands.map((each) => h("pre", each)),
  );
/** The note under a list that was cut, with a link to where the rest is. */
export const more = (count, noun, target) =>
  count > 0 &&
  h("p.quiet", h(target ? "a" : "span", { href: target }, `And ${counted(count, `more ${noun}`)}`));
/** Words between backticks are code. Any other backtick, as in what a user wrote, stays. */
export const withCode = (text) =>
  text.split(/(?<!\w)`([^`]+)`(?!\w)/).map((part, at) => (at % 2 ? h("code", part) : part));

export const tile = (label, value, ...more) =>
  h("div.tile", { "data-tile": label }, h("div.label", label), h("div.value", value), h("div.quiet", more));

/** On a phone each row becomes a block, and each cell shows its column's name. */
export function table(columns, rows) {
  const named = columns.map((column) => (column.name ? column : { name: column, head: column }));
  return h(
    "table",
    h(
      "thead",
      h(
        "tr",
        named.map(({ head, sort }) => h("th", { scope: "col", "aria-sort": sort }, head)),
      ),
    ),
    h(
      "tbody",
      rows.map((row) =>
        h(
          "tr",
          row.map((cell, at) => h("td", { "data-name": named[at].name }, cell)),
        ),
      ),
    ),
  );
}

/** Links that each set one field of the view's URL. */
export function choices(route, field, label, options, usual = "") {
  const links = Object.entries(options).map(([value, text]) => {
    const target = href(route.path, { ...route.fields, page: null, [field]: value === usual ? null : value });
    return h("a", { href: target, "aria-current": value === (route.fields[field] ?? usual) && "true" }, text);
  });
  return h("nav.choices", { "aria-label": label }, links);
}

/** The box always shows the URL's field. Typing in it also sets the fields of `others`. */
export function filter(route, field, label, others = {}) {
  const oninput = ({ target }) =>
    location.replace(href(route.path, { ...here().fields, page: null, ...others, [field]: target.value }));
  const value = here().fields[field] ?? "";
  return h("input", {
    type: "search",
    "aria-label": label,
    placeholder: label,
    maxlength: 200,
    autocomplete: "off",
    value,
    oninput,
  });
}

export function pageOf(route, limit) {
  const page = Math.min(Math.max(1, parseInt(route.fields.page, 10) || 1), 10 ** 6 / limit);
  return { offset: (page - 1) * limit, limit };
}

/** One page of a list. The pager comes first, so that the keyboard reaches it, and stays in sight. */
export const paged = (route, length, total, content) =>
  h("div.paged", h("div.stuck", pager(route, length, total)), content);

export function pager(route, length, total) {
  const { offset } = pageOf(route, length);
  const onclick = ({ target }) => {
    const list = target.closest(".paged");
    if (list?.getBoundingClientRect().top < 0) arriveAt(scrollY + list.getBoundingClientRect().top);
  };
  const to = (page, text) =>
    h("a", { href: href(route.path, { ...route.fields, page: page > 1 ? page : null }), onclick }, text);
  const [page, last] = [offset / length + 1, Math.max(1, Math.ceil(total / length))];
  if (page === 1 && last === 1) return null;
  return h(
    "nav.pager",
    { "aria-label": "Pages", tabindex: -1 },
    h("span", page > 1 && to(Math.min(page - 1, last), "← Previous")),
    h(
      "span.quiet",
      page <= last
        ? `${number(offset + 1)} to ${number(Math.min(offset + length, total))} of ${number(total)}`
        : `There is no page ${number(page)} any more`,
    ),
    h("span", page < last && to(page + 1, "Next →")),
  );
}

/** A column's head, which sorts by `key` through the URL's `sort`. A `-` before a key turns the order. */
export function sorter(route, order, name, key, downFirst = false) {
  const sorted = key === order.sort;
  const down = sorted ? !order.descending : downFirst;
  const target = href(route.path, { ...route.fields, page: null, sort: (down ? "-" : "") + key });
  const arrow = sorted && h("span", { "aria-hidden": "true" }, order.descending ? " ↓" : " ↑");
  return {
    name,
    head: h("a", { href: target }, name, arrow),
    sort: sorted && (order.descending ? "descending" : "ascending"),
  };
}

export function orderOf({ fields }, usual) {
  const given = fields.sort ?? usual;
  return { sort: given.replace(/^-/, ""), descending: given.startsWith("-") };
}
