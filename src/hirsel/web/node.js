// One node, or one of its cards, with its past readings.

import { get } from "./api.js";
import { bookings } from "./calendar.js";
import { cardRow, nodeHead } from "./cards.js";
import { chart, chartKey } from "./charts.js";
import { h } from "./dom.js";
import { choices, jobLink, nodeLink, section, table, withCode } from "./parts.js";
import { reading, sentence, size } from "./words.js";

const HISTORY_LASTS = 5000;

export function node(name) {
  let past = { span: null, at: 0 };
  return {
    title: () => name,
    async load(route) {
      const span = route.fields.span === "day" ? "day" : "hour";
      const due = past.span !== span || performance.now() - past.at > HISTORY_LASTS;
      const [now, history] = await Promise.all([
        get(`nodes/${name}`),
        due && get(`nodes/${name}/history`, { span }),
      ]);
      if (due) past = { span, at: performance.now(), history };
      return { node: now, history: past.history };
    },
    draw({ node, history }, route, now) {
      const one = node.gpus.filter((card) => `${card.index}` === route.fields.card);
      return [
        h(
          "div.tools",
          nodeHead(node, h("h1", one.length ? [nodeLink(node.name), ` card ${one[0].index}`] : node.name)),
          node.gpus.length > 0 &&
            choices(route, "span", "Period", { hour: "Last hour", day: "Last day" }, "hour"),
        ),
        h(
          "div",
          node.short_disks.map((disk) => h("p.hint", withCode(sentence(disk.text)))),
        ),
        (one.length ? one : node.gpus).map((card) => panel(node, card, history)),
        node.gpus.length > 0 && h("p.quiet", chartKey(history)),
        bookings(node, now),
        node.jobs.length > 0 && section("Jobs here", jobs(node)),
      ];
    },
  };
}

function jobs(node) {
  const rows = node.jobs.map((job) => [
    jobLink(job.id, `${job.id} ${job.name}`),
    job.user,
    `${job.cpus.toFixed(2)} of ${job.leased_cpus}`,
    size(job.ram_bytes) + (job.leased_memory_bytes ? ` of ${size(job.leased_memory_bytes)}` : ""),
    job.processes,
  ]);
  return table(["Job", "User", "CPUs", "RAM", "Processes"], rows);
}

function panel(node, card, history) {
  const past = history.cards.find((each) => each.uuid === card.uuid);
  const facts = [
    card.uuid,
    card.pci_address,
    card.driver_version && `driver ${card.driver_version}`,
    card.cuda_version && `CUDA ${card.cuda_version}`,
  ];
  const processes = card.processes.map((each) => [
    each.pid,
    each.user ?? "unknown",
    size(each.memory_bytes),
    each.job ? jobLink(each.job) : (each.pod ?? "foreign"),
    each.command,
  ]);
  const charts = [
    { title: "Utilisation", name: "utilization", top: 100, format: (value) => reading(value, "%") },
    {
      title: "Memory",
      name: "used_bytes",
      ceiling: past?.leased_bytes,
      top: card.memory_bytes,
      format: size,
    },
    { title: "Temperature", name: "temperature_celsius", top: 100, format: (value) => reading(value, " °C") },
    {
      title: "Power",
      name: "power_watts",
      top: card.power_limit_watts,
      format: (value) => reading(value, " W"),
    },
  ];
  const drawn = ({ name, ...rest }) =>
    chart({
      key: `${card.uuid} ${name}`,
      latest: card[name],
      values: past[name],
      peaks: past.peaks[name],
      history,
      ...rest,
    });
  return h(
    "div.panel.node",
    { class: ["lost", "stopped"].includes(node.state) && "away" },
    cardRow(node, card, Infinity),
    h("div.charts", past && charts.map(drawn)),
    processes.length > 0 && table(["Pid", "User", "Memory", "Holder", "Command"], processes),
    h("p.quiet", facts.filter(Boolean).join(" · ")),
  );
}
