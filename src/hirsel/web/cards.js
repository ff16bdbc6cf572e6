// A node's cards, each as a bar of its slices.

import { h } from "./dom.js";
import { badge, href, jobLink } from "./parts.js";
import { duration, moment, percent, reading, size } from "./words.js";

const MOST_LISTED = 12;
const HOLDERS = { pod: "pod ", guest: "guest " };

const cardLink = (node, card) => href(`nodes/${node.name}`, { card: card.index });

function holder(slice) {
  return slice.job ? `${slice.name} · ${slice.user}` : (HOLDERS[slice.holder] ?? "") + slice.name;
}

function amount(slice) {
  const profile = slice.profile ? ` (${slice.kind === "mig" ? "MIG" : "vGPU"} ${slice.profile})` : "";
  return (
    (slice.used_bytes == null ? "holds " : `uses ${size(slice.used_bytes)} of `) +
    size(slice.memory_bytes) +
    profile
  );
}

function part(kind, bytes, card, label, attributes, ...inside) {
  const style = { width: percent(bytes, card.memory_bytes) };
  return bytes > 0 && h(`div.part.${kind}`, { title: label, style, ...attributes }, inside, h("span", label));
}

const free = (card) => card.free_bytes - card.kept_bytes;

function bar(card) {
  const waiting = card.kept_for.map((each) => each.job);
  const slices = card.slices.map((slice) =>
    part(
      slice.holder,
      slice.memory_bytes,
      card,
      holder(slice),
      { class: slice.idle_seconds != null && "unused", title: `${holder(slice)} ${amount(slice)}` },
      h("div.used", { style: { width: percent(slice.used_bytes ?? 0, slice.memory_bytes) } }),
    ),
  );
  return h(
    "div.bar",
    { "aria-hidden": "true" }, // the list under it says the same
    slices,
    part("foreign", card.excess_bytes, card, "over lease"),
    part("foreign", card.foreign_bytes, card, "foreign"),
    part("kept", card.kept_bytes, card, `${size(card.kept_bytes)} kept for job ${waiting.join(", ")}`),
    part("free", free(card), card, `${size(free(card))} free`),
  );
}

function holders(node, card, most) {
  const strangers = card.processes
    .filter((each) => !each.job && !each.pod && each.user)
    .map((each) => each.user);
  const more = card.slices.length - most;
  return h(
    "ul.holders",
    card.problem && h("li", badge("unhealthy", `unhealthy: ${card.problem}`)),
    card.slices
      .slice(0, most)
      .map((slice) =>
        h(
          "li",
          slice.job ? jobLink(slice.job, `${slice.job} ${holder(slice)}`) : h("b", holder(slice)),
          ` ${amount(slice)} `,
          slice.used_bytes > slice.memory_bytes && badge("unhealthy", "over its share"),
          slice.idle_seconds != null && badge("idle", `idle ${duration(slice.idle_seconds)}`),
        ),
      ),
    more > 0 && h("li", h("a", { href: cardLink(node, card) }, `and ${more} more`)),
    card.kept_for.map((each) =>
      h(
        "li",
        each.memory_bytes < card.memory_bytes && `${size(each.memory_bytes)} `,
        "kept for ",
        jobLink(each.job, `${each.job} ${holder(each)}`),
        ", which waits",
      ),
    ),
    card.foreign_bytes > 0 &&
      h(
        "li",
        h("b", "foreign"),
        ` ${size(card.foreign_bytes)} `,
        strangers.length > 0 && `(${[...new Set(strangers)].join(", ")})`,
      ),
    h("li.unseen", `${size(free(card))} free`),
  );
}

export function cardRow(node, card, most = MOST_LISTED) {
  const tags = [card.mig_mode && "MIG", card.for_guests && "for guests", card.simulated && "simulated"];
  const readings = [
    ["Utilisation", card.utilization, "% busy"],
    ["Temperature", card.temperature_celsius, " °C"],
    ["Power", card.power_watts, " W"],
  ].filter(([, value]) => value != null);
  return h(
    "div.card",
    { class: !card.healthy && "sick", "data-card": card.uuid },
    h(
      "div.which",
      h("a", { href: cardLink(node, card) }, `${card.index} · ${card.model.replace(/^NVIDIA /, "")}`),
      h("div.quiet", tags.filter(Boolean).join(", ")),
    ),
    h("div.slices", bar(card), holders(node, card, most)),
    h(
      "div.readings",
      h("div.leased", `${size(card.leased_bytes)} / ${size(card.memory_bytes)}`, h("span.quiet", " leased")),
      h(
        "div.quiet",
        readings.map(([title, value, unit]) => h("span", { title }, reading(value, unit))),
      ),
    ),
  );
}

export function nodeHead(node, name) {
  const labels = Object.entries(node.labels).map(([key, value]) => `${key}=${value}`);
  const facts = [
    `${node.leased_cpus} / ${node.cpus} CPUs`,
    `${size(node.leased_memory_bytes)} / ${size(node.memory_bytes)} RAM`,
    ...(node.gpus.length ? [] : ["no GPU"]),
    ...labels,
  ];
  const shut = node.state === "up" && node.reason;
  return h(
    "div.head",
    name,
    badge(node.state, node.state + (node.left_at ? ` since ${moment(node.left_at)}` : "")),
    shut && badge("closed", node.reason),
    h("span.quiet", facts.join(" · ")),
  );
}
