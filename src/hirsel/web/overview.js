// What is free, who holds the rest, whether it is really used, and who waits.

import { get } from "./api.js";
import { bookings } from "./calendar.js";
import { cardRow, nodeHead } from "./cards.js";
import { h } from "./dom.js";
import {
  badge,
  filter,
  hint,
  href,
  jobLink,
  meter,
  more,
  nodeLink,
  pageOf,
  paged,
  section,
  table,
  tile,
  withCode,
} from "./parts.js";
import { askedFor, counted, duration, note, number, sentence, size } from "./words.js";

const NODES = 10;
const [ALERTS, MOST_ALERTS] = [6, 200];
const LEGEND = {
  job: "leased to a job",
  guest: "to a guest, pod or other",
  inuse: "really used",
  unused: "idle",
  foreign: "foreign",
  kept: "kept for a waiting job",
  free: "free",
};
const KINDS = { whole: "whole card", share: "share", mig: "MIG", vgpu: "vGPU" };

export const overview = () => ({
  title: () => "Overview",
  load: (route) =>
    get("overview", {
      find: route.fields.find,
      alerts: route.fields.alerts ? MOST_ALERTS : ALERTS,
      ...pageOf(route, NODES),
    }),
  draw: (pool, route) => [
    h("h1.unseen", "Overview"),
    h("div", notes(pool), tiles(pool), advice(pool)),
    h("div", pool.alerts.length > 0 && section("Needs a look", alerts(pool, route))),
    h("div", pool.offerings.length > 0 && section("Offerings: used / max", offerings(pool.offerings))),
    h("div", pool.waiting.length > 0 && section("Waiting", waiting(pool))),
    nodes(pool, route),
  ],
});

function notes({ allocation, paused, controller, now }) {
  const left = allocation?.ends_at ? `, which has ${duration(allocation.ends_at - now)} left` : "";
  const lines = [
    allocation && `in Slurm allocation ${allocation.job}${left}`,
    paused?.split(";")[0],
    controller.problem,
  ];
  return lines.filter(Boolean).map((line) => h("p.hint", withCode(sentence(line))));
}

function tiles({ totals, tasks }) {
  const simulated = totals.cards_simulated ? `, ${number(totals.cards_simulated)} simulated` : "";
  return h(
    "div.tiles",
    tile(
      "Free",
      size(totals.free_bytes),
      `of ${size(totals.memory_bytes)} of GPU memory`,
      totals.kept_bytes > 0 && `; ${size(totals.kept_bytes)} of it is kept for waiting jobs`,
    ),
    tile("Leased", size(totals.leased_bytes), `among ${counted(totals.cards, "card")}${simulated}`),
    tile(
      "Really used",
      size(totals.used_bytes),
      totals.foreign_bytes ? `${size(totals.foreign_bytes)} of it foreign` : "none of it foreign",
    ),
    tile(
      "Running",
      h("a", { href: href("jobs", { state: "running" }) }, number(tasks.running)),
      `among ${counted(totals.nodes, "node")}`,
      totals.nodes_lost > 0 && `, ${totals.nodes_lost} lost`,
    ),
    tile(
      "Queued",
      h("a", { href: href("jobs", { state: "queued" }) }, number(tasks.queued)),
      "jobs and tasks",
    ),
  );
}

function advice({ totals, tasks, offerings }) {
  if (tasks.running || tasks.queued || totals.leased_bytes) return null;
  if (!totals.cards)
    return hint(
      "This pool has no GPU. Ask why, or run a job on its CPUs:",
      "hirsel doctor",
      "hirsel run python train.py",
    );
  const first = offerings.find((each) => each.max && !each.for_guests) ?? offerings[0];
  if (first?.for_guests)
    return hint("Nothing is leased. Try:", `hirsel vm attach GUEST --offering ${first.name}`);
  return hint(
    "Nothing is running. Try:",
    `hirsel run --gpu ${first && first.name !== "gpu" ? first.name : 1} python train.py`,
  );
}

function alerts(pool, { path, fields }) {
  const rows = pool.alerts.map(({ kind, node, card, job, text }) =>
    h(
      "li",
      badge(kind),
      " ",
      nodeLink(node),
      card != null && ` card ${card}`,
      ": ",
      job ? jobLink(job, text) : withCode(text),
    ),
  );
  const rest = more(
    pool.alerts_found - rows.length,
    "alert",
    !fields.alerts && href(path, { ...fields, alerts: "all" }),
  );
  const fewer =
    fields.alerts &&
    rows.length > ALERTS &&
    h("p.quiet", h("a", { href: href(path, { ...fields, alerts: null }) }, "Show fewer"));
  return h("div.panel.alerts", h("ul", rows), rest, fewer);
}

/** Offerings that nobody has and nobody could get are shown compactly. */
function offerings(all) {
  const none = all
    .filter((each) => !each.max)
    .map(({ name, used, max }) =>
      h("li", { "data-offering": name }, `${name} `, h("span.count", `${used} / ${max}`)),
    );
  return [
    h("div.offerings", all.filter((each) => each.max).map(offering)),
    none.length > 0 && h("ul.spent.quiet", h("li", "No room now for"), none),
  ];
}

function offering({ name, kind, memory_bytes, most_memory_bytes, vgpu, count, used, max, simulated }) {
  const what = [
    `${count > 1 ? `${count} × ` : ""}${vgpu?.name ?? KINDS[kind]}`,
    memory_bytes && [...new Set([memory_bytes, most_memory_bytes ?? memory_bytes].map(size))].join(" to "),
    simulated && "simulated",
  ];
  return h(
    "div.offering",
    { "data-offering": name },
    h("div.row", h("b", name), h("span.count", { title: "used / max" }, `${used} / ${max}`)),
    meter(used, max),
    h("div.quiet", what.filter(Boolean).join(" · ")),
  );
}

function waiting({ waiting, waiting_found, now }) {
  const rows = waiting.map((job) => [
    jobLink(job.id, `${job.id} ${job.name}`),
    job.user,
    askedFor(job.request),
    duration(now - job.submitted_at),
    withCode(note(job, now)),
  ]);
  return [
    table(["Job", "User", "Asks for", "Waited", "Why it waits"], rows),
    more(waiting_found - rows.length, "job", href("jobs", { state: "queued", sort: "id" })),
  ];
}

function nodes(pool, route) {
  const panels = pool.nodes.map((node) =>
    h(
      "div.panel.node",
      { class: ["lost", "stopped"].includes(node.state) && "away", "data-node": node.name },
      nodeHead(node, h("h3", nodeLink(node.name))),
      node.gpus.map((card) => cardRow(node, card)),
      bookings(node, pool.now),
    ),
  );
  const legend = Object.entries(LEGEND).map(([kind, text]) => h("li", h(`span.part.${kind}`), text));
  return h(
    "section",
    { "aria-label": "Cards" },
    h(
      "div.tools",
      h("h2", "Cards"),
      h("ul.legend", { "aria-hidden": "true" }, legend),
      filter(route, "find", "Node, model, user or id"),
    ),
    paged(
      route,
      NODES,
      pool.nodes_found,
      pool.nodes_found
        ? panels
        : h("p.quiet", route.fields.find ? "No node matches." : "There is no node here."),
    ),
  );
}
