// Reservations and maintenance, each as a bar on one axis of time.

import { get } from "./api.js";
import { h } from "./dom.js";
import { badge, choices, hint, href, jobLink, nodeLink, pageOf, paged, withCode } from "./parts.js";
import { counted, percent, sentence } from "./words.js";

const ROWS = 50;
const DAY = 86400;
const format = (options) => new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options });
const CLOCK = { hour: "2-digit", minute: "2-digit" };
const [DATE, TIME] = [format({ weekday: "short", month: "short", day: "numeric", ...CLOCK }), format(CLOCK)];
/** Each has a tick every so many `hours` of the local clock. */
const SPANS = {
  day: { name: "24 hours", seconds: DAY, hours: 4, label: TIME },
  week: { name: "7 days", seconds: 7 * DAY, hours: 24, label: format({ weekday: "short" }) },
  month: {
    name: "30 days",
    seconds: 30 * DAY,
    hours: 120,
    label: format({ month: "short", day: "numeric" }),
  },
};

function period(from, until, now) {
  const start = from > now ? `from ${DATE.format(from * 1000)}` : "from now";
  return `${start} until ${until ? DATE.format(until * 1000) : "it is resumed"}`;
}

export const calendar = () => ({
  title: () => "Calendar",
  every: 5000,
  load: () => get("reservations"),
  draw({ reservations, maintenance = [] }, route, now) {
    const span = Object.hasOwn(SPANS, route.fields.span) ? SPANS[route.fields.span] : SPANS.week;
    const names = Object.fromEntries(Object.entries(SPANS).map(([key, { name }]) => [key, name]));
    const entries = [...maintenance.map((each) => drain(each, now)), ...reservations.map(reservation)];
    const { offset } = pageOf(route, ROWS);
    const page = entries.sort((one, other) => one.from - other.from).slice(offset, offset + ROWS);
    return [
      h("div.tools", h("h1", "Calendar"), choices(route, "span", "Period", names, "week")),
      entries.length
        ? paged(route, ROWS, entries.length, chart(page, span, now))
        : hint(
            "No card is reserved, and no maintenance is planned. Try:",
            'hirsel reserve --gpu 1 --from "tomorrow 09:00" --until 17:00',
          ),
    ];
  },
});

function reservation({ id, users, from, until, cards, jobs, reason, problem }) {
  const where = [...Map.groupBy(cards, (card) => card.node)].map(([node, its], at) => [
    at > 0 && "; ",
    `${counted(its.length, "card")} of `,
    nodeLink(node),
  ]);
  const running = jobs.length > 0 && [
    "running in it: ",
    jobs.map((job, at) => [at > 0 && ", ", jobLink(job)]),
  ];
  const name = `${id} for ${users.join(", ")}`;
  return { kind: "guest", name, from, until, problem, details: [where.length > 0 && where, reason, running] };
}

function drain({ node, draining, at, until, reason }, now) {
  const name = ["Maintenance of ", nodeLink(node)];
  return { kind: "unused", name, from: draining ? now : (at ?? now), until, details: [reason] };
}

function ticks({ seconds, hours, label }, now) {
  const found = [];
  const date = new Date(now * 1000);
  for (date.setHours(0, 0, 0, 0); date / 1000 < now + seconds; date.setHours(date.getHours() + hours))
    if (date / 1000 > now) found.push({ at: date / 1000, text: label.format(date) });
  return found;
}

function chart(entries, span, now) {
  const [marks, end] = [ticks(span, now), now + span.seconds];
  const left = (time) => percent(time - now, span.seconds);
  const row = ({ kind, name, from, until, details, problem }) => {
    const width = percent(Math.min(until ?? end, end) - Math.max(from, now), span.seconds);
    const said = [sentence(period(from, until, now)), from >= end && "after this period", ...details];
    return h(
      "li",
      h("div", h("b", name), h("div.quiet", badge(from > now ? "planned" : "active"))),
      h(
        "div",
        h(
          "div.lane",
          { "aria-hidden": "true" },
          marks.map(({ at }) => h("i", { style: { left: left(at) } })),
          from < end && h(`div.part.${kind}`, { style: { left: left(from), width } }),
        ),
        h(
          "div.quiet",
          said.filter(Boolean).map((each, at) => [at > 0 && " · ", each]),
        ),
        problem && h("div", badge("unhealthy", withCode(problem))),
      ),
    );
  };
  // A label too near the end would be cut.
  const labels = marks
    .filter(({ at }) => at < end - span.seconds / 8)
    .map(({ at, text }) => h("span", { style: { left: left(at) } }, text));
  return h(
    "ol.panel.calendar",
    h("li", { "aria-hidden": "true" }, h("div"), h("div.ticks", labels)),
    entries.map(row),
  );
}

/** The present or next reservations of a node's cards, in a line each. */
export function bookings(node, now) {
  const booked = node.gpus.filter((card) => card.reservation);
  return [...Map.groupBy(booked, (card) => card.reservation.id).values()].map((cards) => {
    const { id, users, from, until } = cards[0].reservation;
    const which = `${cards.length > 1 ? "Cards" : "Card"} ${cards.map((card) => card.index).join(", ")}`;
    return h(
      "p.quiet",
      `${which}: `,
      h("a", { href: href("calendar") }, `reservation ${id}`),
      ` for ${users.join(", ")}, ${period(from, until, now)}`,
    );
  });
}
